"""The whole `cp` command on the card and on all cores: start-up, reading, set-up, iterations and saving."""

import argparse
import tempfile
from pathlib import Path

import hpc_tensor as ht
from bench.common import CORES, print_header, print_row, run_ours
from bench.gpu.common import RANK, generate_tensor


def measure_cp_command(arguments: argparse.Namespace) -> None:
    """With the default rank and at the benchmark rank, after a run on few entries has filled the kernel caches."""
    print_header(
        f"cp, {2 * arguments.nnz:,} entries", "Device", "Whole, s", "Read", "Set-up", "Iterations", "Count", "Fit"
    )
    with tempfile.TemporaryDirectory() as directory:
        small_path, path, model_path = (Path(directory, name) for name in ("small.h5", "tensor.h5", "model.h5"))
        ht.convert(generate_tensor("ratings", arguments.nnz // 25), small_path)
        ht.convert(generate_tensor("ratings", 2 * arguments.nnz), path)
        # A GPU does not extrapolate, so neither side does.
        for options in ["--accelerate", "none"], ["--accelerate", "none", "--rank", RANK]:
            for device, label in {"cpu": f"{CORES} cores", "cuda": "GPU"}.items():
                run_ours("cp", small_path, *options, "--device", device, "--iters", 8)
                run = run_ours("cp", path, *options, "--device", device, "--out", model_path)
                summary = run.result
                loop_seconds = sum(record["seconds"] for record in summary["history"])
                phases = summary["read_seconds"], summary["setup_seconds"], loop_seconds
                print_row(
                    f"rank {summary['rank']}",
                    label,
                    run.seconds,
                    *phases,
                    summary["iterations"],
                    f"{summary['fit']:.9f}",
                )
