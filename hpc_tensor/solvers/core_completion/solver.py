"""The solver of `complete --model tucker|tt`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.limits import MAX_RANK, require_memory
from hpc_tensor.models.events import gather_events
from hpc_tensor.models.multilinear import CoreRatings
from hpc_tensor.models.tt import TensorTrain, allowed_bonds, slice_shapes
from hpc_tensor.models.tucker import Tucker, allowed_ranks
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.base import Score, State
from hpc_tensor.solvers.completion.gaps import Gaps
from hpc_tensor.solvers.completion.held_out import HeldOut
from hpc_tensor.solvers.completion.problem import FIRST_CONTEXT, Problem
from hpc_tensor.solvers.core_completion.als import ALS
from hpc_tensor.solvers.core_completion.options import CompleteOptions
from hpc_tensor.solvers.ranks import each_bond, each_rank, listed, lowering
from hpc_tensor.tensor import SparseTensor

_PATIENCE = 20  # iterations without a better test error, which falls only once the noise has risen


class CoreCompletion:
    def __init__(self, tensor: SparseTensor, options: CompleteOptions, runtime: Runtime) -> None:
        runtime.require_cpu(f"--model {options.model}")
        form, widths, self._notices = _form(tensor, options, runtime)
        self._gaps, self._n_users = Gaps(tensor.shape), tensor.shape[0]
        fitted = self._gaps.close(tensor, replace(options, rank=max(widths)), runtime)
        self._problem = problem = Problem(*fitted, runtime)
        self._als = ALS(problem, form, widths)
        weights = {name: array for name, array in tensor.entries.extras.items() if name == "weight"}
        self._entries = Entries(tensor.entries.columns, tensor.entries.values, weights)
        self._losses = np.full(3, math.inf)
        # With --holdout: a copy of the numbers of the iteration to keep.
        self._held_out, live = HeldOut(problem, _PATIENCE), self._live()
        rows = {name: replace(own, values=own.values.copy()) for name, own in live.rows.items() if problem.test}
        self._kept = State(rows, {name: array.copy() for name, array in live.shared.items() if problem.test})

    def step(self, iteration: int) -> Score:
        problem, als = self._problem, self._als
        loss = als.step(iteration) * problem.unit * problem.unit
        self._losses[:] = *self._losses[1:], loss
        # An exact fit's loss only wanders with rounding, so a change is measured against a little of the variance too.
        scale = loss + 1e-8 * problem.total * (problem.deviation * problem.unit) ** 2
        done = math.isfinite(loss) and bool(np.ptp(self._losses) <= 2 * problem.options.tol * scale)
        if problem.test is None:
            return Score(loss, done=done)
        rmse = self._held_out.test(iteration, als.rows.predict(als.form))
        if self._held_out.keeps(iteration):
            self._kept.fill(self._live())
        return Score(loss, extra={"holdout_rmse": rmse}, done=done or self._held_out.gives_up(iteration))

    def _live(self) -> State:
        problem, rows = self._problem, {}
        for mode, engine in enumerate(self._als.rows.engines):
            rows[f"factor{mode}"] = problem.owned_rows(mode, engine.rows(mode))
            if problem.has_biases:
                rows[f"bias{mode}"] = problem.owned_rows(mode, engine.bias(mode))
        return State(rows, self._als.arrays())

    def state(self) -> State:
        live, kept = self._live(), self._kept
        rows = live.rows | {f"best_{name}": own for name, own in kept.rows.items()}
        shared = live.shared | {f"best_{name}": array for name, array in kept.shared.items()}
        return State(rows, shared | {"losses": self._losses, "best": self._held_out.best})

    def restore(self, state: State) -> None:
        self.state().fill(state)
        for mode, engine in enumerate(self._als.rows.engines):
            engine.publish(mode)
            self._als.measure_mean(mode)

    def summary(self) -> dict[str, Any]:
        problem, options = self._problem, self._problem.options
        summary: dict[str, Any] = {
            "model": self._als.form.kind,
            "rank": list(self._als.form.rank),
            "grid": list(problem.grid or (problem.group.n_procs,) + (1,) * (len(problem.shape) - 1)),
            "reg": "learnt" if options.reg is None else options.reg,
            "noise": problem.unit * math.sqrt(self._als.noise.item()) if options.reg is None else None,
        }
        return summary | self._held_out.summary(self._notices)

    def model(self, everywhere: bool) -> CoreRatings:
        problem, als, group, unit = self._problem, self._als, self._problem.group, self._problem.unit
        if problem.test is not None:
            self._live().fill(self._kept)
            for mode in problem.modes:
                als.measure_mean(mode)
        width = max(als.rows.widths)
        centres, ridge, per_entry = np.zeros((3, len(problem.shape), width + 1))
        factors, biases, precisions = [], [], []
        for mode, engine in enumerate(als.rows.engines):
            own, scale = slice(engine.rank), unit if mode == 0 else 1.0  # the users' rows take the data's unit
            centres[mode, own] = als.centres[mode]
            if problem.options.reg is not None and mode >= FIRST_CONTEXT:
                centres[mode, own] = group.allreduce(problem.counts[mode] @ engine.rows(mode) / problem.total)
                engine.rows(mode)[problem.counts[mode] == 0] = centres[mode, own]
            factors.append(problem.owned_rows(mode, engine.rows(mode)).gather(group, everywhere) * scale)
            bias = engine.bias(mode) if problem.has_biases else np.zeros(len(problem.counts[mode]), problem.dtype)
            biases.append(problem.owned_rows(mode, bias).gather(group, everywhere) * unit)
            ridge[mode, -1], per_entry[mode, -1] = als.bias_ridges(mode)
            per_entry[mode, own] = als.per_entry(mode).diagonal().clip(0) * (unit / scale) ** 2
            strength = als.noise * (problem.options.reg is None) * problem.weight_unit * (unit / scale) ** 2
            precisions.append(np.zeros((width + 1, width + 1)))
            precisions[mode][own, own] = strength * np.linalg.inv(als.covariances[mode])
            mean_count = problem.total / np.count_nonzero(problem.global_counts[mode])
            precisions[mode][own, own] += als.compute_centre_ridge(mode) * mean_count * np.eye(engine.rank)
        events = gather_events(self._entries, self._n_users, group, problem.threads, everywhere)
        model = CoreRatings(
            *(problem.mean, factors, biases, problem.has_biases, problem.low, problem.high),
            *(centres, ridge * problem.weight_unit, per_entry, np.zeros(ridge.shape), events),
            precisions=precisions,
            links=als.form.core if isinstance(als.form, Tucker) else als.form.bonds,
        )
        self._gaps.reopen(model)
        problem.carry_forward(model)
        return model


def _form(
    tensor: SparseTensor, options: CompleteOptions, runtime: Runtime
) -> tuple[Tucker | TensorTrain, list[int], list[str]]:
    """Return a model with no factors, the widths of its rows, and any notice about its ranks."""
    shape = tensor.shape
    if options.model == "tt":
        asked = each_bond(options.rank, len(shape))
        bonds = allowed_bonds(asked, shape)
        widths = list(map(math.prod, slice_shapes(bonds)))
        if max(widths) > MAX_RANK:
            raise InputError(
                f"At --rank {listed(bonds)} a row has {max(widths):,} unknowns, and the limit is {MAX_RANK}. "
                "Lower it until neighbouring ranks multiply to no more than that."
            )
        return TensorTrain([], bonds), widths, lowering(asked, bonds)
    asked = each_rank(options.rank, len(shape), "modes")
    ranks = allowed_ranks(asked, shape)
    with tensor.group.together():
        require_memory(
            8 * math.prod(ranks) * (12 + runtime.threads.count * (3 + 32 / ranks[0])) * tensor.group.node.n_procs,
            f"{tensor.source}: working on a core of {math.prod(ranks):,} cells",
            "Lower --rank, or use --model tt, which has no such core.",
        )
    return Tucker([], np.zeros(ranks)), ranks, lowering(asked, ranks)
