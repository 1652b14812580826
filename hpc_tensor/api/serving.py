"""Asking a model questions, and teaching it, in the ids of its data. Nothing here is collective."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpc_tensor.api.asking import (
    DeviceOptions,
    ScoringOptions,
    ThreadOptions,
    get_ids,
    is_table,
    locate_given_row,
    numbers,
    threads_for,
    values_of,
)
from hpc_tensor.api.data import NewDataOptions, read_against
from hpc_tensor.api.evaluating import EvaluateOptions, describe_unknown_rows, evaluate, n_unknown
from hpc_tensor.api.model_lock import LOCK_ATTRIBUTE, with_read_lock, with_write_lock
from hpc_tensor.api.recommending import (
    LengthOptions,
    Question,
    Ranked,
    RecommendOptions,
    describe_fallbacks,
    describe_zero_rows,
    neighbours,
)
from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.io.containers import align_values
from hpc_tensor.io.decay import weigh_new_events
from hpc_tensor.limits import require_memory
from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.models.fitted import Fitted
from hpc_tensor.models.influence import MAX_WEIGHT_RATIO
from hpc_tensor.models.ratings import Ratings
from hpc_tensor.notices import issue_notices
from hpc_tensor.options import Options, option, split_keywords
from hpc_tensor.parallel.group import Group
from hpc_tensor.parallel.runtime import RuntimeOptions, start
from hpc_tensor.schema.readings import Witness
from hpc_tensor.schema.schema import Schema
from hpc_tensor.schema.time_outliers import refuse_distant_new_bins
from hpc_tensor.schema.times import TimeAxis
from hpc_tensor.serving.aging import decay_stored_events
from hpc_tensor.serving.new_extremes import describe_new_extremes
from hpc_tensor.serving.prediction import predicted
from hpc_tensor.serving.served import Served


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Options):
    cache_mb: float = option(64.0, "Most memory for the states of users who were updated lately.", low=0, high=2**20)


@dataclass(frozen=True, kw_only=True)
class SideOptions(Options):
    source: str | None = option(None, "For a coupled model: the data is more of this table of tags or numbers.")


class Serving(Fitted):
    @functools.cached_property
    def served(self) -> Served:
        """The model in indices, with what has been worked out from it. Delete it after changing factors by hand."""
        if not isinstance(self.parameters, Ratings) or self.summary.get("keep_extremes"):
            return Served(self.parameters, self.shape)
        # Without a weight column every weight is 1. With one, the scale is unknown unless the fit recorded its cap.
        default = math.inf if "weight" in self.schema.roles else MAX_WEIGHT_RATIO
        return Served(self.parameters, self.shape, self.summary.get("max_weight", default))

    def __getstate__(self) -> dict[str, Any]:
        """Leave `served` and the lock out of a copy or a pickle, where they would still refer to this model."""
        return {name: value for name, value in vars(self).copy().items() if name not in ("served", LOCK_ATTRIBUTE)}

    @with_write_lock  # a concurrent query would add cached attributes to the objects that are being copied
    def __deepcopy__(self, memo: dict[int, Any]) -> "Serving":
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(self.__getstate__(), memo))
        return duplicate

    @with_read_lock
    def predict(self, rows: Any, std: bool = False, **options: Any) -> Any:
        """Return the model's value for each of (n, n_modes) rows of ids, or for each row of a table or file.

        With `std`, which needs a Gibbs model, return the values and their standard deviations.
        """
        running, reading = split_keywords(options, DeviceOptions, NewDataOptions)
        if is_table(rows):
            indices = read_against(rows, self.schema, reading, Group(), running.threads).indices(self.schema)
        else:
            indices = self.schema.indices(rows)
        with threads_for(len(indices[0]) > 2**16, running) as threads:
            values = predicted(self.served.on(running.backend(Group())), indices, threads)
        issue_notices(describe_unknown_rows(n_unknown(indices), len(values)))
        return (values, self.served.std(indices)) if std else values

    @with_read_lock
    def recommend(self, user: Any = None, k: int = 10, **options: Any) -> Ranked:
        """Return the `.ids` and `.scores` of a user's best k items. The keywords are those of `RecommendOptions`.

        `context` may be a dict; `among`, `group` and `weights` sequences; and `history` a sequence of items or a
        dict of their values. A user that the model does not know gets popular items, with `.fallback` set.
        """
        (asked,) = split_keywords({"k": k, **options}, RecommendOptions)
        question = Question(self.served, self.schema, asked, self.summary.get("mean_weight"))
        ranked = question.ranked(user)
        if ranked.fallback:
            question.notices.append("The model knows nothing of this user, so these are the popular items.")
        issue_notices(question.notices)
        return ranked

    @with_read_lock
    def recommend_all(self, users: Any = None, k: int = 10, **options: Any) -> dict[str, np.ndarray]:
        """Return the lists of `users` (default: everyone) as the columns user, position, item, score and fallback."""
        asked, running = split_keywords({"k": k, **options}, RecommendOptions, ScoringOptions)
        question, axes = Question(self.served.on(running.backend(Group())), self.schema, asked), self.schema.axes
        users = None if users is None else get_ids([users] if isinstance(users, str) else users, self.schema, USER)
        index = question.everyone() if users is None else axes[USER].indices(users)
        names, fallback = axes[USER].ids(index) if users is None else np.asarray(users), question.falls_back(index)
        with threads_for(len(index) > 2**10, running) as threads:
            parts = [
                {"user": names[lists.owners], "position": lists.positions, "item": axes[ITEM].ids(lists.items)}
                | {"score": lists.scores, "fallback": fallback[lists.owners]}
                | ({"because": question.because(index, lists)} if asked.explain else {})
                for lists in question.lists(index, threads)
            ]
        issue_notices([*question.notices, *describe_fallbacks(np.count_nonzero(fallback))])
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @with_read_lock
    def similar(self, id: Any, mode: str | int = ITEM, k: int = 10) -> Ranked:
        """Return the k other rows of a mode (default: the items') that are nearest to `id`, with their cosines."""
        ranked = neighbours(self.served, self.schema, self.schema.mode(mode), id, LengthOptions(k=k).k)
        if len(ranked) == 0:
            issue_notices(describe_zero_rows(self.served, self.schema, self.schema.mode(mode)))
        return ranked

    @with_read_lock
    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        """Return what `hpc-tensor evaluate --json` prints for a file, a table or a tensor of test data."""
        asked, reading, running = split_keywords(options, EvaluateOptions, NewDataOptions, ScoringOptions)
        with start(Group(), RuntimeOptions(threads=running.threads)) as runtime:
            return evaluate(self.served.on(running.backend(Group())), self.schema, data, asked, reading, runtime)

    @with_write_lock
    def update(self, rows: Any, values: Any = None, **options: Any) -> dict[str, Any]:
        """Learn new events in place: (n, n_modes) rows of ids with their values, or a table or file.

        Ids may be new. Events that are refused change nothing. Return how many rows were added and solved.
        With `source`, a coupled model learns more of that table of tags or numbers in place of events.
        """
        side, cache, running, reading = split_keywords(
            options, SideOptions, CacheOptions, ThreadOptions, NewDataOptions
        )
        if side.source is not None:
            from hpc_tensor.api.side_information import describe

            if values is not None:
                raise InputError("A table of tags or numbers holds its own values. Leave `values` out.")
            with threads_for(True, running) as threads:
                return describe(self, rows, side.source, reading, threads)
        notices: list[str] = []
        schema, entries, decay = self._events(rows, values, reading, running, notices)
        added = np.subtract(schema.shape, self.shape, dtype=object).tolist()
        if any(added):
            needed_bytes = sum(schema.shape) * (max(factor.shape[1] for factor in self.factors) + 3) * 24
            require_memory(needed_bytes, f"A model of shape {schema.shape}", "Check the largest ids and times.")
        n_events, solved = len(entries), [0] * len(added)
        if n_events:
            entries = self.served.admit(entries)
            if decay < 1 and self.served.log is not None:
                decay_stored_events(self.parameters, decay)
                del self.served
            with threads_for(n_events > 2**8, running) as threads:
                solved = self.served.update(entries, schema.shape, cache.cache_mb * 1e6, threads, decay)
            self.schema = schema
            self.summary |= {"shape": list(schema.shape), "updates": self.summary.get("updates", 0) + n_events}
        issue_notices([*notices, *describe_new_extremes(entries)])
        names = [axis.name for axis in schema.axes]
        by_mode = [dict(zip(names, counts, strict=True)) for counts in (added, solved)]
        return {"events": n_events, "added": by_mode[0], "solved": by_mode[1], "shape": list(self.shape)}

    def _events(
        self, rows: Any, values: Any, reading: NewDataOptions, running: ThreadOptions, notices: list[str]
    ) -> tuple[Schema, Entries, float]:
        """Return the schema that knows some new events, the events, and the factor by which the old ones decay."""
        locate_row: Callable[[int], str] = locate_given_row
        if is_table(rows):
            new = read_against(rows, self.schema, reading, Group(), running.threads)
            schema = new.extend(self.schema)
            indices, extras, locate_row = new.indices(schema), new.extras, new.locate_row
            if values is None:
                values = values_of(new)
            else:
                values = align_values(values, rows, list(map(new.get_id_column, range(len(indices)))), schema)
        else:
            columns = self.schema.id_columns(rows)
            axes = (axis.extended(ids) for axis, ids in zip(self.schema.axes, columns, strict=True))
            schema = replace(self.schema, axes=tuple(axes))
            indices, extras = (
                [axis.indices(ids) for axis, ids in zip(schema.axes, columns, strict=True)],
                _parse_event_times(columns, schema),
            )
            values = align_values(values, rows, columns, schema)
        if values is None and self.parameters.kind != "implicit":
            raise InputError("Give a value for each row.")
        values = np.ones(len(indices[0])) if values is None else numbers(values)
        if values.shape != indices[0].shape:
            raise InputError(f"There are {len(indices[0]):,} rows, and values of shape {values.shape}. Give one a row.")
        for axis, old_size, column in zip(schema.axes, self.shape, indices, strict=True):
            if isinstance(axis, TimeAxis):
                refuse_distant_new_bins(column, old_size, axis, Witness(_describe_bin(axis, column, locate_row)))
        extras, mean_weight = self.served.cap_weights(extras, notices), self.summary.get("mean_weight")
        extras, schema, decay = weigh_new_events(extras, len(values), schema, mean_weight, locate_row)
        return schema, Entries(tuple(indices), values, extras), decay


def _describe_bin(axis: TimeAxis, indices: np.ndarray, locate_row: Callable[[int], str]) -> Callable[[int], str]:
    return lambda row: f"{locate_row(row)}: holds a time in {axis.ids(indices[row : row + 1])[0]}"


def _parse_event_times(id_columns: list[Any], schema: Schema) -> dict[str, np.ndarray]:
    """Return the extras of rows of ids: their times, if the model decays by those of one of its modes."""
    modes = [mode for mode in schema.get_event_time_modes() if schema.axes[mode].order == "line"]
    if not (schema.half_life and modes):
        return {}
    axis: Any = schema.axes[modes[0]]
    return {"time": axis.parse_seconds(id_columns[modes[0]])}
