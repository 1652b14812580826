"""What every completion method works on: the training entries, placed, and in convenient units."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.kernels.cpu.memory import padded_width
from hpc_tensor.kernels.cpu.sorting import count_keys, look_up
from hpc_tensor.limits import require_memory
from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.models.influence import IS_EXTREME, compute_value_range, drop_extremes
from hpc_tensor.models.ratings import Ratings
from hpc_tensor.parallel.grid import parse_grid
from hpc_tensor.parallel.row_engine import CPU_METHODS
from hpc_tensor.parallel.row_placement import RowPlacement
from hpc_tensor.parallel.rows import OwnedRows
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.schema.times import TimeAxis
from hpc_tensor.solvers.completion.options import CompleteOptions
from hpc_tensor.solvers.constraints import ordered_modes
from hpc_tensor.solvers.holdout import split
from hpc_tensor.tensor import SparseTensor

FIRST_CONTEXT = ITEM + 1  # the modes from here on start as no effect
GIBBS_TENSOR_WIDTH = 4  # with contexts, the mean of a chain's predictions needs this many times its components
_NARROW = 16  # a rank below this has few components to spare
_SMALL = 10_000  # entries
_LEAST_EFFECT = 0.03
_CHUNK = 2**18


class Problem:
    """Collective. A rating is `mean + unit * (what the rows predict)`, and a stored value is `offset` more than that.

    With --reg, values and weights are as given. Otherwise values have variance 1, and weights sum to the
    effective number of entries (Σ√w)² / Σw, so that the scale of neither affects the fit. Kish's (Σw)² / Σw² would
    let a few heavy entries pass for all the data, which then supports no component.
    """

    def __init__(self, tensor: SparseTensor, options: CompleteOptions, runtime: Runtime) -> None:
        self.options, self.group, self.threads = options, runtime.group, runtime.threads
        self.shape, self.has_biases, self.dtype = tensor.shape, not options.no_biases, np.dtype(options.dtype)
        if options.solver == "sgd":
            runtime.require_cpu("--solver sgd")
        if options.linear_solver in CPU_METHODS:
            runtime.require_cpu(f"--linear-solver {options.linear_solver}")
        if options.is_constrained:
            runtime.require_cpu("A fit with --nonneg, --l1 or --ridge")
        self.schema, self.chains = tensor.schema, smoothed_modes(tensor, options)
        self.grid = _grid(tensor.shape, options, runtime)
        check_memory(tensor, options)

        self.test: SparseTensor | None = None
        if options.holdout is not None:
            tensor, self.test = split(tensor, options.holdout, options.holdout_by, options.seed, self.threads)
            self.test = drop_extremes(self.test)
        self._last_bins = {
            mode: max(self.group.allgather(int(tensor.entries.columns[mode].max(initial=0))))
            for mode in forecast_modes(tensor, options)
        }
        entries = self._in_units(self._by_activity(tensor.entries), tensor.source)
        del tensor
        probes = None if self.test is None else self._in_fitted_bins(self.test.entries.columns)
        self.placement = RowPlacement(entries, self.shape, runtime, self.dtype, self.grid, probes)
        # Σ w for each row of a mode, and for the owned rows.
        self.global_counts = [counts.astype(np.float64) for counts in self.placement.global_counts]
        if "weight" in entries.extras:
            self.global_counts = [self._row_sums(entries, mode, 0) for mode in self.modes]
        self.counts = [counts[owned] for counts, owned in zip(self.global_counts, self.placement.owned, strict=True)]
        self.total = float(self.global_counts[USER].sum())
        self._plan_start(entries)

    @property
    def modes(self) -> range:
        return range(len(self.shape))

    def owned_rows(self, mode: int, values: np.ndarray) -> OwnedRows:
        return OwnedRows(self.placement.owned[mode], values, self.shape[mode])

    def _in_fitted_bins(self, columns: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        last = self._last_bins
        return tuple(np.minimum(own, last[mode]) if mode in last else own for mode, own in enumerate(columns))

    def carry_forward(self, model: Ratings) -> None:
        """Give the bins that were held out whole the rows of the last that was fitted, as any later time gets."""
        for mode, last in self._last_bins.items():
            for arrays in filter(None, (model.factors, model.biases, model.variances)):
                arrays[mode][last + 1 : self.shape[mode]] = arrays[mode][last : last + 1]

    def _by_activity(self, entries: Entries) -> Entries:
        """Return the entries of the users that are kept, weighted by how active they are."""
        options = self.options
        if not options.activity_weights and options.keep_active is None:
            return entries
        activity = self.group.allreduce(count_keys(entries.columns[USER], self.shape[USER], self.threads))
        least, most = activity[activity > 0].min(), activity.max()
        if options.keep_active is not None:
            kept = np.zeros(len(activity), bool)
            kept[np.argsort(-activity, kind="stable")[: math.ceil(options.keep_active * np.sum(activity > 0))]] = True
            entries = entries.take(look_up(kept, entries.columns[USER], self.threads))
        if not options.activity_weights or least == most:
            return entries
        weights = look_up(((activity - least) / (most - least)).astype(self.dtype), entries.columns[USER], self.threads)
        weights *= entries.extras.get("weight", 1)
        return replace(entries, extras=entries.extras | {"weight": weights})

    def _in_units(self, entries: Entries, source: str) -> Entries:
        """Measure the values, and return the entries in the form that is fitted."""
        values, group = entries.values, self.group
        self.low, self.high = compute_value_range(entries, group)
        if IS_EXTREME in entries.extras:  # they have almost no weight, but their squares could overflow
            entries = replace(entries, values=values.clip(self.low, self.high))
        # Taken about the middle of the range and in units of it, the sums neither cancel nor overflow.
        middle = (self.low / 2 + self.high / 2) * self.has_biases
        reach = max(self.high - middle, middle - self.low) or 1.0
        sums = np.zeros(4)
        for _, chunk, weights in _chunks(entries):
            chunk = (chunk - middle) / reach
            sums += weights.sum(), np.sqrt(weights).sum(), weights @ chunk, (weights * chunk) @ chunk
        total, roots, first, second = group.allreduce(sums).tolist()
        if total == 0:
            raise InputError(f"{source}: every entry has weight zero, so there is nothing to fit. Check --weight.")
        centre = first / total * self.has_biases
        self.mean = middle + reach * centre
        deviation = reach * math.sqrt(max(second / total - centre**2, 0)) or 1.0
        if self.options.reg is not None:
            self.offset, self.unit, self.weight_unit, self.deviation = self.mean, 1.0, 1.0, deviation
            return entries
        self.offset, self.unit, self.weight_unit, self.deviation = 0.0, deviation, (total / roots) ** 2, 1.0
        scaled = np.empty(len(values), self.dtype)
        for part, chunk, _ in _chunks(entries):
            scaled[part] = (chunk - self.mean) / self.unit
        extras = {name: array / self.weight_unit for name, array in entries.extras.items() if name == "weight"}
        return Entries(entries.columns, scaled, extras)

    def _plan_start(self, entries: Entries) -> None:
        """Decide whether to search for a start, and measure what the start needs.

        With three or more modes, a fit with few components to spare often sticks in a poor local minimum. So does
        one that starts its contexts as no effect, if the data is all interaction. A small matrix can lose every
        component before the noise has been learnt.
        """
        options = self.options
        start = options.init if options.init is None or isinstance(options.init, str) else "given"
        if start == "mean":
            self.item_means = self._row_means(entries, ITEM)
        is_free = start is None and len(self.shape) > FIRST_CONTEXT
        is_narrow, is_learnt = options.rank < _NARROW, options.reg is None
        lacks_main_effects = (start == "search" or (is_free and (is_narrow or is_learnt))) and not any(
            self._has_effect(entries, mode) for mode in np.argsort(self.shape, kind="stable")
        )
        is_plain = start is None and is_learnt and options.solver in ("als", "gibbs") and not options.is_constrained
        is_small = len(self.shape) == FIRST_CONTEXT and self.placement.global_counts[USER].sum() <= _SMALL
        self.needs_two_starts = lacks_main_effects or (is_plain and is_small)
        self.needs_search = (
            start == "search"
            or self.needs_two_starts
            or (is_free and is_narrow and is_learnt and options.solver != "sgd")
        )

    def _has_effect(self, entries: Entries, mode: int) -> bool:
        """Return whether a mode's row means explain a share of the variance, beyond what chance would."""
        counts = self.global_counts[mode]
        explained = counts @ (self._row_means(entries, mode) / self.deviation) ** 2 - np.count_nonzero(counts)
        return explained > _LEAST_EFFECT * self.total

    def _row_means(self, entries: Entries, mode: int) -> np.ndarray:
        sums, counts = self._row_sums(entries, mode, 1), self.global_counts[mode]
        return np.divide(sums - counts * self.offset, counts, np.zeros(len(sums)), where=counts > 0)

    def _row_sums(self, entries: Entries, mode: int, power: int) -> np.ndarray:
        """Return Σ w value^power for every row of a mode."""
        sums = np.zeros(self.shape[mode])
        for part, values, weights in _chunks(entries):
            np.add.at(sums, entries.columns[mode][part], weights * values**power)
        return self.group.allreduce(sums)


