"""The sparse tensor: one process's share of the entries, and what the modes mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpc_tensor.entries import Entries, index_dtype, narrow_values
from hpc_tensor.errors import InputError
from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.limits import check_modes
from hpc_tensor.parallel.group import Group, group_of
from hpc_tensor.schema.schema import Schema


class SparseTensor:
    """A sparse tensor from 0-based `coords` (nnz, n_modes) and `values` (nnz,).

    In their place it takes one NumPy, SciPy, pyttb or pydata/sparse array, of which it keeps the stored entries.
    In a dense array NaN or a mask marks a missing cell, and then every other cell is an entry, zeros included.
    CuPy arrays are copied to the host, where entries are shared out before a fit sorts them on its own device.
    It is local to this process, unless an mpi4py `comm` makes it one share of a tensor; then the call is
    collective. Entries are kept as given, and each solver decides what a repeated cell means.
    """

    entries: Entries  # this process's share; shares in process order are in the order of the source
    schema: Schema
    group: Group
    nnz: int  # stored entries on all processes
    source: str  # names the data in messages
    facts: dict[str, Any]  # how it was read, for a summary: format, index base, merged repeats, notices

    def __init__(self, coords: Any, values: Any = None, shape: Sequence[int] | None = None, comm: Any = None) -> None:
        group = group_of(comm)
        with group.together():
            coords, values = on_host(coords), on_host(values)
            if values is None:
                coords, values, own_shape, missing_count = coordinates_of(coords)
                shape = own_shape if shape is None else shape
            else:
                coords, values, missing_count = _drop_masked_entries(coords, values)
            coords, values = _checked(coords, values, shape)
        tops = group.allgather([int(column.max()) + 1 if len(column) else 0 for column in coords.T])
        shapes = group.allgather(None if shape is None else tuple(map(int, shape)))
        if len(set(shapes)) > 1 or len(set(map(len, tops))) > 1:
            raise InputError("The processes disagree on the tensor's shape. Give them all the same one.")
        extent = tuple(map(max, zip(*tops, strict=True)))
        shape = shapes[0] or extent
        for mode, (top, size) in enumerate(zip(extent, shape, strict=True)):
            if top > size:
                raise InputError(f"Index {top - 1} is outside mode {mode}, of size {size}. Count from 0.")
        columns = tuple(coords[:, mode].astype(index_dtype(size)) for mode, size in enumerate(shape))
        self._hold(Entries(columns, narrow_values(values)), Schema.of_indices(shape), group, "the tensor")
        self.facts = describe_missing_cells(missing_count, group)

    @classmethod
    def of(
        cls, entries: Entries, schema: Schema, group: Group, source: str, facts: dict[str, Any] | None = None
    ) -> "SparseTensor":
        """Wrap entries that are known to be valid, with columns of `index_dtype`. Collective."""
        tensor = cls.__new__(cls)
        tensor._hold(entries, schema, group, source)
        tensor.facts = facts or {}
        return tensor

    def _hold(self, entries: Entries, schema: Schema, group: Group, source: str) -> None:
        # Shares must agree on the type of their values, or they could not be exchanged.
        counts, dtypes = zip(*group.allgather((len(entries), entries.values.dtype)), strict=True)
        values = entries.values.astype(np.result_type(*dtypes), copy=False)
        self.entries = Entries(entries.columns, values, entries.extras)
        self.schema, self.group, self.nnz, self.source = schema, group, sum(counts), source

    @property
    def shape(self) -> tuple[int, ...]:
        return self.schema.shape

    @property
    def coords(self) -> np.ndarray:
        """This process's (local_nnz, n_modes) int64 indices, as a new array."""
        return np.stack(self.entries.columns, axis=1, dtype=np.int64, casting="unsafe")

    @property
    def values(self) -> np.ndarray:
        """This process's float64 values, as a new array."""
        return self.entries.values.astype(np.float64)

    @property
    def has_missing_cells(self) -> bool:
        """Whether the source marked cells as missing, so that an absent entry is unknown and not zero."""
        return "missing_cells" in self.facts

    def check_no_missing_cells(self, purpose: str) -> None:
        """Refuse a tensor with missing cells for a `purpose` that would take them for zeros."""
        if self.has_missing_cells:
            raise InputError(
                f"{self.source}: {self.facts['missing_cells']:,} cell(s) are NaN or masked, and {purpose} would count "
                "them as 0. Use `complete`, which fits only the observed cells, or fill them in."
            )

    def __repr__(self) -> str:
        return f"SparseTensor(shape={self.shape}, nnz={self.nnz})"


