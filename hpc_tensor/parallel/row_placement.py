"""Placement by row: for each mode, a row's owner holds all its entries.

A process so has one sorted copy of the entries for each mode. Of each factor it holds the rows that it owns,
busiest first, and then only those rows of other processes that its entries touch.

A *split* row has its entries in several places, each of which sums a part of its normal equations for the
owner. Very long rows, such as those of a short mode, are always split, between threads as well. On a modulo
grid, entries stay in their blocks for every mode, so a row is split unless its slab has one process.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from hpc_tensor.entries import Entries, index_dtype
from hpc_tensor.kernels.cpu.memory import Scratch
from hpc_tensor.kernels.cpu.row_terms import Copy
from hpc_tensor.kernels.cpu.sorting import Buckets, count_keys, look_up
from hpc_tensor.parallel.entries import send_to
from hpc_tensor.parallel.exchange import NEARLY_ALL, send_rows
from hpc_tensor.parallel.group import blocks
from hpc_tensor.parallel.runtime import Runtime

ROW_COST = 8  # what solving a row costs, counted in entries
LONG_ROW = (2**12, 2**16)  # a row is long from 1/64 of the entries, within these bounds


@dataclass(frozen=True)
class HeldRows:
    """The rows of one mode that a process holds: its own, and then the others' in process order."""

    index: np.ndarray  # global row numbers
    owners: np.ndarray
    positions: np.ndarray  # among the rows of the owner, whose split rows come first
    split: np.ndarray
    n_owned: int
    most_split: int  # the most split rows that any process owns
    lent: list[np.ndarray]  # for each process, the positions of the owned rows that it holds
    borrowed: np.ndarray  # for each process, how many of its rows are held here


