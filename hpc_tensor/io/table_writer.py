"""Tables out: CSV, TSV, `::` and Parquet, in batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpc_tensor.errors import InputError
from hpc_tensor.io.arrow import FORMULA, is_text, text_array, text_buffers, to_arrow, to_numpy
from hpc_tensor.io.ordered import Put, byte_sink, compressed, ordered_writer
from hpc_tensor.io.text import suffix_of
from hpc_tensor.notices import issue_notices
from hpc_tensor.parallel.group import Group
from hpc_tensor.permissions import PUBLIC, Readers
from hpc_tensor.schema.ids import Ids

Batch = Mapping[str, np.ndarray | Ids]
DELIMITERS = {"csv": ",", "tsv": "\t", "dat": "::"}
_ROWS = 2**18  # formatted at once


def table_format(path: Path | None) -> str:
    """Return the format that an output's name asks for, so that a wrong one is refused before any work."""
    name = suffix_of(path)[1:] if path else "csv"
    if name not in DELIMITERS and (not path or path.suffix.lower() != ".parquet"):
        raise InputError(f"{path}: a table's name must end in .csv, .tsv or .parquet. Choose one.")
    return name


def _as_text(array: pa.Array, delimiter: str) -> pa.Array:
    """Return the fields of a column. Text is quoted where it must be, and kept from being run as a formula."""
    if not pa.types.is_string(array.type):
        return array.cast(pa.string())
    array = pc.replace_substring_regex(array, f"^({FORMULA})", r"'\1")
    if delimiter == "::":
        if pc.any(pc.match_substring_regex(array, r"::|^:|:$|[\r\n]")).as_py():
            raise InputError("An id holds a colon or a line break that a `::` file cannot carry. Write CSV.")
        return array
    return pc.replace_substring_regex(pc.replace_substring(array, '"', '""'), r'(?s)^(.*[",;|\t\r\n].*)$', r'"\1"')


def text_rows(columns: Sequence[pa.Array], delimiter: str) -> bytes:
    """Return one line a row. The columns are text, or numbers that become their shortest exact digits."""
    between, newline, nothing = text_array([delimiter, "\n", ""])
    *fields, last = (column.cast(pa.string()) for column in columns)
    lines = pc.binary_join_element_wise(*fields, pc.binary_join_element_wise(last, newline, nothing), between)
    bounds, data = text_buffers(lines)
    return data[: bounds[-1]].tobytes()


class _Encoder:
    """Turns batches into Arrow columns. Successive batches often share their distinct ids, so those are kept."""

    def __init__(self, delimiter: str | None) -> None:
        self._delimiter = delimiter
        self._kept: dict[str, tuple[np.ndarray, pa.Array, np.ndarray]] = {}
        self.guarded_ids: set[str] = set()  # those that were written with a leading apostrophe

    def plain(self, array: np.ndarray) -> pa.Array:
        return self._encode(array)[0]

    def _encode(self, array: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Return the fields of an array, and a mask of those that get an apostrophe."""
        fields = to_arrow(array)
        is_guarded = np.zeros(len(array), bool)
        if self._delimiter and is_text(fields):
            is_guarded = to_numpy(pc.match_substring_regex(fields, f"^{FORMULA}"))
        return _as_text(fields, self._delimiter) if self._delimiter else fields, is_guarded

    def column(self, name: str, column: np.ndarray | Ids, rows: slice) -> pa.Array:
        if not isinstance(column, Ids):
            fields, is_guarded = self._encode(column[rows])
            self.guarded_ids.update(column[rows][is_guarded].tolist())
            return fields
        if name not in self._kept or self._kept[name][0] is not column.distinct:
            self._kept[name] = column.distinct, *self._encode(column.distinct)
        (_, fields, is_guarded), codes = self._kept[name], column.codes[rows]
        if is_guarded.any():
            self.guarded_ids.update(column.distinct[np.unique(codes[is_guarded[codes]])].tolist())
        return fields.take(to_arrow(codes))


@contextmanager
def _parquet_sink(path: Path) -> Iterator[Put]:
    from pyarrow.parquet import ParquetWriter

    with ExitStack() as stack:
        writers: list[ParquetWriter] = []

        def put(table: pa.Table) -> None:
            if not writers:
                file = stack.enter_context(pa.OSFile(str(path), "wb"))
                writers.append(stack.enter_context(ParquetWriter(file, table.schema, write_page_checksum=True)))
            writers[0].write_table(table.cast(writers[0].schema))

        yield put


@contextmanager
def table_writer(
    path: Path | None, group: Group | None = None, format: str | None = None, readers: Readers = PUBLIC
) -> Iterator[Callable[[Batch], None]]:
    """Yield a function that writes batches of named columns; with no path, as CSV on standard output.

    With a group it is collective: each process writes any number of batches, and they appear in process order.
    """
    delimiter = DELIMITERS.get(format or table_format(path))
    encoder = _Encoder(delimiter)
    headers: list[bytes] = []

    def write(batch: Batch) -> None:
        n_rows = len(next(iter(batch.values())))
        if delimiter and not headers:
            names = [encoder.plain(np.array([name], object)) for name in batch]
            headers.append(compressed(text_rows(names, delimiter), path))
        for start in range(0, max(n_rows, 1), _ROWS):
            columns = [encoder.column(name, column, slice(start, start + _ROWS)) for name, column in batch.items()]
            if delimiter:
                put((headers[0], compressed(text_rows(columns, delimiter), path) if n_rows else b""))
            else:
                put(pa.Table.from_arrays(columns, list(batch)))

    with ordered_writer(path, _text_sink if delimiter else _parquet_sink, group or Group(), readers) as put:
        yield write
    if guarded_ids := set().union(*(group or Group()).allgather(encoder.guarded_ids)):
        notice = (
            f"{len(guarded_ids):,} id(s) in {path or 'the CSV output'}, such as {min(guarded_ids)[:60]!r}, got a "
            "leading apostrophe so that a spreadsheet does not run them as formulas. hpc_tensor reads them back "
            "unchanged; for other programs, .parquet and --json keep ids as they are."
        )
        issue_notices([notice])


@contextmanager
def _text_sink(path: Path | None) -> Iterator[Put]:
    """Take (header, rows) pairs, and write the first header only."""
    with byte_sink(path) as write:
        is_first = iter([True])
        yield lambda pair: write(b"".join(pair) if next(is_first, False) else pair[1])
