"""A model's numbers in the formats of other tools."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.io.atomic import replacing, unwritable
from hpc_tensor.io.core_exports import as_tucker, core_arrays, core_rows, form_of
from hpc_tensor.io.id_maps import remove_stale_sidecars, write_maps
from hpc_tensor.io.ordered import compressed
from hpc_tensor.io.text import COMPRESSIONS, suffix_of
from hpc_tensor.io.writing import number_lines, toolbox_header
from hpc_tensor.limits import MAX_MODES, require_memory
from hpc_tensor.models.fitted import Fitted
from hpc_tensor.schema.axes import IndexAxis
from hpc_tensor.schema.ids import Ids

FORMATS = ("csv", "tsv", "parquet", "npz", "ktensor", "splatt")
_ALIASES = {"txt": "ktensor", "tns": "ktensor", "": "splatt"}
_BLOCK_ELEMENTS = 2**20


def as_cp(model: Fitted) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the float64 weights and factors of a CP model with the same values, before any clipping.

    Each mode's biases, and then the mean, become one more component, which is 1 in the other modes.
    """
    parameters: Any = model.parameters
    weights, factors = np.array(model.weights, np.float64), [np.array(factor, np.float64) for factor in model.factors]
    if not getattr(parameters, "has_biases", False) and not getattr(parameters, "mean", 0):
        return weights, factors
    for mode, biases in enumerate(parameters.biases):
        added = np.ones((len(biases), len(factors) + 1))
        added[:, mode], added[:, -1] = biases, parameters.mean if mode == 0 else 1
        factors[mode] = np.hstack((factors[mode], added))
    return np.concatenate((weights, np.ones(len(factors) + 1))), factors


def export_format(path: Path, stated: str | None) -> str:
    suffix = "" if path.is_dir() else suffix_of(path)[1:]
    if (format := stated or _ALIASES.get(suffix, suffix)) not in FORMATS:
        raise InputError(
            f"{path}: its suffix names no format. Use .csv, .tsv, .parquet, .npz, .txt (Tensor Toolbox) or a "
            "folder (SPLATT), or give --format."
        )
    if format in ("npz", "parquet", "splatt") and path.suffix.lower() in COMPRESSIONS:
        raise InputError(f"{path}: {format} cannot be compressed. Drop the {path.suffix}.")
    return format


def _map_files(path: Path, format: str, model: Fitted) -> dict[int, Path]:
    stem = {"splatt": f"{path}/", "ktensor": f"{path}."}.get(format)
    axes = model.schema.axes if stem else ()
    return {n: Path(f"{stem}mode{n + 1}.map") for n, axis in enumerate(axes) if not isinstance(axis, IndexAxis)}


def exported_files(path: Path, format: str, model: Fitted) -> list[Path]:
    names = ["lambda", *(f"mode{mode + 1}" for mode in range(len(model.shape)))]
    numbers = [path / f"{name}.mat" for name in names] if format == "splatt" else [path]
    if form := form_of(model):
        if format == "ktensor" or (format, form.kind) == ("splatt", "tt"):
            raise InputError(
                f"{path}: the {format} format cannot hold a {form.kind} model. Use .npz, .csv or .parquet."
            )
        numbers[0] = path / "core.tns" if format == "splatt" else path
    return [*numbers, *_map_files(path, format, model).values()]


def _refuse_leftovers(folder: Path, files: list[Path]) -> None:
    """A folder may hold the user's own files too, so those of an earlier export are not ours to remove."""
    joins = [folder / "lambda.mat", folder / "core.tns"]
    names = [folder / f"mode{mode + 1}.{suffix}" for mode in range(MAX_MODES) for suffix in ("mat", "map")]
    left = [name.name for name in (*joins, *names) if name.exists() and name not in files]
    if left and any(name.exists() for name in joins):
        raise InputError(
            f"{folder}: holds another model, whose {', '.join(left)} would be left beside this one's files. "
            "Remove or move what is named, or choose another folder."
        )


