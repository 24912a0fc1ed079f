"""The intervals in which a watch was running. A key's idle time counts only within them, summed across restarts."""

from collections.abc import Sequence
from typing import NamedTuple

from rgma_servlet.common.clock import to_microseconds

# Each interval adds a term to a SQL expression.
_MAX_INTERVALS = 16
_MIN_SAVE_PERIOD_MICROS, _MAX_SAVE_PERIOD_MICROS = to_microseconds(1), to_microseconds(60)


class UptimeInterval(NamedTuple):
    start: int
    duration: int


class UptimeIntervals:
    """A watch's saved uptime intervals and the current one. All times are in microseconds."""

    def __init__(self, start_time: int, stale_after: int, saved_intervals: Sequence[Sequence[int]]) -> None:
        self._start_time = start_time
        self._stale_after = stale_after
        intervals = [UptimeInterval(start, duration) for start, duration in saved_intervals if start < start_time]
        self._earlier_intervals = _merge_intervals(_drop_old_intervals(intervals, stale_after))

    def list_intervals(self, now: int) -> list[UptimeInterval]:
        """Return the intervals to save, with the current one ending at `now`."""
        return [*self._earlier_intervals, UptimeInterval(self._start_time, max(now - self._start_time, 0))]

    def is_save_due(self, saved_intervals: Sequence[Sequence[int]], now: int) -> bool:
        """Return whether enough uptime is unsaved. Saves are more frequent at first, so that a short uptime counts."""
        saved_duration = sum(duration for start, duration in saved_intervals if start == self._start_time)
        unsaved_duration = now - self._start_time - saved_duration
        save_period = min(max(self._stale_after // 10, _MIN_SAVE_PERIOD_MICROS), _MAX_SAVE_PERIOD_MICROS)
        return unsaved_duration > min(saved_duration, save_period)

    def build_stale_time_sql(self, arrival_sql: str) -> str:
        """Return the SQL for the time at which a key becomes stale, if its last tuple arrived at `arrival_sql`."""
        elapsed_terms = "".join(
            f" - least(greatest({interval.start + interval.duration} - {arrival_sql}, 0), {interval.duration})"
            for interval in self._earlier_intervals
        )
        stale_time = f"greatest({arrival_sql}, {self._start_time}) + {self._stale_after}{elapsed_terms}"
        return f"greatest({stale_time}, {self._start_time})"


def _drop_old_intervals(intervals: list[UptimeInterval], stale_after: int) -> list[UptimeInterval]:
    """Keep only the newest intervals that add up to `stale_after`: a key that was idle through them is stale."""
    while sum(interval.duration for interval in intervals[1:]) >= stale_after:
        del intervals[0]
    return intervals


def _merge_intervals(intervals: list[UptimeInterval]) -> list[UptimeInterval]:
    """Merge the shortest adjacent pairs down to `_MAX_INTERVALS`.

    The later interval of a pair is moved earlier, so a key may become stale late, but never early.
    """
    while len(intervals) > _MAX_INTERVALS:
        duration, index = min(
            (intervals[left].duration + intervals[left + 1].duration, left) for left in range(len(intervals) - 1)
        )
        intervals[index : index + 2] = [UptimeInterval(intervals[index].start, duration)]
    return intervals
