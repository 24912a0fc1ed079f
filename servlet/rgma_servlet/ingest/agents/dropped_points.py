"""Counts the agents' points that were not stored, for /metrics and the status report."""

import threading
from typing import NamedTuple

from rgma.errors import RGMAError
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.counters import Counters

MAX_RECORD_COUNT = 200
_MAX_REASON_LENGTH = 500


class DroppedPoints(NamedTuple):
    """The points that one user sent for one table, since the servlet started."""

    # The table need not exist.
    table: str
    user: str
    point_count: int
    # The error of the last drop. The reason may quote a point's values.
    code: str
    reason: str
    # In epoch microseconds.
    time: int


class DroppedPointsTracker:
    """Keeps the `MAX_RECORD_COUNT` records with the most recent drops."""

    def __init__(self, counters: Counters, clock: Clock) -> None:
        self._counter = counters.dropped_points
        self._clock = clock
        self._lock = threading.Lock()
        self._records: dict[tuple[str, str], DroppedPoints] = {}

    def record_drop(self, table: str, user: str, point_count: int, error: RGMAError) -> None:
        """Count `point_count` points that `user` sent for `table` and that were rejected with `error`."""
        self._counter.inc(point_count)
        key, reason = (table.lower(), user), error.to_wire()["message"][:_MAX_REASON_LENGTH]
        with self._lock:
            if previous := self._records.pop(key, None):
                point_count += previous.point_count
            self._records[key] = DroppedPoints(table, user, point_count, error.code, reason, self._clock.now())
            if len(self._records) > MAX_RECORD_COUNT:
                del self._records[next(iter(self._records))]

    def get_records(self) -> list[DroppedPoints]:
        """Return the records, most recent drop first."""
        with self._lock:
            return list(reversed(self._records.values()))
