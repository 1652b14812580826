"""The one rule that bounds the influence of extreme values and weights, in fits, updates and histories.

A value is extreme if it lies further out than the tail of the other values can explain, and no user, item or context
has such values as a rule. It keeps its row among the events, with a weight that makes its squared error negligible.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.order_statistics import OrderStatistics
from hpc_tensor.parallel.group import Group
from hpc_tensor.tensor import SparseTensor

IS_EXTREME = "is_extreme"  # the key of the mask of extreme values in `Entries.extras`
MAX_WEIGHT_RATIO = 10.0  # of any weight to the largest outside the tail

_MIN_VALUE_COUNT = 20
_TAIL_SHARE = 0.03  # at each end; the values between the two tails are the bulk
_POSITIONS_PER_DOUBLING = 4
_MAX_TAIL_INDEX = 1.5  # 1 / α of a power law
_ROW_RATIO = 4.0  # a row's median explains a value up to this many times as far from the overall median
_CHANCE_ROW_COUNT = 0.01  # the expected number of a mode's rows that scattered values would fill
# Where nearly all values are equal, the farthest one is a code if it is this many times as far out as all the others,
_CODE_DISTANCE_RATIO = 20.0
_MIN_RARE_COUNT, _MIN_RARE_SHARE = 5, 0.1  # and those that differ are this many, and this share of the codes' count
_ERROR_SHARE = 0.003  # an extreme value weighs as much in the loss as an error of this share of the bulk's width


class Margin(NamedTuple):
    """How far beyond its expected end a tail may reach."""

    standard_errors: float
    growth: float  # at least this share of its distance from the bulk's other end,
    level_steps: float  # or this many steps of a discrete scale


EXTREME = Margin(6.0, 0.25, 4.0)
SUSPECT = Margin(0.5, 0.05, 1.5)  # legitimate tails often exceed this one, so a model has to confirm it


class Fences(NamedTuple):
    """The values outside `[low, high]` exceed a margin."""

    low: float
    high: float
    outside_share: float
    tails: "Tails"

    def mask_outside(self, values: np.ndarray) -> np.ndarray:
        return (values < np.float64(self.low)) | (values > np.float64(self.high))


class Tails(NamedTuple):
    """Order statistics of both tails: by descending k, the k-th and the 2k-th outermost value, and one further in."""

    values: OrderStatistics
    median: float
    bulk_low: float
    bulk_high: float
    level_step: float  # between the last two distinct values at an end of the bulk
    positions: np.ndarray  # (3, n), counted from 1 at either end
    lowest: np.ndarray  # (3, n), as is `highest`
    highest: np.ndarray

    @property
    def bulk_width(self) -> float:
        return self.bulk_high - self.bulk_low

    @property
    def tail_index(self) -> float:
        """The γ of the heavier tail, measured inside the bulk."""
        sides = self.bulk_high - self.lowest, self.highest - self.bulk_low
        return max(self._estimate_tail_indices(distances)[0].item() for distances in sides)

    def compute_fences(self, margin: Margin) -> Fences | None:
        """Return the fences, or None if no value lies outside them. Collective."""
        low = self.bulk_high - self._find_tail_end(self.bulk_high - self.lowest, margin)
        high = self.bulk_low + self._find_tail_end(self.highest - self.bulk_low, margin)
        if (low, high) == (-math.inf, math.inf):
            return None
        inside_count = np.diff(self.values.count_at_most(np.array([np.nextafter(low, -np.inf), high]))).item()
        return Fences(low, high, 1 - inside_count / self.values.count, self)

    def _find_tail_end(self, distances: np.ndarray, margin: Margin) -> float:
        """Return the distance from the bulk's other end beyond which a tail does not continue, or infinity.

        Under a power law of index γ, the logarithm of the ratio of the k-th and the 2k-th distance has a mean near
        γ ln 2 and a standard error near γ / √k. The third distance estimates γ, which is about 0 on a bounded scale.
        """
        outer, middle = distances[0], np.maximum(distances[1], self.bulk_width)
        exponents = math.log(2) + margin.standard_errors / np.sqrt(self.positions[0])
        with np.errstate(over="ignore"):
            limits = middle * np.exp(self._estimate_tail_indices(distances) * exponents)
            limits += np.maximum(margin.growth * middle, margin.level_steps * self.level_step)
        exceeded = limits[outer > limits]
        return float(exceeded[0]) if len(exceeded) else math.inf

    def _estimate_tail_indices(self, distances: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            slopes = np.log(distances[1] / distances[2]) / np.log(self.positions[2] / self.positions[1])
        return np.where(distances[1] > 0, np.fmin(slopes, _MAX_TAIL_INDEX), 0.0)


def measure_tails(values: OrderStatistics) -> Tails | None:
    """Return the tails of a distribution, or None if too few values differ for it to have a scale. Collective."""
    count = values.count
    if count < _MIN_VALUE_COUNT:
        return None
    median = values.select(np.array([count // 2])).item()
    median_count = np.diff(values.count_at_most(np.array([np.nextafter(median, -np.inf), median]))).item()
    # Where nearly all values are equal, the tails shrink so that the bulk has a width.
    max_tail_count = math.ceil(_TAIL_SHARE * count)
    if (tail_count := min(max_tail_count, (count - median_count - 1) // 2)) < 1:
        return None
    code_count, bulk = _find_code(values, median, median_count) if tail_count < max_tail_count else (0, [])
    if has_code_in_bulk := tail_count < code_count <= max_tail_count:
        tail_count = code_count
    exponents = np.arange(_POSITIONS_PER_DOUBLING * math.log2(tail_count) + 1) / _POSITIONS_PER_DOUBLING
    outer = np.unique(np.rint(2**exponents).clip(1, tail_count).astype(np.int64))[::-1]
    positions = np.stack((outer, 2 * outer, np.minimum(64 * outer, 4 * tail_count + 4)))
    from_end = np.append(positions, tail_count + 1) - 1
    ends = values.select(np.r_[from_end, count - 1 - from_end]).reshape(2, -1)
    if has_code_in_bulk:
        ends[:, -1] = bulk
    bulk_low, bulk_high = ends[:, -1].tolist()
    next_inside = values.count_at_most(np.array([bulk_low, np.nextafter(bulk_high, -np.inf)])) - (0, 1)
    level_step = float(np.abs(values.select(next_inside) - ends[:, -1]).min())
    return Tails(values, median, bulk_low, bulk_high, level_step, positions, *ends[:, :-1].reshape(2, 3, -1))


def _find_code(values: OrderStatistics, median: float, median_count: int) -> tuple[int, list[float]]:
    """Return how often the farthest value occurs if it is a code, else 0, and the range of the others. Collective."""
    low, high = values.select(np.array([0, values.count - 1])).tolist()
    is_low = median - low > high - median
    at_most_count = values.count_at_most(np.array([low if is_low else np.nextafter(high, -np.inf)])).item()
    first, stop = (at_most_count, values.count) if is_low else (0, at_most_count)
    others = values.select(np.array([first, stop - 1])).tolist()
    code_count, rare_count = values.count - (stop - first), stop - first - median_count
    is_distant = max(median - low, high - median) > _CODE_DISTANCE_RATIO * (others[1] - others[0])
    is_code = is_distant and rare_count >= max(_MIN_RARE_COUNT, _MIN_RARE_SHARE * code_count)
    return code_count * is_code, others


def find_extremes(
    columns: Sequence[np.ndarray],
    values: np.ndarray,
    fences: Fences,
    count_rows: Callable[[int], np.ndarray],
    group: Group,
) -> np.ndarray:
    """Return the mask of this process's extreme values. Collective.

    `count_rows(mode)` gives the number of events of every row of a mode, these included. Indices are not negative.
    """
    tails, is_extreme = fences.tails, fences.mask_outside(values)
    # A negative value in the tail may be a code for a missing value, so only a row whose values vary explains it.
    is_low = values < tails.bulk_low
    may_be_code = is_low & (values < 0)
    sides = [(np.flatnonzero(mask), False) for mask in (is_low & ~may_be_code, values > tails.bulk_high)]
    sides.append((np.flatnonzero(may_be_code), True))
    for mode, column in enumerate(columns):
        event_counts = count_rows(mode)
        for tail, must_vary in sides:
            rows, distances = column[tail].astype(np.int64), np.abs(values[tail].astype(np.float64) - tails.median)
            medians = _compute_row_medians(rows, distances, event_counts, fences.outside_share, must_vary, group)
            is_extreme[tail[distances <= _ROW_RATIO * medians[rows]]] = False
    return is_extreme


def _compute_row_medians(
    rows: np.ndarray,
    distances: np.ndarray,
    event_counts: np.ndarray,
    outside_share: float,
    must_vary: bool,
    group: Group,
) -> np.ndarray:
    """Return each row's median distance if that lies in a tail, and not by chance; else 0. Collective.

    `rows` and `distances` are those of this process's events in that tail. With `must_vary`, a row gets 0 if a
    majority of its events have its largest distance.
    """
    from scipy.special import bdtrc

    tail_counts = group.allreduce(np.bincount(rows, minlength=len(event_counts)))
    majorities = event_counts // 2 + 1
    chosen = np.flatnonzero(tail_counts >= np.maximum(majorities, 2))
    chances = bdtrc(majorities[chosen] - 1, event_counts[chosen], outside_share)
    chosen = chosen[chances * np.count_nonzero(event_counts) < _CHANCE_ROW_COUNT]
    is_chosen = np.isin(rows, chosen)
    rows, distances = (np.concatenate(group.allgather(array[is_chosen])) for array in (rows, distances))
    order, medians = np.lexsort((-distances, rows)), np.zeros(len(event_counts))
    starts = np.searchsorted(rows[order], chosen)
    medians[chosen] = distances[order[starts + majorities[chosen] - 1]]
    if must_vary:
        medians[chosen] *= medians[chosen] < distances[order[starts]]
    return medians


def reduce_weights(weights: np.ndarray | None, values: np.ndarray, is_extreme: np.ndarray, tails: Tails) -> np.ndarray:
    """Return the weights, by default 1, with those of the extreme values divided by their squared distances."""
    reduced = np.ones(len(values)) if weights is None else weights.astype(np.float64)
    distances = np.abs(values[is_extreme].astype(np.float64) - tails.median).clip(tails.bulk_width)
    with np.errstate(under="ignore"):
        reduced[is_extreme] *= (_ERROR_SHARE * tails.bulk_width / distances) ** 2
    return reduced


def compute_max_weight(weights: np.ndarray, group: Group, earlier_count: int = 0) -> float:
    """Return the cap for these weights, which have not decayed. Collective.

    `earlier_count` events with weights under some other cap count towards the size of the tail. The result is 0 if
    all the positive weights are in the tail.
    """
    positive = OrderStatistics([np.sort(weights[weights > 0])], group.allgather)
    index = positive.count - 1 - math.ceil(_TAIL_SHARE * (positive.count + earlier_count - 1))
    return MAX_WEIGHT_RATIO * positive.select(np.array([index])).item() if 0 <= index < positive.count else 0.0


def compute_value_range(entries: Entries, group: Group) -> tuple[float, float]:
    """Return the lowest and the highest value that is not extreme. Collective."""
    values = entries.values[~entries.extras[IS_EXTREME]] if IS_EXTREME in entries.extras else entries.values
    ends = group.allreduce(np.array([-values.min(initial=np.inf), values.max(initial=-np.inf)], np.float64), "max")
    return -ends[0].item(), ends[1].item()


def drop_extremes(test: SparseTensor) -> SparseTensor:
    """Return held-out entries without the extreme values, whose errors would hide all others. Collective."""
    if IS_EXTREME not in test.entries.extras:
        return test
    rest = SparseTensor.of(test.entries.take(~test.entries.extras[IS_EXTREME]), test.schema, test.group, test.source)
    return rest if rest.nnz else test
