"""Top-k lists and predictions from a model's rows, which are copied to the GPU once. Any thread may ask."""

import threading
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from hpc_tensor.kernels.cuda import programs
from hpc_tensor.kernels.cuda.launching import Array, launch
from hpc_tensor.kernels.cuda.programs import BLOCK, Layout
from hpc_tensor.kernels.cuda.rows import predict

SCORE_BYTES = 2**28  # of the score matrix at once


def _in_range(rows: Array, axis: int | None) -> tuple[Array, Array]:
    """Return rows in half precision, divided so that their inner products are in its range, and the divisors."""
    largest = abs(rows).max(axis=axis, keepdims=True)
    unit = cupy.where(largest > 0, largest / 8, 1)
    return (rows / unit).astype(np.float16), unit


def _in_eights(rows: np.ndarray, n_rows: int, dtype: np.dtype) -> Array:
    """Return a copy with `n_rows`, padded with zeros to the multiple of eight columns that tensor cores like."""
    stored = cupy.zeros((n_rows, -(-rows.shape[1] // 8) * 8), dtype)
    stored[: len(rows), : rows.shape[1]] = cupy.asarray(rows)
    return stored


class Search:
    """cuBLAS scores a block of queries against every item, and a kernel chooses the best."""

    def __init__(self, items: np.ndarray, device: Any, half: bool) -> None:
        self._device, self._half, self._n_items = device, half, len(items)
        self._turn = threading.Lock()  # so that there is one block of scores, however many threads ask
        self._dtype = np.dtype(np.float32) if half else items.dtype
        self._items = _in_eights(items, -(-len(items) // 8) * 8, self._dtype)
        if half:
            self._items, self._unit = _in_range(self._items, None)

    def __call__(
        self, queries: np.ndarray, k: int, starts: np.ndarray, seen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, k) rows of the items and their scores. Query n never gets `seen[starts[n] : starts[n + 1]]`."""
        with self._turn, cupy.cuda.Device(self._device.id):  # each thread has its own current GPU
            return self._best(queries, k, starts, seen)

    def _best(self, queries: np.ndarray, k: int, starts: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, units = _in_eights(queries, len(queries), self._dtype), 1
        if self._half:
            rows, units = _in_range(rows, 1)
            units = units * self._unit
        top, best = cupy.full((len(rows), k), -1, np.int64), cupy.full((len(rows), k), -np.inf, self._dtype)
        bounds, barred = cupy.asarray(starts, np.int64), cupy.asarray(seen, np.int64)
        source, sizes = programs.top_k(self._dtype, self._half), (np.int32(self._n_items), np.int64(len(self._items)))
        mark, step = cupy.full(1, np.nan, rows.dtype), max(1, SCORE_BYTES // max(1, len(self._items) * rows.itemsize))
        for first in range(0, len(rows), step):
            scores = rows[first : first + step] @ self._items.T
            arguments = scores, *sizes, bounds[first:], barred, mark, np.int32(k), top[first:], best[first:]
            launch(source, "choose_best", (len(scores),), BLOCK, *arguments)
        return top.get(), (best * units).get()


class Products:
    """Σ_r weights[r] Π_mode factors[mode][index, r] at many cells."""

    def __init__(self, factors: Sequence[np.ndarray], weights: np.ndarray, device: Any) -> None:
        self._device, self._layout = device, Layout.of(len(weights), factors[0].dtype)
        self._firsts = np.cumsum([0, *map(len, factors)])
        self._table = cupy.zeros((int(self._firsts[-1]), self._layout.width), self._layout.dtype)
        self._unit = float(np.abs(weights).max()) or 1.0
        for mode, factor in enumerate(factors):
            rows = cupy.asarray(factor) * (1 if mode else cupy.asarray(weights / self._unit))
            self._table[self._firsts[mode] : self._firsts[mode + 1], : len(weights)] = rows

    def __call__(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        """Return the float64 sums. A negative index reads row 0."""
        cells = (np.maximum(indices, 0) + self._firsts[:-1, None]).astype(np.uint32)
        with cupy.cuda.Device(self._device.id):
            no_biases = cupy.empty(0, self._layout.dtype)
            return predict(cupy.asarray(cells), cells.shape[1], self._table, no_biases, self._layout).get() * self._unit
