"""Alternating least squares over the observed entries."""

import itertools
import math

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.parallel.row_engine import Prior
from hpc_tensor.solvers.base import State
from hpc_tensor.solvers.completion.penalties import Fixed, Penalties, Ridges
from hpc_tensor.solvers.completion.problem import FIRST_CONTEXT, Problem
from hpc_tensor.solvers.completion.rows import Penalty, Rows
from hpc_tensor.solvers.completion.starts import fill_evenly, fill_start
from hpc_tensor.solvers.completion.variational import Learnt

# Going past each solution by half never raises the loss, and crosses long valleys in half the sweeps.
_STRETCH = 1.5
_SEARCH_RANK, _SEARCH_SWEEPS = 24, 20
_EXPLORING_SWEEPS = 40


class ALS:
    """Also the base of the other methods, which move the rows in their own ways. Every method is collective."""

    def __init__(self, problem: Problem, rank: int, learn: bool = False) -> None:
        self.problem, self.rows = problem, Rows(problem, rank)
        self.learnt = Learnt(self.rows) if learn or problem.options.reg is None else None
        self.penalties: Penalties = self.learnt or Fixed(self.rows)
        fill_start(self.rows)
        if self.learnt:
            self.learnt.begin()

    @property
    def estimate(self) -> Rows:
        """The rows that predict."""
        return self.rows

    def step(self, iteration: int) -> float:
        """Run one iteration, and return the loss in the problem's units."""
        if iteration == 1:
            self.prepare()
        return self.sweep(iteration)

    def prepare(self) -> None:
        """Search for a start, if the problem still needs one."""
        if self.problem.needs_search:
            self._search()
            self.problem.needs_search = False

    def learn_with(self, learnt: Learnt) -> None:
        """Take other learnt penalties, before the first step."""
        self.penalties = self.learnt = learnt
        learnt.begin()

    def sweep(self, iteration: int) -> float:
        rows, modes = self.rows, self.problem.modes
        for mode in modes:
            # The last solve is left exact, since it also gives the error.
            before = rows.get(mode) if self.learnt and iteration > 2 and mode < modes[-1] else None
            solved = rows.update(mode, self.penalties.of(mode))
            if before is not None:
                rows.stretch(mode, before, _STRETCH)
            self.penalties.learn(mode, None if solved is None else solved[1])
        return self.penalties.loss(rows.squared_error() if solved is None else float(solved[0]))

    def _search(self) -> None:
        """Start from the strongest components of a short fit with more of them, or of the better of two."""
        problem, rank = self.problem, self.rows.rank
        fits = [ALS(problem, max(_SEARCH_RANK, rank), learn=True) for _ in range(1 + problem.needs_two_starts)]
        if problem.needs_two_starts:
            fits[1]._explore()
        losses = [[fit.sweep(sweep + 1) for sweep in range(_SEARCH_SWEEPS)][-1] for fit in fits]
        # The second must win clearly, or rounding would choose between two forms of one solution.
        wider = fits[int(losses[-1] < 0.99 * losses[0])]
        assert wider.learnt is not None
        strongest = np.argsort(-on_host(wider.learnt.squares)[:, : wider.rows.rank].prod(axis=0), kind="stable")[:rank]
        columns = np.append(strongest, np.arange(wider.rows.rank, wider.rows.n))
        # A component that was switched off is zero, where a fixed ridge would leave it. It keeps its random start.
        is_taken = np.ones(len(columns), bool)
        is_taken[:rank] = (on_host(wider.learnt.live)[strongest] > 0.5) | (self.learnt is not None)
        for mode in problem.modes:
            taken = self.rows.backend.array(is_taken)
            self.rows.put(mode, np.where(taken, wider.rows.get(mode)[:, columns], self.rows.get(mode)))
        self.rows.publish_all()
        if self.learnt:
            self.learnt.begin(wider.learnt, columns)

    def _explore(self) -> None:
        """Look for pure interactions: treat all modes alike, under a ridge too light to switch anything off."""
        problem, rows = self.problem, self.rows
        assert self.learnt is not None
        n_modes = len(problem.shape)
        size = (problem.deviation / math.sqrt(rows.rank)) ** (1 / n_modes)  # of an element of a factor
        reg = 0.4 * 3.0 ** (2 - n_modes) * size ** (2 * n_modes - 2)  # each further mode makes zero more attractive
        for mode in problem.modes:
            fill_evenly(rows, mode, 0.0, size)
        rows.publish_all()
        for _, mode in itertools.product(range(_EXPLORING_SWEEPS), problem.modes):
            rows.update(mode, Penalty(Prior(reg * problem.counts[mode], bias_ridge=problem.total), np.zeros(rows.n)))
        if n_modes == FIRST_CONTEXT:
            self.learnt.noise[:] = max(rows.squared_error() / problem.total, 1e-3 * problem.deviation**2)
        self.learnt.centres[:], self.learnt.precisions[:, : rows.rank] = 0, size**-2
        self.learnt.begin()

    def ridges(self) -> Ridges:
        return self.penalties.ridges()

    def state(self) -> State:
        """Return views of all that an iteration hands on. After filling them, call `restored`."""
        state = self.penalties.state()
        return State(self.rows.named("current") | state.rows, state.shared)

    def restored(self) -> None:
        self.rows.publish_all()
        self.penalties.restored()
