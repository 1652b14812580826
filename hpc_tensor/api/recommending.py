"""Recommendations and neighbours, in the ids of the data."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.api.asking import SeenOptions, event_log, get_ids, history_events, is_table, item_indices
from hpc_tensor.api.data import NewDataOptions
from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.io.containers import is_series, to_id_mapping
from hpc_tensor.io.decay import weigh_new_events
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.options import Options, flag, option
from hpc_tensor.schema.axes import UNKNOWN, Axis
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.schema.schema import Schema
from hpc_tensor.serving.aging import scale_event_weights
from hpc_tensor.serving.event_log import add_missing_extras, zipped
from hpc_tensor.serving.groups import STRATEGIES
from hpc_tensor.serving.new_extremes import describe_new_extremes
from hpc_tensor.serving.recommender import Answer, Context, Recommender
from hpc_tensor.serving.row_systems import one_a_cell
from hpc_tensor.serving.served import Served
from hpc_tensor.serving.top_k import Best

_BLOCK_PLACES = 2**20
_READING_OPTIONS = [field.name for field in fields(NewDataOptions)]


@dataclass(frozen=True, kw_only=True)
class LengthOptions(Options):
    k: int = option(10, "Length of a list.", low=1, high=2**31)


@dataclass(frozen=True, kw_only=True)
class RecommendOptions(NewDataOptions, SeenOptions, LengthOptions):
    """The options of `NewDataOptions` say how the `history` is laid out."""

    context: list[str] | Any = option(None, "MODE=ID, as weekday=Sat; repeatable. One left out is averaged over.")
    among: Path | Any = option(None, "File of the only items to consider.")
    history: Path | Any = option(None, "File of a user's events, folded in without changing the model.")
    group: str | Any = option(None, "Users who share one list, as a,b,c.")
    strategy: str | None = option(None, "How a group's scores combine. Default: average.", choices=STRATEGIES)
    weights: str | Any = option(None, "A weight for each member of the group, as 2,1,1.")
    explain: bool = option(False, "Name the user's own items that add most to each score.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("history", "explain") if self.group is not None else ("strategy", "weights"):
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise InputError(f"{flag(name)} applies only {'with' if self.group is None else 'without'} --group.")
        if (given := self.given(_READING_OPTIONS)) and not is_table(self.history):
            raise InputError(f"{flag(given[0])} applies only to a file or a table given as --history. Leave it out.")


@dataclass(frozen=True)
class Ranked:
    """A list, best first."""

    ids: np.ndarray
    scores: np.ndarray
    fallback: bool = False  # the model has learnt no taste for the user, so these are the popular items
    because: "list[Ranked] | None" = None  # for each item, the user's own items and what they add to its score

    def __len__(self) -> int:
        return len(self.ids)

    def to_json(self) -> dict[str, Any]:
        reasons = {} if self.because is None else {"because": [reason.to_json() for reason in self.because]}
        return {"ids": self.ids.tolist(), "scores": self.scores.tolist()} | reasons


@dataclass(frozen=True)
class Lists:
    """Many lists end to end, in indices."""

    owners: np.ndarray  # for each place, which of the rows that were asked about
    positions: np.ndarray  # from 1
    items: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, first: int, top: np.ndarray, best: np.ndarray) -> "Lists":
        """Return lists `first` onwards from (n, k) arrays that are padded with -1."""
        real = top >= 0
        owners, positions = np.nonzero(real)
        return cls(owners + first, positions + 1, top[real], best[real])


def blocks(n_lists: int, length: int) -> Iterator[slice]:
    """Yield at least one block of lists, each of bounded size."""
    step = max(1, _BLOCK_PLACES // max(length, 1))
    return (slice(start, start + step) for start in range(0, max(n_lists, 1), step))


def known_index(axis: Axis, name: Any, choices: Sequence[Axis] = ()) -> int:
    """`choices` are the axes that --mode could have named."""
    if (index := int(axis.indices([name])[0])) == UNKNOWN:
        homes = [other.name for other in choices if isinstance(other, LabelAxis) and other.indices([name])[0] >= 0]
        remedy = f"Give --mode {homes[0]}, which has it." if homes else "Check the spelling, or add it with `update`."
        raise InputError(f"The model has no {axis.name} {name!r}. {remedy}")
    return index


def _split(listed: Any) -> list[Any]:
    return listed.split(",") if isinstance(listed, str) else list(listed)


def _context(schema: Schema, given: Any) -> Context:
    if isinstance(given, Mapping) or is_series(given):
        pairs = [list(pair) for pair in given.items()]
    else:
        pairs = [str(text).split("=", 1) for text in ([given] if isinstance(given, str) else given or ())]
    context = {}
    for pair in pairs:
        if len(pair) != 2:
            raise InputError(f"--context is {pair[0]!r}; give MODE=ID, as weekday=Sat.")
        mode = schema.mode(pair[0])
        if mode <= ITEM or mode in context:
            names = ", ".join(axis.name for axis in schema.axes[ITEM + 1 :]) or "this model has none"
            raise InputError(f"--context names {pair[0]}. Name each at most once, of the context modes: {names}.")
        context[mode] = np.array([known_index(schema.axes[mode], pair[1])])
    return context


class Question:
    """What to recommend, whoever it is for."""

    def __init__(
        self, served: Served, schema: Schema, options: RecommendOptions, mean_weight: float | None = None
    ) -> None:
        """`mean_weight` is that of the fit's weight column, for a history that has none."""
        self._served, self._schema, self._options, self._mean_weight = served, schema, options, mean_weight
        self._context, self.notices = _context(schema, options.context), list[str]()
        among = None if options.among is None else item_indices(options.among, schema, self.notices)
        log = event_log(served, schema, options)
        if log is None and options.history is None and not options.include_seen:
            self.notices.append("This model keeps no events, so users may get items that they have. Give --seen DATA.")
        self._recommender = Recommender(served, log, options.k, among, options.include_seen)

    def ranked(self, user: Any) -> Ranked:
        """Return the list of one user, who may be None given a group or a history."""
        options, recommender = self._options, self._recommender
        if options.group is not None:
            if user is not None:
                raise InputError("Ask for a user or for a --group, not both.")
            return self._ranked((self._for_group(), False))
        if user is None and options.history is None:
            raise InputError("Name a user, or give a group or a history. recommend_all() lists everyone's items.")
        if np.ndim(user) > 0:
            raise InputError("recommend() takes one user. Give several to recommend_all(), or as a group.")
        index = np.array([UNKNOWN]) if user is None else self._schema.axes[USER].indices([user])
        known = recommender.is_known(index)[0]
        if options.history is not None:
            return self._with_history(user, int(index[0]) if known else UNKNOWN)
        if not known:
            return self._ranked(recommender.for_stranger(self._context))
        answer = recommender.for_user(int(index[0]), self._context)
        return self._ranked(answer, recommender.events_of(int(index[0])) if options.explain else None)

    def everyone(self) -> np.ndarray:
        users = np.arange(self._served.shape[USER])
        return users[self._recommender.is_known(users)]

    def falls_back(self, users: np.ndarray) -> np.ndarray:
        return self._recommender.falls_back(users, self._context)

    def lists(self, users: np.ndarray, threads: Threads) -> Iterator[Lists]:
        """Yield the lists of user indices in their order, with the popular items for those who are not known."""
        if self._options.group is not None or self._options.history is not None:
            raise InputError("A group or a history makes one list: use recommend().")
        for block in blocks(len(users), min(self._options.k, self._served.shape[ITEM])):
            known = self._recommender.is_known(users[block])
            order = np.flatnonzero(known)[np.argsort(users[block][known], kind="stable")]
            found = self._recommender.for_users(users[block][order], self._context, threads)
            if not np.array_equal(order, np.arange(len(known))):
                fallback = found if known.all() else self._recommender.for_stranger(self._context)[0]
                spread = tuple(np.empty((len(known), part.shape[1]), part.dtype) for part in found)
                for whole, part, popular in zip(spread, found, fallback, strict=True):
                    whole[...], whole[order] = popular, part
                found = spread[0], spread[1]
            yield Lists.of(block.start, *found)

    def because(self, users: np.ndarray, lists: Lists) -> np.ndarray:
        """Return the reasons for each place of some of `lists(users)`, as text."""
        texts = np.full(len(lists.items), "", object)
        owners, firsts, lengths = np.unique(lists.owners, return_index=True, return_counts=True)
        personal = ~self.falls_back(users[owners])
        for user, first, length in zip(users[owners[personal]], firsts[personal], lengths[personal], strict=True):
            own = slice(first, first + length)
            answer = (lists.items[own], lists.scores[own]), False
            texts[own] = reasons_text(self._ranked(answer, self._recommender.events_of(user)))
        return texts

    def _with_history(self, user_id: Any, user: int) -> Ranked:
        served, recommender = self._served, self._recommender
        options, are_counts = self._options, served.problem.sums_repeats
        events, locate = history_events(options.history, self._schema, options, user_id, are_counts, self.notices)
        extras = served.cap_weights(events.extras, self.notices)
        extras, _, decay = weigh_new_events(extras, len(events), self._schema, self._mean_weight, locate)
        events = served.admit(Entries((np.full(len(events), user), *events.columns[ITEM:]), events.values, extras))
        self.notices += describe_new_extremes(events)
        if user != UNKNOWN:
            stored = scale_event_weights(add_missing_extras(recommender.events_of(user), events), decay, are_counts)
            joined = zipped(lambda *parts: np.concatenate(parts), stored, events)
            events = one_a_cell(served.problem, joined)
        if len(events) == 0:
            return self._ranked(recommender.for_stranger(self._context))
        return self._ranked(recommender.for_history(events, self._context), events if self._options.explain else None)

    def _for_group(self) -> Best:
        options = self._options
        members = (
            _split(options.group) if isinstance(options.group, str) else get_ids(options.group, self._schema, USER)
        )
        users = np.array([known_index(self._schema.axes[USER], member) for member in members], np.int64)
        if len(set(users.tolist())) < max(1, len(users)) or not self._recommender.is_known(users).all():
            raise InputError(f"--group is {options.group!r}; name one or more different users who have events.")
        listed = [1] * len(users) if options.weights is None else options.weights
        if (by_member := self._get_member_weights()) is not None:
            listed = [by_member.get(user, 0) for user in users.tolist()]
        try:
            weights = np.array(_split(listed), np.float64)
        except (TypeError, ValueError):
            weights = np.empty(0)
        if weights.shape != users.shape or not ((weights > 0) & (weights < 1e100)).all():
            raise InputError(f"--weights is {options.weights!r}; give a positive number for each of the members.")
        return self._recommender.for_group(users, weights, options.strategy or "average", self._context)

    def _get_member_weights(self) -> dict[int, Any] | None:
        """Return the weights by user index, if they are labelled with ids."""
        weights: Any = self._options.weights
        group: Any = self._options.group
        if is_series(weights) and is_series(group) and weights.index.equals(group.index):
            return None
        if (by_id := to_id_mapping(weights, self._schema, USER)) is None:
            return None
        return dict(zip(self._schema.axes[USER].indices(list(by_id)).tolist(), by_id.values(), strict=True))

    def _ranked(self, answer: Answer, events: Any = None) -> Ranked:
        (best, fallback), named = answer, functools.partial(_named, self._schema.axes[ITEM])
        if events is None or fallback:
            return named(best, fallback)
        return named(best, False, list(map(named, self._recommender.reasons(events, best[0], self._context))))


