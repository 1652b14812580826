"""Refusing the few times that lie far from all others, such as a mistyped year or the placeholder 9999-12-31.

One such time would add millions of empty bins, or under a half-life would take all the weight from the other events.
"""

import numpy as np

from hpc_tensor.schema.readings import Witness
from hpc_tensor.schema.times import TimeAxis, find_order_statistics

_YEAR_SECONDS = 365.25 * 86400
# The largest fraction of the rows, at either end, that are outliers, and the least gap in seconds that sets them apart.
_OUTLIER_LIMITS = ((0.02, 0.0), (0.4, 100 * _YEAR_SECONDS))
_SAMPLE_SIZE = 4096
_SAMPLE_MARGIN = 0.08  # of the rows, for the error of a sample's quantile
_MAX_EMPTY_BINS = 5000  # in one gap, unless it is within _MAX_GAP_RATIO times the span of the other times
_MAX_GAP_RATIO = 10
_MAX_GAP_HALF_LIVES = 10  # before the newest outliers, unless that is within the span of the other times
_MIN_DECAYED_ROWS = 20  # among fewer, one row is no outlier
_MAX_UPDATE_GAP_HALF_LIVES = 32  # after which nothing would be left of a model's events
_MAX_PAUSE_SECONDS = 10 * _YEAR_SECONDS  # such a gap before most of a batch is a pause in the events, up to this length


def refuse_distant_bins(seconds: np.ndarray, axis: TimeAxis, witness: Witness) -> None:
    """Refuse outliers that would stretch a new `axis` over many empty bins. Collective."""
    if axis.bin_seconds and axis.size > _MAX_EMPTY_BINS:
        is_early, is_late = _find_outliers(seconds, _MAX_EMPTY_BINS * axis.bin_seconds, _MAX_GAP_RATIO, witness)
        witness.refuse(
            is_early | is_late,
            f"which is so far from the other times that {axis.name} would have {axis.size:,} bins, most of them "
            "empty. Correct the time, or use wider bins or bins of equal count, such as :q20.",
        )


def refuse_distant_new_bins(indices: np.ndarray, old_size: int, axis: TimeAxis, witness: Witness) -> None:
    """Refuse new events, at `indices` of the extended `axis`, that lie beyond a long run of empty bins."""
    max_gap = max(_MAX_EMPTY_BINS, _MAX_GAP_RATIO * old_size)
    if axis.size - old_size > max_gap:
        used = np.union1d(indices[indices >= old_size], [old_size - 1])
        first_distant = used[1:][np.diff(used) > max_gap].min(initial=axis.size)
        witness.refuse(
            indices >= first_distant,
            f"which is so far after the other times that {axis.name} would grow from {old_size:,} to {axis.size:,} "
            "bins. Correct the time, or fit the model again.",
        )


def refuse_distant_latest(seconds: np.ndarray, half_life: float, witness: Witness) -> None:
    """Refuse late outliers, against which all the other events would decay to nothing. Collective."""
    if sum(witness.allgather(len(seconds))) >= _MIN_DECAYED_ROWS:
        witness.refuse(
            _find_outliers(seconds, _MAX_GAP_HALF_LIVES * half_life, 1, witness)[1],
            f"which is over {_MAX_GAP_HALF_LIVES} half-lives after nearly all the other events, so they would have no "
            "weight. Correct the time, or give a longer --half-life.",
        )


def refuse_distant_new_times(seconds: np.ndarray, latest: float, half_life: float, witness: Witness) -> None:
    """Refuse new events for a model with a `half_life`, whose newest event is at `latest`, if they are outliers."""
    if seconds.max(initial=latest) - latest <= _MAX_GAP_HALF_LIVES * half_life:
        return
    refuse_distant_latest(seconds, half_life, witness)
    later = np.union1d(seconds[seconds > latest], [latest])
    gaps, later_counts = np.diff(later), len(seconds) - np.searchsorted(np.sort(seconds), later[1:])
    is_pause = (2 * later_counts >= len(seconds)) & (gaps <= _MAX_PAUSE_SECONDS)
    witness.refuse(
        seconds >= later[1:][(gaps > _MAX_UPDATE_GAP_HALF_LIVES * half_life) & ~is_pause].min(initial=np.inf),
        f"which is over {_MAX_UPDATE_GAP_HALF_LIVES} half-lives after the events before it, so they would have no "
        "weight. Correct the time, or fit the model again.",
    )


def _find_outliers(
    seconds: np.ndarray, min_gap_seconds: float, gap_ratio: float, witness: Witness
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the early and the late outliers. Collective.

    A gap of over `min_gap_seconds`, and of over `gap_ratio` times the span of the central times, separates them.
    """
    masks = [
        _find_outer_times(seconds, fraction, max(min_gap_seconds, gap_seconds), gap_ratio, witness)
        for fraction, gap_seconds in _OUTLIER_LIMITS
    ]
    is_early, is_late = np.logical_or.reduce(masks)
    return is_early, is_late


def _find_outer_times(
    seconds: np.ndarray, fraction: float, min_gap_seconds: float, gap_ratio: float, witness: Witness
) -> tuple[np.ndarray, np.ndarray]:
    """Do `_find_outliers` for at most this `fraction` of the rows at either end. Collective."""
    allgather, none = witness.allgather, np.zeros(len(seconds), bool)
    find_max = lambda times: max(allgather(times.max(initial=-np.inf)))  # noqa: E731
    count, low, high = sum(allgather(len(seconds))), -find_max(-seconds), find_max(seconds)
    if count < 3:
        return none, none
    # The middle of a sample spans less than the central times do, so most data needs no sort.
    sample = np.concatenate(allgather(seconds[:: 1 + count // _SAMPLE_SIZE]))
    quantiles = fraction + _SAMPLE_MARGIN, 1 - fraction - _SAMPLE_MARGIN
    sample_span = np.ptp(np.quantile(sample, quantiles, method="nearest")) if count > _SAMPLE_SIZE else 0.0
    if high - low <= sample_span + max(min_gap_seconds, gap_ratio * sample_span):
        return none, none
    outlier_count = max(1, int(fraction * count))
    first, last = find_order_statistics(seconds, np.array([outlier_count, count - 1 - outlier_count]), allgather)
    gap = max(min_gap_seconds, gap_ratio * (last - first))

    def find_late(times: np.ndarray, end: float) -> np.ndarray:
        """Follow the times after `end` for as long as each is within `gap` of the one before."""
        while (reached := find_max(times[times <= end + gap])) > end:
            end = reached
        return times > end + gap

    return find_late(-seconds, -first), find_late(seconds, last)
