"""The options that say how data is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from hpc_tensor.errors import InputError
from hpc_tensor.options import Options, flag, option
from hpc_tensor.schema.dates import check_format, duration

TABLE_OPTIONS = ("modes", "value", "weight", "time", "time_format", "header", "decimal", "quotes")


@dataclass(frozen=True, kw_only=True)
class NewDataOptions(Options):
    """How a file is laid out. A model remembers this, so its new data needs these only where it differs."""

    modes: str | Sequence[str | int] | None = option(
        None, "A table's column for each mode, by name or number from 1, as user,item,timestamp:month."
    )
    value: str | int | None = option(None, "A table's column of values. Without it, each row counts 1.")
    weight: str | int | None = option(None, "A table's column of row weights.")
    time: str | int | None = option(None, "A table's column of event times, if no mode has them.")
    time_format: str | None = option(
        None, "For unclear times: dmy, mdy, ymd, s, ms, us, ns, excel or a strptime pattern."
    )
    header: str | bool | None = option(
        None, "Whether a table has a header. Default: as it looks.", choices=("yes", "no")
    )
    decimal: str | None = option(None, "A table's decimal mark, if unclear.", choices=("point", "comma"))
    quotes: str | bool | None = option(
        None,
        "Whether double quotes enclose a table's fields, or are text. Default: yes, unless they enclose rows.",
        choices=("yes", "no"),
    )
    index_base: str | int | Sequence[int] | None = option(
        None, "First index, 0 or 1, for all modes or for each as 1,1,0. Default: 0 in a mode that holds a 0, else 1."
    )

    def __post_init__(self) -> None:
        for name in "header", "quotes":
            if isinstance(answer := getattr(self, name), bool):
                object.__setattr__(self, name, "yes" if answer else "no")
        super().__post_init__()
        if self.time_format is not None:
            check_format(self.time_format)

    def mode_words(self) -> list[str]:
        words = self.modes.split(",") if isinstance(self.modes, str) else self.modes or ()
        return [str(word).strip() for word in words]

    def bases(self, n_modes: int) -> Sequence[int] | None:
        if (given := self.index_base) is None:
            return None
        words = [str(word).strip() for word in (given if isinstance(given, list | tuple) else str(given).split(","))]
        if len(words) not in (1, n_modes) or not set(words) <= {"0", "1"}:
            raise InputError(f"--index-base is {given!r}; give 0 or 1, once or for each of the {n_modes} modes.")
        return list(map(int, words)) * (n_modes // len(words))

    def given(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if getattr(self, name, None) is not None]

    def refuse(self, names: Sequence[str], source: object, why: str) -> None:
        """Refuse the options among `names` that were given, since they do not apply."""
        if given := self.given(names):
            raise InputError(f"{source}: {why}, so {flag(given[0])} does not apply. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(NewDataOptions):
    """How data becomes a tensor."""

    duplicates: str | None = option(
        None,
        "What to do with a repeated cell. Default: sum counts, and keep ratings apart.",
        choices=("sum", "mean", "last", "error"),
    )
    half_life: str | None = option(None, "Age at which an event counts half, as 90d or 12h.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.half_life is not None and not duration(str(self.half_life)):
            raise InputError(f"--half-life is {self.half_life!r}; give a span such as 90d, in s, m, h, d, w or y.")
