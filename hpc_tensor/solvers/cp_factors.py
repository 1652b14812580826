"""The factors of a CP decomposition as they are stored and shared, and their least-squares update.

A stored factor's columns have about length 1; their exact lengths come with its Gram matrix and are folded into
the next small solve, so normalising needs no pass of its own. The model is Σ_r weights[r] ⊗ stored[:, r] / lengths[r].

All these arrays are where the backend is. On a GPU a branch on their values would make the host wait, so there
every update takes the way that is safe whatever they are.
"""

import math
from typing import Any

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.kernels.cpu.dense import column_extremes, transform_rows
from hpc_tensor.kernels.cpu.memory import padded_width
from hpc_tensor.kernels.cpu.mttkrp import Plan
from hpc_tensor.kernels.cpu.mttkrp_passes import Stages
from hpc_tensor.kernels.cpu.random import fill_uniform, stream
from hpc_tensor.limits import require_memory
from hpc_tensor.models.cp import CP
from hpc_tensor.options import FitOptions
from hpc_tensor.parallel.entries import merge_repeats
from hpc_tensor.parallel.overlap import Overlap
from hpc_tensor.parallel.placement import place_on_grid
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.base import State
from hpc_tensor.solvers.numerics import in_units, inverse_root, reciprocal
from hpc_tensor.tensor import SparseTensor

# Columns further than this from length 1 are scaled back, so that a product over eight modes stays in range.
_DRIFT = 8.0


class _NoPlan:
    def run(self, factors: list[np.ndarray], mode: int, add: bool = False, stages: Stages = ()) -> None:
        raise AssertionError("these factors were made without a plan")

    def forget(self) -> None:
        pass


