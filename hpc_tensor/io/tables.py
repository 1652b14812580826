"""From a table of events to a tensor: which column plays which part, and what each mode's axis is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from hpc_tensor.entries import Entries, index_dtype
from hpc_tensor.errors import InputError
from hpc_tensor.io.columns import Collectors, NumberColumn, TimeColumn, Wanted
from hpc_tensor.io.growing import in_blocks
from hpc_tensor.io.id_column import IdColumn
from hpc_tensor.io.indexed import extent
from hpc_tensor.io.options import NewDataOptions, ReadOptions
from hpc_tensor.limits import MAX_INDEX, MAX_MODES, MIN_MODES
from hpc_tensor.parallel.group import Group
from hpc_tensor.schema.axes import Axis, IndexAxis
from hpc_tensor.schema.ids import Ids
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.schema.readings import Witness
from hpc_tensor.schema.schema import Column, Schema, folded
from hpc_tensor.schema.time_outliers import refuse_distant_bins
from hpc_tensor.schema.times import SCALES, TimeAxis, is_scale
from hpc_tensor.tensor import SparseTensor

ROLES = ("value", "weight", "time")


class Table(Protocol):
    source: str
    format: str
    header: list[str] | None
    n_columns: int
    delimiter: str | None  # None where columns have types
    notices: list[str]

    def read(self, columns: Collectors, group: Group, n_threads: int) -> None:
        """Append this process's rows to each wanted column. Collective."""

    def cell(self, row: int, position: int) -> tuple[str, object]:
        """Return where one of this process's rows is, for a message, and what it holds in a column."""


def split_mode(word: str) -> tuple[str, str | None]:
    """Return the column and the scale of a mode such as `timestamp:month`. The scale `index` means no labels."""
    name, _, scale = word.strip().rpartition(":")
    scale = scale if scale.endswith("M") else scale.strip().lower()  # 3M is months to pandas, so never minutes
    return (name.strip(), scale) if name and (is_scale(scale) or scale == "index") else (word, None)


def named(table: Table, name: object) -> Column | None:
    """Return the column with this name in the header, whatever its case and spaces."""
    header = table.header or []
    found = [n for n, held in enumerate(header) if held == str(name)]
    found = found or [n for n, held in enumerate(header) if folded(held) == folded(name)]
    if len(found) > 1:
        raise InputError(f"{table.source}: has {len(found)} columns named {name!r}. Rename one, or give its number.")
    return Column(str(name), found[0]) if found else None


def find_column(table: Table, word: object) -> Column:
    if column := named(table, word):
        return column
    if str(word).isdecimal() and 1 <= (number := int(str(word))) <= table.n_columns:
        return Column((table.header and table.header[number - 1]) or None, number - 1)
    hint = f" After a colon comes a time scale: {SCALES}." * (":" in str(word))
    raise InputError(f"{table.source}: has no column {word!r}. {listing(table)}{hint}")


def listing(table: Table) -> str:
    if table.header is None:
        return f"It has no header, so give its columns by number, from 1 to {table.n_columns}."
    return f"Its columns are {', '.join(repr(name[:40]) for name in table.header[:30])}."


def given_roles(table: Table, options: NewDataOptions) -> dict[str, Column]:
    return {role: find_column(table, getattr(options, role)) for role in options.given(ROLES)}


@dataclass
class Events:
    """This process's rows of the columns that were asked for."""

    ids: dict[int, Ids] = field(default_factory=dict)  # by the column's position
    seconds: dict[int, np.ndarray] = field(default_factory=dict)
    spellings: dict[int, str | None] = field(default_factory=dict)
    values: np.ndarray | None = None
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    n_rows: int = 0


def _column_name(table: Table, position: int) -> str:
    return f"column {repr(table.header[position]) if table.header else position + 1}"


def witness_of(table: Table, position: int, group: Group) -> Witness:
    def describe(row: int) -> str:
        place, held = table.cell(row, position)
        return f"{place}: {_column_name(table, position)} " + (
            "is empty" if held in (None, "") else f"holds {str(held)[:60]!r}"
        )

    return Witness(describe, group.allgather)


