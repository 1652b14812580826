"""Matching the modes and rows of new data, or of a warm start, to a schema: modes by name, and rows by id."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.schema.axes import Axis, IndexAxis
from hpc_tensor.schema.schema import folded
from hpc_tensor.schema.times import TimeAxis


class MissingMode(InputError):
    """New data lacks the column or the mode for one of the model's required modes."""


def get_column_name(axis: Axis) -> str:
    """Return a mode's name without its time scale."""
    return axis.name.removesuffix(f":{axis.scale}") if isinstance(axis, TimeAxis) else axis.name


def has_names(axes: Sequence[Axis]) -> bool:
    """Return whether any mode has a name other than the default, mode1, mode2 and so on."""
    return not all(re.fullmatch(r"mode\d", get_column_name(axis)) for axis in axes)


def list_unnamed_layouts(modes: Sequence[int], optional: Collection[int]) -> list[list[int]]:
    """Return the modes that data without names may hold, longest first.

    They are all of `modes`, those from the first required mode on, or only the required ones.
    """
    required = [mode for mode in modes if mode not in optional]
    return [list(modes), [mode for mode in modes if mode >= required[0]], required]


def match_modes(
    source_axes: Sequence[Axis], axes: Sequence[Axis], modes: Sequence[int], optional: Collection[int], source: str
) -> dict[int, int]:
    """Return the index in `source_axes` for each of the `modes` of `axes` that the source has.

    Only where one side has no names, as in an array or a `.tns` file, are the modes taken in order.
    """
    if not (has_names(source_axes) and has_names(axes)):
        if len(source_axes) == len(axes):
            return {mode: mode for mode in modes}
        for layout in list_unnamed_layouts(modes, optional):
            if len(layout) == len(source_axes):
                return {mode: index for index, mode in enumerate(layout)}
        raise InputError(f"{source}: has {len(source_axes)} modes, but {len(axes)} are needed. Give the same modes.")
    matches = {}
    for mode in modes:
        if (index := find_mode(source_axes, axes[mode])) is not None:
            matches[mode] = index
        elif mode not in optional:
            names = ", ".join(axis.name for axis in source_axes)
            raise MissingMode(
                f"{source}: has no mode {axes[mode].name!r}. Its modes are {names}, and modes are matched by name."
            )
    return matches


def find_mode(source_axes: Sequence[Axis], axis: Axis) -> int | None:
    """Return the index of the source's mode with the name of `axis`, or else with its column in another time scale."""
    for get_key in (
        lambda other: other.name,
        lambda other: folded(other.name),
        lambda other: folded(get_column_name(other)),
    ):
        if matches := [index for index, other in enumerate(source_axes) if get_key(other) == get_key(axis)]:
            return max(matches, key=lambda index: (source_axes[index].order == "line", source_axes[index].size))
    return None


def rebase_indices(written: np.ndarray, base: int | None, axis: Axis) -> np.ndarray:
    """Return indices that count from `base` as ids of `axis`. With no certain `base`, they are its ids already."""
    return written.astype(np.int64) + (axis.base - base if isinstance(axis, IndexAxis) and base is not None else 0)
