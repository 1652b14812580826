"""The MTTKRP's rate and memory, beside a cuSPARSE baseline."""

import argparse
import functools
import sys
from collections.abc import Callable
from statistics import mean
from typing import Any

import numpy as np

import hpc_tensor as ht
from bench.common import print_header, print_row
from bench.gpu.common import RANK, SHAPES, generate_tensor, measure_seconds
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.kernels.cuda.devices import open_gpu


def prepare_cusparse_mttkrp(tensor: ht.SparseTensor, factors: list[Any], mode: int) -> Callable[[], Any]:
    """Return two sparse-dense products: over each fibre's entries, then over each row's fibres (as in DFacTo)."""
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    middle, last = sorted((n for n in range(3) if n != mode), key=tensor.shape.__getitem__)
    rows, middles, lasts = (cupy.asarray(tensor.entries.columns[n]).astype(np.int64) for n in (mode, middle, last))
    keys, fibres = cupy.unique(rows * tensor.shape[middle] + middles, return_inverse=True)
    inner = csr_matrix((cupy.asarray(tensor.entries.values), (fibres, lasts)), shape=(len(keys), tensor.shape[last]))
    links = keys // tensor.shape[middle], cupy.arange(len(keys))
    outer = csr_matrix((cupy.ones(len(keys), np.float32), links), shape=(tensor.shape[mode], len(keys)))
    middles, by_columns = keys % tensor.shape[middle], cupy.asfortranarray(factors[last])
    return lambda: outer @ ((inner @ by_columns) * factors[middle][middles])


def measure_shape(name: str, nnz: int) -> None:
    import cupy

    tensor, float32, pool = generate_tensor(name, nnz), np.dtype(np.float32), cupy.get_default_memory_pool()
    factors = [cupy.asarray(np.random.default_rng(size).random((size, RANK), float32)) for size in tensor.shape]
    seconds: dict[str, list[float]] = {"float32": [], "float16": [], "cusparse": []}
    for dtype in "float32", "float16":
        bytes_before = pool.used_bytes()
        plan = open_gpu(None, dtype == "float16").plan(tensor.entries, tensor.shape, RANK, float32, Threads(1))
        entry_bytes = (pool.used_bytes() - bytes_before) / nnz
        for mode in range(3):
            arrays = [factor.copy() for factor in factors]
            seconds[dtype].append(measure_seconds(functools.partial(plan.run, arrays, mode)))
            if dtype == "float32":
                seconds["cusparse"].append(measure_seconds(baseline := prepare_cusparse_mttkrp(tensor, factors, mode)))
                if (error := float(abs(baseline() - arrays[mode]).max() / arrays[mode].max())) > 1e-2:
                    sys.exit(f"{name}, mode {mode + 1}: the MTTKRP differs from cuSPARSE's by {error:.1e}.")
                del baseline
        del plan, arrays
    single, half, cusparse = map(mean, seconds.values())
    teraflops = 3 * RANK * nnz / 1e12
    print_row(name, 1e3 * single, teraflops / single, teraflops / half, 1e3 * cusparse, cusparse / single, entry_bytes)


def measure_mttkrp(arguments: argparse.Namespace) -> None:
    """In float32, as a mean over the modes, counting modes x rank x entries operations for each."""
    columns = "ms", "TFLOP/s", "In float16", "cuSPARSE, ms", "Ratio", "Bytes an entry"
    print_header(f"MTTKRP, {arguments.nnz:,} entries", *columns)
    for name in SHAPES:
        measure_shape(name, arguments.nnz)
