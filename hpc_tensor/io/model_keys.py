"""The names under which a model file stores each kind of model and its attributes.

The stored names are part of the file format. To rename a class or an attribute, change only the right-hand sides.
"""

from typing import Any, NamedTuple

from hpc_tensor.models.anchored import AnchoredImplicit, AnchoredRatings
from hpc_tensor.models.cp import CP
from hpc_tensor.models.implicit import Implicit
from hpc_tensor.models.multilinear import CoreRatings
from hpc_tensor.models.ratings import Ratings
from hpc_tensor.models.tt import TensorTrain
from hpc_tensor.models.tucker import Tucker


class StoredKind(NamedTuple):
    model_class: Any
    attributes: dict[str, str]  # stored key -> attribute


_RATINGS = {
    "mean": "mean",
    "factors": "factors",
    "biases": "biases",
    "has_biases": "has_biases",
    "low": "low",
    "high": "high",
    "centres": "centres",
    "ridge": "ridge",
    "ridge_per_entry": "ridge_per_entry",
    "smoothness": "smoothness",
    "events": "events",
    "noise": "noise",
    "variances": "variances",
}
_IMPLICIT = {
    "factors": "factors",
    "events": "events",
    "solver": "solver",
    "weighting": "weighting",
    "alpha": "alpha",
    "beta": "beta",
    "usage": "usage",
    "absent": "absent",
    "ridge": "ridge",
    "contexts": "contexts",
    "stiffness": "stiffness",
    "user_squares": "user_squares",
    "is_line": "is_line",
}
_ANCHORED = {"anchors": "anchors", "nonneg": "nonneg", "tables": "tables"}

STORED_KINDS = {
    "cp": StoredKind(CP, {"factors": "factors", "weights": "weights"}),
    "tucker": StoredKind(Tucker, {"factors": "factors", "core": "core"}),
    "tt": StoredKind(TensorTrain, {"factors": "factors", "bonds": "bonds"}),
    "ratings": StoredKind(Ratings, _RATINGS),
    "implicit": StoredKind(Implicit, _IMPLICIT),
    "multilinear_ratings": StoredKind(CoreRatings, _RATINGS | {"links": "links", "precisions": "precisions"}),
    "anchored_ratings": StoredKind(AnchoredRatings, _RATINGS | _ANCHORED | {"firmness": "firmness"}),
    "anchored_implicit": StoredKind(AnchoredImplicit, _IMPLICIT | _ANCHORED),
}
KIND_NAMES = {kind.model_class: name for name, kind in STORED_KINDS.items()}
