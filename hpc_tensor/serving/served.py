"""A model in use, with what has been worked out from it so far."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.kernels.backend import CPU, Backend
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.models.influence import IS_EXTREME
from hpc_tensor.models.protocols import RowProblem
from hpc_tensor.serving.decompositions import Decomposition
from hpc_tensor.serving.event_log import EventLog
from hpc_tensor.serving.multilinear import IncrementalTucker, Multilinear
from hpc_tensor.serving.new_extremes import InfluenceBounds
from hpc_tensor.serving.row_systems import Grams, UserSystem, admitted
from hpc_tensor.serving.top_k import Catalogue

if TYPE_CHECKING:
    from hpc_tensor.serving.updates import Updater

_DECOMPOSITIONS = {"cp": Decomposition, "tucker": IncrementalTucker, "tt": Multilinear}


class Served:
    """`model` is a `Scorer`. `log` is its events, or None if it keeps none.

    With `max_weight`, the cap of a rating model's fit, new events have a bounded influence.
    """

    def __init__(self, model: Any, shape: tuple[int, ...], max_weight: float | None = None) -> None:
        self.model, self.shape, self.backend = model, shape, CPU
        self.log = EventLog(model.events, lambda: self.shape) if hasattr(model, "events") else None
        self._bounds = InfluenceBounds(model, self.log, max_weight) if self.log and max_weight is not None else None
        self.updater: Updater | None = None
        self._kept: dict[tuple[str, int], Any] = {}  # by what it is, and the mode whose rows it comes from

    def rows(self, mode: int, index: np.ndarray | None) -> np.ndarray:
        """Return the rows at `index`, with the mode's mean row for UNKNOWN; or for None, that row alone."""
        if index is not None and (index >= 0).all():
            return self.model.rows(mode, index)
        if ("mean", mode) not in self._kept:
            rows = self.model.rows(mode, slice(None))
            self._kept["mean", mode] = rows.mean(axis=0, keepdims=True, dtype=np.float64).astype(rows.dtype)
        mean = self._kept["mean", mode]
        return mean if index is None else np.where(index[:, None] < 0, mean, self.model.rows(mode, index.clip(0)))

    def on(self, backend: Backend) -> "Served":
        """Return a view that makes lists and predictions with `backend`, for use until the model next changes."""
        if not backend.is_gpu:
            return self
        view = copy.copy(self)
        view.backend, view._kept = backend, {}
        return view

    def catalogue(self, among: np.ndarray | None) -> Catalogue:
        if among is not None:
            return Catalogue(self.model.rows(ITEM, among), among, self.shape[ITEM], self.backend)
        if ("catalogue", ITEM) not in self._kept:
            self._kept["catalogue", ITEM] = Catalogue(self.model.rows(ITEM, slice(None)), backend=self.backend)
        return self._kept["catalogue", ITEM]

    def directions(self, mode: int) -> tuple[np.ndarray, Catalogue]:
        """Return a mode's weighted factor rows at length 1, and the catalogue of those that are not zero."""
        if ("directions", mode) not in self._kept:
            factor = self.model.factors[mode]
            if hasattr(self.model, "metric"):  # then the cosines are those of the slices that the rows stand for
                values, vectors = np.linalg.eigh(self.model.metric(mode, self.grams))
                rows = factor @ (vectors * np.sqrt(values.clip(0) / (values[-1] or 1))).astype(factor.dtype)
            else:
                rows = factor * self.model.weights.astype(factor.dtype)
            lengths = np.sqrt(np.einsum("nr,nr->n", rows, rows, dtype=np.float64))
            rows /= np.where(lengths > 0, lengths, 1.0)[:, None]
            real = np.flatnonzero(lengths)
            self._kept["directions", mode] = rows, Catalogue(rows[real], real, len(rows), self.backend)
        return self._kept["directions", mode]

    def on_scale(self, scores: np.ndarray) -> np.ndarray:
        """Return scores as the model would predict them: a rating model clips."""
        return self.model.clip(scores) if hasattr(self.model, "clip") else scores

    def std(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        if not hasattr(self.model, "std"):
            raise InputError("--std needs a model from `complete --solver gibbs`.")
        return self.model.std(indices)

    @functools.cached_property
    def problem(self) -> RowProblem:
        if self.log is None and self.model.kind not in _DECOMPOSITIONS:
            raise InputError(f"A {self.model.kind} model cannot fold in, explain or learn events. Fit it again.")
        return _DECOMPOSITIONS[self.model.kind](self.model) if self.log is None else self.model

    @functools.cached_property
    def grams(self) -> Grams:
        return Grams(self.problem, lambda: self.shape)

    def cap_weights(self, extras: dict[str, np.ndarray], notices: list[str]) -> dict[str, np.ndarray]:
        """Return the extras of new events, before decay, with the weights that count."""
        return self._bounds.cap_weights(extras, notices) if self._bounds else extras

    def admit(self, entries: Entries) -> Entries:
        stored = self.log.events["recent"]["extras"] if self.log else {}
        entries = admitted(self.problem, entries, {*stored, *entries.extras.keys() & {"weight"}})
        return self._bounds.bound_values(entries) if self._bounds else entries

    def solve_user(self, events: Entries) -> UserSystem:
        """Solve for the user of some admitted events, in which an UNKNOWN context stands for the mean one."""
        others = [self.rows(mode, column) for mode, column in enumerate(events.columns) if mode != USER]
        return UserSystem.solve(self.problem, self.grams, events, others)

    def update(
        self, entries: Entries, shape: tuple[int, ...], cache_bytes: float, threads: Threads, decay: float
    ) -> list[int]:
        """Learn admitted entries that lie within `shape`, in place. Return the rows solved in each mode.

        A decomposition, which keeps no events, multiplies its old values by `decay`.
        """
        problem, old_shape = self.problem, self.shape
        if (is_extreme := entries.extras.get(IS_EXTREME)) is None:
            problem.grow(shape, entries)
        else:
            problem.grow(shape, entries.take(~is_extreme))  # extreme values do not widen the range of predictions
            entries = replace(entries, extras={"weight": entries.extras["weight"]})
        self.shape = shape
        if len(entries) == 0:
            solved = [0] * len(shape)
        elif isinstance(problem, Decomposition):
            solved = problem.learn(entries, old_shape, self.grams, decay)
        else:
            solved = self._updater(cache_bytes).learn(entries, threads)
        self._kept = {
            (what, mode): kept
            for (what, mode), kept in self._kept.items()
            if solved[mode] == 0 and shape[mode] == old_shape[mode]
        }
        return solved

    def solve_rows(self, mode: int, rows: np.ndarray, threads: Threads) -> None:
        """Solve again some ascending rows that have events, after their priors have changed."""
        self._updater(0).solve(mode, rows, threads)
        self._kept = {}

    def _updater(self, cache_bytes: float) -> "Updater":
        from hpc_tensor.serving.updates import Updater

        assert self.log is not None
        if self.updater is None or self.updater.cache_bytes != cache_bytes:
            self.updater = Updater(self.model, self.log, self.grams, lambda: self.shape, cache_bytes)
        return self.updater
