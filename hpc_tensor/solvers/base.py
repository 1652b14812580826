"""What the driver needs from a solver."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from hpc_tensor.models.fitted import Parameters
from hpc_tensor.parallel.rows import OwnedRows


@dataclass(frozen=True)
class Score:
    """Where an iteration ended. It is the same on every process."""

    loss: float
    fit: float | None = None  # decompositions: `tol` then bounds its change, not the loss's relative change
    extra: dict[str, float] = field(default_factory=dict)  # more for the history, such as a held-out error
    done: bool | None = None  # the solver's own verdict on stopping, in place of the `tol` test


@dataclass(frozen=True)
class State:
    """All that one iteration hands to the next, in terms that do not depend on the process count."""

    rows: dict[str, OwnedRows]
    shared: dict[str, np.ndarray]  # small, and the same on every process
    unused: tuple[str, ...] = ()  # prefixes of the arrays that a checkpoint may have and a resume skips

    def fill(self, saved: "State") -> None:
        """Copy a saved state into these views."""
        for name, rows in self.rows.items():
            rows.values[...] = saved.rows[name].values
        for name, array in self.shared.items():
            array[...] = saved.shared[name]


class Solver(Protocol):
    """Every method is collective."""

    def step(self, iteration: int) -> Score:
        """Run one iteration. They count from 1, and carry on counting after a resume."""

    def state(self) -> State:
        """Return the state, which may be views. Its names and shapes are fixed from construction on."""

    def restore(self, state: State) -> None:
        """Carry on from a saved state, which has the rows of `self.state()` in the same order."""

    def summary(self) -> dict[str, Any]:
        """Return JSON facts about the fit, `grid` among them. `notices` lists sentences for the user."""

    def model(self, everywhere: bool) -> Parameters:
        """Return the model on process 0; elsewhere it may lack its rows, unless `everywhere`. Called last."""
