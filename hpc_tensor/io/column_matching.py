"""Finding the columns of a model's modes, values, weights and times in a table of new data."""

from collections.abc import Collection, Sequence

from hpc_tensor.errors import InputError
from hpc_tensor.io.tables import Table, find_column, listing, named, split_mode
from hpc_tensor.schema.matching import MissingMode, list_unnamed_layouts
from hpc_tensor.schema.schema import Column, Schema

ColumnMatch = tuple[dict[int, Column], dict[str, Column]]  # by mode, and by role


def match_given_columns(table: Table, schema: Schema, words: Sequence[str], modes: Sequence[int]) -> ColumnMatch:
    """Return the columns that the `words` of --modes name, one for each of `modes`."""
    columns = {}
    for mode, word in zip(modes, words, strict=True):
        name, scale = (word, None) if named(table, word) else split_mode(word)
        if scale not in (None, getattr(schema.axes[mode], "scale", "index")):
            raise InputError(
                f"--modes asks for :{scale}, but the model's mode is {schema.axes[mode].name}. Leave the scale out."
            )
        columns[mode] = find_column(table, name)
    return columns, _match_roles(table, schema.roles, columns)


def match_columns(table: Table, schema: Schema, modes: Sequence[int], optional: Collection[int]) -> ColumnMatch:
    """Return the model's columns by name; by position only if the table or the model's data has no header."""
    original = schema.columns or [Column(None, mode) for mode in range(len(schema.axes))]
    roles = schema.roles if schema.columns else {"value": Column("value", len(original))}
    by_name = {
        mode: named(table, schema.get_column_name(mode)) or named(table, schema.axes[mode].name) for mode in modes
    }
    missing = [mode for mode in modes if by_name[mode] is None and mode not in optional]
    if not missing:
        columns = {mode: column for mode, column in by_name.items() if column}
        return columns, _match_roles(table, roles, columns)
    if table.header and original[0].name and table.n_columns > 1:
        raise MissingMode(
            f"{table.source}: has no column {schema.get_column_name(missing[0])!r}, as the model's data had. "
            f"{listing(table)} Give --modes."
        )
    return _match_positions(table, original, roles, modes, optional)


def _match_roles(table: Table, roles: dict[str, Column], mode_columns: dict[int, Column]) -> dict[str, Column]:
    """Find each role under its column's name, or else under the role's own name, which `convert` writes."""
    mode_positions, matches = {column.position for column in mode_columns.values()}, {}
    for role, original in roles.items():
        column = named(table, original.name) if original.name else None
        if column or ((column := named(table, role)) and column.position not in mode_positions):
            matches[role] = column
    return matches


def _match_positions(
    table: Table, original: Sequence[Column], roles: dict[str, Column], modes: Sequence[int], optional: Collection[int]
) -> ColumnMatch:
    """Take the columns where the model's data had them if the table is wide enough, or else one after another."""
    layouts = list_unnamed_layouts(modes, optional)
    count_columns = lambda layout: len({original[mode].position for mode in layout})  # noqa: E731
    value_count = int("value" in roles)
    # Where modes may be absent, a column is the value before it is an optional mode.
    least_width = count_columns(modes) + (value_count if optional else 1)
    if table.n_columns > max(column.position for column in original) and table.n_columns >= least_width:
        present = {role: column for role, column in roles.items() if column.position < table.n_columns}
        return {mode: original[mode] for mode in modes}, present
    layout = next((layout for layout in layouts if count_columns(layout) + value_count <= table.n_columns), layouts[-1])
    positions = sorted({original[mode].position for mode in layout})
    if table.n_columns < len(positions):
        raise MissingMode(
            f"{table.source}: has {table.n_columns} column(s), but the model needs {len(positions)} of ids."
        )
    trailing = {"value": Column(None, len(positions))} if value_count and table.n_columns > len(positions) else {}
    return {mode: Column(None, positions.index(original[mode].position)) for mode in layout}, trailing
