"""One run of a CP method: starting its sweeps from extrapolated factors, and deciding when it has converged.

A sweep from an extrapolated point is kept only if it ends below the last loss. If not, the iteration is done
again from where the last one ended, so the loss never rises and a good guess costs no extra MTTKRP.
Momentum: Mitchell, Ye and De Sterck, NLAA 27(4), 2020. Anderson: Walker and Ni, SIAM J. Numer. Anal. 49(4), 2011.
Line search: Bro, Multi-way Analysis in the Food Industry, 1998.
"""

import math
from typing import Any

import numpy as np

from hpc_tensor.models.cp import CP
from hpc_tensor.solvers.base import Score, State
from hpc_tensor.solvers.cp.options import CPOptions
from hpc_tensor.solvers.cp.points import Points
from hpc_tensor.solvers.cp_als import ALS
from hpc_tensor.tensor import SparseTensor

_SLOW = 0.3  # auto begins once an iteration gains this share of what the one before did
_ALIKE = 0.3  # or once two components have this cosine
_ENTRIES_PER_ROW = 40  # with fewer, copying the factors costs too much beside an MTTKRP
_FEW_ROWS = 2**13
_DAMPING = 1e-8
_DEPTH = 6  # sweeps that Anderson's method remembers


def chosen_acceleration(options: CPOptions, tensor: SparseTensor) -> str:
    """Return the option, with `auto` turned to `none` where it must not or cannot help."""
    if options.accelerate != "auto":
        return options.accelerate
    n_rows = sum(tensor.shape[1:])
    pays = n_rows <= max(_FEW_ROWS, tensor.nnz / _ENTRIES_PER_ROW) or options.loss != "squared"
    return "auto" if pays and options.tol > 0 and options.init is None and not options.is_randomised else "none"


