"""NVRTC needs no GPU, so the real compiler sees every kernel."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hpc_tensor.kernels.cuda import programs
from hpc_tensor.kernels.cuda.programs import Layout, RowShape
from tests.gpu.stand_in.emulation import kernel_names

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
PRECISIONS = (SINGLE, False), (DOUBLE, False), (SINGLE, True)


def spills(source, architecture):
    """Compile with CuPy's options, and return the bytes that each kernel spills."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    options = [f"-arch={architecture}".encode(), b"--std=c++17", b"-ftz=true", b"--ptxas-options=-v"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    found = re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores, (\d+) bytes spill loads", log.decode())
    return {name: int(stores) + int(loads) for name, stores, loads in found}


def check(sources, architecture, may_spill=False):
    with ThreadPoolExecutor(2) as pool:
        for source, found in zip(sources, pool.map(lambda text: spills(text, architecture), sources), strict=True):
            assert set(found) >= set(kernel_names(source)) > set()
            assert may_spill or not any(found.values()), (found, source[: source.index("//")])


def sized(rank, dtype, half, n_modes):
    layout = Layout.of(rank, dtype, half)
    plain, biased = (RowShape(layout, rank, n_modes - 1, has_biases) for has_biases in (False, True))
    rows = programs.row_cg(plain, True), programs.row_cg(biased, False), programs.row_exact(biased)
    return [programs.mttkrp(layout, n_modes - 1), programs.predict(layout, n_modes), *rows]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_no_kernel_spills_registers_at_the_usual_ranks(architecture):
    sources = [programs.eigen(), *(programs.top_k(*precision) for precision in PRECISIONS)]
    for rank in 16, 32, 64:
        sources += [programs.half_gram(rank), *(text for each in PRECISIONS for text in sized(rank, *each, 3))]
    check(sources, architecture)


def test_the_limits_of_rank_and_mode_count_compile():
    """The compiler also checks that shared memory suffices."""
    edge = max(rank for rank in range(1, 513) if RowShape(Layout.of(rank, SINGLE), rank, 1, True).in_shared)
    fullest = programs.row_exact(RowShape(Layout.of(edge, SINGLE), edge, 1, True))
    check([*sized(1, SINGLE, True, 8), *sized(512, DOUBLE, False, 2), fullest], "sm_80", may_spill=True)
