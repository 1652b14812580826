"""Looking events up by row, and adding to them."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from hpc_tensor.entries import Entries, index_dtype, narrow_values
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.models.events import ITEM, USER, Events, as_entries, as_table
from hpc_tensor.models.protocols import lengthened
from hpc_tensor.parallel.entries import find_repeats
from hpc_tensor.serving.top_k import Catalogue, Seen

_BLOCK_EVENTS = 2**20
_SCANS = 20


def bounds(lengths: np.ndarray) -> np.ndarray:
    """Return the (n + 1,) bounds of consecutive runs."""
    return np.concatenate(([0], np.cumsum(lengths)))


def even_blocks(costs: np.ndarray, limit: float) -> list[slice]:
    """Return consecutive slices, each of which costs about `limit` or holds one costly row."""
    cuts = [0, *(np.flatnonzero(np.diff(np.cumsum(costs) // limit)) + 1).tolist(), len(costs)]
    return [slice(start, stop) for start, stop in pairwise(cuts) if stop > start]


def zipped(join: Callable[[np.ndarray, np.ndarray], np.ndarray], first: Entries, second: Entries) -> Entries:
    """Join each array of `first` with the same one of `second`."""
    return Entries(
        tuple(map(join, first.columns, second.columns)),
        join(first.values, second.values),
        {name: join(array, second.extras[name]) for name, array in first.extras.items()},
    )


def add_missing_extras(entries: Entries, other: Entries) -> Entries:
    """Return `entries` with a column of ones for each extra, such as the weight, that only `other` has."""
    added = {name: np.ones(len(entries), np.float32) for name in other.extras if name not in entries.extras}
    return replace(entries, extras=entries.extras | added)


@dataclass(frozen=True)
class Found:
    """Where the events of some rows are. Row n's are numbers `starts[n]` to `starts[n + 1]`, oldest first."""

    starts: np.ndarray
    settled: np.ndarray  # each one's position in the settled table; any number, for a recent one
    recent: np.ndarray  # positions in the recent table
    places: np.ndarray  # the numbers of those events

    def gathered(self, settled: np.ndarray, recent: np.ndarray) -> np.ndarray:
        """Return the events' elements, given the same column of the two tables."""
        taken = _taken(settled, self.settled).astype(np.result_type(settled, recent), copy=False)
        taken[self.places] = recent.take(self.recent)
        return taken


