"""Copies between the GPU and pinned host memory that run while the host does something else."""

import cupy
import numpy as np

from hpc_tensor.kernels.cuda.launching import Array


def wait() -> None:
    """Wait for all that has been launched. MPI knows nothing of CUDA's streams."""
    cupy.cuda.get_current_stream().synchronize()


class Pinned:
    """A flat host buffer. Call `ready` after a copy before touching `array`, and before letting go of it."""

    def __init__(self, size: int, dtype: np.dtype) -> None:
        memory = cupy.cuda.alloc_pinned_memory(max(1, size) * dtype.itemsize)  # from CuPy's pool
        self.array = np.frombuffer(memory, dtype, size)
        self._copied = cupy.cuda.Event(disable_timing=True)

    def download(self, source: Array, start: int = 0) -> "Pinned":
        """Start to copy a flat array into the buffer."""
        if source.size:
            source.get(out=self.array[start : start + source.size], blocking=False)
            self._copied.record()
        return self

    def upload(self, target: Array, start: int = 0) -> None:
        """Start to fill a flat array from the buffer."""
        if target.size:
            target.set(self.array[start : start + target.size])
            self._copied.record()

    def ready(self) -> np.ndarray:
        self._copied.synchronize()
        return self.array
