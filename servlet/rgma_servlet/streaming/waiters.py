"""The reads that wait for rows, and an index of those that have an equality filter. All of it runs on the loop."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from rgma_servlet.query.frames import Frame
from rgma_servlet.sql.selection import ContinuousQuery
from rgma_servlet.streaming.scan import ScanRequest, move_cursor
from rgma_servlet.streaming.scan_cache import IndexedRange

# Returns a frame's bytes in one content type, and caches them in the frame.
type FrameEncoder = Callable[[Frame], bytes]


@dataclass(eq=False, slots=True)
class Waiter:
    """One wait of a read. The cursor of `request` advances over the records that do not match."""

    request: ScanRequest
    encode_frame: FrameEncoder
    # Whether the next scan ends the wait, even if it finds no rows.
    is_due: bool
    future: asyncio.Future[None]
    # The outcome of the scan that ended the wait, if one did.
    frame: Frame | None = None
    error: Exception | None = None
    is_scanning: bool = False
    index: WaiterIndex | None = None

    def end_wait(self) -> None:
        """End the wait. A scan in progress finishes first, so that a slow scan is never abandoned and repeated."""
        self.is_due = True
        if not (self.is_scanning or self.future.done()):
            self.future.set_result(None)


class WaiterIndex:
    """Waiters by the values of their equality filters on one column, such as `host = 'wn1'`.

    They share one position, so a range of records costs nothing for those that it cannot match.
    """

    def __init__(self, query: ContinuousQuery, record: int) -> None:
        # Any query with a filter on this column, to identify the indexed ranges.
        self.query = query
        # No waiter matches a record between its own cursor and `record`. `_epoch` is that of the preceding record.
        self.record = record
        self._epoch = 0
        self._waiters_by_value: dict[str | None, set[Waiter]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiters_by_value)

    def add_waiter(self, waiter: Waiter) -> None:
        """Add a waiter whose cursor is not before `record`."""
        waiter.index = self
        for value in _get_values(waiter):
            self._waiters_by_value.setdefault(value, set()).add(waiter)

    def remove_waiter(self, waiter: Waiter) -> None:
        """Remove `waiter`, and move its cursor to the shared position."""
        waiter.index = None
        for value in _get_values(waiter):
            waiters = self._waiters_by_value[value]
            waiters.remove(waiter)
            if not waiters:
                del self._waiters_by_value[value]
        query, rule, cursor, max_count = waiter.request
        if self.record > cursor.position.record:
            waiter.request = ScanRequest(query, rule, move_cursor(cursor, self._epoch, self.record, 0), max_count)

    def advance_past(self, record_range: IndexedRange | None) -> set[Waiter]:
        """Advance past `record_range`, after removing the waiters that may match in it. Return those.

        With None, which stands for unreadable records, all waiters are removed.
        """
        values = self._waiters_by_value.keys()
        matching_values = values & record_range.values if record_range else values
        waiters = set[Waiter]().union(*map(self._waiters_by_value.__getitem__, matching_values))
        for waiter in waiters:
            self.remove_waiter(waiter)
        if record_range:
            self.record, self._epoch = record_range.stop, record_range.epoch
        return waiters


def _get_values(waiter: Waiter) -> frozenset[str]:
    assert waiter.request.query.equality_filter
    return waiter.request.query.equality_filter.allowed_values
