"""Models from a coupled fit. Each row has an *anchor*: what the other data says of it, and where its ridge pulls it.

An id with no events has its anchor for a row, and an update solves a row about its anchor and not about zero.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpc_tensor.models.events import USER
from hpc_tensor.models.implicit import Implicit
from hpc_tensor.models.protocols import lengthened
from hpc_tensor.models.ratings import Ratings

FIRMEST = 30.0  # the most by which other data divides a bias's prior variance. Unbounded, it could fall for ever


def _rows_or(default: float, rows: np.ndarray | None, index: np.ndarray) -> np.ndarray:
    if rows is None:
        return np.full((len(index), 1), default)
    found = rows.reshape(len(rows), -1).take(index, axis=0, mode="clip")
    return np.where(((index >= 0) & (index < len(rows)))[:, None], found, default)


@dataclass(kw_only=True)
class _Anchored:
    anchors: dict[str, np.ndarray] = field(default_factory=dict)  # by mode; an id that came later has none
    nonneg: bool = False
    # The tables of tags or numbers that it uses. Each has a name, a mode, the `coding` of its features, `loadings` from
    # those to an anchor, a mask of the ids `described`, and the share of a bias's variance that it `explains`.
    tables: list[dict[str, Any]] = field(default_factory=list)

    def anchors_at(self, mode: int, index: np.ndarray) -> np.ndarray:
        return _rows_or(0.0, self.anchors.get(str(mode)), index)

    def informed(self, users: np.ndarray) -> np.ndarray:
        """Return which users the other data says something about."""
        return np.asarray(self.anchors_at(USER, users).any(axis=1))

    def describe(self: Any, table: dict[str, Any], index: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Add a table's shifts to the anchors of ids that it has not described, and return those. Rows do not move."""
        key, size = str(table["mode"]), len(self.factors[table["mode"]])
        described = table["described"] = lengthened(table["described"], size)
        is_new = (described[index] == 0) & (index >= 0) & shifts.any(axis=1)
        index, self.anchors[key] = index[is_new], lengthened(self.anchors[key], size)
        self.anchors[key][index] += shifts[is_new]
        described[index] = 1
        if self.kind == "ratings":
            firmness = self.firmness[key] = lengthened(self.firmness[key], size, 1.0)
            firmness[index] = 1 / np.maximum(1 / firmness[index] - table["explains"], 1 / FIRMEST)
        return index

    def rest_at_anchors(self: Any, mode: int, index: np.ndarray) -> None:
        """Set rows that have no events."""
        self.set_rows(mode, index, self.anchors_at(mode, index) + (self.centres[mode] if self.kind == "ratings" else 0))
        if self.nonneg:
            self.factors[mode][index] = self.factors[mode][index].clip(0)


@dataclass
class AnchoredRatings(_Anchored, Ratings):
    # By mode, for each id: how many times `ridge` holds its bias, which is more the better the other data knows it.
    firmness: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)

    def prior(self, mode: int, index: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        diagonal, pull = super().prior(mode, index, counts, weights)
        ridge = np.tile(self.ridge[mode], (len(index), 1))
        ridge[:, -1:] *= _rows_or(1.0, self.firmness.get(str(mode)), index)
        added = ridge - self.ridge[mode]
        return diagonal + added, pull + added * self.centres[mode] + ridge * self.anchors_at(mode, index)


@dataclass
class AnchoredImplicit(_Anchored, Implicit):
    def prior(self, mode: int, index: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> tuple[Any, Any]:
        ridge, pull = super().prior(mode, index, counts, weights)
        return ridge, pull + ridge * self.anchors_at(mode, index)
