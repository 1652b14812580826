"""Each solver's iteration beside the host's cores."""

import argparse
import functools
import math

import numpy as np

import hpc_tensor as ht
from bench.common import CORES, print_header, print_row
from bench.gpu.common import RANK, generate_tensor, get_iteration_seconds, measure_seconds
from hpc_tensor.solvers.completion.gibbs import WARM_UP

# Each in its default precision.
SOLVERS = {
    "cp": functools.partial(ht.cp, rank=RANK),
    "complete --reg": functools.partial(ht.complete, rank=RANK, reg=0.05, init="random"),
    "complete": functools.partial(ht.complete, rank=RANK, init="random"),
    "complete --solver gibbs": functools.partial(ht.complete, rank=RANK, init="random", solver="gibbs"),
    "implicit": functools.partial(ht.implicit, rank=128, weighting="log", beta=2, reg=10, context_reg=0.3),
}


def measure_solvers(arguments: argparse.Namespace) -> None:
    """The last column is the GPU's loss relative to the CPU's, less 1."""
    tensor = generate_tensor("ratings", arguments.nnz * 2 // 5)
    print_header(f"Iteration, {tensor.nnz:,} entries", f"{CORES} cores, ms", "GPU, ms", "Ratio", "Loss difference")
    for name, fit_model in SOLVERS.items():
        first_iteration = 1 + WARM_UP * ("gibbs" in name)
        cpu, gpu = (fit_model(tensor, iters=first_iteration + 4, tol=0, device=device) for device in ("cpu", "cuda"))
        cpu_ms, gpu_ms = (1e3 * get_iteration_seconds(model, first_iteration) for model in (cpu, gpu))
        print_row(name, cpu_ms, gpu_ms, cpu_ms / gpu_ms, gpu.loss / cpu.loss - 1)
    users = np.arange(min(tensor.shape[0], math.isqrt(tensor.nnz) * 16))
    recommend = functools.partial(cpu.recommend_all, users)
    cpu_ms, gpu_ms = (1e3 * measure_seconds(functools.partial(recommend, device=name)) for name in ("cpu", "cuda"))
    print_row(f"top 10 for {len(users):,} users", cpu_ms, gpu_ms, cpu_ms / gpu_ms, "")