def describe_missing_cells(local_count: int, group: Group) -> dict[str, Any]:
    """Return the `facts` of a tensor of which this process found `local_count` cells missing. Collective."""
    return {"missing_cells": total} if (total := sum(group.allgather(int(local_count)))) else {}


def _drop_masked_entries(coords: Any, values: Any) -> tuple[Any, Any, int]:
    """Return the entries whose values are not masked, and the number of the others."""
    if np.ma.is_masked(coords):
        raise InputError("coords has masked indices. Leave those entries out, or mask their values instead.")
    if not np.ma.is_masked(values) or np.shape(coords)[:1] != values.shape:
        return coords, values, 0
    return np.asarray(coords)[~values.mask], values.compressed(), int(values.mask.sum())


def coordinates_of(array: Any) -> tuple[np.ndarray, np.ndarray, tuple[int, ...], int]:
    """Return the coords, values and shape of an array's entries, and the number of cells that it marks as missing."""
    library = type(array).__module__.partition(".")[0]
    if library == "pyttb" and hasattr(array, "subs"):
        return array.subs, array.vals.ravel(), array.shape, 0
    if library == "scipy":
        array = array.tocoo()
        return np.transpose(array.coords), array.data, array.shape, 0
    if library == "sparse":
        if array.fill_value != 0 and not np.isnan(array.fill_value):
            raise InputError(f"The array's fill value is {array.fill_value}. Absent entries must stand for 0 or NaN.")
        array = array.asformat("coo")
        return array.coords.T, array.data, array.shape, (array.size - array.nnz) * (array.fill_value != 0)
    dense = array.double() if library == "pyttb" else array
    if not isinstance(dense, np.ndarray) or dense.dtype.kind not in "biuf":
        raise InputError(
            f"A tensor cannot be made from {getattr(dense, 'dtype', type(array).__name__)} data. Give a NumPy, "
            "SciPy, pyttb or pydata/sparse array of real numbers, coords and values, or pass a file or table to read()."
        )
    cells = np.asarray(dense)
    is_missing = np.isnan(cells) | np.ma.getmask(dense)
    is_entry = ~is_missing if np.ma.isMaskedArray(dense) or is_missing.any() else cells != 0
    return np.argwhere(is_entry), cells[is_entry], cells.shape, int(np.count_nonzero(is_missing))


def _checked(coords: Any, values: Any, shape: Sequence[int] | None) -> tuple[np.ndarray, np.ndarray]:
    try:
        coords, values = np.asarray(coords), np.array(values)
    except ValueError as error:
        raise InputError(f"coords and values must be rectangular arrays of numbers: {error}") from None
    if coords.size == 0 and shape is not None:
        coords = np.empty((0, len(shape)), np.int64)
    if (
        coords.ndim != 2
        or values.shape != coords.shape[:1]
        or coords.shape[1] != len(coords.T if shape is None else shape)
    ):
        raise InputError(f"coords has shape {coords.shape} and values {values.shape}; give (nnz, n_modes) and (nnz,).")
    check_modes(coords.shape[1], "coords")
    if coords.dtype.kind not in "iuf" or values.dtype.kind not in "biuf":
        raise InputError(
            f"coords are {coords.dtype} and values {values.dtype}; give integers and real numbers. "
            "For other ids, pass a table to read()."
        )
    valid = coords >= 0
    if coords.dtype.kind == "f":
        valid &= (coords == np.floor(coords)) & (coords < 2**53)
    if not valid.all():
        entry = np.argmin(valid.all(axis=1))
        raise InputError(f"Entry {entry} is at {coords[entry]}. Indices are whole numbers from 0.")
    if not (finite := np.isfinite(values)).all():
        entry = np.argmin(finite)
        raise InputError(
            f"The entry at {coords[entry]} is {values[entry]}. Give a finite number, or leave the entry out."
        )
    return coords, values
