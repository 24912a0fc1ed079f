"""Delivers the new records of a log to the reads that wait for them, on the event loop.

A log with waiters is served in rounds. A round scans up to a fixed record, once for all waiters with the same query and
position, so that they stay at the same position. Records that arrive during a round are all delivered by the next.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Coroutine, Hashable, Sequence
from contextlib import suppress
from copy import copy
from itertools import batched

from rgma.errors import RGMAError
from rgma_servlet.common.thread_pool import ThreadPool
from rgma_servlet.sql.selection import ContinuousQuery
from rgma_servlet.streaming.scan import LogScanner, ScanRequest, ScanResult
from rgma_servlet.streaming.thread_pools import StreamThreadPools
from rgma_servlet.streaming.waiters import Waiter, WaiterIndex
from rgma_servlet.wal.table_log import TableLog

logger = logging.getLogger(__name__)

_SCANS_PER_BATCH = 32
# After this time, a round continues without waiting for a batch of scans.
_BATCH_TIMEOUT_SECONDS = 0.05
# The waiters woken in one iteration of the loop. While inserts arrive they are few, so that the two take turns.
_WAKEUPS_PER_ITERATION, _WAKEUPS_PER_ITERATION_DURING_INSERTS = 512, 16
# Waiters are woken to release the records that they have skipped, but at no more than this total rate.
_MAX_RELEASES_PER_SECOND, _MIN_RELEASE_INTERVAL_SECONDS = 200, 1.0


class StreamDispatcher:
    """Keeps a `_LogDispatcher` for each log that has waiters, so that an insert into any other log costs nothing."""

    def __init__(self, log_scanner: LogScanner, pools: StreamThreadPools) -> None:
        self._log_scanner = log_scanner
        self._pools = pools
        self._loop: asyncio.AbstractEventLoop | None = None
        self._dispatchers_by_log: dict[TableLog, _LogDispatcher] = {}
        self._waiters_by_consumer: dict[str, list[Waiter]] = {}
        # The loop keeps only weak references to its tasks.
        self._tasks: set[asyncio.Task[None]] = set()

    def bind_loop(self) -> asyncio.AbstractEventLoop:
        """Return the running loop. A read calls this before it checks its consumer, or it could miss a wake-up."""
        self._loop = asyncio.get_running_loop()
        return self._loop

    async def wait(self, log: TableLog, alert_count: int, consumer_id: str, waiter: Waiter) -> None:
        """Wait until `waiter` has an outcome or is woken, or the log's alert count differs from `alert_count`."""
        if (dispatcher := self._dispatchers_by_log.get(log)) is None:
            dispatcher = _LogDispatcher(log, self._log_scanner, self._pools, self._tasks)
            self._dispatchers_by_log[log] = dispatcher
        dispatcher.add_waiter(waiter)
        consumer_waiters = self._waiters_by_consumer.setdefault(consumer_id, [])
        consumer_waiters.append(waiter)
        try:
            if log.alert_count == alert_count:
                await waiter.future
        finally:
            consumer_waiters.remove(waiter)
            if not consumer_waiters:
                del self._waiters_by_consumer[consumer_id]
            dispatcher.remove_waiter(waiter)
            if not dispatcher.waiters:
                self._dispatchers_by_log.pop(log).close()

    def wake_consumer(self, consumer_id: str) -> None:
        """Wake the consumer's waiters, so that they see its new state. Any thread may call this."""
        if self._loop:
            with suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self._wake_consumer_waiters, consumer_id)

    def _wake_consumer_waiters(self, consumer_id: str) -> None:
        for waiter in self._waiters_by_consumer.get(consumer_id, ()):
            waiter.end_wait()


