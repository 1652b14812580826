"""Random numbers keyed on what they are for, so that they do not depend on who draws them.

The mixing function is SplitMix64's: Steele, Lea and Flood, OOPSLA 2014.
"""

import hashlib
import math

import numpy as np

from hpc_tensor.kernels.arrays import beside, on_device
from hpc_tensor.kernels.cpu.jit import inline, kernel
from hpc_tensor.kernels.cpu.threads import Threads


def stream(seed: int, *purpose: str | int) -> np.uint64:
    """Return the key of an independent stream, such as `stream(seed, "start", mode)`."""
    name = "/".join(map(str, (seed, *purpose)))
    return np.uint64(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]))


@inline
def bits(key: np.uint64, counter: int) -> np.uint64:
    """Return the 64 random bits at position `counter` of a stream. They can key a further stream."""
    mixed = key + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


@inline
def uniform(key: np.uint64, counter: int) -> float:
    """Return the number in (0, 1) at position `counter` of a stream."""
    return (np.int64(bits(key, counter) >> np.uint64(12)) + 0.5) * 2.0**-52


@inline
def normal(key: np.uint64, counter: int) -> float:
    """Return the standard normal number at position `counter` of a stream, by Box and Muller's method."""
    radius = math.sqrt(-2.0 * math.log(uniform(key, 2 * counter)))
    return radius * math.cos(2.0 * math.pi * uniform(key, 2 * counter + 1))


@kernel
def _fill(key: np.uint64, rows: np.ndarray, rank: int, gaussian: bool, out: np.ndarray) -> None:
    for n in range(len(rows)):
        row_key = bits(key, rows[n])
        for column in range(rank):
            out[n, column] = normal(row_key, column) if gaussian else uniform(row_key, column)


def _fill_rows(out: np.ndarray, rank: int, rows: np.ndarray, key: np.uint64, gaussian: bool, threads: Threads) -> None:
    rows = rows.astype(np.int64, copy=False)
    drawn = np.empty((len(rows), rank), out.dtype) if on_device(out) else out  # so that a GPU gets the same numbers
    threads.map_ranges(lambda a, b: _fill(key, rows[a:b], rank, gaussian, drawn[a:b]), len(rows), least=2**11)
    if drawn is not out:
        out[:, :rank] = beside(out, drawn)


def fill_uniform(out: np.ndarray, rank: int, rows: np.ndarray, key: np.uint64, threads: Threads) -> None:
    """Fill `out[n, :rank]` with the numbers in (0, 1) that belong to global row `rows[n]`."""
    _fill_rows(out, rank, rows, key, False, threads)


def fill_normal(out: np.ndarray, rank: int, rows: np.ndarray, key: np.uint64, threads: Threads) -> None:
    """Fill `out[n, :rank]` with the standard normal numbers that belong to global row `rows[n]`."""
    _fill_rows(out, rank, rows, key, True, threads)


@kernel
def _mix_in(column: np.ndarray, keys: np.ndarray) -> None:
    for n in range(len(keys)):
        keys[n] = bits(keys[n], column[n])


def cell_bits(columns: tuple[np.ndarray, ...], key: np.uint64, threads: Threads) -> np.ndarray:
    """Return 64 random bits for each cell, which depend on its indices and on nothing else."""
    keys = np.full(len(columns[0]), key)

    def mix(start: int, stop: int) -> None:
        for column in columns:
            _mix_in(column[start:stop], keys[start:stop])

    threads.map_ranges(mix, len(keys))
    return keys
