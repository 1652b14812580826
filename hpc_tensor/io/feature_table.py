"""A table with an id and a row of numbers on each line, such as embeddings; or with ids alone."""

from dataclasses import replace
from typing import Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.io.columns import Collectors, NumberColumn, Wanted
from hpc_tensor.io.containers import to_table
from hpc_tensor.io.id_column import IdColumn
from hpc_tensor.io.options import NewDataOptions
from hpc_tensor.io.sources import open_source
from hpc_tensor.io.tables import find_column, witness_of
from hpc_tensor.parallel.group import Group


def read_features(data: Any, options: NewDataOptions, n_threads: int) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the columns' names, the ids and their (n_ids, n_columns) numbers. Not collective.

    `options.modes` is the column of ids and then those of numbers. Default: the first column, and all the others.
    With no header, only the id column gets a name.
    """
    group, words = Group(), options.mode_words() or ["1"]
    if not options.modes and (indexed := to_table(data)) is not None:
        data = indexed  # a named index is the first column
    table: Any = open_source(data, replace(options, modes=words), group, n_threads)
    first, *named = (find_column(table, word) for word in words)
    positions = [column.position for column in named] or [n for n in range(table.n_columns) if n != first.position]
    point_groups = options.decimal == "comma" or table.delimiter == ";"
    kind = "number as text" if point_groups and options.decimal != "point" else "number"
    id_column, numbers = IdColumn(), {Wanted(position, kind): NumberColumn() for position in positions}
    columns: Collectors = {Wanted(first.position, "id"): id_column, **numbers}
    table.read(columns, group, n_threads)
    if id_column.length == 0 or not numbers:
        raise InputError(f"{table.source}: has no numbers. Give an id and its numbers on each line.")
    witness = witness_of(table, first.position, group)
    ids = id_column.finish(table.delimiter is None, False, witness, n_threads)
    repeated = np.ones(len(ids), bool)
    repeated[np.unique(ids.codes, return_index=True)[1]] = False
    witness.refuse(repeated, "as an earlier row does. Give each id one row.")
    values = [
        column.numbers(options.decimal, point_groups, witness_of(table, position, group), n_threads)
        for (position, _), column in numbers.items()
    ]
    names = [table.header[position] for position in positions] if table.header else []
    return [first.name or "mode1", *names], ids.distinct[ids.codes], np.stack(values, axis=1, dtype=np.float64)
