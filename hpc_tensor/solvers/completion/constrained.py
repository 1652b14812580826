"""Completion with non-negative or sparse factors, or a ridge for each mode. Biases stay free.

With --reg, a row whose entries weigh n adds n (ridge ‖u‖² + l1 ‖u‖₁) to the loss, for its factor row u.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from hpc_tensor.kernels.cpu.row_coordinates import RULES, descend_systems
from hpc_tensor.kernels.cpu.row_exact import Parts
from hpc_tensor.parallel.row_engine import ROUND_BYTES, Prior
from hpc_tensor.parallel.row_placement import ROW_COST
from hpc_tensor.solvers.completion.als import ALS
from hpc_tensor.solvers.completion.penalties import Fixed, Ridges
from hpc_tensor.solvers.completion.problem import FIRST_CONTEXT, Problem
from hpc_tensor.solvers.completion.rows import Penalty, Rows
from hpc_tensor.solvers.completion.starts import fill_start
from hpc_tensor.solvers.completion.variational import Learnt

_CHAIN_ROUNDS = 20


class ConstrainedRows(Rows):
    def __init__(self, problem: Problem, rank: int) -> None:
        super().__init__(problem, rank)
        self.nonneg, self.l1 = (
            problem.options.nonneg_mask(problem.schema),
            problem.options.strengths("l1", problem.schema),
        )
        self.last_error: float | None = None  # after the last update, if that found it

    def stretch(self, mode: int, before: np.ndarray, factor: float) -> None:
        """Going past a constrained solution would leave the constraint."""
        if not self.nonneg[mode]:
            super().stretch(mode, before, factor)

    def squared_error(self) -> float:
        return super().squared_error() if self.last_error is None else self.last_error

    def update(self, mode: int, penalty: Penalty, noise: np.ndarray | None = None) -> tuple[float, float] | None:
        self.last_error = None
        if not (self.nonneg[mode] or self.l1[mode]):
            return super().update(mode, penalty)
        diagonal, linear = self.diagonal(mode, penalty.prior), penalty.prior.linear
        linear = np.broadcast_to(0.0 if linear is None else linear, diagonal.shape)
        penalties = diagonal, linear, self.l1[mode] / 2 * self.problem.counts[mode]
        if mode in self.problem.chains:
            self._descend_chain(mode, penalties, penalty.ties)
        else:
            self.last_error = self._descend_rows(mode, penalties)
        self.publish(mode)
        return None

    def _descend(self, mode: int, parts: Parts, penalties: Any, rows: np.ndarray) -> float:
        rule = "multiplicative" if self.problem.options.solver == "mu" else "nonneg" if self.nonneg[mode] else "free"
        arrays = tuple(np.ascontiguousarray(array, np.float64) for array in penalties)
        return descend_systems(parts, arrays, self.rank, RULES.index(rule), rows, np.empty((self.n + 1, self.n + 1)))

    def _descend_rows(self, mode: int, penalties: tuple[np.ndarray, ...]) -> float:
        """Move each owned row, with the systems of a bounded number at hand at once. Return the squared error."""
        held, terms = self.placement.held[mode], self._terms(mode, Prior(), self.problem.offset, 0.0)

        def move(index: np.ndarray, parts: Parts) -> float:
            rows = self.get(mode, index).astype(np.float64)
            error = self._descend(mode, parts, [array[index] for array in penalties], rows)
            self.put(mode, rows, index)
            return error

        errors = self._solve_split(mode, terms, np.flatnonzero(held.split), move)
        local, step = np.flatnonzero(~held.split[: held.n_owned]), max(16, ROUND_BYTES // (4 * (self.n + 1) ** 2))
        for index in np.split(local, range(step, len(local), step)):
            summed, packed = self._sum_parts(mode, terms, index)
            parts = Parts(packed, np.append(np.searchsorted(summed, index), len(summed)), np.arange(len(summed)))

            def work(task: slice, index: np.ndarray = index, parts: Parts = parts) -> float:
                return move(index[task], parts._replace(starts=parts.starts[task.start : task.stop + 1]))

            errors += self._share(work, np.full(len(index), ROW_COST + self.n))
        return float(self.problem.group.allreduce(np.array([sum(errors, 0.0)]))[0])

    def _descend_chain(self, mode: int, penalties: tuple[np.ndarray, ...], ties: np.ndarray) -> None:
        """Every process moves all the bins: the even ones, the odd ones, then the last, so never two neighbours."""
        problem, size = self.problem, self.problem.shape[mode]
        diagonal, linear, thresholds = (problem.owned_rows(mode, own).gather(problem.group, True) for own in penalties)
        systems, right = self.normal_equations(mode, problem.offset)
        packed = np.column_stack((systems[:, *np.tril_indices(self.n)], right, np.zeros(size)))
        packed, rows, bins = packed.astype(self.dtype, order="C"), self.whole(mode), np.arange(size)
        tied = np.stack((bins > 0, bins < size - 1)) | problem.chains[mode]
        for index in [bins[:-1:2], bins[1:-1:2], bins[-1:]] * _CHAIN_ROUNDS:
            before, after = tied[:, index, None] * ties
            pull = linear[index] + before * rows[index - 1] + after * rows[(index + 1) % size]
            parts, moved = Parts(packed, np.arange(len(index) + 1), index.copy()), rows[index]
            self._descend(mode, parts, (diagonal[index] + before + after, pull, thresholds[index]), moved)
            rows[index] = moved
        self.put(mode, rows[self.placement.owned[mode]])


class FixedByMode(Fixed):
    def __init__(self, rows: ConstrainedRows) -> None:
        super().__init__(rows)
        self._l1, self._ridges = rows.l1, rows.problem.options.strengths("ridge", rows.problem.schema)

    def of(self, mode: int) -> Penalty:
        penalty = super().of(mode)
        columns = (self._reg * penalty.prior.columns + self._ridges[mode]) * np.ones(self._rows.rank)
        return replace(penalty, prior=replace(penalty.prior, ridge=self._rows.counts(mode), columns=columns))

    def learn(self, mode: int, term: float | None = None) -> None:
        super().learn(mode, term)
        if term is None or mode >= FIRST_CONTEXT:
            rows, counts = self._rows, self._rows.problem.counts[mode]

            def terms(part: slice) -> np.ndarray:
                sizes = np.abs(rows.rows(mode)[part])
                return counts[part] @ (sizes * (self._l1[mode] + self._ridges[mode] * sizes))

            self._terms[mode] += rows.summed(mode, terms).sum()

    def ridges(self) -> Ridges:
        ridges = super().ridges()
        ridges.ridge_per_entry[:, : self._rows.rank] += self._ridges[:, None]
        return ridges


class ConstrainedALS(ALS):
    rows: ConstrainedRows

    def __init__(self, problem: Problem, rank: int) -> None:
        self.problem, self.rows = problem, ConstrainedRows(problem, rank)
        self.learnt = Learnt(self.rows) if problem.options.reg is None else None
        self.penalties = self.learnt or FixedByMode(self.rows)
        fill_start(self.rows)
        self._admit()
        if self.learnt:
            self.learnt.begin()

    def _search(self) -> None:
        super()._search()
        self._admit()

    def _admit(self) -> None:
        for mode in np.flatnonzero(self.rows.nonneg).tolist():
            np.abs(self.rows.rows(mode), out=self.rows.rows(mode))
            self.rows.publish(mode)
