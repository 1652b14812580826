"""Telling what a file or an object holds, and handing it to its reader."""

import itertools
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.io.containers import to_table
from hpc_tensor.io.frostt import read_frostt
from hpc_tensor.io.id_maps import read_id_maps
from hpc_tensor.io.indexed import Indexed
from hpc_tensor.io.number_lines import filled_lines, value_fault
from hpc_tensor.io.options import TABLE_OPTIONS, NewDataOptions
from hpc_tensor.io.text import Text, suffix_of
from hpc_tensor.io.toolbox import TYPES, read_matrix_market, read_toolbox
from hpc_tensor.parallel.group import Group
from hpc_tensor.permissions import PUBLIC, Readers, get_readers
from hpc_tensor.schema.matching import list_unnamed_layouts
from hpc_tensor.schema.schema import Schema
from hpc_tensor.tensor import SparseTensor

if TYPE_CHECKING:
    from hpc_tensor.io.tables import Table

_MAGIC = {b"\x89HDF": "hdf5", b"PAR1": "parquet", b"\x93NUM": "npy"}
_BINARY = {".h5": "hdf5", ".hdf5": "hdf5", ".parquet": "parquet", ".pq": "parquet", ".npy": "npy", ".npz": "npz"}
_MOST_COLUMNS = 10  # of an array that may be a table
_SAMPLE_LINES = 100
# Unix time since 1973 in s, ms, us or ns, or a date as YYYYMMDD with an optional hhmm or hhmmss.
_TIME_NUMBER = re.compile(
    r"([1-9]\d{8}|[12]\d{9})(\d{3}){0,3}(\.\d*)?|(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?"
    r"|[1-9](\.\d*)?e\+?0?8|[12](\.\d*)?e\+?(0?9|12|15|18)"
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".dat", ".data")
_FOREIGN = dict.fromkeys((".xlsx", ".xls", ".ods", ".json", ".jsonl"), "CSV") | {".zip": "its contents"}


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def get_source_readers(data: Any, group: Group) -> Readers:
    """Return who may read a file, or the files that a tensor came from. Other data is public. Collective."""
    if not is_path(data):
        return data.schema.readers if isinstance(data, SparseTensor) else PUBLIC
    with group.together():
        readers = get_readers(Path(data)) if group.process == 0 else PUBLIC
    return group.broadcast(readers)


def _format_of(path: Path, options: NewDataOptions, schema: Schema | None) -> str:
    if path.is_dir():
        return "parquet"
    if not path.is_file():
        cause = "is a pipe or a device, but data is read more than once. Save it to a file first."
        raise InputError(
            f"{path}: {cause if path.exists() else 'no such file. Check the name and the working folder.'}"
        )
    if (suffix := suffix_of(path)) in _FOREIGN:
        raise InputError(f"{path}: {suffix} files are not read. Save {_FOREIGN[suffix]} as a file, and give that.")
    try:
        with path.open("rb") as file:
            magic = file.read(5)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check its permissions.") from None
    if magic == b"MATLA" and suffix == ".mat":
        raise InputError(f"{path}: MATLAB's own files are not read. Write it with Tensor Toolbox's export_data.")
    if binary := ((magic[4:] < b" " or not magic.isascii()) and _MAGIC.get(magic[:4])) or _BINARY.get(
        path.suffix.lower()
    ):
        return binary
    text = Text(path)
    if next((line.text.lstrip().lower() for line in text.lines() if line.text.strip()), "").startswith(
        "%%matrixmarket"
    ):
        return "mtx"
    _, words = next(filled_lines(text), (None, ["0"]))
    if words[0].lower() in TYPES and all(word.startswith("indices-") for word in words[1:]):
        return "toolbox"
    if suffix == ".mtx":
        raise InputError(f"{path}:1: lacks the %%MatrixMarket line. Add it, or use the suffix of the file's format.")
    is_table = suffix in _TABLE_SUFFIXES or options.given(TABLE_OPTIONS) or (schema and schema.columns)
    if suffix == ".tns":
        return "tns"
    if is_table or ((len(words) < 2 or all(map(value_fault, words))) and value_fault(words[0])):
        return "table"
    if options.index_base is None:
        _refuse_time_column(text)
    return "tns"


def _refuse_time_column(text: Text) -> None:
    """Refuse to read lines of numbers as FROSTT if one column holds times, which no index or value would."""
    rows = [fields for _, fields in itertools.islice(filled_lines(text), _SAMPLE_LINES)]
    for number, column in enumerate(itertools.zip_longest(*rows, fillvalue=""), 1):
        if 2 * len(times := list(filter(_TIME_NUMBER.fullmatch, column))) > len(column):
            raise InputError(
                f"{text.path}: column {number} holds times, such as {times[0]}, so the file seems to be a table. Say "
                "which columns are modes and which holds the values, as in --modes 1,2 --value 3. If it is a FROSTT "
                "tensor, use the suffix .tns or give --index-base."
            )


