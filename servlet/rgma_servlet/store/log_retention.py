"""Log retention: trims a table's log to the replay window, and enforces `max_log_size`."""

from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from rgma.error_codes import ErrorCode
from rgma.errors import GapError, TemporaryError
from rgma_servlet.common.clock import to_microseconds
from rgma_servlet.common.settings import Settings
from rgma_servlet.sessions.instances import EXPIRED
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.store.retention_clock import RetentionClock
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.table_log import TableLog

# A log rolls this fraction of `replay_window` after a DELETE, so that frequent DELETEs make few segments.
_ROLL_DELAY_FRACTION = 1 / 24


class LogRetention:
    """Trims table logs, but never past a record that the store, a consumer or a republisher still needs."""

    def __init__(
        self,
        tracker: SessionTracker,
        store: Store,
        applier: Applier,
        log_writer: LogWriter,
        settings: Settings,
        clock: RetentionClock,
    ) -> None:
        self._tracker = tracker
        self._store = store
        self._applier = applier
        self._log_writer = log_writer
        self._settings = settings
        self._clock = clock
        # By log and record number. Reading a record again could cost 64 MiB.
        self._record_times: WeakKeyDictionary[TableLog, dict[int, int]] = WeakKeyDictionary()
        # Each takes a table id, and yields (first retained record, display name) for its republishers.
        self.hold_providers: list[Callable[[int], Iterable[tuple[int, str]]]] = []

    def trim_log(self, log: TableLog) -> None:
        """Remove the segments of `log` that are outside `replay_window` or `replay_size`."""
        boundaries = log.segments.get_boundaries()
        self._isolate_deletions(log, boundaries[-1][0])
        if len(boundaries) < 2:
            return
        second_segment_start, size = boundaries[1]
        cutoff_time = self._clock.now() - to_microseconds(self._settings.replay_window)
        # Test a single record, so that a log with nothing to trim is not searched every second.
        if size >= self._settings.replay_size or self._is_written_before(log, second_segment_start - 1, cutoff_time):
            beyond_size = [first_record for first_record, size in boundaries if size >= self._settings.replay_size]
            self._trim_before(log, max([log.find_first_record_at(cutoff_time), *beyond_size]))

    def enforce_size_limit(self, log: TableLog) -> None:
        """At `max_log_size`, trim into the replay window, but never past unread records.

        Raises `TemporaryError` (`log_full`) if a consumer or a republisher keeps the log at the limit.
        """
        limit = self._settings.max_log_size
        if log.segments.size < limit:
            return
        self._applier.catch_up(log)
        log.flush_idempotency_records()
        starts_within_limit = (first_record for first_record, size in log.segments.get_boundaries() if size < limit)
        blocker_names = self._trim_before(log, next(starts_within_limit, log.end))
        if log.segments.size >= limit and blocker_names:
            names = ", ".join(blocker_names[:5])
            reason = (
                f"the log of {log.table.name} has reached max_log_size ({limit:,} bytes), and is held by "
                f"{names}; let each catch up, or drop it"
            )
            raise TemporaryError(ErrorCode.LOG_FULL, reason)

    def _isolate_deletions(self, log: TableLog, active_segment_start: int) -> None:
        """Make the segment with a DELETE trimmable. In a quiet table, it would keep the removed tuples for ever."""
        if not (deletions := self._store.get_progress(log.table.id).deletions):
            return
        record = next((deletion.record for deletion in deletions if deletion.record >= active_segment_start), None)
        cutoff_time = self._clock.now() - to_microseconds(self._settings.replay_window * _ROLL_DELAY_FRACTION)
        if record is not None and self._is_written_before(log, record, cutoff_time):
            log.roll_if_idle()
        elif record is None and active_segment_start == log.appended_end and deletions[-1].record >= log.segments.first:
            # The newest record is never trimmed, so an empty one must follow.
            self._log_writer.write(log, Vector(0, 0, len(log.table.columns), history=False, latest=False), wait=True)

    def _is_written_before(self, log: TableLog, number: int, time: int) -> bool:
        """As `TableLog.is_written_before`, but a repeated call for the same `number` reads nothing."""
        if number not in (times := self._record_times.get(log, {})):
            times = {other: other_time for other, other_time in times.items() if other >= log.segments.first}
            try:
                self._record_times[log] = times = times | {number: log.read(number, 1)[0].time}
            except GapError:  # The record was trimmed concurrently.
                return True
        return times[number] < time

    def _trim_before(self, log: TableLog, target_record: int) -> list[str]:
        """Trim the segments before `target_record`. Return the names of the readers that block it, slowest first."""
        # The newest record is retained, since it records the time of its predecessors.
        applied_record = self._store.get_position(log.table.id)
        target_record = min(target_record, log.end - 1, log.deduplication_position, applied_record)
        trim_boundary = max(
            first_record
            for first_record, _ in log.segments.get_boundaries()
            if first_record <= max(target_record, log.segments.first)
        )
        stored_table = self._store.get_table(log.table.id)
        if trim_boundary > max(log.segments.first, stored_table.committed.progress.next_record):
            with self._tracker.lock:
                is_blocked = any(record <= log.segments.first for record, _ in self._list_holds(log))
            if not is_blocked:
                stored_table.flush()
        committed_record = stored_table.committed.progress.next_record
        with self._tracker.lock:
            holds = sorted(self._list_holds(log), key=lambda hold: hold[0])
            self._tracker.sync()  # After a crash, no consumer may resume in the trimmed range.
            log.segments.trim(min([trim_boundary, committed_record, *(record for record, _ in holds)]))
        return [name for record, name in holds if record < trim_boundary]

    def _list_holds(self, log: TableLog) -> Iterable[tuple[int, str]]:
        for list_holds in self.hold_providers:
            yield from ((record, name) for record, name in list_holds(log.table.id) if record >= log.segments.first)
        for consumer in self._tracker.consumers.values():
            record = consumer.cursor.position.record
            if consumer.table_id != log.table.id or consumer.state == EXPIRED:
                continue
            if consumer.max_lag is not None:
                record = max(record, log.find_first_record_at(self._clock.now() - to_microseconds(consumer.max_lag)))
            # A consumer that already has a gap does not need the remaining records.
            if record >= log.segments.first:
                yield record, consumer.name or f"the unnamed consumer {consumer.id}"
