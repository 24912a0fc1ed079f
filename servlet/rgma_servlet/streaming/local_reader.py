"""Long polls on the local log: returns a consumer's next rows, waiting until some arrive or a timeout expires."""

import asyncio
from collections.abc import Callable

from rgma.cursor import Cursor
from rgma.error_codes import ErrorCode
from rgma.errors import GapError, PermanentError
from rgma_servlet.api_types import PopRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.model.tables import Table
from rgma_servlet.query.frames import Frame
from rgma_servlet.query.results import ResultService
from rgma_servlet.sessions.instances import LIVE, Consumer
from rgma_servlet.sql.selection import ContinuousQuery
from rgma_servlet.streaming.consumers import ConsumerService
from rgma_servlet.streaming.dispatcher import StreamDispatcher
from rgma_servlet.streaming.plans import StreamPlan, StreamPlanner
from rgma_servlet.streaming.reader import ReadContext, StreamReader
from rgma_servlet.streaming.scan import ScanRequest
from rgma_servlet.streaming.stream_limiter import StreamLimiter
from rgma_servlet.streaming.thread_pools import StreamThreadPools
from rgma_servlet.streaming.waiters import Waiter

# How long after its deadline a read continues to scan a backlog in which nothing matches.
_MAX_OVERTIME_SECONDS = 5.0
# A long wait ends at a multiple of this period, because one wake-up of the loop for many timeouts costs far less.
_TIMER_PERIOD_SECONDS, _MIN_ALIGNED_WAIT_SECONDS = 0.05, 4.0
# A wait that could outlast this termination interval has keep-alives, which record heartbeats.
_MIN_UNCAPPED_INTERVAL_SECONDS = 600.0


def get_wait_seconds(request: PopRequest, consumer: Consumer) -> float:
    """Return the requested wait, capped so that the consumer cannot expire during it."""
    if consumer.termination_interval >= _MIN_UNCAPPED_INTERVAL_SECONDS:
        return request.wait
    return min(request.wait, consumer.termination_interval / 2)


class LocalStreamReader(StreamReader):
    def __init__(
        self,
        site_id: str,
        consumer_service: ConsumerService,
        planner: StreamPlanner,
        dispatcher: StreamDispatcher,
        limiter: StreamLimiter,
        result_service: ResultService,
        pools: StreamThreadPools,
    ) -> None:
        self._site_id = site_id
        self._consumer_service = consumer_service
        self._planner = planner
        self._dispatcher = dispatcher
        self._limiter = limiter
        self._result_service = result_service
        self._pools = pools
        self._planning_lock = asyncio.Lock()

    def attach_consumer(self, principal: Principal, consumer: Consumer) -> None:
        """Do nothing, because the consumer's entry in the session tracker already pins the local log."""

    def find_source_sites(self, table: Table, query: ContinuousQuery) -> set[str]:
        return {self._site_id}

    def wake_consumer(self, consumer_id: str) -> None:
        """Make the consumer's waiting reads repeat `authorize_read`."""
        self._dispatcher.wake_consumer(consumer_id)

    async def authorize_read(
        self, context: ReadContext, consumer_id: str, session_token: str | None
    ) -> tuple[Consumer, StreamPlan, int]:
        """Record a heartbeat. Return the consumer, its plan, and the log's alert count from before the checks.

        Raises if it can no longer be read. It does not suspend between its checks and its return.
        """
        principal = context.principal
        while True:
            consumer = self._consumer_service.record_heartbeat(principal.name, consumer_id, session_token)
            alert_count = self._planner.get_log(consumer).alert_count
            self._limiter.check_running()
            context.check_token()
            if consumer.state != LIVE:
                await self._pools.sessions.run(self._consumer_service.mark_live, consumer)
            elif plan := self._planner.find_plan(principal, consumer):
                return consumer, plan, alert_count
            else:
                # After a schema change, the first of a principal's streams authorizes all of them.
                async with self._planning_lock:
                    if not self._planner.find_plan(principal, consumer):
                        await self._pools.sessions.run(self._planner.get_plan, principal, consumer)

    async def read_frame(
        self, context: ReadContext, consumer_id: str, request: PopRequest, should_stop_waiting: Callable[[], bool]
    ) -> Frame:
        """Return the consumer's next frame from its snapshot or the local log."""
        loop = self._dispatcher.bind_loop()
        consumer, plan, alert_count = await self.authorize_read(context, consumer_id, request.session_token)
        log = plan.log
        cursor = self._consumer_service.begin_read(consumer, log, request.cursor, request.processed_cursor)
        if cursor.snapshot:
            return await self._pools.snapshots.run(self._read_snapshot_frame, context, cursor, request.max_count)
        if not request.wait and log.appended_end > log.end:
            await self._pools.sessions.run(log.sync)  # A stream producer's insert returns before it is readable.
        deadline = loop.time() + (wait_seconds := get_wait_seconds(request, consumer))
        if wait_seconds >= _MIN_ALIGNED_WAIT_SECONDS:
            deadline -= deadline % _TIMER_PERIOD_SECONDS
        # Scan all records that exist now, even past the deadline, so that an empty frame means that none matched.
        initial_log_end = log.end
        while True:
            log.check_available()
            now = loop.time()
            deadline = min(deadline, now) if should_stop_waiting() else deadline
            is_due, record = now >= deadline - 0.001, cursor.position.record  # Timers have a resolution of 1 ms.
            if is_due and (record >= initial_log_end or now > deadline + _MAX_OVERTIME_SECONDS):
                return plan.get_empty_frame(cursor, record < log.end)
            scan_request = ScanRequest(plan.query, plan.rule, cursor, request.max_count)
            waiter = Waiter(scan_request, context.encode_frame, is_due, loop.create_future())
            timer = loop.call_later(deadline - now + is_due * _MAX_OVERTIME_SECONDS, waiter.end_wait)
            try:
                await self._dispatcher.wait(log, alert_count, consumer_id, waiter)
            finally:
                timer.cancel()
            consumer, plan, alert_count = await self.authorize_read(context, consumer_id, consumer.session_token)
            if plan.log is not log:
                raise PermanentError(ErrorCode.TAKEN_OVER, f"consumer {consumer.name} was replaced")
            # A scan is discarded if the grants have changed since it was requested.
            if scan_request.query is plan.query and scan_request.rule is plan.rule:
                if waiter.error:
                    raise waiter.error
                if waiter.frame:
                    return waiter.frame
                self._consumer_service.skip_records(consumer, cursor, waiter.request.cursor)
                cursor = waiter.request.cursor

    def _read_snapshot_frame(self, context: ReadContext, cursor: Cursor, max_count: int | None) -> Frame:
        assert cursor.snapshot
        result_id, row = cursor.snapshot
        try:
            batch, row_count = self._result_service.read_batch(context.principal, result_id, row)
        except PermanentError:
            reason = "this cursor's snapshot has expired, or the grants have changed; start a new snapshot"
            raise GapError(ErrorCode.GAP, reason) from None
        rows = batch[:max_count]
        row += len(rows)
        end_cursor = cursor._replace(snapshot=(result_id, row) if row < row_count else None)
        frame = Frame(rows, {"cursor": end_cursor.encode(), "more": True})
        context.encode_frame(frame)
        return frame
