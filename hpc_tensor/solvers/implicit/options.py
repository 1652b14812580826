"""The options of an implicit fit, and which of them go together."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc_tensor.errors import InputError
from hpc_tensor.limits import MAX_RANK
from hpc_tensor.models.implicit import WEIGHTINGS
from hpc_tensor.options import DTYPES, FitOptions, flag, option
from hpc_tensor.solvers.holdout import HoldoutOptions

_ITERATIONS = {"als": 15, "bpr": 100}
_ONLY_FOR = {
    "als": ("weighting", "alpha", "beta", "context_reg", "linear_solver", "cg_steps"),
    "bpr": ("step", "negatives"),
}


@dataclass(frozen=True, kw_only=True)
class ImplicitOptions(HoldoutOptions, FitOptions):
    checkpoint_kind = "implicit"
    rank: int = option(128, "Number of components.", low=1, high=MAX_RANK)
    iters: int = option(None, "Most iterations to run. Default: 15, or 100 for bpr.", low=1)
    tol: float = option(1e-5, "Stop als when the loss changes by less than this share; 0 runs them all.", low=0)
    dtype: str = option("float32", "Precision of the factors. float16 needs a GPU.", choices=DTYPES)
    solver: str = option("als", "Weighted least squares, or sampled negatives.", choices=tuple(_ITERATIONS))
    reg: float | None = option(None, "Ridge on users and items. Default: from the data; 0.01 for bpr.", low=0)
    weighting: str | None = option(
        None, "The f of an event's confidence α + β f(value). Default: from the data.", choices=WEIGHTINGS
    )
    alpha: float | None = option(None, "Confidence of any event; an absent one has 1. Default: 1; 0 for bm25.", low=0)
    beta: float | None = option(
        None, "Confidence for each unit of f, which is then linear unless named. Default: from the data.", low=0
    )
    context_reg: float | None = option(
        None, "Further penalty on varying with a context. Default: 0.3, if the context earns its place.", low=0
    )
    linear_solver: str | None = option(
        None, "How a row is solved. Default: cg; the others are exact.", choices=("auto", "cg", "cholesky", "lu", "qr")
    )
    cg_steps: int | None = option(None, "Steps of conjugate gradient in a row's solve. Default: 2.", low=1, high=10**4)
    step: float | None = option(None, "Step of bpr's gradient descent. Default: 0.05.", low=1e-9)
    negatives: str | None = option(None, "How bpr samples negatives. Default: uniform.", choices=("uniform", "popular"))
    init: Path | Any = option(None, "Start from this model's factors, not from random ones.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.iters is None:
            object.__setattr__(self, "iters", _ITERATIONS[self.solver])
        for solver, names in _ONLY_FOR.items():
            for name in names:
                if solver != self.solver and getattr(self, name) is not None:
                    raise InputError(f"{flag(name)} needs --solver {solver}. Change that, or leave {flag(name)} out.")
        if self.cg_steps is not None and self.method != "cg":
            raise InputError("--cg-steps needs --linear-solver cg. Change that, or leave --cg-steps out.")
        if self.beta == 0 and self.floor(self.weighting or "linear") == 0:
            raise InputError("--alpha and --beta are both 0, so no event would count. Raise one of them.")

    @property
    def method(self) -> str:
        return "cg" if self.linear_solver in (None, "auto") else str(self.linear_solver)

    def floor(self, weighting: str) -> float:
        """Return α. BM25 saturates, so it needs none to make the least event count."""
        return float(weighting != "bm25") if self.alpha is None else self.alpha
