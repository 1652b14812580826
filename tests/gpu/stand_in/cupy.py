"""A stand-in for CuPy, over NumPy and the kernel emulation, which refuses what CuPy would.

Its arrays do not mix with NumPy's or turn into them. It has only the functions and keywords listed here, which
`test_stand_in.py` checks against CuPy where that is installed. `state.waits` counts the times that the host would
wait for the GPU, and a copy that does not wait is not done until something does.
"""

import functools
import os
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.gpu.stand_in import emulation

_REDUCING = "axis dtype keepdims"
# Each name with the keywords that may be given to it.
FUNCTIONS = {"sum": _REDUCING, "prod": _REDUCING, "stack": "axis", "concatenate": "axis", "empty_like": "order"}
FUNCTIONS |= dict.fromkeys(("zeros", "full", "eye", "empty"), "dtype")
FUNCTIONS |= dict.fromkeys(("trace", "einsum", "where", "nan_to_num", "diag", "ndim", "shape", "zeros_like"), "")
FUNCTIONS |= dict.fromkeys(("broadcast_to", "atleast_2d", "ascontiguousarray"), "")
METHODS = {"sum": _REDUCING, "prod": _REDUCING, "max": "axis keepdims", "astype": "copy", "take": "axis"}
METHODS |= dict.fromkeys(("all", "diagonal", "copy", "reshape", "ravel", "view", "fill", "argsort", "clip"), "")
UFUNCS = {
    *("add", "subtract", "multiply", "divide", "matmul", "negative", "absolute", "power", "square", "sqrt", "log"),
    *("maximum", "minimum", "sign", "isfinite", "greater", "greater_equal", "less", "less_equal", "equal"),
}

# `busy`: work was launched since the host last waited. `copies`: those that have been started and are not done.
state = SimpleNamespace(waits=0, busy=False, copies=[], launches=[], device=0, memory_bytes=2**34, is_mpi_aware=False)


def _wait(n_copies=None):
    state.waits += 1
    state.busy &= n_copies is not None
    for n, finish in enumerate(state.copies[:n_copies]):
        state.copies[n] = None
        if finish:
            finish()


def _inner(item):
    if isinstance(item, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(item, list | tuple):
        return type(item)(map(_inner, item))
    return item._array if isinstance(item, ndarray) else item


def _outer(result):
    if isinstance(result, tuple):
        return tuple(map(_outer, result))
    return ndarray(np.asarray(result)) if isinstance(result, np.ndarray | np.generic) else result


def _on_device(function, keywords=""):
    def call(*arguments, **named):
        if unknown := set(named) - set(keywords.split()):
            raise TypeError(f"{function.__name__}() got unexpected keywords {unknown}")
        state.busy |= function.__name__ != "view"
        with np.errstate(all="ignore"):
            result = function(*_inner(arguments), **{name: _inner(value) for name, value in named.items()})
        if function.__name__.startswith("empty"):
            result.reshape(-1).view(np.uint8)[:] = 0xFF
        if getattr(result, "nbytes", 0) > state.memory_bytes:
            raise cuda.memory.OutOfMemoryError(f"Out of memory allocating {result.nbytes:,} bytes.")
        return _outer(result)

    return call


def _index(key):
    """Host arrays may be indices. A mask makes the host wait, to learn how many it chooses."""
    if isinstance(key, tuple):
        return tuple(map(_index, key))
    key = key._array if isinstance(key, ndarray) else key
    if isinstance(key, np.ndarray) and key.dtype == bool:
        _wait()
    return key


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, array):
        self._array, self.device = array, Device()

    def __getattr__(self, name):
        if name in ("shape", "dtype", "size", "ndim", "nbytes", "itemsize", "flags", "T"):
            return _outer(getattr(self._array, name))
        if name == "take":
            return lambda index, axis: _outer(self._array.take(_index(index), axis))
        if name not in METHODS:
            raise AttributeError(name)
        return _on_device(getattr(self._array, name), METHODS[name])

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **named):
        if method != "__call__" or ufunc.__name__ not in UFUNCS:
            return NotImplemented
        if any(isinstance(item, list | tuple) for item in inputs):
            raise TypeError("Unsupported type <class 'list'>")
        return _on_device(ufunc, "out")(*inputs, **named)

    def __array_function__(self, function, types, arguments, named):
        module = linalg if function.__module__ == "numpy.linalg" else SimpleNamespace(**globals())
        return getattr(module, function.__name__, lambda *_, **__: NotImplemented)(*arguments, **named)

    @property
    def __cuda_array_interface__(self):
        """What mpi4py reads."""
        assert state.is_mpi_aware, "a device pointer was handed to an MPI that cannot read it"
        assert not state.busy, "MPI was handed an array that a kernel may still be using"
        return self._array.__array_interface__

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return (self[n] for n in range(len(self)))

    def __getitem__(self, key):
        key = _index(key)
        return _outer(self._array[(key, ...) if isinstance(key, int) else key])

    def __setitem__(self, key, value):
        state.busy = True
        with np.errstate(all="ignore"):
            self._array[_index(key)] = _inner(value)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def item(self):
        return self.get().item()

    def get(self, out=None, blocking=True):
        taken = self._array.copy()
        if blocking:
            assert out is None
            _wait()
            return taken
        assert type(out) is np.ndarray and (out.shape, out.dtype) == (self.shape, self.dtype)
        state.copies.append(functools.partial(np.copyto, out, taken))
        return out

    def set(self, source):
        """The host must leave `source` alone until it has waited."""
        assert self.flags.c_contiguous and (source.shape, source.dtype) == (self.shape, self.dtype)
        self._array[...], before = source, source.tobytes()

        def check():
            assert source.tobytes() == before, "a buffer was changed while the GPU was reading it"

        state.copies.append(check)


