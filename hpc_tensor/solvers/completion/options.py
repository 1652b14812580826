"""The options of a completion, and which of them go together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hpc_tensor.errors import InputError
from hpc_tensor.limits import MAX_RANK
from hpc_tensor.options import FitOptions, flag, option
from hpc_tensor.solvers.constraints import ConstraintOptions
from hpc_tensor.solvers.holdout import HoldoutOptions

STARTS = ("random", "mean", "search")
_LUALS = {"no_biases": True, "activity_weights": True, "linear_solver": "lu", "partition": "modulo", "init": "mean"}


@dataclass(frozen=True, kw_only=True)
class CompleteOptions(ConstraintOptions, HoldoutOptions, FitOptions):
    checkpoint_kind = "complete"
    rank: int = option(24, "Most components. Learnt penalties switch off the needless ones.", low=1, high=MAX_RANK)
    iters: int = option(200, "Most iterations to run. Gibbs sampling runs them all.", low=1)
    tol: float = option(1e-4, "Stop when the loss changes by less than this share; 0 runs every iteration.", low=0)
    solver: str = option(
        "als",
        "luals is als with --no-biases --activity-weights --linear-solver lu --partition modulo --init mean. "
        "mu is --nonneg by multiplicative updates.",
        choices=("als", "gibbs", "sgd", "luals", "mu"),
    )
    reg: float | None = option(None, "Ridge for each entry of a row. Default: penalties learnt from the data.", low=0)
    bias_reg: float | None = option(None, "With --reg: a further ridge on every bias, in entries.", low=0)
    no_biases: bool = option(False, "Fit the factors alone, with no mean and no biases.")
    smooth: str | Sequence[str | int] | None = option(None, "Modes whose neighbouring bins are tied, as month,hour.")
    smooth_reg: float | None = option(
        None, "With --reg: the tie between two bins, as a share of a bin's entries. Default: 0.25.", low=0
    )
    linear_solver: str = option("auto", "How ALS solves a row.", choices=("auto", "cholesky", "lu", "qr", "cg"))
    cg_steps: int | None = option(None, "Steps of conjugate gradient in a row's solve. Default: 3.", low=1, high=10**4)
    step: float | None = option(None, "SGD's first step, which then adapts. Default: 0.1.", low=1e-9, high=1)
    init: str | Any = option(None, f"The start: {', '.join(STARTS)}, or a model file. Default: automatic.")
    partition: str = option(
        "auto", "Give a process whole rows, or a block of a --grid by index modulo.", choices=("auto", "rows", "modulo")
    )
    activity_weights: bool = option(False, "Weight each user by their number of entries, scaled from 0 to 1.")
    keep_active: float | None = option(None, "Fit only this share of the users, the most active.", low=1e-9, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.solver == "luals":
            for name, value in _LUALS.items():
                if self._is_default(name):
                    object.__setattr__(self, name, value)
        if isinstance(self.init, str) and self.init not in STARTS and not self.init.endswith((".h5", ".hdf5")):
            raise InputError(f"--init is {self.init!r}; choose one of {', '.join(STARTS)}, or give a model's .h5 file.")
        if self.solver == "mu" and not self.nonneg_modes:
            object.__setattr__(self, "nonneg", True)
        is_als = self.solver in ("als", "luals")
        can_descend = self.solver in ("als", "mu") and self.linear_solver == "auto"
        needs = {
            "nonneg": (can_descend, "--solver als or mu, with no --linear-solver"),
            "nonneg_modes": (can_descend and is_als, "--solver als, with no --linear-solver"),
            "l1": (can_descend and self.reg is not None, "--reg, and --solver als or mu with no --linear-solver"),
            "ridge": ((is_als or self.solver == "mu") and self.reg is not None, "--reg, and --solver als or mu"),
            "reg": (self.solver != "gibbs", "another --solver, since Gibbs sampling draws its own penalties"),
            "bias_reg": (self.reg is not None and not self.no_biases, "--reg and a model with biases"),
            "smooth_reg": (self.reg is not None and self.smooth is not None, "--reg and --smooth"),
            "linear_solver": (is_als or (self.solver, self.linear_solver) == ("gibbs", "cholesky"), "--solver als"),
            "cg_steps": (self.linear_solver == "cg", "--linear-solver cg"),
            "step": (self.solver == "sgd", "--solver sgd"),
            "partition": (self.solver != "sgd", "another --solver, since SGD deals out its own strata"),
        }
        for name, (is_met, need) in needs.items():
            if not is_met and not self._is_default(name):
                raise InputError(f"{flag(name)} needs {need}. Change that, or leave {flag(name)} out.")

    def _is_default(self, name: str) -> bool:
        value = getattr(self, name)
        return not isinstance(value, list | tuple) and value == self.__dataclass_fields__[name].default
