"""The Tucker solver. Its loss is ‖X − M‖² and any penalties on the core."""

import math
from typing import Any

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.kernels.cpu.dense import column_extremes
from hpc_tensor.kernels.cpu.random import stream
from hpc_tensor.kernels.cpu.ttm import whole_lines
from hpc_tensor.limits import MAX_RANK, require_memory
from hpc_tensor.models.tucker import Tucker, allowed_ranks, unfold
from hpc_tensor.parallel.entries import merge_repeats
from hpc_tensor.parallel.placement import place_for_each_mode
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.base import Score, State
from hpc_tensor.solvers.numerics import in_units
from hpc_tensor.solvers.ranks import (
    DEFAULT_RANK,
    each_rank,
    given_factors,
    grow_to_energy,
    highest_rank,
    listed,
    lowering,
)
from hpc_tensor.solvers.tucker.options import TuckerOptions
from hpc_tensor.solvers.tucker.shrinkage import Shrinkage
from hpc_tensor.solvers.tucker.starts import hosvd_factor, sampled_slices
from hpc_tensor.solvers.tucker.sweeps import OVERSAMPLING, Sweeps
from hpc_tensor.tensor import SparseTensor

_TRIAL_SWEEPS = 3  # on a sample, at each rank that --energy tries, and before a penalty applies
_PARTIAL_ROW_COST = 6  # a row of Y is sent once, or a factor's row there and back in each of about three passes
_MOST_TRIED_CELLS = 2**18  # of a core, for --energy without --rank


class HOOI:
    def __init__(self, tensor: SparseTensor, options: TuckerOptions, runtime: Runtime) -> None:
        self._options, self._runtime = options, runtime
        asked, given = _asked_ranks(tensor.shape, options)
        _check_memory(tensor, allowed_ranks(asked, tensor.shape), options, runtime)
        entries, self._n_merged = merge_repeats(tensor.entries, runtime.group, runtime.threads)
        self._nnz = tensor.nnz - self._n_merged
        entries, self._unit, self._norm = in_units(entries, tensor)
        placement, blocks = place_for_each_mode(entries, tensor.shape, _PARTIAL_ROW_COST, runtime)
        self._sweeps = sweeps = Sweeps(placement, self._nnz, options, runtime)
        ranks = allowed_ranks(asked, sweeps.sizes)
        first = ranks if options.energy is None else allowed_ranks([min(4, rank) for rank in ranks], sweeps.sizes)
        if given is None and options.init == "hosvd":
            # The first mode is solved before it is read, so it needs no start.
            given = [np.zeros((tensor.shape[0], first[0]))]
            given += [hosvd_factor(entries, tensor.shape[m], m, first[m], runtime) for m in range(1, len(first))]
        del entries
        sweeps.resize(first, given)
        self._start(blocks, is_sampled=given is None and options.init == "sampled")

        self._notices = lowering(asked, ranks)
        if options.energy is not None:
            spare, self._notices = grow_to_energy(
                options.energy, ranks, lambda tried: allowed_ranks(tried, sweeps.sizes), self._energy_at
            )
            sweeps.trim(spare * self._norm**2)
        self._shrink = None
        if options.core_l1 or options.group_l1:
            self._energy_at(ranks)  # a start's core is so small that a penalty would wipe it out
            sweeps.align()
            self._shrink = Shrinkage(options.core_l1 / self._unit, options.group_l1 / self._unit)

    def _start(self, blocks: list[Entries], is_sampled: bool) -> None:
        sweeps = self._sweeps
        if not is_sampled:
            return sweeps.use(blocks)
        mode, key = int(np.argmax(sweeps.sizes)), stream(self._options.seed, "slices")
        rows, rank = sweeps.placement.modes[mode], sweeps.ranks[mode]
        sweeps.use(sampled_slices(blocks, mode, rows, sweeps.sizes[mode], rank, key, self._runtime))
        for n in range(_TRIAL_SWEEPS):
            sweeps.sweep(f"sample {n}")
        sweeps.use(blocks)
        sweeps.update(mode, "the rows that were not drawn")

    def _energy_at(self, ranks: list[int]) -> float:
        self._sweeps.resize(ranks)
        for n in range(_TRIAL_SWEEPS):
            self._sweeps.sweep(f"trial {n} at {ranks}")
        return float(np.sum(self._sweeps.core**2)) / self._norm**2

    def _core(self) -> np.ndarray:
        return self._shrink(self._sweeps.core) if self._shrink else self._sweeps.core

    def step(self, iteration: int) -> Score:
        self._sweeps.sweep(iteration, self._shrink)
        core = self._core()
        # Cancellation can take the difference just below zero.
        residual = max(self._norm**2 - float(np.vdot(core, 2 * self._sweeps.core - core)), 0.0)
        loss = residual + (self._shrink.penalty(core) if self._shrink else 0.0)
        return Score(loss * self._unit * self._unit, fit=1 - math.sqrt(residual) / self._norm)

    def state(self) -> State:
        sweeps = self._sweeps
        rows = {
            f"factor{mode}": rows.owned_rows(sweeps.factors[mode][:, : sweeps.ranks[mode]])
            for mode, rows in enumerate(sweeps.placement.modes)
        }
        return State(rows, {"core": sweeps.core})

    def restore(self, state: State) -> None:
        self.state().fill(state)
        for rows, factor in zip(self._sweeps.placement.modes, self._sweeps.factors, strict=True):
            rows.spread(factor)

    def _kept_columns(self, core: np.ndarray) -> list[np.ndarray]:
        """Return the columns of each factor that --group-l1 has left: at least one."""
        alive = [unfold(core, mode).any(axis=1) | (not self._options.group_l1) for mode in range(core.ndim)]
        return [np.flatnonzero(own) if own.any() else np.arange(1) for own in alive]

    def summary(self) -> dict[str, Any]:
        core = self._core()
        wiped = ["The penalty has made the whole core zero. Lower it."] * (bool(self._shrink) and not core.any())
        return {
            "nnz": self._nnz,
            "rank": list(map(len, self._kept_columns(core))),
            "core_nnz": int(np.count_nonzero(core)) if self._shrink else None,
            "duplicates": self._n_merged,
            "norm": self._norm * self._unit,
            **self._sweeps.placement.summary(),
            "notices": self._notices + wiped,
        }

    def model(self, everywhere: bool) -> Tucker:
        sweeps, group = self._sweeps, self._runtime.group
        sweeps.use([])
        if self._shrink:
            sweeps.core = self._core()
        else:
            sweeps.align()
        factors = []
        for mode, kept in enumerate(self._kept_columns(sweeps.core)):
            rows, rank = sweeps.placement.modes[mode], sweeps.ranks[mode]
            highest, deepest = group.allreduce(column_extremes(sweeps.factors[mode][rows.owned]), "max")[:, :rank]
            sweeps.turn(mode, np.diag(np.where(deepest > highest, -1.0, 1.0))[:, kept])
            factors.append(rows.owned_rows(sweeps.factors[mode][:, : len(kept)]).gather(group, everywhere))
            sweeps.factors[mode] = np.empty(0)
        return Tucker(factors, np.ascontiguousarray(sweeps.core * self._unit))


