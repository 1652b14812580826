"""Outputs that appear whole or not at all."""

import errno
import logging
import os
import re
import stat
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hpc_tensor.errors import InputError
from hpc_tensor.io.locking import UNSUPPORTED_ERRNOS, hold_lock
from hpc_tensor.permissions import PUBLIC, Readers

_MAX_STEM_LENGTH = 50  # of a hidden name, which must stay within the file system's limit

_log = logging.getLogger(__name__)
_held_locks: set[tuple[int, Path]] = set()  # thread and target


def _get_hidden_stem(path: Path) -> str:
    """Return how the names of an output's lock file and temporary files begin."""
    if len(path.name) <= _MAX_STEM_LENGTH:
        return f".{path.name}"
    return f".{path.name[: _MAX_STEM_LENGTH - 8]}{zlib.crc32(os.fsencode(path.name)):08x}"


def _beside(path: Path) -> Path:
    return path.with_name(f"{_get_hidden_stem(path)}.{os.urandom(4).hex()}.part")


def unwritable(path: Path, error: OSError) -> InputError:
    cause = os.strerror(error.errno) if error.errno else error
    return InputError(f"{path}: cannot be written: {cause}. Choose a writable folder with enough space.")


def check_output(path: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuse, before any work is done, an output that cannot be written or would replace an input."""
    try:
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name a file to write.")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise InputError(f"{path}: is also an input, and would be replaced. Choose another name.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: is a device or a pipe, and would be replaced. Name a file to write.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path}: is read-only. Choose another name, or remove it first.")
        target = Path(os.path.realpath(path))
        if any(source.is_dir() and source.resolve() in target.parents for source in inputs):
            raise InputError(f"{path}: is inside the input folder, and would become part of it. Choose another place.")
        (probe := _beside(target)).touch(exist_ok=False)
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None


def sync(path: Path) -> None:
    """Force a file's or a folder's contents to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno == errno.EINVAL and path.is_dir()):  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Keep every other writer of `path` waiting, and remove the temporary files of writers that were killed.

    The thread that holds the lock may take it again. On a file system without locks, writers do not wait.
    """
    target = Path(os.path.realpath(path))
    lock_path, key = target.with_name(f"{_get_hidden_stem(target)}.lock"), (threading.get_ident(), target)

    def report_wait(waited_seconds: float) -> None:
        if waited_seconds == 0:
            _log.info(f"Waiting for another writer of {path}.")

    with ExitStack() as stack:
        if key not in _held_locks:
            try:
                stack.enter_context(hold_lock(lock_path, report_wait))
                _remove_temporary_files(target)
            except OSError as error:
                if error.errno not in UNSUPPORTED_ERRNOS:
                    raise unwritable(path, error) from None
            stack.callback(_remove_file, lock_path)
            stack.callback(_held_locks.remove, key)
            _held_locks.add(key)
        yield


def _remove_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _remove_temporary_files(target: Path) -> None:
    pattern = re.compile(re.escape(_get_hidden_stem(target)) + r"\.[0-9a-f]{8}\.part")
    for path in target.parent.glob(".*.part"):
        if pattern.fullmatch(path.name):
            _remove_file(path)


@contextmanager
def replacing(path: Path, readers: Readers = PUBLIC) -> Iterator[Path]:
    """Do `replace_atomically` under the lock that all writers of `path` take."""
    with lock_output(path), replace_atomically(path, readers) as temporary:
        yield temporary


@contextmanager
def replace_atomically(path: Path, readers: Readers = PUBLIC) -> Iterator[Path]:
    """Yield a temporary name to write and close; it becomes `path` only if the block succeeds. It takes no lock.

    A link is followed. The file gets the mode of the one that it replaces, or else the default mode, less any access
    for users other than `readers`.
    """
    target = Path(os.path.realpath(path))
    temporary = _beside(target)
    try:
        file_mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
        if file_mode is None and not readers.is_public:
            file_mode = _probe_default_mode(target)
        temporary.touch(0o666 if file_mode is None else 0o600, exist_ok=False)
        yield temporary
        sync(temporary)
        if file_mode is not None:
            if readers.group_id is not None:
                with suppress(OSError):  # a writer outside that group cannot give it the file
                    os.chown(temporary, -1, readers.group_id)
            temporary.chmod(readers.restrict_mode(file_mode, temporary.stat().st_gid))
        temporary.replace(target)
        sync(target.parent)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        _remove_file(temporary)


def _probe_default_mode(target: Path) -> int:
    """Return the mode of a new file beside `target`. The umask cannot be read without changing it for all threads."""
    (probe := _beside(target)).touch(0o666, exist_ok=False)
    try:
        return stat.S_IMODE(probe.stat().st_mode)
    finally:
        _remove_file(probe)
