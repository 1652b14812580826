"""MTTKRP on a GPU, from a copy of the entries sorted by each mode's rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cupy
import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.kernels.cuda import programs
from hpc_tensor.kernels.cuda.launching import Array, blocks_for, gathered, in_fours, launch
from hpc_tensor.kernels.cuda.programs import BLOCK, Layout
from hpc_tensor.limits import MAX_MODES

_SORTING_BYTES = 40  # for each entry, while one copy is made


class SortedCopy(NamedTuple):
    """Entries in the order of one mode's rows. The arrays are `in_fours`."""

    nnz: int
    rows: Array  # uint32
    others: Array  # (n_modes - 1, ...) uint32
    values: Array  # empty for ones

    @classmethod
    def of(cls, entries: Entries, mode: int, dtype: np.dtype) -> "SortedCopy":
        rows = cupy.asarray(entries.columns[mode]).astype(np.uint32)
        order = rows.argsort()  # stable, so a sum has the same order in every run
        rows = in_fours(rows[order])
        others = cupy.zeros((len(entries.columns) - 1, len(rows)), np.uint32)
        for n, column in enumerate(entries.columns[:mode] + entries.columns[mode + 1 :]):
            others[n, : len(entries)] = cupy.asarray(column)[order]
        return cls(len(entries), rows, others, in_fours(cupy.asarray(entries.values)[order].astype(dtype, copy=False)))

    def multiply(self, factors: Sequence[Array], out: Array, half: bool) -> None:
        """Overwrite padded `out` with the MTTKRP of the other modes' `factors`, which are already `gathered`."""
        layout = Layout(out.shape[1], out.dtype, half)
        source, n_panels = programs.mttkrp(layout, len(factors)), -(-layout.n_packs // layout.lanes)

        def run(name: str, n_terms: int, *arguments: Array) -> Array:
            seams = cupy.empty((-(-n_terms // programs.SPAN), layout.width), layout.dtype)
            launch(source, name, (blocks_for(len(seams), layout), n_panels), BLOCK, self.rows, *arguments, out, seams)
            return seams

        out.fill(0)
        sizes = np.int32(len(self.values) > 0), np.int64(self.nnz), np.int64(len(self.rows))
        unused = [factors[0]] * (MAX_MODES - 1 - len(factors))
        seams, step = run("mttkrp", self.nnz, self.others, self.values, *sizes, *factors, *unused), programs.SPAN
        while len(seams) > 1:
            seams, step = (
                run("add_seams", len(seams), np.int64(step), seams, np.int64(len(seams))),
                step * programs.SPAN,
            )


def copies_bytes(entries: Entries, n_copies: int, dtype: np.dtype) -> int:
    """Return the most memory that making and keeping some `SortedCopy`s takes."""
    return len(entries) * (n_copies * (4 * len(entries.columns) + dtype.itemsize) + _SORTING_BYTES)


class Plan:
    """The GPU's form of the CPU's `Plan`. It keeps no partial products."""

    def __init__(self, entries: Entries, dtype: np.dtype, half: bool) -> None:
        self._copies, self._half = [SortedCopy.of(entries, mode, dtype) for mode in range(len(entries.columns))], half

    def run(self, factors: list[Array], mode: int, add: bool = False, stages: Iterable[slice] = ()) -> None:
        assert not add, "only the parts of a CPU's plan add"
        others = [gathered(factor, self._half) for n, factor in enumerate(factors) if n != mode]
        self._copies[mode].multiply(others, factors[mode], self._half)
        list(stages)

    def forget(self) -> None:
        pass
