"""The one rule of `--half-life`: an event's weight halves for each half-life by which it precedes the newest."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hpc_tensor.schema.readings import Witness
from hpc_tensor.schema.schema import Schema
from hpc_tensor.schema.time_outliers import refuse_distant_new_times
from hpc_tensor.tensor import SparseTensor

Extras = dict[str, np.ndarray]

# Making a later event the newest rescales all of a model's events, so it waits for this many half-lives. Until then
# new events weigh up to 4% over 1, and the ratios of all weights are exact.
_MAX_LAG_HALF_LIVES = 1 / 16
# Implicit feedback fits a vanishing value as no event, which would leave a user of old events with no row.
MIN_DECAY = 2.0**-64


def compute_decay(seconds: np.ndarray | float, schema: Schema) -> np.ndarray:
    """Return the weight of events at these Unix times, beside one at `schema.latest`."""
    assert schema.half_life is not None and schema.latest is not None
    return np.exp2(np.minimum((seconds - schema.latest) / schema.half_life, _MAX_LAG_HALF_LIVES))


def apply_decay(extras: Extras, schema: Schema) -> Extras:
    """Return `extras` with decayed weights, if the schema has a half-life and the events have times."""
    if schema.half_life is None or "time" not in extras:
        return extras
    return extras | {"weight": compute_decay(extras["time"], schema) * extras.get("weight", 1)}


def remove_decay(extras: Extras, schema: Schema) -> Extras:
    """Reverse `apply_decay`. A weight that has underflowed stays 0."""
    if schema.half_life is None or "time" not in extras:
        return extras
    if "weight" not in schema.roles:
        return {"time": extras["time"]}
    decay = compute_decay(extras["time"], schema)
    return extras | {"weight": np.divide(extras["weight"], decay, out=np.zeros(len(decay)), where=decay > 0)}


def limit_decay(extras: Extras, schema: Schema) -> Extras:
    """Return decayed `extras` in which no weight has decayed by more than `MIN_DECAY`."""
    if schema.half_life is None or "time" not in extras:
        return extras
    decay = compute_decay(extras["time"], schema)
    if not (is_old := decay < MIN_DECAY).any():
        return extras
    # Where the decay has underflowed, a given weight cannot be recovered, and counts as 1.
    is_lost = decay < np.finfo(extras["weight"].dtype).tiny
    given = np.where(is_lost, 1.0, remove_decay(extras, schema).get("weight", 1.0))
    return extras | {"weight": np.where(is_old, MIN_DECAY * given, extras["weight"])}


def compute_mean_weight(tensor: SparseTensor) -> float:
    """Return the mean of a tensor's weight column before decay, in which recent events count most. Collective."""
    extras, schema = tensor.entries.extras, tensor.schema
    decay = compute_decay(extras["time"], schema).sum() if schema.half_life else len(tensor.entries)
    weight_sum, decay_sum = tensor.group.allreduce(np.array([extras["weight"].sum(dtype=float), decay], float))
    return float(weight_sum / decay_sum)


def describe_time(seconds: np.ndarray, locate: Callable[[int], str]) -> Callable[[int], str]:
    """Return the `Witness.describe` for the event times `seconds`, given the `file:line` of each row."""
    return lambda row: f"{locate(row)}: holds the time {np.datetime64(int(seconds[row]), 's')}"


def weigh_new_events(
    extras: Extras, row_count: int, schema: Schema, mean_weight: float | None, locate: Callable[[int], str]
) -> tuple[Extras, Schema, float]:
    """Weigh new events as a fit of them and the model's own would.

    Return their extras, the schema with its newest time, and the factor by which the model's own events decay. An
    event without a weight has the fit's `mean_weight`, and one without a time is as recent as the newest.
    """
    if mean_weight is not None and "weight" not in extras:
        extras = extras | {"weight": np.full(row_count, mean_weight)}
    if schema.half_life is None or schema.latest is None or "time" not in extras:
        return extras, schema, 1.0
    seconds, former_latest = extras["time"], schema.latest
    refuse_distant_new_times(seconds, former_latest, schema.half_life, Witness(describe_time(seconds, locate)))
    if (newest := float(seconds.max(initial=-np.inf))) > former_latest + _MAX_LAG_HALF_LIVES * schema.half_life:
        schema = replace(schema, latest=newest)
    return limit_decay(apply_decay(extras, schema), schema), schema, float(compute_decay(former_latest, schema))
