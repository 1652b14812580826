"""Decaying what a model has learnt, when later events arrive under a half-life."""

from dataclasses import replace
from typing import Any

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.io.decay import MIN_DECAY
from hpc_tensor.models.events import as_entries, as_table


def scale_event_weights(events: Entries, factor: float, sums_repeats: bool) -> Entries:
    """Return stored events with `factor` times their weights, which are part of the values where repeats are summed."""
    if factor == 1:
        return events
    if sums_repeats:
        values = events.values.astype(float)
        return replace(events, values=np.maximum(values * factor, np.minimum(values, MIN_DECAY)))
    return replace(events, extras=events.extras | {"weight": events.extras["weight"].astype(float) * factor})


def decay_stored_events(model: Any, factor: float) -> None:
    """Multiply the weight of every event of a model by `factor`, in place. Any `Served` of it is then out of date."""
    for name in "settled", "recent":
        model.events[name] = as_table(scale_event_weights(as_entries(model.events[name]), factor, model.sums_repeats))
