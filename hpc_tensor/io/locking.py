"""Exclusive file locks that hold between threads, processes and nodes, and end with their process."""

import errno
import fcntl
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # from a file system that has no locks
_POLL_SECONDS = 0.02


def try_lock(descriptor: int) -> bool:
    """Lock a file that is open for writing, as NFS requires. Return False if another descriptor holds the lock."""
    try:
        if sys.platform == "linux":
            # A record lock, since GPFS keeps flock to one node. This is Linux's struct flock; macOS's differs.
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True


@contextmanager
def hold_lock(path: Path, on_wait: Callable[[float], None]) -> Iterator[None]:
    """Create the file `path` if need be, and hold its lock. The holder may remove the file before it lets go.

    While another holds it, `on_wait` is called repeatedly with the seconds waited, at first 0. It may raise.
    """
    start_time = None
    while True:
        descriptor = _open_lock_file(path)
        try:
            if try_lock(descriptor) and _is_current(descriptor, path):
                yield
                return
        finally:
            os.close(descriptor)
        on_wait(0.0 if start_time is None else time.monotonic() - start_time)
        start_time = start_time or time.monotonic()
        time.sleep(_POLL_SECONDS)


def _open_lock_file(path: Path) -> int:
    """Return a writable descriptor. Whoever may write the directory may open a new lock file too."""
    directory_write_bits = path.parent.stat().st_mode & 0o022
    while True:
        with suppress(FileNotFoundError):
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            with suppress(OSError):  # not every file system has modes
                os.fchmod(descriptor, 0o600 | directory_write_bits | directory_write_bits << 1)
            return descriptor


def _is_current(descriptor: int, path: Path) -> bool:
    """Return whether `path` still names the open file, which its last holder may have removed."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
