"""The lock that lets threads query and save a model at the same time, and update it one at a time."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])

LOCK_ATTRIBUTE = "_read_write_lock"


class ReadWriteLock:
    """Many readers or one writer. A waiting writer blocks new readers, so a stream of queries cannot starve it.

    It is not reentrant.
    """

    def __init__(self) -> None:
        self._entry = threading.Lock()
        self._readers_changed = threading.Condition()
        self._reader_count = 0

    def run_as_reader(self, function: Callable[[], Any]) -> Any:
        with self._entry, self._readers_changed:
            self._reader_count += 1
        try:
            return function()
        finally:
            with self._readers_changed:
                self._reader_count -= 1
                self._readers_changed.notify()

    def run_as_writer(self, function: Callable[[], Any]) -> Any:
        with self._entry:
            with self._readers_changed:
                self._readers_changed.wait_for(lambda: self._reader_count == 0)
            return function()


def _get_lock(model: Any) -> ReadWriteLock:
    attributes = vars(model)
    return attributes.get(LOCK_ATTRIBUTE) or attributes.setdefault(LOCK_ATTRIBUTE, ReadWriteLock())  # one atomic step


def with_read_lock(method: Method) -> Method:
    """Decorate a method of a model that leaves it unchanged."""

    @functools.wraps(method)
    def call_method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return _get_lock(self).run_as_reader(lambda: method(self, *arguments, **keywords))

    return cast(Method, call_method)


def with_write_lock(method: Method) -> Method:
    """Decorate a method that changes its model."""

    @functools.wraps(method)
    def call_method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return _get_lock(self).run_as_writer(lambda: method(self, *arguments, **keywords))

    return cast(Method, call_method)
