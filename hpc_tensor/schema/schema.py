"""What a tensor's modes mean: enough to read new data as the first was read."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.permissions import PUBLIC, Readers
from hpc_tensor.schema.axes import Axis, IndexAxis, axis_from_tree
from hpc_tensor.schema.times import TimeAxis


def folded(name: object) -> str:
    """Return a name without what people vary: case, spaces, hyphens and underscores."""
    return "".join(str(name).casefold().replace("_", " ").replace("-", " ").split())


class Column(NamedTuple):
    name: str | None  # None in a table with no header
    position: int  # from 0


@dataclass(frozen=True)
class Schema:
    axes: tuple[Axis, ...]
    columns: tuple[Column, ...] = ()  # of each mode, if the data was a table
    roles: dict[str, Column] = field(default_factory=dict)  # that table's "value", "weight" and "time", if any
    base_is_guessed: bool = False  # the index base came from the lowest indices, and not from the format
    time_format: str | None = None
    half_life: float | None = None  # seconds
    latest: float | None = None  # Unix seconds of the newest event, whose weight is 1
    readers: Readers = PUBLIC  # of the files that the data came from. It is not stored: a file's own mode gives it
    # Of a file of indices that was read with its .map files: the axes without them. They are not stored.
    unmapped_axes: tuple[Axis, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def of_indices(cls, shape: tuple[int, ...], bases: tuple[int, ...] | None = None) -> "Schema":
        bases = bases or (0,) * len(shape)
        return cls(tuple(IndexAxis(f"mode{n + 1}", size, bases[n]) for n, size in enumerate(shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    def mode(self, which: str | int) -> int:
        """Return the mode for a name, a Python index (from 0) or a command-line number (text, from 1)."""
        names = [axis.name for axis in self.axes]
        if which in names:
            return names.index(str(which))
        if isinstance(which, str):  # "timestamp:weekday" also answers to either half
            near = [n for n, name in enumerate(names) if folded(which) in map(folded, (name, *name.rsplit(":", 1)))]
            if len(near) == 1:
                return near[0]
        mode = which if not isinstance(which, str) else int(which) - 1 if which.isdecimal() else -1
        if not 0 <= mode < len(names):
            raise InputError(f"There is no mode {which!r}. The modes are {', '.join(names)}.")
        return mode

    def restrict_readers(self, readers: Readers) -> "Schema":
        return self if readers.is_public else replace(self, readers=self.readers.intersect(readers))

    def get_event_time_modes(self) -> list[int]:
        """Return the modes that bin the column of the event times: --time, or else that of the first time mode."""
        modes = [mode for mode, axis in enumerate(self.axes) if self.columns and isinstance(axis, TimeAxis)]
        position = self.roles.get("time", self.columns[modes[0]]).position if modes else None
        return [mode for mode in modes if self.columns[mode].position == position]

    def get_column_name(self, mode: int) -> str:
        """Return the header under which a table holds a mode's ids."""
        return (self.columns and self.columns[mode].name) or self.axes[mode].name

    def id_columns(self, rows: Any) -> list[Any]:
        """Return one sequence of ids a mode from (n, n_modes) rows of ids, or from a table with the modes' columns.

        Where one column gave several modes, rows may hold it once.
        """
        if hasattr(rows, "columns"):
            held = {folded(name): name for name in getattr(rows, "column_names", rows.columns)}
            names = [held.get(folded(column.name)) for column in self.columns]
            if names and None not in names:
                return [np.asarray(rows[name]) for name in names]
            given = [np.asarray(rows[name]) for name in held.values()]
        else:
            table = rows if isinstance(rows, np.ndarray) else np.array(rows, dtype=object)
            table = table.reshape(0, len(self.axes)) if table.shape == (0,) else table
            if table.ndim != 2:
                raise InputError(f"Rows have shape {table.shape}; give (n, {len(self.axes)}): one id a mode.")
            given = list(table.T)
        if len(given) == len(self.axes):
            return given
        if len(given) != len(distinct := list(dict.fromkeys(self.columns))) or not given:
            raise InputError(f"Rows have {len(given)} column(s); give (n, {len(self.axes)}): one id a mode.")
        return [given[distinct.index(column)] for column in self.columns]

    def indices(self, rows: Any) -> list[np.ndarray]:
        """Return one int64 array a mode for (n, n_modes) rows of ids, with UNKNOWN for an unseen id."""
        return [axis.indices(ids) for axis, ids in zip(self.axes, self.id_columns(rows), strict=True)]

    def to_tree(self) -> dict[str, Any]:
        """Return the schema under its stored keys, which are part of the tensor and model file formats."""
        return {
            "axes": [axis.to_tree() for axis in self.axes],
            "columns": [[column.name, column.position] for column in self.columns],
            "roles": {role: [column.name, column.position] for role, column in self.roles.items()},
            "base_is_guessed": self.base_is_guessed,
            "time_format": self.time_format,
            "half_life": self.half_life,
            "latest": self.latest,
        }

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Schema":
        return cls(
            axes=tuple(map(axis_from_tree, tree["axes"])),
            columns=tuple(Column(name, position) for name, position in tree.get("columns", ())),
            roles={role: Column(name, position) for role, (name, position) in tree.get("roles", {}).items()},
            base_is_guessed=tree.get("base_is_guessed", False),
            time_format=tree.get("time_format"),
            half_life=tree.get("half_life"),
            latest=tree.get("latest"),
        )