class _LogDispatcher:
    def __init__(
        self, log: TableLog, log_scanner: LogScanner, pools: StreamThreadPools, tasks: set[asyncio.Task[None]]
    ) -> None:
        self._log = log
        self._log_scanner = log_scanner
        self._pools = pools
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        # Each waiter is in an index, in `_unindexed_waiters`, in a scan, or about to be woken.
        self.waiters: set[Waiter] = set()
        self._unindexed_waiters: dict[Waiter, None] = {}
        self._indexes: dict[Hashable, WaiterIndex] = {}
        self._end_record, self._alert_count = log.end, log.alert_count
        self._is_round_requested = self._is_running = False
        self._release_timer: asyncio.TimerHandle | None = None
        log.wakeup_listeners.append(self._request_round)

    def close(self) -> None:
        self._log.wakeup_listeners.remove(self._request_round)
        if self._release_timer:
            self._release_timer.cancel()

    def add_waiter(self, waiter: Waiter) -> None:
        self.waiters.add(waiter)
        self._enqueue_waiter(waiter)

    def remove_waiter(self, waiter: Waiter) -> None:
        self.waiters.remove(waiter)
        self._unindexed_waiters.pop(waiter, None)
        if waiter.index is not None:
            waiter.index.remove_waiter(waiter)

    def _enqueue_waiter(self, waiter: Waiter) -> None:
        query, record = waiter.request.query, waiter.request.cursor.position.record
        index = None if waiter.is_due else self._find_index(query, record)
        if index is None:
            self._unindexed_waiters[waiter] = None
        else:
            index.add_waiter(waiter)
        if record < self._log.end:
            self._request_round()

    def _find_index(self, query: ContinuousQuery, record: int) -> WaiterIndex | None:
        """Return the index in which a waiter at `record` can wait. One that is behind must first scan the log."""
        if not (query.equality_filter and query.equality_filter.allowed_values):
            return None
        key = query.equality_filter.column, query.metadata
        if index := self._indexes.get(key):
            return index if record >= index.record else None
        if record < self._end_record:
            return None
        self._indexes[key] = index = WaiterIndex(query, record)
        return index

    def _request_round(self) -> None:
        """Called after each sync of the log, on any thread. It wakes the loop at most once for each round."""
        if not self._is_round_requested or self._log.alert_count != self._alert_count:
            self._is_round_requested = True
            with suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self._on_wakeup)

    def _on_wakeup(self) -> None:
        if (alert_count := self._log.alert_count) != self._alert_count:
            self._alert_count = alert_count
            self._wake_all_waiters()
        if not self._is_running:
            self._start_task(self._run_rounds())

    async def _run_rounds(self) -> None:
        self._is_running = True
        try:
            while self._is_round_requested:
                self._is_round_requested = False
                await self._run_round()
        finally:
            self._is_running = False

    async def _run_round(self) -> None:
        self._end_record = end_record = self._log.end
        self._indexes = {key: index for key, index in self._indexes.items() if index}
        for index in list(self._indexes.values()):
            if index.record < end_record:
                await self._advance_index(index)
        groups: dict[ScanRequest, list[Waiter]] = defaultdict(list)
        for waiter in list(self._unindexed_waiters):
            if waiter.request.cursor.position.record < end_record:
                del self._unindexed_waiters[waiter]
                waiter.is_scanning = True
                groups[waiter.request].append(waiter)
        for request in [request for request in groups if request.cursor.changes_only]:
            self._start_task(self._serve_groups(self._pools.snapshots, [groups.pop(request)], end_record))
        for batch in batched(groups.values(), _SCANS_PER_BATCH, strict=False):
            task = self._start_task(self._serve_groups(self._pools.scans, batch, end_record))
            await asyncio.wait([task], timeout=_BATCH_TIMEOUT_SECONDS)
        if self.waiters and not self._release_timer:
            delay = max(_MIN_RELEASE_INTERVAL_SECONDS, len(self.waiters) / _MAX_RELEASES_PER_SECOND)
            self._release_timer = self._loop.call_later(delay, self._release_skipped_records)

    async def _advance_index(self, index: WaiterIndex) -> None:
        get_range, start = self._log_scanner.range_cache.get_indexed_range, index.record
        try:
            record_range = await self._pools.scans.run(get_range, self._log, index.query, start)
        except Exception as error:  # Each waiter's own scan gets the same error, and reports it.
            logger.debug("cannot index records for streams", exc_info=not isinstance(error, RGMAError))
            record_range = None
        is_readable = record_range and record_range.stop > start
        self._unindexed_waiters |= dict.fromkeys(index.advance_past(record_range if is_readable else None))
        if index and index.record < self._log.end:
            self._request_round()

    async def _serve_groups(self, pool: ThreadPool, groups: Sequence[list[Waiter]], end_record: int) -> None:
        """Run one scan for each group of waiters with equal requests, and wake those for which it has an outcome."""
        outcomes = await pool.run(lambda: [self._scan_for_group(waiters, end_record) for waiters in groups])
        finished_waiters = []
        for waiters, outcome in zip(groups, outcomes, strict=True):
            for waiter in filter(self.waiters.__contains__, waiters):
                waiter.is_scanning = False
                if isinstance(outcome, Exception):  # Readers modify the errors that they report.
                    waiter.error = copy(outcome) if isinstance(outcome, RGMAError) else outcome
                elif outcome.frame:
                    waiter.frame = outcome.frame
                else:
                    waiter.request = waiter.request._replace(cursor=outcome.end_cursor)
                    if not waiter.is_due:
                        self._enqueue_waiter(waiter)
                        continue
                finished_waiters.append(waiter)
        await self._wake_waiters(finished_waiters, end_record)

    def _scan_for_group(self, waiters: list[Waiter], end_record: int) -> ScanResult | Exception:
        """Scan and encode, on a thread."""
        try:
            scan = self._log_scanner.scan_next(self._log, waiters[0].request, end_record)
            if scan.frame:
                for encode_frame in {waiter.encode_frame for waiter in waiters}:
                    encode_frame(scan.frame)
        except Exception as error:
            return error
        return scan

    async def _wake_waiters(self, waiters: list[Waiter], end_record: int) -> None:
        wakeup_count = 0
        for waiter in waiters:
            is_inserting = self._log.end > end_record
            if wakeup_count >= (_WAKEUPS_PER_ITERATION_DURING_INSERTS if is_inserting else _WAKEUPS_PER_ITERATION):
                wakeup_count = 0
                await asyncio.sleep(0)
            waiter.end_wait()
            wakeup_count += 1

    def _wake_all_waiters(self) -> None:
        self._start_task(self._wake_waiters(list(self.waiters), self._log.end))

    def _release_skipped_records(self) -> None:
        self._release_timer = None
        self._wake_all_waiters()

    def _start_task(self, coroutine: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.Task(coroutine, loop=self._loop, eager_start=True)
        if not task.done():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return task
