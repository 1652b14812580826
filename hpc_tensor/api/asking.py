"""What the questions put to a model share: their options, their threads, and events read against its schema."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.api.data import NewData, NewDataOptions, read_against
from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.io.containers import to_id_mapping, to_id_sequence, to_table
from hpc_tensor.io.decay import apply_decay
from hpc_tensor.kernels.backend import Backend
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.models.events import ITEM, USER, by_user
from hpc_tensor.options import Options, option
from hpc_tensor.parallel.group import Group
from hpc_tensor.parallel.runtime import DEVICES, default_threads, open_backend
from hpc_tensor.schema.axes import UNKNOWN, Axis
from hpc_tensor.schema.ids import Ids, id_array, id_text
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.schema.schema import Schema, folded
from hpc_tensor.serving.event_log import EventLog
from hpc_tensor.serving.served import Served
from hpc_tensor.tensor import SparseTensor


@dataclass(frozen=True, kw_only=True)
class ThreadOptions(Options):
    threads: int | None = option(None, "Threads a process. Default: its share of the cores.", low=1, high=1024)


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(ThreadOptions):
    device: str = option("cpu", "Where scores are computed. cuda gives each process one GPU.", choices=DEVICES)

    def backend(self, group: Group) -> Backend:
        """Collective."""
        return open_backend(group, self.device)


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(DeviceOptions):
    dtype: str | None = option(
        None, "Score lists on a GPU's tensor cores, to about three digits.", choices=("float16",)
    )

    def backend(self, group: Group) -> Backend:
        return open_backend(group, self.device, self.dtype == "float16")


@dataclass(frozen=True, kw_only=True)
class SeenOptions(Options):
    include_seen: bool = option(False, "List items that the user already has too.")
    seen: Path | Any = option(None, "For a model that keeps no events (cp): the data that it was fitted to.")


def threads_for(is_large: bool, options: ThreadOptions) -> Threads:
    """Return this process's threads, or just the caller's for work that would not repay starting them."""
    return Threads((options.threads or default_threads(Group())) if is_large else 1)


def values_of(new: NewData) -> np.ndarray:
    if new.values is None:
        unused = f" Its other columns are {', '.join(map(repr, new.unused_columns[:30]))}." * bool(new.unused_columns)
        raise InputError(
            f"{new.source}: has no values. Give the value column that the model was fitted with, or name it with "
            f"--value.{unused}"
        )
    return new.values


def event_log(served: Served, schema: Schema, options: SeenOptions) -> EventLog | None:
    """Return what users already have: the model's events, or those given with `seen`."""
    if options.seen is None:
        return served.log
    if served.log is not None:
        raise InputError("--seen does not apply: this model keeps its events. Add others with `update`.")
    new = read_against(options.seen, schema, group=Group())
    columns = new.indices(schema)
    entries = Entries(
        tuple(columns), np.ones(len(new)) if new.values is None else new.values, apply_decay(new.extras, schema)
    )
    entries = served.admit(entries.take(np.minimum.reduce(columns) >= 0))
    entries = Entries(tuple(column.astype(np.uint32) for column in entries.columns), entries.values)
    return EventLog(by_user(entries, served.shape[USER], Threads(1)), lambda: served.shape)


def is_table(data: Any) -> bool:
    """Return whether `data` is a file, a tensor or a table with named columns, and not a plain sequence."""
    return isinstance(data, str | PathLike | SparseTensor) or hasattr(data, "columns") or to_table(data) is not None


def get_ids(data: Any, schema: Schema, mode: int) -> Any:
    """Return the ids of `mode` in a file, a table, a sequence, a series or the keys of a mapping."""
    if to_id_mapping(data, schema, mode, needs_numbers=False) is not None or not is_table(data):
        return to_id_sequence(data, schema, mode)
    return read_against(data, schema, group=Group(), modes=[mode]).get_id_column(mode)


def item_indices(among: Any, schema: Schema, notices: list[str]) -> np.ndarray:
    """Return the distinct known items of anything that `get_ids` takes."""
    items = schema.axes[ITEM].indices(get_ids(among, schema, ITEM))
    _note_unknown(items, "--among", notices)
    return np.unique(items[items >= 0])


