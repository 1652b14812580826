"""New data for a model, read as its training data was: the same columns, time bins and index base."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.io.decay import remove_decay
from hpc_tensor.io.indexed import Indexed
from hpc_tensor.io.options import NewDataOptions
from hpc_tensor.io.sources import get_source_readers, open_source
from hpc_tensor.notices import issue_notices
from hpc_tensor.parallel.group import Group
from hpc_tensor.permissions import PUBLIC, Readers
from hpc_tensor.schema.axes import Axis, IndexAxis
from hpc_tensor.schema.ids import Ids
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.schema.matching import MissingMode, list_unnamed_layouts, match_modes, rebase_indices
from hpc_tensor.schema.schema import Column, Schema
from hpc_tensor.schema.times import TimeAxis
from hpc_tensor.tensor import SparseTensor

if TYPE_CHECKING:
    from hpc_tensor.io.tables import Table


@dataclass(frozen=True)
class NewData:
    """This process's rows, in the order of the source."""

    source: str
    group: Group
    ids: dict[int, Ids | np.ndarray]  # by mode; an Ids holds the distinct ids of all processes
    values: np.ndarray | None  # float64; None if the data has none
    extras: dict[str, np.ndarray]  # the weights are not yet decayed by the model's half-life
    unused_columns: tuple[str, ...] = ()  # the names or numbers of a table's columns that were not read
    readers: Readers = PUBLIC
    find_line: Callable[[int], str] | None = None  # `file:line` of a row of a table

    def __len__(self) -> int:
        return len(next(iter(self.ids.values())))

    def locate_row(self, row: int) -> str:
        return self.find_line(row) if self.find_line else f"{self.source}, entry {row + 1}"

    def get_id_column(self, mode: int) -> np.ndarray:
        ids = self.ids[mode]
        return ids.distinct[ids.codes] if isinstance(ids, Ids) else ids

    def indices(self, schema: Schema) -> list[Any]:
        """Return an int64 array for each mode that was read, with UNKNOWN for an unseen id; else None."""
        found: list[Any] = [None] * len(schema.axes)
        for mode, ids in self.ids.items():
            axis = schema.axes[mode]
            found[mode] = axis.indices(ids.distinct)[ids.codes] if isinstance(ids, Ids) else axis.indices(ids)
        return found

    def extend(self, schema: Schema) -> Schema:
        """Return a schema that also knows these ids and times. Collective."""
        axes = list(schema.axes)
        for mode, ids in self.ids.items():
            if isinstance(ids, Ids):
                distinct = ids.distinct
            else:
                own = ids[[ids.argmin(), ids.argmax()]] if len(ids) and axes[mode].order != "none" else np.unique(ids)
                distinct = np.unique(np.concatenate(self.group.allgather(own)))
            axes[mode] = axes[mode].extended(distinct)
        return replace(schema, axes=tuple(axes)).restrict_readers(self.readers)

    def echo(self, schema: Schema) -> dict[str, Ids | np.ndarray]:
        """Return the id columns under the names that the model reads, ready for a table writer."""
        return {schema.get_column_name(mode): ids for mode, ids in self.ids.items()}


def read_new(
    data: Any,
    schema: Schema,
    options: NewDataOptions,
    modes: Sequence[int],
    optional: Collection[int],
    group: Group,
    n_threads: int,
) -> NewData:
    """Read the model's `modes`, of which the data may lack the `optional` ones. Collective."""
    source = open_source(data, options, group, n_threads, schema, modes, optional)
    issue_notices(source.facts.get("notices", ()) if isinstance(source, SparseTensor) else source.notices)
    if isinstance(source, SparseTensor):
        new = _read_tensor(source, schema, options, modes, optional, group)
    elif not isinstance(source, Indexed):
        new = _read_table(source, schema, options, modes, optional, group, n_threads)
    elif source.id_maps is None:
        new = _read_indices(source, schema, options, modes, optional, group)
    else:
        new = _read_tensor(source.tensor(group), schema, options, modes, optional, group)
        new = new if source.has_values else replace(new, values=None)
        _check_mapped_ids(new, schema)
    return replace(new, readers=get_source_readers(data, group))


