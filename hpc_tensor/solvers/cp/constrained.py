"""CP under constraints and penalties on each mode.

With w the weights, and u a mode's columns at length 1, the loss is ‖X − M‖² plus, over the components,

    reg w²  +  Σ_modes l1 w ‖u‖₁  +  Σ_modes tie w² Σ (u − u')²  +  Σ_modes ridge ‖a‖².

In the last term a is u at some length: the k modes that have a ridge share w so as to make it least, which is
k (w² Π ridge)^(1/k). So no penalty can be escaped by moving scale to another mode. To the mode that is being
updated, the other modes' terms are concave in w², and their tangents are a ridge on each column. Hence no update
raises the loss.
"""

import math
from typing import Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.kernels.cpu.coordinates import descend_rows
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.base import Score
from hpc_tensor.solvers.constraints import ordered_modes
from hpc_tensor.solvers.cp.options import CPOptions
from hpc_tensor.solvers.cp.smoothing import descend_smooth, roughness, solve_smooth, with_every_bin
from hpc_tensor.solvers.cp.warm import WarmALS
from hpc_tensor.solvers.cp_factors import Factors
from hpc_tensor.solvers.numerics import reciprocal
from hpc_tensor.tensor import SparseTensor

_FREE_SWEEPS = 5  # a random start explains so little that a penalty would switch every component off
_STRONGEST = 1e20  # of a penalty, in the factors' units
_FEWEST_PASSES, _MOST_PASSES = 3, 12


