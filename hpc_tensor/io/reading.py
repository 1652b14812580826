"""From any source to a tensor, with old events decayed and repeated cells merged where that was asked for."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from hpc_tensor.entries import Entries, index_dtype
from hpc_tensor.errors import InputError
from hpc_tensor.io.decay import apply_decay, describe_time
from hpc_tensor.io.indexed import Indexed
from hpc_tensor.io.options import ReadOptions
from hpc_tensor.io.sources import get_source_readers, is_path, open_source
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.parallel.entries import cells_together, find_repeats, merge_repeats, send_to
from hpc_tensor.parallel.group import Group
from hpc_tensor.schema.dates import duration
from hpc_tensor.schema.readings import Witness
from hpc_tensor.schema.time_outliers import refuse_distant_latest
from hpc_tensor.tensor import SparseTensor


def read_source(data: Any, options: ReadOptions, group: Group, n_threads: int) -> SparseTensor:
    """Collective."""
    found = open_source(data, options, group, n_threads)
    place: Callable[[int], str]
    if isinstance(found, SparseTensor):
        tensor, place = found, lambda _: found.source
    elif isinstance(found, Indexed):
        tensor, place = found.tensor(group, options.bases(len(found.columns))), found.where
    else:
        from hpc_tensor.io.tables import table_tensor

        tensor = table_tensor(found, options, group, n_threads)
        place = lambda row: found.cell(row, tensor.schema.columns[0].position)[0]  # noqa: E731
    if is_path(data):
        tensor.schema = tensor.schema.restrict_readers(get_source_readers(data, group))
    if options.half_life is not None:
        tensor = _decayed(tensor, options, place)
    with Threads(n_threads if options.duplicates else 1) as threads:
        if options.duplicates == "error":
            _refuse_repeats(tensor, place, threads)
        elif options.duplicates:
            tensor = merged(tensor, options.duplicates, threads)
    return tensor


def _decayed(tensor: SparseTensor, options: ReadOptions, locate_row: Callable[[int], str]) -> SparseTensor:
    if "time" not in (extras := tensor.entries.extras) or tensor.schema.half_life:
        options.refuse(["half_life"], tensor.source, "is decayed already" if "time" in extras else "has no times")
    half_life = duration(str(options.half_life))
    assert half_life is not None
    witness = Witness(describe_time(extras["time"], locate_row), tensor.group.allgather)
    refuse_distant_latest(extras["time"], half_life, witness)
    latest = max(tensor.group.allgather(float(extras["time"].max(initial=-np.inf))))
    schema = replace(tensor.schema, half_life=half_life, latest=latest)
    entries = replace(tensor.entries, extras=apply_decay(extras, schema))
    return SparseTensor.of(entries, schema, tensor.group, tensor.source, tensor.facts)


def _numbered(tensor: SparseTensor) -> tuple[Entries, np.ndarray]:
    """Return the entries with their global row numbers as an extra, and each process's first row. Collective."""
    starts = np.cumsum([0, *tensor.group.allgather(len(tensor.entries))])
    rows = np.arange(*starts[tensor.group.process :][:2])
    return replace(tensor.entries, extras=tensor.entries.extras | {"row": rows}), starts


def merged(tensor: SparseTensor, how: str, threads: Threads) -> SparseTensor:
    """Return one entry a cell, where its last entry stood in the source. Collective."""
    group = tensor.group
    entries, starts = _numbered(tensor)
    entries, n_merged = merge_repeats(entries, group, threads, how)
    if n_merged == 0 and "weight" not in entries.extras:
        entries = tensor.entries
    else:
        home = np.searchsorted(starts, entries.extras["row"], side="right") - 1
        entries = send_to(entries, home.astype(index_dtype(group.n_procs)), group, threads)
        entries = entries.take(np.argsort(entries.extras.pop("row"), kind="stable"))
    if not all(group.allgather(np.isfinite(entries.values).all())):
        raise InputError(f"{tensor.source}: repeated cells sum to more than a float64 holds. Scale the values down.")
    return SparseTensor.of(entries, tensor.schema, group, tensor.source, tensor.facts | {"duplicates": n_merged})


def _refuse_repeats(tensor: SparseTensor, place: Callable[[int], str], threads: Threads) -> None:
    entries, starts = _numbered(tensor)
    together = cells_together(entries, tensor.group, threads)
    repeats = together.extras["row"][find_repeats(together.columns)[0]]
    first = min(tensor.group.allgather(repeats.min(initial=starts[-1])))

    def describe(row: int) -> str:
        pairs = zip(tensor.schema.axes, entries.columns, strict=True)
        return f"{place(row)}: repeats the cell ({', '.join(str(axis.ids(at[row:][:1])[0]) for axis, at in pairs)})"

    Witness(describe, tensor.group.allgather).refuse(
        entries.extras["row"] == first, "and --duplicates is error. Remove the row, or choose sum, mean or last."
    )
