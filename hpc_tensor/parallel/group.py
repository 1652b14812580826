"""A group of processes. A lone process is a group of one, and needs no MPI library."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.kernels.arrays import beside, on_device, on_host
from hpc_tensor.parallel import staging
from hpc_tensor.parallel.clock import clocked
from hpc_tensor.parallel.ending import end_together_on_errors
from hpc_tensor.parallel.launch import completes, mpi, world_comm

T = TypeVar("T")
Counts = Sequence[int] | np.ndarray
Messages = Iterable[tuple[int, np.ndarray]]

# Open MPI fails on counts of 2^31 or more, so no single call carries more than this.
MAX_MESSAGE_BYTES = 2**30


def fits_one_message(array: np.ndarray) -> bool:
    return array.nbytes <= MAX_MESSAGE_BYTES


def pieces(array: np.ndarray, most_bytes: int | None = None) -> list[np.ndarray]:
    """Return flat views of a contiguous array, each small enough for one MPI call and within `most_bytes`."""
    assert array.flags.c_contiguous, "a strided array would be copied, and a receive into it lost"
    limit = min(MAX_MESSAGE_BYTES, most_bytes or MAX_MESSAGE_BYTES)
    flat, step = array.reshape(-1), max(1, limit // array.itemsize)
    return [flat[start : start + step] for start in range(0, len(flat), step)]


def blocks(rows: np.ndarray, counts: Counts) -> list[np.ndarray]:
    """Return views of consecutive blocks of `counts` rows each."""
    return [rows[start:end] for start, end in pairwise(accumulate(map(int, counts), initial=0))]


@clocked
def finish(requests: list[Any]) -> None:
    if requests:
        mpi().Request.Waitall(requests)


@clocked
def advance(requests: list[Any]) -> None:
    """Let messages move on, which in most MPI libraries they do only inside a call."""
    if requests:
        mpi().Request.Testall(requests)


class Group:
    """Every method is collective, unless it says otherwise."""

    def __init__(self, comm: Any = None, parent: "Group | None" = None) -> None:
        self.comm = comm
        self.process: int = 0 if comm is None else comm.Get_rank()
        self.n_procs: int = 1 if comm is None else comm.Get_size()
        self.sent_bytes = 0  # of arrays, by this process, here and in the groups split from this one
        self._parent = parent
        self._parts: dict[Hashable, Group] = {}

    def count_sent(self, n_bytes: int) -> None:
        """Add to `sent_bytes`. Not collective."""
        self.sent_bytes += n_bytes
        if self._parent is not None:
            self._parent.count_sent(n_bytes)

    @clocked
    def barrier(self) -> None:
        if self.n_procs > 1:
            self.comm.Barrier()

    @clocked
    def wait_asleep(self) -> None:
        """A barrier that leaves the core to others, where MPI's own would spin."""
        if self.n_procs > 1:
            completes(self.comm.Ibarrier())

    @clocked
    def allgather(self, item: T) -> list[T]:
        """Return every process's picklable `item`, in process order."""
        return [item] if self.n_procs == 1 else self._pickler.allgather(item)

    @clocked
    def allgather_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Return (n_procs, n) from each process's n numbers, sooner than `allgather`."""
        table = np.tile(numbers, (self.n_procs, 1))
        if self.n_procs > 1:
            self.comm.Allgather(mpi().IN_PLACE, table)
        return table

    @clocked
    def broadcast(self, item: T, root: int = 0) -> T:
        return item if self.n_procs == 1 else self._pickler.bcast(item, root)

    @clocked
    def allreduce(self, array: np.ndarray, op: str = "sum") -> np.ndarray:
        """Reduce a contiguous array in place, by "sum", "min" or "max", and return it."""
        if self.n_procs > 1 and on_device(array):
            array[...] = beside(array, self.allreduce(on_host(array), op))
        elif self.n_procs > 1:
            for piece in pieces(array):
                self.comm.Allreduce(mpi().IN_PLACE, piece, getattr(mpi(), op.upper()))
            self.count_sent(2 * array.nbytes * (self.n_procs - 1) // self.n_procs)  # the least that MPI can send
        return array

    @clocked
    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Send and receive contiguous arrays of any size, as (peer, array). Collective among those peers."""
        sends, receives = list(sends), list(receives)
        if any(on_device(array) for _, array in sends + receives):  # then so are they all, here and on the peers
            self.count_sent(sum(array.nbytes for _, array in sends))
            staging.exchange(self.comm, sends, receives)
        else:
            finish(self.start_exchange(sends, receives))

    @clocked
    def start_exchange(self, sends: Messages, receives: Messages) -> list[Any]:
        """Begin an `exchange` of host arrays, which must be left alone until `finish` has had the requests."""
        requests = [self.comm.Irecv(piece.view(np.uint8), peer) for peer, array in receives for piece in pieces(array)]
        for peer, array in sends:
            requests += [self.comm.Isend(piece.view(np.uint8), peer) for piece in pieces(array)]
            self.count_sent(array.nbytes)
        return requests

    @clocked
    def transpose_counts(self, send_counts: Counts) -> np.ndarray:
        """Given how much this process has for each, return how much each has for this one."""
        counts = np.array(send_counts, np.int64)
        if self.n_procs > 1:
            self.comm.Alltoall(mpi().IN_PLACE, counts)
        return counts

    @clocked
    def alltoall(self, rows: np.ndarray, send_counts: Counts, counts: Counts | None = None) -> np.ndarray:
        """Send consecutive blocks of `rows` to the processes in turn; return what arrives, in process order.

        `counts` is `transpose_counts(send_counts)`, for callers that already have it.
        """
        if self.n_procs == 1:
            return rows
        counts = self.transpose_counts(send_counts) if counts is None else counts
        arrived = np.empty((int(np.sum(counts)), *rows.shape[1:]), rows.dtype, like=rows)
        outgoing, incoming = blocks(np.ascontiguousarray(rows, like=rows), send_counts), blocks(arrived, counts)
        incoming[self.process][...] = outgoing[self.process]
        self.exchange(((p, outgoing[p]) for p in self.peers), ((p, incoming[p]) for p in self.peers))
        return arrived

    @property
    def peers(self) -> list[int]:
        """The other processes, starting with the next one. Not collective."""
        return [(self.process + step) % self.n_procs for step in range(1, self.n_procs)]

    def split(self, purpose: Hashable, colour: int) -> "Group":
        """Return the group of the processes with this `colour`, in their present order.

        MPI has few communicators to give, so the result is kept under `purpose`, which must fix every colour.
        """
        if self.n_procs == 1:
            return self
        if purpose not in self._parts:
            self._parts[purpose] = Group(self.comm.Split(colour, self.process), self)
        return self._parts[purpose]

    def for_another_thread(self) -> "Group | None":
        """Return a group of these processes for a second thread to use, or None if the library forbids that."""
        if self.n_procs > 1 and mpi().Query_thread() < mpi().THREAD_MULTIPLE:
            return None
        return self.split("another thread", 0)

    @functools.cached_property
    def node(self) -> "Group":
        """The processes that share memory with this one. Collective on first use."""
        if self.n_procs == 1:
            return self
        return Group(self.comm.Split_type(mpi().COMM_TYPE_SHARED, self.process), self)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every process the first InputError that any raised in a block free of collectives."""
        failure = None
        try:
            yield
        except InputError as error:
            if self.n_procs == 1:
                raise
            failure = str(error)
        for message in self.allgather(failure):
            if message is not None:
                raise InputError(message)

    def free(self) -> None:
        """Free the communicators of this group and of those split from it, which then cannot be used."""
        for part in (*self._parts.values(), vars(self).get("node", self)):
            if part is not self:
                part.free()
        self.comm.Free()

    def check_not_freed(self) -> None:
        """Not collective."""
        if self.comm is not None and self.comm == mpi().COMM_NULL:
            raise InputError("The tensor's communicator has been freed. Call comm.Free() after the tensor's last use.")

    @functools.cached_property
    def _pickler(self) -> Any:
        from mpi4py.util import pkl5  # unlike the plain methods, it carries objects past 2 GB

        return pkl5.Intracomm(self.comm)


@functools.cache
def _group_key() -> int:
    return mpi().Comm.Create_keyval(delete_fn=_free_group)


def _free_group(comm: Any, key: int, group: Group) -> None:
    """MPI calls this when the user frees `comm`. For COMM_WORLD that is during MPI_Finalize, which frees the rest."""
    if comm != mpi().COMM_WORLD:
        group.free()


def group_of(comm: Any) -> Group:
    """Return the group for an mpi4py communicator, or a group of one for None. Collective."""
    if comm is None or comm.Get_size() == 1:
        return Group()
    if (group := comm.Get_attr(_group_key())) is None:
        end_together_on_errors(comm)
        group = Group(comm.Dup())  # a copy, so that our messages never meet the user's
        comm.Set_attr(_group_key(), group)
    return group


def world() -> Group:
    """Return all the processes that the launcher started. Collective on first use."""
    return group_of(world_comm())
