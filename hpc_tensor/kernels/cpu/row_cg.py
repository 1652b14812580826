"""Preconditioned conjugate gradient for the row problem, started from the present row, with vectors in registers.

Σ w z zᵀ is applied entry by entry and never formed (Takács, Pilászy and Tikk, RecSys 2011). With a shared
matrix B, the preconditioner is M = B + diag(shift). M times the search direction then follows from a
recurrence, so a step costs one dense product, as it would unpreconditioned. Otherwise M is A's diagonal.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from hpc_tensor.kernels.backend import Backend
from hpc_tensor.kernels.cpu.dense import four_rows, panel_width
from hpc_tensor.kernels.cpu.jit import inline, inline_with_constants, kernel
from hpc_tensor.kernels.cpu.memory import aligned_zeros
from hpc_tensor.kernels.cpu.row_terms import (
    Copy,
    Factors,
    Terms,
    entries_ahead,
    fetch,
    line_of,
    or_one,
    other_biases,
    product,
)
from hpc_tensor.kernels.cpu.subnormals import flush_subnormals, restore_subnormals
from hpc_tensor.kernels.cpu.vectors import at, load, put, splat, store, total, where_above

_GROUP = 4  # short rows that take their steps together, to share the reading of the dense matrices
_CACHED_BYTES = 2**19


class Preconditioner(NamedTuple):
    inverse: np.ndarray  # (rank, width) M⁻¹, or empty with no shared matrix
    shift: np.ndarray  # (1, width)

    @classmethod
    def of(cls, shared: np.ndarray, diagonal: np.ndarray, dtype: np.dtype, backend: Backend) -> "Preconditioner":
        """Build it from a float64 B and a typical row's diagonal."""
        # The recurrence relies on M⁻¹ being accurate in `dtype`, so M must not be near singular.
        shift = diagonal + np.sqrt(np.finfo(dtype).eps) * np.diag(shared)
        shift = np.where(shift <= 0, 1.0, shift)
        return cls(backend.padded(np.linalg.inv(shared + np.diag(shift)), dtype), backend.padded(shift[None], dtype))


class Iterates(NamedTuple):
    """One thread's scratch: the vectors of each row of a group, as (4, width), and its numbers, as (4,).

    A name that ends in _b is the bias's element of the vector of that name.
    """

    x: np.ndarray
    r: np.ndarray  # the residual
    q: np.ndarray  # M⁻¹ r
    p: np.ndarray  # the direction
    mp: np.ndarray
    bx: np.ndarray
    diagonal: np.ndarray
    linear: np.ndarray
    jacobi: np.ndarray  # M⁻¹, where there is no shared matrix
    x_b: np.ndarray
    r_b: np.ndarray
    p_b: np.ndarray
    diagonal_b: np.ndarray
    linear_b: np.ndarray
    jacobi_b: np.ndarray
    last: np.ndarray  # q·r at the step before
    least: np.ndarray  # the q·r at which to stop

    @classmethod
    def of(cls, width: int, dtype: np.dtype) -> "Iterates":
        return cls(*aligned_zeros((9, _GROUP, width), dtype), *np.zeros((8, _GROUP), dtype))


@inline_with_constants
def _times(vectors: Any, matrix: Any, out: Any, panel: int) -> None:
    """Multiply a group's vectors by a symmetric (rank, width) matrix, which is so read once for them all."""
    width = matrix.shape[1]
    for start in range(0, width, panel):
        column = min(start, width - panel)
        products = four_rows(vectors, 0, width, 1, matrix, column, len(matrix), panel)
        for n in range(_GROUP):
            store(out, n * width + column, products[n])


@inline
def _take_prior(terms: Terms, row: int, rank: int, biased: bool, it: Iterates, n: int, zero: Any) -> None:
    width = it.x.shape[1]
    ridge, linear = terms.ridge[line_of(terms.ridge, row)], zero
    store(it.diagonal, n * width, ridge * load(terms.columns, line_of(terms.columns, row) * width, zero))
    it.diagonal_b[n], it.linear_b[n] = terms.bias_ridge[line_of(terms.bias_ridge, row)], 0
    if len(terms.linear):
        start = line_of(terms.linear, row) * terms.linear.shape[1]
        linear, it.linear_b[n] = load(terms.linear, start, zero), at(terms.linear, start + rank) if biased else 0
    store(it.linear, n * width, linear)
    if biased and rank < width:  # the bias's term lies among the padding
        put(it.linear, n * width + rank, 0)


@inline
def _penalty(it: Iterates, n: int, zero: Any) -> float:
    place, x_b = n * it.x.shape[1], it.x_b[n]
    x = load(it.x, place, zero)
    half = load(it.bx, place, zero) + load(it.diagonal, place, zero) * x - 2 * load(it.linear, place, zero)
    return total(x * half) + x_b * (it.diagonal_b[n] * x_b - 2 * it.linear_b[n])


