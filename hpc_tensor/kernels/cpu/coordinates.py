"""Constrained least squares for many rows that share one Gram matrix, with one row in each SIMD lane.

Each row lowers xᵀ G x − 2 m·x + 2 Σ thresholds[r] |x_r|. Coordinate descent on it is HALS, repeated as by Gillis
and Glineur, Neural Computation 24(4), 2012. The multiplicative update is Lee and Seung's, NIPS 2000.
"""

from functools import cache

import numpy as np

from hpc_tensor.kernels.cpu.jit import kernel, register_bytes
from hpc_tensor.kernels.cpu.memory import aligned_zeros
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.kernels.cpu.vectors import at, load, prefetch, put, splat, store, where_above

FLOOR = 1e-10  # a multiplicative update could never leave zero
_LEAST_FLOPS = 2**19  # for one thread's task


@cache
def _descender(lanes: int, is_multiplicative: bool) -> kernel:
    @kernel
    def descend(
        rows: np.ndarray, products: np.ndarray, terms: np.ndarray, nonneg: bool, passes: int, scratch: np.ndarray
    ) -> None:
        """`terms` is G and three more columns; `descend_rows` says which. The last row of `scratch` gets Σ x m."""
        rank, width = len(terms), rows.shape[1]
        x, m, inners = scratch[0], scratch[1], scratch[2]
        zero = splat(0, rows, lanes)
        for first in range(0, len(rows), lanes):
            n = min(lanes, len(rows) - first)
            if n < lanes:
                for r in range(rank):
                    store(x, r * lanes, zero)
                    store(m, r * lanes, zero)
            for lane in range(n):
                for r in range(rank):
                    put(x, r * lanes + lane, at(rows, (first + lane) * width + r))
                    put(m, r * lanes + lane, at(products, (first + lane) * width + r))
            for r in range(rank):
                store(x, r * lanes, load(x, r * lanes, lanes) * terms[r, rank])
            for done in range(passes):
                for r in range(rank):
                    if done == 0:
                        prefetch(rows, (first + lanes) * width + r * lanes, lanes)
                        prefetch(products, (first + lanes) * width + r * lanes, lanes)
                    others, threshold = zero, terms[r, rank + 2]
                    for k in range(rank):
                        others += load(x, k * lanes, lanes) * at(terms, r * (rank + 3) + k)
                    target = load(m, r * lanes, lanes) * terms[r, rank + 1]
                    if is_multiplicative:
                        old, gain = load(x, r * lanes, lanes), where_above(target, 0, target, 0)
                        new = old * gain / (old + others + threshold + gain - target + FLOOR * FLOOR)
                        store(x, r * lanes, where_above(new, FLOOR, new, FLOOR))
                    else:
                        free = target - others
                        new = where_above(free, threshold, free - threshold, 0)
                        if not nonneg:
                            new = where_above(free, -threshold, new, free + threshold)
                        store(x, r * lanes, new)
            for r in range(rank):
                product = load(x, r * lanes, lanes) * load(m, r * lanes, lanes)
                store(inners, r * lanes, load(inners, r * lanes, lanes) + product)
            for lane in range(n):
                for r in range(rank):
                    put(rows, (first + lane) * width + r, at(x, r * lanes + lane))

    return descend


def descend_rows(
    rows: np.ndarray,
    products: np.ndarray,
    gram: np.ndarray,
    thresholds: np.ndarray,
    scales: tuple[np.ndarray, np.ndarray],
    rule: str,
    passes: int,
    threads: Threads,
) -> np.ndarray:
    """Replace `rows` by `passes` over their columns, from x = rows * scales[0], for m = products * scales[1].

    `rule` is "free", "nonneg" or "multiplicative". Return each column's Σ x * products.
    """
    rank, lanes = len(gram), register_bytes() // 4 // rows.itemsize
    diagonal = np.where(gram.diagonal() > 0, gram.diagonal(), 1.0)
    terms = np.column_stack((gram, scales[0] * diagonal, scales[1], thresholds)) / diagonal[:, None]
    np.fill_diagonal(terms, 0)
    terms, descend = terms.astype(rows.dtype, order="C"), _descender(lanes, rule == "multiplicative")

    def work(start: int, stop: int) -> np.ndarray:
        scratch = aligned_zeros((3, rank, lanes), rows.dtype)
        descend(rows[start:stop], products[start:stop], terms, rule != "free", passes, scratch)
        return scratch[2].sum(axis=1, dtype=np.float64)

    return np.sum(threads.map_ranges(work, len(rows), max(lanes, _LEAST_FLOPS // (passes * rank * rank))), axis=0)
