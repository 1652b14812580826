"""Fold-in and updates for a Tucker model or a tensor train, which fit every cell as CP does."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hpc_tensor.entries import Entries, index_dtype
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.limits import require_memory
from hpc_tensor.models.protocols import lengthened
from hpc_tensor.models.tucker import times_matrices, unfold
from hpc_tensor.serving.decompositions import Decomposition
from hpc_tensor.serving.row_systems import Grams

_SWEEPS = 2


class Multilinear(Decomposition):
    """It learns as a CP model does: by solving the rows of new ids, and of the users that have new entries."""

    _model: Any

    def background(self, mode: int, gram: Callable[[int], np.ndarray]) -> np.ndarray:
        return self._model.metric(mode, gram)


class IncrementalTucker(Multilinear):
    """It becomes the Tucker model, of the same ranks, that is nearest to its old self plus the new entries.

    That sum has a small basis in each mode: the touched rows, and the span of the others (Brand, Linear Algebra
    Appl. 415(1), 2006). HOOI runs in those bases, so only the last rotation passes over the untouched rows.
    """

    def learn(self, entries: Entries, old_shape: tuple[int, ...], grams: Grams, decay: float) -> list[int]:
        model, ranks, modes = self._model, self._model.core.shape, range(len(old_shape))
        touched, columns = zip(*(np.unique(column, return_inverse=True) for column in entries.columns), strict=True)
        shape = tuple(map(len, touched))
        extras = [min(size, (rank + 1) // 2) for size, rank in zip(shape, ranks, strict=True)]
        widths = np.add(ranks, extras).tolist()
        cells = max((size + rank) * math.prod(widths) // rank for size, rank in zip(shape, widths, strict=True))
        require_memory(24 * cells, f"An update of {len(entries):,} events", "Give them in smaller parts.")
        added_times = _chains(columns, entries.values, shape)

        # The new entries' own leading directions join the old ones, or what is unlike the past would go unseen.
        own = [np.random.default_rng(0).random(pair) for pair in zip(shape, extras, strict=True)]
        for mode in [*modes] * _SWEEPS:
            own[mode] = _leading(added_times(own, mode), extras[mode])
        old, lifts = zip(*map(_compressed, model.factors, touched), strict=True)
        new = [np.linalg.qr(np.c_[a, lengthened(b, len(a))])[0] for a, b in zip(old, own, strict=True)]
        for mode in [*modes] * _SWEEPS:
            overlaps = [np.eye(ranks[m]) if m == mode else new[m].T @ old[m] for m in modes]
            y = old[mode] @ unfold(times_matrices(model.core * decay, overlaps), mode)
            y[: shape[mode]] += added_times(new, mode)
            new[mode] = _leading(y, ranks[mode])
        core = np.moveaxis((new[mode].T @ y).reshape(ranks[mode], *np.delete(ranks, mode)), 0, mode)
        model.core = np.ascontiguousarray(core)
        for factor, rows, small, lift in zip(model.factors, touched, new, lifts, strict=True):
            factor[...] = factor @ (lift @ small[len(rows) :])
            factor[rows] = small[: len(rows)]
        grams.forget()
        return list(shape)


def _chains(
    columns: tuple[np.ndarray, ...], values: np.ndarray, shape: tuple[int, ...]
) -> Callable[[list[np.ndarray], int], np.ndarray]:
    """Return the function that unfolds these entries along a mode, times the first rows of the other factors."""
    from hpc_tensor.kernels.cpu.ttm import TTMChain, factor_storage

    narrow = tuple(column.astype(index_dtype(size)) for column, size in zip(columns, shape, strict=True))
    entries, modes = Entries(narrow, values.astype(np.float64)), range(len(shape))
    chains = [TTMChain(entries, shape, mode, [m for m in modes if m != mode], Threads(1)) for mode in modes]

    def times(factors: list[np.ndarray], mode: int) -> np.ndarray:
        ranks = [factor.shape[1] for factor in factors]
        stored = [factor_storage(size, rank, np.float64) for size, rank in zip(shape, ranks, strict=True)]
        for padded, factor in zip(stored, factors, strict=True):
            padded[:, : factor.shape[1]] = factor[: len(padded)]
        out = np.empty((shape[mode], math.prod(ranks) // ranks[mode]))
        chains[mode].map(list, stored, ranks, out)
        return out

    return times


def _compressed(factor: np.ndarray, touched: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a factor in its small basis, and L such that its untouched rows times L are the rest of that basis."""
    rest = np.delete(factor, touched, axis=0).astype(np.float64, copy=False)
    values, vectors = np.linalg.eigh(rest.T @ rest)
    kept = values > np.finfo(factor.dtype).eps ** 0.8
    lengths, vectors = np.sqrt(values[kept]), vectors[:, kept]
    return np.vstack((factor[touched], (vectors * lengths).T)), vectors / lengths


def _leading(matrix: np.ndarray, rank: int) -> np.ndarray:
    """Return a matrix's leading left singular vectors, from the Gram matrix of its shorter side."""
    matrix = np.pad(matrix / (np.abs(matrix).max() or 1), ((0, 0), (0, max(0, rank - matrix.shape[1]))))
    if len(matrix) <= matrix.shape[1]:
        return np.linalg.eigh(matrix @ matrix.T)[1][:, : -rank - 1 : -1]
    return np.linalg.qr(matrix @ np.linalg.eigh(matrix.T @ matrix)[1][:, : -rank - 1 : -1])[0]
