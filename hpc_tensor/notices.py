"""Delivering notices: as `NoticeWarning`s, unless an enclosing call collects them."""

import inspect
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hpc_tensor.errors import NoticeWarning

_COLLECTED: ContextVar[list[str] | None] = ContextVar("collected_notices", default=None)


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Yield the list that receives the notices of this block, instead of `warnings`."""
    token = _COLLECTED.set(notices := list[str]())
    try:
        yield notices
    finally:
        _COLLECTED.reset(token)


def get_collected_notices() -> list[str]:
    """Return the notices of the innermost `collect_notices` block so far."""
    return list(_COLLECTED.get() or ())


def issue_notices(notices: Iterable[str]) -> None:
    """Warn of each notice at the caller's line outside this package, or add it to the enclosing collection."""
    collected = _COLLECTED.get()
    for notice in notices:
        if collected is None:
            warnings.warn(notice, NoticeWarning, stacklevel=_count_package_frames() + 1)
        elif notice not in collected:
            collected.append(notice)


def log_notice(logger: logging.Logger, notice: str, is_logging_process: bool) -> None:
    """Log a notice about a running job. The command line shows the log at once, so it is not collected too."""
    if is_logging_process:
        logger.warning(notice)
    if _COLLECTED.get() is None:
        issue_notices([notice])


def _count_package_frames() -> int:
    """Return how many frames, from the caller's outwards, belong to this package or to its context managers."""
    frame, count = inspect.currentframe(), 0
    while (
        frame
        and (frame := frame.f_back)
        and frame.f_globals.get("__name__", "").partition(".")[0] in (__package__, "contextlib")
    ):
        count += 1
    return count
