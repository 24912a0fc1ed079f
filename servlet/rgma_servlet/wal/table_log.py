"""One table's log: appends with group commit, deduplication of retries, and notification of readers."""

import logging
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from time import perf_counter
from typing import Any, cast

import msgspec

from rgma.codec import wire
from rgma.cursor import Position
from rgma.error_codes import ErrorCode
from rgma.errors import GapError, PermanentError, RGMAError, TemporaryError
from rgma.log import CORRUPTION_ADVICE, Log, Record
from rgma_servlet.common.clock import Clock
from rgma_servlet.model.tables import Table
from rgma_servlet.wal import records
from rgma_servlet.wal.deduplication import EMPTY_DIGEST, DeduplicationIndex
from rgma_servlet.wal.drafts import SegmentDraft
from rgma_servlet.wal.file_logs import CommittedLog
from rgma_servlet.wal.quarantine import QuarantineError, UnopenedLog, describe_quarantine
from rgma_servlet.wal.records import Cleanup, IdempotencyRecord, LogEntry, LostRecord, Vector
from rgma_servlet.wal.staging import PendingAppend, StagedRecord

logger = logging.getLogger(__name__)

_SCAN_BYTES = 8 << 20
_INDEXED_APPEND = PendingAppend(is_durable=True)


class LogWrite(msgspec.Struct, gc=False):
    """A vector or a clean-up to append, unless it is a retry."""

    log: TableLog
    content: Vector | Cleanup
    body: bytes | memoryview = b""
    # False for a `stream` producer: a background job syncs the record.
    waits_for_sync: bool = True
    # Other idempotency records under which this write may already be stored.
    earlier_records: Sequence[IdempotencyRecord] = ()
    # No earlier attempt has a lower record number, so a deduplication index that ends before it need not be searched.
    first_possible_record: int = -1
    # Set by `TableLog.append`: the write's record, that of its first attempt, or the reason why it was rejected.
    append: PendingAppend = msgspec.field(default_factory=PendingAppend)

    @property
    def backlog_size(self) -> int:
        """The bytes that this write adds to the store's backlog."""
        return records.scale_for_store(self.content, getattr(self.content, "decoded_size", 0) or len(self.body))


class AppendResult(msgspec.Struct, gc=False):
    # The log's last record, unless it is durable. Its sync covers all the writes and their first attempts.
    unsynced: PendingAppend | None
    # The inserts that were appended and their tuples, without retries and the registry's rows.
    vector_count: int = 0
    tuple_count: int = 0


