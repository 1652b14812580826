"""The model of implicit feedback: a CP score, fitted to 1 at each event and, weakly, to 0 at every other cell.

An event's confidence is α + β f(value): Hu, Koren and Volinsky, ICDM 2008. The absent cells of one user and
item share a weight of 1 between all the contexts, so a ridge means the same with or without them.

The penalty is ridge × Σ (‖user column‖² × the size of each context's column + ‖item column‖²), where a size is
the mean square plus `stiffness` times the variance. Sizes are kept at 1. A context so cannot grow to let the
other modes shrink and evade their ridge, and a component pays more the more that it varies with the context.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.models.cp import sum_of_products
from hpc_tensor.models.events import ITEM, USER, Events
from hpc_tensor.models.protocols import lengthened

WEIGHTINGS = ("bm25", "log", "linear")
_MIN_SATURATION = 1e-5  # of BM25. In float32, a much smaller confidence is lost beside an absent cell's weight
_RIGID = 1e20  # a ridge that keeps a row where it is pulled
LEAST_VALUE = 1e-30  # at or below it a cell is fitted as absent, but the user has seen it


class Usage(TypedDict):
    """What BM25 knows of the data. A row's figure stays as it was first found."""

    totals: np.ndarray  # the sum of each user's values
    counts: np.ndarray  # each item's cells
    n_users: int  # who have any
    n_cells: int


def strength(weighting: str, values: np.ndarray, users: np.ndarray, items: np.ndarray, usage: Usage) -> np.ndarray:
    """Return f(value) for positive values.

    BM25 is half saturated at half the user's total over the cells of a mean user, so it has no unit. It is
    multiplied by the item's rarity, log(1 + users / cells of the item). Robertson and Zaragoza, FnTIR 3(4), 2009.
    """
    if weighting != "bm25":
        return np.log1p(values) if weighting == "log" else values
    half = usage["totals"].take(users) * (0.5 * usage["n_users"] / usage["n_cells"])
    return np.maximum(values / (values + half), _MIN_SATURATION) * np.log1p(
        usage["n_users"] / usage["counts"].take(items).clip(1)
    )


def context_prior(
    ridge: float, stiffness: float, user_squares: np.ndarray, mean_row: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rank,) λ and p that the penalty gives each of a context's `size` rows."""
    unit = ridge * user_squares / size
    return (1 + stiffness) * unit, stiffness * unit * mean_row


def with_idle_contexts(
    factors: Sequence[np.ndarray], contexts: Sequence[int], shape: Sequence[int]
) -> list[np.ndarray]:
    """Return the factors of all the modes, given those of the users, the items and `contexts`."""
    known, like = dict(zip((USER, ITEM, *contexts), factors, strict=True)), factors[ITEM]
    return [known[m] if m in known else np.ones((size, like.shape[1]), like.dtype) for m, size in enumerate(shape)]


def without_idle_contexts(columns: Sequence[np.ndarray], contexts: Sequence[int]) -> tuple[np.ndarray, ...]:
    """Return index columns in which events that differ only in a context with no effect share a cell."""
    return tuple(own if mode <= ITEM or mode in contexts else np.zeros_like(own) for mode, own in enumerate(columns))


@dataclass
class Implicit:
    kind: ClassVar[str] = "implicit"
    sums_repeats: ClassVar[bool] = True
    separable: ClassVar[bool] = True
    factors: list[np.ndarray]
    events: Events
    solver: str
    weighting: str
    alpha: float
    beta: float
    usage: Usage
    absent: float  # the weight of an absent cell
    ridge: float
    contexts: list[int]  # those that have an effect; the others' rows are ones, and events have index 0 in them
    stiffness: float
    user_squares: np.ndarray  # the squared length of each user column when fitted
    is_line: list[bool]  # of each mode: whether a new context row follows on from the last

    @property
    def weights(self) -> np.ndarray:
        return np.ones(self.factors[USER].shape[1])

    def predict(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        """Return scores: 0 for an unknown user or item, and the mean over its mode for an unknown context."""
        factors, indices = list(self.factors), list(indices)
        for mode in range(ITEM + 1, len(factors)):
            if (unknown := indices[mode] < 0).any():
                indices[mode] = np.where(unknown, len(factors[mode]), indices[mode])
                factors[mode] = np.vstack((factors[mode], factors[mode].mean(axis=0)))
        return sum_of_products(factors, indices, self.weights)

    def rows(self, mode: int, index: np.ndarray | slice) -> np.ndarray:
        return self.factors[mode][index]

    def set_rows(self, mode: int, index: np.ndarray, rows: np.ndarray) -> None:
        self.factors[mode][index] = rows

    def query(self, mode: int, others: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
        return math.prod(others[1:], start=others[0]), 0.0

    def admit(self, entries: Entries) -> Entries:
        self._require_row_problem()
        if (negative := entries.values < 0).any():
            n = int(np.argmax(negative))
            raise InputError(f"Event {n + 1} has the value {entries.values[n]:g}. Counts are 0 or more.")
        columns = without_idle_contexts(entries.columns, self.contexts)
        weighted = np.multiply(entries.values, entries.extras.get("weight", 1.0), dtype=float)
        return Entries(columns, weighted).take(entries.values > 0)

    def grow(self, shape: tuple[int, ...], entries: Entries) -> None:
        for mode, (factor, size) in enumerate(zip(self.factors, shape, strict=True)):
            fill = 0.0 if mode <= ITEM else factor[-1] if self.is_line[mode] else factor.mean(axis=0)
            self.factors[mode] = lengthened(factor, size, fill)
        totals = self.usage["totals"] = lengthened(self.usage["totals"], shape[USER])
        counts = self.usage["counts"] = lengthened(self.usage["counts"], shape[ITEM])
        users, items = entries.columns[: ITEM + 1]
        new_users, new_items = totals[users] == 0, (counts[items] == 0) & (entries.values > LEAST_VALUE)
        np.add.at(totals, users[new_users], entries.values[new_users])
        np.add.at(counts, items[new_items], 1)

    def terms(self, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
        self._require_row_problem()
        is_real, usage = entries.values > LEAST_VALUE, self.usage
        real = slice(None) if is_real.all() else is_real
        users, items, values = entries.columns[USER][real], entries.columns[ITEM][real], entries.values[real]
        if (users < 0).any():  # one user who is folded in, and all of whose events these are
            users, usage = np.zeros_like(users), usage | {"totals": values.sum(dtype=float, keepdims=True)}
        confidence = np.zeros(len(entries))
        confidence[real] = self.alpha + self.beta * strength(self.weighting, values.astype(float), users, items, usage)
        return confidence - self.absent * is_real, confidence

    def background(self, mode: int, gram: Callable[[int], np.ndarray]) -> np.ndarray:
        return self.absent * np.prod([gram(other) for other in (USER, ITEM, *self.contexts) if other != mode], axis=0)

    def prior(self, mode: int, index: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
        if mode <= ITEM:
            return self.ridge, 0.0
        if mode not in self.contexts:
            return _RIGID, _RIGID
        factor = self.factors[mode]
        return context_prior(self.ridge, self.stiffness, self.user_squares, factor.mean(axis=0), len(factor))

    def _require_row_problem(self) -> None:
        if self.solver == "bpr":
            raise InputError("A --solver bpr model cannot fold in, explain or learn events. Fit with --solver als.")
