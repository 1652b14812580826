"""The backend of one GPU."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.kernels.backend import Backend, RowKernels
from hpc_tensor.kernels.cpu.memory import padded_width
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.kernels.cuda import dense, serving
from hpc_tensor.kernels.cuda.launching import Array, Mirrors
from hpc_tensor.kernels.cuda.mttkrp import Plan, SortedCopy, copies_bytes
from hpc_tensor.kernels.cuda.rows import RowLaunches

_REMEDY = "Lower --rank, use --dtype float32, run on more GPUs, or use --device cpu."


class CudaBackend(Backend):
    is_gpu = True

    def __init__(self, device: Any, half: bool) -> None:
        self.half, self.bus_id = half, device.pci_bus_id
        self.n_sharers = 1  # processes on this GPU
        self._device, self._mirrors = device, Mirrors()

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self._using():
                yield
        finally:
            self._mirrors.clear()

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._device:
                yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise InputError(f"GPU {self._device.id}: {str(error).rstrip('.')}. {_REMEDY}") from None

    def launchers(self, threads: Threads) -> Threads:
        return Threads(1)

    def reserve(self, constants: Iterable[np.ndarray], more_bytes: float, what: str) -> None:
        new = [array for array in constants if array not in self._mirrors]
        needed = sum(array.nbytes for array in new) + more_bytes
        pool, (free, total) = cupy.get_default_memory_pool(), self._device.mem_info
        share = min(total // self.n_sharers, pool.get_limit() or total)
        if needed > (available := min(free + pool.free_bytes(), share - pool.used_bytes())):
            raise InputError(
                f"{what} would need {needed / 1e9:,.2f} GB more on GPU {self._device.id}, which has "
                f"{max(available, 0) / 1e9:,.2f} GB free for this process. {_REMEDY}"
            )
        for array in new:
            self._mirrors.of(array)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
        return cupy.zeros(shape, dtype)

    def array(self, array: Any, dtype: DTypeLike | None = None) -> Array:
        return cupy.asarray(array, dtype)

    def constant(self, array: np.ndarray) -> Array:
        return self._mirrors.of(array, cupy.asarray)

    def padded(self, rows: Array, dtype: DTypeLike) -> Array:
        stored = cupy.zeros((len(rows), padded_width(rows.shape[1], dtype)), dtype)
        stored[:, : rows.shape[1]] = cupy.asarray(rows)
        return stored

    def take_rows(self, rows: Array, index: Array, packed: Array, threads: Threads) -> None:
        packed[...] = rows[index]

    def add_rows(self, rows: Array, index: Array, packed: Array, threads: Threads) -> None:
        rows[index] += packed

    def plan(self, entries: Entries, shape: tuple[int, ...], width: int, dtype: np.dtype, threads: Threads) -> Plan:
        # Beside the factors: any copy in half precision or buffer of an exchange, and two blocks of one.
        elements = 1.5 * sum(shape) * width + 3 * min(max(shape) * width, dense.BLOCK_ELEMENTS)
        needed = copies_bytes(entries, len(shape), dtype) + elements * dtype.itemsize
        self.reserve((), needed, f"{len(entries):,} entries and {sum(shape):,} factor rows")
        return Plan(entries, dtype, self.half)

    def sorted_copy(self, entries: Entries, mode: int, dtype: np.dtype) -> SortedCopy:
        self.reserve((), copies_bytes(entries, 1, dtype), f"{len(entries):,} entries")
        return SortedCopy.of(entries, mode, dtype)

    def transform_rows(self, rows: Array, matrix: Array, threads: Threads, is_last: bool) -> Array:
        return dense.transform_rows(rows, matrix, self.half and is_last)

    def gram(self, rows: Array, threads: Threads) -> Array:
        return dense.gram(rows, self.half)

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        return dense.eigh(matrix)

    def row_kernels(self) -> RowKernels:
        return RowLaunches(self._mirrors, self.half).kernels()

    def search(self, items: np.ndarray) -> serving.Search:
        with self._using():
            self.reserve((), 3 * items.nbytes + 2 * serving.SCORE_BYTES, f"Scoring {len(items):,} items")
            return serving.Search(items, self._device, self.half)

    def products(self, factors: list[np.ndarray], weights: np.ndarray) -> serving.Products:
        with self._using():
            self.reserve((), 4 * sum(factor.nbytes for factor in factors), "The model")
            return serving.Products(factors, weights, self._device)
