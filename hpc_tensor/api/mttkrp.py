"""The kernel of CP on its own."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.kernels.arrays import on_device
from hpc_tensor.kernels.cpu.memory import aligned_zeros, padded, padded_width
from hpc_tensor.kernels.cpu.mttkrp_passes import SortedEntries, Workspace
from hpc_tensor.kernels.cuda.devices import open_gpu
from hpc_tensor.limits import MAX_RANK
from hpc_tensor.models.cp import checked_factors
from hpc_tensor.parallel.runtime import RuntimeOptions, start
from hpc_tensor.tensor import SparseTensor

# Sorting costs several products, so a tensor keeps the copies that `mttkrp` has made for as long as it lives.
_SORTED: WeakKeyDictionary[SparseTensor, dict[tuple[Any, ...], Any]] = WeakKeyDictionary()


def mttkrp(tensor: SparseTensor, factors: Sequence[Any], mode: int | str, threads: int | None = None) -> np.ndarray:
    """Return the (shape[mode], rank) product of a mode's unfolding with the Khatri-Rao product of the others.

    Collective. `factors` has a whole (shape[n], rank) array for every mode. The result is whole on each process,
    and float32 only if the factors are. If they are CuPy arrays, so is the result, which their GPU computes. There
    they may be float16, and are then summed in float32.
    """
    if not isinstance(tensor, SparseTensor):
        raise InputError(f"mttkrp takes a SparseTensor, not a {type(tensor).__name__}. Pass it through read() first.")
    mode, arrays = tensor.schema.mode(mode), checked_factors(factors, tensor.shape, keep_device=True)
    rank = arrays[0].shape[1]
    if rank > MAX_RANK:
        raise InputError(f"The factors have {rank} columns, and the limit is {MAX_RANK}. Pass them in parts.")
    if any(map(on_device, arrays)):
        return _on_gpu(tensor, arrays, mode, threads)
    dtype = np.float32 if all(array.dtype == np.float32 for array in arrays) else np.float64
    out = aligned_zeros((tensor.shape[mode], padded_width(rank, dtype)), dtype)
    stored = [out if n == mode else padded(array, dtype) for n, array in enumerate(arrays)]
    with start(tensor.group, RuntimeOptions(threads=threads)) as runtime:
        copies, key = _SORTED.setdefault(tensor, {}), (mode, runtime.threads.count)
        if key not in copies:
            copies[key] = SortedEntries(tensor.entries, tensor.shape, mode, runtime.threads)
        copies[key].gather(stored, False, Workspace(runtime.threads))
    return np.ascontiguousarray(tensor.group.allreduce(out)[:, :rank])


def _on_gpu(tensor: SparseTensor, arrays: list[Any], mode: int, threads: int | None) -> np.ndarray:
    rank, half = arrays[0].shape[1], all(array.dtype == np.float16 for array in arrays)
    dtype = np.dtype(np.float32 if half or all(array.dtype == np.float32 for array in arrays) else np.float64)
    with tensor.group.together():
        if len(numbers := {array.device.id if on_device(array) else None for array in arrays}) > 1:
            raise InputError("The factors are on different devices. Give NumPy arrays, or CuPy arrays on one GPU.")
        backend = open_gpu(number := numbers.pop())
    with start(tensor.group, RuntimeOptions(threads=threads), backend) as runtime:
        copies, key = _SORTED.setdefault(tensor, {}), (mode, number, dtype)
        with tensor.group.together():
            if key not in copies:
                copies[key] = backend.sorted_copy(tensor.entries, mode, dtype)
        out = backend.zeros((tensor.shape[mode], padded_width(rank, dtype)), dtype)
        others = [backend.padded(array, dtype) for n, array in enumerate(arrays) if n != mode]
        copies[key].multiply([array.astype(np.float16) for array in others] if half else others, out, half)
        return np.ascontiguousarray(runtime.collectives().allreduce(out)[:, :rank], like=out)
