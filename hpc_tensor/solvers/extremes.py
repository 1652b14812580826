"""Preparing ratings for a fit: bounding the influence of extreme values and weights, and checking the scale."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.io.decay import remove_decay
from hpc_tensor.kernels.cpu.sorting import count_keys
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.limits import MAX_VALUE
from hpc_tensor.models.influence import (
    EXTREME,
    IS_EXTREME,
    SUSPECT,
    Margin,
    Tails,
    compute_max_weight,
    compute_value_range,
    find_extremes,
    measure_tails,
    reduce_weights,
)
from hpc_tensor.options import Options, option
from hpc_tensor.order_statistics import OrderStatistics
from hpc_tensor.parallel.group import Group
from hpc_tensor.solvers.completion.pilot import compute_pilot_residuals
from hpc_tensor.solvers.legacy_extremes import find_legacy_extremes
from hpc_tensor.tensor import SparseTensor

_EXAMPLE_COUNT = 3
_MIN_SUSPECT_VARIANCE = 0.005  # the share of the variance that suspects must hold to be worth a pilot fit
_MAX_PILOT_FITS = 3
_MAX_PILOT_TAIL_INDEX = 0.4  # in a longer tail, large residuals are the rule
# In units of the bulk's width:
_MAX_SUSPECT_DEPARTURE = 10
_MIN_RESIDUAL = 0.1
_MAX_NOISE = 0.7  # the width of the residuals' bulk, above which they tell no more than the values do


@dataclass(frozen=True, kw_only=True)
class ExtremeOptions(Options):
    keep_extremes: bool = option(False, "Give extreme ratings and weights their full influence, in updates too.")


def bound_influence(
    tensor: SparseTensor, options: ExtremeOptions, threads: int | None = None, is_legacy: bool = False
) -> SparseTensor:
    """Return the tensor with all its entries, bounded weights, and facts about what was bounded. Collective.

    With `is_legacy`, for a fit that resumes a checkpoint of release 0.1.0, return the entries that it fitted.
    """
    if options.keep_extremes:
        tensor = _add_facts(tensor, tensor.entries, {"keep_extremes": True})
    elif is_legacy:
        tensor = _apply_legacy_rule(tensor, threads)
    else:
        tensor = _bound_values(_cap_weights(tensor), threads)
    low, high = compute_value_range(tensor.entries, tensor.group)
    if (largest := max(-low, high)) and not 1 / MAX_VALUE <= largest <= MAX_VALUE:
        raise InputError(
            f"{tensor.source}: its values reach a size of {largest:g}, but for ratings that must be from "
            f"{1 / MAX_VALUE:g} to {MAX_VALUE:g}. Scale them {'up' if largest < 1 else 'down'}."
        )
    if low == high == 1:
        notice = "Every value is 1, so every prediction is too. Name the ratings with --value, or use `implicit`."
        return _add_facts(tensor, tensor.entries, {}, notice)
    return tensor


def _add_facts(tensor: SparseTensor, entries: Entries, facts: dict[str, Any], *notices: str) -> SparseTensor:
    facts = tensor.facts | facts | {"notices": [*tensor.facts.get("notices", ()), *notices]}
    return SparseTensor.of(entries, tensor.schema, tensor.group, tensor.source, facts)


def _apply_legacy_rule(tensor: SparseTensor, threads: int | None) -> SparseTensor:
    is_dropped, bounded = find_legacy_extremes(tensor), _bound_values(_cap_weights(tensor), threads)
    dropped_count = sum(tensor.group.allgather(int(is_dropped.sum())))
    if dropped_count == 0 and bounded.facts.keys().isdisjoint({"extreme_values", "capped_weights"}):
        return bounded
    notice = (
        f"The checkpoint is of release 0.1.0, so this fit keeps its rule: {dropped_count:,} extreme value(s) are left "
        "out, and all other values and weights count in full. Give --checkpoint a new directory for a bounded fit."
    )
    return _add_facts(tensor, tensor.entries.take(~is_dropped), {}, notice)


def _cap_weights(tensor: SparseTensor) -> SparseTensor:
    """Cap the weights as they were before decay, since the newest events are meant to outweigh the others."""
    entries, group = tensor.entries, tensor.group
    if (weights := remove_decay(entries.extras, tensor.schema).get("weight")) is None:
        return tensor
    max_weight = compute_max_weight(weights, group)
    is_capped = weights > max_weight
    if (capped_count := sum(group.allgather(int(is_capped.sum())))) == 0:
        return _add_facts(tensor, entries, {"max_weight": max_weight})
    capped = entries.extras["weight"].astype(np.float64)
    capped[is_capped] *= max_weight / weights[is_capped]
    notice = (
        f"{capped_count:,} weight(s) far above the others count as {max_weight:g}: "
        f"{_describe_largest(tensor, weights, is_capped)}. --keep-extremes fits them as given."
    )
    entries = replace(entries, extras=entries.extras | {"weight": capped})
    return _add_facts(tensor, entries, {"max_weight": max_weight, "capped_weights": capped_count}, notice)


def _measure_tails(numbers: np.ndarray, group: Group) -> Tails | None:
    return measure_tails(OrderStatistics([np.sort(numbers)], group.allgather))


def _find_outside(tensor: SparseTensor, numbers: np.ndarray, tails: Tails | None, margin: Margin) -> np.ndarray:
    """Return the mask of the entries whose `numbers` exceed a margin, and which no row explains."""
    if tails is None or (fences := tails.compute_fences(margin)) is None:
        return np.zeros(len(numbers), bool)
    columns, group = tensor.entries.columns, tensor.group

    def count_rows(mode: int) -> np.ndarray:
        return group.allreduce(count_keys(columns[mode], tensor.shape[mode], Threads(1)))

    return find_extremes(columns, numbers, fences, count_rows, group)


def _mark_extremes(tensor: SparseTensor, is_extreme: np.ndarray, tails: Tails) -> SparseTensor:
    entries = tensor.entries
    weights = reduce_weights(entries.extras.get("weight"), entries.values, is_extreme, tails)
    return _add_facts(tensor, replace(entries, extras=entries.extras | {"weight": weights, IS_EXTREME: is_extreme}), {})


def _confirm_suspects(tensor: SparseTensor, is_extreme: np.ndarray, tails: Tails, threads: int | None) -> np.ndarray:
    """Return `is_extreme` with the entries that a fit without the suspects misses by an extreme residual.

    Where the noise is small beside the range, as with measurements, a 0 or a 7 among values of 1 to 5 ruins a fit
    although the values alone cannot tell it from the end of a tail.
    """
    values, group = tensor.entries.values, tensor.group
    if tails.tail_index > _MAX_PILOT_TAIL_INDEX:
        return is_extreme
    is_suspect = _find_outside(tensor, values, tails, SUSPECT)
    if not any(group.allgather(bool(is_suspect.any()))):
        return is_extreme
    # An extreme value near the bulk is a sign of other errors nearer still. A distant one says nothing of them.
    departures = (tensor.values - tails.median) / tails.bulk_width
    departures[np.abs(departures) > _MAX_SUSPECT_DEPARTURE] = 0
    squares = group.allreduce(np.array([np.sum(departures[is_suspect] ** 2), np.sum(departures**2)]))
    if squares[0] <= _MIN_SUSPECT_VARIANCE * squares[1]:
        return is_extreme
    # A prediction that has most of a value's departure from the median confirms the value.
    min_residuals = tails.bulk_width * np.maximum(_MIN_RESIDUAL, np.abs(departures) / 4)
    for _ in range(_MAX_PILOT_FITS):
        pilot = _mark_extremes(tensor, is_extreme | is_suspect, tails)
        residuals = np.where(is_extreme, 0.0, compute_pilot_residuals(pilot, threads))
        residual_tails = _measure_tails(residuals[~is_extreme], group)
        if residual_tails is None or residual_tails.bulk_width > _MAX_NOISE * tails.bulk_width:
            return is_extreme
        is_missed = _find_outside(tensor, residuals, residual_tails, EXTREME) & (np.abs(residuals) > min_residuals)
        is_suspect, has_new = is_missed, (is_missed & ~is_suspect).any()
        if not any(group.allgather(bool(has_new))):
            break
    return is_extreme | is_suspect


def _bound_values(tensor: SparseTensor, threads: int | None) -> SparseTensor:
    values, group = tensor.entries.values, tensor.group
    if (tails := _measure_tails(values, group)) is None:
        return tensor
    is_extreme = _confirm_suspects(tensor, _find_outside(tensor, values, tails, EXTREME), tails, threads)
    if (extreme_count := sum(group.allgather(int(is_extreme.sum())))) == 0:
        return tensor
    entries = _mark_extremes(tensor, is_extreme, tails).entries
    low, high = compute_value_range(entries, group)
    notice = (
        f"{extreme_count:,} value(s) are far out of line with the others, which range from {low:g} to {high:g}: "
        f"{_describe_largest(tensor, entries.values, is_extreme)}. They stay among the events, with almost no weight. "
        "Correct them, or give --keep-extremes."
    )
    return _add_facts(tensor, entries, {"extreme_values": extreme_count}, notice)


def _describe_largest(tensor: SparseTensor, numbers: np.ndarray, mask: np.ndarray) -> str:
    """Return the `numbers` of largest magnitude within `mask`, each with the ids of its entry. Collective."""
    indices = np.flatnonzero(mask)
    indices = indices[np.argsort(-np.abs(numbers[indices]), kind="stable")[: _EXAMPLE_COUNT + 1]]
    *cells, numbers = (
        np.concatenate(tensor.group.allgather(own[indices])) for own in (*tensor.entries.columns, numbers)
    )
    ids = [axis.ids(column) for axis, column in zip(tensor.schema.axes, cells, strict=True)]
    examples = [
        f"{numbers[index]:g} at {', '.join(str(own[index]) for own in ids)}"
        for index in np.argsort(-np.abs(numbers), kind="stable")[:_EXAMPLE_COUNT]
    ]
    return "; ".join(examples + ["and more"] * (len(numbers) > _EXAMPLE_COUNT))
