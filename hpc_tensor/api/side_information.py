"""Giving ids a row from tags or numbers that came after a coupled fit."""

from dataclasses import replace
from typing import Any

import numpy as np

from hpc_tensor.api.data import NewDataOptions
from hpc_tensor.api.sources import Source, read_linked
from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.io.sources import get_source_readers, is_path
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.limits import require_memory
from hpc_tensor.parallel.group import Group
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.schema.matching import find_mode
from hpc_tensor.tensor import SparseTensor


def describe(model: Any, data: Any, name: str, reading: NewDataOptions, threads: Threads) -> dict[str, Any]:
    """Learn, in place, more rows of the table that the fit knew as `name`. Not collective.

    An id that the table has described already is skipped, so the whole table may be given again.
    """
    table = _table(model.parameters, name)
    mode, coding = table["mode"], table["coding"]
    is_read = isinstance(data, SparseTensor)
    keywords = {key: value for key, value in coding["keywords"].items() if key in ("kind", "separator") or not is_read}
    keywords |= {key: value for key, value in reading.keywords().items() if value is not None}
    if is_read and len(data.shape) == 2 and find_mode(data.schema.axes, model.schema.axes[mode]) == 1:
        data = _transpose_pairs(data)
    source = Source(data, **keywords, name=str(data) if is_path(data) else name)
    linked = read_linked(source, 1, Group(), threads.count, coding)
    loadings, axes = table["loadings"], list(model.schema.axes)
    if "tags" in coding:  # a tag that the fit did not see says nothing
        known = LabelAxis.from_tree(coding["tags"]).indices(LabelAxis.from_tree(linked.coding["tags"]).labels)
        loadings = loadings[known] * (known >= 0)[:, None]
    axes[mode] = axes[mode].extended(linked.ids[0])
    schema, index = replace(model.schema, axes=tuple(axes)), axes[mode].indices(linked.ids[0])
    needed_bytes = sum(schema.shape) * (loadings.shape[1] + 3) * 32
    require_memory(needed_bytes, f"A model of shape {schema.shape}", "Check the largest ids.")
    shifts = linked.matrix @ loadings
    if not np.abs(shifts).max(initial=0) <= 1e6 * np.abs(table["loadings"]).max(initial=0):
        raise InputError(f"{linked.options.name}: its numbers are far beyond those of the fit. Check their units.")

    n_added = schema.shape[mode] - model.shape[mode]
    model.parameters.grow(schema.shape, Entries(tuple(np.empty((len(axes), 0), np.int64)), np.empty(0)))
    described = model.parameters.describe(table, index, shifts)
    model.schema = schema.restrict_readers(get_source_readers(data, Group()))
    model.summary |= {"shape": list(schema.shape)}
    vars(model).pop("served", None)
    has_events = model.served.log.counts(mode)[described] > 0
    model.parameters.rest_at_anchors(mode, described[~has_events])
    model.served.solve_rows(mode, np.sort(described[has_events]), threads)
    counts = {"described": len(described), "skipped": len(index) - len(described)}
    return counts | {"added": {axes[mode].name: n_added}, "shape": list(schema.shape)}


def _transpose_pairs(tensor: SparseTensor) -> SparseTensor:
    """Return a tensor of (tag, id) pairs as one of (id, tag) pairs."""
    entries = replace(tensor.entries, columns=tensor.entries.columns[::-1])
    schema = replace(tensor.schema, axes=tensor.schema.axes[::-1], columns=tensor.schema.columns[::-1])
    return SparseTensor.of(entries, schema, tensor.group, tensor.source, tensor.facts)


def _table(parameters: Any, name: str) -> dict[str, Any]:
    tables = {table["name"]: table for table in getattr(parameters, "tables", ())}
    if name in tables:
        return tables[name]
    if tables:
        raise InputError(f"--source is {name!r}, but the model uses no such table. Choose one of {', '.join(tables)}.")
    raise InputError(
        "--source needs a ratings or implicit model from `couple` that uses a table of tags or numbers. "
        "This one has none, or its fit turned them off. Leave the option out to add events."
    )