def check_memory(tensor: SparseTensor, options: CompleteOptions) -> None:
    """Refuse a fit whose rows cannot be held. Collective."""
    group, dtype, sizes = tensor.group, np.dtype(options.dtype), " x ".join(f"{size:,}" for size in tensor.shape)
    n_copies = 2 + 5 * (options.reg is None) + (options.holdout is not None)
    if options.solver == "gibbs":  # a window, its buffer, and the model's rows and variances
        n_copies += 1 + 3 * (1 if len(tensor.shape) == FIRST_CONTEXT else GIBBS_TENSOR_WIDTH)
    # The gathered model is whole on one node; the other copies are spread.
    copies = 1 + (n_copies - 1) * group.node.n_procs / group.n_procs
    row_bytes = copies * padded_width(options.rank, dtype) * dtype.itemsize + 64 * group.node.n_procs
    chain_bytes = sum(tensor.shape[mode] for mode in smoothed_modes(tensor, options)) * 48 * (options.rank + 2) ** 2
    with group.together():
        require_memory(
            sum(tensor.shape) * row_bytes + chain_bytes * group.node.n_procs,
            f"{tensor.source}: the factors of a {sizes} tensor at rank {options.rank}",
            "Lower --rank, or read the indices as ids with --modes, which drops the unused ones.",
        )


