"""The completion solver: a method, its test on held-out entries, and the model that comes of it."""

import math
from typing import Any

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.models.events import gather_events
from hpc_tensor.models.ratings import Ratings
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.base import Score, State
from hpc_tensor.solvers.completion.als import ALS
from hpc_tensor.solvers.completion.gaps import Gaps
from hpc_tensor.solvers.completion.gibbs import WARM_UP, Gibbs
from hpc_tensor.solvers.completion.held_out import HeldOut
from hpc_tensor.solvers.completion.options import CompleteOptions
from hpc_tensor.solvers.completion.penalties import Ridges
from hpc_tensor.solvers.completion.problem import FIRST_CONTEXT, Problem
from hpc_tensor.solvers.completion.rows import Rows
from hpc_tensor.solvers.completion.sgd import SGD
from hpc_tensor.tensor import SparseTensor

_METHODS = {"als": ALS, "luals": ALS, "gibbs": Gibbs, "sgd": SGD}
_NOISE_TOLERANCES = 20  # the share by which a steady noise variance may move, in units of --tol
_PATIENCE = 10  # iterations without a better test error. A tensor's often rises at first, before it falls for good


def _method(options: CompleteOptions) -> type[ALS]:
    if not options.is_constrained:
        return _METHODS[options.solver]
    from hpc_tensor.solvers.completion.constrained import ConstrainedALS

    return ConstrainedALS


