"""The row problem over all processes: `(B + Σ w z zᵀ + λI) u = Σ t z + p` for each row of a mode."""

import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.kernels.cpu.memory import padded_width
from hpc_tensor.kernels.cpu.row_cg import Iterates, Preconditioner
from hpc_tensor.kernels.cpu.row_equations import Workspace
from hpc_tensor.kernels.cpu.row_exact import Batch, Parts, Posterior
from hpc_tensor.kernels.cpu.row_terms import Factors, Terms
from hpc_tensor.parallel.row_placement import ROW_COST, RowPlacement

ROUND_BYTES = 2**24  # of normal equations that a process sends, or receives, at once
MOST_EXACT_RANK = 32  # for "auto": above it, a few steps of conjugate gradient cost far less
CPU_METHODS = ("lu", "qr")  # a GPU has no kernels for them
_TASK_COST = 2**17  # entries times width: less would not pay for handing it to a thread
_GPU_PARTS = 2**11  # of long rows: enough blocks to fill a GPU


@dataclass(frozen=True)
class Prior:
    """Σ_r ridge columns[r] u_r² + bias_ridge bias² + xᵀ shared x − 2 linear·x, for x = (u, bias) of length n."""

    ridge: float | np.ndarray = 0.0  # or (n_owned,)
    columns: float | np.ndarray = 1.0  # or (rank,), or (n_owned, rank)
    bias_ridge: float | np.ndarray = 0.0  # or (n_owned,)
    shared: np.ndarray | None = None  # (n, n)
    linear: np.ndarray | None = None  # (n,) or (n_owned, n)


class Solved(NamedTuple):
    """The two parts of the objective after a solve, summed over the solved rows of all processes. On any GPU."""

    error: float  # Σ w (y − s)² − 2 pull Σ s
    penalty: float  # the prior's


