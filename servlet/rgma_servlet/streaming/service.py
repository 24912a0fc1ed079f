"""The entry point for continuous queries: opens consumers and serves their pop requests."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from copy import replace
from functools import partial
from typing import Any

from rgma.cursor import Cursor
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma.serialization import to_dict
from rgma_servlet.api_types import CommitCursorRequest, OpenConsumerRequest, PopRequest, QueryRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.grid.peers import PeerClient
from rgma_servlet.grid.rpc_messages import LagRequest
from rgma_servlet.query.distributed.mediator import Mediator
from rgma_servlet.query.frames import Frame
from rgma_servlet.registry.expiry import create_connection_session_token
from rgma_servlet.sessions.instances import LIVE
from rgma_servlet.sql.parsing import restrict_to_producers
from rgma_servlet.streaming import keep_alive
from rgma_servlet.streaming.consumers import ConsumerService
from rgma_servlet.streaming.local_reader import LocalStreamReader
from rgma_servlet.streaming.plans import StreamPlanner
from rgma_servlet.streaming.reader import ReadContext, StreamReader
from rgma_servlet.streaming.stream_limiter import StreamLimiter
from rgma_servlet.streaming.thread_pools import StreamThreadPools

_MAX_POP_WAIT_SECONDS = 30.0
# The longest reads with keep-alives. After one, a pop is renewed, and a query reports its new cursor.
_MAX_IDLE_POP_WAIT_SECONDS, _IDLE_QUERY_WAIT_SECONDS = 1200.0, 300.0
# Such reads end at multiples of this period, so that they are renewed together, with warm CPU caches.
_IDLE_TIMER_PERIOD_SECONDS = 1.0


class StreamService:
    def __init__(
        self,
        peers: PeerClient,
        mediator: Mediator,
        consumer_service: ConsumerService,
        planner: StreamPlanner,
        limiter: StreamLimiter,
        local_reader: LocalStreamReader,
        distributed_reader: StreamReader,
        pools: StreamThreadPools,
    ) -> None:
        self._peers = peers
        self._mediator = mediator
        self._consumer_service = consumer_service
        self._planner = planner
        self._limiter = limiter
        self._local_reader = local_reader
        self._distributed_reader = distributed_reader
        self._pools = pools
        self._keep_alive_timer = keep_alive.KeepAliveTimer()

    async def open_consumer(self, context: ReadContext, request: OpenConsumerRequest, is_proxy: bool = False) -> Frame:
        """Open a consumer, and return an empty frame with the query's schema and its id, session token and cursor.

        `is_proxy` marks a proxy for another site's consumer, which reads only the local log.
        """
        pools = self._pools
        pool = pools.sessions if is_proxy else pools.snapshots if request.snapshot else pools.opens
        return await pool.run(self._open_consumer, context, request, is_proxy)

    async def pop_frame(
        self, context: ReadContext, consumer_id: str, request: PopRequest, is_proxy: bool = False
    ) -> Frame:
        """Return the consumer's next frame, which is empty if no row matches within `request.wait` seconds.

        Raises `TemporaryError` (`busy`) if `max_streams` streams are open.
        """
        if request.wait > _MAX_POP_WAIT_SECONDS:
            request = replace(request, wait=_MAX_POP_WAIT_SECONDS)
        with self._limiter.acquire_slot():
            if is_proxy:
                return await self._local_reader.read_frame(context, consumer_id, request, lambda: False)
            return await self._read_frame(context, consumer_id, request)

    async def pop_with_keep_alives(
        self, context: ReadContext, consumer_id: str, request: PopRequest, send_padding: Callable[[], None]
    ) -> Frame:
        """As `pop_frame`, but with a higher limit for `request.wait`. It calls `send_padding` while it waits."""
        request = replace(request, wait=min(request.wait, _MAX_IDLE_POP_WAIT_SECONDS))
        with self._limiter.acquire_slot():
            return await self._read_idle(send_padding, context, consumer_id, request)

    async def stream_query(
        self, context: ReadContext, request: QueryRequest, send_chunk: Callable[[bytes], None]
    ) -> AsyncGenerator[Frame]:
        """Yield frames indefinitely from an unnamed consumer, which is closed when the generator is.

        After an empty frame, it passes empty frames with the same cursor to `send_chunk` as keep-alives.
        """
        if request.until is not None:
            raise PermanentError(ErrorCode.BAD_REQUEST, "until is not supported in a continuous query")
        open_request = OpenConsumerRequest(
            request.sql,
            request.params,
            session_token=create_connection_session_token(),
            cursor=request.cursor,
            since=request.since,
            snapshot=request.snapshot,
            producers=request.producers,
        )
        with self._limiter.acquire_slot():
            frame = await self.open_consumer(context, open_request)
            consumer_id = frame.fields["id"]
            try:
                yield frame
                frame = Frame(frame.rows, {"cursor": frame.fields["cursor"], "more": False})
                while True:
                    await asyncio.sleep(0)  # The other streams send a frame before any prepares its next read.
                    if frame.row_count:
                        pop_request = PopRequest(frame.fields["cursor"], wait=keep_alive.MIN_INTERVAL_SECONDS)
                        frame = await self._read_frame(context, consumer_id, pop_request)
                    else:
                        pop_request = PopRequest(frame.fields["cursor"], wait=_IDLE_QUERY_WAIT_SECONDS)
                        send_frame = partial(send_chunk, context.encode_frame(frame))
                        frame = await self._read_idle(send_frame, context, consumer_id, pop_request)
                    yield frame
            finally:
                with suppress(RGMAError):
                    await self.close_consumer(context.principal.name, consumer_id, None)

    async def record_heartbeat(self, owner: str, consumer_id: str, session_token: str | None) -> None:
        consumer = self._consumer_service.record_heartbeat(owner, consumer_id, session_token)
        if consumer.state != LIVE:
            await self._pools.sessions.run(self._consumer_service.mark_live, consumer)

    async def commit_cursor(self, owner: str, consumer_id: str, request: CommitCursorRequest) -> None:
        await self._pools.sessions.run(self._consumer_service.commit_cursor, owner, consumer_id, request)

    async def close_consumer(self, owner: str, consumer_id: str, session_token: str | None) -> None:
        await self._pools.sessions.run(self._consumer_service.close_consumer, owner, consumer_id, session_token)

    def get_source_status(self, principal: Principal, consumer_id: str, request: PopRequest) -> list[dict[str, Any]]:
        """Fetch the current lag from each site that the consumer reads, and return one status row per site."""
        consumer = self._consumer_service.record_heartbeat(principal.name, consumer_id, request.session_token)
        log, query = self._planner.get_plan(principal, self._consumer_service.mark_live(consumer))[:2]
        cursor = consumer.grid_cursor if request.cursor is None else Cursor.decode(request.cursor)
        sites = self._choose_reader().find_source_sites(log.table, query)

        def create_lag_request(site: str) -> LagRequest:
            return LagRequest(query.expanded_sql, cursor.site_positions.get(site))

        lags, failures = self._peers.call_sites(
            principal,
            sites,
            lambda peer: dict(peer.send_request("site", "lag", content=to_dict(create_lag_request(peer.site_id)))),
            lambda: self._consumer_service.get_lag(principal, create_lag_request(self._peers.local_site_id)),
        )
        return self._peers.describe_sources(sites, lags, failures)

    def _choose_reader(self) -> StreamReader:
        # Chosen per request, because a site can join a grid while it runs.
        return self._local_reader if self._peers.is_single_site else self._distributed_reader

    def _read_frame(self, context: ReadContext, consumer_id: str, request: PopRequest) -> Awaitable[Frame]:
        reader = self._choose_reader()
        # If a site joins during the wait, the frame is empty, and the next request reads that site too.
        return reader.read_frame(context, consumer_id, request, lambda: self._choose_reader() is not reader)

    async def _read_idle(
        self, send_keep_alive: Callable[[], None], context: ReadContext, consumer_id: str, request: PopRequest
    ) -> Frame:
        """Read a frame, while the timer checks the token, records a heartbeat and calls `send_keep_alive`."""

        def check_and_send() -> None:
            try:
                context.check_token()
                self._consumer_service.record_heartbeat(context.principal.name, consumer_id, request.session_token)
                send_keep_alive()
            except RGMAError:
                self._local_reader.wake_consumer(consumer_id)  # The read then reports the error.

        if (wait_seconds := request.wait) > _IDLE_TIMER_PERIOD_SECONDS:
            wait_seconds -= (asyncio.get_running_loop().time() + wait_seconds) % _IDLE_TIMER_PERIOD_SECONDS
        with self._keep_alive_timer.schedule_calls(check_and_send):
            return await self._read_frame(context, consumer_id, replace(request, wait=wait_seconds))

    def _open_consumer(self, context: ReadContext, request: OpenConsumerRequest, is_proxy: bool) -> Frame:
        principal = context.principal
        if request.producers is not None:
            producer_ids = self._mediator.resolve_producers(principal, request.producers).ids
            sql = restrict_to_producers(request.sql, request.params, producer_ids)
            request = replace(request, sql=sql, params=None)
        consumer = self._consumer_service.open_consumer(principal, request, is_proxy)
        if not is_proxy:
            self._choose_reader().attach_consumer(principal, consumer)
        fields = {
            "id": consumer.id,
            "holder": consumer.session_token,
            "termination_interval": consumer.termination_interval,
            "cursor": consumer.grid_cursor.encode(),
        }
        frame = Frame(self._planner.get_plan(principal, consumer).get_empty_frame(consumer.cursor, False).rows, fields)
        context.encode_frame(frame)
        return frame
