"""Python containers that carry labels: data frames, series, mappings, records and structured arrays.

They are read by those labels, and never by position.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.models.events import USER
from hpc_tensor.schema.ids import id_text, id_texts
from hpc_tensor.schema.schema import Schema, folded


def _get_library(data: Any) -> str:
    """Return the package that defines the type of `data`, or the pandas class that it extends."""
    return _find_type_library(type(data))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=64)  # every query looks up the types of its arguments
def _find_type_library(data_type: type) -> str:
    packages = [base.__module__.partition(".")[0] for base in data_type.__mro__]
    return "pandas" if "pandas" in packages else packages[0]


def is_series(data: Any) -> bool:
    return _get_library(data) == "pandas" and hasattr(data, "to_frame") and hasattr(data, "index")


def to_table(data: Any, column_names: Collection[str] | None = None) -> Any:
    """Return a pandas or Arrow table or a dict of columns if `data` has named columns, and otherwise None.

    Named levels of a pandas index are columns too. An unnamed series with a MultiIndex is the column `value`. Given
    the `column_names` that will be read, an index of one level with another name is left out, so that the columns keep
    their numbers.
    """
    library = _get_library(data)
    if library == "pandas" and hasattr(data, "levels") and all(data.names):
        return data.to_frame(index=False)
    if is_series(data) and data.index.nlevels > 1 and all(data.index.names):
        data = data.to_frame("value" if data.name is None else data.name)
    if library == "pandas" and hasattr(data, "columns") and not is_series(data):
        levels = [name for name in data.index.names if name is not None and name not in data.columns]
        if column_names is not None and data.index.nlevels == 1:
            levels = [name for name in levels if folded(name) in map(folded, column_names)]
        return data.reset_index(levels) if levels else data
    if library == "pyarrow" and hasattr(data, "columns"):
        return data
    if isinstance(data, Mapping):
        return dict(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return {name: data[name] for name in data.dtype.names}
    if isinstance(data, list | tuple) and data and _to_record(data[0]) is not None:
        records = list(map(_to_record, data))
        if None in records:
            raise InputError("The first row has named fields, but others do not. Give every row in one form.")
        return {
            name: [record.get(name) for record in records]
            for name in dict.fromkeys(key for record in records for key in record)
        }
    return None


def _to_record(row: Any) -> Any:
    """Return a row as a mapping if its fields have names, and otherwise None."""
    if hasattr(row, "_asdict"):
        return row._asdict()
    if is_series(row) and row.index.dtype.kind not in "iu":
        return row.to_dict()
    return row if isinstance(row, Mapping) else None


def to_id_mapping(data: Any, schema: Schema, mode: int, needs_numbers: bool = True) -> dict[Any, Any] | None:
    """Return {id: number} for a mapping of numbers, or for a series that is indexed by ids of `mode`; else None.

    Without `needs_numbers`, the caller takes a series whose values are ids as readily.
    """
    if isinstance(data, Mapping):
        return (
            dict(data)
            if all(isinstance(value, int | float | np.number | np.bool_) for value in data.values())
            else None
        )
    if not is_series(data) or data.index.nlevels > 1 or not _is_indexed_by_id(data, schema, mode, needs_numbers):
        return None
    if not data.index.is_unique:
        raise InputError(
            f"The series repeats the {schema.axes[mode].name} {data.index[data.index.duplicated()][0]} in its index. "
            "Give each id once, or give a table."
        )
    return dict(data.items())


def _is_indexed_by_id(series: Any, schema: Schema, mode: int, needs_numbers: bool) -> bool:
    """Return whether the ids are the index of a series, and not its values."""
    names = {folded(schema.get_column_name(mode)), folded(schema.axes[mode].name)}
    if folded(series.index.name) in names:
        return True
    if folded(series.name) in names or series.dtype.kind not in "biuf":
        return False
    if series.dtype.kind == "b" or any(
        folded(series.name) == folded(column.name or role) for role, column in schema.roles.items()
    ):
        return True
    if series.index.name is None and np.array_equal(series.index, np.arange(len(series))):
        return False
    if series.index.dtype.kind not in "iu" or series.dtype.kind not in "iu":
        return True
    # A filtered series of ids keeps its row numbers, which look like ids too.
    if not needs_numbers and mode == USER:
        return False
    if series.name is None and (needs_numbers or not series.is_unique):
        return True
    are_known = [(schema.axes[mode].indices(ids.to_numpy()) >= 0).all() for ids in (series, series.index)]
    if not needs_numbers and are_known == [True, False]:
        return False
    raise InputError(
        f"The ids of {schema.axes[mode].name} could be the index or the values of the series. "
        "Give series.to_dict() for the index, or series.tolist() for the values."
    )


def to_id_sequence(data: Any, schema: Schema, mode: int) -> Any:
    """Return the ids of `mode` in a sequence, a series or the keys of a mapping, less any that map to False."""
    if (mapping := to_id_mapping(data, schema, mode, needs_numbers=False)) is not None:
        return [id for id, value in mapping.items() if value is not False and value is not np.False_]
    return data if isinstance(data, np.ndarray) else list(data)


def align_values(values: Any, rows: Any, id_columns: list[Any], schema: Schema) -> Any:
    """Return `values` in the order of `rows`, whose ids are `id_columns`, by the labels that the values carry.

    A series is aligned with the index of a data frame. Otherwise its labels, like a mapping's keys, are ids. A
    series whose index only numbers its rows is taken in order.
    """
    if is_series(values) and _get_library(rows) == "pandas" and hasattr(rows, "index"):
        if values.index.equals(rows.index):
            return values.to_numpy()
        if values.index.names == rows.index.names:
            if not (values.index.is_unique and rows.index.isin(values.index).all()):
                raise InputError(
                    "The index of `values` lacks or repeats labels of the index of the rows. Give it the same index, "
                    "or give values.to_numpy() to take the values in order."
                )
            return values.reindex(rows.index).to_numpy()
    modes = list(range(len(id_columns)))
    if is_series(values):
        names = [folded(schema.get_column_name(mode)) for mode in modes]
        if all(folded(name) in names for name in values.index.names):
            modes = [names.index(folded(name)) for name in values.index.names]
        elif labelled_modes := _find_labelled_modes(values.index, id_columns):
            modes = labelled_modes
        elif values.index.nlevels == 1 and values.index.dtype.kind in "iu":
            return values.to_numpy()
    elif isinstance(values, Mapping):
        modes = _find_labelled_modes(values, id_columns) or modes
    else:
        return values
    by_ids = {tuple(map(id_text, key if isinstance(key, tuple) else (key,))): value for key, value in values.items()}
    if len(by_ids) < len(values):
        raise InputError("`values` repeats a label. Give each row's ids once, or give the values as a list.")
    try:
        return [by_ids[tuple(map(id_text, key))] for key in zip(*(id_columns[mode] for mode in modes), strict=True)]
    except KeyError as error:
        raise InputError(
            f"`values` has no label {error}. Label each value with its row's ids, or give the values as a list."
        ) from None


def _find_labelled_modes(labels: Collection[Any], id_columns: list[Any]) -> list[int]:
    """Return the one mode whose ids are the `labels`, unless those are the row numbers; else an empty list."""
    if any(isinstance(label, tuple) for label in labels) or set(labels) == set(range(len(labels))):
        return []
    texts = sorted(map(id_text, labels))
    modes = [mode for mode, ids in enumerate(id_columns) if sorted(id_texts(ids)) == texts]
    return modes if len(modes) == 1 and len(set(texts)) == len(texts) else []
