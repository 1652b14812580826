"""Higher-order orthogonal iteration on placed entries. De Lathauwer, De Moor and Vandewalle, SIMAX 21(4), 2000."""

import math
from collections.abc import Callable

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.kernels.cpu.fibre_tree import level_order
from hpc_tensor.kernels.cpu.memory import Scratch
from hpc_tensor.kernels.cpu.random import stream
from hpc_tensor.kernels.cpu.ttm import TTMChain, factor_storage
from hpc_tensor.models.tucker import times_matrix, unfold
from hpc_tensor.parallel.placement import GridPlacement
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.bases import Bases, descending_eigh, leading_signs
from hpc_tensor.solvers.ranks import used_shape
from hpc_tensor.solvers.tucker.options import TuckerOptions
from hpc_tensor.solvers.tucker.unfolding import STORED_BYTES, Unfolding

OVERSAMPLING = 2  # the least; a factor's padding holds more for free
_SMALL_NNZ = 2**18  # a smaller tensor is worth solving to the last digit


class Sweeps:
    """The factors, and `core`, which is the tensor projected on them. Every method is collective."""

    def __init__(self, placement: GridPlacement, nnz: int, options: TuckerOptions, runtime: Runtime) -> None:
        self.placement, self._nnz, self._options, self._runtime = placement, nnz, options, runtime
        self.bases, self._scratch = Bases(runtime.threads, runtime.collectives()), Scratch()
        self.sizes = used_shape(placement, runtime.group)
        self.factors = [factor_storage(n_rows, 1, options.dtype) for n_rows in placement.local_shape]
        self.core = np.zeros((0,) * len(self.sizes))
        self._unfoldings: list[Unfolding] = []

    @property
    def ranks(self) -> list[int]:
        return list(self.core.shape)

    def use(self, blocks: list[Entries]) -> None:
        """Fit these entries, a block for each mode, from now on, and empty the list. No blocks free the last ones."""
        self._unfoldings, self._scratch = [], Scratch()
        threads, group = self._runtime.threads, self._runtime.group
        for mode in range(len(blocks)):
            block = blocks.pop(0)
            rows, columns, shape = self.placement.modes[mode], list(block.columns), list(self.placement.local_shape)
            is_shared = rows.collectives.group.n_procs > 1 and not self.placement.by_slices
            if self.placement.by_slices:  # Y has only the owned rows
                columns[mode] = np.subtract(columns[mode], rows.owned.start, out=columns[mode].copy(), casting="unsafe")
                shape[mode] = len(rows.index[rows.owned])
            own = Entries(tuple(columns), block.values), tuple(shape), mode
            chain = TTMChain(*own, group.broadcast(level_order(*own, threads)), threads)
            self._unfoldings.append(Unfolding(mode, chain, rows, is_shared, self.bases, self._scratch))

    def resize(self, ranks: list[int], given: list[np.ndarray] | None = None) -> None:
        """Cut the factors to `ranks`, or add random orthonormal columns; or take whole `given` factors as they are."""
        kept = tuple(slice(min(pair)) for pair in zip(ranks, self.core.shape, strict=True))
        for mode, (rank, rows) in enumerate(zip(ranks, self.placement.modes, strict=True)):
            factor = factor_storage(len(rows.index), rank + OVERSAMPLING, self._options.dtype)
            factor[:, kept[mode]] = self.factors[mode][:, kept[mode]]
            self.factors[mode] = factor
            if given is not None:
                factor[:, :rank] = given[mode][rows.index, :rank] / (np.abs(given[mode]).max() or 1)
            elif rank > self.core.shape[mode]:
                key = stream(self._options.seed, "start", mode, rank)
                self.bases.orthonormalise(factor[rows.owned], np.eye(rank), rows.index[rows.owned], key)
                rows.spread(factor)
        old, self.core = self.core, np.zeros(ranks)
        self.core[kept] = old[kept]

    def sweep(self, name: int | str, shrink: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        for mode in range(len(self.sizes)):
            self.update(mode, name, shrink)

    def update(self, mode: int, name: int | str, shrink: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        """Solve one factor: freely, or for the core that `shrink` makes of the present one."""
        unfolding, ranks, size = self._unfoldings[mode], self.ranks, self.sizes[mode]
        axes, n_columns = [mode, *unfolding.chain.order], math.prod(ranks) // ranks[mode]
        unfolding.begin(self.factors, ranks, stream(self._options.seed, "sweep", name, mode))
        if shrink:
            core = unfolding.nearest_to(shrink(self.core).transpose(axes).reshape(ranks[mode], -1))
        elif is_exact(self._options.solver, size, n_columns, self._nnz):
            core = unfolding.exactly(is_short=size <= n_columns)
        else:
            # A pass over a stored Y costs little beside making it. No choice here depends on the process count.
            n_refinements = 0 if 8 * size * n_columns > STORED_BYTES else 12 if self._nnz < _SMALL_NNZ else 2
            n_refinements += not unfold(self.core, mode).any(axis=1).all()
            core = unfolding.by_subspace(self.core.transpose(axes).reshape(ranks[mode], -1), n_refinements)
        self.core = np.ascontiguousarray(core.reshape([ranks[axis] for axis in axes]).transpose(np.argsort(axes)))

    def turn(self, mode: int, matrix: np.ndarray) -> None:
        """Multiply a factor by a matrix with orthonormal columns, and project the core to match."""
        rows = self.placement.modes[mode]
        self.bases.transform(self.factors[mode][rows.owned], matrix)
        rows.spread(self.factors[mode])
        self.core = times_matrix(self.core, mode, matrix.T)

    def align(self) -> None:
        """Turn every factor so that the core's slices are orthogonal, with the largest first."""
        for mode in range(len(self.sizes)):
            flat = unfold(self.core, mode)
            vectors = descending_eigh(flat @ flat.T)[1]
            self.turn(mode, vectors * leading_signs(flat.T @ vectors))

    def trim(self, spare: float) -> None:
        """Drop the weakest slices of the core while their squares sum to no more than `spare`."""
        while True:
            self.align()
            core = self.core
            while True:
                losses = [
                    np.sum(core.take(-1, mode) ** 2) if rank > 1 else np.inf for mode, rank in enumerate(core.shape)
                ]
                if min(losses) > spare:
                    break
                core, spare = np.delete(core, -1, int(np.argmin(losses))), spare - min(losses)
            if core.shape == self.core.shape:
                return
            self.resize(list(core.shape))


def is_exact(solver: str, n_rows: int, n_columns: int, nnz: int) -> bool:
    """Return whether a mode's vectors come from a Gram matrix."""
    if solver != "auto":
        return solver == "exact"
    cells, side = n_rows * n_columns, min(n_rows, n_columns)
    if cells <= 2**22:
        return side <= (1024 if nnz < _SMALL_NNZ else 200)
    return n_columns <= 200 and cells <= 2**26
