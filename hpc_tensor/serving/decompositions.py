"""Fold-in and updates for a CP model, which fits every cell and so needs no stored events."""

import math
from collections.abc import Callable

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.models.cp import CP
from hpc_tensor.models.events import USER
from hpc_tensor.models.protocols import lengthened
from hpc_tensor.serving.row_systems import Grams, design, inverse

_BLOCK_ELEMENTS = 2**17


class Decomposition:
    """The `RowProblem` of a CP model. It has w = 0, so B u holds all that the old entries say about a row u."""

    sums_repeats = True

    def __init__(self, model: CP) -> None:
        self._model, self.rows, self.query = model, model.rows, model.query

    def admit(self, entries: Entries) -> Entries:
        return Entries(entries.columns, entries.values * entries.extras.get("weight", 1.0))

    def terms(self, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(len(entries)), entries.values

    def background(self, mode: int, gram: Callable[[int], np.ndarray]) -> np.ndarray:
        others = [gram(other) for other in range(len(self._model.factors)) if other != mode]
        return math.prod(others, start=np.outer(self._model.weights, self._model.weights))

    def prior(self, mode: int, index: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
        return 0.0, 0.0

    def set_rows(self, mode: int, index: np.ndarray, rows: np.ndarray) -> None:
        self._model.factors[mode][index] = rows

    def grow(self, shape: tuple[int, ...], entries: Entries) -> None:
        self._model.factors = list(map(lengthened, self._model.factors, shape))

    def learn(self, entries: Entries, old_shape: tuple[int, ...], grams: Grams, decay: float) -> list[int]:
        """Solve the new rows of every mode, then add the entries to their users' rows. Return how many of each.

        The old values are multiplied by `decay`.
        """
        solved, old_background = [], self.background(USER, grams)
        for mode, column in enumerate(entries.columns):
            solved.append(self._solve(mode, entries.take(column >= old_shape[mode]), grams, None))
        if decay < 1:  # any earlier, it would inflate the new rows by 1 / decay
            self._model.factors[USER] = self._model.factors[USER] * decay
            grams.forget()
        new = entries.columns[USER] >= old_shape[USER]
        solved[USER] = self._solve(USER, entries.take(new), grams, None)
        solved[USER] += self._solve(USER, entries.take(~new), grams, old_background)
        return solved

    def _solve(self, mode: int, entries: Entries, grams: Grams, old_background: np.ndarray | None) -> int:
        if len(entries) == 0:
            return 0
        entries = entries.take(np.argsort(entries.columns[mode], kind="stable"))
        rows, owners = np.unique(entries.columns[mode], return_inverse=True)
        old = self.rows(mode, rows)
        sums = np.zeros(old.shape) if old_background is None else old @ old_background
        step = max(1, _BLOCK_ELEMENTS // old.shape[1])
        for start in range(0, len(entries), step):
            block, owner = entries.take(slice(start, start + step)), owners[start : start + step]
            z, _ = design(self, mode, [self.rows(m, column) for m, column in enumerate(block.columns) if m != mode])
            firsts = np.flatnonzero(np.diff(owner, prepend=-1))
            sums[owner[firsts]] += np.add.reduceat(z * block.values[:, None], firsts)
        grams.replace(mode, rows, sums @ inverse(self.background(mode, grams)))
        return len(rows)
