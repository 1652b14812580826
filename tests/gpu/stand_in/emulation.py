"""Building kernel sources with g++ and `emulation.h`, and launching them with every argument checked."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

import numpy as np

HEADER = Path(__file__).with_suffix(".h")
BUILT = HEADER.with_name("__pycache__")
# A load that a GPU would refuse as misaligned stops the test run.
FLAGS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-std=c++17", "-O1", "-shared", "-fPIC"]
FLAGS += ["-fvisibility=hidden", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
FAULTS = {1: "only some lanes of a warp reached a shuffle", 2: "only some threads of a block reached a barrier"}


def kernel_names(source):
    return re.findall(r'extern "C" __global__ void __launch_bounds__\(.*?\) (\w+)\(', source)


@functools.cache
def _library(source):
    text = "\n".join([HEADER.read_text(), source, *(f"EXPORT({name})" for name in kernel_names(source))])
    path = BUILT / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.so"
    if not path.exists():
        BUILT.mkdir(exist_ok=True)
        own = path.with_suffix(f".{os.getpid()}")
        done = subprocess.run(["g++", *FLAGS, "-x", "c++", "-", "-o", own], input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        own.replace(path)
    return ctypes.PyDLL(str(path))  # which holds the GIL, so kernels run one at a time


def launch(source, name, grid, threads, arguments):
    """Run a kernel on NumPy arrays, as pointers, and NumPy scalars."""
    library, grid = _library(source), (*grid, 1, 1)[:3]
    assert 0 < threads <= 1024 and threads % 32 == 0, f"a block of {threads}"
    assert min(grid) > 0 and grid[0] < 2**31 and max(grid[1:]) < 2**16, f"a grid of {grid}"
    describe = getattr(library, f"signature_{name}")
    describe.restype = ctypes.c_char_p
    wanted = re.findall("..", describe().decode())
    given = [("*" if isinstance(item, np.ndarray) else " ") + item.dtype.char for item in arguments]
    assert given == wanted, f"{name} takes {wanted}, and was given {given}"
    # CuPy's empty arrays are null pointers.
    values = [
        np.array(item.ctypes.data * (item.size > 0) if isinstance(item, np.ndarray) else item) for item in arguments
    ]
    addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    outcome = getattr(library, f"launch_{name}")((ctypes.c_uint * 3)(*grid), threads, addresses)
    assert outcome == 0, f"{name}: {FAULTS[outcome]}"
