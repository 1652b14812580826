"""The base of the methods that improve a mode's present rows, and do not solve for them afresh."""

import math

import numpy as np

from hpc_tensor.kernels.cpu.coordinates import FLOOR
from hpc_tensor.kernels.cpu.memory import Scratch
from hpc_tensor.kernels.cpu.random import fill_normal, fill_uniform, stream
from hpc_tensor.solvers.cp.options import CPOptions
from hpc_tensor.solvers.cp_als import ALS
from hpc_tensor.solvers.cp_factors import Factors
from hpc_tensor.solvers.numerics import reciprocal

_LEAST_SHARE = 0.2  # of an element that extrapolation leaves, where zero would be a trap


class WarmALS(ALS):
    def __init__(self, factors: Factors, options: CPOptions, nonneg: np.ndarray) -> None:
        super().__init__(factors, options)
        self.carried, self.nonneg, self._scratch = self.modes, nonneg, Scratch()
        self.is_multiplicative = options.solver == "mu" or options.loss == "poisson"

    def begin(self, seed: int, given: list[np.ndarray] | None) -> None:
        """Start every mode, with weights of zero."""
        factors, self._seed = self.factors, seed
        if given is not None:
            floor = FLOOR * self.is_multiplicative
            given = [np.abs(a) + floor * np.abs(a).max() if on else a for a, on in zip(given, self.nonneg, strict=True)]
        super().begin(seed, given)
        self.separates = False  # these updates go on from the rows and weights as they were left
        self._refill(0, np.ones(factors.rank, bool))
        if given is not None:
            first = given[0] * reciprocal(np.abs(given[0], dtype=np.float64).max(axis=0))
            self.owned(0)[:, : factors.rank] = first[factors.modes[0].index[factors.modes[0].owned]]
        for mode in self.modes:
            self.settle(mode, np.zeros(factors.rank))

    def owned(self, mode: int) -> np.ndarray:
        return self.factors.stored[mode][self.factors.modes[mode].owned]

    def scales(self) -> np.ndarray:
        """Return the weights of the stored factors as they are."""
        return self.factors.weights * reciprocal(self.factors.lengths.prod(axis=0))

    def spare(self, mode: int) -> np.ndarray:
        """Return room for a mode's MTTKRP, which leaves its rows in place. It is valid until the next call."""
        return self._scratch.array(self.factors.stored[mode].shape, self.factors.dtype)

    def column_sums(self, mode: int) -> np.ndarray:
        """Return the sums of the sizes in each column of a stored factor."""
        owned, step = self.owned(mode), 2**11
        ones = np.ones(step, owned.dtype)

        def work(start: int, stop: int) -> np.ndarray:
            blocks = (owned[first : min(stop, first + step)] for first in range(start, stop, step))
            return sum((ones[: len(block)] @ np.abs(block) for block in blocks), np.zeros(owned.shape[1]))

        sums = np.sum(self.factors.threads.map_ranges(work, len(owned)), axis=0)
        return self.factors.group.allreduce(sums)[: self.factors.rank]

    def settle(self, mode: int, scales: np.ndarray) -> None:
        """Take a mode's new owned rows, times `scales`, as its factor with the weights in it."""
        factors, identity = self.factors, np.eye(self.factors.rank)
        factors.transform(mode, identity)
        factors.weights = factors.lengths[mode] * scales
        # A column of zeros would hide its component from the other modes for good. A weight of zero does not.
        if not factors.lengths[mode].all():
            self._refill(mode, factors.lengths[mode] == 0)
            factors.transform(mode, identity)
        factors.publish(mode)

    def _refill(self, mode: int, columns: np.ndarray, *purpose: int) -> None:
        factors, rows = self.factors, self.factors.modes[mode]
        fresh = np.zeros_like(self.owned(mode))
        fill = fill_uniform if self.nonneg[mode] else fill_normal
        key = stream(self._seed, "start", mode, *purpose)
        fill(fresh, factors.rank, rows.index[rows.owned], key, factors.threads)
        fresh /= math.sqrt(rows.n_rows)
        np.copyto(self.owned(mode)[:, : factors.rank], fresh[:, : factors.rank], where=columns)

    def renew_weakest(self, turn: int) -> None:
        """Start afresh the component that the others could best stand in for: the usual way out of a local minimum."""
        factors, identity = self.factors, np.eye(self.factors.rank)
        unique = factors.weights**2 / np.linalg.inv(factors.cosines.prod(axis=0) + 1e-6 * identity).diagonal()
        is_weakest = identity[np.argmin(unique)] > 0
        factors.weights[is_weakest] = 0
        factors.plan.forget()
        for mode in self.modes:
            self._refill(mode, is_weakest, turn)
            factors.transform(mode, identity)
            factors.publish(mode)

    def admit(self, mode: int, rows: np.ndarray, last: np.ndarray) -> None:
        if self.nonneg[mode]:
            np.maximum(rows, _LEAST_SHARE * last if self.is_multiplicative else 0, out=rows)
