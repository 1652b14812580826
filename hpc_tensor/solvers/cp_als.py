"""CP decomposition by alternating least squares. Kolda and Bader, SIAM Review 51(3), 2009.

The loss is ‖X − M‖² + reg ‖weights‖². The methods of `solvers.cp` change how a mode is updated, or the loss.
"""

import math
from typing import Any

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.models.cp import CP
from hpc_tensor.solvers.base import Score, State
from hpc_tensor.solvers.cp.options import CPOptions
from hpc_tensor.solvers.cp.separation import separate
from hpc_tensor.solvers.cp_factors import Factors

_OPPOSED = -0.85  # cosine between two components
_CANCELLED = 10.0  # the components' squared norms, over that of their sum


class ALS:
    """Call `begin` before the first step. Every method is collective."""

    def __init__(self, factors: Factors, options: CPOptions) -> None:
        self.factors, self.options = factors, options
        self.modes = range(len(factors.modes))
        self.carried = self.modes[1:]  # the modes that a sweep reads before it writes them
        self.cost = math.nan  # the last score's loss in the factors' units, where it cannot underflow

    def begin(self, seed: int, given: list[np.ndarray] | None) -> None:
        """Make all that belongs to one start."""
        self.factors.start(seed, given)
        self.separates = given is None  # in the first sweep

    def step(self, iteration: int) -> Score:
        for mode in self.modes:
            inner = self.update(mode)
            if iteration == 1 and self.separates:
                separate(self.factors, mode)
        return self.score(inner)

    def update(self, mode: int) -> float:
        """Renew a mode's factor. Return ⟨X, M⟩."""
        self.factors.multiply(mode)
        return self.factors.solve(mode, self.options.reg)

    def score(self, inner: float) -> Score:
        factors = self.factors
        residual = factors.residual(inner)
        self.cost = residual + self.penalty()
        return Score(self.cost * factors.unit * factors.unit, fit=1 - math.sqrt(residual) / factors.norm)

    def penalty(self) -> float:
        return float(self.options.reg * self.factors.weights @ self.factors.weights)

    def level(self, score: Score) -> float:
        """Return the number whose change `tol` bounds."""
        assert score.fit is not None
        return score.fit

    def admit(self, mode: int, rows: np.ndarray, last: np.ndarray) -> None:
        """Change, in place, owned `rows` that were extrapolated from the `last`, so that a sweep can start there."""

    def state(self) -> State:
        return self.factors.state()

    def restore(self, state: State) -> None:
        self.factors.restore(state)

    def summary(self) -> dict[str, Any]:
        return self.factors.summary() | {"notices": self._cancellation()}

    def model(self, everywhere: bool) -> CP:
        return self.factors.model(everywhere)

    def _cancellation(self) -> list[str]:
        """Warn of components that diverge and cancel. A matrix's never need to. Krijnen et al., Psychometrika 2008."""
        weights, cosines = on_host(self.factors.weights), on_host(self.factors.cosines)
        order = np.argsort(-weights, kind="stable")
        weights, cosines = weights[order], cosines.prod(axis=0)[order][:, order]
        whole = weights @ cosines @ weights
        is_large = weights**2 > 0.01 * whole
        cosines = cosines * is_large * is_large[:, None]
        first, second = sorted(np.unravel_index(np.argmin(cosines), cosines.shape))
        if len(self.modes) < 3 or (cosines.min() > _OPPOSED and weights @ weights <= _CANCELLED * whole):
            return []
        return [
            f"Components {first + 1} and {second + 1} diverge and cancel (their cosine is {cosines.min():.2f}), "
            "so neither means anything alone. Lower --rank, or add --nonneg or --reg."
        ]
