"""What a data set is like, before anything is fitted."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpc_tensor.api.converting import ThreadOptions
from hpc_tensor.api.data import ReadOptions, as_tensor
from hpc_tensor.entries import index_dtype
from hpc_tensor.errors import InputError
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.limits import MAX_RANK, memory_bytes
from hpc_tensor.notices import issue_notices
from hpc_tensor.options import FitOptions, Options, option, split_keywords
from hpc_tensor.parallel.entries import merge_repeats
from hpc_tensor.parallel.group import Group
from hpc_tensor.schema.axes import Axis
from hpc_tensor.schema.labels import LabelAxis

_BLOCK = 2**18
_INTERPRETER_BYTES = 200e6  # Python, NumPy and Numba


@dataclass(frozen=True, kw_only=True)
class InfoOptions(Options):
    rank: int = option(FitOptions.rank, "Rank of the fit whose memory is estimated.", low=1, high=MAX_RANK)


def info(data: Any, **options: Any) -> dict[str, Any]:
    """Return the shape, `nnz`, norm, value range, each mode's skew and a fit's memory. Collective.

    Repeated cells are summed first, as a decomposition would, unless `duplicates` says otherwise.
    """
    sizing, reading, running = split_keywords(options, InfoOptions, ReadOptions, ThreadOptions)
    tensor = as_tensor(data, reading, running.threads)
    group, facts, shape = tensor.group, tensor.facts, tensor.shape
    if tensor.nnz == 0:
        raise InputError(f"{tensor.source}: has no entries, so there is nothing to describe.")
    ranges = group.allgather((tensor.entries.values.min(initial=np.inf), tensor.entries.values.max(initial=-np.inf)))
    entries, n_merged = merge_repeats(tensor.entries, group, Threads())
    n_cells, n_zeros = tensor.nnz - n_merged, sum(group.allgather(int(np.count_nonzero(entries.values == 0))))
    is_rated = any(isinstance(axis, LabelAxis) for axis in tensor.schema.axes)  # then a 0 is somebody's rating
    if not math.isfinite(norm := _norm(entries.values, group)):
        raise InputError(f"{tensor.source}: its norm is more than a float64 holds. Scale the values down.")
    entry_bytes = sum(index_dtype(size).itemsize for size in shape) + entries.values.itemsize
    # The entries as read, their compressed sorted copies, and the factors with their workspace: fitted to real peaks.
    fit_bytes = _INTERPRETER_BYTES + (1 + len(shape) / 2) * tensor.nnz * entry_bytes + 12 * sum(shape) * sizing.rank
    notices = list(facts.get("notices", ()))
    if fit_bytes > group.broadcast(memory_bytes()):
        notices.append(f"A fit at rank {sizing.rank} needs more memory than one such node has.")
    issue_notices(notices)
    return {
        "shape": list(shape),
        "nnz": n_cells if is_rated or tensor.has_missing_cells else n_cells - n_zeros,
        "norm": norm,
        "density": n_cells / math.prod(shape),
        "lowest_value": float(min(low for low, _ in ranges)),
        "highest_value": float(max(high for _, high in ranges)),
        "stored_zeros": n_zeros,
        **facts,
        "duplicates": n_merged + facts.get("duplicates", 0),
        "fit_memory": {"rank": sizing.rank, "gigabytes": round(fit_bytes / 1e9, 2)},
        "modes": [_skew(axis, column, group) for axis, column in zip(tensor.schema.axes, entries.columns, strict=True)],
        "notices": notices,
    }


def _norm(values: np.ndarray, group: Group) -> float:
    unit = max(group.allgather(float(max(values.max(initial=0), -values.min(initial=0))))) or 1.0
    blocks = (values[start : start + _BLOCK].astype(np.float64) / unit for start in range(0, len(values), _BLOCK))
    return unit * math.sqrt(sum(group.allgather(sum(float(np.square(block).sum()) for block in blocks))))


def _skew(axis: Axis, column: np.ndarray, group: Group) -> dict[str, Any]:
    """Count each slice's entries, in memory that does not grow with a mode that is mostly empty. Collective."""
    if axis.size <= sum(group.allgather(len(column))):
        counts = np.zeros(axis.size, np.int64)
        for start in range(0, len(column), step := max(_BLOCK, axis.size)):
            counts += np.bincount(column[start : start + step].astype(np.int64), minlength=axis.size)
        counts = group.allreduce(counts)
    else:
        indices, tallies = zip(*group.allgather(np.unique(column, return_counts=True)), strict=True)
        counts = np.bincount(np.unique(np.concatenate(indices), return_inverse=True)[1], np.concatenate(tallies))
    counts = np.sort(counts[counts > 0])
    return {
        "name": axis.name,
        "size": axis.size,
        "empty": axis.size - len(counts),
        "median_entries": int(counts[len(counts) // 2]),
        "most_entries": int(counts[-1]),
        "skew": float(counts[-1] / counts.mean()),
    }