def _read_indices(
    source: Indexed,
    schema: Schema,
    options: NewDataOptions,
    modes: Sequence[int],
    optional: Collection[int],
    group: Group,
) -> NewData:
    source_schema, bases = Schema.of_indices((0,) * len(source.columns)), options.bases(len(source.columns))
    ids: dict[int, Ids | np.ndarray] = {}
    for mode, index in _choose_modes(source_schema, schema, options, modes, optional, source.source).items():
        _check_numeric_ids(schema.axes[mode], source.source)
        ids[mode] = rebase_indices(source.columns[index], bases[index] if bases else source.base, schema.axes[mode])
    return NewData(source.source, group, ids, source.values.astype(np.float64) if source.has_values else None, {})


def _read_tensor(
    tensor: SparseTensor,
    schema: Schema,
    options: NewDataOptions,
    modes: Sequence[int],
    optional: Collection[int],
    group: Group,
) -> NewData:
    ids: dict[int, Ids | np.ndarray] = {}
    for mode, index in _choose_modes(tensor.schema, schema, options, modes, optional, tensor.source).items():
        source_axis, column, axis = tensor.schema.axes[index], tensor.entries.columns[index], schema.axes[mode]
        if isinstance(source_axis, IndexAxis):
            _check_numeric_ids(axis, tensor.source)
            base = None if tensor.schema.base_is_guessed else source_axis.base
            ids[mode] = rebase_indices(source_axis.ids(column), base, axis)
        elif isinstance(source_axis, TimeAxis) and isinstance(axis, TimeAxis) and not axis.contains_bins(source_axis):
            ids[mode] = _get_event_times(tensor, index, axis, group)
        else:
            ids[mode] = Ids(source_axis.ids(np.arange(source_axis.size)), column)
    # A table that was read without --value counts its rows, and counts are not the model's values.
    lacks_values = tensor.schema.columns and "value" not in tensor.schema.roles and "value" in schema.roles
    extras = remove_decay(tensor.entries.extras, tensor.schema) if schema.half_life else tensor.entries.extras
    return NewData(tensor.source, group, ids, None if lacks_values else tensor.values, extras)


def _choose_modes(
    source_schema: Schema,
    schema: Schema,
    options: NewDataOptions,
    modes: Sequence[int],
    optional: Collection[int],
    source: str,
) -> dict[int, int]:
    """Return the tensor's mode for each of the model's: as --modes names them, or else by their own names."""
    if words := options.mode_words():
        chosen = _select_layout(words, schema, modes, optional)
        if len(set(indices := [source_schema.mode(word) for word in words])) < len(words):
            raise InputError(f"{source}: --modes names one mode twice. Name a different mode for each of the model's.")
        return dict(zip(chosen, indices, strict=True))
    try:
        return match_modes(source_schema.axes, schema.axes, modes, optional, source)
    except MissingMode as error:
        raise MissingMode(f"{error} Give --modes, with its names in the order of the model's modes.") from None


def _select_layout(words: list[str], schema: Schema, modes: Sequence[int], optional: Collection[int]) -> list[int]:
    """Return the model's mode for each word of --modes."""
    for layout in list_unnamed_layouts(modes, optional):
        if len(layout) == len(words):
            return layout
    names = ", ".join(schema.axes[mode].name for mode in modes)
    raise InputError(f"--modes names {len(words)} column(s); give one for each of {names}.")


def _check_numeric_ids(axis: Axis, source: str) -> None:
    """Refuse bare indices for a mode in which no id is a number, since none could match."""
    if isinstance(axis, LabelAxis) and axis.labels.dtype == object and not any(map(str.isdecimal, axis.labels)):
        raise InputError(
            f"{source}: holds indices, but the model's ids of {axis.name} are text, such as {axis.labels[0]!r}. "
            "Give a table of ids, or keep the .map files that `convert` wrote beside the file."
        )