def _taken(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A position past the end gives any number."""
    return array.take(positions, mode="clip") if len(array) else np.zeros(len(positions), array.dtype)


def _inserted(array: np.ndarray, places: np.ndarray, added: np.ndarray) -> np.ndarray:
    return np.insert(array.astype(np.result_type(array, added), copy=False), places, added)


class EventLog:
    """A model's events. `shape()` is the model's present shape; `rows` are always ascending and distinct."""

    def __init__(self, events: Events, shape: Callable[[], tuple[int, ...]]) -> None:
        self.events, self._shape = events, shape
        self._counts: dict[int, np.ndarray] = {}
        self._indexes: dict[int, tuple[np.ndarray, ...]] = {}  # settled events by row: bounds, positions, users
        self._requests: Counter[int] = Counter()

    def counts(self, mode: int) -> np.ndarray:
        """Return the number of events of each row of a mode."""
        size = self._shape()[mode]
        if mode not in self._counts:
            counts = np.bincount(self.events["recent"]["columns"][mode], minlength=size)
            if mode == USER:
                counts[: len(self.events["starts"]) - 1] += np.diff(self.events["starts"])
            else:
                from hpc_tensor.kernels.cpu.sorting import count_keys

                counts += count_keys(self.events["settled"]["columns"][mode - 1], size, Threads(1))
            self._counts[mode] = counts
        self._counts[mode] = lengthened(self._counts[mode], size)
        return self._counts[mode]

    @functools.cached_property
    def audience(self) -> np.ndarray:
        """How many different users have each item."""
        size, counts = self._shape()[ITEM], self.counts(USER)
        total = np.zeros(size, np.int64)
        for block in even_blocks(counts, max(size, _BLOCK_EVENTS)):
            total += np.bincount(self._pairs(np.arange(block.start, block.stop)) % size, minlength=size)
        return total

    @functools.cached_property
    def popular(self) -> Catalogue:
        """The items, with their audience as their score for a query of 1."""
        return Catalogue(self.audience[:, None].astype(np.float64))

    def _pairs(self, users: np.ndarray) -> np.ndarray:
        """Return the distinct user * n_items + item of some users' events."""
        starts, items = self.seen(users)
        pairs = np.repeat(users * self._shape()[ITEM], np.diff(starts)) + items
        pairs.sort()
        return pairs[np.diff(pairs, prepend=-1) > 0]

    def seen_by(self, user: int) -> np.ndarray:
        """Return the item of each of one user's events."""
        starts, recent = self.events["starts"], self.events["recent"]["columns"]
        own = slice(*starts[user : user + 2]) if user + 1 < len(starts) else slice(0)
        return np.concatenate((self.events["settled"]["columns"][ITEM - 1][own], recent[ITEM][recent[USER] == user]))

    def seen(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of each user's events, and their items. Users may repeat, if in order."""
        found = self._find(USER, users)
        settled, recent = self.events["settled"]["columns"][ITEM - 1], self.events["recent"]["columns"][ITEM]
        return found.starts, found.gathered(settled, recent)

    def seen_in_blocks(self, users: np.ndarray, most: int) -> list[tuple[slice, Callable[[], Seen]]]:
        """Cut ascending users into blocks of about `most` or fewer, each with a function that does as `seen` does.

        A block's items are bounded too. A user may have a list for each context, and then has each item once.
        """
        distinct, owners = np.unique(users, return_inverse=True)
        counts, size = self.counts(USER)[distinct], self._shape()[ITEM]
        if len(distinct) == len(users):
            find = lambda block: self.seen(users[block])  # noqa: E731
        else:
            pairs = np.concatenate([self._pairs(distinct[block]) for block in even_blocks(counts, _BLOCK_EVENTS)])
            firsts, items = np.searchsorted(pairs, distinct * size), pairs % size
            counts = np.diff(firsts, append=len(pairs))
            find = lambda block: (bounds(n := counts[owners[block]]), items[_runs(firsts[owners[block]], n)])  # noqa: E731
        blocks = even_blocks(np.maximum(counts[owners], _BLOCK_EVENTS // most), _BLOCK_EVENTS)
        return [(block, functools.partial(find, block)) for block in blocks]

    def of(self, mode: int, rows: np.ndarray) -> tuple[np.ndarray, Entries]:
        """Return the bounds of each row's events, and the events, with int64 columns."""
        found, settled, recent = self._find(mode, rows), self.events["settled"], self.events["recent"]
        if mode == USER:
            users = np.repeat(rows, np.diff(found.starts))
        else:
            users = found.gathered(self._indexes[mode][2], recent["columns"][USER])
            found = replace(found, settled=_taken(self._indexes[mode][1], found.settled))
        rest = as_entries(recent | {"columns": recent["columns"][USER + 1 :]})
        rest = zipped(found.gathered, as_entries(settled), rest)
        columns = tuple(column.astype(np.int64, copy=False) for column in (users, *rest.columns))
        return found.starts, Entries(columns, rest.values, rest.extras)

    def add(self, entries: Entries) -> None:
        """Append entries that lie within the present shape."""
        vars(self).pop("popular", None)
        if "audience" in vars(self):
            users, items, size = entries.columns[USER], entries.columns[ITEM], self._shape()[ITEM]
            self.audience = lengthened(self.audience, size)
            np.add.at(self.audience, np.setdiff1d(users * size + items, self._pairs(np.unique(users))) % size, 1)
        for mode in self._counts:
            np.add.at(self.counts(mode), entries.columns[mode], 1)
        narrow = (column.astype(index_dtype(size)) for column, size in zip(entries.columns, self._shape(), strict=True))
        added = Entries(tuple(narrow), narrow_values(entries.values), entries.extras)
        if added.extras.keys() - self.events["recent"]["extras"].keys():
            for name in "settled", "recent":
                self.events[name] = as_table(add_missing_extras(as_entries(self.events[name]), added))
        recent = zipped(_appended, as_entries(self.events["recent"]), added)
        self.events["recent"] = as_table(recent)
        # Each look-up scans the recent events and each settling copies the others, hence the square root.
        if len(recent) > 2**10 + 128 * math.isqrt(len(self.events["settled"]["values"])):
            self._settle(recent)

    def add_to_cells(self, entries: Entries) -> np.ndarray:
        """Add the values of distinct cells, in order of user, to those stored. Return the old values; NaN if none."""
        from hpc_tensor.kernels.cpu.matching import same_items

        settled, recent, before = self.events["settled"], self.events["recent"], np.full(len(entries), np.nan)
        users, lengths = np.unique(entries.columns[USER], return_counts=True)
        runs = self._settled_runs(USER, users)
        near = same_items(
            bounds(lengths), entries.columns[ITEM], *runs, settled["columns"][ITEM - 1], self._shape()[ITEM]
        )
        owners = [np.searchsorted(self.events["starts"], near, "right") - 1]
        for table, positions, columns in ((settled, near, owners), (recent, self._recent(USER, users), [])):
            stored = zip(entries.columns, columns + [column[positions] for column in table["columns"]], strict=True)
            later, same = find_repeats(
                tuple(np.concatenate(pair, dtype=np.uint64, casting="unsafe") for pair in stored)
            )
            positions = positions[later - len(entries)]
            before[same] = table["values"][positions]
            if len(sums := narrow_values(before[same] + entries.values[same])):
                table["values"] = np.require(table["values"], np.result_type(table["values"], sums), "W")
                table["values"][positions] = sums
        self.add(entries.take(np.isnan(before)))
        return before

    def _settle(self, recent: Entries) -> None:
        recent = recent.take(np.argsort(recent.columns[USER], kind="stable"))
        starts = self.events["starts"]
        places = starts[np.minimum(recent.columns[USER].astype(np.int64) + 1, len(starts) - 1)]
        rest = Entries(recent.columns[USER + 1 :], recent.values, recent.extras)
        settled = zipped(lambda old, new: _inserted(old, places, new), as_entries(self.events["settled"]), rest)
        none = recent.map(lambda array: array[:0].copy())
        self.events.update(
            {"starts": bounds(self.counts(USER)), "settled": as_table(settled), "recent": as_table(none)}
        )
        self._indexes.clear()
        self._requests.clear()

    def prepare(self, mode: int, rows: np.ndarray, threads: Threads) -> None:
        """Make ready for `of` to find these rows of another mode than the users'.

        A scan finds their settled events, until the scans have cost as much as sorting them all does.
        """
        from hpc_tensor.kernels.cpu.sorting import Buckets, look_up

        self._requests[mode] += 1
        column, starts = self.events["settled"]["columns"][mode - 1], self.events["starts"]
        size = self._shape()[mode]
        if self._requests[mode] < _SCANS:
            positions = np.flatnonzero(look_up(self._marks(mode, rows), column, threads))
            buckets, users = Buckets(column[positions], size, threads), np.searchsorted(starts, positions, "right") - 1
            self._indexes[mode] = buckets.starts, buckets.sort(positions), buckets.sort(users)
        elif self._requests[mode] == _SCANS:
            users = np.repeat(np.arange(len(starts) - 1, dtype=index_dtype(max(len(starts), 2**32))), np.diff(starts))
            buckets = Buckets(column, size, threads)
            self._indexes[mode] = buckets.starts, buckets.order(), buckets.sort(users)

    def _settled_runs(self, mode: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self.events["starts"] if mode == USER else self._indexes[mode][0]
        first = starts.take(rows, mode="clip")
        return first, starts.take(rows + 1, mode="clip") - first

    def _marks(self, mode: int, rows: np.ndarray) -> np.ndarray:
        marks = np.zeros(self._shape()[mode], bool)
        marks[rows] = True
        return marks

    def _recent(self, mode: int, rows: np.ndarray) -> np.ndarray:
        column = self.events["recent"]["columns"][mode]
        return np.flatnonzero(column == int(rows[0]) if len(rows) == 1 else self._marks(mode, rows).take(column))

    def _find(self, mode: int, rows: np.ndarray) -> Found:
        first, lengths = self._settled_runs(mode, rows)
        column = self.events["recent"]["columns"][mode]
        which = self._recent(mode, rows)
        which = which[np.argsort(column[which], kind="stable")]
        low, high = (np.searchsorted(column[which], rows, side) for side in ("left", "right"))
        starts = bounds(lengths + high - low)
        places = _runs(starts[:-1] + lengths, high - low)
        return Found(starts, _runs(first, np.diff(starts)), which[_runs(low, high - low)], places)


def _runs(first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the ranges that start at `first`, end to end."""
    ends = bounds(lengths)
    positions = np.repeat(first - ends[:-1], lengths)
    positions += np.arange(ends[-1])
    return positions


def _appended(array: np.ndarray, added: np.ndarray) -> np.ndarray:
    return lengthened(array.astype(np.result_type(array, added), copy=False), len(array) + len(added), added)
