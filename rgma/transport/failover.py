"""A transport that sends each request to the active servlet of a site."""

import os
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from rgma.credentials import TokenFile
from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError, TemporaryError
from rgma.heartbeats import Heartbeat, HeartbeatScheduler
from rgma.transport.client import FrameStream, Transport
from rgma.transport.discovery import (
    DIFFERENT_SITES_REASON,
    FAILOVER_CODES,
    SITE_HEADER,
    ActiveServletResolver,
    NoActiveServletError,
)
from rgma.transport.pool import ConnectionPool, Exchange

_CHECK_INTERVAL_SECONDS = 1.0
_STALL_THRESHOLD_SECONDS = 1.5
# This many back-off delays (about 14 seconds, enough for a takeover) have a quarter of the usual length.
_SHORT_DELAY_COUNT = 30


class _PendingRequest(NamedTuple):
    url: str
    connection_pool: ConnectionPool
    start_time: float
    pid: int


class FailoverWatchdog:
    """Interrupts requests to a servlet that has been replaced. A paused servlet accepts them and never responds."""

    def __init__(self, resolver: ActiveServletResolver) -> None:
        self.resolver = resolver
        self.pending_requests: dict[object, _PendingRequest] = {}
        # Separate from the connection's scheduler, because the stalled request may be a producer's heartbeat.
        self._scheduler = HeartbeatScheduler(resolver.runtime)
        self._check_timer: Heartbeat | None = None

    def start(self) -> None:
        if (check_timer := self._check_timer) is None or check_timer.is_inherited:
            self._check_timer = self._scheduler.start(self._check_stalled_requests, _CHECK_INTERVAL_SECONDS)

    def stop(self) -> None:
        self._scheduler.stop()
        self._check_timer = None

    async def _check_stalled_requests(self) -> None:
        stall_cutoff = time.monotonic() - _STALL_THRESHOLD_SECONDS
        for url in {request.url for request in self._get_process_requests() if request.start_time < stall_cutoff}:
            if await self.resolver.switch_if_replaced(url):
                for connection_pool in {request.connection_pool for request in self._get_process_requests()}:
                    connection_pool.interrupt(url)

    def _get_process_requests(self) -> list[_PendingRequest]:
        return [request for request in self.pending_requests.copy().values() if request.pid == os.getpid()]


class FailoverTransport(Transport):
    """A transport for several URLs: one site's active servlet and its standbys."""

    def __init__(
        self,
        watchdog: FailoverWatchdog,
        token: str | TokenFile | None,
        connection_pool: ConnectionPool,
        retry_for: float | None,
    ) -> None:
        super().__init__(None, token, connection_pool, retry_for)
        self._watchdog = watchdog
        self._resolver = watchdog.resolver

    @classmethod
    def from_urls(
        cls, urls: list[str], token: str | TokenFile | None, connection_pool: ConnectionPool, retry_for: float | None
    ) -> FailoverTransport:
        return cls(FailoverWatchdog(ActiveServletResolver(urls, connection_pool)), token, connection_pool, retry_for)

    async def retry[T](self, attempt: Callable[[], Awaitable[T]], retry_for: float | None = None) -> T:
        return await super().retry(lambda: self._try_each_servlet(attempt), retry_for)

    def create_backoff(self) -> Iterator[float]:
        return (
            delay / 4 if count < _SHORT_DELAY_COUNT else delay for count, delay in enumerate(super().create_backoff())
        )

    async def send(
        self, method: str, target: str, content: object, headers: Mapping[str, str] | None, timeout: float
    ) -> Exchange:
        url = await self._get_current_url()
        with self._monitor_request(url):
            headers = {**(headers or {}), SITE_HEADER: self._resolver.site}
            return await self._send_to(url, method, target, content, headers, timeout)

    async def receive(self, exchange: Exchange) -> Any:
        with self._monitor_request(exchange.url):
            return await super().receive(exchange)

    async def read_frame(self, stream: FrameStream) -> dict[str, Any]:
        with self._monitor_request(stream.exchange.url):
            return await super().read_frame(stream)

    def close(self) -> None:
        self._watchdog.stop()
        self._resolver.close()
        super().close()

    def clone_without_retries(self) -> Transport:
        return FailoverTransport(self._watchdog, self._token, self._connection_pool.create_child(), 0)

    async def _get_current_url(self) -> str:
        try:
            return await self._resolver.get_active_url(self._connection_pool)
        finally:
            self._has_responded = self._resolver.has_responded

    async def _try_each_servlet[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Call `attempt` up to once per URL. A failover has no back-off delay, and ignores the retry deadline."""
        for _ in self._resolver.urls:
            try:
                return await attempt()
            except TemporaryError as error:
                if (
                    error.code not in FAILOVER_CODES
                    or isinstance(error, NoActiveServletError)
                    or self._connection_pool.is_aborted
                ):
                    raise
                last_error = error
        raise last_error

    @contextmanager
    def _monitor_request(self, url: str) -> Iterator[None]:
        """Register a request to `url` with the watchdog, and report a failover error to the resolver."""
        key, watchdog = object(), self._watchdog
        watchdog.start()
        watchdog.pending_requests[key] = _PendingRequest(url, self._connection_pool, time.monotonic(), os.getpid())
        try:
            yield
        except RGMAError as error:
            # Every servlet of this site rejects a handle of another site, so a failover would not help.
            is_foreign_handle = error.code == ErrorCode.OTHER_SITE and error.reason != DIFFERENT_SITES_REASON
            if error.code not in FAILOVER_CODES or is_foreign_handle or self._connection_pool.is_aborted:
                raise
            # Not permanent: the original site may have stored an earlier attempt, and may recover.
            temporary_error = (
                TemporaryError(ErrorCode.OTHER_SITE, error.reason) if error.code == ErrorCode.OTHER_SITE else error
            )
            self._resolver.report_failure(url, temporary_error)
            raise TemporaryError(temporary_error.code, self._resolver.describe_errors()) from None
        finally:
            del watchdog.pending_requests[key]