class RowPlacement:
    """The entries of a tensor and the rows that they need. Collective.

    `grid` deals indices to processes by their remainder. `probes` are the index columns of cells at which
    this process will want predictions. Values and any `extras["weight"]` are kept as `dtype`. In the modes
    `skip_empty`, nobody owns a row with no entries, so it stays zero and costs nothing; no probe may lie in one.
    """

    def __init__(
        self,
        entries: Entries,
        shape: tuple[int, ...],
        runtime: Runtime,
        dtype: DTypeLike,
        grid: tuple[int, ...] | None = None,
        probes: tuple[np.ndarray, ...] | None = None,
        skip_empty: tuple[int, ...] = (),
    ) -> None:
        self.shape, self.runtime, self.dtype, self._skip_empty = shape, runtime, np.dtype(dtype), skip_empty
        group, threads, modes = runtime.group, runtime.threads, range(len(shape))
        self._scratch = Scratch()
        weights = {name: array for name, array in entries.extras.items() if name == "weight"}
        entries = Entries(entries.columns, entries.values, weights)
        self.global_counts = [group.allreduce(count_keys(entries.columns[m], shape[m], threads)) for m in modes]
        longest = np.clip(self.global_counts[0].sum() // 64, *LONG_ROW)
        split = [counts > longest for counts in self.global_counts]
        if grid is None:
            owners = [_balanced(self.global_counts[m], split[m], m in skip_empty, runtime) for m in modes]
            shares = self._by_row(entries, owners, split)
        else:
            owners = [_modulo(shape[m], m, grid) for m in modes]
            shares = [self._by_block(entries, grid)] * len(shape)
            split = [split[m] | (grid[m] < group.n_procs) for m in modes]
        probes = probes or tuple(column[:0] for column in entries.columns)
        self.held = [self._hold(m, owners[m], split[m], [probes[m], *(s.columns[m] for s in shares)]) for m in modes]
        self.firsts = np.cumsum([0, *(len(held.index) for held in self.held)]).tolist()  # of each mode in the table
        self.owned = [held.index[: held.n_owned] for held in self.held]
        self.counts = [self.global_counts[m][self.owned[m]] for m in modes]
        numbers = [np.zeros(size, np.uint32) for size in shape]
        for m in modes:
            numbers[m][self.held[m].index] = np.arange(self.firsts[m], self.firsts[m + 1])
        self.probes = np.stack([numbers[m][probes[m]] for m in modes])
        self.copies = [self._sorted(shares.pop(0), m, numbers) for m in modes]

    def _by_row(self, entries: Entries, owners: list[np.ndarray], split: list[np.ndarray]) -> list[Entries]:
        group, threads = self.runtime.group, self.runtime.threads
        if group.n_procs == 1:
            return [entries] * len(owners)

        def destinations(mode: int, fallback: np.ndarray) -> np.ndarray:
            column = entries.columns[mode]
            return np.where(look_up(split[mode], column, threads), fallback, look_up(owners[mode], column, threads))

        # An entry of a split row goes to where its row of the largest mode is held in any case.
        in_turn = np.resize(np.arange(group.n_procs, dtype=owners[0].dtype), len(entries))
        home = destinations(int(np.argmax(self.shape)), in_turn)
        return [send_to(entries, destinations(mode, home), group, threads) for mode in range(len(owners))]

    def _by_block(self, entries: Entries, grid: tuple[int, ...]) -> Entries:
        group, threads = self.runtime.group, self.runtime.threads
        block = np.zeros(len(entries), index_dtype(group.n_procs))
        for mode, column in enumerate(entries.columns):
            steps = np.arange(self.shape[mode]) % grid[mode] * math.prod(grid[mode + 1 :])
            block += look_up(steps.astype(block.dtype), column, threads)
        return send_to(entries, block, group, threads)

    def _hold(self, mode: int, owners: np.ndarray, split: np.ndarray, columns: list[np.ndarray]) -> HeldRows:
        group, threads = self.runtime.group, self.runtime.threads
        idleness = np.where(split, 0, 2**16 - 1 - np.minimum(self.global_counts[mode], 2**16 - 2)).astype(np.uint16)
        order = np.lexsort((idleness, owners))
        if mode in self._skip_empty:
            order = order[self.global_counts[mode][order] > 0]
        sizes = np.bincount(owners[order], minlength=group.n_procs)
        positions = np.empty(len(owners), np.int64)
        positions[order] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        foreign = np.zeros(len(owners), bool)
        if group.n_procs > 1:
            for column in columns:
                foreign |= count_keys(column, len(owners), threads) > 0
            foreign |= (np.bincount(owners[foreign], minlength=group.n_procs) >= NEARLY_ALL * sizes)[owners]
        own = blocks(order, sizes)[group.process]
        foreign[own] = False
        ghosts = order[foreign[order]]
        borrowed = np.bincount(owners[ghosts], minlength=group.n_procs)
        n_lent = group.transpose_counts(borrowed)
        lent = blocks(group.alltoall(positions[ghosts], borrowed, n_lent), n_lent)
        index, most_split = np.concatenate((own, ghosts)), int(np.bincount(owners[split], minlength=1).max())
        return HeldRows(index, owners[index], positions[index], split[index], len(own), most_split, lent, borrowed)

    def _sorted(self, share: Entries, mode: int, numbers: list[np.ndarray]) -> Copy:
        threads, n_held = self.runtime.threads, len(self.held[mode].index)
        places = (numbers[mode] - np.uint32(self.firsts[mode])).astype(index_dtype(n_held))
        buckets = Buckets(look_up(places, share.columns[mode], threads), n_held, threads)
        others = np.empty((len(numbers) - 1, len(share)), np.uint32)
        for row, other in zip(others, (m for m in range(len(numbers)) if m != mode), strict=True):
            look_up(numbers[other], buckets.sort(share.columns[other]), threads, out=row)
        weights = buckets.sort(share.extras["weight"]) if share.extras else np.empty(0)
        values = buckets.sort(share.values).astype(self.dtype, copy=False)
        return Copy(buckets.starts, others, values, weights.astype(self.dtype, copy=False))

    def publish(self, mode: int, table: np.ndarray) -> None:
        """Bring up to date the rows of other processes in a table of all modes' held rows. Collective."""
        held, rows = self.held[mode], table[self.firsts[mode] : self.firsts[mode + 1]]
        arriving = blocks(rows[held.n_owned :], held.borrowed)
        send_rows(rows[: held.n_owned], held.lent, arriving, self.runtime.group, self.runtime, self._scratch)

    def collect(self, mode: int, rows: np.ndarray) -> np.ndarray:
        """Add the partial sums of split rows, one for each held row, to their owners'. Return those. Collective."""
        group, held = self.runtime.group, self.held[mode]
        sent = held.n_owned + np.flatnonzero(held.split[held.n_owned :])
        n_sent = np.bincount(held.owners[sent], minlength=group.n_procs)
        n_arrived = group.transpose_counts(n_sent)
        positions, terms = (
            blocks(group.alltoall(array, n_sent, n_arrived), n_arrived) for array in (held.positions[sent], rows[sent])
        )
        for peer in range(group.n_procs):  # each sends a row once, and they are added in a fixed order
            rows[positions[peer]] += terms[peer]
        return rows[: held.n_owned]


def _balanced(counts: np.ndarray, split: np.ndarray, skip_empty: bool, runtime: Runtime) -> np.ndarray:
    """Return owners for consecutive runs of rows, which keeps any locality. Their costs follow the speeds."""
    speeds = np.ones(runtime.group.n_procs) if runtime.speeds is None else runtime.speeds
    costs = np.where(split, 0, counts) + ROW_COST * ((counts > 0) | (not skip_empty))
    bounds = np.cumsum(speeds)[:-1] * ((costs.sum() + 1) / speeds.sum())
    return np.searchsorted(bounds, np.cumsum(costs) - costs / 2, "right").astype(index_dtype(len(speeds)))


def _modulo(size: int, mode: int, grid: tuple[int, ...]) -> np.ndarray:
    """Return owners that take turns among the processes of each row's slab."""
    n_procs = math.prod(grid)
    slabs = np.moveaxis(np.arange(n_procs, dtype=index_dtype(n_procs)).reshape(grid), mode, -1)
    return np.resize(slabs.reshape(-1), size)
