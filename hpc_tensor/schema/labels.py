"""The axis of a mode whose ids are labels: users, items, tags."""

import functools
import itertools
import json
import re
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpc_tensor.schema.ids import UNKNOWN, WHOLE_FLOAT, id_array, id_texts

_FEW = 64  # a dictionary answers this many ids sooner than NumPy
_INDEX_LOCK = threading.Lock()  # of two threads that extend one axis, only one may add to its dictionary


@dataclass(frozen=True, eq=False)
class LabelAxis:
    """Labels are numbered in sorted order, and later ones follow as they come."""

    name: str
    labels: np.ndarray  # int64, uint64, or objects that are all text
    order = "none"

    @property
    def size(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def _index(self) -> dict[str, int]:
        """Text to index. An axis that extends this one may add to it, past `size`."""
        return dict(zip(map(str, self.labels.tolist()), itertools.count()))

    @functools.cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self.labels, kind="stable")
        return self.labels[order], order

    def _texts(self, ids: Any) -> list[str]:
        """Where every label is an integer, the text 42.0 is 42."""
        texts = id_texts(ids)
        return (
            texts if self.labels.dtype == object else [re.sub(WHOLE_FLOAT, r"\1", t) if "." in t else t for t in texts]
        )

    def indices(self, ids: Any) -> np.ndarray:
        if self.labels.dtype.kind == "i" and self.size and len(ids) > _FEW and np.asarray(ids).dtype.kind == "i":
            labels, order = self._sorted
            places = np.minimum(np.searchsorted(labels, ids), self.size - 1)
            return np.where(labels[places] == ids, order[places], UNKNOWN)
        found = np.fromiter(map(self._index.get, self._texts(ids), itertools.repeat(UNKNOWN)), np.int64, len(ids))
        return found if len(self._index) == self.size else np.where(found < self.size, found, UNKNOWN)

    def ids(self, indices: np.ndarray) -> np.ndarray:
        return self.labels[indices]

    def extended(self, ids: Any) -> "LabelAxis":
        unknown = np.flatnonzero(self.indices(ids) == UNKNOWN)
        if len(unknown) == 0:
            return self
        texts = list(
            dict.fromkeys(self._texts(ids[unknown] if isinstance(ids, np.ndarray) else [ids[n] for n in unknown]))
        )
        if self.labels.dtype == object:
            labels = np.concatenate((self.labels, np.array(texts, object)))
        elif (added := id_array(texts)).dtype == self.labels.dtype:
            labels = np.concatenate((self.labels, added))
        else:
            labels = id_array(id_texts(self.labels) + texts)
        longer = LabelAxis(self.name, labels)
        with _INDEX_LOCK:
            if len(self.__dict__.get("_index", ())) == self.size:  # so that a stream of new ids never rebuilds it
                self._index.update(zip(texts, itertools.count(self.size)))
                longer.__dict__["_index"] = self._index
        return longer

    def to_tree(self) -> dict[str, Any]:
        if self.labels.dtype != object:
            return {"kind": "labels", "name": self.name, "integers": self.labels}
        text = json.dumps(self.labels.tolist(), separators=(",", ":"))
        return {"kind": "labels", "name": self.name, "json": np.frombuffer(text.encode(), np.uint8)}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "LabelAxis":
        labels = tree["integers"] if "integers" in tree else np.array(json.loads(tree["json"].tobytes()), object)
        return cls(tree["name"], labels)
