"""Measuring a model on test data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpc_tensor.api.asking import SeenOptions, event_log, values_of
from hpc_tensor.api.data import NewData, NewDataOptions, read_against
from hpc_tensor.errors import InputError
from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.notices import issue_notices
from hpc_tensor.options import flag, option
from hpc_tensor.parallel.group import Group
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.schema.schema import Schema
from hpc_tensor.serving.evaluation import ranking_quality
from hpc_tensor.serving.prediction import predicted
from hpc_tensor.serving.recommender import Recommender
from hpc_tensor.serving.served import Served


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(SeenOptions):
    k: int | None = option(None, "Score lists of this length. Default: 10 for an implicit model.", low=1, high=2**31)
    relevant: float | None = option(None, "Least value of a test row that counts as a hit.", low=-1e300)
    lists_by: str | None = option(
        None,
        "Score a list for each user, or for each context of each user. Default: by the contexts that have an effect.",
        choices=("user", "context"),
    )


def n_unknown(indices: list[np.ndarray]) -> int:
    """Return how many rows have an id that the model does not know."""
    return int(np.count_nonzero(np.logical_or.reduce([index < 0 for index in indices])))


def describe_unknown_rows(unknown_count: int, row_count: int) -> list[str]:
    """Return the notice that is due if some rows have an id that the model does not know."""
    if unknown_count == 0:
        return []
    return [f"{unknown_count:,} of the {row_count:,} rows have an id that is unknown to the model."]


def evaluate(
    served: Served, schema: Schema, data: Any, options: EvaluateOptions, reading: NewDataOptions, runtime: Runtime
) -> dict[str, Any]:
    """Return the errors of a model's predictions, the quality of its lists, or both. Collective."""
    only_ranks = served.model.kind == "implicit"
    options = replace(options, k=options.k or (10 if only_ranks else None))
    for name, value in options.keywords().items():
        if options.k is None and value is not None and value is not False:
            raise InputError(f"{flag(name)} applies only to lists: give --k too.")
    group = Group() if options.k else runtime.group  # a user's list needs all of that user's rows
    new = read_against(data, schema, reading, group, runtime.threads.count)
    indices = new.indices(schema)
    n_rows, unknown = group.allreduce(np.array([len(new), n_unknown(indices)])).tolist()
    if n_rows == 0:
        raise InputError(f"{new.source}: has no rows, so there is nothing to evaluate.")
    result: dict[str, Any] = {}
    if not only_ranks and (options.k is None or new.values is not None):
        errors = predicted(served, indices, runtime.threads) - values_of(new)
        squared, absolute = group.allreduce(np.array([errors @ errors, np.abs(errors).sum()])) / n_rows
        result |= {"rmse": float(np.sqrt(squared)), "mae": float(absolute)}
    if options.k:
        result |= _lists(served, schema, new, indices, options, runtime)
    issue_notices(result.get("notices", ()))
    return result | {"rows": n_rows, "unknown": unknown}


def _lists(
    served: Served, schema: Schema, new: NewData, indices: list[np.ndarray], options: EvaluateOptions, runtime: Runtime
) -> dict[str, Any]:
    assert options.k is not None
    recommender = Recommender(served, event_log(served, schema, options), options.k, None, options.include_seen)
    counted = recommender.is_known(indices[USER])
    if options.relevant is not None:
        counted &= values_of(new) >= options.relevant
    elif served.model.kind == "implicit" and new.values is not None:
        counted &= new.values > 0
    if not counted.any():
        raise InputError(f"{new.source}: has no relevant row of a user that the model knows. Check the columns.")
    modes = range(len(indices))
    contexts = {"user": (), "context": modes, None: getattr(served.model, "contexts", modes)}[options.lists_by]
    cells = [indices[mode][counted] if mode <= ITEM or mode in contexts else None for mode in modes]
    if (indices[ITEM] < 0).any():  # unknown items get numbers too, so that each counts once for a user
        cells[ITEM] = new.indices(new.extend(schema))[ITEM][counted]
    result = ranking_quality(recommender, cells, runtime) | {"skipped": int(np.count_nonzero(~counted))}
    if recommender.log is None:
        result["notices"] = ["This model keeps no events, so its lists may hold training items. Give --seen DATA."]
    return result
