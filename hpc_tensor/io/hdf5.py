"""Our HDF5 files: a kind, a format version, and a tree of dicts and lists of arrays and JSON values.

The tree's shape and small values are the JSON text in the dataset `tree`; each array is a dataset named by
its path in the tree. Checksums cover data and metadata.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.io.atomic import replacing
from hpc_tensor.permissions import PUBLIC, Readers

_CHUNK_BYTES = 2**19


class DamagedFile(InputError):
    """A file is missing, unreadable or of another kind, as opposed to sound but newer than this version."""


@dataclass(frozen=True)
class Appendable:
    """Stands in a tree for an empty column, to `append` to."""

    dtype: np.dtype
    chunk_rows: int


def write_tree(path: Path, kind: str, version: int, tree: dict[str, Any], readers: Readers = PUBLIC) -> None:
    """Write a whole file, atomically. Keys must be text without slashes."""
    with replacing(path, readers) as temporary, new_tree(temporary, kind, version, tree):
        pass


@contextmanager
def new_tree(path: Path, kind: str, version: int, tree: dict[str, Any]) -> Iterator[h5py.File]:
    """Write a tree and yield its file."""
    # With a chunk cache, a full disk ends in a segfault and not an OSError.
    try:
        with h5py.File(path, "w", libver="v110", rdcc_nbytes=0, locking=False) as file:
            file.attrs.update(format=np.bytes_(f"hpc_tensor {kind}"), version=version)
            text = json.dumps(_store(file, "", tree))
            _write_array(file, "tree", np.frombuffer(text.encode(), np.uint8))
            yield file
    except RuntimeError as error:  # closing fails too after a failed write, and hides its cause
        raise (error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error))) from None


def append(column: h5py.Dataset, values: np.ndarray) -> None:
    column.resize((len(column) + len(values),))
    column[len(column) - len(values) :] = values


def _store(file: h5py.File, name: str, item: Any) -> Any:
    if isinstance(item, np.ndarray):
        _write_array(file, name, item)
        return {"$dataset": name}
    if isinstance(item, Appendable):
        file.create_dataset(name, (0,), item.dtype, maxshape=(None,), chunks=(item.chunk_rows,), fletcher32=True)
        return {"$dataset": name}
    if isinstance(item, dict):
        return {key: _store(file, f"{name}/{key}", value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_store(file, f"{name}/{n}", value) for n, value in enumerate(item)]
    return item.item() if isinstance(item, np.generic) else item


def _write_array(file: h5py.File, name: str, array: np.ndarray) -> None:
    if array.size == 0 or array.ndim == 0:  # these cannot be chunked, so neither checksummed
        file.create_dataset(name, data=array)
        return
    n_rows = min(len(array), math.ceil(_CHUNK_BYTES / array[0].nbytes))
    file.create_dataset(name, data=array, chunks=(n_rows, *array.shape[1:]), fletcher32=True)


@contextmanager
def open_tree(path: Path, kind: str, newest: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield a file's version and tree, with its arrays as datasets that can be sliced inside the block."""
    if not path.is_file():
        raise DamagedFile(f"{path}: no such file. Check the name and the working folder.")
    try:
        # Given a name, HDF5 would share a handle that this process has open, and refuse its other locking flags.
        with path.open("rb") as stream, h5py.File(stream, "r", locking=False) as file:
            found = stated.decode(errors="replace") if isinstance(stated := file.attrs.get("format"), bytes) else ""
            if found != f"hpc_tensor {kind}":
                held = f"an {found}" if found else "another program's HDF5 file"
                raise DamagedFile(f"{path}: is {held}, not an hpc_tensor {kind}. Check which file goes where.")
            if (version := int(file.attrs["version"])) > newest:
                raise InputError(
                    f"{path}: has {kind} format version {version}, and this hpc_tensor reads up to "
                    f"{newest}. Upgrade hpc_tensor."
                )
            link = lambda item: file[item["$dataset"]] if "$dataset" in item else item  # noqa: E731
            yield version, json.loads(file["tree"][()].tobytes(), object_hook=link)
    except (OSError, KeyError, RuntimeError) as error:
        raise DamagedFile(
            f"{path}: is damaged, cut short or not an hpc_tensor {kind} ({error}). Restore it or write it again."
        ) from None


def in_memory(item: Any) -> Any:
    """Return part of an open tree with its datasets read."""
    if isinstance(item, h5py.Dataset):
        return item[...]
    if isinstance(item, dict):
        return {key: in_memory(value) for key, value in item.items()}
    return [in_memory(value) for value in item] if isinstance(item, list) else item
