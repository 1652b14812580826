"""Several starts side by side, over one copy of the sorted entries. An iteration advances all that still move."""

import copy
from typing import Any

import numpy as np

from hpc_tensor.kernels.cpu.memory import aligned_zeros
from hpc_tensor.kernels.cpu.random import stream
from hpc_tensor.models.cp import CP, match_score
from hpc_tensor.parallel.rows import OwnedRows
from hpc_tensor.solvers.base import Score, State
from hpc_tensor.solvers.cp.acceleration import Run
from hpc_tensor.solvers.cp_als import ALS
from hpc_tensor.solvers.numerics import reciprocal

_AGREED = 0.9


def _another(method: ALS) -> ALS:
    """Return the same method with factors of its own, over the same sorted entries."""
    other = copy.copy(method)
    other.factors = factors = copy.copy(method.factors)
    factors.stored = [aligned_zeros(rows.shape, rows.dtype) for rows in factors.stored]
    factors.lengths, factors.cosines = np.zeros_like(factors.lengths), np.zeros_like(factors.cosines)
    return other


class Starts:
    """The first start is the one that a single run would make. Every method is collective."""

    def __init__(self, first: ALS, acceleration: str) -> None:
        self._options = options = first.options
        methods = [first, *(_another(first) for _ in range(options.starts - 1))]
        for number, method in enumerate(methods[1:], 1):
            method.begin(int(stream(options.seed, "starts", number)), None)
        self._runs = [Run(method, acceleration) for method in methods]
        self._losses, self._fits, self._costs = np.zeros((3, options.starts))
        self._met = np.full(options.starts, np.inf)  # the tolerance at which each stopped; a resume may tighten it

    def step(self, iteration: int) -> Score:
        for number in np.flatnonzero(self._met > self._options.tol):
            run = self._runs[number]
            run.method.factors.plan.forget()
            score = run.step(iteration)
            self._losses[number], self._fits[number], self._costs[number] = score.loss, score.fit, run.method.cost
            self._met[number] = self._options.tol if score.done else np.inf
        done = bool((self._met <= self._options.tol).all())
        return Score(float(self._losses[self._best]), float(self._fits[self._best]), done=done)

    @property
    def _best(self) -> int:
        """The first start whose loss is the lowest but for rounding."""
        return int(np.argmax(~(self._costs > self._costs.min() * (1 + 1e-11))))

    def state(self) -> State:
        rows: dict[str, OwnedRows] = {}
        shared = {"losses": self._losses, "fits": self._fits, "costs": self._costs, "met": self._met}
        for number, state in enumerate(run.state() for run in self._runs):
            rows |= {f"{name}-{number}": array for name, array in state.rows.items()}
            shared |= {f"{name}-{number}": array for name, array in state.shared.items()}
        return State(rows, shared)

    def restore(self, state: State) -> None:
        names = "losses", "fits", "costs", "met"
        self._losses[:], self._fits[:], self._costs[:], self._met[:] = (state.shared[name] for name in names)
        for number, run in enumerate(self._runs):
            own = run.state()
            rows = {name: state.rows[f"{name}-{number}"] for name in own.rows}
            run.restore(State(rows, {name: state.shared[f"{name}-{number}"] for name in own.shared}))

    def _match(self, number: int) -> float:
        """Return the factor match score between a start and the best."""
        best, other = self._runs[self._best].method.factors, self._runs[number].method.factors
        cosines = np.ones((best.rank, best.rank))
        for mode, rows in enumerate(best.modes):
            left, right = (factors.stored[mode][rows.owned, : best.rank] for factors in (best, other))
            cosines *= best.group.allreduce((left.T @ right).astype(np.float64))
            cosines *= np.outer(reciprocal(best.lengths[mode]), reciprocal(other.lengths[mode]))
        return match_score(cosines, best.weights, other.weights)

    def summary(self) -> dict[str, Any]:
        summary, matches = self._runs[self._best].summary(), list(map(self._match, range(len(self._runs))))
        stability = float(np.mean(np.delete(matches, self._best)))
        if stability < _AGREED:
            is_signed = not (self._options.nonneg or self._options.loss == "poisson")
            summary["notices"].append(
                f"The starts found different components (factor match score {stability:.2f}), so do not read much "
                f"into any one. Try {'--nonneg, ' * is_signed}a lower --rank or more --iters."
            )
        starts = {"best": self._best + 1, "losses": self._losses.tolist(), "matches": matches}
        return summary | {"starts": starts, "stability": stability}

    def model(self, everywhere: bool) -> CP:
        self._runs = [self._runs[self._best]]
        return self._runs[0].model(everywhere)