def _asked_ranks(shape: tuple[int, ...], options: TuckerOptions) -> tuple[list[int], list[np.ndarray] | None]:
    """Return the ranks that the options ask for, and the factors that they give."""
    ranks = None if options.rank is None else each_rank(options.rank, len(shape), "modes")
    if options.init is not None and not isinstance(options.init, str):
        given = given_factors(options.init, shape, None)
        if ranks and [factor.shape[1] for factor in given] != allowed_ranks(ranks, shape):  # as a fit lowers them
            given = given_factors(given, shape, ranks)
        return [min(factor.shape[1], MAX_RANK) for factor in given], given
    if ranks is None and options.energy is not None:
        most = highest_rank(lambda rank: math.prod(allowed_ranks([rank] * len(shape), shape)) <= _MOST_TRIED_CELLS)
        return [most] * len(shape), None
    return ranks or [DEFAULT_RANK] * len(shape), None


def _check_memory(tensor: SparseTensor, ranks: list[int], options: TuckerOptions, runtime: Runtime) -> None:
    shape, n_local, dtype = tensor.shape, tensor.group.node.n_procs, np.dtype(options.dtype)
    widths = [whole_lines(rank + OVERSAMPLING, dtype) for rank in ranks]
    factors = sum(size * (width * dtype.itemsize + 16 * n_local) for size, width in zip(shape, widths, strict=True))
    # Each thread sums a core of its own, with a factor's padding; the Krylov basis is a dozen more.
    columns = [math.prod(ranks) // rank for rank in ranks]
    cores = 8 * max(k * width for k, width in zip(columns, widths, strict=True)) * (12 + 3 * runtime.threads.count)
    if options.solver == "exact":
        cores += 8 * max(
            size * k + (4 + runtime.threads.count) * min(size, k) ** 2 for size, k in zip(shape, columns, strict=True)
        )
    sizes = " x ".join(f"{size:,}" for size in shape)
    with tensor.group.together():
        require_memory(
            cores * n_local,
            f"{tensor.source}: working on a core of {' x '.join(map(str, ranks))} = {math.prod(ranks):,} cells",
            f"Lower --rank{', leave out --solver exact' * (options.solver == 'exact')}, or use tt.",
        )
        require_memory(
            factors + cores * n_local,
            f"{tensor.source}: the factors of a {sizes} tensor at rank {listed(ranks)}",
            "Lower --rank, or read the indices as ids with --modes, which drops the unused ones.",
        )