class Completion:
    def __init__(self, tensor: SparseTensor, options: CompleteOptions, runtime: Runtime) -> None:
        self._gaps = Gaps(tensor.shape)
        self.problem = problem = Problem(*self._gaps.close(tensor, options, runtime), runtime)
        self.method = _method(options)(problem, options.rank)
        weights = {name: array for name, array in tensor.entries.extras.items() if name == "weight"}
        self._entries, self._n_users = Entries(tensor.entries.columns, tensor.entries.values, weights), tensor.shape[0]
        self._losses, self._iteration = np.full(3, math.inf), np.zeros(1)  # the last three losses
        self._noises = np.zeros(3)  # and learnt noise variances
        # With --holdout: the penalties and rows of the iteration to keep.
        self._held_out = HeldOut(problem, _PATIENCE)
        self._best_ridges = np.zeros((len(Ridges._fields), len(problem.shape), self.method.rows.n))
        self._best_rows = None if problem.test is None else Rows(problem, options.rank)

    def step(self, iteration: int) -> Score:
        problem = self.problem
        loss = float(self.method.step(iteration)) * problem.unit * problem.unit
        self._losses[:], self._iteration[:] = (*self._losses[1:], loss), iteration
        is_sampled = isinstance(self.method, Gibbs)
        # Over two iterations, since a loss that is turning round stands still for one.
        done = not is_sampled and math.isfinite(loss) and np.ptp(self._losses) <= 2 * problem.options.tol * loss
        if learnt := self.method.learnt:  # its loss can also stand still while components grow or fade
            self._noises[:] = *self._noises[1:], learnt.noise.item()
            done = done and np.ptp(self._noises) <= _NOISE_TOLERANCES * problem.options.tol * learnt.noise.item()
        if self._best_rows is None:
            return Score(loss, done=bool(done))
        ridges, rows = self._settled(), self.method.estimate
        rows.publish_all()
        # Stopping a chain early would only choose among its noise.
        rmse = self._held_out.test(iteration, rows.predict(), always_keep=is_sampled)
        if self._held_out.keeps(iteration):
            self._best_ridges[:] = ridges
            for mode in problem.modes:
                self._best_rows.put(mode, rows.get(mode))
        return Score(loss, extra={"holdout_rmse": rmse}, done=bool(done) or self._held_out.gives_up(iteration))

    def _settled(self) -> Ridges:
        """Return the penalties, having put each row that has no entries where an unknown id would be."""
        problem, ridges = self.problem, self.method.ridges()
        for mode in problem.modes:
            if mode not in problem.chains:
                self.method.estimate.put(mode, ridges.centres[mode], problem.counts[mode] == 0)
        return ridges

    def state(self) -> State:
        state = self.method.state()
        rows = state.rows | ({} if self._best_rows is None else self._best_rows.named("best"))
        shared = {"losses": self._losses, "noises": self._noises, "iteration": self._iteration}
        return State(rows, state.shared | shared | {"best": self._held_out.best, "ridges": self._best_ridges})

    def restore(self, state: State) -> None:
        self.state().fill(state)
        self.method.restored()

    def summary(self) -> dict[str, Any]:
        problem, method, notices = self.problem, self.method, []
        summary: dict[str, Any] = {
            "solver": problem.options.solver,
            "partition": "rows" if problem.grid is None else "modulo",
            "grid": list(problem.grid or (problem.group.n_procs,) + (1,) * (len(problem.shape) - 1)),
            "reg": "learnt" if method.learnt else problem.options.reg,
        }
        if isinstance(method, Gibbs):
            summary["samples"] = max(0, int(self._iteration.item()) - WARM_UP)
            summary["noise"] = problem.unit * math.sqrt(method.noise)
            if summary["samples"] == 0:
                notices.append(
                    f"Sampling starts after {WARM_UP} iterations, so this model is variational. Raise --iters."
                )
        elif method.learnt:
            summary["components"] = int(np.sum(method.learnt.live > 0.5).item())
            summary["noise"] = problem.unit * math.sqrt(method.learnt.noise.item())
        return summary | self._held_out.summary(notices)

    def owned(self, mode: int) -> np.ndarray:
        """Return the index in the given tensor of each row that this process owns."""
        return self._gaps.original(mode, self.problem.placement.owned[mode])

    def model(self, everywhere: bool, is_last: bool = True) -> Ratings:
        """After the last call, the solver cannot go on."""
        problem, method, group = self.problem, self.method, self.problem.group
        rows = self._best_rows or method.estimate
        ridges = np.array(self._settled()) if self._best_rows is None else self._best_ridges
        rank, spare = rows.rank, ((0, 0), (0, rows.rank + 1 - rows.n))
        centres, *penalties = (np.pad(array, spare) for array in ridges)
        for holder in (problem.placement, method.rows, method.estimate, rows) if is_last else ():
            holder.copies.clear()  # frees the sorted entries before the model is gathered

        # Back to the data's units. Users and items take half of the scale each, and the mean takes the biases' centres.
        scales = np.ones(centres.shape)
        scales[:FIRST_CONTEXT], scales[:, rank] = math.sqrt(problem.unit), problem.unit
        centres *= scales
        shifts = centres[:, rank] * (method.learnt is not None)
        centres[:, rank] -= shifts
        factors, biases = [], []
        for mode in problem.modes:
            factors.append(problem.owned_rows(mode, rows.rows(mode)).gather(group, everywhere))
            factors[mode] *= scales[mode, 0]
            bias = rows.bias(mode) if problem.has_biases else np.zeros(len(rows.rows(mode)), problem.dtype)
            biases.append(problem.owned_rows(mode, bias).gather(group, everywhere) * problem.unit - shifts[mode].item())
        ridge, per_entry, ties = (array * (problem.unit / scales) ** 2 for array in penalties)
        events = gather_events(self._entries, self._n_users, group, problem.threads, everywhere)
        model = Ratings(
            *(problem.mean + shifts.sum().item(), factors, biases, problem.has_biases, problem.low, problem.high),
            *(centres, ridge * problem.weight_unit, per_entry, ties * problem.weight_unit, events),
        )
        if isinstance(method, Gibbs):
            model.noise, model.variances = method.noise * problem.unit * problem.unit, []
            known, unknown = method.row_variances()
            for mode, own in enumerate(known):
                whole = np.vstack((problem.owned_rows(mode, own).gather(group, everywhere), unknown[mode]))
                model.variances.append((np.pad(whole, spare) * scales[mode] ** 2).astype(problem.dtype))
        problem.carry_forward(model)
        return self._gaps.reopen(model)
