"""Text files, plain or compressed, read as blocks of whole lines. Each process takes its own byte range."""

import codecs
import collections
import itertools
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from hpc_tensor.errors import InputError
from hpc_tensor.limits import MAX_LINE_BYTES
from hpc_tensor.parallel.group import Group

BLOCK_BYTES = MAX_LINE_BYTES  # no larger, so that a line past the limit always meets a block's end
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
_END = 2**62


def suffix_of(path: Path) -> str:
    """Return the lower-case suffix that says what a file holds, compressed or not."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_data_name(path: Path) -> bool:
    return suffix_of(path) in (".csv", ".tsv", ".dat", ".txt", ".tns", ".mtx", ".npz", ".npy", ".parquet")


def check_model_name(path: Path) -> None:
    """Refuse a name under which a model would pass for data, and might replace some."""
    if is_data_name(path):
        raise InputError(
            f"{path}: a model file is HDF5. Give it a name that ends in .h5; `export` makes other formats."
        )


@dataclass(frozen=True)
class Line:
    number: int  # from 1
    offset: int
    end: int
    text: str


@dataclass(frozen=True)
class Block:
    offset: int  # in the uncompressed bytes
    data: bytes  # ends with a newline


class Text:
    """A UTF-8 file. Given the `delimiter` of a table, blocks never end inside a quoted field."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.delimiter: str | None = None
        self._compression = COMPRESSIONS.get(path.suffix.lower())
        with self.open() as file:
            start = file.read(2**16)
        self.start = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)
        self._newline = b"\r" if b"\r" in start and b"\n" not in start else b"\n"
        if b"\0" in start:
            raise InputError(
                f"{path}:1: is not UTF-8 text. Save it as UTF-8 or, if it is compressed or binary, give it the "
                "suffix of its format."
            )

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            opener = import_module(self._compression).open if self._compression else open
            with opener(self.path, "rb") as file:
                yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if cause := getattr(error, "strerror", None):
                raise InputError(f"{self.path}: cannot be read: {cause}. Check the name and permissions.") from None
            raise InputError(
                f"{self.path}: its {self._compression} stream is cut short or damaged ({error}). Copy the file again."
            ) from None

    def lines(self, start: int | None = None, number: int = 1) -> Iterator[Line]:
        """Yield lines one by one, for headers and other small parts."""
        for block in self.blocks(self.start if start is None else start, block_bytes=2**14):
            offset = block.offset
            for data in block.data.split(b"\n")[:-1]:
                yield Line(number, offset, offset + len(data) + 1, data.decode(errors="replace").rstrip("\r"))
                number, offset = number + 1, offset + len(data) + 1

    def blocks(self, start: int, stop: int = _END, block_bytes: int | None = None) -> Iterator[Block]:
        """Yield the lines that begin in [start, stop), where `start` begins one."""
        with self.open() as file:
            file.seek(start)
            while start < stop and (data := file.read(min(block_bytes or BLOCK_BYTES, stop - start))):
                data = self._to_line_end(file, data, start)
                if self.delimiter and b'"' in data and data.count(b'"') % 2:
                    data = self._to_quote_end(file, data, start)
                if codecs.BOM_UTF8[:1] in data:  # files joined end to end: blanks in its place keep the offsets
                    data = (b"\n" + data).replace(b"\n" + codecs.BOM_UTF8, b"\n   ")[1:]
                yield Block(start, data if data.endswith(b"\n") else data + b"\n")
                start += len(data)

    def _to_line_end(self, file: BinaryIO, data: bytes, offset: int) -> bytes:
        if self._newline == b"\r":
            rest = itertools.takewhile(bool, iter(lambda: file.read(1), b"\r")) if data[-1:] != b"\r" else None
            data += b"" if rest is None else b"".join(itertools.islice(rest, MAX_LINE_BYTES + 1)) + b"\r"
            data = data.replace(b"\r", b"\n")
        elif not data.endswith(b"\n"):
            data += file.readline(MAX_LINE_BYTES + 1)
        if len(data) - (last := data.rfind(b"\n", 0, -1) + 1) > MAX_LINE_BYTES:
            raise InputError(
                f"{self.place(offset + last)}: the line is longer than the limit of {MAX_LINE_BYTES:,} bytes. "
                "Put one entry on each line."
            )
        return data

    def _to_quote_end(self, file: BinaryIO, data: bytes, offset: int) -> bytes:
        quoted = re.compile(rb'(?<![^\n%b])"(?:[^"]++|"")*+("?)' % re.escape(str(self.delimiter)).encode())
        opened = 0
        while (last := collections.deque(quoted.finditer(data, opened), 1)) and not last[0][1]:
            opened = last[0].start()
            # Doubling keeps the search linear where a quote is never closed.
            more = file.read(len(data) - opened) if len(data) - opened < MAX_LINE_BYTES else b""
            if not more:
                raise InputError(
                    f"{self.place(offset + opened)}: a quote opens a field and is never closed. Close it, or "
                    'write a quote inside a quoted field as "". If the file never quotes a field, give --quotes no.'
                )
            data += self._to_line_end(file, more, offset + len(data))
        return data

    def share(self, start: int, group: Group) -> tuple[int, int]:
        """Return the byte range of this process's lines, of those from `start` on. Collective."""
        if group.n_procs == 1:
            return start, _END
        with group.together(), self.open() as file:
            size = file.seek(0, 2) if group.process == 0 else 0
        size = max(start, group.broadcast(size))
        first = start + (size - start) * group.process // group.n_procs
        with group.together(), self.open() as file:
            if first > start:
                file.seek(first - 1)
                first += len(self._to_line_end(file, file.read(1), first - 1)) - 1
        bounds = [*group.allgather(first), _END]
        return self._outside_quotes(bounds, group) if self.delimiter else (first, bounds[group.process + 1])

    def _outside_quotes(self, bounds: list[int], group: Group) -> tuple[int, int]:
        """Move each bound that lies inside a quoted field to where the process before it stops reading."""
        scanned, end = None, 0
        while True:
            first, stop = bounds[group.process : group.process + 2]
            if scanned != (first, stop) and stop < _END:
                scanned, end = (first, stop), max(first, stop)
                with suppress(InputError):  # met again in the real read, unless `first` turns out to be wrong
                    end = max([end, *(block.offset + len(block.data) for block in self.blocks(first, stop))])
            ends = group.allgather(end)[:-1]
            moved = next((n for n, end in enumerate(ends, 1) if end > bounds[n]), None)
            if moved is None:
                return first, stop
            bounds[moved] = ends[moved - 1]

    def place(self, offset: int, lines_after: int = 0) -> str:
        """Return `file:line` for a message, counting the lines before `offset` only now."""
        number = 1 + lines_after
        with self.open() as file:
            while offset > 0 and (data := file.read(min(offset, 2**22))):
                number, offset = number + data.count(self._newline), offset - len(data)
        return f"{self.path}:{number}"


class Ledger:
    """Which block each row came from, so that a message can find the row's line again."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._blocks: list[tuple[int, int, int]] = []

    def add(self, block: Block, n_rows: int) -> None:
        self._blocks.append((block.offset, len(block.data), n_rows))

    def find(self, row: int) -> tuple[Block, int]:
        """Return the block that holds a row, and the row's place in it."""
        for offset, n_bytes, n_rows in self._blocks:
            if row < n_rows:
                return next(self._text.blocks(offset, offset + n_bytes)), row
            row -= n_rows
        raise IndexError(row)
