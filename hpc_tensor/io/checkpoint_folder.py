"""The folder of a job's checkpoints: its lock, and which of the things in it are ours. Nothing here is collective.

A checkpoint is written in `iteration-N-TOKEN.partial`, and counts once a rename has dropped the suffix.
"""

import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hpc_tensor.errors import InputError
from hpc_tensor.io.atomic import sync
from hpc_tensor.io.locking import hold_lock

LOCK = "hpc-tensor.lock"

_PARTIAL = ".partial"
_CHECKPOINT = re.compile(r"iteration-\d{9}-[0-9a-f]{8}(\.partial)?")
_NAME = r"((index|rows)-\d+\.h5|parity-\d+-\d+\.bin)"
_FILE = re.compile(rf"{_NAME}|\.{_NAME}\.([0-9a-f]{{8}}\.part|lock)")  # or its temporary file, or its lock file
_LOCK_SECONDS = 2.0  # a job that was just killed may take a moment to let go


def index_name(copy: int) -> str:
    return f"index-{copy}.h5"


def rows_name(part: int) -> str:
    return f"rows-{part:04}.h5"


def parity_name(first_part: int, n: int) -> str:
    return f"parity-{first_part:04}-{n}.bin"


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Turn the system's refusals into one message."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{folder}: cannot hold checkpoints: {error.strerror or error}. Give --checkpoint a writable folder "
            "with enough space, on a file system that has locks."
        ) from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and keep other jobs out. The system frees the lock however this process ends."""

    def check_timeout(waited_seconds: float) -> None:
        if waited_seconds > _LOCK_SECONDS:
            raise InputError(
                f"{folder}: another job is using this checkpoint folder. Wait for it to end, or choose another."
            )

    with ExitStack() as stack:
        with explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(hold_lock(folder / LOCK, check_timeout))
        yield


def _ours(folder: Path) -> list[Path]:
    named = [path for path in folder.iterdir() if _CHECKPOINT.fullmatch(path.name)]
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def _files(checkpoint: Path) -> list[Path]:
    return sorted(path for path in checkpoint.iterdir() if _FILE.fullmatch(path.name))


def committed(folder: Path) -> list[Path]:
    """Return the checkpoints that count, newest first."""
    with explained(folder):
        return sorted((path for path in _ours(folder) if not path.suffix and _files(path)), reverse=True)


def begin(folder: Path, iteration: int) -> Path:
    """Return a new, empty place for a checkpoint, having cleared away any that were left unfinished."""
    with explained(folder):
        prune(folder, committed(folder))
        (staging := folder / f"iteration-{iteration:09}-{secrets.token_hex(4)}{_PARTIAL}").mkdir()
    return staging


def commit(staging: Path) -> Path:
    with explained(staging.parent):
        checkpoint = staging.rename(staging.with_suffix(""))
        sync(staging.parent)
    return checkpoint


def prune(folder: Path, keep: Collection[Path]) -> None:
    with explained(folder):
        for checkpoint in set(_ours(folder)).difference(keep):
            remove(checkpoint)


def remove(checkpoint: Path) -> None:
    """Delete a checkpoint's files. Anything else stays, and with it the folder."""
    with suppress(OSError):
        for path in _files(checkpoint):
            path.unlink()
        checkpoint.rmdir()
