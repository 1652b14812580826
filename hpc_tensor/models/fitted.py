"""A fitted model: its numbers, what its modes mean, and how the fit went."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from hpc_tensor.schema.schema import Schema


class Parameters(Protocol):
    """A dataclass of arrays, lists and dicts of arrays, and JSON values. `io/model_keys.py` names its stored keys."""

    kind: ClassVar[str]
    factors: list[np.ndarray]  # (shape[mode], width) each; the width is the rank in a sum of outer products

    def predict(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        """Return the float64 value at each cell, given one int64 array a mode that may hold UNKNOWN."""


@dataclass(repr=False, eq=False)
class Fitted:
    parameters: Parameters
    schema: Schema
    summary: dict[str, Any] = field(default_factory=dict)  # what a fit prints with --json

    @property
    def shape(self) -> tuple[int, ...]:
        return self.schema.shape

    @property
    def factors(self) -> list[np.ndarray]:
        return self.parameters.factors

    @property
    def form(self) -> Any:
        """What combines the factors' rows: the parameters, or the Tucker model or train inside a rating model."""
        return getattr(self.parameters, "form", self.parameters)

    @property
    def weights(self) -> np.ndarray:
        return self._part("weights")

    @property
    def core(self) -> np.ndarray:
        """A Tucker model's dense core, with one axis for each mode's rank."""
        return self._part("core")

    @property
    def cores(self) -> list[np.ndarray]:
        """A tensor train's (rank before, shape[mode], rank after) cores."""
        return self._part("cores")

    @property
    def rank(self) -> Any:
        """The number of components; or a tuple, with Tucker's rank in each mode or a train's at each bond."""
        return getattr(self.form, "rank", None) or len(self.weights)

    def _part(self, name: str) -> Any:
        if not hasattr(self.form, name):
            raise AttributeError(f"A {self.form.kind} model has no {name}.")
        return getattr(self.form, name)

    @property
    def fit(self) -> float | None:
        """1 − ‖X − M‖/‖X‖ for a decomposition, else None."""
        return self.summary.get("fit")

    @property
    def loss(self) -> float | None:
        return self.summary.get("loss")

    @property
    def history(self) -> list[dict[str, float]]:
        """One record an iteration, with `iteration`, `seconds` and `loss`."""
        return self.summary.get("history", [])

    def __repr__(self) -> str:
        return f"<{self.parameters.kind} model, shape {self.shape}, rank {self.rank}>"
