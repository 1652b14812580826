"""Seconds an iteration of `complete` and `implicit`, beside their peers, on all cores.

python -m bench.row_problem splatt data/rec.tns --splatt splatt --ranks 16
python -m bench.row_problem cmfrec data/mat.tns --ranks 16 50 100
python -m bench.row_problem implicit data/mat.tns --ranks 32 64 128
"""

import argparse
import itertools
import os
import re
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from scipy.sparse import coo_matrix, csr_matrix
from threadpoolctl import threadpool_limits

import hpc_tensor as ht
from bench.common import CORES, iteration_seconds, print_header, print_row, run_ours, run_peer, steady


def _complete(args: argparse.Namespace, rank: int, solver: str) -> float:
    options = "--rank", rank, "--reg", 0.05, "--iters", args.iters, "--tol", 0, "--linear-solver", solver
    return iteration_seconds(run_ours("complete", args.tensor, *options))


def splatt(args: argparse.Namespace) -> None:
    """Exact solves in float64. Ours also fits a bias for each mode."""
    print_header("Rank", "Ours, s", "SPLATT, s", "Ratio")
    with tempfile.NamedTemporaryFile("w", suffix=".tns") as validation, args.tensor.open() as lines:
        validation.writelines(itertools.islice(lines, 1000))
        validation.flush()
        for rank in args.ranks:
            options = "-a", "als", "-r", rank, "-t", CORES, "-i", args.iters, "--nowrite"
            log = run_peer([args.splatt, "complete", args.tensor, validation.name, *options]).output
            elapsed = np.array(re.findall(r"RMSE-vl: \S+ +time: ([\d.]+)s", log), float)
            ours, theirs = _complete(args, rank, "cholesky"), steady(np.diff(elapsed))
            print_row(rank, ours, theirs, theirs / ours)


def cmfrec(args: argparse.Namespace) -> None:
    """Float64, with biases. cmfrec reports no times, so its own is the difference between two runs."""
    from cmfrec import CMF

    matrix = _matrix(args.tensor, np.float64)

    def seconds(rank: int, use_cg: bool, n_iterations: int) -> float:
        options = {"use_float": False, "finalize_chol": False, "precompute_for_predictions": False}
        model, began = CMF(k=rank, niter=n_iterations, use_cg=use_cg, nthreads=CORES, **options), time.perf_counter()
        model.fit(matrix)
        return time.perf_counter() - began

    print_header("Rank", "Ours, s", "Solver", "cmfrec, s", "Solver", "Ratio")
    for rank in args.ranks:
        solvers = ("cg", "cholesky") if rank <= args.most_exact else ("cg",)
        ours = min((_complete(args, rank, solver), solver) for solver in solvers)
        with threadpool_limits(1, "blas"):
            theirs = min(
                (
                    (seconds(rank, solver == "cg", args.iters) - seconds(rank, solver == "cg", 1)) / (args.iters - 1),
                    solver,
                )
                for solver in solvers
            )
        print_row(rank, *ours, *theirs, theirs[0] / ours[0])


def implicit(args: argparse.Namespace) -> None:
    """Float32 and conjugate gradient, with the values as confidences, a ridge of 1 and the same start."""
    matrix, tensor, ratios = _matrix(args.tensor, np.float32).tocsr(), ht.read(args.tensor), []
    print_header("Rank", "Ours, s", "implicit, s", "Ratio", "Our loss", "Its loss")
    for rank in args.ranks:
        rng = np.random.default_rng(0)
        start = [rng.random((size, rank), np.float32) * 0.01 for size in matrix.shape]
        ours = ht.implicit(
            tensor, rank, iters=args.iters, tol=0, reg=1, alpha=0, beta=1, init=start, device=args.device
        )
        peer_factors, seconds = _fit_implicit_peer(matrix, start, args.iters, args.device == "cuda")
        mine, theirs = steady(record["seconds"] for record in ours.history), steady(seconds)
        losses = (round(_loss(matrix, *pair)) for pair in (ours.factors, peer_factors))
        ratios.append(theirs / mine)
        print_row(rank, mine, theirs, ratios[-1], *(f"{loss:,}" for loss in losses))
    print_row("geometric mean", "", "", geometric_mean(ratios), "", "")


def _fit_implicit_peer(
    matrix: csr_matrix, start: list[np.ndarray], iteration_count: int, use_gpu: bool
) -> tuple[list[np.ndarray], list[float]]:
    """Return the peer's factors and the seconds of each iteration. Its GPU solver waits for each of its kernels."""
    from implicit import als, gpu

    seconds: list[float] = []
    options = {"regularization": 1.0, "iterations": iteration_count, "num_threads": CORES, "use_gpu": use_gpu}
    with threadpool_limits(1, "blas"):
        peer = als.AlternatingLeastSquares(start[0].shape[1], **options)
        peer.user_factors, peer.item_factors = map(gpu.Matrix, start) if use_gpu else start
        peer.fit(matrix, show_progress=False, callback=lambda _, elapsed, __: seconds.append(elapsed))
    return [factor.to_numpy() if use_gpu else factor for factor in (peer.user_factors, peer.item_factors)], seconds


def _matrix(path: Path, dtype: type) -> coo_matrix:
    tensor = ht.read(path)
    return coo_matrix((tensor.values.astype(dtype), tuple(tensor.coords.T)), tensor.shape)


def _loss(matrix: coo_matrix, users: np.ndarray, items: np.ndarray) -> float:
    """Return the weighted loss by the peer's own measure, which is a mean over the confidences of all cells."""
    from implicit.cpu._als import calculate_loss

    mass = matrix.data.sum(dtype=float) + matrix.shape[0] * matrix.shape[1] - matrix.nnz
    with threadpool_limits(1, "blas"):
        return calculate_loss(matrix, users, items, 1.0, CORES) * mass


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = str(CORES)
    peers = {peer.__name__: peer for peer in (splatt, cmfrec, implicit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("tensor", type=Path)
    parser.add_argument("--splatt", type=Path, default="splatt", help="the binary of SPLATT's sc16 branch")
    parser.add_argument("--ranks", type=int, nargs="+", default=[16])
    parser.add_argument("--iters", type=int, default=5)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for implicit, on both sides")
    parser.add_argument("--most-exact", type=int, default=16, help="the highest rank at which to try Cholesky too")
    arguments = parser.parse_args()
    peers[arguments.peer](arguments)
