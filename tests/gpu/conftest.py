"""These tests run on a GPU where CuPy finds one, and otherwise on the stand-in."""

import functools
import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from hpc_tensor.errors import InputError
from hpc_tensor.kernels.cuda.devices import describe_gpus, open_gpu


@functools.cache
def _cupy():
    try:
        describe_gpus()
        return sys.modules["cupy"]
    except InputError:
        spec = importlib.util.spec_from_file_location("cupy", Path(__file__).parent / "stand_in" / "cupy.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module


@pytest.fixture
def cupy(monkeypatch):
    module = _cupy()
    if hasattr(module, "emulation") and not shutil.which("g++"):
        pytest.skip("there is no GPU, and no g++ to emulate one")
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


@pytest.fixture
def emulated(cupy):
    """The stand-in's state."""
    if not hasattr(cupy, "emulation"):
        pytest.skip("only the stand-in can show this")
    return cupy.state


@pytest.fixture
def backend(cupy):
    with (opened := open_gpu(None)).running():
        yield opened