def _named(axis: Axis, best: Best, fallback: bool = False, because: list[Ranked] | None = None) -> Ranked:
    return Ranked(axis.ids(best[0]), best[1].astype(np.float64), fallback, because)


def describe_fallbacks(user_count: int | np.integer) -> list[str]:
    """Return the notice that is due if some users get the fallback list."""
    return [f"The model has no taste for {user_count:,} user(s), who get the popular items."] if user_count else []


def describe_zero_rows(served: Served, schema: Schema, mode: int) -> list[str]:
    """Return the notice that is due if some rows of a mode have no direction."""
    axis = schema.axes[mode]
    if (zero_count := axis.size - len(served.directions(mode)[1].items)) == 0:
        return []
    return [f"{zero_count:,} of the {axis.size:,} rows of {axis.name} are zero, so have no neighbours."]


def reasons_text(ranked: Ranked) -> list[str]:
    if ranked.because is None:
        return [""] * len(ranked)
    return ["; ".join(map(str, reason.ids)) for reason in ranked.because]


def neighbours(served: Served, schema: Schema, mode: int, name: Any, k: int) -> Ranked:
    """Return the rows of a mode that are nearest by cosine to one of them."""
    index, (rows, catalogue) = known_index(schema.axes[mode], name, schema.axes), served.directions(mode)
    items, scores = catalogue.one(rows[index], k, np.array([index]))
    keep = slice(None if rows[index].any() else 0)  # a row of zeros points nowhere
    return _named(schema.axes[mode], (items[keep], scores[keep].clip(-1, 1)))


def all_neighbours(served: Served, mode: int, index: np.ndarray, k: int, threads: Threads) -> Iterator[Lists]:
    """Yield the lists of `neighbours` for many rows."""
    rows, catalogue = served.directions(mode)
    search = catalogue.searcher(len(index), threads)
    for block in blocks(len(index), min(k, len(rows))):
        own = index[block]
        top, best = search(rows[own], k, (np.arange(len(own) + 1), own))
        top[~rows[own].any(axis=1)] = -1
        yield Lists.of(block.start, top, best.clip(-1, 1))
