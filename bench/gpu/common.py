"""The random tensors and the timer of the GPU's measurements."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hpc_tensor as ht
from bench.common import CORES, steady

RANK = 32
# Each shape with the exponent that skews it: a fraction f of a mode's rows has f^(1 / exponent) of the entries.
SHAPES = {
    "short modes": ((12_000, 9_000, 29_000), 2),
    "ratings": ((480_000, 18_000, 2_000), 3),
    "long modes": ((500_000, 4_000_000, 2_000_000), 4),
}
_PART_COUNT = 64


def generate_tensor(name: str, nnz: int) -> ht.SparseTensor:
    """Return `nnz` ratings from 1 to 5, in random order. A few cells repeat."""
    (shape, exponent), rng = SHAPES[name], np.random.default_rng(0)
    permutations = [rng.permutation(size).astype(np.int32) for size in shape]
    coords = np.empty((nnz, len(shape)), np.int32)

    def fill_part(part: np.ndarray, generator: np.random.Generator) -> None:
        for mode, rows in enumerate(permutations):
            part[:, mode] = rows[(generator.random(len(part)) ** exponent * len(rows)).astype(np.int32)]

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(fill_part, np.array_split(coords, _PART_COUNT), rng.spawn(_PART_COUNT)))
    return ht.SparseTensor(coords, rng.integers(1, 6, nnz, np.int8).astype(np.float32), shape)


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the median time of five calls after a first, each to the end of its kernels."""
    from hpc_tensor.kernels.cuda.transfers import wait

    seconds = []
    for _ in range(6):
        wait()
        start_time = time.perf_counter()
        function()
        wait()
        seconds.append(time.perf_counter() - start_time)
    return steady(seconds)


def get_iteration_seconds(model: ht.Model, first_iteration: int = 1) -> float:
    """Return the median time of the iterations after `first_iteration`."""
    return steady(record["seconds"] for record in model.history[first_iteration - 1 :])
