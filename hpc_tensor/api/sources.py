"""The sources of a coupled fit: how they are described, in Python or in a TOML file, and reading them."""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.api.data import ReadOptions, as_tensor, group_for
from hpc_tensor.errors import InputError
from hpc_tensor.io.indexed import remove_id_maps
from hpc_tensor.io.sources import is_path
from hpc_tensor.options import split_keywords
from hpc_tensor.parallel.group import Group
from hpc_tensor.schema.ids import id_array, id_texts
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.solvers.coupling.linking import Linked, every_id
from hpc_tensor.solvers.coupling.options import DATA_SETS, SourceOptions, words_of
from hpc_tensor.tensor import SparseTensor

_TEXTS, _LISTS = ("path", "name", "kind", "separator"), ("modes", "names", "share")
_KEPT = "value", "weight", "header", "decimal", "quotes", "duplicates"  # with the modes, to read more of a table
_HEAVIEST = 1e30  # of an edge or a tag, so that sums cannot overflow


class Source:
    """Data for `couple`, with its own keywords: those of `read`, and `name`, `kind`, `names`, `share`,
    `source_weight`, `penalty`, `separator`, `rank` and `no_biases`. `numbers` may also be a pair (ids, matrix).
    """

    def __init__(self, data: Any, **keywords: Any) -> None:
        self.data = data
        self.options, self.reading = split_keywords(keywords, SourceOptions, ReadOptions)


def sources_in(path: Path) -> list[Source]:
    """Return a source for each table of a TOML file. Its paths start from its own folder."""
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as TOML: {error}. Correct it.") from None
    sources = []
    for name, table in tables.items():
        if not isinstance(table, dict) or "path" not in table:
            raise InputError(f'{path}: {name} is not a source. Write [{name}], and then path = "FILE" below it.')
        try:
            for key, value in table.items():
                if not isinstance(value, str if key in _TEXTS else str | list if key in _LISTS else str | int | float):
                    raise InputError(f"{key} cannot be {value!r}. Give text in quotes.")
            sources.append(Source(path.parent / table.pop("path"), **{"name": name} | table))
        except InputError as error:
            raise InputError(f"{path}: [{name}]: {error}") from None
    return sources


def read_linked(
    source: Source,
    place: int,
    group: Group,
    threads: int,
    coding: dict[str, Any] | None = None,
    is_legacy: bool = False,
) -> Linked:
    """Read the source at this place, where 0 is the target's. Numbers take any earlier `coding`. Collective.

    With `is_legacy`, for a checkpoint of release 0.1.0, .map files are ignored.
    """
    data, own = source.data, source.options
    own = replace(own, name=own.name or (Path(data).name.partition(".")[0] if is_path(data) else f"data{place + 1}"))
    if own.kind in (None, *DATA_SETS):
        if not is_path(data) and group_for(data).n_procs != group.n_procs:
            raise InputError(f"{own.name}: is not on the target's processes. Read both with the same comm.")
        tensor = as_tensor(data, source.reading, threads, group)
        tensor = remove_id_maps(tensor) if is_legacy else tensor
        if tensor.nnz == 0:
            raise InputError(f"{tensor.source}: has no entries, so there is nothing to fit.")
        counts_rows = tensor.schema.columns and "value" not in tensor.schema.roles
        own = replace(own, kind=own.kind or ("implicit" if counts_rows else "ratings"))
        if own.kind == "full":
            tensor.check_no_missing_cells("a source of kind full")
        linked = Linked(own, [axis.name for axis in tensor.schema.axes], tensor=tensor)
    elif own.kind == "numbers":
        with group.together():
            linked = _numbers(source, own, threads, coding)
    else:
        tensor = as_tensor(data, source.reading, threads, group if is_path(data) else None)
        linked = _pairs(remove_id_maps(tensor) if is_legacy else tensor, own)
    own.check(own.kind, place == 0)
    if linked.coding:
        given = {name: getattr(source.reading, name) for name in _KEPT} | {"kind": own.kind, "separator": own.separator}
        has_headings = not any(name.removeprefix("mode").isdigit() for name in linked.mode_names)
        given["modes"] = source.reading.mode_words() or (linked.mode_names if has_headings else None)
        linked.coding["keywords"] = {name: value for name, value in given.items() if value is not None}
    if own.names is not None:
        if len(names := list(map(str, words_of(own.names)))) != len(linked.mode_names):
            raise InputError(f"{own.name}: has {len(linked.mode_names)} mode(s) and {len(names)} names. Give one each.")
        linked.mode_names = names
    return linked


