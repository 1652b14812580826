"""The outcomes that are neither plain success nor a bug."""

from typing import Any

STANDARD_OUTPUT = "standard output"  # the `filename` of an OSError from writing a command's results


class InputError(ValueError):
    """The user's data, options or set-up are at fault. The message gives the cause and the remedy."""


class NoticeWarning(UserWarning):
    """The call succeeded, but its result may not be what was meant. The command line prints these as `note:`."""


class Stopped(Exception):
    """A fit stopped at a checkpoint. The same call, made again, carries on from there."""

    def __init__(self, message: str, summary: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.summary = summary or {}
