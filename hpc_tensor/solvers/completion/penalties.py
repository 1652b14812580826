"""What a method asks of its penalties, and the fixed ones of ALS-WR (Zhou et al., AAIM 2008)."""

from typing import NamedTuple, Protocol

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.parallel.row_engine import Prior
from hpc_tensor.solvers.base import State
from hpc_tensor.solvers.completion.problem import FIRST_CONTEXT
from hpc_tensor.solvers.completion.rows import Penalty, Rows

_SMOOTH_REG = 0.25


class Ridges(NamedTuple):
    """The penalties in the few numbers that a model keeps, each (n_modes, n) on the host. See `Ratings`."""

    centres: np.ndarray
    ridge: np.ndarray
    ridge_per_entry: np.ndarray
    smoothness: np.ndarray


class Penalties(Protocol):
    """In a sweep, each mode calls `of`, moves its rows and calls `learn`. Then comes `loss`. All are collective."""

    def of(self, mode: int) -> Penalty: ...

    def learn(self, mode: int, term: float | None = None) -> None:
        """Take note of a mode's new rows. `term` is the value of its prior there, if a solve has given it."""

    def loss(self, error: float) -> float:
        """Return the loss for each unit of weight, given the weighted squared error."""

    def ridges(self) -> Ridges: ...

    def state(self) -> State:
        """Return views of all that a sweep hands on. After filling them, call `restored`."""

    def restored(self) -> None: ...


class Fixed:
    """reg Σ w ‖row‖² for every row, where w are the weights of its entries."""

    def __init__(self, rows: Rows) -> None:
        problem, options = rows.problem, rows.problem.options
        self._rows, self._terms = rows, rows.backend.zeros((len(problem.shape),))
        self._reg, self._bias_reg = options.reg or 0.0, options.bias_reg or 0.0
        self._ties = np.zeros((len(problem.shape), rows.n))
        share = _SMOOTH_REG if options.smooth_reg is None else options.smooth_reg
        for mode in problem.chains:
            self._ties[mode] = share * problem.total / problem.shape[mode]

    def of(self, mode: int) -> Penalty:
        ridge = self._reg * self._rows.counts(mode)
        return Penalty(Prior(ridge=ridge, bias_ridge=ridge + self._bias_reg), self._ties[mode])

    def learn(self, mode: int, term: float | None = None) -> None:
        rows, counts = self._rows, self._rows.counts(mode)

        def terms(part: slice) -> np.ndarray:
            squares = rows.get(mode, part) ** 2
            return np.stack([self._reg * (counts[part] @ squares).sum(), self._bias_reg * squares[:, -1].sum()])

        self._terms[mode] = rows.summed(mode, terms).sum() if term is None else term
        self._terms[mode] += rows.backend.array(self._ties[mode]) @ rows.roughness(mode)

    def loss(self, error: float) -> float:
        return (max(error, 0.0) + float(self._terms.sum())) / self._rows.problem.total

    def ridges(self) -> Ridges:
        rows, problem = self._rows, self._rows.problem
        centres, ridge = np.zeros((2, *self._ties.shape))
        ridge[:, rows.rank :] = self._bias_reg
        # With biases, a user or item of zeros has no effect. Otherwise zeros would cancel the other modes' rows.
        for mode in problem.modes[FIRST_CONTEXT * problem.has_biases :]:
            centres[mode] = on_host(rows.summed(mode, lambda part, m=mode: rows.counts(m)[part] @ rows.get(m, part)))  # type: ignore[misc]
        return Ridges(centres / problem.total, ridge, np.full(ridge.shape, self._reg), self._ties)

    def state(self) -> State:
        return State({}, {})

    def restored(self) -> None:
        pass
