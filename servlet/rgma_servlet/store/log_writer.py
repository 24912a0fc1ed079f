"""The single write path to the table logs."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from time import perf_counter

from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError, TemporaryError
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.counters import Counters
from rgma_servlet.store.applier import Applier
from rgma_servlet.wal.drafts import SegmentDraft
from rgma_servlet.wal.records import Cleanup, Vector
from rgma_servlet.wal.staging import PendingAppend
from rgma_servlet.wal.table_log import LogWrite, TableLog, sync_logs

# Syncs count as slow after this many in a row have each taken this long. A single one may have waited for the GIL.
_SLOW_SYNC_COUNT, _SLOW_SYNC_SECONDS = 3, 0.001
# Copying this many bytes to one log takes about as long as a sync.
_LARGE_WRITE_BYTES = 256 << 10

type Requests = Sequence[Sequence[LogWrite]]


class LogWriter:
    """Appends records to table logs, with backpressure from the store, and counts the ingested tuples.

    It is thread-safe. Readers see a record only after its sync.
    """

    def __init__(self, applier: Applier, counters: Counters, clock: Clock, *, is_local: bool) -> None:
        """`is_local` is whether the logs are on the local disk."""
        self._applier = applier
        self._counters = counters.commits
        self._clock = clock
        self._is_local = is_local
        self._unsynced_logs: set[TableLog] = set()
        # One item for each large write in progress, and for each thread in a sync. List operations are atomic.
        self._busy_logs: list[TableLog] = []
        self._active_syncs: list[None] = []
        self._slow_sync_count = 0
        self.wakeup_event = threading.Event()
        # Monotonic times of the last write, and of the last disk error if no write has been durable since.
        self.last_write_time = self.last_failure_time = -math.inf

    @property
    def is_sync_fast(self) -> bool:
        """Whether a group's sync is expected to take less than about a millisecond."""
        return self._is_local and self._slow_sync_count < _SLOW_SYNC_COUNT and not self._active_syncs

    def is_ready(self, log: TableLog) -> bool:
        """Return False while a write to `log` would wait for more than one small sync."""
        return not (log in self._busy_logs or log.segments.is_sync_slow or self._applier.has_backpressure(log))

    def write(self, log: TableLog, content: Vector | Cleanup, body: bytes | memoryview = b"", *, wait: bool) -> None:
        """Append a record to `log`. With `wait`, return only once it is durable."""
        self.write_request([LogWrite(log, content, body, wait)])

    def write_request(self, writes: Sequence[LogWrite]) -> None:
        """Append `writes` with one sync. After a `PermanentError`, such as a `key_conflict`, none is stored."""
        if len(writes) > 1:
            for write in writes:
                if idempotency_record := write.content.idempotency_record:
                    write.log.find_append(idempotency_record)
        if error := self.write_group([writes])[0]:
            # A concurrent request can drop a table, or use the key, after other tables have been written.
            is_partial = any(write.append.number >= 0 for write in writes)
            raise TemporaryError(error.code, error.reason) if is_partial else error

    def try_write_single(self, write: LogWrite, row_count: int) -> bool:
        """Append and sync one small vector, if that needs no wait. Otherwise return False, with no effect."""
        log = write.log
        if not (write.waits_for_sync and self.is_sync_fast) or self._applier.has_backpressure(log):
            return False
        start_time = perf_counter()
        try:
            if not log.try_commit(write):
                return False
        except RGMAError as error:
            raise self._record_failure(error) from error
        seconds, counters = perf_counter() - start_time, self._counters
        self._slow_sync_count = self._slow_sync_count + 1 if seconds > _SLOW_SYNC_SECONDS else 0
        self.last_write_time, self.last_failure_time = self._clock.monotonic(), -math.inf
        self._applier.add_backlog(log, write.backlog_size, 1)
        counters.record_sync(seconds)
        counters.vector_count += 1
        counters.tuple_count += row_count
        return True

    def write_group(self, requests: Requests, may_apply: bool = True) -> list[RGMAError | None]:
        """Append the writes of `requests` in order, sync them together, and return each request's error or None.

        A request with an unavailable table appends nothing. After other errors, some of its writes may be stored. A
        retry succeeds once its first attempt is durable. Without `may_apply`, the calling thread never applies a
        backlog to the store, so the caller must have checked `is_ready`.
        """
        writes_by_log: dict[TableLog, list[LogWrite]] = {}
        lookups: list[LogWrite] = []
        for writes in requests:
            for write in writes:
                if (log := write.log) in writes_by_log:
                    writes_by_log[log].append(write)
                else:
                    writes_by_log[log] = [write]
                if write.content.idempotency_record and write.first_possible_record < log.deduplication_position:
                    lookups.append(write)
        large_logs, rejections = self._prepare_logs(writes_by_log, may_apply)
        if lookups:
            rejections += _load_series(lookups)
        if rejections:
            return self._write_remaining(requests, may_apply)
        self.last_write_time = self._clock.monotonic()
        in_doubt_errors = self._write_large(writes_by_log, large_logs) if large_logs else self._commit(writes_by_log)
        errors: list[RGMAError | None] = []
        for writes in requests:
            error = None
            for write in writes:
                if write.append.is_durable:
                    self.last_failure_time = -math.inf
                else:
                    error = error or self._get_write_error(write, in_doubt_errors)
            errors.append(error)
        return errors

    def sync(self) -> None:
        """Sync the logs whose writers did not wait."""
        logs = [self._unsynced_logs.pop() for _ in range(len(self._unsynced_logs))]
        for error in sync_logs(dict.fromkeys(logs)).values():
            raise error

    def _prepare_logs(
        self, writes_by_log: dict[TableLog, list[LogWrite]], may_apply: bool
    ) -> tuple[list[TableLog], list[LogWrite]]:
        """Apply backpressure. Return the logs with large writes, and the writes whose log or store is unavailable."""
        large_logs, rejections = [], []
        for log, writes in writes_by_log.items():
            size = backlog_size = 0
            for write in writes:
                size += len(write.body)
                backlog_size += write.backlog_size
            if size > _LARGE_WRITE_BYTES:
                large_logs.append(log)
            try:
                if may_apply:
                    self._applier.apply_backpressure(log, backlog_size)
                self._applier.add_backlog(log, backlog_size, len(writes))
                if len(writes_by_log) > 1:  # Before any of the others is written.
                    log.check_available()
            except RGMAError as error:
                rejections += _reject_writes(writes, error)
        return large_logs, rejections

    def _write_remaining(self, requests: Requests, may_apply: bool) -> list[RGMAError | None]:
        """Write the requests that have no rejected write."""
        errors = [next(filter(None, (write.append.failure for write in writes)), None) for writes in requests]
        remaining_requests = [writes for writes, error in zip(requests, errors, strict=True) if not error]
        remaining_errors = iter(self.write_group(remaining_requests, may_apply))
        return [error or next(remaining_errors) for error in errors]

    def _write_large(
        self, writes_by_log: dict[TableLog, list[LogWrite]], large_logs: list[TableLog]
    ) -> Mapping[TableLog, TemporaryError]:
        with ExitStack() as exit_stack:
            drafts = {}
            for log in large_logs:
                try:
                    if len(writes := writes_by_log[log]) == 1 and (draft := log.write_draft(writes[0])):
                        drafts[log] = exit_stack.enter_context(closing(draft))
                except RGMAError as error:
                    _reject_writes(writes_by_log.pop(log), error)
            for log in large_logs:
                self._busy_logs.append(log)
                exit_stack.callback(self._busy_logs.remove, log)
                log.wait_for_running_sync()  # It may be the event loop's, which must not wait for this write's lock.
            return self._commit(writes_by_log, drafts)

    def _commit(
        self, writes_by_log: dict[TableLog, list[LogWrite]], drafts: Mapping[TableLog, SegmentDraft] = frozendict()
    ) -> Mapping[TableLog, TemporaryError]:
        """Append and sync. Return the errors of the logs whose appends are in doubt."""
        awaited_appends: dict[TableLog, PendingAppend] = {}
        for log, writes in writes_by_log.items():
            try:
                result = log.append_draft(writes[0], drafts[log]) if log in drafts else log.append(writes)
            except RGMAError as error:
                _reject_writes(writes, error)
                continue
            self._counters.vector_count += result.vector_count
            self._counters.tuple_count += result.tuple_count
            if not result.unsynced:
                continue
            if writes[0].waits_for_sync or any(write.waits_for_sync for write in writes):
                awaited_appends[log] = result.unsynced
            else:
                self._unsynced_logs.add(log)
                self.wakeup_event.set()
        return self._run_sync(awaited_appends) if awaited_appends else {}

    def _run_sync(self, awaited_appends: Mapping[TableLog, PendingAppend]) -> Mapping[TableLog, TemporaryError]:
        start_time = perf_counter()
        self._active_syncs.append(None)
        try:
            return sync_logs(awaited_appends)
        finally:
            self._active_syncs.pop()
            is_slow = perf_counter() - start_time > _SLOW_SYNC_SECONDS
            self._slow_sync_count = self._slow_sync_count + 1 if is_slow else 0

    def _get_write_error(self, write: LogWrite, in_doubt_errors: Mapping[TableLog, TemporaryError]) -> RGMAError | None:
        """Return the error of a write that is not durable, or None if it need not be yet."""
        error = write.append.failure or (in_doubt_errors.get(write.log) if write.waits_for_sync else None)
        return self._record_failure(error) if error else None

    def _record_failure(self, error: RGMAError) -> RGMAError:
        if error.code == ErrorCode.DISK_ERROR:
            self.last_failure_time = self._clock.monotonic()
            return TemporaryError(error.code, error.reason)  # Several threads may raise it.
        return error


def _load_series(writes: list[LogWrite]) -> list[LogWrite]:
    """Look up the unknown series of all `writes` in one query. If that fails, reject and return those that need it."""
    deduplication_index = writes[0].log.deduplication_index
    try:
        deduplication_index.load_series(_list_series_keys(writes))
    except RGMAError as error:
        is_unknown = deduplication_index.select_unknown_series
        return _reject_writes([write for write in writes if is_unknown(_list_series_keys([write]))], error)
    return []


def _list_series_keys(writes: list[LogWrite]) -> list[tuple[int, bytes]]:
    keys = []
    for write in writes:
        for idempotency_record in (write.content.idempotency_record, *write.earlier_records):
            if idempotency_record and write.log.deduplication_index.may_contain(idempotency_record):
                keys.append((write.log.table.id, idempotency_record.series))
    return keys


def _reject_writes(writes: list[LogWrite], error: RGMAError) -> list[LogWrite]:
    for write in writes:
        write.append = PendingAppend(failure=error)
    return writes
