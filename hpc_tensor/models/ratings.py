"""The completion model: a mean, a bias for each mode, and a sum of outer products."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.kernels.arrays import beside
from hpc_tensor.models.events import Events
from hpc_tensor.models.protocols import lengthened

FEWEST_FOR_A_RANGE = 20  # ratings, before their range says what a rating can be
_REACH = 10  # ranges
_LONG_TAIL = 5  # a range of more than so many times the bulk's has one, as prices and counts do
_TAIL_REACH = 10_000  # ranges; under a power law, the largest value is often ten times the next
_BLOCK_ELEMENTS = 2**15


def is_wild(values: np.ndarray, low: float, high: float, n_ranges: float = _REACH) -> np.ndarray:
    """Return which values are too far outside a range to be on its scale. A range of no width has no scale."""
    reach = n_ranges * (high - low) or math.inf
    return (values < low - reach) | (values > high + reach)


def are_in_a_tail(values: np.ndarray, low: float, high: float, bulk_range: float) -> bool:
    """Return whether a range has a long tail, which all these values could belong to."""
    return high - low > _LONG_TAIL * bulk_range > 0 and not is_wild(values, low, high, _TAIL_REACH).any()


def predictions(rows: np.ndarray) -> np.ndarray:
    """Return what (n_modes, n_cells, rank + 1) rows add to the mean at each cell."""
    joined = rows.prod(axis=0)
    joined[:, -1] = rows[:, :, -1].sum(axis=0)
    return joined @ beside(rows, np.ones(rows.shape[2]))


def prediction_variances(rows: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the variances of `predictions`, if the elements of the rows are independent."""
    return predictions(rows**2 + variances) - predictions(rows**2)


@dataclass
class Ratings:
    """mean + Σ_mode biases[mode][index] + Σ_r Π_mode factors[mode][index, r], clipped to [low, high].

    A *row* is a factor row followed by its bias, (rank + 1,). An UNKNOWN index stands for `centres[mode]`,
    the row of an id about which nothing is known.
    """

    kind: ClassVar[str] = "ratings"
    sums_repeats: ClassVar[bool] = False
    separable: ClassVar[bool] = True
    mean: float
    factors: list[np.ndarray]
    biases: list[np.ndarray]  # (shape[mode],) each; zeros unless `has_biases`
    has_biases: bool
    low: float
    high: float
    centres: np.ndarray  # (n_modes, rank + 1), as are the next three
    ridge: np.ndarray  # pulls a row towards the centre
    ridge_per_entry: np.ndarray  # pulls it towards zero, for each unit of its entries' weight
    smoothness: np.ndarray  # pulls it towards each of its neighbours
    events: Events
    noise: float | None = None  # Gibbs: the variance of a rating about the model
    variances: list[np.ndarray] | None = None  # Gibbs: (shape[mode] + 1, rank + 1); the last row is the prior's

    @property
    def weights(self) -> np.ndarray:
        return np.ones(self.factors[0].shape[1])

    def predict(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        values = np.empty(len(indices[0]))
        for block in self._blocks(len(values)):
            values[block] = self.mean + predictions(self._rows_at(indices, block))
        return self.clip(values)

    def clip(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values, self.low, self.high)

    def std(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        """Return the standard deviation of a new rating at each cell: the noise, and the doubt about its rows."""
        if self.variances is None:
            raise InputError("This model has no standard deviations. Fit one with complete --solver gibbs.")
        total = np.full(len(indices[0]), self.noise)
        for block in self._blocks(len(total)):
            variances = [own.take(index[block], axis=0) for own, index in zip(self.variances, indices, strict=True)]
            total[block] += prediction_variances(self._rows_at(indices, block), np.array(variances))
        return np.sqrt(total)

    def rows(self, mode: int, index: np.ndarray | slice) -> np.ndarray:
        return np.concatenate((self.factors[mode][index], self.biases[mode][index, None]), axis=1)

    def query(self, mode: int, others: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        z = math.prod(others[1:], start=others[0].copy())
        z[:, -1] = self.has_biases
        return z, sum((rows[:, -1] for rows in others), np.array([self.mean]))

    def admit(self, entries: Entries) -> Entries:
        wild = is_wild(entries.values, self.low, self.high)
        if self.events["starts"][-1] < FEWEST_FOR_A_RANGE or not wild.any():
            return entries
        bulk_range = float(np.ptp(np.quantile(self.events["settled"]["values"], (0.02, 0.98))))
        if are_in_a_tail(entries.values, self.low, self.high, bulk_range):
            return entries
        raise InputError(
            f"Event {wild.argmax() + 1} has the rating {entries.values[wild][0]:g}, far outside the model's "
            f"{self.low:g} to {self.high:g}. Correct it, or fit again with all the data and --keep-extremes."
        )

    def grow(self, shape: tuple[int, ...], entries: Entries) -> None:
        ratings = np.append(entries.values, (self.low, self.high))
        self.low, self.high = float(ratings.min()), float(ratings.max())
        for mode, size in enumerate(shape):
            new = self.rows(mode, slice(-1, None))[0] if self.smoothness[mode].any() else self.centres[mode]
            self.factors[mode] = lengthened(self.factors[mode], size, new[:-1])
            self.biases[mode] = lengthened(self.biases[mode], size, new[-1])
            if self.variances is not None:
                self.variances[mode] = lengthened(self.variances[mode], size + 1, self.variances[mode][-1])

    def terms(self, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
        weights = entries.extras["weight"].astype(np.float64) if "weight" in entries.extras else np.ones(len(entries))
        return weights, weights * entries.values

    def background(self, mode: int, gram: Callable[[int], np.ndarray]) -> None:
        return None

    def prior(self, mode: int, index: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        diagonal = self.ridge[mode] + np.multiply.outer(weights, self.ridge_per_entry[mode])
        pull = self.ridge[mode] * self.centres[mode]
        for neighbours in (index - 1, index + 1) if self.smoothness[mode].any() else ():
            exists = (index >= 0) & (neighbours >= 0) & (neighbours < len(self.biases[mode]))
            ties = exists[:, None] * self.smoothness[mode]
            diagonal, pull = diagonal + ties, pull + ties * self.rows(mode, neighbours * exists)
        if not self.has_biases:
            diagonal[:, -1] = 1.0
        return diagonal, pull

    def set_rows(self, mode: int, index: np.ndarray, rows: np.ndarray) -> None:
        self.factors[mode][index], self.biases[mode][index] = rows[:, :-1], rows[:, -1]

    def _rows_at(self, indices: Sequence[np.ndarray], block: slice) -> np.ndarray:
        rows = np.empty((len(indices), len(indices[0][block]), self.centres.shape[1]))
        for mode, index in enumerate(whole[block] for whole in indices):
            rows[mode, :, :-1], rows[mode, :, -1] = self.factors[mode].take(index, axis=0), self.biases[mode][index]
            rows[mode, index < 0] = self.centres[mode]
        return rows

    def _blocks(self, n_cells: int) -> Iterator[slice]:
        step = max(1, _BLOCK_ELEMENTS // self.centres.shape[1])  # the gathered rows stay in the cache
        return (slice(start, start + step) for start in range(0, n_cells, step))
