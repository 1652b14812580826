"""Options declared once: each field is a Python keyword, a command-line flag and its check."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hpc_tensor.errors import InputError
from hpc_tensor.limits import MAX_RANK

DTYPES = ("float64", "float32", "float16")


def option(
    default: Any,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    choices: Sequence[object] | None = None,
) -> Any:
    """Declare a field of an `Options` class. `low` and `high` are inclusive; None passes unchecked."""
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Base of the option groups. On the command line a field has the first type of its annotation."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None and field.metadata:
                object.__setattr__(self, field.name, _checked(field, value))

    def keywords(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def _checked(field: dataclasses.Field, value: Any) -> Any:
    low, high, choices = (field.metadata[key] for key in ("low", "high", "choices"))
    if choices is not None:
        # By name too, so that `dtype=np.float32` is as good as the text.
        names = {value, getattr(value, "__name__", value), str(value)}
        for choice in choices:
            if choice in names:
                return choice
        raise InputError(f"{flag(field.name)} is {value!r}; choose one of {', '.join(map(str, choices))}.")
    if low is None:
        return value
    whole = field.type in (int, int | None)
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real)
    if not (is_number and low <= value < math.inf and (high is None or value <= high)):
        span = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise InputError(f"{flag(field.name)} is {value!r}; give a {'whole ' * whole}number {span}.")
    return int(value) if whole else float(value)


def split_keywords(keywords: Mapping[str, Any], *groups: type[Options]) -> tuple[Any, ...]:
    """Deal Python keywords to the option groups that declare them, and return one instance a group."""
    names = [[field.name for field in dataclasses.fields(group)] for group in groups]
    known = [name for own in names for name in own]
    for name in keywords:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
            raise InputError(f"There is no option {name!r}. {remedy}")
    return tuple(
        group(**{name: keywords[name] for name in own if name in keywords})
        for group, own in zip(groups, names, strict=True)
    )


@dataclass(frozen=True, kw_only=True)
class FitOptions(Options):
    """What every solver takes. All but `iters` and `tol` define the mathematics of a fit.

    A checkpoint stores `checkpoint_kind`, and each option under its public keyword.
    """

    checkpoint_kind: ClassVar[str] = "fit"
    is_absent_zero: ClassVar[bool] = False  # whether the fit takes an absent entry for a measured zero
    rank: int = option(10, "Number of components.", low=1, high=MAX_RANK)
    iters: int = option(50, "Most iterations to run.", low=1)
    tol: float = option(1e-5, "Stop when an iteration gains less than this; 0 runs them all.", low=0)
    seed: int = option(0, "Seed of the random numbers.", low=0, high=2**63 - 1)
    dtype: str = option("float64", "Precision of the factors. float16 needs a GPU.", choices=DTYPES)
