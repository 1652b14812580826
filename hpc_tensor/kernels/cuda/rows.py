"""The kernels of the row problem on a GPU, called as the CPU's are.

Factors and terms are on the GPU. Copies of the entries and lists of rows are host arrays, as the engine plans with
them. An objective comes back as an array on the GPU, so that nothing here waits.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from hpc_tensor.kernels.backend import RowKernels
from hpc_tensor.kernels.cuda import programs
from hpc_tensor.kernels.cuda.launching import Array, Mirrors, blocks_for, gathered, in_fours, launch
from hpc_tensor.kernels.cuda.mttkrp import SortedCopy
from hpc_tensor.kernels.cuda.programs import BLOCK, WARP, Layout, RowShape

if TYPE_CHECKING:
    from hpc_tensor.kernels.cpu.row_cg import Preconditioner
    from hpc_tensor.kernels.cpu.row_exact import Parts, Posterior
    from hpc_tensor.kernels.cpu.row_terms import Copy, Factors, Terms

LONG_ROW = 512  # entries from which conjugate gradient gives a row a whole block, and not one warp
SCRATCH_BYTES = 2**28  # for the systems that are too large for shared memory


def predict(cells: Array, n_cells: int, table: Array, biases: Array, layout: Layout) -> Array:
    """Return float64 Σ_r Π rows + Σ biases at (n_modes, n_cells or more) uint32 rows of a `gathered` table."""
    out = cupy.empty(n_cells)
    arguments = cells, np.int64(n_cells), np.int64(cells.shape[1]), table, biases, np.int32(len(biases) > 0), out
    launch(programs.predict(layout, len(cells)), "predict", (blocks_for(n_cells, layout),), BLOCK, *arguments)
    return out


def _row_of_each_entry(starts: np.ndarray) -> Array:
    return in_fours(np.repeat(np.arange(len(starts) - 1, dtype=np.uint32), np.diff(starts)))


def _optional(array: Array) -> tuple[np.int32, Array]:
    return np.int32(array.size > 0), array


def _prior(terms: "Terms", shape: RowShape) -> list[Any]:
    linear = terms.linear if terms.linear.size else cupy.zeros((1, shape.rank + 1), shape.layout.dtype)
    by_row = terms.ridge, terms.columns, terms.bias_ridge, linear
    steps = [np.int32(array.size // len(array) if len(array) > 1 else 0) for array in by_row]
    pairs = *zip(by_row, steps, strict=True), (terms.shared, np.int32(terms.shared.shape[1]))
    return [item for pair in pairs for item in pair]


def _own(factors: "Factors", terms: "Terms") -> tuple[Array, Array]:
    return factors.table[terms.first :], factors.biases[terms.first :]


@dataclass(frozen=True)
class RowLaunches:
    mirrors: Mirrors
    half: bool

    def kernels(self) -> RowKernels:
        """Return makers that need none of their arguments, since a launch finds its kernel from its arrays."""

        def maker(run: Any) -> Callable[..., Any]:
            return lambda *_: run

        return RowKernels(*map(maker, (self.solve, self.improve, self.sum_parts, self.sum_products, self.predict)))

    def _entries(self, copy: "Copy", factors: "Factors", terms: "Terms") -> tuple[RowShape, list[Any]]:
        table, real = factors.table, factors.table.dtype.type
        layout = Layout(table.shape[1], table.dtype, self.half)
        others, values, weights = map(self.mirrors.of, (copy.others, copy.values, copy.weights))
        arguments = [others, np.int64(others.shape[1]), *_optional(values)[::-1], *_optional(weights)[::-1]]
        arguments += [gathered(table, self.half), factors.biases, real(terms.offset), real(terms.pull)]
        return RowShape(layout, factors.rank, len(others), len(factors.biases) > 0), arguments

    def solve(
        self,
        copy: "Copy",
        factors: "Factors",
        terms: "Terms",
        rows: np.ndarray,
        parts: "Parts",
        extra: "Posterior",
        *_: Any,
    ) -> Array:
        shape, arguments = self._entries(copy, factors, terms)
        system_bytes = shape.n_elements * shape.layout.dtype.itemsize
        n_blocks = min(len(rows), 2**31 - 1 if shape.in_shared else max(1, SCRATCH_BYTES // system_bytes))
        scratch = cupy.empty((0 if shape.in_shared else n_blocks, shape.n_elements), shape.layout.dtype)
        sums = cupy.empty((len(rows) * shape.threads // WARP, 2))
        arguments += [*_prior(terms, shape), self.mirrors.of(copy.starts), cupy.asarray(rows), np.int64(len(rows))]
        arguments += [np.int32(len(parts.starts) > 0), *map(cupy.asarray, parts)]
        arguments += [item for array in extra for item in _optional(cupy.asarray(array))]
        arguments += [scratch, *_own(factors, terms), sums]
        launch(programs.row_exact(shape), "solve", (n_blocks,), shape.threads, *arguments)
        return _total(sums)

    def sum_parts(
        self, copy: "Copy", factors: "Factors", terms: "Terms", spans: np.ndarray, parts: Array, *_: Any
    ) -> None:
        shape, arguments = self._entries(copy, factors, terms)
        launch(
            programs.row_exact(shape), "sum_parts", (len(spans),), shape.threads, *arguments, cupy.asarray(spans), parts
        )

    def improve(
        self,
        copy: "Copy",
        factors: "Factors",
        terms: "Terms",
        rows: np.ndarray,
        m: "Preconditioner",
        steps: int,
        *_: Any,
    ) -> Array:
        shape, arguments = self._entries(copy, factors, terms)
        arguments += [*_prior(terms, shape), self.mirrors.of(copy.starts)]
        rest = *map(cupy.asarray, m), np.int32(steps), *_own(factors, terms)
        source, listed = programs.row_cg(shape, terms.shared.size > 0), cupy.asarray(rows)
        sums = cupy.empty((len(rows), 2))
        # The placement numbers rows with the busiest first. Where it does not, this costs only time.
        n_long = bisect.bisect(rows, False, key=lambda row: bool(copy.starts[row + 1] - copy.starts[row] < LONG_ROW))
        for part, threads in (slice(n_long), BLOCK), (slice(n_long, None), WARP):
            launch(source, "improve", (len(rows[part]),), threads, *arguments, listed[part], *rest, sums[part])
        return _total(sums)

    def sum_products(self, copy: "Copy", table: Array, first: int, last: int, out: Array) -> None:
        assert (first, last) == (0, len(out)), "one thread launches all the rows"
        rows = self.mirrors.of(copy.starts, _row_of_each_entry)
        entries = SortedCopy(copy.others.shape[1], rows, self.mirrors.of(copy.others), self.mirrors.of(copy.weights))
        # Never in half precision, since its caller takes differences of these sums.
        entries.multiply([table] * len(copy.others), out, half=False)

    def predict(self, cells: np.ndarray, factors: "Factors", begin: int, end: int, out: np.ndarray) -> None:
        """Write to a host array."""
        assert (begin, end) == (0, len(out)), "one thread launches all the cells"
        layout = Layout(factors.table.shape[1], factors.table.dtype, False)
        out[:] = predict(self.mirrors.of(cells), len(out), factors.table, factors.biases, layout).get()


def _total(pairs: Array) -> Array:
    """Return the sum of (n, 2) rows. CuPy sums a whole array with the whole GPU, but a column with one block."""
    return cupy.stack([pairs[:, column].copy().sum() for column in range(2)])
