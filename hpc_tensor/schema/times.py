"""The axes of time: calendar bins, fixed windows, windows of equal event count, and cycles."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.order_statistics import OrderStatistics
from hpc_tensor.schema.dates import DAY, WEEKDAYS, duration, seconds_of, word_number
from hpc_tensor.schema.ids import UNKNOWN

SCALES = "day, week, month, year, a window such as 30d or 6h, q20 for 20 bins of equal count, hour or weekday"
_CYCLES = {"hour": 24, "weekday": 7}
_CALENDAR = {"month": "M8[M]", "year": "M8[Y]"}
_MONDAY = -3 * DAY  # the last before 1970


def _width(scale: str) -> int | None:
    seconds = duration({"day": "1d", "weekday": "1d", "week": "1w", "hour": "1h"}.get(scale, scale))
    return int(seconds) if seconds and seconds.is_integer() else None


def is_scale(scale: str) -> bool:
    return scale in _CALENDAR or bool(_width(scale) or re.fullmatch(r"q[1-9][0-9]{0,5}", scale))


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """Its ids are times. One before the first bin falls into the first, and one after the last into the last."""

    name: str
    scale: str
    size: int
    first: int = 0  # the first bin's number, counted from 1970
    edges: np.ndarray | None = None  # where bins of equal count begin, in seconds
    spelling: str | None = None  # the --time-format of the data

    @classmethod
    def covering(
        cls, name: str, scale: str, seconds: np.ndarray, spelling: str | None, allgather: Callable[[Any], list[Any]]
    ) -> "TimeAxis":
        """Return the axis for every process's `seconds`. Collective."""
        axis = cls(name, scale, _CYCLES.get(scale, 0), spelling=spelling)
        if scale in _CYCLES:
            return axis
        ends = np.concatenate(allgather([seconds.min(), seconds.max()] if len(seconds) else []))
        if scale[0] == "q":
            edges = _equal_count_edges(seconds, int(scale[1:]), allgather)
            return replace(axis, size=len(edges), edges=edges)
        bins = axis._bins(ends)
        return replace(axis, first=int(bins.min()), size=int(np.ptp(bins)) + 1)

    @property
    def order(self) -> str:
        return "cycle" if self.scale in _CYCLES else "line"

    @property
    def _origin(self) -> int:
        return _MONDAY if self.scale in ("week", "weekday") or self.scale[-1] == "w" else 0

    def _bins(self, seconds: np.ndarray) -> np.ndarray:
        if self.edges is not None:
            return np.searchsorted(self.edges, seconds, side="right") - 1
        bins = (np.floor(seconds).astype(np.int64) - self._origin) // (_width(self.scale) or DAY)
        if self.scale in _CALENDAR and len(bins):  # NumPy's calendar is slow, so it is asked once a day
            days = np.arange(bins.min(), bins.max() + 1)
            days, places = (days, bins - days[0]) if len(days) < len(bins) else (bins, slice(None))
            return days.astype("M8[D]").astype(_CALENDAR[self.scale]).astype(np.int64)[places]
        return bins % self.size if self.scale in _CYCLES else bins

    @property
    def bin_seconds(self) -> float | None:
        """The width of a bin, on average for months and years; None where the bins do not grow with the time span."""
        if self.scale in _CYCLES or self.edges is not None:
            return None
        return _width(self.scale) or 365.25 * DAY / (12 if self.scale == "month" else 1)

    def contains_bins(self, other: "TimeAxis") -> bool:
        """Return whether each bin of `other` lies within one bin of this axis, so that its id determines that bin."""
        if self.edges is not None or other.edges is not None:
            return np.array_equal(self.edges, other.edges)  # type: ignore[arg-type]
        if self.scale == other.scale or (self.scale, other.scale) == ("year", "month"):
            return True
        width = _width(other.scale)
        if other.scale in _CYCLES or width is None:
            return False
        return (_width(self.scale) or DAY) % width == 0 and (self._origin - other._origin) % width == 0

    def of_seconds(self, seconds: np.ndarray) -> np.ndarray:
        """Return the int64 index of each Unix time."""
        return np.clip(self._bins(seconds) - self.first, 0, self.size - 1)

    def indices(self, ids: Any) -> np.ndarray:
        if self.scale not in _CYCLES or (isinstance(ids, np.ndarray) and ids.dtype.kind == "M"):
            return self.of_seconds(self.parse_seconds(ids))
        found = np.fromiter(map(self._named, ids), np.int64, len(ids))
        if len(times := np.flatnonzero(found == UNKNOWN)):
            found[times] = self.of_seconds(seconds_of([ids[n] for n in times], self.spelling, self.name))
        return found

    def parse_seconds(self, ids: Any) -> np.ndarray:
        """A year's own id, as 2024, is that year, whatever unit the data's numbers had."""
        are_years = self.scale == "year" and all(re.fullmatch(r"[12]\d{3}", str(id)) for id in ids)
        return seconds_of(ids, None if are_years else self.spelling, self.name)

    def _named(self, id: Any) -> int:
        """Return the index of a weekday's name or an hour's number, and UNKNOWN for what may be a time."""
        text = str(id).strip().lower().removesuffix(".0")
        if not (text.isdecimal() and len(text) < 3):
            day = word_number(text, WEEKDAYS) if self.scale == "weekday" and text.isalpha() else None
            return UNKNOWN if day is None else day
        if self.scale == "hour" and int(text) < self.size:
            return int(text)
        raise InputError(
            f"{self.name} is given {text}. Give a time, or {'0 to 23' if self.scale == 'hour' else 'Mon to Sun'}."
        )

    def ids(self, indices: np.ndarray) -> np.ndarray:
        """Return each bin's start as ISO text; for a cycle, the hour's number or the weekday's name."""
        bins = np.asarray(indices, np.int64) + self.first
        if self.scale in _CYCLES:
            return bins if self.scale == "hour" else np.array([day[:3].title() for day in WEEKDAYS], object)[bins]
        if self.edges is not None:
            starts = np.round(self.edges[bins] * 1e3).astype("M8[ms]")
            starts = starts if (self.edges % 1).any() else starts.astype("M8[s]")
        elif width := _width(self.scale):
            starts = (bins * width + self._origin).astype("M8[s]").astype("M8[s]" if width % DAY else "M8[D]")
        else:
            starts = bins.astype(_CALENDAR[self.scale])
        return np.datetime_as_string(starts).astype(object)

    def extended(self, ids: Any) -> "TimeAxis":
        """Add the bins up to the latest time. Cycles, and bins of equal count, never grow."""
        if self.scale in _CYCLES or self.edges is not None or len(ids) == 0:
            return self
        size = int(self._bins(self.parse_seconds(ids)).max()) + 1 - self.first
        return replace(self, size=size) if size > self.size else self

    def to_tree(self) -> dict[str, Any]:
        return {
            "kind": "time",
            "name": self.name,
            "scale": self.scale,
            "size": self.size,
            "first": self.first,
            "edges": self.edges,
            "spelling": self.spelling,
        }

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "TimeAxis":
        return cls(tree["name"], tree["scale"], tree["size"], tree["first"], tree["edges"], tree["spelling"])


def _equal_count_edges(seconds: np.ndarray, n_bins: int, allgather: Callable[[Any], list[Any]]) -> np.ndarray:
    positions = sum(allgather(len(seconds))) * np.arange(n_bins) // n_bins
    return np.unique(find_order_statistics(seconds, positions, allgather))


def find_order_statistics(
    seconds: np.ndarray, positions: np.ndarray, allgather: Callable[[Any], list[Any]]
) -> np.ndarray:
    """Return the times, to a millisecond, at `positions` in the sorted times of all processes. Collective."""
    return OrderStatistics([np.sort(np.floor(seconds * 1e3))], allgather).select(positions) / 1e3
