"""How the factor rows of one mode travel between the processes of a slab."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hpc_tensor.kernels.cpu.memory import Scratch
from hpc_tensor.parallel.collectives import Collectives
from hpc_tensor.parallel.group import Group, blocks
from hpc_tensor.parallel.rows import OwnedRows
from hpc_tensor.parallel.runtime import Runtime

NEARLY_ALL = 0.85  # of a block of rows: to pick so many out costs more than to send them all


def holds_whole_slab(n_touched: Any, n_procs: int, n_rows: Any) -> Any:
    """Return whether a slab's processes touch so many of its rows that they hold them all and use the collectives."""
    return n_touched >= NEARLY_ALL * n_procs * n_rows


@dataclass(frozen=True)
class SlabExchange:
    """Every process of the slab holds all its rows, in one block for each owner."""

    index: np.ndarray  # (n_local,) global number of each local row
    n_rows: int  # of the whole mode
    counts: np.ndarray  # (slab's n_procs,) local rows of each owner
    collectives: Collectives
    runtime: Runtime
    scratch: Scratch

    @property
    def owned(self) -> slice:
        process = self.collectives.group.process
        return slice(int(self.counts[:process].sum()), int(self.counts[: process + 1].sum()))

    def owned_rows(self, rows: np.ndarray) -> OwnedRows:
        return OwnedRows(self.index[self.owned], rows[self.owned], self.n_rows)

    def reduce(self, rows: np.ndarray) -> None:
        """Sum the slab's partial (n_local, width) rows into their owners' `rows[owned]`. Collective."""
        self.collectives.reduce_scatter(rows, self.counts)

    def spread(self, rows: np.ndarray) -> None:
        """Copy the owners' rows to every process that holds them. Collective."""
        self.collectives.allgather(rows, self.counts)

    def rows_for(self, peer: int, rows: np.ndarray) -> np.ndarray:
        """Return a copy of what `spread` gives a peer."""
        return rows[self.owned].copy()

    def is_direct(self, rows: np.ndarray) -> bool:
        """Return whether `reduce` sends each block straight to its owner, and sums as `add_arrivals` does."""
        return self.collectives.is_direct(rows)

    def arrivals(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return room for each process's terms of the owned rows. It lasts until the next exchange."""
        group = self.collectives.group
        counts = [int(self.counts[group.process]) * (peer != group.process) for peer in range(group.n_procs)]
        return _buffers(rows, counts, self.runtime, self.scratch)

    def add_arrivals(self, rows: np.ndarray, arrived: list[np.ndarray]) -> None:
        for peer in reversed(self.collectives.group.peers):
            rows[self.owned] += arrived[peer]


@dataclass(frozen=True)
class SparseExchange(SlabExchange):
    """A process holds only the rows that its block touches, and only those travel, straight to their owners."""

    lent: list[np.ndarray]  # for each process, which of the owned rows it holds

    def reduce(self, rows: np.ndarray) -> None:
        group, held, arriving = self.collectives.group, blocks(rows, self.counts), self.arrivals(rows)
        group.exchange(((p, held[p]) for p in group.peers), ((p, arriving[p]) for p in group.peers))
        self.add_arrivals(rows, arriving)

    def spread(self, rows: np.ndarray) -> None:
        held = blocks(rows, self.counts)
        send_rows(rows[self.owned], self.lent, held, self.collectives.group, self.runtime, self.scratch)

    def rows_for(self, peer: int, rows: np.ndarray) -> np.ndarray:
        return rows[self.owned].take(self.lent[peer], axis=0)

    def is_direct(self, rows: np.ndarray) -> bool:
        return True

    def arrivals(self, rows: np.ndarray) -> list[np.ndarray]:
        return _buffers(rows, list(map(len, self.lent)), self.runtime, self.scratch)

    def add_arrivals(self, rows: np.ndarray, arrived: list[np.ndarray]) -> None:
        backend, owned = self.runtime.backend, rows[self.owned]
        for peer in self.collectives.group.peers:
            backend.add_rows(owned, backend.constant(self.lent[peer]), arrived[peer], self.runtime.threads)


def _buffers(like: np.ndarray, counts: list[int], runtime: Runtime, scratch: Scratch) -> list[np.ndarray]:
    allocate = runtime.backend.zeros if runtime.backend.is_gpu else scratch.array  # CuPy has a pool of its own
    return blocks(allocate((sum(counts), *like.shape[1:]), like.dtype), counts)


def send_rows(
    owned: np.ndarray, lent: list[np.ndarray], held: list[np.ndarray], group: Group, runtime: Runtime, scratch: Scratch
) -> None:
    """Send each peer the rows `owned[lent[peer]]`, which ascend, and fill `held[peer]` with its own. Collective."""
    backend = runtime.backend
    leaving = _buffers(owned, [len(some) * (len(some) < len(owned)) for some in lent], runtime, scratch)
    for peer in group.peers:
        if len(lent[peer]) == len(owned):
            leaving[peer] = owned
        elif owned.ndim == 1:
            leaving[peer][...] = owned[backend.constant(lent[peer])]
        else:
            backend.take_rows(owned, backend.constant(lent[peer]), leaving[peer], runtime.threads)
    group.exchange(((p, leaving[p]) for p in group.peers), ((p, held[p]) for p in group.peers))


def plan_exchange(
    slab_rows: np.ndarray,
    touched: np.ndarray,
    n_rows: int,
    slab: Collectives,
    runtime: Runtime,
    scratch: Scratch,
    owners: np.ndarray | None = None,
) -> SlabExchange:
    """Give each of a slab's rows an owner that holds it, and plan its journeys. Collective over the slab.

    `touched` says which of the global rows `slab_rows` this process's block has entries in. Within an owner's
    block, rows keep the order of `slab_rows`. Any given `owners` must touch their rows.
    """
    group, n_procs = slab.group, slab.group.n_procs
    if n_procs == 1:
        return SlabExchange(slab_rows, n_rows, np.array([len(slab_rows)]), slab, runtime, scratch)
    turn = (np.arange(len(slab_rows)) % n_procs if owners is None else owners).astype(np.int32)
    if holds_whole_slab(sum(group.allgather(int(touched.sum()))), n_procs, len(slab_rows)):
        index = slab_rows[np.argsort(turn, kind="stable")]
        return SlabExchange(index, n_rows, np.bincount(turn, None, n_procs), slab, runtime, scratch)

    # A row goes to the first process that touches it, counting from the one whose turn it is.
    wait = group.allreduce(np.where(touched, (group.process - turn) % n_procs, np.int32(n_procs)), "min")
    owners = ((turn + wait) % n_procs)[touched].astype(np.min_scalar_type(n_procs))
    local = np.flatnonzero(touched)[np.argsort(owners, kind="stable")]
    counts = np.bincount(owners, None, n_procs)
    wanted = np.where(np.arange(n_procs) == group.process, 0, counts)
    lent_counts = group.transpose_counts(wanted)
    by_owner = blocks(local, counts)
    owned = by_owner.pop(group.process)
    lent = np.searchsorted(owned, group.alltoall(np.concatenate(by_owner), wanted, lent_counts))
    return SparseExchange(slab_rows[local], n_rows, counts, slab, runtime, scratch, blocks(lent, lent_counts))
