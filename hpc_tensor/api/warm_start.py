"""Turning an `init` that has ids into factors whose modes and rows match the data's."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.api.model import Model, load
from hpc_tensor.errors import InputError
from hpc_tensor.limits import require_memory
from hpc_tensor.models.cp import checked_factors
from hpc_tensor.schema.axes import UNKNOWN, Axis, IndexAxis
from hpc_tensor.schema.ids import id_texts
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.schema.matching import MissingMode, match_modes, rebase_indices
from hpc_tensor.schema.schema import Schema
from hpc_tensor.schema.times import TimeAxis
from hpc_tensor.tensor import SparseTensor

_NEW_ROW_SPREAD = 0.1  # of a column's standard deviation, so that new rows disturb the matched ones little


@dataclass(frozen=True)
class WarmStart:
    """Factors, and the schema that says which mode and id each row belongs to."""

    factors: list[np.ndarray]
    schema: Schema
    source: str
    is_tensor_train: bool = False  # whose cores cannot be reordered

    def align_factors(self, tensor: SparseTensor, seed: int) -> list[np.ndarray]:
        """Return one factor for each mode of `tensor`. Rows of absent ids are dropped, and new ids get random rows."""
        axes, modes = tensor.schema.axes, range(len(tensor.shape))
        if len(self.factors) != len(axes):
            raise InputError(
                f"{self.source}: has {len(self.factors)} modes, but {tensor.source} has {len(axes)}. "
                "Start from a model of the same modes."
            )
        try:
            matches = match_modes(self.schema.axes, axes, modes, (), self.source)
        except MissingMode as error:
            raise InputError(f"{error} Rename the columns of {tensor.source}, or leave --init out.") from None
        if len(set(matches.values())) < len(axes) or (self.is_tensor_train and list(matches.values()) != list(modes)):
            names = ",".join(axis.name for axis in self.schema.axes)
            raise InputError(f"{self.source}: can start only a fit of its own modes. Give --modes {names}.")
        widths = [self.factors[matches[mode]].shape[1] for mode in modes]
        needed_bytes = sum(size * (8 * width + 32) for size, width in zip(tensor.shape, widths, strict=True))
        require_memory(needed_bytes, f"{tensor.source}: the factors of --init", "Read the indices as ids with --modes.")
        rows = [self._match_rows(self.schema.axes[matches[mode]], axes[mode], tensor.schema) for mode in modes]
        if all((indices == UNKNOWN).all() for indices in rows):
            raise InputError(
                f"{self.source}: has no id in common with {tensor.source}. Check the columns, or leave --init out."
            )
        return [_take_rows(self.factors[matches[mode]], rows[mode], [seed, mode]) for mode in modes]

    def _match_rows(self, start_axis: Axis, axis: Axis, schema: Schema) -> np.ndarray:
        """Return the row of the start for each index of `axis`, or UNKNOWN."""
        indices = np.arange(axis.size)
        # The rows of an array, or of a format that fixes its index base, have no other id than their order.
        is_start_ordinal = isinstance(start_axis, IndexAxis) and not self.schema.base_is_guessed
        is_ordinal = isinstance(axis, IndexAxis) and not schema.base_is_guessed
        if (is_start_ordinal or is_ordinal) and start_axis.size == axis.size:
            return indices
        ids = axis.ids(indices)
        if isinstance(axis, IndexAxis) and isinstance(start_axis, IndexAxis):
            return start_axis.indices(
                rebase_indices(ids, axis.base if is_start_ordinal or is_ordinal else None, start_axis)
            )
        if isinstance(axis, TimeAxis) and isinstance(start_axis, TimeAxis) and axis.order == start_axis.order == "line":
            return replace(start_axis, spelling=None).indices(id_texts(ids))  # a new bin starts as the nearest one
        labels = (
            start_axis
            if isinstance(start_axis, LabelAxis)
            else LabelAxis(start_axis.name, start_axis.ids(np.arange(start_axis.size)))
        )
        return labels.indices(ids)


def _take_rows(factor: np.ndarray, rows: np.ndarray, seed: list[int]) -> np.ndarray:
    """Return `factor[rows]`, with a random row about the factor's mean for each UNKNOWN."""
    aligned, is_new = factor[rows], rows == UNKNOWN
    if is_new.any():
        spread = factor.std(axis=0) * (1.0 if is_new.all() else _NEW_ROW_SPREAD)
        drawn = np.random.default_rng(seed).normal(factor.mean(axis=0), spread, aligned[is_new].shape)
        aligned[is_new] = np.abs(drawn) if factor.min() >= 0 else drawn
    return aligned


def load_warm_start(options: Any) -> tuple[Any, WarmStart | None]:
    """Return options whose `init` has become factors, and the warm start if those factors have ids.

    A model or its file has ids, and so have pandas data frames that are indexed by id.
    """
    start: Any = getattr(options, "init", None)
    source = "--init"
    if isinstance(start, Path) or (isinstance(start, str) and start.endswith((".h5", ".hdf5"))):
        source, start = str(start), load(start)
    if isinstance(start, Model):
        factors = start.factors
        # With contexts, the mean of a chain has more components than its --rank.
        if start.summary.get("solver") == "gibbs" and options.rank in range(start.summary["rank"], start.rank):
            factors = _keep_largest_components(factors, options.rank)
        return replace(options, init=factors), WarmStart(factors, start.schema, source, start.form.kind == "tt")
    if isinstance(start, list | tuple) and any(
        hasattr(frame, "columns") and hasattr(frame, "index") for frame in start
    ):
        factors = [checked_factors([frame], (len(frame),))[0].astype(np.float64) for frame in start]
        schema = Schema(tuple(_get_frame_axis(frame, mode, start) for mode, frame in enumerate(start)))
        return replace(options, init=factors), WarmStart(factors, schema, source)
    return replace(options, init=start.factors) if hasattr(start, "factors") else options, None


def _keep_largest_components(factors: list[np.ndarray], rank: int) -> list[np.ndarray]:
    norms = np.prod([np.linalg.norm(factor, axis=0) for factor in factors], axis=0)
    kept = np.argsort(-norms, kind="stable")[:rank]
    return [factor[:, kept] for factor in factors]


def _get_frame_axis(frame: Any, mode: int, frames: Any) -> Axis:
    """Return the axis of a factor's index. Index names are mode names only if every factor has one."""
    is_named = all(getattr(getattr(other, "index", None), "name", None) for other in frames)
    name = str(frame.index.name) if is_named else f"mode{mode + 1}"
    if not hasattr(frame, "columns") or (
        frame.index.name is None and np.array_equal(frame.index, np.arange(len(frame)))
    ):
        return IndexAxis(name, len(frame))
    if not frame.index.is_unique:
        raise InputError(f"--init: the index of factor {mode} repeats an id. Give each id one row.")
    return LabelAxis(name, np.array(id_texts(frame.index), object))
