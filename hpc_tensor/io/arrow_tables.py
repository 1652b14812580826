"""Tables whose columns have types: Parquet files and folders, and pandas and Arrow tables in memory."""

import itertools
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from hpc_tensor.errors import InputError
from hpc_tensor.io.arrow import text_array
from hpc_tensor.io.columns import Collectors, Wanted, tightened
from hpc_tensor.io.indexed import even_share
from hpc_tensor.io.parquet_files import list_parquet_files
from hpc_tensor.io.pipeline import pipeline
from hpc_tensor.parallel.group import Group
from hpc_tensor.schema.ids import id_text


class MemoryTable:
    """This process's rows, as a pandas or Arrow table or a dict of columns."""

    format, source = "table", "the table"
    delimiter: str | None = None

    def __init__(self, table: Any) -> None:
        if isinstance(table, pa.Table | pa.RecordBatch):
            names, self._columns = table.column_names, table.columns
        else:
            names, self._columns = list(table), [column for _, column in table.items()]
        if not all(isinstance(column, Sized) for column in self._columns) or len(set(map(len, self._columns))) != 1:
            raise InputError("the table: has no columns, or columns of different lengths. Give one row an event.")
        self.header: list[str] | None = list(map(str, names))
        self.n_columns = len(names)
        self.notices: list[str] = []

    def _column(self, position: int) -> pa.ChunkedArray:
        column = self._columns[position]
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            try:
                column = pa.array(column, from_pandas=True)
            except (pa.ArrowException, OverflowError):  # 42 beside "a", or integers past int64
                is_id = lambda id: isinstance(id, str | Integral) or (isinstance(id, float) and abs(id) < 2**53)  # noqa: E731
                column = pa.array([id_text(id) if is_id(id) else None for id in column])
        batches = pa.Table.from_arrays([column], ["column"]).to_batches(2**20)  # each under 2 GB as text
        return pa.chunked_array([batch[0] for batch in batches], column.type)

    def read(self, columns: Collectors, group: Group, n_threads: int) -> None:
        with group.together():
            for want, column in columns.items():
                for chunk in (whole := self._column(want.position)).chunks:
                    column.append(tightened(chunk, want.kind), len(whole))

    def cell(self, row: int, position: int) -> tuple[str, object]:
        return f"the table, row {row} (from 0)", self._column(position)[row].as_py()


class ParquetTable:
    """One file, or a folder of them in name order, where `key=value` folders give further columns."""

    format = "parquet"
    delimiter: str | None = None

    def __init__(self, path: Path) -> None:
        self.source, self._root = str(path), path
        self._groups: list[tuple[Path, int, int, int]] = []  # file, row group, its first row in the file, its rows
        self._share: list[tuple[Path, int, int, int, int]] = []  # the same, with the first and last rows to take
        self._names: list[str] = []
        for file in list_parquet_files(path):
            with self._open(file) as parquet:
                self._names = self._names or [*dict.fromkeys([*parquet.schema_arrow.names, *self._keys(file)])]
                counts = [parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups)]
            self._groups += zip(itertools.repeat(file), itertools.count(), itertools.accumulate([0, *counts]), counts)
        if not self._names:
            raise InputError(f"{path}: is a folder with no Parquet files. Name a data file.")
        self.header: list[str] | None = self._names
        self.n_columns = len(self._names)
        self.notices: list[str] = []

    @contextmanager
    def _open(self, file: Path) -> Iterator[Any]:
        from pyarrow.parquet import ParquetFile

        try:
            with ParquetFile(pa.OSFile(str(file)), page_checksum_verification=True) as parquet:
                yield parquet
        except (OSError, pa.ArrowException) as error:
            remedy = "Copy or write it again."
            if file != self._root and file.suffix.lower() != ".parquet":
                remedy = "A folder is read as one Parquet table: name a data file, or move this one out."
            raise InputError(f"{file}: is damaged or is not Parquet ({error}). {remedy}") from None

    def _keys(self, file: Path) -> dict[str, str]:
        folders = file.relative_to(self._root).parts[:-1]
        pairs = (unquote(folder).replace("__HIVE_DEFAULT_PARTITION__", "").split("=", 1) for folder in folders)
        return dict(pair for pair in pairs if len(pair) == 2)

    def _column(self, file: Path, row_group: int, start: int, stop: int, position: int) -> pa.Array:
        name = self._names[position]
        with self._open(file) as parquet:
            if name in parquet.schema_arrow.names:
                return parquet.read_row_group(row_group, [name], use_threads=False)[0][start:stop].combine_chunks()
        if name not in (keys := self._keys(file)):
            raise InputError(f"{file}: lacks the column {name!r} of the other files. Move it out of the folder.")
        return pa.repeat(text_array([keys[name]])[0], stop - start)

    def read(self, columns: Collectors, group: Group, n_threads: int) -> None:
        start, stop = even_share(sum(n_rows for *_, n_rows in self._groups), group)
        self._share = []
        for file, row_group, first, n_rows in self._groups:
            if max(start, 0) < min(stop, n_rows):
                self._share.append((file, row_group, first, max(start, 0), min(stop, n_rows)))
            start, stop = start - n_rows, stop - n_rows

        def parse(task: tuple[tuple[Path, int, int, int, int], Wanted]) -> tuple[Wanted, pa.Array]:
            (file, row_group, _, start, stop), want = task
            return want, tightened(self._column(file, row_group, start, stop, want.position), want.kind)

        n_rows = sum(stop - start for *_, start, stop in self._share)
        with group.together():
            tasks = itertools.product(self._share, columns)
            pipeline(tasks, parse, [lambda parsed: columns[parsed[0]].append(parsed[1], n_rows)], n_threads)

    def cell(self, row: int, position: int) -> tuple[str, object]:
        for file, row_group, first, start, stop in self._share:
            if row < stop - start:
                held = self._column(file, row_group, start, stop, position)[row].as_py()
                return f"{file}, row {first + start + row + 1}", held
            row -= stop - start
        raise IndexError(row)