class Constrained(WarmALS):
    def __init__(self, tensor: SparseTensor, options: CPOptions, runtime: Runtime) -> None:
        schema, self._chains = tensor.schema, ordered_modes(options.smooth, tensor.schema)
        nonneg, l1, ridges = options.nonneg_mask(schema), *(options.strengths(name, schema) for name in ("l1", "ridge"))
        filled = with_every_bin(tensor, list(self._chains), runtime.threads)
        self.n_fillers, is_squared = filled.nnz - tensor.nnz, options.loss == "squared"
        super().__init__(Factors(filled, options, runtime, not is_squared, planned=is_squared), options, nonneg)
        unit, ridges = self.factors.unit, ridges[ridges > 0]
        self._tie = 1.0 if options.smooth_reg is None else options.smooth_reg
        self._power = 2 / max(1, len(ridges))
        with np.errstate(over="ignore"):
            self._l1 = l1 / unit
            logs = np.log(ridges).sum() * self._power / 2 + math.log(unit) * (self._power - 2)
            self._ridge = len(ridges) * float(np.exp(logs))
        for name, strength in {"l1": self._l1.max(), "ridge": self._ridge}.items():
            if strength > _STRONGEST:
                raise InputError(
                    f"{tensor.source}: beside values whose norm is {self.factors.norm * unit:.3g}, --{name} is so "
                    "strong that every component would be zero. Lower it, or scale the values up."
                )
        # Passes over a mode's rows are nearly free until they cost as much as its MTTKRP.
        affordable = tensor.nnz // (np.array(tensor.shape) * options.rank) + 2**16 // (max(tensor.shape) * options.rank)
        passes = np.clip(affordable, _FEWEST_PASSES, _MOST_PASSES)
        self._passes = [options.inner_iters or int(count) for count in passes]

    def begin(self, seed: int, given: list[np.ndarray] | None) -> None:
        super().begin(seed, given)
        self._is_free = False  # of penalties, while warming up

    def step(self, iteration: int) -> Score:
        if iteration == 1:
            self._is_free = True
            self._warm_up()
            self._is_free = False
        return super().step(iteration)

    def _warm_up(self) -> None:
        if self._l1.any() or self._power < 2:
            self._sweep(_FREE_SWEEPS)

    def _sweep(self, times: int) -> None:
        for mode in [*self.modes] * times:
            self.update(mode)

    def products(self, mode: int) -> np.ndarray:
        """Return local rows of which the owned are a mode's MTTKRP, leaving its factor as it is."""
        self.factors.multiply(mode, out := self.spare(mode))
        return out

    def update(self, mode: int) -> float:
        factors, exchange = self.factors, self.factors.modes[mode]
        ridge, l1 = (self.options.reg, 0.0) if self._is_free else (self._ridge_on(mode), self._l1[mode])
        products = self.products(mode)
        rule = "multiplicative" if self.is_multiplicative else "nonneg" if self.nonneg[mode] else "free"
        is_direct = rule == "free" and l1 == 0
        if is_direct and mode not in self._chains and np.max(ridge) < 1e3:  # its solve is blind to a wider range
            self.owned(mode)[...] = products[exchange.owned]
            return factors.solve(mode, ridge)

        # The unknowns are the rows with the weights in them, over one number that keeps them near length 1.
        (gram, shrink), size = factors.others(mode), factors.weights.max() or factors.norm
        gram += ridge * np.eye(factors.rank)
        scales = reciprocal(factors.lengths[mode]) * factors.weights / size, shrink / size
        thresholds, passes = np.full(factors.rank, l1 / 2 / size), self._passes[mode]
        if not factors.weights.any():
            scales, passes = (reciprocal(factors.lengths[mode]) * self.is_multiplicative, scales[1]), 4 * passes
        if mode in self._chains:
            right = self._whole(mode, products) * scales[1]
            if is_direct:
                rows = solve_smooth(gram, right, self._tie, self._chains[mode])
            else:
                ones = np.ones(factors.rank)

                def descend(rows: np.ndarray, right: np.ndarray, gram: np.ndarray) -> None:
                    descend_rows(rows, right, gram, thresholds, (ones, ones), rule, passes, factors.threads)

                start = self._whole(mode, factors.stored[mode]) * scales[0]
                rows = descend_smooth(start, gram, right, (thresholds, self._tie), self._chains[mode], descend)
            self.owned(mode)[:, : factors.rank] = rows[exchange.index[exchange.owned]]
            inner = (rows * right).sum()
        else:
            arrays = self.owned(mode), products[exchange.owned]
            sums = descend_rows(*arrays, gram, thresholds, scales, rule, passes, factors.threads)
            inner = factors.group.allreduce(sums) @ scales[1]
        self.settle(mode, np.full(factors.rank, size))
        return float(inner * size * size)

    def _whole(self, mode: int, local: np.ndarray) -> np.ndarray:
        exchange = self.factors.modes[mode]
        whole = np.zeros((exchange.n_rows, self.factors.rank))
        whole[exchange.index[exchange.owned]] = local[exchange.owned, : self.factors.rank]
        return self.factors.group.allreduce(whole)

    def _coefficients(self, modes: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return what multiplies each component's w, and its w², in the penalties of `modes` and `reg`."""
        factors = self.factors
        linear, square = np.zeros(factors.rank), np.full(factors.rank, self.options.reg)
        for mode in modes:
            scale = reciprocal(factors.lengths[mode])
            if self._l1[mode]:
                linear += self._l1[mode] * scale * self.column_sums(mode)
            if mode in self._chains:
                square += self._tie * scale**2 * roughness(self._whole(mode, factors.stored[mode]), self._chains[mode])
        return linear, square

    def _ridge_on(self, mode: int) -> np.ndarray:
        linear, square = self._coefficients([other for other in self.modes if other != mode])
        weights = np.maximum(self.factors.weights, 1e-12 * self.factors.norm)
        return square + linear / 2 / weights + self._ridge * self._power / 2 * weights ** (self._power - 2)

    def penalty(self) -> float:
        (linear, square), weights = self._coefficients(list(self.modes)), self.factors.weights
        return float(linear @ weights + square @ weights**2 + self._ridge * np.sum(weights**self._power))

    def level(self, score: Score) -> float:
        """A penalised fit can stand still while the loss falls."""
        return math.sqrt(self.cost) / self.factors.norm

    def summary(self) -> dict[str, Any]:
        summary, weights = super().summary(), self.factors.weights
        if n_dead := int(np.sum(weights <= 1e-8 * self.factors.norm)):
            summary["notices"].append(
                f"{n_dead} of the {len(weights)} components have no weight. Lower --rank, or ease the constraints."
            )
        return summary | {"nnz": summary["nnz"] - self.n_fillers}