def history_events(
    history: Any, schema: Schema, reading: NewDataOptions, user_id: Any, are_counts: bool, notices: list[str]
) -> tuple[Entries, Callable[[int], str]]:
    """Return one user's events on known items, from a file, a table, {item: value} or a sequence of items.

    `user_id` may be None. The events' user column is UNKNOWN. With them comes a function that locates an event.
    """
    columns: list[Any] = [None] * len(schema.axes)
    values: np.ndarray | None
    selected: np.ndarray | bool = True
    locate_row: Callable[[int], str] = locate_given_row
    if (mapping := to_id_mapping(history, schema, ITEM)) is not None:
        columns[ITEM], values, extras = schema.axes[ITEM].indices(list(mapping)), numbers(list(mapping.values())), {}
    elif is_table(history):
        modes = range(len(schema.axes))
        new = read_against(history, schema, reading, Group(), modes=modes, optional=set(modes) - {ITEM})
        locate_row = new.locate_row
        # Bare items count 1 each, but an unread column may hold the values under another name.
        values = values_of(new) if new.unused_columns else new.values
        columns, extras = new.indices(schema), new.extras
        if USER in new.ids:
            selected = _select_user_rows(new, schema.axes[USER], user_id, notices)
        elif reading.modes is None:
            _refuse_renamed_user_column(new, schema.axes[USER])
    else:
        columns[ITEM], values, extras = schema.axes[ITEM].indices(list(history)), None, {}
    if values is None and not are_counts:
        raise InputError("--history has no ratings. Give each item's: a table with the value column, or a dict.")
    values = np.ones(len(columns[ITEM])) if values is None else values
    columns = [
        np.full(len(values), UNKNOWN) if column is None or mode == USER else column
        for mode, column in enumerate(columns)
    ]
    rows = np.flatnonzero(np.broadcast_to(selected, len(values)))
    _note_unknown(columns[ITEM][rows], "--history", notices)
    rows = rows[columns[ITEM][rows] >= 0]
    return Entries(tuple(columns), values, extras).take(rows), lambda event: locate_row(int(rows[event]))


def locate_given_row(row: int) -> str:
    return f"Row {row} (from 0)"


def _refuse_renamed_user_column(new: NewData, axis: Axis) -> None:
    """Refuse a history whose unread column names users, since the rows of all of them would count as one user's."""
    pattern = re.compile(rf"({re.escape(folded(axis.name))}|user|customer|u)[_-]?(id|name)?")
    if names := [name for name in new.unused_columns if pattern.fullmatch(folded(name))]:
        raise InputError(
            f"{new.source}: has no column {axis.name!r}, but {names[0]!r} seems to hold users. Give --modes with that "
            "column first, or without it if all the rows are one user's."
        )


def _select_user_rows(new: NewData, axis: Axis, user_id: Any, notices: list[str]) -> np.ndarray | bool:
    """Return which rows of a history with a user column are the user's."""
    ids = new.ids[USER]
    distinct, codes = (ids.distinct, ids.codes) if isinstance(ids, Ids) else np.unique(ids, return_inverse=True)
    if user_id is None:
        if (user_count := len(np.unique(codes))) > 1:
            raise InputError(
                f"{new.source}: holds the events of {user_count:,} users, but a history is one user's. "
                "Name the user with --for."
            )
        return True
    if (user := axis.indices([user_id])[0]) == UNKNOWN:
        axis, user = LabelAxis(axis.name, id_array([id_text(user_id)])), 0
    selected = (axis.indices(distinct) == user)[codes]
    if not selected.any():
        notices.append(f"{new.source} has no row of the user {id_text(user_id)!r}, so the history is empty.")
    return selected


def numbers(values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"The values are of type {array.dtype}; give real numbers.")
    if np.ma.is_masked(values):
        raise InputError(f"Value {np.ma.getmaskarray(values).argmax() + 1} is masked. Leave its row out.")
    return array.astype(np.float64)


def _note_unknown(items: np.ndarray, source: str, notices: list[str]) -> None:
    if n_unknown := np.count_nonzero(items < 0):
        notices.append(f"{n_unknown:,} of the {len(items):,} items of {source} are not in the model, and are left out.")
