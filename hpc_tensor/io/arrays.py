"""NumPy `.npy` files, which are dense, and SciPy's sparse `.npz` files."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.io.indexed import Indexed, even_share, nonzero_cells
from hpc_tensor.limits import check_modes
from hpc_tensor.parallel.group import Group
from hpc_tensor.tensor import SparseTensor


@contextmanager
def _readable(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: cannot be read as {what}: {str(error).rstrip('.')}.") from None


def read_npy(path: Path, group: Group) -> Indexed:
    """Each process maps the file and takes the entries of its own part. NaN marks a missing cell. Collective."""
    with group.together():
        with _readable(path, "an array from numpy.save"):
            array = np.lib.format.open_memmap(path, "r")
        check_modes(array.ndim, path)
        if array.dtype.kind not in "biuf":
            raise InputError(f"{path}: holds {array.dtype} data. Give real numbers.")
        first, stop = even_share(array.size, group)
        cells = array.ravel("K")[first:stop]
    has_missing = any(group.allgather(bool(np.isnan(cells.min(initial=0)))))
    with group.together():
        order: Literal["C", "F"] = "C" if array.flags.c_contiguous else "F"
        found = nonzero_cells(str(path), "npy", cells, first, array.shape, order, has_missing)
        if len(wrong := np.flatnonzero(~np.isfinite(found.values))):
            cell = [int(column[wrong[0]]) for column in found.columns]
            raise InputError(
                f"{path}: the cell {cell} is {found.values[wrong[0]]}. Give a finite number, or NaN for a missing cell."
            )
    return found


def read_npz(path: Path, group: Group) -> Indexed:
    """A zip archive has no byte ranges, so process 0 reads it and deals it out. Collective."""
    from scipy.sparse import load_npz

    whole = None
    with group.together(), _readable(path, "a sparse array from scipy.sparse.save_npz"):
        if group.process == 0:
            array = load_npz(path)
            if hasattr(array, "check_format"):
                array.check_format(full_check=True)
            whole = SparseTensor(array)
    shape, empty = group.broadcast(whole and (whole.shape, whole.entries.take(slice(0))))  # type: ignore[misc]
    entries: Entries = whole.entries if whole else empty
    counts = np.diff(len(entries) * np.arange(group.n_procs + 1) // group.n_procs)
    share = entries.map(lambda array: group.alltoall(array, counts))
    return Indexed(str(path), "npz", list(share.columns), share.values, shape, 0)