def asarray(array, dtype=None):
    if isinstance(array, ndarray):
        return array if dtype is None else array.astype(dtype, copy=False)
    return _on_device(lambda: np.array(array, dtype))()


globals().update({name: _on_device(getattr(np, name), keywords) for name, keywords in FUNCTIONS.items()})


def _eigh(matrix):
    _wait()  # inside cuSOLVER
    return _on_device(np.linalg.eigh)(matrix)


linalg = SimpleNamespace(inv=_on_device(np.linalg.inv), eigh=_eigh)


class RawKernel:
    def __init__(self, code, name):
        self.code, self.name = code, name

    def __call__(self, grid, block, arguments):
        assert all(isinstance(item, tuple) for item in (grid, block, arguments))
        assert all(item.device.id == state.device for item in arguments if isinstance(item, ndarray))
        state.busy = True
        state.launches.append(self.name)
        emulation.launch(self.code, self.name, grid, *block, _inner(arguments))


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id, self._before = state.device if device is None else device, []
        self.pci_bus_id = f"0000:{self.id:02}:00.0"

    @property
    def mem_info(self):
        return state.memory_bytes, state.memory_bytes

    def use(self):
        state.device = self.id

    def __enter__(self):
        self._before.append(state.device)
        self.use()

    def __exit__(self, *_):
        state.device = self._before.pop()


class Event:
    def __init__(self, disable_timing=False):
        self._n_copies = 0

    def record(self):
        self._n_copies = len(state.copies)

    def synchronize(self):
        _wait(self._n_copies)


def _count_devices():
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES", "0"):
        return len(visible.split(","))
    raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")


def get_default_memory_pool():
    return SimpleNamespace(get_limit=int, free_bytes=int, used_bytes=int)


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    alloc_pinned_memory=lambda size: bytearray(b"\xff" * size),
    get_current_stream=lambda: SimpleNamespace(synchronize=_wait),
    memory=SimpleNamespace(OutOfMemoryError=type("OutOfMemoryError", (MemoryError,), {})),
    runtime=SimpleNamespace(
        getDeviceCount=_count_devices,
        getDeviceProperties=lambda _: {"name": b"Stand-in", "major": 9, "minor": 0, "totalGlobalMem": 2**34},
    ),
)
