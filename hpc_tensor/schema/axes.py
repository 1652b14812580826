"""An axis turns the ids of one mode into 0-based indices, and back."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.schema.ids import UNKNOWN as UNKNOWN
from hpc_tensor.schema.ids import id_texts
from hpc_tensor.schema.labels import LabelAxis
from hpc_tensor.schema.times import TimeAxis


class Axis(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def order(self) -> str:
        """How neighbouring indices relate: "none", "line" (indices, time bins) or "cycle"."""

    def indices(self, ids: Any) -> np.ndarray:
        """Return the int64 index of each id in a sequence, or UNKNOWN. 42 and "42" are one id."""

    def ids(self, indices: np.ndarray) -> np.ndarray:
        """Return the id of each index, as the data spelt it."""

    def extended(self, ids: Any) -> "Axis":
        """Return an axis that also knows `ids`. Existing indices keep their meaning."""

    def to_tree(self) -> dict[str, Any]:
        """Return arrays and JSON values from which `axis_from_tree` rebuilds this axis."""


@dataclass(frozen=True)
class IndexAxis:
    """A mode whose ids are its indices, counted from `base`."""

    name: str
    size: int
    base: int = 0
    order = "line"

    def indices(self, ids: Any) -> np.ndarray:
        found = self._from_zero(ids)
        return np.where((found >= 0) & (found < self.size), found, UNKNOWN)

    def ids(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(indices, np.int64) + self.base

    def extended(self, ids: Any) -> "IndexAxis":
        found = self._from_zero(ids)
        if found.min(initial=0) < 0:
            raise InputError(f"{self.name} counts from {self.base}, so it cannot take {found.min() + self.base}.")
        return self if (top := int(found.max(initial=-1))) < self.size else replace(self, size=top + 1)

    def to_tree(self) -> dict[str, Any]:
        return {"kind": "index", "name": self.name, "size": self.size, "base": self.base}

    def _from_zero(self, ids: Any) -> np.ndarray:
        try:
            integers = np.asarray(ids)
            if integers.dtype.kind not in "iu":
                integers = np.array(list(map(int, id_texts(ids))), np.int64)
            return integers.astype(np.int64) - self.base
        except (ValueError, OverflowError) as error:
            raise InputError(f"The ids of {self.name} are whole numbers from {self.base}: {error}.") from None


def axis_from_tree(tree: dict[str, Any]) -> Axis:
    if tree["kind"] == "labels":
        return LabelAxis.from_tree(tree)
    return TimeAxis.from_tree(tree) if tree["kind"] == "time" else IndexAxis(tree["name"], tree["size"], tree["base"])
