"""Tensors out, in every format that is read. Entries arrive in batches, so no process need hold them all."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.io.id_maps import list_sidecar_paths, remove_stale_sidecars, write_sidecars
from hpc_tensor.io.ordered import Put, byte_sink, compressed, ordered_writer
from hpc_tensor.io.text import COMPRESSIONS, suffix_of
from hpc_tensor.limits import require_memory
from hpc_tensor.parallel.group import Group
from hpc_tensor.schema.axes import IndexAxis
from hpc_tensor.schema.ids import Ids
from hpc_tensor.schema.schema import Schema

TABLES = ("csv", "tsv", "dat", "parquet")
ONE_A_CELL = ("sptensor", "tensor", "npy")  # they, or their readers, cannot take a cell twice
FORMATS = ("tns", "hdf5", "mtx", "npz", *ONE_A_CELL, *TABLES)
_ALIASES = {"h5": "hdf5", "txt": "sptensor"}
_ROWS = 2**18


@dataclass(frozen=True)
class Stream:
    """This process's entries, in one or more batches whose types agree on all processes."""

    schema: Schema
    batches: Callable[[], Iterable[Entries]]
    example: Entries
    missing_count: int = 0  # of the cells that the source marked as missing


def joined(parts: list[Entries]) -> Entries:
    columns = tuple(map(np.concatenate, zip(*(part.columns for part in parts), strict=True)))
    return Entries(columns, np.concatenate([part.values for part in parts]))


def tensor_format(path: Path, stated: str | None) -> str:
    suffix = suffix_of(path)[1:]
    if (format := stated or _ALIASES.get(suffix, suffix)) not in FORMATS:
        raise InputError(
            f"{path}: its suffix names no format. Use .h5, .tns, .txt (Tensor Toolbox), .mtx, .npz, .npy, .csv, "
            ".tsv, .dat or .parquet, or give --format."
        )
    if format in ("hdf5", "npz", "npy", "parquet") and path.suffix.lower() in COMPRESSIONS:
        raise InputError(f"{path}: only text formats can be compressed. Drop the {path.suffix}.")
    return format


def list_output_paths(path: Path, format: str, schema: Schema) -> list[Path]:
    """Return `path`, and the files that keep the ids and names which a format of indices cannot hold."""
    return [path] if format in ("hdf5", *TABLES) else [path, *list_sidecar_paths(path, schema)]


def write_tensor(path: Path, format: str, stream: Stream, group: Group) -> int:
    """Write the entries of all processes, and return their number. Collective."""
    schema, written = stream.schema, 0
    with ExitStack() as maps:
        with group.together():
            if group.process == 0:
                maps.enter_context(remove_stale_sidecars(path, paths := list_output_paths(path, format, schema)))
                if len(paths) > 1:
                    write_sidecars(path, schema, maps)
        with _writer(path, format, stream, group) as put:
            for batch in stream.batches():
                for start in range(0, len(batch), _ROWS):
                    put(batch.take(slice(start, start + _ROWS)))
                written += len(batch)
        with group.together():
            maps.close()
    return sum(group.allgather(written))


@contextmanager
def _writer(path: Path, format: str, stream: Stream, group: Group) -> Iterator[Put]:
    schema = stream.schema
    if format in TABLES:
        from hpc_tensor.io.table_writer import table_writer

        with table_writer(path, group, format, schema.readers) as write:
            columns = _table_columns(schema)
            write(columns(stream.example.take(slice(0))))
            yield lambda entries: write(columns(entries))
    elif format == "hdf5":
        from hpc_tensor.io.tensor_file import tensor_sink

        with ordered_writer(
            path, lambda name: tensor_sink(name, schema, stream.example, stream.missing_count), group, schema.readers
        ) as put:
            yield put
    elif format in ("npz", "npy", "tensor"):
        with group.together():
            if format != "npz" and group.process == 0:
                require_memory(8 * math.prod(schema.shape), f"{path}: a dense array", "Choose a sparse format.")
        with ordered_writer(path, lambda name: _array_sink(name, path, format, stream), group, schema.readers) as put:
            yield put
    else:
        header = _header(path, format, stream, group)
        with ordered_writer(path, byte_sink, group, schema.readers) as put:
            put(compressed(header.encode(), path) if group.process == 0 else b"")
            yield lambda entries: put(
                number_lines([*(at.astype(np.int64) + 1 for at in entries.columns), entries.values], path)
            )


def number_lines(columns: Iterable[np.ndarray], path: Path) -> bytes:
    """Return lines of numbers that read back exactly as float64, compressed if `path` asks for that."""
    from hpc_tensor.io.arrow import to_arrow
    from hpc_tensor.io.table_writer import text_rows

    arrays = [to_arrow(column.astype(np.float64) if column.dtype.kind == "f" else column) for column in columns]
    return compressed(text_rows(arrays, " "), path)


def toolbox_header(kind: str, shape: Iterable[int], *more: object) -> str:
    sizes = list(map(str, shape))
    return "".join(f"{line}\n" for line in (kind, len(sizes), " ".join(sizes), *more))


def _header(path: Path, format: str, stream: Stream, group: Group) -> str:
    if format == "tns":
        return ""
    shape = stream.schema.shape
    if format == "mtx" and len(shape) != 2:
        raise InputError(f"{path}: Matrix Market holds 2 modes, and this tensor has {len(shape)}. Use .tns or .h5.")
    nnz = sum(group.allgather(sum(map(len, stream.batches()))))
    if format == "sptensor":
        return toolbox_header(format, shape, nnz)
    return f"%%MatrixMarket matrix coordinate real general\n{shape[0]} {shape[1]} {nnz}\n"


def _table_columns(schema: Schema) -> Callable[[Entries], dict[str, np.ndarray | Ids]]:
    labels = [None if isinstance(axis, IndexAxis) else axis.ids(np.arange(axis.size)) for axis in schema.axes]

    def columns(entries: Entries) -> dict[str, np.ndarray | Ids]:
        numbers = {
            name: array.astype(np.float64) for name, array in {"value": entries.values, **entries.extras}.items()
        }
        ids = {
            axis.name + "_id" * (axis.name in numbers): axis.ids(column) if distinct is None else Ids(distinct, column)
            for axis, distinct, column in zip(schema.axes, labels, entries.columns, strict=True)
        }
        return ids | numbers

    return columns


@contextmanager
def _array_sink(name: Path, path: Path, format: str, stream: Stream) -> Iterator[Put]:
    """These formats are written from one whole array."""
    shape = stream.schema.shape
    with name.open("wb") as file:
        if format == "npz":
            from scipy.sparse import coo_array, save_npz

            parts = [stream.example.take(slice(0))]
            yield parts.append
            whole = joined(parts)
            save_npz(file, coo_array((whole.values.astype(np.float64), whole.columns), shape=shape), compressed=False)
            return
        dense = np.zeros(shape, order="C" if format == "npy" else "F")
        yield lambda entries: np.add.at(dense, entries.columns, entries.values)
        if format == "npy":
            np.save(file, dense)
            return
        file.write(compressed(toolbox_header(format, shape).encode(), path))
        for start in range(0, dense.size, _ROWS):
            file.write(number_lines([dense.ravel("F")[start : start + _ROWS]], path))