def open_source(
    data: Any,
    options: NewDataOptions,
    group: Group,
    n_threads: int,
    schema: Schema | None = None,
    modes: Sequence[int] = (),
    optional: Collection[int] = (),
) -> "SparseTensor | Indexed | Table":
    """Read a tensor, or open a table. Collective.

    New data for a model comes with its `schema` and the `modes` to read, of which it may lack the `optional` ones.
    """
    # In new data, --modes may also name the modes of a tensor.
    table_options = [name for name in TABLE_OPTIONS if name != "modes" or schema is None]
    _, usual_modes, required_modes = list_unnamed_layouts(modes, optional) if modes else ([], [], [])
    if not is_path(data):
        with group.together():
            table = to_table(data, _list_column_names(options, schema) if options.modes or schema else None)
        if table is not None:
            from hpc_tensor.io.arrow_tables import MemoryTable

            options.refuse(["header", "quotes"], "the table", "its columns have names")
            with group.together():
                return MemoryTable(table)
        options.refuse([*table_options, "index_base"], "the tensor", "it is not a file or a table")
        return data if isinstance(data, SparseTensor) else _array_tensor(data, group, schema)
    path = Path(data)
    with group.together():
        kind = _format_of(path, options, schema)
        if kind in ("table", "parquet"):
            return _open_table(path, kind, options, schema, required_modes, len(usual_modes) == 1)
    options.refuse(table_options, path, "is a tensor and not a table")
    if kind == "hdf5":
        from hpc_tensor.io.tensor_file import read_tensor

        options.refuse(["index_base"], path, "keeps its own index base")
        return read_tensor(path, group)
    if kind in ("npy", "npz"):
        from hpc_tensor.io.arrays import read_npy, read_npz

        found = (read_npy if kind == "npy" else read_npz)(path, group)
    elif kind == "tns":
        found = read_frostt(Text(path), group, n_threads, len(usual_modes))
    else:
        found = (read_matrix_market if kind == "mtx" else read_toolbox)(Text(path), group, n_threads)
    if found.format not in ("tns", "sptensor"):
        options.refuse(["index_base"], path, "its format settles the index base")
    if options.index_base is None:
        with group.together():
            found.id_maps = read_id_maps(path, len(found.columns))
    if found.id_maps and found.format == "sptensor" and found.base is None:
        found.base, found.notices = 1, []  # as `convert` wrote it
    return found


def _list_column_names(options: NewDataOptions, schema: Schema | None) -> list[str]:
    """Return every name under which the options or a model could ask for a column."""
    names: list[Any] = [name for word in options.mode_words() for name in (word, word.rpartition(":")[0])]
    names += [getattr(options, role) for role in ("value", "weight", "time")]
    if schema:
        names += [column.name for column in (*schema.columns, *schema.roles.values())]
        names += [*schema.roles, *(axis.name for axis in schema.axes)]
    return [str(name) for name in names if name]


def _array_tensor(array: Any, group: Group, schema: Schema | None) -> SparseTensor:
    """A dense array is a tensor's cells, even if it looks like a table's rows. Collective."""
    tensor = SparseTensor(array, comm=group.comm)
    n_rows, n_columns = tensor.shape[0], tensor.shape[-1]
    is_tall = isinstance(array, np.ndarray) and array.ndim == 2 and n_rows > 2 * n_columns <= 2 * _MOST_COLUMNS
    if any(group.allgather(is_tall and (array[:, :2] % 1 == 0).all() and array[:, :2].max(initial=0) > n_columns)):
        what = f"The array is taken for a {n_rows:,} x {n_columns} matrix, but it looks like rows of events. "
        what += "For those, give a pandas table, a dict of columns, or SparseTensor(coords, values)."
        if schema and tensor.shape != schema.shape:
            raise InputError(what)
        tensor.facts |= {"notices": [what]}
    return tensor


def _open_table(
    path: Path, kind: str, options: NewDataOptions, schema: Schema | None, modes: Sequence[int], one_column: bool
) -> "Table":
    if kind == "parquet":
        from hpc_tensor.io.arrow_tables import ParquetTable

        options.refuse(["header", "quotes"], path, "its columns have names")
        return ParquetTable(path)
    from hpc_tensor.io.delimited import DelimitedTable
    from hpc_tensor.io.layout import find_layout
    from hpc_tensor.io.tables import ROLES, split_mode

    names = [split_mode(word)[0] for word in options.mode_words()]
    if schema and not names:
        names = [schema.columns[mode].name or "" if schema.columns else schema.axes[mode].name for mode in modes]
    names += [str(getattr(options, role)) for role in options.given(ROLES)]
    text = Text(path)
    names = [name for name in names if name and not name.isdecimal()]
    layout = find_layout(text, names, options.header, one_column, options.quotes != "no")
    return DelimitedTable(text, layout, trusts_quotes=options.quotes == "yes")