def _numbers(source: Source, own: SourceOptions, threads: int, coding: dict[str, Any] | None) -> Linked:
    """Centre the columns, and give them one variance, so that their units do not matter."""
    source.reading.refuse(["value", "weight", "time", "half_life", "duplicates"], own.name, "is a table of numbers")
    if isinstance(source.data, tuple):
        try:
            names, ids, matrix = ["mode1"], np.asarray(source.data[0]), np.asarray(source.data[1], np.float64)
        except (IndexError, TypeError, ValueError) as error:
            raise InputError(f"{own.name}: is not a pair of ids and a matrix of numbers: {error}.") from None
        if matrix.ndim != 2 or not len(set(id_texts(ids))) == len(ids) == len(matrix) or not np.isfinite(matrix).all():
            raise InputError(f"{own.name}: give distinct ids, and a matrix with a row of finite numbers for each.")
    else:
        from hpc_tensor.io.feature_table import read_features

        names, ids, matrix = read_features(source.data, source.reading, threads)
    coding = coding or {"names": names[1:]} | _scales(matrix)
    if names[1:] != coding["names"] and sorted(names[1:]) == sorted(set(coding["names"])):
        matrix, names = matrix[:, list(map(names[1:].index, coding["names"]))], [names[0], *coding["names"]]
    if len(coding["varies"]) != matrix.shape[1] or (names[1:] and coding["names"] and names[1:] != coding["names"]):
        listed = f": {', '.join(coding['names'][:8])}{', ...' * (len(coding['names']) > 8)}" if coding["names"] else ""
        raise InputError(f"{own.name}: give the {len(coding['varies'])} columns of the fit{listed}.")
    matrix = (matrix[:, coding["varies"] > 0] / coding["sizes"] - coding["means"]) / coding["spreads"]
    return Linked(own, names[:1], [ids], matrix=matrix, coding=dict(coding))


def _scales(matrix: np.ndarray) -> dict[str, np.ndarray]:
    varies = (matrix != matrix[:1]).any(axis=0)
    sizes = np.abs(matrix[:, varies]).max(axis=0, initial=0)  # or squares could overflow
    scaled = matrix[:, varies] / sizes if varies.any() else np.empty((1, 0))
    spreads = scaled.std(axis=0) * np.sqrt(len(sizes))
    return {"varies": varies.astype(np.uint8), "sizes": sizes, "means": scaled.mean(axis=0), "spreads": spreads}


def _pairs(tensor: SparseTensor, own: SourceOptions) -> Linked:
    """Return a graph as it is. Damp tags that repeat, and give each id's tags a length of 1. Collective."""
    from scipy import sparse

    if len(tensor.shape) != 2:
        raise InputError(f"{tensor.source}: a source of kind {own.kind} has two columns of ids. Name those as modes.")
    share = *tensor.coords.T, tensor.values * tensor.entries.extras.get("weight", 1)
    rows, columns, values = map(np.concatenate, zip(*tensor.group.allgather(share), strict=True))
    if len(bad := values[(values < 0) | (values > _HEAVIEST)]):
        raise InputError(
            f"{tensor.source}: has the weight {bad[0]:g}. In a {own.kind} source they run from 0 to {_HEAVIEST:g}."
        )
    axes = tensor.schema.axes
    ids = [every_id(axis, tensor.source) for axis in axes]
    matrix = sparse.csr_array((values, (rows, columns)), tensor.shape)
    if own.kind == "graph":
        return Linked(own, [axis.name for axis in axes], ids, matrix=matrix)
    tags: Any = id_texts(ids[1])
    if own.separator:
        fields = [{tag.strip() for tag in field.split(own.separator)} - {""} for field in tags]
        tags, numbers = np.unique([tag for field in fields for tag in sorted(field)], return_inverse=True)
        starts = np.cumsum([0, *map(len, fields)])
        matrix = matrix @ sparse.csr_array((np.ones(len(numbers)), numbers, starts), (len(fields), len(tags)))
    matrix = matrix.log1p()
    lengths = np.sqrt((matrix * matrix).sum(axis=1))
    matrix = sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ matrix
    coding = {"tags": LabelAxis("tag", id_array(list(map(str, tags)))).to_tree()}
    return Linked(own, [axis.name for axis in axes], ids[:1], matrix=matrix, coding=coding)