def _check_mapped_ids(new: NewData, schema: Schema) -> None:
    """Refuse a file with maps if a model of indices could equally well mean its indices or its ids."""
    for mode, ids in new.ids.items():
        axis = schema.axes[mode]
        is_same_size = isinstance(axis, IndexAxis) and isinstance(ids, Ids) and len(ids.distinct) == axis.size
        if is_same_size and isinstance(ids, Ids) and set(ids.distinct) != set(axis.ids(np.arange(axis.size))):
            raise InputError(
                f"{new.source}: its .map file gives other ids than the indices that the model has for {axis.name}. "
                "To match by index, remove the maps; to match by id, fit the model again."
            )


def _get_event_times(tensor: SparseTensor, mode: int, axis: TimeAxis, group: Group) -> np.ndarray:
    """Return the times behind a tensor's mode, whose own bins do not determine those of `axis`. Collective."""
    schema = tensor.schema
    if "time" not in tensor.entries.extras or mode not in schema.get_event_time_modes():
        raise InputError(
            f"{tensor.source}: the bins of {schema.axes[mode].name} do not determine those of the model's "
            f"{axis.name}, and the event times were not kept. Give the table that it was made from."
        )
    return _to_datetimes(tensor.entries.extras["time"], group)


def _to_datetimes(seconds: np.ndarray, group: Group) -> np.ndarray:
    """Collective."""
    moments = np.round(seconds * 1e6).astype("M8[us]")
    return moments if any(group.allgather((seconds % 1).any())) else moments.astype("M8[s]")


def _read_table(
    table: "Table",
    schema: Schema,
    options: NewDataOptions,
    modes: Sequence[int],
    optional: Collection[int],
    group: Group,
    n_threads: int,
) -> NewData:
    from hpc_tensor.io.column_matching import match_columns, match_given_columns
    from hpc_tensor.io.tables import given_roles, index_column, read_events, witness_of

    if words := options.mode_words():
        columns, roles = match_given_columns(table, schema, words, _select_layout(words, schema, modes, optional))
    else:
        columns, roles = match_columns(table, schema, modes, optional)
    # `convert` writes times in its own format, under the mode's full name or as the column `time`.
    is_converted = any(
        isinstance(schema.axes[mode], TimeAxis) and column.name == schema.axes[mode].name
        for mode, column in columns.items()
    )
    is_converted |= "time" in roles and roles["time"].name == "time" != schema.roles.get("time", Column(None, 0)).name
    roles |= given_roles(table, options)
    if not any(isinstance(axis, IndexAxis) for axis in schema.axes):
        options.refuse(["index_base"], table.source, "the model's ids are labels")
    positions = {mode: column.position for mode, column in columns.items()}
    timed = [  # but `convert` writes a cycle as its ids, under the mode's own name
        mode
        for mode, column in columns.items()
        if isinstance(axis := schema.axes[mode], TimeAxis) and (axis.order, axis.name) != ("cycle", column.name)
    ]
    options = replace(options, time_format=options.time_format or (None if is_converted else schema.time_format))
    labelled = [at for mode, at in positions.items() if mode not in timed]
    times = [positions[mode] for mode in timed]
    events = read_events(table, labelled, times, bool(schema.half_life), roles, options, group, n_threads)
    ids: dict[int, Ids | np.ndarray] = {}
    for mode, at in positions.items():
        if mode in timed:
            ids[mode] = _to_datetimes(events.seconds[at], group)
        elif isinstance(schema.axes[mode], IndexAxis):
            base = bases[mode] if (bases := options.bases(len(schema.axes))) else None
            written = index_column(events.ids[at], witness_of(table, at, group))
            ids[mode] = rebase_indices(written, base, schema.axes[mode])
        else:
            ids[mode] = events.ids[at]
    counts = np.ones(events.n_rows) if schema.columns and "value" not in schema.roles else None
    values = counts if events.values is None else events.values.astype(np.float64)
    used = {column.position for column in (*columns.values(), *roles.values())}
    unused = tuple(table.header[n] if table.header else str(n + 1) for n in range(table.n_columns) if n not in used)
    return NewData(
        table.source, group, ids, values, events.extras, unused, find_line=lambda row: table.cell(row, min(used))[0]
    )
