"""Messages of arrays that are on a GPU.

A CUDA-aware MPI takes them as they are. For any other they pass through pinned host memory in chunks, so that the
GPU copies one chunk while MPI carries another.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpc_tensor.parallel.launch import get_switch_variable, mpi

Messages = Sequence[tuple[int, Any]]

CHUNK_BYTES = 2**22


@functools.cache
def is_cuda_aware() -> bool:
    """Return whether the MPI library takes CUDA memory: as HPC_TENSOR_CUDA_AWARE_MPI says, or else as it says."""
    if (override := get_switch_variable("HPC_TENSOR_CUDA_AWARE_MPI")) is not None:
        return override
    vendor, version = mpi().get_vendor()
    if vendor == "Open MPI" and version < (5,):  # its query tells how it was built, even with CUDA turned off
        return False
    query = getattr(ctypes.CDLL(mpi().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def _chunks(messages: Messages) -> list[tuple[int, Any]]:
    chunks = []
    for peer, array in messages:
        assert array.flags.c_contiguous, "a strided array would be copied, and a receive into it lost"
        flat, step = array.reshape(-1), max(1, CHUNK_BYTES // array.itemsize)
        chunks += [(peer, flat[start : start + step]) for start in range(0, len(flat), step)]
    return chunks


def exchange(comm: Any, sends: Messages, receives: Messages) -> None:
    """Do `Group.exchange` for arrays on a GPU. Both ways send the same chunks, so peers need not use the same."""
    from hpc_tensor.kernels.cuda.transfers import Pinned, wait

    sends, receives = _chunks(sends), _chunks(receives)
    if is_cuda_aware():
        wait()
        requests = [comm.Irecv(chunk.view(np.uint8), peer) for peer, chunk in receives]
        mpi().Request.Waitall(requests + [comm.Isend(chunk.view(np.uint8), peer) for peer, chunk in sends])
        return
    leaving = [Pinned(chunk.size, chunk.dtype).download(chunk) for _, chunk in sends]
    arriving = [Pinned(chunk.size, chunk.dtype) for _, chunk in receives]
    arrivals = [comm.Irecv(own.array.view(np.uint8), peer) for own, (peer, _) in zip(arriving, receives, strict=True)]
    requests = [comm.Isend(own.ready().view(np.uint8), peer) for own, (peer, _) in zip(leaving, sends, strict=True)]
    for request, own, (_, chunk) in zip(arrivals, arriving, receives, strict=True):
        request.Wait()
        own.upload(chunk)
    mpi().Request.Waitall(requests)
    wait()  # before the buffers go back to their pool
