"""Exact order statistics of numbers that stay distributed over the processes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_MAGNITUDE_BITS = np.int64(2**63 - 1)


def _flip_negatives(bits: np.ndarray) -> np.ndarray:
    """Map float64 bit patterns to int64 keys of the same order, or the keys back."""
    return bits ^ ((bits >> 63) & _MAGNITUDE_BITS)


class OrderStatistics:
    """The union of every process's `sorted_arrays`, which are ascending and finite. Every method is collective."""

    def __init__(self, sorted_arrays: Sequence[np.ndarray], allgather: Callable[[Any], list[Any]]) -> None:
        self._arrays, self._allgather = sorted_arrays, allgather
        self.count = sum(allgather(sum(map(len, sorted_arrays))))

    def count_at_most(self, limits: np.ndarray) -> np.ndarray:
        """Return how many of the numbers are at most each of the float64 `limits`."""
        counts = np.zeros(len(limits), np.int64)
        for array in self._arrays:
            # Limits of a wider type would make searchsorted convert the whole array.
            with np.errstate(over="ignore", under="ignore"):
                rounded = limits.astype(array.dtype)
            counts += np.where(rounded > limits, array.searchsorted(rounded), array.searchsorted(rounded, "right"))
        return np.sum(self._allgather(counts), axis=0)

    def select(self, indices: np.ndarray) -> np.ndarray:
        """Return the float64 numbers at 0-based `indices` of the sorted union, by bisection of their bits."""
        ends = _flip_negatives(np.array([-np.inf, np.inf]).view(np.int64))
        low, high = (np.full(len(indices), end) for end in ends)
        for _ in range(64):
            middle = (low & high) + ((low ^ high) >> 1)  # the floor of their mean, without overflow
            is_below = self.count_at_most(_flip_negatives(middle).view(np.float64)) <= indices
            low, high = np.where(is_below, middle + 1, low), np.where(is_below, high, middle)
        return _flip_negatives(high).view(np.float64) + 0.0  # never -0.0