def export_model(model: Fitted, path: Path, format: str) -> None:
    with ExitStack() as stack:  # no file appears until all are written
        stack.enter_context(remove_stale_sidecars(path, _map_files(path, format, model).values()))
        if format in ("csv", "tsv", "parquet"):
            return _write_table(model, path, format)
        if format == "splatt":
            _refuse_leftovers(path, exported_files(path, format, model))
        if format == "splatt" and not path.is_dir():
            try:
                path.mkdir()
            except OSError as error:
                raise unwritable(path, error) from None
            stack.push(lambda failure, *_: path.rmdir() if failure and not any(path.iterdir()) else None)
        write_maps(_map_files(path, format, model), model.schema, stack)
        opened = lambda name: stack.enter_context(stack.enter_context(replacing(name)).open("wb"))  # noqa: E731
        if format == "npz":
            return np.savez(opened(path), **_arrays(model))
        weights, factors = as_tucker(model) if form_of(model) else as_cp(model)
        if format == "splatt":
            cells = np.indices(weights.shape).reshape(weights.ndim, -1) + 1 if weights.ndim > 1 else ()
            for name, rows in zip(exported_files(path, format, model), [None, *factors], strict=False):
                lines = [number_lines([*cells, weights.ravel()], name)] if rows is None else _lines(rows, name)
                (file := opened(name)).writelines(lines)
                file.flush()
            return None
        file = opened(path)
        file.write(compressed(toolbox_header(format, model.shape, len(weights)).encode(), path))
        file.writelines(_lines(weights[None], path))
        for factor in factors:
            file.write(compressed(toolbox_header("matrix", factor.shape).encode(), path))
            file.writelines(_lines(factor, path))


def _lines(rows: np.ndarray, path: Path) -> Iterator[bytes]:
    step = _BLOCK_ELEMENTS // rows.shape[1]
    return (number_lines(rows[start : start + step].T, path) for start in range(0, len(rows), step))


def _arrays(model: Fitted) -> dict[str, Any]:
    parameters: Any = model.parameters
    arrays = core_arrays(model) | {"modes": np.array([axis.name for axis in model.schema.axes])}
    for mode, axis in enumerate(model.schema.axes):
        ids = axis.ids(np.arange(axis.size))
        if ids.dtype == object:  # fixed-width text, so that loading it needs no pickle
            require_memory(4 * len(ids) * max(map(len, ids)), f"The ids of {axis.name} in .npz", "Export to Parquet.")
        arrays |= {
            f"factor_{mode}": model.factors[mode],
            f"ids_{mode}": ids.astype(str) if ids.dtype == object else ids,
        }
    if hasattr(parameters, "biases"):
        arrays |= {f"bias_{mode}": biases for mode, biases in enumerate(parameters.biases)}
        arrays |= {name: np.array(getattr(parameters, name)) for name in ("mean", "low", "high")}
    return arrays


def _write_table(model: Fitted, path: Path, format: str) -> None:
    """Rows for the weights or core (and the mean, as the first one's bias), then one for each id of each mode."""
    from hpc_tensor.io.table_writer import table_writer

    parameters: Any = model.parameters
    biases = getattr(parameters, "biases", None)
    labels, joins = core_rows(model)
    width = max(rows.shape[1] for rows in (joins, *model.factors))
    with table_writer(path, format=format) as write:

        def write_rows(mode: str, ids: np.ndarray, rows: np.ndarray, bias: np.ndarray | None) -> None:
            names = Ids(np.array([mode], object), np.zeros(len(ids), np.uint8))
            numbers = ({} if bias is None else {"bias": bias}) | {
                f"component_{n + 1}": at for n, at in enumerate(np.pad(rows, ((0, 0), (0, width - rows.shape[1]))).T)
            }
            write({"mode": names, "id": ids, **{name: column.astype(np.float64) for name, column in numbers.items()}})

        mean = biases and np.pad([parameters.mean], (0, len(joins) - 1))
        write_rows("(model)", np.array(labels, object), joins, mean)
        for mode, axis in enumerate(model.schema.axes):
            for start in range(0, axis.size, step := _BLOCK_ELEMENTS // width + 1):
                index = np.arange(start, min(start + step, axis.size))
                ids = np.array(list(map(str, axis.ids(index).tolist())), object)
                write_rows(axis.name, ids, model.factors[mode][index], biases and biases[mode][index])
