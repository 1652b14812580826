"""The tensor-train solver. Its loss is ‖X − M‖²."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.kernels.cpu.ttm import whole_lines
from hpc_tensor.limits import MAX_RANK, require_memory
from hpc_tensor.models.tt import TensorTrain, allowed_bonds, slice_shapes
from hpc_tensor.options import option
from hpc_tensor.parallel.entries import merge_repeats
from hpc_tensor.parallel.placement import place_on_grid
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.base import Score, State
from hpc_tensor.solvers.numerics import in_units
from hpc_tensor.solvers.ranks import (
    DEFAULT_RANK,
    RankOptions,
    each_bond,
    given_factors,
    grow_to_energy,
    highest_rank,
    listed,
    lowering,
)
from hpc_tensor.solvers.tt.svd import tt_svd
from hpc_tensor.solvers.tt.sweeps import Sweeps
from hpc_tensor.tensor import SparseTensor

_STARTS = ("auto", "svd", "random")
_MOST_SVD_CELLS = 2**23  # entries times rank, for auto
_MOST_TRIED_RANK = 64  # for --energy without --rank, within the next limit
_MOST_TRIED_CELLS = 2**26
_TRIAL_SWEEPS = 3


@dataclass(frozen=True, kw_only=True)
class TTOptions(RankOptions):
    checkpoint_kind = "tt"
    is_absent_zero = True
    init: str | Any = option("auto", "The start: svd, random, auto (svd unless the tensor is large), or a model file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_start(self.init, _STARTS)


class TrainALS:
    def __init__(self, tensor: SparseTensor, options: TTOptions, runtime: Runtime) -> None:
        self._group, shape = runtime.group, tensor.shape
        asked, given = _asked_bonds(shape, options)
        _check_memory(tensor, allowed_bonds(asked, shape), options)
        entries, self._n_merged = merge_repeats(tensor.entries, runtime.group, runtime.threads)
        self._nnz = tensor.nnz - self._n_merged
        entries, self._unit, self._norm = in_units(entries, tensor)
        placement, block = place_on_grid(entries, shape, runtime)
        self._sweeps = sweeps = Sweeps(placement, block, options.dtype, options.seed, runtime)
        del block

        def start(bonds: list[int]) -> None:
            cores, is_small = given, self._nnz * max(bonds) <= _MOST_SVD_CELLS
            if cores is None and (options.init == "svd" or (options.init != "random" and is_small)):
                cores = tt_svd(entries, shape, bonds, runtime)
            parts = zip(cores or (), placement.modes, strict=False)
            sweeps.start(bonds, [core[rows.index] / (np.abs(core).max() or 1) for core, rows in parts] or None)

        def energy_at(bonds: list[int]) -> float:
            start(bonds)
            return [sweeps.sweep(f"trial {n}") for n in range(_TRIAL_SWEEPS)][-1] / self._norm**2

        bonds = allowed_bonds(asked, sweeps.sizes)
        if options.energy is None:
            start(bonds)
            self._notices = lowering(asked, bonds)
        else:
            spare, self._notices = grow_to_energy(
                options.energy, bonds, lambda tried: allowed_bonds(tried, sweeps.sizes), energy_at
            )
            sweeps.trim(spare * self._norm**2)

    def step(self, iteration: int) -> Score:
        # Cancellation can take the difference just below zero.
        residual = max(self._norm**2 - self._sweeps.sweep(iteration), 0.0)
        return Score(residual * self._unit * self._unit, fit=1 - math.sqrt(residual) / self._norm)

    def state(self) -> State:
        modes = enumerate(self._sweeps.placement.modes)
        return State({f"core{mode}": rows.owned_rows(self._sweeps.slices(mode)) for mode, rows in modes}, {})

    def restore(self, state: State) -> None:
        self.state().fill(state)
        for mode in range(len(self._sweeps.tables)):
            self._sweeps.spread(mode)

    def summary(self) -> dict[str, Any]:
        return {
            "nnz": self._nnz,
            "rank": self._sweeps.ranks[1:-1],
            "duplicates": self._n_merged,
            "norm": self._norm * self._unit,
            **self._sweeps.placement.summary(),
            "notices": self._notices,
        }

    def model(self, everywhere: bool) -> TensorTrain:
        del self._sweeps.entries
        slices = [own.gather(self._group, everywhere) for own in self.state().rows.values()]
        if self._unit != 1:  # float32 might not hold it
            slices[0] = slices[0].astype(np.float64) * self._unit
        factors = [own.reshape(len(own), own.shape[1] * own.shape[2]) for own in slices]
        return TensorTrain(factors, self._sweeps.ranks[1:-1])


def _asked_bonds(shape: tuple[int, ...], options: TTOptions) -> tuple[list[int], list[np.ndarray] | None]:
    """Return the ranks that the options ask for, and the (size, rank before, rank after) cores that they give."""
    bonds = None if options.rank is None else each_bond(options.rank, len(shape))
    if options.init is not None and not isinstance(options.init, str):
        start = options.init
        if isinstance(start, list | tuple):
            start = [np.moveaxis(c, 1, 0).reshape(c.shape[1], -1) if getattr(c, "ndim", 0) == 3 else c for c in start]
        factors, found = given_factors(start, shape, None), [1]
        for factor in factors:
            found.append(0 if not found[-1] or factor.shape[1] % found[-1] else factor.shape[1] // found[-1])
        if found[-1] != 1 or max(found) > MAX_RANK or bonds not in (None, found[1:-1]):
            raise InputError("--init is not a tensor train of this --rank. Give a tt model, or its cores.")
        parts = zip(factors, slice_shapes(found[1:-1]), strict=True)
        return found[1:-1], [factor.reshape(len(factor), *own) for factor, own in parts]
    if bonds is None and options.energy is not None:
        most = highest_rank(lambda rank: _n_cells(shape, [rank] * (len(shape) - 1)) <= _MOST_TRIED_CELLS)
        return [min(max(most, DEFAULT_RANK), _MOST_TRIED_RANK)] * (len(shape) - 1), None
    return bonds or [DEFAULT_RANK] * (len(shape) - 1), None


def _n_cells(shape: tuple[int, ...], bonds: list[int]) -> int:
    slices = slice_shapes(allowed_bonds(bonds, shape))
    return sum(size * before * after for size, (before, after) in zip(shape, slices, strict=True))


def _check_memory(tensor: SparseTensor, bonds: list[int], options: TTOptions) -> None:
    shape, dtype = tensor.shape, np.dtype(options.dtype)
    heights = [1, *map(max, slice_shapes(bonds)[1:-1]), 1]
    tables = [size * height * whole_lines(max(bonds), dtype) for size, height in zip(shape, heights, strict=True)]
    # A table is copied when it is turned round, and the model is gathered beside them all.
    cells = sum(tables) + max(2 * max(tables), _n_cells(shape, bonds))
    sparse = 48 * max(bonds) * len(tensor.entries) * (isinstance(options.init, str) and options.init == "svd")
    sizes = " x ".join(f"{size:,}" for size in shape)
    with tensor.group.together():
        require_memory(
            cells * dtype.itemsize + (16 * sum(shape) + sparse) * tensor.group.node.n_procs,
            f"{tensor.source}: the cores of a {sizes} tensor at rank {listed(bonds)}",
            "Lower --rank, put the longest modes first and last, or read the indices as ids with --modes.",
        )
