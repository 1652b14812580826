"""The rule by which release 0.1.0 dropped extreme ratings. Only a fit that resumes its checkpoint follows it.

The saved state is that of the entries which this rule kept, so the rule is part of the checkpoint format.
"""

import math

import numpy as np

from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.order_statistics import OrderStatistics
from hpc_tensor.tensor import SparseTensor

_MIN_VALUE_COUNT = 20
_MAX_END_COUNT = 100
_VALUES_PER_OUTLIER, _VALUES_PER_TAIL_VALUE = 1000, 5
_OUTLIER_RANGES, _TAIL_RANGES = 10, 10_000  # distances from the usual range, in units of its width
_LONG_TAIL_RATIO = 5  # of the usual range to the bulk's


def find_legacy_extremes(tensor: SparseTensor) -> np.ndarray:
    """Return the mask of this process's entries that release 0.1.0 left out of a rating fit. Collective."""
    values, none = tensor.entries.values, np.zeros(len(tensor.entries), bool)
    if tensor.nnz < _MIN_VALUE_COUNT:
        return none
    outlier_count, tail_count = (
        1 + int(np.clip(tensor.nnz // divisor, 1, _MAX_END_COUNT))
        for divisor in (_VALUES_PER_OUTLIER, _VALUES_PER_TAIL_VALUE)
    )
    positions = np.r_[:tail_count, tensor.nnz - tail_count : tensor.nnz]
    ends = OrderStatistics([np.sort(values)], tensor.group.allgather).select(positions).astype(np.float64)
    candidates = np.r_[ends[:outlier_count], ends[-outlier_count:]]
    usual, usual_count = candidates[outlier_count - 1 : outlier_count + 1], 0
    while len(usual) > usual_count:
        usual_count, usual = len(usual), candidates[~_mask_distant(candidates, usual[0], usual[-1], _OUTLIER_RANGES)]
    low, high = float(usual[0]), float(usual[-1])
    has_long_tail = high - low > _LONG_TAIL_RATIO * (ends[tail_count] - ends[tail_count - 1]) > 0
    if (low, high) == (ends[0], ends[-1]) or (has_long_tail and not _mask_distant(ends, low, high, _TAIL_RANGES).any()):
        return none
    is_outside = (values < low) | (values > high)
    return none if any(_has_row_majority(tensor, mode, is_outside) for mode in (USER, ITEM)) else is_outside


def _mask_distant(values: np.ndarray, low: float, high: float, range_count: float) -> np.ndarray:
    distance = range_count * (high - low) or math.inf
    return (values < low - distance) | (values > high + distance)


def _has_row_majority(tensor: SparseTensor, mode: int, mask: np.ndarray) -> bool:
    """Return whether two or more entries of `mask` are most of some row of `mode`. Collective."""
    column, allgather = tensor.entries.columns[mode], tensor.group.allgather
    rows, masked_counts = np.unique(np.concatenate(allgather(column[mask])), return_counts=True)
    row_counts = sum(allgather(np.array([np.count_nonzero(column == row) for row in rows])))
    return bool(np.any((masked_counts > 1) & (2 * masked_counts > row_counts)))
