"""An iteration beside the peers' GPU code, on the same card."""

import argparse
import math
import re
from statistics import geometric_mean

import hpc_tensor as ht
from bench import row_problem
from bench.common import CORES, print_header, print_row, run_peer, steady
from bench.gpu.common import RANK, get_iteration_seconds

_ITERATIONS = 20


def compare_with_blco(arguments: argparse.Namespace) -> None:
    """CP-ALS in float64. The last column is the GPU's loss relative to the CPU's, less 1."""
    print_header(f"CP, rank {RANK}", "GPU, ms", "BLCO, ms", "Ratio", f"{CORES} cores, ms", "Loss difference")
    ratios = []
    for path in arguments.tensors:
        tensor, blco_seconds = ht.read(path), math.nan
        gpu, cpu = (ht.cp(tensor, RANK, iters=_ITERATIONS, tol=0, device=device) for device in ("cuda", "cpu"))
        if arguments.blco:
            binary = arguments.blco[sum((size - 1).bit_length() for size in tensor.shape) > 64].resolve()
            log = run_peer([binary, "-k", 10, "--rank", RANK, "-m", _ITERATIONS, "-e", 0, "-i", path]).output
            blco_seconds = steady(re.findall(r"Iter +\d+: .* time = ([\d.]+)", log))
        gpu_seconds, cpu_seconds = map(get_iteration_seconds, (gpu, cpu))
        ratios.append(blco_seconds / gpu_seconds)
        print_row(
            path.stem, 1e3 * gpu_seconds, 1e3 * blco_seconds, ratios[-1], 1e3 * cpu_seconds, gpu.loss / cpu.loss - 1
        )
    print_row("geometric mean", "", "", geometric_mean(ratios), "", "")


def compare_with_implicit(arguments: argparse.Namespace) -> None:
    row_problem.implicit(argparse.Namespace(tensor=arguments.matrix, ranks=[64, 128], iters=15, device="cuda"))
