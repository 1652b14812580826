"""Our HDF5 tensor file: the schema, and one checksummed column for each mode, the values and each extra."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpc_tensor.entries import Entries, index_dtype
from hpc_tensor.errors import InputError
from hpc_tensor.io.hdf5 import Appendable, append, in_memory, new_tree, open_tree
from hpc_tensor.io.indexed import even_share
from hpc_tensor.parallel.group import Group
from hpc_tensor.schema.schema import Schema
from hpc_tensor.tensor import SparseTensor

VERSION = 1


@contextmanager
def tensor_sink(
    path: Path, schema: Schema, example: Entries, missing_count: int
) -> Iterator[Callable[[Entries], None]]:
    """Yield a function that appends entries with the types of `example`."""
    types: Any = example.map(lambda array: Appendable(array.dtype, min(2**17, max(256, len(array)))))  # type: ignore[arg-type, return-value]
    tree = {"schema": schema.to_tree(), "indices": types.columns, "values": types.values, "extras": types.extras}
    if missing_count:
        tree["missing_cells"] = missing_count
    with new_tree(path, "tensor", VERSION, tree) as file:

        def put(entries: Entries) -> None:
            append(file["values"], entries.values)
            for mode, column in enumerate(entries.columns):
                append(file[f"indices/{mode}"], column)
            for name, column in entries.extras.items():
                append(file[f"extras/{name}"], column)

        yield put


def read_tensor(path: Path, group: Group) -> SparseTensor:
    """Each process reads its own range of every column. Collective."""
    with group.together(), open_tree(path, "tensor", VERSION) as (_, tree):
        schema = Schema.from_tree(in_memory(tree["schema"]))
        share = slice(*even_share(len(tree["values"]), group))
        entries = Entries(tuple(tree["indices"]), tree["values"], tree["extras"]).take(share)
        for mode, (column, size) in enumerate(zip(entries.columns, schema.shape, strict=True)):
            if (
                column.dtype != index_dtype(size)
                or len(column) != len(entries)
                or (len(column) and column.max() >= size)
            ):
                raise InputError(f"{path}: the dataset indices/{mode} does not fit the shape. Write the file again.")
    bases = [getattr(axis, "base", None) for axis in schema.axes]
    facts = {"format": "hdf5"} | (
        {"modes": [axis.name for axis in schema.axes]} if None in bases else {"index_base": bases}
    )
    if "missing_cells" in tree:
        facts["missing_cells"] = tree["missing_cells"]
    return SparseTensor.of(entries, schema, group, str(path), facts)
