"""Moving entries between processes, and merging those that share a cell."""

from itertools import pairwise

import numpy as np

from hpc_tensor.entries import Entries, index_dtype, narrow_values
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.parallel.group import Group

_BLOCK = 2**16  # temporaries of this length stay in the cache


def send_to(entries: Entries, destination: np.ndarray, group: Group, threads: Threads) -> Entries:
    """Send each entry to the process `destination` (unsigned). They arrive in the source's order. Collective."""
    if group.n_procs == 1:
        return entries
    from hpc_tensor.kernels.cpu.sorting import Buckets

    buckets = Buckets(destination, group.n_procs, threads)
    counts = group.transpose_counts(buckets.counts)
    return entries.map(lambda array: group.alltoall(buckets.sort(array), buckets.counts, counts))


def cell_hashes(columns: tuple[np.ndarray, ...], salt: int = 0) -> np.ndarray:
    """Return a uint64 for each entry that depends on its cell alone. Its high bits are the well-mixed ones."""
    hashes = np.full(len(columns[0]), salt, np.uint64)
    for start in range(0, len(hashes), _BLOCK):
        block = hashes[start : start + _BLOCK]
        for column in columns:
            block ^= block >> np.uint64(29)
            block += column[start : start + _BLOCK]
            block *= np.uint64(0x9E3779B97F4A7C15)
    return hashes


def is_ascending(columns: tuple[np.ndarray, ...]) -> bool:
    """Return whether the cells are in strict lexicographic order, as files often are. Then none repeats."""
    for start in range(0, len(columns[0]) - 1, _BLOCK):
        rising: np.ndarray | bool = False
        for column in reversed(columns):
            block = column[start : start + _BLOCK + 1]
            rising = (block[1:] > block[:-1]) | ((block[1:] == block[:-1]) & rising)
        if not np.all(rising):
            return False
    return True


def find_repeats(columns: tuple[np.ndarray, ...], salt: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the entries that repeat a cell, and of that cell's first entry for each.

    The repeats of any one cell are in their original order.
    """
    if is_ascending(columns):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    # With the position in its low bits, a plain sort of the hashes does the work of a far slower argsort.
    keys = cell_hashes(columns, salt)
    low = np.uint64(2 ** len(keys).bit_length() - 1)
    follows = np.zeros(len(keys), bool)
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK]
        block &= ~low
        block |= np.arange(start, start + len(block), dtype=np.uint64)
    keys.sort()
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK + 1]
        follows[start + 1 : start + len(block)] = (block[1:] ^ block[:-1]) <= low
    later = np.flatnonzero(follows)
    first = np.maximum.accumulate(np.where(follows[later - 1], 0, later - 1))
    later, first = (keys[later] & low).view(np.int64), (keys[first] & low).view(np.int64)
    same = np.logical_and.reduce([column[later] == column[first] for column in columns])
    clashes = np.sort(later[~same])  # other cells with an equal hash, which may repeat among themselves
    again, again_first = find_repeats(tuple(column[clashes] for column in columns), salt + 1)
    return np.concatenate((later[same], clashes[again])), np.concatenate((first[same], clashes[again_first]))


def merge_local_repeats(entries: Entries, how: str = "sum") -> Entries:
    """Return one entry a cell, in order of first appearance, with the "sum", "mean" or "last" of its values.

    A merged cell has its latest time. Under "last" it has its last entry's weight; otherwise values count in
    proportion to their weights, and the weight is 1 for a sum and the mean weight for a mean.
    """
    later, first = find_repeats(entries.columns)
    weights = entries.extras.get("weight")
    if len(later) == 0 and (weights is None or how != "sum"):
        return entries
    keep = np.ones(len(entries), bool)
    keep[later] = False

    def merged(array: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        combine.at(array, first, array[later])
        return array[keep]

    columns = tuple(column[keep] for column in entries.columns)
    if how == "last":
        last = entries.take(merged(np.arange(len(entries), dtype=index_dtype(len(entries))), np.maximum))
        return Entries(columns, last.values, last.extras)
    extras = {name: merged(array.copy(), np.maximum) for name, array in entries.extras.items() if name != "weight"}
    values = merged(np.multiply(entries.values, 1.0 if weights is None else weights, dtype=np.float64))
    if how == "mean":
        counts = merged(np.ones(len(entries)))
        mass = counts if weights is None else merged(weights.astype(np.float64))
        values = np.divide(values, mass, out=entries.values[keep].astype(np.float64), where=mass > 0)
    if weights is not None:
        extras["weight"] = (mass / counts if how == "mean" else np.ones(len(values))).astype(weights.dtype)
    return Entries(columns, narrow_values(values), extras)


def merge_repeats(entries: Entries, group: Group, threads: Threads, how: str = "sum") -> tuple[Entries, int]:
    """Merge across processes as `merge_local_repeats` does, and count the entries merged away. Collective."""
    merged = merge_local_repeats(cells_together(entries, group, threads), how)
    n_merged, dtypes = zip(*group.allgather((len(entries) - len(merged), merged.values.dtype)), strict=True)
    values = merged.values.astype(np.result_type(*dtypes), copy=False)
    return Entries(merged.columns, values, merged.extras), sum(n_merged)


def cells_together(entries: Entries, group: Group, threads: Threads) -> Entries:
    """Return shares in which the entries of any one cell are on one process. Collective."""
    if group.n_procs == 1:
        return entries
    ends = [tuple(int(column[n]) for column in entries.columns) for n in (0, -1)] if len(entries) else []
    shares = group.allgather((is_ascending(entries.columns), ends))
    spans = [span for _, span in shares if span]
    if all(ordered for ordered, _ in shares) and all(a[1] < b[0] for a, b in pairwise(spans)):
        return entries
    destination = (cell_hashes(entries.columns) >> np.uint64(32)) % np.uint64(group.n_procs)
    return send_to(entries, destination.astype(index_dtype(group.n_procs)), group, threads)
