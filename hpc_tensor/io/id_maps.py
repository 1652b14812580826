"""The files that keep ids and mode names beside a file of indices.

Line i of `FILE.modeN.map` is the id of index i. `FILE.modes.json` has the mode names, time bins and source columns.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.io.atomic import replacing
from hpc_tensor.limits import MAX_MODES
from hpc_tensor.schema.axes import Axis, IndexAxis
from hpc_tensor.schema.ids import id_array, id_texts
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.schema.matching import has_names
from hpc_tensor.schema.schema import Column, Schema
from hpc_tensor.schema.times import TimeAxis


@dataclass(frozen=True)
class IdMaps:
    """What the files beside a file of indices say about it."""

    names: list[str]
    axes: dict[int, Axis]  # by mode; without a modes file, only those that have a map
    columns: tuple[Column, ...]
    roles: dict[str, Column]

    def apply_to(self, schema: Schema) -> Schema:
        """Return a schema of indices with these names and ids."""
        axes: list[Any] = [self.axes.get(mode, axis) for mode, axis in enumerate(schema.axes)]
        named = tuple(replace(axis, name=name) for axis, name in zip(axes, self.names, strict=True))
        return replace(schema, axes=named, columns=self.columns, roles=self.roles)


def get_map_path(path: Path, mode: int) -> Path:
    return path.with_name(f"{path.name}.mode{mode + 1}.map")


def get_modes_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.modes.json")


def list_map_paths(path: Path, schema: Schema) -> dict[int, Path]:
    """Return the map file of each mode whose ids are not its indices."""
    return {mode: get_map_path(path, mode) for mode, axis in enumerate(schema.axes) if not isinstance(axis, IndexAxis)}


def list_sidecar_paths(path: Path, schema: Schema) -> list[Path]:
    """Return all the files that `write_sidecars` writes."""
    maps = list(list_map_paths(path, schema).values())
    return [*maps, get_modes_path(path)] if maps or has_names(schema.axes) else []


@contextmanager
def remove_stale_sidecars(path: Path, rewritten: Collection[Path]) -> Iterator[None]:
    """Surround the writing of `path`. If that replaces a file, remove the sidecars that are not `rewritten`."""
    is_replaced = path.is_file()
    yield
    sidecars = [*(get_map_path(path, mode) for mode in range(MAX_MODES)), get_modes_path(path)] if is_replaced else []
    for stale in set(sidecars).difference(rewritten):
        try:
            if os.path.lexists(stale):  # unlike Path's tests, it takes a name that is too long for no file
                stale.unlink()
        except OSError as error:
            raise InputError(f"{stale}: no longer describes {path}, and cannot be removed: {error.strerror}.") from None


def write_maps(paths: dict[int, Path], schema: Schema, stack: ExitStack) -> None:
    """Write FROSTT maps, in which line i names index i. They appear when `stack` closes."""
    for mode, path in paths.items():
        ids = schema.axes[mode].ids(np.arange(schema.shape[mode])).tolist()
        lines = (str(id).replace("\r", r"\r").replace("\n", r"\n") + "\n" for id in ids)
        stack.enter_context(replacing(path, schema.readers)).write_text("".join(lines), encoding="utf-8")


def write_sidecars(path: Path, schema: Schema, stack: ExitStack) -> None:
    """Write the maps and the modes file of `path`. They appear when `stack` closes."""
    write_maps(list_map_paths(path, schema), schema, stack)
    tree = {
        "modes": list(map(_describe_axis, schema.axes)),
        "columns": [[column.name, column.position] for column in schema.columns],
        "roles": {role: [column.name, column.position] for role, column in schema.roles.items() if role != "time"},
    }
    text = json.dumps(tree, default=np.ndarray.tolist) + "\n"
    stack.enter_context(replacing(get_modes_path(path), schema.readers)).write_text(text, encoding="utf-8")


def _describe_axis(axis: Axis) -> dict[str, Any]:
    if not isinstance(axis, LabelAxis):
        return axis.to_tree()
    labels = axis.labels if axis.labels.dtype == object else ()
    # A map cannot tell an escaped line break from a backslash and a letter.
    multiline_ids = {index: id for index, id in enumerate(labels) if "\n" in id or "\r" in id}
    return {"kind": "labels", "name": axis.name, "multiline_ids": multiline_ids}


def read_id_maps(path: Path, mode_count: int) -> IdMaps | None:
    """Return what the sidecars of `path` say, or None if it has none."""
    modes_path = get_modes_path(path)
    mapped = [mode for mode in range(mode_count) if os.path.lexists(get_map_path(path, mode))]
    if not os.path.lexists(modes_path):
        names = [f"mode{mode + 1}" for mode in range(mode_count)]
        axes: dict[int, Axis] = {mode: _read_labels(get_map_path(path, mode), {}) for mode in mapped}
        return IdMaps(names, axes, (), {}) if mapped else None
    text, axes = _read_text(modes_path), {}
    try:
        tree = json.loads(text)
        if len(tree["modes"]) != mode_count:
            raise InputError(f"{modes_path}: lists {len(tree['modes'])} modes, but {path} has {mode_count}. Remove it.")
        for mode, described in enumerate(tree["modes"]):
            if mode in mapped and described["kind"] == "time":
                axes[mode] = TimeAxis.from_tree(
                    described | {"edges": described["edges"] and np.array(described["edges"])}
                )
            elif mode in mapped:
                axes[mode] = _read_labels(get_map_path(path, mode), described.get("multiline_ids", {}))
            elif described["kind"] == "index":
                axes[mode] = IndexAxis(described["name"], described["size"], described["base"])
            else:
                raise InputError(
                    f"{get_map_path(path, mode)}: is missing, so the ids of {described['name']} are unknown. "
                    f"Restore it, or remove {modes_path.name} to read the indices as ids."
                )
        columns = tuple(Column(name, position) for name, position in tree["columns"])
        roles = {role: Column(name, position) for role, (name, position) in tree["roles"].items()}
        return IdMaps([described["name"] for described in tree["modes"]], axes, columns, roles)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{modes_path}: is damaged ({error}). Convert the data again, or remove the file.") from None


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: cannot be read: {error}. Restore it, or convert the data again.") from None


def _read_labels(path: Path, multiline_ids: dict[str, str]) -> LabelAxis:
    lines = _read_text(path).removesuffix("\n").split("\n")
    texts = id_texts(
        [multiline_ids.get(str(index), line) for index, line in enumerate(lines)] if multiline_ids else lines
    )
    seen = {""}
    for number, text in enumerate(texts, 1):
        if text in seen:
            cause = f"repeats the id {text[:60]!r}" if text else "is empty"
            raise InputError(f"{path}:{number}: {cause}. Give each index its own id, or remove the map.")
        seen.add(text)
    return LabelAxis(path.name, id_array(texts))
