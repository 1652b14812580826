"""Entries whose ids are indices, as a file or an array gave them, and the choice of their index base."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from hpc_tensor.entries import Entries, index_dtype, narrow_values
from hpc_tensor.errors import InputError
from hpc_tensor.io.id_maps import IdMaps
from hpc_tensor.parallel.group import Group
from hpc_tensor.schema.readings import Witness
from hpc_tensor.schema.schema import Schema
from hpc_tensor.tensor import SparseTensor, describe_missing_cells


def extent(column: np.ndarray, group: Group) -> tuple[int, int]:
    """Return the lowest and highest index on any process, or (1, 0) if there is none. Collective."""
    found = [pair for pair in group.allgather(len(column) and (int(column.min()), int(column.max()))) if pair]
    return min((low for low, _ in found), default=1), max((high for _, high in found), default=0)


def even_share(count: int, group: Group) -> tuple[int, int]:
    """Return where this process's part of `count` things starts and stops."""
    return count * group.process // group.n_procs, count * (group.process + 1) // group.n_procs


@dataclass
class Indexed:
    """One process's share, with the indices as they were written."""

    source: str
    format: str
    columns: list[np.ndarray]
    values: np.ndarray
    shape: Sequence[int] | None = None  # where the file states it
    base: int | None = None  # where the file settles it
    has_values: bool = True
    place: Callable[[int], str] | None = None  # `file:line` of a row
    notices: list[str] = field(default_factory=list)  # doubts about how it was read
    id_maps: IdMaps | None = None
    missing_count: int = 0  # of the cells in this share that are NaN

    def where(self, row: int) -> str:
        return self.place(row) if self.place else self.source

    def tensor(self, group: Group, bases: Sequence[int] | None = None) -> SparseTensor:
        """Count from 0, in place. Without `bases`, a mode that holds a 0 counts from 0, else from 1. Collective."""
        extents = [extent(column, group) for column in self.columns]
        notices, is_guessed = ([], False) if bases else (self.notices, self.base is None)
        if bases is None:
            bases = [min(low, 1) if self.base is None else self.base for low, _ in extents]
            if len(set(bases)) > 1:
                zero = ", ".join(str(mode) for mode, base in enumerate(bases, 1) if base == 0)
                notices.append(f"Only mode {zero} holds a 0, so the others count from 1; --index-base overrides that.")
        shape = tuple(self.shape or (max(0, high + 1 - base) for (_, high), base in zip(extents, bases, strict=True)))
        unmapped_axes = Schema.of_indices(shape, tuple(bases)).axes
        shape = self._apply_map_sizes(shape, bases)
        for mode, ((low, high), base, size) in enumerate(zip(extents, bases, shape, strict=True)):
            if low <= high and (low < base or high >= size + base):
                column = self.columns[mode]
                Witness(lambda row, at=column: f"{self.where(row)}: holds the index {at[row]}", group.allgather).refuse(  # type: ignore[misc]
                    (column < base) | (column >= size + base),
                    f"but mode {mode + 1} runs from {base} to {size + base - 1}. Correct the entry, the stated sizes "
                    "or --index-base.",
                )
            if base:
                self.columns[mode] -= base
            self.columns[mode] = self.columns[mode].astype(index_dtype(size), copy=False)
        entries, schema = Entries(tuple(self.columns), self.values), Schema.of_indices(shape, tuple(bases))
        schema = replace(schema, base_is_guessed=is_guessed)
        facts = {"format": self.format, "index_base": list(bases), "notices": notices}
        facts |= describe_missing_cells(self.missing_count, group)
        if self.id_maps:
            schema = replace(self.id_maps.apply_to(schema), unmapped_axes=unmapped_axes)
            facts |= {"modes": self.id_maps.names}
        return SparseTensor.of(entries, schema, group, self.source, facts)

    def _apply_map_sizes(self, shape: tuple[int, ...], bases: Sequence[int]) -> tuple[int, ...]:
        """Return `shape` with the length of each mode's map, which must cover the indices or equal a stated size."""
        sizes = list(shape)
        for mode, axis in self.id_maps.axes.items() if self.id_maps else ():
            if (
                shape[mode] > axis.size
                or (self.shape and shape[mode] != axis.size)
                or (not self.shape and bases[mode] == 0)
            ):
                raise InputError(
                    f"{self.source}: mode {mode + 1} runs from {bases[mode]} to {shape[mode] + bases[mode] - 1}, but "
                    f"its .map file has {axis.size:,} ids. Convert the data again, or remove the maps of another file."
                )
            sizes[mode] = axis.size
        return tuple(sizes)


def remove_id_maps(tensor: SparseTensor) -> SparseTensor:
    """Return a tensor as release 0.1.0 read it, without any .map files, for resuming its checkpoint. Collective."""
    if not (axes := tensor.schema.unmapped_axes):
        return tensor
    columns = (
        column.astype(index_dtype(axis.size), copy=False)
        for column, axis in zip(tensor.entries.columns, axes, strict=True)
    )
    schema = replace(tensor.schema, axes=axes, columns=(), roles={}, unmapped_axes=())
    notice = (
        f"The checkpoint is of release 0.1.0, which read no .map files, so the ids of {tensor.source} stay its "
        "indices. Give --checkpoint a new directory for a model with the ids of the maps."
    )
    facts = tensor.facts | {"modes": [axis.name for axis in axes], "notices": [*tensor.facts["notices"], notice]}
    return SparseTensor.of(replace(tensor.entries, columns=tuple(columns)), schema, tensor.group, tensor.source, facts)


def nonzero_cells(
    source: str,
    format: str,
    values: np.ndarray,
    first: int,
    shape: Sequence[int],
    order: Literal["C", "F"],
    has_missing: bool = False,
) -> Indexed:
    """Return the nonzero ones of a dense array's cells from number `first` on; with `has_missing`, all but NaN."""
    held = np.flatnonzero(~np.isnan(values) if has_missing else values)
    kept, columns = narrow_values(np.asarray(values[held])), []
    held += first
    for size in shape if order == "F" else reversed(shape):
        columns.append((held % max(size, 1)).astype(index_dtype(size)))
        held //= max(size, 1)
    missing_count = (len(values) - len(kept)) * has_missing
    return Indexed(
        source, format, columns if order == "F" else columns[::-1], kept, shape, 0, missing_count=missing_count
    )
