"""tests/gpu on the hardware, plainly and under compute-sanitizer."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

from bench.common import CORES
from tests.helpers import ROOT, launcher

PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
KERNEL_TESTS = ["tests/gpu/test_kernels.py", "tests/gpu/test_row_problem.py"]


def run_concurrently(commands: dict[str, list[str]]) -> None:
    """Run `commands` on one GPU, print each summary as it comes, and exit if any failed."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT, "env": environment}
    with ThreadPoolExecutor(len(commands)) as pool:
        names = {pool.submit(subprocess.run, command, **options): name for name, command in commands.items()}
        for future in as_completed(names):
            process = future.result()
            summary = "; ".join(re.findall(r"\d+ passed.*|\w+ SUMMARY.*", process.stdout))
            print(f"{names[future]}: {process.stdout if process.returncode else summary}", flush=True)
    if failures := [name for future, name in names.items() if future.result().returncode]:
        sys.exit(f"Failed: {', '.join(failures)}.")


def run_tests(_: argparse.Namespace) -> None:
    """Run all tests on one process, and those marked mpi on two processes that share a GPU."""
    tests, two_processes = [*PYTEST, "tests/gpu"], [*launcher(2), sys.executable, "-m", "mpi4py"]
    run_concurrently(
        {
            "1 process": [sys.executable, *tests, "--numprocesses", str(max(1, min(CORES - 2, 8)))],
            "2 processes": [*two_processes, *tests, "-x", "-m", "mpi", "--timeout-method=thread"],
        }
    )


def run_sanitizer(_: argparse.Namespace) -> None:
    """Check every kernel's oracle tests. memcheck runs without CuPy's pool, whose blocks would hide an overrun."""
    without_pool = "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"
    python_arguments = {"memcheck": ["-c", without_pool, *PYTEST[2:]], "racecheck": PYTEST}
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", "--tool"]
    run_concurrently(
        {
            f"{tool}, {path}": [*sanitizer, tool, sys.executable, *arguments, path]
            for tool, arguments in python_arguments.items()
            for path in KERNEL_TESTS
        }
    )