@functools.cache
def cg_kernel(width: int, itemsize: int, dense: bool) -> kernel:
    """Return the kernel that improves owned `rows` in place, and returns their objective and the prior's part.

    A `dense` problem has a shared matrix and no biases.
    """
    ahead, eps = entries_ahead(width * itemsize), float(np.finfo(f"f{itemsize}").eps)
    # A step is not taken on a residual that is only rounding, nor along a direction in which A is singular.
    settled, rounding, flat = eps**2, 100 * eps**1.5, eps**0.3 if dense else eps
    panel, cached = panel_width(width, np.dtype(f"f{itemsize}")), _CACHED_BYTES // (width * itemsize)

    @kernel
    def improve(
        copy: Copy, factors: Factors, terms: Terms, rows: np.ndarray, m: Preconditioner, steps: int, it: Iterates
    ) -> tuple[float, float]:
        (table, biases, rank), others, starts, real = factors, copy.others, copy.starts, factors.table.dtype.type
        zero, nought, objective, penalty, first = splat(0, table, width), real(0), 0.0, 0.0, 0
        offset, pull, biased = real(terms.offset), real(terms.pull), not dense and len(biases) > 0
        setting = flush_subnormals()
        while first < len(rows):
            count = n_entries = 0
            while count < (_GROUP if dense else 1) and first + count < len(rows) and 2 * n_entries < cached:
                row, n, place = rows[first + count], count, count * width
                x, x_b = (
                    load(table, (terms.first + row) * width, zero),
                    at(biases, terms.first + row) if biased else nought,
                )
                r, r_b, jacobi, jacobi_b, error = zero, nought, zero, nought, 0.0
                for entry in range(starts[row], starts[row + 1]):
                    fetch(others, table, biases, entry + ahead, zero)
                    z, w = product(others, table, entry, zero), or_one(copy.weights, entry)
                    s, y = total(z * x), or_one(copy.values, entry) - offset
                    if not dense:
                        s, y = s + x_b, y - other_biases(others, biases, entry)
                        jacobi, jacobi_b = jacobi + w * z * z, jacobi_b + w
                    force = w * (y - s) + pull
                    r, r_b, error = r + force * z, r_b + force, error + w * (y - s) * (y - s) - (pull + pull) * s
                _take_prior(terms, row, rank, biased, it, n, zero)
                diagonal = load(it.diagonal, place, zero)
                store(it.x, place, x)
                store(it.r, place, r + load(it.linear, place, zero) - diagonal * x)
                it.x_b[n], it.r_b[n] = x_b, r_b + it.linear_b[n] - it.diagonal_b[n] * x_b
                if not dense:
                    jacobi, jacobi_b = jacobi + diagonal, jacobi_b + it.diagonal_b[n]
                    store(it.jacobi, place, where_above(jacobi, 0, 1 / jacobi, 0))
                    it.jacobi_b[n] = real(1) / jacobi_b if biased and jacobi_b > 0 else nought
                objective, count, n_entries = objective + error, count + 1, n_entries + starts[row + 1] - starts[row]
            if dense:
                _times(it.x, terms.shared, it.bx, panel)
            for n in range(count):
                bx = load(it.bx, n * width, zero)
                store(it.r, n * width, load(it.r, n * width, zero) - bx)
                it.least[n] = real(rounding) * abs(total(load(it.x, n * width, zero) * bx))
                objective += _penalty(it, n, zero)
            for step in range(steps):
                if dense:
                    _times(it.r, m.inverse, it.q, panel)
                for n in range(count):
                    place, row, r_b = n * width, rows[first + n], it.r_b[n]
                    r = load(it.r, place, zero)
                    q = load(it.q, place, zero) if dense else load(it.jacobi, place, zero) * r
                    p, p_b, mp = q, it.jacobi_b[n] * r_b, r
                    rho = total(q * r) + p_b * r_b
                    if not rho > it.least[n]:
                        continue
                    if step:
                        beta = rho / it.last[n]
                        p, p_b = p + beta * load(it.p, place, zero), p_b + beta * it.p_b[n]
                        mp += beta * load(it.mp, place, zero)
                    store(it.p, place, p)
                    store(it.mp, place, mp)
                    it.p_b[n], it.last[n], it.least[n] = p_b, rho, max(it.least[n], real(settled) * rho)
                    ap, ap_b = load(it.diagonal, place, zero) * p, it.diagonal_b[n] * p_b
                    for entry in range(starts[row], starts[row + 1]):
                        if n_entries > cached:  # it has left the cache since the last pass
                            fetch(others, table, biases[:0], entry + ahead, zero)
                        z = product(others, table, entry, zero)
                        force = or_one(copy.weights, entry) * (total(z * p) + p_b)
                        ap, ap_b = ap + force * z, ap_b + force
                    bp = load(it.mp, place, zero) - load(m.shift, 0, zero) * p if dense else zero
                    curvature = total((ap + bp) * p) + ap_b * p_b
                    if not curvature > flat * rho:
                        it.least[n] = np.inf
                        continue
                    alpha = rho / curvature
                    store(it.x, place, load(it.x, place, zero) + alpha * p)
                    store(it.r, place, load(it.r, place, zero) - alpha * (ap + bp))
                    store(it.bx, place, load(it.bx, place, zero) + alpha * bp)
                    it.x_b[n], it.r_b[n] = it.x_b[n] + alpha * p_b, r_b - alpha * ap_b
                    objective -= alpha * rho
            for n in range(count):
                store(table, (terms.first + rows[first + n]) * width, load(it.x, n * width, zero))
                if biased:
                    put(biases, terms.first + rows[first + n], it.x_b[n])
                penalty += _penalty(it, n, zero)
            first += count
        restore_subnormals(setting)
        return objective, penalty

    return improve