def read_events(
    table: Table,
    ids: Sequence[int],
    times: Sequence[int],
    decays: bool,
    roles: dict[str, Column],
    options: NewDataOptions,
    group: Group,
    n_threads: int,
) -> Events:
    """Read the columns of `ids` and `times`, given by position, and those of the `roles`. Collective."""
    binned, times = times, list(dict.fromkeys([*times, *([roles["time"].position] if "time" in roles else [])]))
    point_groups = options.decimal == "comma" or table.delimiter == ";"
    number_kind = "number as text" if point_groups and options.decimal != "point" else "number"
    time_kind = "time as text" if "%" in (options.time_format or "") else "time"
    id_columns = {Wanted(n, "id"): IdColumn(f"{table.source}: {_column_name(table, n)}") for n in ids}
    time_columns = {Wanted(position, time_kind): TimeColumn() for position in times}
    numbered = {role: roles[role].position for role in ("value", "weight") if role in roles}
    number_columns = {Wanted(position, number_kind): NumberColumn() for position in numbered.values()}
    columns: Collectors = {**id_columns, **time_columns, **number_columns}
    table.read(columns, group, n_threads)
    if number_kind == "number" and any(group.allgather(any(map(NumberColumn.has_commas, number_columns.values())))):
        # What a mark means is judged over the whole column, but blocks with no comma have lost their spelling.
        number_columns = {Wanted(position, "number as text"): NumberColumn() for position in numbered.values()}
        table.read(number_columns, group, n_threads)
    events = Events(n_rows=next(iter(columns.values())).length)
    witnesses = {position: witness_of(table, position, group) for position, _ in columns}
    numbers = {
        n: column.numbers(options.decimal, point_groups, witnesses[n], n_threads)
        for (n, _), column in number_columns.items()
    }
    events.values = numbers[numbered["value"]] if "value" in roles else None
    if "weight" in roles:
        events.extras["weight"] = numbers[numbered["weight"]]
        witnesses[numbered["weight"]].refuse(events.extras["weight"] < 0, "but a weight is 0 or more. Correct it.")
    for (n, _), time_column in time_columns.items():
        events.seconds[n], events.spellings[n] = time_column.seconds(
            options.time_format, not decays and n not in binned, witnesses[n], n_threads
        )
    if times:
        events.extras["time"] = events.seconds[roles["time"].position if "time" in roles else times[0]]
    for (n, _), id_column in id_columns.items():
        events.ids[n] = id_column.finish(
            table.delimiter is None, not isinstance(options, ReadOptions), witnesses[n], n_threads
        )
    del columns, id_columns, time_columns, number_columns
    pa.default_memory_pool().release_unused()
    return events


def _chosen_modes(table: Table, options: ReadOptions, roles: dict[str, Column]) -> list[tuple[Column, str | None]]:
    """Return each mode's column and scale. Without --modes, the table must leave no doubt; that may add a role."""
    words, header = options.mode_words(), table.header or []
    if words:
        return [
            (find_column(table, name), scale)
            for name, scale in ((word, None) if named(table, word) else split_mode(word) for word in words)
        ]
    if "value" in header[MIN_MODES:] and set(header[header.index("value") :]) <= {*ROLES}:  # as `convert` writes it
        for role in header[header.index("value") :]:
            roles.setdefault(role, Column(role, header.index(role)))
    taken = {column.position for column in roles.values()}
    rest = [find_column(table, header[n] if header else n + 1) for n in range(table.n_columns) if n not in taken]
    if len(rest) != MIN_MODES and not ("value" in header and "value" in roles):
        raise InputError(
            f"{table.source}: is a table, so say which columns are modes and which holds the values, as in "
            f"--modes {'user,item --value rating' if header else '1,2 --value 3'}. {listing(table)}"
        )
    return [(column, "index" if re.fullmatch(r"mode\d", column.name or "") else None) for column in rest]