def _chunks(entries: Entries) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield parts of the entries with their float64 values and weights."""
    weights = entries.extras.get("weight", np.broadcast_to(1.0, len(entries)))
    for start in range(0, len(entries), _CHUNK):
        part = slice(start, start + _CHUNK)
        yield part, entries.values[part].astype(np.float64), weights[part].astype(np.float64)


def forecast_modes(tensor: SparseTensor, options: CompleteOptions) -> list[int]:
    """Return the modes whose last bins the holdout may leave with no entries."""
    timelines = (m for m, axis in enumerate(tensor.schema.axes) if isinstance(axis, TimeAxis) and axis.order == "line")
    return list(timelines) if options.holdout_by == "time" else []


def smoothed_modes(tensor: SparseTensor, options: CompleteOptions) -> dict[int, bool]:
    """Return the modes to smooth, and for each whether its last bin neighbours its first."""
    chains = ordered_modes(options.smooth, tensor.schema)
    if options.solver == "sgd" and min(chains, default=FIRST_CONTEXT) < FIRST_CONTEXT:
        raise InputError("--smooth: SGD smooths only the third mode and later ones. Use --solver als.")
    return chains


def _grid(shape: tuple[int, ...], options: CompleteOptions, runtime: Runtime) -> tuple[int, ...] | None:
    """Return the modulo grid, or None to place by row."""
    given, n_procs, rest = runtime.options.grid, runtime.group.n_procs, (1,) * (len(shape) - 2)
    if given is None:
        if options.solver != "sgd" and options.partition != "modulo":
            return None
        # The rows of the mode that is not dealt out are summed across processes, so let it be the shorter.
        return (n_procs, 1, *rest) if options.solver == "sgd" or shape[USER] >= shape[ITEM] else (1, n_procs, *rest)
    if options.solver == "sgd" or options.partition == "rows":
        raise InputError("--grid shapes --partition modulo, which this fit does not use. Leave --grid out.")
    is_pair = (given.lower().count("x") if isinstance(given, str) else np.size(given) - 1) == 1
    return (*parse_grid(given, 2, n_procs), *rest) if is_pair else parse_grid(given, len(shape), n_procs)