class Factors:
    """Every method is collective. Values, weights and the norm are in units of `unit`."""

    def __init__(
        self,
        tensor: SparseTensor,
        options: FitOptions,
        runtime: Runtime,
        keep_block: bool = False,
        planned: bool = True,
    ) -> None:
        """`keep_block` keeps this process's entries in `block`, in local row numbers. `multiply` needs `planned`."""
        self.backend = backend = runtime.backend
        self.threads, self.group, self.all = runtime.threads, runtime.group, runtime.collectives()
        self.rank, self.dtype = options.rank, np.dtype(options.dtype)
        _check_memory(tensor, self.rank, self.dtype)
        entries, self._n_merged = merge_repeats(tensor.entries, self.group, self.threads)
        self.nnz = tensor.nnz - self._n_merged
        entries, self.unit, self.norm = in_units(entries, tensor)
        self.placement, block = place_on_grid(entries, tensor.shape, runtime)
        del entries
        width = padded_width(self.rank, self.dtype)
        with self.group.together():
            shape = self.placement.local_shape
            self.plan: Plan = backend.plan(block, shape, width, self.dtype, self.threads) if planned else _NoPlan()
        self.block = block if keep_block else None
        del block

        self.modes = self.placement.modes
        self.stored = [backend.zeros((n_rows, width), self.dtype) for n_rows in shape]
        self._overlaps = [Overlap(*mode) for mode in zip(self.modes, self.stored, strict=True)]
        self.lengths = backend.zeros((len(self.modes), self.rank))
        self.cosines = backend.zeros((len(self.modes), self.rank, self.rank))
        self.weights = backend.array(np.full(self.rank, self.norm))

    def start(self, seed: int, given: list[np.ndarray] | None) -> None:
        """Start from whole factors, or from random ones. The first mode is solved before it is read."""
        self.plan.forget()
        self.weights = self.backend.array(np.full(self.rank, self.norm))
        for mode, (rows, factor) in enumerate(zip(self.modes, self.stored, strict=True)):
            if mode == 0:
                continue
            if given is None:
                key = stream(seed, "start", mode)
                fill_uniform(factor[rows.owned], self.rank, rows.index[rows.owned], key, self.threads)
                self.transform(mode, np.eye(self.rank) / math.sqrt(rows.n_rows))
                self.publish(mode)
            else:
                # The Gram matrix is of the whole start, with its rows for empty slices, which nobody holds.
                whole = given[mode] * reciprocal(np.abs(given[mode], dtype=np.float64).max(axis=0))
                whole *= reciprocal(np.linalg.norm(whole, axis=0))
                factor[:, : self.rank] = self.backend.array(whole[rows.index])
                self.set_gram(mode, self.backend.array(whole.T @ whole))

    def multiply(self, mode: int, out: np.ndarray | None = None) -> None:
        """Overwrite a mode's owned rows, or those of `out`, with the MTTKRP of the other stored factors."""
        arrays = [factor if n != mode or out is None else out for n, factor in enumerate(self.stored)]
        self.plan.run(arrays, mode, stages=self._overlaps[mode].stages(arrays[mode]))

    def others(self, mode: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the cosines between the columns of the other modes' product, and what scales those to length 1."""
        others = [other for other in range(len(self.modes)) if other != mode]
        return self.cosines[others].prod(axis=0), reciprocal(self.lengths[others].prod(axis=0))

    def guess(self) -> np.ndarray:
        """Return the last weights, kept above zero: dividing by them keeps new columns near length 1."""
        return self._floored(self.weights)

    def _floored(self, weights: np.ndarray) -> np.ndarray:
        return np.maximum(weights, 1e-6 * np.maximum(weights.max(), 1e-6 * self.norm))

    def solve(self, mode: int, ridge: float | np.ndarray, spread: bool = True) -> float:
        """Turn a mode's MTTKRP into its factor, with a `ridge` on the weights. Return ⟨X, M⟩, still on any GPU."""
        (gram, shrink), guess = self.others(mode), self.guess()
        system = gram + self.backend.array(ridge * np.eye(self.rank))
        inverse = None if self.backend.is_gpu else _inverse(system, np.finfo(self.dtype).eps ** -0.45)
        if inverse is not None:
            inner = self.transform(mode, shrink[:, None] * inverse / guess) @ (shrink * guess)
        else:
            # An ill-conditioned inverse loses accuracy as one matrix, but not as two orthogonal halves.
            root, size = inverse_root(system, self.dtype.name, self.backend), guess.max()
            self.transform(mode, shrink[:, None] * root / size, is_last=False)
            inner = self.lengths[mode] @ self.lengths[mode] * size**2
            # The first half's Gram matrix foretells the new lengths, so they do not drift.
            second = size * root.T * self.lengths[mode][:, None]
            guess = self._floored(np.sqrt(np.maximum((self.cosines[mode] @ second * second).sum(axis=0), 0)))
            self.transform(mode, size * root.T / guess)
        self.weights = self.lengths[mode] * guess
        if self.backend.half:
            # At the optimum these two are equal. Rounding the rows moves ⟨X, M⟩ half as far as the second.
            inner = (inner + self.weights @ (system * self.cosines[mode]) @ self.weights) / 2
        self.publish(mode, spread)
        return inner

    def residual(self, inner: float) -> float:
        """Return ‖X − M‖², given ⟨X, M⟩. Cancellation can take the difference just below zero."""
        return max(float(self.norm**2 - 2 * inner + self.weights @ self.cosines.prod(axis=0) @ self.weights), 0.0)

    def transform(self, mode: int, matrix: np.ndarray, is_last: bool = True) -> np.ndarray:
        """Multiply a mode's owned rows by `matrix` and renew its Gram. On a CPU, return each column's Σ old * new."""
        sums = self.backend.transform_rows(self.stored[mode][self.modes[mode].owned], matrix, self.threads, is_last)
        self.all.allreduce(sums)
        self.set_gram(mode, sums[: self.rank])
        return sums[self.rank :].ravel()

    def publish(self, mode: int, spread: bool = True) -> None:
        """Send a mode's owned rows, whose Gram matrix is set, to the processes that read them."""
        lengths = self.lengths[mode]
        if not self.backend.is_gpu and _have_drifted(lengths):
            self.transform(mode, np.diag(reciprocal(lengths)))
        if spread:
            self.modes[mode].spread(self.stored[mode])

    def set_gram(self, mode: int, gram: np.ndarray) -> None:
        self.lengths[mode] = np.sqrt(gram.diagonal())
        scale = reciprocal(self.lengths[mode])
        self.cosines[mode] = scale[:, None] * gram * scale

    def state(self) -> State:
        rows = {
            f"factor{mode}": rows.owned_rows(self.stored[mode][:, : self.rank]) for mode, rows in enumerate(self.modes)
        }
        return State(rows, {"lengths": self.lengths, "cosines": self.cosines, "weights": self.weights})

    def restore(self, state: State) -> None:
        self.plan.forget()
        self.state().fill(state)
        for rows, factor in zip(self.modes, self.stored, strict=True):
            rows.spread(factor)

    def summary(self) -> dict[str, Any]:
        return {
            "nnz": self.nnz,
            "duplicates": self._n_merged,
            "norm": self.norm * self.unit,
            **self.placement.summary(),
            "overlapped_modes": [n + 1 for n, overlap in enumerate(self._overlaps) if overlap.is_chosen] or None,
        }

    def model(self, everywhere: bool) -> CP:
        """Return the model, and free the storage on the way. Call it last."""
        del self.plan, self.block
        self.stored = list(map(on_host, self.stored))
        self.lengths, self.weights = on_host(self.lengths), on_host(self.weights)
        order = np.argsort(-self.weights, kind="stable")
        extremes = [column_extremes(factor[rows.owned]) for rows, factor in zip(self.modes, self.stored, strict=True)]
        highest, deepest = self.group.allreduce(np.stack(extremes, axis=1), "max")[:, :, : self.rank]
        factors = []
        for rows, lengths, signs in zip(self.modes, self.lengths, _signs(deepest > highest), strict=True):
            stored = self.stored.pop(0)
            transform_rows(stored[rows.owned], np.diag(signs * reciprocal(lengths))[:, order], self.threads)
            factors.append(rows.owned_rows(stored[:, : self.rank]).gather(self.group, everywhere))
        return CP(factors, self.weights[order] * self.unit)


def _check_memory(tensor: SparseTensor, rank: int, dtype: np.dtype) -> None:
    shape = " x ".join(f"{size:,}" for size in tensor.shape)
    # Beside the whole model, each process of a node has a few integers for every row while it sets up.
    row_bytes = rank * dtype.itemsize + 16 * tensor.group.node.n_procs
    with tensor.group.together():
        require_memory(
            sum(tensor.shape) * row_bytes,
            f"{tensor.source}: the factors of a {shape} tensor at rank {rank}",
            "Lower --rank, or read the indices as ids with --modes, which drops the unused ones.",
        )


def _have_drifted(lengths: np.ndarray) -> bool:
    return lengths.max() > _DRIFT or lengths.min(initial=1, where=lengths > 0) < 1 / _DRIFT


def _inverse(system: np.ndarray, limit: float) -> np.ndarray | None:
    """Return the inverse of a symmetric matrix, or None where its condition number may pass `limit`."""
    try:
        inverse = np.linalg.inv(system)
    except np.linalg.LinAlgError:
        return None
    return inverse if np.abs(inverse).max() * system.max() < limit else None


def _signs(negative: np.ndarray) -> np.ndarray:
    """Return (n_modes, rank) flips, in pairs, for the columns whose largest element is `negative`."""
    count = np.cumsum(negative, axis=0)
    return np.where(negative & (count <= count[-1] // 2 * 2), -1.0, 1.0)