class TableLog:
    """A table's write-ahead log. It is thread-safe. `segments` is the underlying `Log`, which stores the payloads."""

    def __init__(
        self,
        table: Table,
        open_segments: Callable[..., Log],
        store_position: int,
        deduplication_index: DeduplicationIndex,
        clock: Clock,
    ) -> None:
        """Open and recover the log, or quarantine the table if the log is corrupt.

        `open_segments` is `LogManager.open` for this table's log. `store_position` is the number of the first record
        that the store has not applied.
        """
        self.table = table
        # Once set, reads and appends raise QuarantineError until the servlet restarts.
        self.quarantine_reason: str | None = None
        self.deduplication_index = deduplication_index
        self._clock = clock
        # Acquired before _lock. The thread that holds it syncs for all waiting threads.
        self._sync_lock = threading.Lock()
        self._index_lock = threading.Lock()  # Acquired before _lock. Serialises flushes to the deduplication index.
        self._lock = threading.Lock()  # Guards everything below.
        self._unsynced: deque[PendingAppend] = deque()
        # The idempotency records that are not in the deduplication index yet, by series and number.
        self._unindexed: dict[tuple[bytes, int], tuple[IdempotencyRecord, PendingAppend]] = {}
        self._next_number = self._last_time = 0
        # No DELETE has this record number or a higher one.
        self.deletions_end = 0
        # Counts the appended writes other than line protocol, any of which may have changed a point.
        self.other_write_count = 0
        # The end of the log when it was opened.
        self.recovered_end = 0
        # Decoded bytes per stored byte in the last `read`, so that the next one fetches few records that it cannot use.
        self._expansion_ratio = 1
        self._is_dropped = False
        self._is_stopped = False
        # Called by `wake_readers`, on its thread. They must neither block nor raise.
        self.wakeup_listeners: list[Callable[[], None]] = []
        # The number of wake-ups for events other than new records, such as a change of grants.
        self.alert_count, self._alert_counter = 0, count(1)
        # Called with the duration of each sync, in seconds.
        self.on_sync: Callable[[float], None] = lambda _: None
        # The number of the first record that the deduplication index does not cover.
        self.deduplication_position = deduplication_index.get_position(table.id)
        try:
            self.segments = open_segments(min_end=max(store_position, self.deduplication_position))
        except PermanentError as error:
            if error.code != ErrorCode.LOG_DAMAGED:
                raise
            self.segments = cast(Log, UnopenedLog(self._quarantine_table(error).reason))
        with suppress(QuarantineError):
            self._recover_state(store_position)

    def _recover_state(self, store_position: int) -> None:
        self._next_number = self.deletions_end = self.recovered_end = self.end
        self._check_positions(store_position)
        self._last_time = self._read_entry(self.end - 1).time if self.end > self.segments.first else 0
        for entry in self._scan_entries(self.deduplication_position):
            for idempotency_record in records.list_idempotency_records(entry.content):
                recovered_append = PendingAppend(entry.number, is_durable=True)
                self._unindexed[idempotency_record[:2]] = idempotency_record, recovered_append

    @property
    def end(self) -> int:
        """The number after the last durable record. Readers see only earlier records."""
        return self.segments.synced

    @property
    def appended_end(self) -> int:
        """The number after the last appended record, durable or not.

        After an in-doubt sync, no writer may be waiting for these records.
        """
        return self._next_number

    def _check_positions(self, store_position: int) -> None:
        """Check that the positions of the store and of the deduplication index are within the log."""
        positions = {"history and latest stores": store_position, "deduplication records": self.deduplication_position}
        for component, position in positions.items():
            if self.segments.first <= position <= self.end:
                continue
            reason = (
                f"the log of {self.table.name} holds records {self.segments.first} to {self.end}, but the {component} "
                f"are at position {position}: files are missing from the data directory, or are from different times"
            )
            error = PermanentError(ErrorCode.LOG_DAMAGED, f"{reason}; {CORRUPTION_ADVICE}")
            # If the other position is within the log, this component's file is lost, which affects every table.
            is_file_lost = position == 0 and max(positions.values()) >= self.segments.first
            raise error if is_file_lost else self._quarantine_table(error)

    def get_position(self, number: int) -> Position:
        """Return the position just before record `number`. It is valid in every log that has all earlier records."""
        return Position(self.segments.id, self.segments.lineage.get_epoch_id(number - 1), number)

    def contains_position(self, position: Position) -> bool:
        """Return whether all records before `position` also precede it in this log."""
        end = self.segments.lineage.get_epoch_end(position.epoch, self.end)
        return position.log == self.segments.id and end is not None and (position.record, position.row) <= (end, 0)

    def skip_lost_records(self, start: int) -> int:
        """Return the first record number from `start` that is neither trimmed nor discarded by a repair."""
        entries = self._scan_entries(max(start, self.segments.first))
        end = self.end
        return next((entry.number for entry in entries if not isinstance(entry.content, LostRecord)), end)

    def find_append(self, idempotency_record: IdempotencyRecord) -> PendingAppend | None:
        """Return the earlier append with `idempotency_record`, or None. Raises `key_conflict` if its digest differs."""
        self.check_not_quarantined()  # The first attempt may be the corrupt record.
        with self._lock:
            return self._find_append(idempotency_record)

    def roll_if_idle(self) -> None:
        """Start a new segment, so that the existing records can be trimmed, unless some are not synced yet."""
        with self._sync_lock, self._lock:
            self.check_available()
            if self.segments.synced == self.segments.end:
                self.segments.roll()

    def write_draft(self, write: LogWrite) -> SegmentDraft | None:
        """Write a large vector's body while other appends continue. Return None if it is smaller, or a retry."""
        self.check_available()
        idempotency_record = write.content.idempotency_record
        if not isinstance(self.segments, CommittedLog) or (idempotency_record and self.find_append(idempotency_record)):
            return None
        prefix = records.encode_entry(self._clock.now(), self._last_time, write.content, b"")
        return self.segments.write_draft(len(prefix), write.body)

    def append_draft(self, write: LogWrite, draft: SegmentDraft) -> AppendResult:
        """As `append`, for a `write` that was passed to `write_draft`."""
        with self._sync_lock:
            return self.append([write], draft)

    def append(self, writes: Sequence[LogWrite], draft: SegmentDraft | None = None) -> AppendResult:
        """Append the `writes` that are not retries, in order and with one system call, and set `append` on each.

        It does not sync. Raises if the log is unavailable.
        """
        staged: list[StagedRecord] = []
        with self._lock:
            self.check_available()
            for write in writes:
                content = write.content
                idempotency_record = content.idempotency_record
                if idempotency_record and (earlier_append := self._find_first_attempt(write, idempotency_record)):
                    write.append = earlier_append
                    continue
                self.other_write_count += type(content) is not Vector or content.nanoseconds is None
                if not (staged and staged[-1].try_join(content, write.body)):
                    staged.append(StagedRecord(PendingAppend(self._next_number + len(staged)), [content], [write.body]))
                write.append = pending_append = staged[-1].pending
                if idempotency_record:
                    self._unindexed[idempotency_record[:2]] = idempotency_record, pending_append
            return self._write_records(staged, draft)

    def try_commit(self, write: LogWrite) -> bool:
        """As `append` and `sync`, in half the time, for a new small vector while the log is idle.

        Otherwise return False, with no effect. After a `TemporaryError`, the vector is not stored.
        """
        if not self._lock.acquire(blocking=False):
            return False
        try:
            self.check_available()
            content, number = write.content, self._next_number
            idempotency_record = content.idempotency_record
            if self._unsynced or (idempotency_record and self._find_first_attempt(write, idempotency_record)):
                return False
            self.other_write_count += type(content) is not Vector or content.nanoseconds is None
            now = self._clock.now()
            if not self.segments.try_commit(records.encode_entry(now, self._last_time, content, write.body), number):
                return False
            self._next_number, self._last_time = number + 1, now
            if idempotency_record:
                self._unindexed[idempotency_record[:2]] = idempotency_record, PendingAppend(number, True)
        finally:
            self._lock.release()
        if self.wakeup_listeners:
            self.wake_readers(is_alert=False)
        return True

    def wait_until_durable(self, pending_append: PendingAppend) -> None:
        """Sync the log, unless another sync has resolved `pending_append`. Raises `TemporaryError` if that fails."""
        in_doubt_error = sync_logs({self: pending_append}).get(self)
        if not pending_append.is_durable and (failure := pending_append.failure or in_doubt_error):
            raise TemporaryError(failure.code, failure.reason)

    def wait_for_running_sync(self) -> None:
        with self._sync_lock:
            pass

    def sync(self) -> None:
        """Sync all pending appends, including those that no writer waits for.

        Raises `TemporaryError` if some remain in doubt: neither durable nor discarded.
        """
        if self._unsynced and (error := sync_logs({self: None}).get(self)):
            raise error
        self.check_not_quarantined()

    def read(self, start: int, max_bytes: int, stop: int | None = None) -> list[LogEntry]:
        """Return consecutive durable entries from record `start` and before `stop`, or none at the end of the log.

        `max_bytes` is a soft limit on both their stored and their decoded size. Raises `GapError` if `start` has been
        trimmed.
        """
        self.check_available()
        entries: list[LogEntry] = []
        column_count, stored_size, decoded_size = len(self.table.columns), 0, 0
        for record in self._read_records(start, max(max_bytes // self._expansion_ratio, 1), stop):
            entries.append(entry := records.decode_entry(record))
            stored_size += len(record.payload)
            if (decoded_size := decoded_size + entry.get_decoded_size(column_count)) >= max_bytes:
                break
        if entries:
            self._expansion_ratio = max(decoded_size // stored_size, 1)
        return entries

    def wake_readers(self, is_alert: bool = True) -> None:
        """Call `wakeup_listeners`. `is_alert` means that something changed other than the end of the log."""
        if is_alert:
            self.alert_count = next(self._alert_counter)
        for listener in tuple(self.wakeup_listeners):
            listener()

    def get_lag(self, record: int) -> dict[str, Any]:
        """Return a reader's lag at record number `record`: `lag_records`, and `lag`, that record's age in seconds.

        Both are None if the record is unreadable.
        """
        try:
            ages = [(self._clock.now() - entry.time) / 1e6 for entry in self.read(record, 1)]
        except RGMAError:
            return {"lag_records": None, "lag": None}
        return {"lag_records": self.end - record, "lag": max([0.0, *ages])}

    def find_first_record_at(self, time: int) -> int:
        """Return the first untrimmed record that was written at `time` (epoch microseconds) or later."""
        first = self.segments.first
        return first + bisect_left(
            range(first, self.end), True, key=lambda number: not self.is_written_before(number, time)
        )

    def is_written_before(self, number: int, time: int) -> bool:
        """Return whether record `number` is trimmed or was written before `time`."""
        try:
            return number < self.segments.first or self._read_entry(number).time < time
        except GapError:  # The record was trimmed concurrently.
            return True

    def find_replay_start(self, time: int) -> int:
        """As `find_first_record_at`, but raise `GapError` if a record written at `time` or later has been trimmed."""
        number = self.find_first_record_at(time)
        is_oldest = 0 < number < self.end and not self._has_record(number - 1)
        if is_oldest and (oldest := self._read_entry(number)).previous_time >= time:
            reason = (
                f"the log of {self.table.name} only reaches back to {wire.from_micros(oldest.time).isoformat()}; "
                "use a history query for older tuples"
            )
            raise GapError(ErrorCode.GAP, reason)
        return number

    def flush_idempotency_records(self) -> None:
        """Move the idempotency records of durable appends to the deduplication index, so the log can be trimmed."""
        with self._index_lock:
            with self._lock:
                position = self._unsynced[0].number if self._unsynced else self._next_number
                unindexed = self._unindexed.copy()
            if position == self.deduplication_position:
                return
            numbers = {record: append.number for record, append in unindexed.values() if append.number < position}
            self.deduplication_index.save_records(self.table.id, numbers, position, self._clock.now())
            self.deduplication_position = position
            # This needs no lock: a lookup that misses a key here finds it in the index.
            for series, number, _ in numbers:
                del self._unindexed[series, number]

    def check_available(self) -> None:
        """Raise `stopping`, `unknown_table` or `table_quarantined` if the log can no longer be used."""
        if self._is_stopped:
            raise TemporaryError(ErrorCode.STOPPING, "the servlet is stopping")
        if self._is_dropped:
            raise PermanentError(ErrorCode.UNKNOWN_TABLE, f"table {self.table.name} has been dropped")
        self.check_not_quarantined()

    def check_not_quarantined(self) -> None:
        if self.quarantine_reason:
            raise QuarantineError(ErrorCode.TABLE_QUARANTINED, self.quarantine_reason)

    def stop(self) -> None:
        """Call before `close` at shutdown, so that running requests get `stopping` instead of `unknown_table`."""
        self._is_stopped = True

    def close(self) -> None:
        with self._lock:
            self._is_dropped = True
        with suppress(TemporaryError):
            self.sync()
        with self._sync_lock:
            self.segments.close()
        self.wake_readers()

    def _find_append(self, idempotency_record: IdempotencyRecord, first_record: int = -1) -> PendingAppend | None:
        if entry := self._unindexed.get(idempotency_record[:2]):
            (_, _, digest), pending_append = entry
        elif self.deduplication_position > first_record and (
            stored_digest := self.deduplication_index.find_digest(self.table.id, idempotency_record)
        ):
            digest, pending_append = stored_digest, _INDEXED_APPEND
        else:
            return None
        if digest not in (idempotency_record.digest, EMPTY_DIGEST):
            raise PermanentError(ErrorCode.KEY_CONFLICT, "the idempotency key was already used for other tuples")
        return pending_append

    def _find_first_attempt(self, write: LogWrite, idempotency_record: IdempotencyRecord) -> PendingAppend | None:
        """A failed lookup, such as a `key_conflict`, is returned as a failed append."""
        try:
            for earlier_record in write.earlier_records:
                if earlier_append := self._find_append(earlier_record):
                    return earlier_append
            return self._find_append(idempotency_record, write.first_possible_record)
        except RGMAError as error:
            return PendingAppend(failure=error)

    def _write_records(self, staged: list[StagedRecord], draft: SegmentDraft | None) -> AppendResult:
        now, previous_time = self._clock.now(), self._last_time
        payloads, appends, vector_count, tuple_count = [], [], 0, 0
        try:
            for record in staged:
                content, body = record.join_parts()
                # The prefix is shorter for a log's first record, which this may no longer be.
                if draft and len(records.encode_entry(now, previous_time, content, b"")) != draft.prefix_size:
                    draft = None
                payloads.append(records.encode_entry(now, previous_time, content, b"" if draft else body))
                appends.append(record.pending)
                previous_time = now
                if type(content) is Vector:
                    if content.producer_id:  # 0 is the registry.
                        vector_count += len(record.contents)
                        tuple_count += content.row_count
                elif cast(Cleanup, content).producer_ids is None:
                    self.deletions_end = record.pending.number + 1
            if payloads and draft:
                cast(CommittedLog, self.segments).append_draft(draft, payloads[0], self._next_number)
            elif payloads:
                self.segments.extend(payloads, self._next_number)
        except Exception as error:
            failed_appends = [record.pending for record in staged]
            self._fail_appends(failed_appends, error if isinstance(error, TemporaryError) else _create_disk_error())
            if not isinstance(error, TemporaryError):
                raise
            vector_count = tuple_count = 0
        else:
            self._unsynced += appends
            self._next_number += len(appends)
            self._last_time = previous_time
        return AppendResult(self._unsynced[-1] if self._unsynced else None, vector_count, tuple_count)

    def _fail_appends(self, appends: Iterable[PendingAppend], failure: TemporaryError) -> None:
        for pending_append in appends:
            pending_append.failure = failure
        # A copy, because a flush removes durable entries without the lock.
        for key, (_, pending_append) in self._unindexed.copy().items():
            if pending_append.failure:
                del self._unindexed[key]

    def _finish_sync(self, complete_sync: Callable[[], None], sync_end: int) -> TemporaryError | None:
        """Return an error if an append before `sync_end` is in doubt. It stays pending, so a retry waits for it."""
        failure = None
        try:
            complete_sync()
        except TemporaryError as error:
            failure = error
        with self._lock:
            while self._unsynced and self._unsynced[0].number < self.segments.synced:
                self._unsynced.popleft().is_durable = True
            if self._next_number != self.segments.end:  # The log discarded what it could not sync.
                self._next_number = self.segments.end
                self._fail_appends(self._unsynced, failure or _create_disk_error())
                self._unsynced.clear()
            is_in_doubt = bool(self._unsynced) and self._unsynced[0].number < sync_end
        self.wake_readers(is_alert=False)
        return (failure or _create_disk_error()) if is_in_doubt else None

    def _has_record(self, number: int) -> bool:
        try:
            return bool(self._read_records(number, 1))
        except GapError:
            return False

    def _read_entry(self, number: int) -> LogEntry:
        return records.decode_entry(self._read_records(number, 1)[0])

    def _read_records(self, start: int, max_bytes: int, stop: int | None = None) -> list[Record]:
        try:
            return self.segments.read(start, max_bytes, stop)
        except PermanentError as error:
            if error.code == ErrorCode.LOG_DAMAGED:
                self.check_available()  # The files of a dropped table are missing too.
                raise self._quarantine_table(error) from error
            raise

    def _quarantine_table(self, error: PermanentError) -> QuarantineError:
        self.quarantine_reason = describe_quarantine(self.table.name, error)
        logger.error("%s", self.quarantine_reason)
        self.wake_readers()
        return QuarantineError(ErrorCode.TABLE_QUARANTINED, self.quarantine_reason)

    def _scan_entries(self, start: int) -> Iterator[LogEntry]:
        while entries := self.read(start, _SCAN_BYTES):
            yield from entries
            start += len(entries)


def sync_logs(awaited_appends: Mapping[TableLog, PendingAppend | None]) -> dict[TableLog, TemporaryError]:
    """Sync several logs together, and return the errors of those whose appends remain in doubt.

    A log is skipped if another thread's sync has resolved its awaited append. None awaits all of its appends.
    """
    errors, locked_logs = {}, set(awaited_appends)
    syncs: deque[tuple[TableLog, Callable[[], None], int]] = deque()
    _acquire_locks([log._sync_lock for log in awaited_appends])
    try:
        start_time = perf_counter()
        for log, awaited in awaited_appends.items():
            if log._unsynced and not (awaited and (awaited.is_durable or awaited.failure)):
                sync_end, complete_sync = log._next_number, log.segments.start_sync()
                # A slow sync is last, so that the other logs are unlocked before it.
                if len(awaited_appends) > 1 and log.segments.is_sync_slow:
                    syncs.append((log, complete_sync, sync_end))
                else:
                    syncs.appendleft((log, complete_sync, sync_end))
            else:
                locked_logs.remove(log)
                log._sync_lock.release()
        for log, complete_sync, sync_end in syncs:
            if error := log._finish_sync(complete_sync, sync_end):
                errors[log] = error
            locked_logs.remove(log)
            log._sync_lock.release()
    finally:
        for log in locked_logs:
            log._sync_lock.release()
    if syncs:
        syncs[0][0].on_sync(perf_counter() - start_time)
    return errors


def _acquire_locks(locks: list[threading.Lock]) -> None:
    if len(locks) > 1:
        locks.sort(key=id)  # One global order prevents deadlocks.
        # Wait for a slow holder first, so that the other tables are not locked meanwhile.
        for lock in filter(threading.Lock.locked, locks):
            with lock:
                pass
    for lock in locks:
        lock.acquire()


def _create_disk_error() -> TemporaryError:
    return TemporaryError(ErrorCode.DISK_ERROR, "the servlet cannot write its log")
