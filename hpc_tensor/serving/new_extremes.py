"""Extreme values and weights among new events, judged together with the events that a rating model has."""

from dataclasses import replace

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.limits import MAX_VALUE
from hpc_tensor.models.events import USER
from hpc_tensor.models.influence import (
    EXTREME,
    IS_EXTREME,
    compute_max_weight,
    find_extremes,
    measure_tails,
    reduce_weights,
)
from hpc_tensor.models.protocols import lengthened
from hpc_tensor.models.ratings import Ratings
from hpc_tensor.order_statistics import OrderStatistics
from hpc_tensor.parallel.group import Group
from hpc_tensor.serving.event_log import EventLog

_RESORT_GROWTH = 1.05  # the stored values are sorted again once their number has grown by this factor


class InfluenceBounds:
    def __init__(self, model: Ratings, log: EventLog, max_weight: float) -> None:
        """`max_weight` is the cap of the model's fit."""
        self._model, self._log, self._max_weight, self._sorted_values = model, log, max_weight, np.empty(0)

    def cap_weights(self, extras: dict[str, np.ndarray], notices: list[str]) -> dict[str, np.ndarray]:
        """Return the extras of new events, before decay, with capped weights. Append any notice to `notices`."""
        weights = extras.get("weight")
        if weights is None or not self._max_weight < weights.max(initial=0) <= MAX_VALUE:
            return extras
        max_weight = max(self._max_weight, compute_max_weight(weights, Group(), int(self._log.counts(USER).sum())))
        if capped_count := np.count_nonzero(weights > max_weight):
            notices.append(f"{capped_count:,} new weight(s) far above the model's others count as {max_weight:g}.")
        return extras | {"weight": np.minimum(weights, max_weight)}

    def bound_values(self, entries: Entries) -> Entries:
        """Return the entries, with reduced weights and the `IS_EXTREME` extra if any is extreme."""
        values = entries.values
        is_outside = (values < self._model.low) | (values > self._model.high)
        if not is_outside.any():
            return entries
        tails = measure_tails(OrderStatistics([self._sort_stored_values(), np.sort(values)], Group().allgather))
        if tails is None or (fences := tails.compute_fences(EXTREME)) is None:
            return entries
        columns = [column + 1 for column in entries.columns]  # row 0 is UNKNOWN

        def count_rows(mode: int) -> np.ndarray:
            stored = np.r_[0, self._log.counts(mode)]
            added = np.bincount(columns[mode], minlength=len(stored))
            return added + lengthened(stored, len(added))

        if not (is_extreme := is_outside & find_extremes(columns, values, fences, count_rows, Group())).any():
            return entries
        weights = reduce_weights(entries.extras.get("weight"), values, is_extreme, tails)
        return replace(entries, extras=entries.extras | {"weight": weights, IS_EXTREME: is_extreme})

    def _sort_stored_values(self) -> np.ndarray:
        parts = [self._log.events["settled"]["values"], self._log.events["recent"]["values"]]
        if sum(map(len, parts)) > _RESORT_GROWTH * len(self._sorted_values):
            self._sorted_values = np.sort(np.concatenate(parts))
        return self._sorted_values


def describe_new_extremes(entries: Entries) -> list[str]:
    """Return the notice, if any, for admitted entries."""
    if IS_EXTREME not in entries.extras:
        return []
    values = entries.values[entries.extras[IS_EXTREME]]
    return [
        f"{len(values):,} new value(s), such as {values[0]:g}, lie far outside the model's range. They count as "
        "events, with almost no weight. Correct them, or fit with --keep-extremes."
    ]
