"""Per-site readers of a distributed stream. At a remote site, a proxy consumer pins the log and filters it."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from rgma.cursor import Cursor, Position, SitePosition
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma.runtime.threads import run_blocking
from rgma.transport.client import generate_backoff_delays
from rgma_servlet.api_types import PopRequest
from rgma_servlet.common.thread_pool import ThreadPool
from rgma_servlet.common.threads import run_in_background
from rgma_servlet.grid.peers import PeerClient, PeerConnection
from rgma_servlet.grid.rpc_messages import StartPositionRequest
from rgma_servlet.model.names import MAX_NAME_LENGTH
from rgma_servlet.query.frames import Frame
from rgma_servlet.schema.authorization import get_owner_principal
from rgma_servlet.sessions.instances import Consumer
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.streaming.consumers import is_after
from rgma_servlet.streaming.distributed.proxy_consumers import format_proxy_session_token
from rgma_servlet.streaming.plans import StreamPlan
from rgma_servlet.streaming.start_positions import fetch_start_position

_LONG_POLL_SECONDS = 10.0
# Only the parent's site can end a consumer. From a remote site, these errors mean that the proxy must be recreated.
_PROXY_LOST_ERROR_CODES = (ErrorCode.UNKNOWN_CONSUMER, ErrorCode.TAKEN_OVER)


class FetchRequest(NamedTuple):
    """The parameters of a fetch. Its response is valid only for an equal request."""

    # None starts at the site's first tuple.
    position: SitePosition | None
    max_count: int | None
    # Fingerprint of the principal's permissions on the table.
    permission_hash: str


@dataclass
class PendingFetch:
    fetch_request: FetchRequest
    is_long_poll: bool
    start_time: float
    task: asyncio.Task[Frame]


class RemoteReaderContext(NamedTuple):
    """What all remote readers share."""

    peers: PeerClient
    tracker: SessionTracker
    # For opening a proxy during a fetch.
    open_pool: ThreadPool
    # For the commits, heartbeats and closes that no request waits for.
    background_executor: Executor


class SiteReader(ABC):
    """Fetches frames from one site. Each fetch is a task of the event loop, and calls `on_done` when it completes."""

    def __init__(self, on_done: Callable[[], None]) -> None:
        self._on_done = on_done
        self.pending_fetch: PendingFetch | None = None
        # While the site is unreachable: the last error, and the monotonic time of the next attempt.
        self.error: TemporaryError | None = None
        self.retry_time = 0.0
        self._retry_delays = generate_backoff_delays()

    def start_fetch(self, fetch_request: FetchRequest, is_long_poll: bool) -> None:
        """Cancel the pending fetch and start another. After a failure, no fetch starts before `retry_time`."""
        self.cancel_fetch()
        if time.monotonic() < self.retry_time:
            return
        # The first fetch after an outage must not be a long poll, or the site would appear down until it returned.
        is_long_poll = is_long_poll and not self.error
        task = asyncio.create_task(self._fetch_frame(fetch_request, _LONG_POLL_SECONDS if is_long_poll else 0))
        task.add_done_callback(self._finish_fetch)
        self.pending_fetch = PendingFetch(fetch_request, is_long_poll, time.monotonic(), task)

    def cancel_fetch(self) -> None:
        if pending_fetch := self.pending_fetch:
            self.pending_fetch = None
            pending_fetch.task.cancel()

    def collect_frame(self) -> Frame | None:
        """Return the frame of the completed fetch, or None after a temporary error, which schedules a retry."""
        assert self.pending_fetch is not None
        pending_fetch, self.pending_fetch = self.pending_fetch, None
        try:
            frame = pending_fetch.task.result()
        except TemporaryError as error:
            self.error, self.retry_time = error, time.monotonic() + next(self._retry_delays)
            return None
        self.error, self._retry_delays = None, generate_backoff_delays()
        return frame

    def _finish_fetch(self, task: asyncio.Task[Frame]) -> None:
        if not task.cancelled():
            task.exception()  # No request may ever collect this fetch, and asyncio would then log its error.
            self._on_done()

    @abstractmethod
    async def _fetch_frame(self, fetch_request: FetchRequest, wait_seconds: float) -> Frame: ...


class LocalSiteReader(SiteReader):
    """Reads the local log."""

    def __init__(self, on_done: Callable[[], None]) -> None:
        super().__init__(on_done)
        # Set by the pop request that is being served.
        self.read_frame: Callable[[Position, int | None, float], Awaitable[Frame]] | None = None

    async def _fetch_frame(self, fetch_request: FetchRequest, wait_seconds: float) -> Frame:
        assert self.read_frame is not None and isinstance(fetch_request.position, Position)
        return await self.read_frame(fetch_request.position, fetch_request.max_count, wait_seconds)


class RemoteSiteReader(SiteReader):
    """Reads a remote site's log through a proxy consumer, which it creates and keeps alive."""

    def __init__(
        self, on_done: Callable[[], None], context: RemoteReaderContext, consumer: Consumer, plan: StreamPlan, site: str
    ) -> None:
        super().__init__(on_done)
        self._peers, self._tracker, self._open_pool, self._background_executor = context
        self._site = site
        self._session_token = format_proxy_session_token(self._peers.local_site_id, consumer)
        self._is_detached = False
        self._query = plan.query
        self._empty_rows = plan.get_empty_frame(consumer.cursor, False).rows
        # The most recently saved state of the parent consumer.
        self.consumer = consumer
        self._attach_lock = threading.Lock()
        # The proxy consumer's id, and the position from which it pins the remote log.
        self._proxy_id: str | None = None
        self._pinned_position: Position | None = None
        self._last_contact_time = self._next_reconcile_time = 0.0
        self._reconcile_future: Future[None] | None = None

    def attach_proxy(self) -> str:
        """Open the proxy consumer unless it is already open, and return its id. It blocks."""
        with self._attach_lock:
            if self._is_detached:  # Otherwise this reader would take the proxy over from its successor.
                raise TemporaryError(ErrorCode.BUSY, "the consumer was closed or reopened concurrently")
            if self._proxy_id is None:
                peer, consumer = self._connect_peer(), self.consumer
                start_position = self._resolve_position(consumer.remote_positions.get(self._site))
                name = consumer.name and f"{self._peers.get_site_name(self._peers.local_site_id)}/{consumer.name}"
                request = {
                    "sql": self._query.expanded_sql,
                    "name": consumer.id if name and len(name) > MAX_NAME_LENGTH else name,
                    "holder": self._session_token,
                    "cursor": self._encode_cursor(start_position),
                    "termination_interval": consumer.termination_interval,
                    "max_lag": consumer.max_lag,
                    "replace": True,
                }
                # After a crash, the consumer must not resume before a position that the site has released.
                self._tracker.sync()
                response = peer.send_request("consumers", content=request)
                # An existing proxy keeps its position, which may be earlier.
                proxy_position = Cursor.decode(response["cursor"]).position
                self._pinned_position = proxy_position if is_after(start_position, proxy_position) else start_position
                self._proxy_id = response["id"]
                self._last_contact_time = time.monotonic()
            return str(self._proxy_id)

    def schedule_reconcile(self, idle_seconds: float) -> None:
        """Forward a new commit or a heartbeat to the proxy in the background, if one is due.

        `idle_seconds` is the time since the last request from the parent consumer's client.
        """
        now, consumer = time.monotonic(), self.consumer
        is_heartbeat_due = now - self._last_contact_time > max(idle_seconds, consumer.termination_interval / 4)
        is_due = self._proxy_id is None or self._get_unsent_commit() is not None or is_heartbeat_due
        is_running = self._reconcile_future is not None and not self._reconcile_future.done()
        if is_due and now >= self._next_reconcile_time and not is_running:
            self._reconcile_future = self._background_executor.submit(self._reconcile_proxy)

    def detach_proxy(self) -> None:
        self._is_detached = True

    def close_proxy(self) -> None:
        """Make one attempt to close the proxy. If it fails, the remote site finds the orphan by polling this site."""
        self.detach_proxy()
        if proxy_id := self._proxy_id:
            content = {"holder": self._session_token}
            self._background_executor.submit(
                lambda: self._connect_peer().send_request("consumers", proxy_id, "close", content=content)
            )

    def _get_unsent_commit(self) -> Position | None:
        committed = self.consumer.remote_positions.get(self._site)
        return committed if isinstance(committed, Position) and is_after(committed, self._pinned_position) else None

    def _reconcile_proxy(self) -> None:
        try:
            proxy_id, peer = self.attach_proxy(), self._connect_peer()
            if committed := self._get_unsent_commit():
                self._tracker.sync()
                run_blocking(self._call_proxy(peer, proxy_id, "commit", {"cursor": self._encode_cursor(committed)}))
                self._pinned_position = committed
            else:
                run_blocking(self._call_proxy(peer, proxy_id, "heartbeat", {}))
        except RGMAError as error:  # A fetch gets the same error, and reports it to the client.
            self._next_reconcile_time = time.monotonic() + (1 if isinstance(error, TemporaryError) else 60)

    async def _fetch_frame(self, fetch_request: FetchRequest, wait_seconds: float) -> Frame:
        if (proxy_id := self._proxy_id) is None or self._is_detached:
            proxy_id = await self._open_pool.run(self.attach_proxy)
        if not isinstance(position := fetch_request.position, Position):
            position = await self._open_pool.run(self._resolve_position, position)
        assert self._pinned_position is not None
        cursor, pinned_cursor = self._encode_cursor(position), self._encode_cursor(self._pinned_position)
        content = msgspec.to_builtins(PopRequest(cursor, None, wait_seconds, fetch_request.max_count, pinned_cursor))
        response = await self._call_proxy(self._connect_peer(is_on_loop=True), proxy_id, "pop", content, wait_seconds)
        rows = {name: response[name] for name in ("count", "packed", "places")} if response["count"] else None
        return Frame(self._empty_rows, {name: response[name] for name in ("cursor", "more")}, forwarded_rows=rows)

    async def _call_proxy(
        self, peer: PeerConnection, proxy_id: str, action: str, content: dict[str, Any], wait_seconds: float = 0
    ) -> Any:
        content = content | {"holder": self._session_token}
        try:
            response = await peer.send_long_poll("consumers", proxy_id, action, content=content, wait=wait_seconds)
        except PermanentError as error:
            if error.code not in _PROXY_LOST_ERROR_CODES:
                raise
            self._proxy_id = None
            raise TemporaryError(ErrorCode.BUSY, f"site {peer.site_name} no longer has the proxy consumer") from None
        self._last_contact_time = time.monotonic()
        return response

    def _resolve_position(self, position: SitePosition | None) -> Position:
        if isinstance(position, Position):
            return position
        changes_only = self.consumer.cursor.changes_only
        request = StartPositionRequest(self._query.expanded_sql, position, position is None, changes_only)
        return fetch_start_position(request, self._connect_peer())

    def _encode_cursor(self, position: Position) -> str:
        cursor = self.consumer.cursor._replace(origin=self._site, position=position, snapshot=None, other_positions=())
        return cursor.encode()

    def _connect_peer(self, is_on_loop: bool = False) -> PeerConnection:
        return self._peers.connect_site(self._site, get_owner_principal(self.consumer), is_on_loop)


def attach_proxies(readers: list[RemoteSiteReader]) -> None:
    """Open the readers' proxy consumers concurrently, ignoring the sites that fail."""
    for future in [run_in_background(reader.attach_proxy) for reader in readers]:
        with suppress(RGMAError):
            future.result()
