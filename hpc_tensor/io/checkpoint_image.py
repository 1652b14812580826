"""A file made in memory and then sent straight to the disk, which takes next to nothing from a running fit."""

import fcntl
import io
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.io.atomic import replace_atomically


class Image(io.RawIOBase):
    """Keep one for the next file of its size, since new pages cost far more than a copy into old ones."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self._size = self._position = 0

    def reserve(self, n_bytes: int) -> None:
        """Make room, in whole pages that start on a page, as direct writes need."""
        if n_bytes > len(self._bytes):
            raw = np.zeros(_whole_pages(n_bytes) + mmap.PAGESIZE, np.uint8)
            grown = raw[-raw.ctypes.data % mmap.PAGESIZE :][: _whole_pages(n_bytes)]
            grown[: self._size] = self._bytes[: self._size]
            self._bytes = grown

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        start, source = self._position, np.frombuffer(data, np.uint8)
        self.truncate(max(self._size, self.seek(len(source), os.SEEK_CUR)))
        self._bytes[start : self._position] = source
        return len(source)

    def readinto(self, buffer: Any) -> int:
        found = self._bytes[self._position : self._size][: len(buffer)]
        np.frombuffer(buffer, np.uint8)[: len(found)] = found
        self._position += len(found)
        return len(found)

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        self.reserve(size)
        self._size = size
        return size

    @property
    def contents(self) -> memoryview:
        """The file, padded to whole pages. HDF5 ignores what follows its end."""
        return self._bytes[: _whole_pages(self._size)].data

    def save(self, path: Path) -> None:
        with replace_atomically(path) as temporary, temporary.open("wb", buffering=0) as file:
            rest = self.contents
            with suppress(OSError):  # a file system may refuse direct writes; a real fault comes again below
                fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
                rest = rest[file.write(rest) :]
            fcntl.fcntl(file, fcntl.F_SETFL, 0)
            while rest:
                rest = rest[file.write(rest) :]


def _whole_pages(n_bytes: int) -> int:
    return -(-n_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
