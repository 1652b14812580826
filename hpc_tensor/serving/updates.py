"""Online updates: new events change the rows that they touch, and no others."""

import functools
import threading
from collections import Counter
from collections.abc import Callable

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.kernels.cpu.memory import aligned_zeros
from hpc_tensor.kernels.cpu.online import learn_rows, stride
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.models.events import USER
from hpc_tensor.models.protocols import Learner, lengthened
from hpc_tensor.serving.event_log import EventLog, bounds, even_blocks
from hpc_tensor.serving.row_cache import RowCache
from hpc_tensor.serving.row_systems import Grams, design

GROWTH = 1.5  # an item or context is solved again once its events have grown by this factor
_BLOCK_EVENTS = 2**19


class Updater:
    """Learns events, after which each user among them is the exact solution of that row's problem."""

    def __init__(
        self, model: Learner, log: EventLog, grams: Grams, shape: Callable[[], tuple[int, ...]], cache_bytes: float
    ) -> None:
        self._model, self._log, self._grams, self._shape = model, log, grams, shape
        self._width = model.rows(USER, slice(1)).shape[1]
        self.cache_bytes, self._cache = cache_bytes, RowCache(self._width, cache_bytes)
        self._catalogue: tuple[np.ndarray, ...] = ()  # the `_stack` of every item and context, until one changes
        self._stacking = threading.Lock()
        self.tally: Counter[str] = Counter()  # of users found in the cache, and of inverses computed

    def learn(self, entries: Entries, threads: Threads) -> list[int]:
        """Learn admitted entries, for which the model has grown. Return the number of rows solved in each mode."""
        log = self._log
        if self._catalogue and len(self._catalogue[0]) != sum(self._shape()[USER + 1 :]):
            self._catalogue = ()
        entries = entries.take(np.argsort(entries.columns[USER], kind="stable"))
        users, n_events = np.unique(entries.columns[USER], return_counts=True)
        newcomers = users[log.counts(USER)[users] == 0]
        solved = {mode: self._solved_counts(mode) for mode in range(USER + 1, len(entries.columns))}
        w, t = self._record(entries)
        due = {}
        for mode, counts in solved.items():
            rows = entries.columns[mode]
            due[mode] = np.unique(rows[log.counts(mode)[rows] >= GROWTH * counts[rows]])
        if any(map(len, due.values())):
            self.solve(USER, newcomers, threads)  # or they would tell the items nothing
            for mode, rows in due.items():
                self.solve(mode, rows, threads)
                solved[mode][rows] = log.counts(mode)[rows]
        costs = self._costs(log.counts(USER)[users])
        slots = self._cache.find(users, costs)
        if (hit := slots >= 0).any():
            own = np.repeat(hit, n_events)
            self._extend(users[hit], slots[hit], bounds(n_events[hit]), entries.take(own), w[own], t[own], threads)
        self.solve(USER, users[~hit], threads, self._cache.claim(users[~hit], costs[~hit]))
        return [len(users), *map(len, due.values())]

    def _solved_counts(self, mode: int) -> np.ndarray:
        stored, key = self._log.events["solved"], str(mode)
        counts = self._log.counts(mode)
        stored[key] = lengthened(stored[key], len(counts)) if key in stored else counts.copy()
        return stored[key]

    def _terms(self, entries: Entries) -> tuple[np.ndarray, ...]:
        if hasattr(self._model, "clip"):  # only extreme ratings lie outside the range, and a fit clips them too
            entries = Entries(entries.columns, self._model.clip(entries.values), entries.extras)
        return tuple(np.asarray(terms, np.float64) for terms in self._model.terms(entries))

    def _record(self, entries: Entries) -> tuple[np.ndarray, ...]:
        """Put the entries in the log, and return by how much they change `w` and `t`."""
        if not self._model.sums_repeats:
            self._log.add(entries)
            return self._terms(entries)
        before = self._log.add_to_cells(entries)
        old = ~np.isnan(before)
        w, t = self._terms(Entries(entries.columns, np.where(old, before, 0.0) + entries.values))
        if old.any():
            old_w, old_t = self._terms(Entries(entries.columns, before).take(old))
            w[old] -= old_w
            t[old] -= old_t
        return w, t

    def solve(self, mode: int, rows: np.ndarray, threads: Threads, slots: np.ndarray | None = None) -> None:
        """Solve rows from all their events, keeping the states of those that have `slots`."""
        if len(rows) == 0:
            return
        if mode != USER:
            self._log.prepare(mode, rows, threads)
            self._catalogue = ()
        kept, counts = np.full(len(rows), -1) if slots is None else slots, self._log.counts(mode)[rows]

        def solve(block: slice, background: np.ndarray) -> tuple[np.ndarray, int]:
            starts, events = self._log.of(mode, rows[block])
            w, t = self._terms(events)
            weights, own = np.add.reduceat(w, starts[:-1]), kept[block]
            self._cache.weights[own[own >= 0]] = weights[own >= 0]
            if mode != USER:
                outdated.append(events.columns[USER])
            priors = (background, *self._prior(mode, rows[block], counts[block], weights))
            return learn_rows(starts, (*self._tables(mode, events), w, t), priors, self._cache.states, own, True)

        outdated: list[np.ndarray] = []  # users whose states were built on the rows that change
        self._in_blocks(solve, mode, rows, counts, threads)
        for users in outdated:
            self._cache.forget(users)

    def _extend(
        self,
        users: np.ndarray,
        slots: np.ndarray,
        starts: np.ndarray,
        events: Entries,
        w: np.ndarray,
        t: np.ndarray,
        threads: Threads,
    ) -> None:
        """Add events to users' cached states, and solve their rows."""
        self._cache.weights[slots] += np.add.reduceat(w, starts[:-1])
        ridge, pull = self._prior(USER, users, self._log.counts(USER)[users], self._cache.weights[slots])

        def extend(block: slice, background: np.ndarray) -> tuple[np.ndarray, int]:
            own, priors = slice(starts[block.start], starts[block.stop]), (background, ridge[block], pull[block])
            added = (*self._tables(USER, events.take(own)), w[own], t[own])
            own_starts = starts[block.start : block.stop + 1] - own.start
            return learn_rows(own_starts, added, priors, self._cache.states, slots[block], False)

        self._in_blocks(extend, USER, users, np.diff(starts), threads)
        self.tally["cached"] += len(users)

    def _in_blocks(
        self,
        solve: Callable[[slice, np.ndarray], tuple[np.ndarray, int]],
        mode: int,
        rows: np.ndarray,
        n_events: np.ndarray,
        threads: Threads,
    ) -> None:
        background = np.zeros((stride(self._width),) * 2)
        if (shared := self._model.background(mode, self._grams)) is not None:
            background[: self._width, : self._width] = shared
        costs = self._costs(n_events)
        n_blocks = threads.count * -(-costs.sum() // (threads.count * _BLOCK_EVENTS))
        blocks = even_blocks(costs, max(2**12, costs.sum() // n_blocks + 1))
        for block, (solutions, n_inverted) in zip(
            blocks, threads.map(lambda block: solve(block, background), blocks), strict=True
        ):
            self._grams.replace(mode, rows[block], solutions)
            self.tally["inverted"] += n_inverted

    def _costs(self, n_events: np.ndarray) -> np.ndarray:
        return n_events + 2 * self._width  # a solve takes as long as summing that many events

    def _prior(self, mode: int, rows: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        shape = len(rows), self._width
        return tuple(np.full(shape, part, np.float64) for part in self._model.prior(mode, rows, counts, weights))

    def _tables(self, mode: int, events: Entries) -> tuple[np.ndarray, ...]:
        """Return the events' z and offsets as `learn_rows` takes them."""
        model, shape, each = self._model, self._shape(), functools.partial(np.arange, len(events))
        others = {other: column for other, column in enumerate(events.columns) if other != mode}
        if not model.separable:
            stack, columns = self._stack(mode, [[model.rows(*pair) for pair in others.items()]]), [each()]
        elif mode == USER and (self._catalogue or sum(shape[USER + 1 :]) < len(events)):
            with self._stacking:
                stack = self._catalogue or self._stack(mode, [[model.rows(other, slice(None))] for other in others])
                self._catalogue, columns = stack, list(others.values())
        else:
            taken = {other: column if len(events) <= shape[other] else None for other, column in others.items()}
            stack = self._stack(
                mode, [[model.rows(m, slice(None) if own is None else own)] for m, own in taken.items()]
            )
            columns = [others[other] if own is None else each() for other, own in taken.items()]
        table, offsets, firsts = stack
        return table, offsets, np.stack(columns) + firsts[:-1, None] if len(columns) > 1 else columns[0][None]

    def _stack(self, mode: int, parts: list[list[np.ndarray]]) -> tuple[np.ndarray, ...]:
        """Return the z and the offsets that each part's rows give, end to end, and the bounds of the parts."""
        firsts = bounds(np.array([len(rows[0]) for rows in parts]))
        table, offsets = aligned_zeros((firsts[-1], stride(self._width)), np.float64), np.empty(firsts[-1])
        for rows, first, last in zip(parts, firsts, firsts[1:], strict=False):
            table[first:last, : self._width], offsets[first:last] = design(self._model, mode, rows)
        if len(parts) > 1:
            offsets[firsts[1] :] -= design(self._model, mode, [np.zeros((1, self._width))])[1]
        return table, offsets, firsts