class RowEngine:
    """Factors, at first zero, over a placement. Every method is collective but `rows`, `bias` and `predict`.

    Rows, and arrays that are made from them, are where the runtime's backend is. A prior's may be on the host.
    """

    def __init__(self, placement: RowPlacement, rank: int, biases: bool = False) -> None:
        self.placement, self.rank, self.dtype = placement, rank, placement.dtype
        self.copies = list(placement.copies)  # a solver may swap in other weights or values
        self.backend = backend = placement.runtime.backend
        self._group, self._threads = placement.runtime.group, backend.launchers(placement.runtime.threads)
        self._kernels = backend.row_kernels()
        self._n, self._width = rank + biases, padded_width(rank, self.dtype)
        n_rows = placement.firsts[-1] + 1  # never empty, which would mean that there are no biases
        with self._group.together():
            # Beside the table: weights that a solver may swap in, and a mode's temporaries.
            elements = sum(len(copy.values) for copy in self.copies) + 3 * n_rows * self._width
            constants = [array for copy in self.copies for array in copy]
            backend.reserve(constants, elements * self.dtype.itemsize, f"The entries and {n_rows - 1:,} factor rows")
        self.factors = Factors(
            backend.zeros((n_rows, self._width), self.dtype), backend.zeros((n_rows * biases,), self.dtype), rank
        )
        self._local = threading.local()

    def rows(self, mode: int) -> np.ndarray:
        """Return a view of the (n_owned, rank) rows `placement.owned[mode]`. After changing it, `publish`."""
        return self.factors.table[self._owned(mode), : self.rank]

    def bias(self, mode: int) -> np.ndarray:
        return self.factors.biases[self._owned(mode)]

    def publish(self, mode: int) -> None:
        """Hand the owned rows and biases to the processes that need them."""
        self.placement.publish(mode, self.factors.table)
        if self._n > self.rank:
            self.placement.publish(mode, self.factors.biases)

    def gram(self, mode: int) -> np.ndarray:
        """Return the (rank, rank) float64 Gram matrix of a whole factor."""
        gram = self.backend.gram(self.factors.table[self._owned(mode)], self._threads)
        return self._group.allreduce(gram)[: self.rank, : self.rank]

    def predict(self) -> np.ndarray:
        """Return Σ_r Π rows + Σ biases at this process's probes, as float64."""
        cells, run = self.placement.probes, self._kernels.prediction_kernel(self._width)
        out = np.empty(cells.shape[1])
        self._threads.map_ranges(lambda start, stop: run(cells, self.factors, start, stop, out), len(out))
        return out

    def error(self, mode: int, offset: float = 0.0) -> float:
        """Return Σ w (y − s)² for the rows as they stand, from a pass over one mode's copy."""
        measure = self._by_cg(mode, Prior(), self._terms(mode, Prior(), offset, 0.0), 0)
        counts = np.diff(self.copies[mode].starts)
        rows = np.flatnonzero(counts)
        sums = self._share(lambda task: measure(rows[task])[0], counts[rows])
        return float(self._group.allreduce(np.array([float(sum(sums, 0.0))]))[0])

    def sums(self, mode: int) -> np.ndarray:
        """Return Σ w z over the entries of each owned row, as (n_owned, rank)."""
        copy, run = self.copies[mode], self._kernels.sums_kernel(self._width, self.dtype.itemsize)
        out, costs = self._empty(len(copy.starts) - 1, self._width), np.diff(copy.starts) + 1
        self._share(lambda task: run(copy, self.factors.table, task.start, task.stop, out), costs)
        return self.placement.collect(mode, out)[:, : self.rank]

    def normal_equations(self, mode: int, offset: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Return Σ w z zᵀ (size, n, n) and Σ w y z (size, n) in float64 for all the rows of a short mode."""
        held, n = self.placement.held[mode], self._n
        rows, parts = self._sum_parts(mode, self._terms(mode, Prior(), offset, 0.0), np.arange(len(held.index)))
        packed = np.zeros((self.placement.shape[mode], parts.shape[1]))
        np.add.at(packed, held.index[rows], on_host(parts))
        systems, (i, j) = np.empty((len(packed), n + 1, n + 1)), np.tril_indices(n + 1)
        systems[:, i, j] = systems[:, j, i] = self._group.allreduce(packed)
        return systems[:, :n, :n], systems[:, n, :n]

    def solve(
        self,
        mode: int,
        prior: Prior,
        *,
        offset: float = 0.0,
        pull: float = 0.0,
        method: str = "cholesky",
        steps: int = 3,
        only: np.ndarray | None = None,
        noise: np.ndarray | None = None,
        variances: np.ndarray | None = None,
        curvatures: np.ndarray | None = None,
    ) -> Solved:
        """Solve and publish the rows of a mode, or those in the global mask `only`. `row_terms` has the objective.

        `method` is cholesky, lu, qr, auto or cg, which takes `steps` from the present rows but solves split rows
        exactly. The last three arguments are the arrays of `Posterior`, and imply Cholesky's method.
        """
        held, terms = self.placement.held[mode], self._terms(mode, prior, offset, pull)
        noise = None if noise is None else self.backend.array(noise).astype(self.dtype, "C", copy=False)
        asked = noise, variances, curvatures
        posterior = any(array is not None for array in asked)
        extra = Posterior(*(np.empty((0, 0), self.dtype) if array is None else array for array in asked))
        assert not (self.backend.is_gpu and method in CPU_METHODS), "a solver refuses these before it starts"
        if method == "auto":
            method = "cg" if self.rank > MOST_EXACT_RANK else "cholesky"
        if posterior or (method == "cg" and prior.shared is not None and self._n > self.rank):
            method = "cholesky"
        copy, itemsize = self.copies[mode], self.dtype.itemsize
        run = self._kernels.exact_kernel(self._width, itemsize, "cholesky" if method == "cg" else method, posterior)

        def exactly(rows: np.ndarray, parts: Parts) -> Any:
            return run(copy, self.factors, terms, rows, parts, extra, *self._scratch())

        chosen = np.ones(len(held.index), bool) if only is None else only[held.index]
        sums = self._solve_split(mode, terms, np.flatnonzero(chosen & held.split), exactly)
        rows = np.flatnonzero((chosen & ~held.split)[: held.n_owned])
        if method == "cg":
            work = self._by_cg(mode, prior, terms, steps)
        else:
            none = np.empty(0, np.int64)
            work = functools.partial(exactly, parts=Parts(np.empty((0, 0), self.dtype), none, none))
        sums += self._share(lambda task: work(rows[task]), self.placement.counts[mode][rows] + ROW_COST)
        self.publish(mode)
        objective, penalty = self._group.allreduce(sum(sums, self.backend.array(np.zeros(2))))
        return Solved(objective - penalty, penalty)

    def _by_cg(self, mode: int, prior: Prior, terms: Terms, steps: int) -> Callable[[np.ndarray], Any]:
        m = Preconditioner(*self._empty(2, 0, 0))
        if prior.shared is not None:
            n_owned, columns = self.placement.held[mode].n_owned, terms.columns[:, : self.rank]
            ridges = np.broadcast_to(terms.ridge.astype(np.float64), n_owned)
            diagonals = ridges.sum() * columns[0] if len(columns) == 1 else ridges @ columns
            n_rows = self._group.allreduce(np.array([n_owned])).item()
            typical = self._group.allreduce(diagonals.astype(np.float64)) / n_rows
            m = Preconditioner.of(self.backend.array(prior.shared), typical, self.dtype, self.backend)
        run, copy = (
            self._kernels.cg_kernel(self._width, self.dtype.itemsize, prior.shared is not None),
            self.copies[mode],
        )
        return lambda rows: run(copy, self.factors, terms, rows, m, steps, Iterates.of(self._width, self.dtype))

    def _solve_split(self, mode: int, terms: Terms, rows: np.ndarray, exactly: Callable[..., Any]) -> list[Any]:
        """Sum the parts of held split `rows` and solve them at their owners, in rounds of bounded size."""
        held, group, sums = self.placement.held[mode], self._group, []
        size = (self._n + 1) * (self._n + 2) // 2
        step = max(16, ROUND_BYTES // (group.n_procs * size * self.dtype.itemsize))
        rows = rows[np.lexsort((held.owners[rows], held.positions[rows] // step))]
        bounds = np.searchsorted(held.positions[rows] // step, np.arange(-(-held.most_split // step) + 1))
        for start, stop in itertools.pairwise(bounds):
            now = rows[start:stop]
            summed, packed = self._sum_parts(mode, terms, now)
            n_sent = np.bincount(held.owners[summed], minlength=group.n_procs)
            n_arrived = group.transpose_counts(n_sent)
            positions = group.alltoall(held.positions[summed], n_sent, n_arrived)
            own, order = now[now < held.n_owned], np.argsort(positions, kind="stable")
            starts = np.append(np.searchsorted(positions[order], own), len(order))
            parts = Parts(group.alltoall(packed, n_sent, n_arrived), starts, order)

            def work(task: slice, own: np.ndarray = own, parts: Parts = parts) -> Any:
                return exactly(own[task], parts._replace(starts=parts.starts[task.start : task.stop + 1]))

            sums += self._share(work, np.diff(starts) + ROW_COST)
        return sums

    def _sum_parts(self, mode: int, terms: Terms, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return packed systems for the local entries of held `rows`, several for a long one, and the row of each."""
        copy = self.copies[mode]
        begins, ends = copy.starts[rows], copy.starts[rows + 1]
        n_wanted = _GPU_PARTS if self.backend.is_gpu else 16 * self._threads.count
        longest = max(2**12, int(np.sum(ends - begins)) // n_wanted)
        n_parts = -(-(ends - begins) // longest)
        which = np.repeat(np.arange(len(rows)), n_parts)
        firsts = begins[which] + longest * (np.arange(len(which)) - (np.cumsum(n_parts) - n_parts)[which])
        spans = np.stack((firsts, np.minimum(firsts + longest, ends[which])), axis=1)
        packed = self._empty(len(spans), (self._n + 1) * (self._n + 2) // 2)
        run = self._kernels.parts_kernel(self._width, self.dtype.itemsize)
        self._share(
            lambda task: run(copy, self.factors, terms, spans[task], packed[task], self._scratch()[0]),
            spans[:, 1] - firsts + ROW_COST,
        )
        return rows[which], packed

    def _share(self, work: Callable[[slice], Any], costs: np.ndarray) -> list[Any]:
        """Return `work` of consecutive slices of about equal cost, which idle threads take in turn."""
        if len(costs) == 0:
            return []
        ends, threads = np.cumsum(costs), self._threads
        n_tasks = 1 if threads.count == 1 else int(np.clip(ends[-1] * self._width // _TASK_COST, 1, 12 * threads.count))
        cuts = np.searchsorted(ends, ends[-1] * np.arange(1, n_tasks) // n_tasks, side="right").tolist()
        return threads.map(work, [slice(*span) for span in itertools.pairwise(sorted({0, *cuts, len(costs)}))])

    def _scratch(self) -> tuple[Workspace, Batch]:
        if not hasattr(self._local, "scratch"):
            space = Workspace.of(self._width, self.dtype)
            self._local.scratch = space, Batch.of(space)
        return self._local.scratch

    def _empty(self, *shape: int) -> np.ndarray:
        return np.empty(shape, self.dtype, like=self.factors.table)

    def _owned(self, mode: int) -> slice:
        return slice(self.placement.firsts[mode], self.placement.firsts[mode] + self.placement.held[mode].n_owned)

    def _terms(self, mode: int, prior: Prior, offset: float, pull: float) -> Terms:
        def table(array: Any) -> np.ndarray:
            return self._empty(0, 0) if array is None else self.backend.padded(np.atleast_2d(array), self.dtype)

        ridge, bias_ridge = (self.backend.array(part, self.dtype).ravel() for part in (prior.ridge, prior.bias_ridge))
        columns = table(prior.columns if np.ndim(prior.columns) else np.full(self.rank, prior.columns))
        first = self.placement.firsts[mode]
        return Terms(
            first, float(offset), float(pull), ridge, columns, bias_ridge, table(prior.shared), table(prior.linear)
        )
