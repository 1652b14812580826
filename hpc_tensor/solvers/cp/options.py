"""The options of a CP decomposition, and which of them go together."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc_tensor.errors import InputError
from hpc_tensor.options import FitOptions, flag, option
from hpc_tensor.solvers.constraints import ConstraintOptions, Modes, modes_text


@dataclass(frozen=True, kw_only=True)
class CPOptions(ConstraintOptions, FitOptions):
    checkpoint_kind = "cp"
    is_absent_zero = True
    reg: float = option(0.0, "Ridge on the weights of the components.", low=0)
    solver: str = option(
        "als",
        "Algorithm. Under constraints als is hals. mu: multiplicative, and implies --nonneg. The last two are random.",
        choices=("als", "hals", "mu", "sampled", "sketch"),
    )
    init: Path | Any = option(None, "Start from this model's factors, not from random ones.")
    smooth: Modes = option(None, "Modes whose neighbouring bins are tied, as month,hour.")
    smooth_reg: float | None = option(None, "The tie between two bins, beside a bin's own data. Default: 1.", low=0)
    loss: str = option(
        "squared", "poisson is for counts; huber resists outliers.", choices=("squared", "poisson", "huber")
    )
    huber_delta: float | None = option(
        None, "The error at which Huber's loss turns linear. Default: about twice the noise.", low=1e-300
    )
    outliers: Path | None = option(None, "With --loss huber: list the outlying entries in this CSV or Parquet file.")
    inner_iters: int | None = option(None, "Passes in a mode's hals, mu or poisson update.", low=1, high=10**4)
    accelerate: str = option(
        "auto",
        "Extrapolate between iterations. auto does once they slow down, but never with --tol 0 or --init.",
        choices=("auto", "none", "line-search", "momentum", "anderson"),
    )
    starts: int = option(1, "Run this many starts, keep the best, and say how well they agree.", low=1, high=1000)
    samples: int | None = option(
        None, "Rows of the problems that sampled and sketch solve. Default: 512 times the rank.", low=1, high=2**24
    )
    staleness: int = option(0, "1 goes on with the last iteration's remote rows rather than wait.", low=0, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "smooth", modes_text(self.smooth))
        if self.solver in ("hals", "mu") and not (self.nonneg_modes or (self.solver == "hals" and self.l1)):
            object.__setattr__(self, "nonneg", True)
        if self.staleness:
            self._refuse("--staleness", "solver", "loss", "nonneg", "nonneg_modes", "l1", "ridge", "smooth", "starts")
            if self.accelerate != "none":
                self._refuse("--staleness", "accelerate")
        if self.is_randomised:
            self._refuse(f"--solver {self.solver}", "nonneg", "nonneg_modes", "l1", "ridge", "smooth", "loss")
            if self.accelerate != "none":
                self._refuse(f"--solver {self.solver}", "accelerate")
        if self.loss == "poisson":
            self._refuse("--loss poisson", "nonneg_modes", "l1", "ridge", "smooth", "reg")
            if self.solver != "mu":
                self._refuse("--loss poisson", "solver")
        if self.solver == "mu":
            self._refuse("--solver mu", "nonneg_modes")
        is_iterative = bool(self.nonneg or self.nonneg_modes or self.l1) or self.loss == "poisson"
        needs = {
            "smooth_reg": (self.smooth is not None, "--smooth"),
            "huber_delta": (self.loss == "huber", "--loss huber"),
            "outliers": (self.loss == "huber", "--loss huber"),
            "inner_iters": (is_iterative, "--nonneg, --l1 or --loss poisson"),
            "samples": (self.is_randomised, "--solver sampled or sketch"),
        }
        for name, (is_met, need) in needs.items():
            if not is_met and getattr(self, name) is not None:
                raise InputError(f"{flag(name)} needs {need}. Add that, or leave {flag(name)} out.")

    @property
    def is_randomised(self) -> bool:
        return self.solver in ("sampled", "sketch")

    def changed(self, *names: str) -> list[str]:
        """Return the flags of those options among `names` that do not have their defaults."""
        return [flag(name) for name in names if getattr(self, name) != self.__dataclass_fields__[name].default]

    def _refuse(self, given: str, *names: str) -> None:
        if clashes := self.changed(*names):
            raise InputError(f"{clashes[0]} does not go with {given}. Leave one of them out.")
