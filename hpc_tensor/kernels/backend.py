"""The few kernels that differ between a CPU and a GPU. This is the CPU's set; `cuda.backend` overrides it.

Kernels are imported when they are first asked for, so that a command that needs none starts quickly.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hpc_tensor.entries import Entries
from hpc_tensor.kernels.cpu.memory import aligned_zeros, padded
from hpc_tensor.kernels.cpu.threads import Threads

if TYPE_CHECKING:
    from hpc_tensor.kernels.cpu.mttkrp import Plan


class RowKernels(NamedTuple):
    """What makes each kernel of the row problem. The CPU's functions of these names document them."""

    exact_kernel: Callable[..., Any]
    cg_kernel: Callable[..., Any]
    parts_kernel: Callable[..., Any]
    sums_kernel: Callable[..., Any]
    prediction_kernel: Callable[..., Any]


class Backend:
    is_gpu = False  # then the host runs ahead of the kernels, and to read any result is to wait for them all
    half = False  # rows are gathered in half precision

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround all use of the backend."""
        yield

    def launchers(self, threads: Threads) -> Threads:
        """Return the threads among which to share work on the backend's arrays."""
        return threads

    def reserve(self, constants: Iterable[np.ndarray], more_bytes: float, what: str) -> None:
        """Refuse work whose arrays do not fit on the device. The host's memory is for `limits` to check."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
        return aligned_zeros(shape, dtype)

    def array(self, array: Any, dtype: DTypeLike | None = None) -> np.ndarray:
        """Return `array` where the kernels are, copied only if need be."""
        return np.asarray(array, dtype)

    def constant(self, array: np.ndarray) -> np.ndarray:
        """Like `array`, for a host array that never changes, and so is copied only once."""
        return array

    def padded(self, rows: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        return padded(rows, dtype)

    def take_rows(self, rows: np.ndarray, index: np.ndarray, packed: np.ndarray, threads: Threads) -> None:
        from hpc_tensor.kernels.cpu.indexed_rows import take_rows

        take_rows(rows, index, packed, threads)

    def add_rows(self, rows: np.ndarray, index: np.ndarray, packed: np.ndarray, threads: Threads) -> None:
        from hpc_tensor.kernels.cpu.indexed_rows import add_rows

        add_rows(rows, index, packed, threads)

    def plan(self, entries: Entries, shape: tuple[int, ...], width: int, dtype: np.dtype, threads: Threads) -> "Plan":
        """Return the MTTKRP of every mode."""
        from hpc_tensor.kernels.cpu.mttkrp import Planner
        from hpc_tensor.kernels.cpu.mttkrp_passes import Workspace

        return Planner(width, dtype, Workspace(threads)).plan(entries, shape)

    def transform_rows(self, rows: np.ndarray, matrix: np.ndarray, threads: Threads, is_last: bool) -> np.ndarray:
        """Replace padded `rows` by `rows @ matrix`. Return their Gram matrix, on a CPU above a row of Σ old * new.

        With `is_last` the rows are ready to be gathered, so they may be rounded as gathering would round them.
        """
        from hpc_tensor.kernels.cpu.dense import transform_rows

        return transform_rows(rows, matrix, threads)

    def gram(self, rows: np.ndarray, threads: Threads) -> np.ndarray:
        """Return the float64 Gram matrix of padded rows, as they are gathered."""
        step = 1024

        def part(start: int, stop: int) -> np.ndarray:
            gram = np.zeros((rows.shape[1],) * 2)
            for first in range(start, stop, step):  # only short sums are left to float32
                block = rows[first : min(stop, first + step)]
                gram += block.T @ block
            return gram

        return np.sum(threads.map_ranges(part, len(rows), least=4 * step), axis=0)

    def eigh(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the eigenvalues of a positive semi-definite matrix, in any order, and its eigenvectors as columns."""
        return np.linalg.eigh(matrix)

    def row_kernels(self) -> RowKernels:
        from hpc_tensor.kernels.cpu.row_cg import cg_kernel
        from hpc_tensor.kernels.cpu.row_equations import parts_kernel
        from hpc_tensor.kernels.cpu.row_exact import exact_kernel
        from hpc_tensor.kernels.cpu.row_terms import prediction_kernel, sums_kernel

        return RowKernels(exact_kernel, cg_kernel, parts_kernel, sums_kernel, prediction_kernel)

    def search(self, items: np.ndarray) -> Callable[..., tuple[np.ndarray, np.ndarray]] | None:
        """Return a device's top-k search over these rows. On the CPU, serving chooses among several of its own."""
        return None

    def products(self, factors: list[np.ndarray], weights: np.ndarray) -> Callable[..., np.ndarray] | None:
        """Return a device's way to sum a CP model's products at many cells. Likewise None on the CPU."""
        return None


CPU = Backend()