class Run:
    """Every method is collective."""

    @staticmethod
    def copies(acceleration: str) -> int:
        """Return how many copies of the factors a run keeps."""
        return {"none": 0, "anderson": 2 * _DEPTH + 1}.get(acceleration, 3)

    def __init__(self, method: ALS, acceleration: str) -> None:
        self.method, self._acceleration = method, acceleration
        # A ring of the last sweeps' ends, then for Anderson a ring of their moves, then where the last one started.
        self._depth = _DEPTH if acceleration == "anderson" else 2
        self._points = Points(method, self.copies(acceleration))
        self._losses, self._levels = np.full((2, 3), math.nan)  # of the last three iterations
        self._counts = np.zeros(3, np.int64)  # points remembered; extrapolations kept, and dropped
        self._step = np.ones(1)  # the last extrapolation, in lengths of the way between the two ends before it
        self._overlaps = np.zeros((self._depth, self._depth))  # of Anderson's moves

    def step(self, iteration: int) -> Score:
        method, is_on = self.method, self._counts[0] >= 2 and self._is_due()
        score = self._extrapolated(iteration) if is_on else method.step(iteration)
        self._losses[:], self._levels[:] = (*self._losses[1:], method.cost), (*self._levels[1:], method.level(score))
        if self._acceleration != "none":
            self._remember()
        # An extrapolation that overshoots can gain nothing once, far from the end.
        (first, second, third), tol = self._levels.tolist(), method.options.tol
        is_still = abs(third - second) < tol and (not is_on or abs(second - first) < tol)
        return Score(score.loss, score.fit, score.extra, is_still and score.done is not False)

    def _is_due(self) -> bool:
        """`auto` waits until the sweeps are slow, or the components so alike that they will be."""
        if self._acceleration != "auto" or self._counts[1] or self._counts[2]:
            return True
        before, last = -np.diff(self._losses)
        alike = np.abs(np.triu(self.method.factors.cosines.prod(axis=0), 1)).max()
        return bool(last > _SLOW * before > 0 or alike > _ALIKE)

    def _ring(self, back: int) -> np.ndarray:
        """Return where the sweep `back` before the last one ended."""
        return self._points.array[int(self._counts[0] - 1 - back) % self._depth]

    def _remember(self) -> None:
        self._counts[0] += 1
        array, slot = self._points.array, int(self._counts[0] - 1) % self._depth
        self._points.take(array[slot])
        if self._acceleration == "anderson":
            moves = array[self._depth : -1].reshape(self._depth, array[0].size)
            np.subtract(array[slot].ravel(), array[-1].ravel(), out=moves[slot])
            overlaps = (moves @ moves[slot]).astype(np.float64)
            self._overlaps[slot] = self._overlaps[:, slot] = self.method.factors.group.allreduce(overlaps)
            array[-1] = array[slot]

    def _extrapolated(self, iteration: int) -> Score:
        points, last, trial = self._points, self._ring(0), self._points.array[-1]
        if self._acceleration == "anderson":
            self._mix(trial)
        elif self._acceleration == "line-search":
            self._search(trial)
        else:
            self._along(trial, self._step[0])
        points.admit(trial, last)
        points.put(trial)
        score = self.method.step(iteration)
        if self.method.cost <= self._losses[-1]:
            self._counts[1] += 1
            self._step[:] = min(2 * self._step[0], 1.0) if self._acceleration != "line-search" else self._step
            return score
        self._counts[2] += 1
        self._step /= 2
        trial[...] = last
        points.put(last)
        if self._acceleration == "anderson":
            self._counts[0] = 1
        return self.method.step(iteration)

    def _along(self, trial: np.ndarray, step: float) -> None:
        """Carry on past the last end by `step` times the way from the one before."""
        np.subtract(self._ring(0), self._ring(1), out=trial)
        if step != 1:
            trial *= float(step)
        trial += self._ring(0)

    def _search(self, trial: np.ndarray) -> None:
        """Choose the step along that way by the loss after the first mode's update, which costs one MTTKRP."""

        def loss_at(step: float) -> float:
            self._along(trial, step)
            self._points.admit(trial, self._ring(0))
            self._points.put(trial)
            self.method.score(self.method.update(0))
            return self.method.cost

        step, best, least = max(self._step[0] / 2, 0.5), 0.0, self._losses[-1]
        while step < 2**12 and (loss := loss_at(step)) < least:
            step, best, least = 2 * step, step, loss
        self._step[:] = best
        self._along(trial, best)

    def _mix(self, trial: np.ndarray) -> None:
        """Mix the last ends in the shares that, summing to 1, make the same mix of their moves shortest."""
        count = int(self._counts[0])
        slots = np.arange(max(1, count - self._depth), count) % self._depth  # the first end has no move
        overlaps = self._overlaps[slots][:, slots]
        system = overlaps / (overlaps.max() or 1.0) + _DAMPING * np.eye(len(slots))
        shares = np.zeros(self._depth)
        shares[slots] = np.linalg.solve(system, np.ones(len(slots)))
        shares = (shares / shares.sum()).astype(trial.dtype)
        trial[...] = np.tensordot(shares, self._points.array[: self._depth], 1)

    def _own_state(self) -> State:
        """A fit can do without these, so its `tol` may change to or from 0 when it resumes."""
        n_kept = len(self._points.array) - (self._acceleration != "anderson")
        small = {"losses": self._losses, "levels": self._levels}
        if n_kept > 0:
            small |= {"counts": self._counts, "step": self._step, "overlaps": self._overlaps}
        return State(
            self._points.named("optional_points", n_kept) if n_kept > 0 else {},
            {f"optional_{name}": array for name, array in small.items()},
        )

    def state(self) -> State:
        inner, own = self.method.state(), self._own_state()
        return State(inner.rows | own.rows, inner.shared | own.shared)

    def restore(self, state: State) -> None:
        self.method.restore(state)
        own = self._own_state()
        for name, rows in own.rows.items():
            rows.values[...] = state.rows[name].values
        for name, array in own.shared.items():
            array[...] = state.shared[name]

    def summary(self) -> dict[str, Any]:
        _, kept, dropped = map(int, self._counts)
        method = "momentum" if self._acceleration == "auto" else self._acceleration
        facts = {"acceleration": {"method": method, "kept": kept, "dropped": dropped}} if kept + dropped else {}
        return self.method.summary() | facts

    def model(self, everywhere: bool) -> CP:
        del self._points
        return self.method.model(everywhere)