def index_column(ids: Ids, witness: Witness) -> np.ndarray:
    """Return ids that are meant as indices, as written. Collective."""
    distinct = ids.distinct
    if distinct.dtype == object:
        distinct = np.array([int(id) if id.isdecimal() and len(id) < 19 else -1 for id in distinct], np.int64)
    wrong = (distinct < 0) | (distinct > MAX_INDEX)
    witness.refuse(wrong[ids.codes], f"but an index is a whole number from 0 to {MAX_INDEX:,}. Correct it.")
    return distinct.astype(np.int64)[ids.codes]


def _looks_like_times(axis: LabelAxis) -> bool:
    """Return whether the first and last ids are dates with a time of day, or Unix times in a column so named."""
    unix = r"|1\d{9}(\d{3})*$" * bool(re.search("time|date", axis.name.lower()))
    return all(re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:" + unix, str(id)) for id in axis.labels[[0, -1]])


def table_tensor(table: Table, options: ReadOptions, group: Group, n_threads: int) -> SparseTensor:
    """Collective."""
    roles = given_roles(table, options)
    modes = _chosen_modes(table, options, roles)
    if not MIN_MODES <= len(modes) <= MAX_MODES or len({(column.position, scale) for column, scale in modes}) < len(
        modes
    ):
        raise InputError(f"{table.source}: --modes must name {MIN_MODES} to {MAX_MODES} different modes.")
    times = [column.position for column, scale in modes if scale not in (None, "index")]
    if not times and "time" not in roles:
        options.refuse(["time_format", "half_life"], table.source, "no time column is named by --time or --modes")
    if all(scale != "index" for _, scale in modes):
        options.refuse(["index_base"], table.source, "a table's ids are labels")
    ids = [column.position for column, scale in modes if scale in (None, "index")]
    events = read_events(table, ids, times, bool(options.half_life), roles, options, group, n_threads)
    if sum(group.allgather(events.n_rows)) == 0:
        raise InputError(f"{table.source}: has no entries, only a header. Give a table with one event a row.")
    axes: list[Axis] = []
    indices, bases = [], options.bases(len(modes))
    for mode, ((name, position), scale) in enumerate(modes):
        name = name or f"mode{mode + 1}"
        if scale is None:
            axes.append(LabelAxis(name, events.ids[position].distinct))
            indices.append(events.ids[position].codes)
        elif scale == "index":
            written = index_column(events.ids[position], witness := witness_of(table, position, group))
            low, high = extent(written, group)
            base = bases[mode] if bases else min(low, 1)
            witness.refuse(written < base, "but --index-base is 1. Give 0.")
            axes.append(IndexAxis(name, high + 1 - base, base))
            indices.append((written - base).astype(index_dtype(high + 1 - base)))
        else:
            seconds, spelling = events.seconds[position], events.spellings[position]
            axes.append(axis := TimeAxis.covering(f"{name}:{scale}", scale, seconds, spelling, group.allgather))
            refuse_distant_bins(seconds, axis, witness_of(table, position, group))
            indices.append(
                in_blocks(axis.of_seconds, seconds, np.empty(len(seconds), index_dtype(axis.size)), n_threads)
            )
    schema = Schema(tuple(axes), tuple(column for column, _ in modes), roles)
    spelling = next(filter(None, events.spellings.values()), None)
    schema = replace(schema, base_is_guessed=bases is None, time_format=spelling)
    values = np.ones(events.n_rows, np.float32) if events.values is None else events.values
    notices = [
        f"{axis.name} looks like times, but each of its {axis.size:,} values is an id of its own. "
        f"For bins, add a scale, as in {axis.name}:month."
        for axis in axes
        if isinstance(axis, LabelAxis) and _looks_like_times(axis)
    ]
    facts = {"format": table.format, "modes": [axis.name for axis in axes], "notices": table.notices + notices}
    return SparseTensor.of(Entries(tuple(indices), values, events.extras), schema, group, table.source, facts)
