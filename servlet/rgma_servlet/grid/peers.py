"""RPC client for the grid's other servlets. Each call carries a token that this servlet signs for one principal."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError, TemporaryError
from rgma.runtime.event_loop import AsyncioRuntime
from rgma.runtime.threads import run_blocking
from rgma.transport.client import RESPONSE_TIMEOUT_SECONDS, FrameStream, Transport, build_path
from rgma.transport.pool import ConnectionPool, Exchange
from rgma.transport.tls import TlsConnector
from rgma_servlet.auth.principal import Principal
from rgma_servlet.auth.tokens import TokenService
from rgma_servlet.catalog import Replica
from rgma_servlet.common.circuit_breaker import CircuitBreaker
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.threads import run_in_background
from rgma_servlet.model.sites import Site

# The calling servlet's catalog version. The receiver catches up to it before it handles the request.
CATALOG_VERSION_HEADER = "Rgma-Catalog"
# A long poll is cheap to repeat, so its timeout is short: it detects a connection that a firewall has dropped.
_LONG_POLL_MARGIN_SECONDS = 10.0
_TOKEN_REFRESH_SECONDS = 600
# These errors are caused by neither the user nor the query, and are reported as `site_unreachable`.
_UNREACHABLE_ERROR_CODES = (
    ErrorCode.UNREACHABLE,
    ErrorCode.STOPPING,
    ErrorCode.STANDBY,
    ErrorCode.UNAUTHORIZED,
    ErrorCode.BAD_URL,
    ErrorCode.BAD_CERTIFICATE,
)


class PeerConnection(Transport):
    """Transport to one site for one principal. It does not retry: the user's client, stream or republisher does.

    Its timeouts are long, to allow for a loaded site. The circuit breaker bounds the wait for an unresponsive one.
    """

    def __init__(
        self, site: Site, token: str, connections: ConnectionPool, catalog_version: int, breaker: CircuitBreaker
    ) -> None:
        super().__init__(site.url, token, connections, 0)
        self.site_id, self.site_name = site.id, site.name
        self._catalog_version = catalog_version
        self._breaker = breaker

    def send_request(
        self, *path_segments: object, content: object = None, extra_timeout: float = 0, method: str = "POST"
    ) -> Any:
        """Send a request and return the decoded response. `extra_timeout` adds seconds for a slow operation."""
        with self.translate_errors():
            timeout = extra_timeout + RESPONSE_TIMEOUT_SECONDS
            return run_blocking(self.call_once(method, build_path(*path_segments), content, timeout=timeout))

    async def send_long_poll(self, *path_segments: object, content: object, wait: float) -> Any:
        """Send a request that the site may block for `wait` seconds. It triggers no liveness probe before then."""
        timeout = wait + _LONG_POLL_MARGIN_SECONDS if wait else RESPONSE_TIMEOUT_SECONDS
        with self.translate_errors(), self._breaker.guard_call(self._connection_pool.interrupt, wait):
            return await super().call_once("POST", build_path(*path_segments), content, timeout=timeout)

    async def call_once(
        self,
        method: str,
        target: str,
        content: object = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = RESPONSE_TIMEOUT_SECONDS,
    ) -> Any:
        with self._breaker.guard_call(self._connection_pool.interrupt):
            return await super().call_once(method, target, content, headers, timeout)

    async def call(self, method: str, target: str, content: object = None) -> Any:
        return await self.call_once(method, target, content)

    async def open_stream(self, target: str) -> FrameStream:
        with self._breaker.guard_call(self._connection_pool.interrupt):
            return await super().open_stream(target)

    async def read_frame(self, stream: FrameStream) -> dict[str, Any]:
        with self._breaker.guard_call(self._connection_pool.interrupt):
            return await super().read_frame(stream)

    async def send(
        self, method: str, target: str, content: object, headers: Mapping[str, str] | None, timeout: float
    ) -> Exchange:
        headers = {CATALOG_VERSION_HEADER: str(self._catalog_version)}
        return await super().send(method, target, content, headers, timeout)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Add the site's name to errors raised in the block, and convert connection errors to `site_unreachable`."""
        try:
            yield
        except RGMAError as error:
            if error.code == ErrorCode.BAD_CERTIFICATE:  # Otherwise the user would check the client's TLS settings.
                error.reason += f" (see the calling servlet's ca_file, and the public_url of {self.site_name})"
            if error.code in _UNREACHABLE_ERROR_CODES:
                raise TemporaryError(
                    ErrorCode.SITE_UNREACHABLE, f"site {self.site_name} cannot be reached: {error}"
                ) from None
            if isinstance(error, TemporaryError) or error.code == ErrorCode.GAP:
                error.reason = f"at site {self.site_name}, {error.reason}"
            raise


class PeerResponses[T, K = str](NamedTuple):
    """The outcomes of concurrent calls. The key `K` is the site id, unless the caller chose another."""

    results: dict[K, T]
    failures: dict[K, TemporaryError]

    def require_all(self) -> dict[K, T]:
        """Return `results`. Raises `TemporaryError` if any call failed."""
        if self.failures:
            raise combine_site_errors(list(self.failures.values()))
        return self.results


def combine_site_errors(failures: list[TemporaryError], advice: str = "") -> TemporaryError:
    """Return one error with the code of the first failure, the messages of all, and `advice`."""
    return TemporaryError(failures[0].code, "; ".join(filter(None, [*map(str, failures), advice])))


def collect_responses[T, K](futures: Mapping[K, Future[T]]) -> PeerResponses[T, K]:
    """Wait for all `futures`, and separate results from temporary errors. A permanent error is raised."""
    responses: PeerResponses[T, K] = PeerResponses({}, {})
    wait(futures.values())
    for key, future in futures.items():
        try:
            responses.results[key] = future.result()
        except TemporaryError as error:
            responses.failures[key] = error
    return responses


class PeerClient:
    """Looks up the grid's sites in the catalog replica, and sends requests to them."""

    def __init__(
        self,
        local_site_name: str,
        replica: Replica,
        token_service: TokenService,
        tls_connector: TlsConnector,
        clock: Clock,
    ) -> None:
        self.replica = replica
        self.local_site_id = replica.site_id
        self._local_site_name = local_site_name
        self._clock = clock
        self._connections = ConnectionPool(tls_connector)
        self._loop_connections = ConnectionPool(tls_connector, AsyncioRuntime())
        self._get_delegation_token = lru_cache(maxsize=4096)(
            lambda principal, site, _period: token_service.create_delegation_token(principal, site)
        )
        self._lock = threading.Lock()  # Guards `_active_pools` and `_is_stopping`.
        self._active_pools: WeakSet[ConnectionPool] = WeakSet()
        self._is_stopping = False
        replica.stop_callbacks.append(self._abort_requests)

    @property
    def is_single_site(self) -> bool:
        """Whether the catalog lists no other site. This changes when a site joins, so callers must not cache it."""
        sites = self.replica.sites
        return len(sites) - (self.local_site_id in sites) == 0

    @property
    def active_sites(self) -> set[str]:
        """The ids of the sites that are not retired."""
        return set(filter(self.is_active, {self.local_site_id, *self.replica.sites}))

    def is_active(self, site: str) -> bool:
        site_entry = self.replica.sites.get(site)
        return not site_entry.is_retired if site_entry else site == self.local_site_id

    def get_site_name(self, site: str) -> str:
        return site_entry.name if (site_entry := self.replica.sites.get(site)) else self._local_site_name

    def connect_site(self, site: str, principal: Principal, is_on_loop: bool = False) -> PeerConnection:
        """Return a connection to the site with id `site`, on which every request runs as `principal`.

        With `is_on_loop`, its coroutines wait on the event loop, and it does not support `send_request`.
        """
        site_entry = self.replica.sites[site]
        token = self._get_delegation_token(principal, site, self._clock.monotonic() // _TOKEN_REFRESH_SECONDS)
        connections = (self._loop_connections if is_on_loop else self._connections).create_child()
        with self._lock:
            self._active_pools.add(connections)
            if self._is_stopping:
                connections.abort()
        return PeerConnection(
            site_entry, token, connections, self.replica.version, self.replica.breakers.get_breaker(site_entry.url)
        )

    def call_sites[T](
        self,
        principal: Principal,
        sites: Iterable[str],
        call_remote: Callable[[PeerConnection], T],
        call_local: Callable[[], T] | None = None,
    ) -> PeerResponses[T]:
        """Run `call_remote` for each of `sites` concurrently. For the local site, run `call_local` if it is given.

        Temporary errors are returned as `failures`. A permanent error is raised.
        """

        def start_call(site: str) -> Future[T]:
            return run_in_background(
                call_local
                if call_local and site == self.local_site_id
                else lambda: call_remote(self.connect_site(site, principal))
            )

        return collect_responses({site: start_call(site) for site in sites})

    def describe_sources(
        self, sites: Iterable[str], lags: Mapping[str, dict[str, Any]], failures: Mapping[str, TemporaryError]
    ) -> list[dict[str, Any]]:
        """Return the user-facing status of each site that a consumer or a republisher reads."""
        rows, unknown_lag = [], {"lag": None, "lag_records": None}
        for site in sorted(sites, key=self.get_site_name):
            error = failures.get(site)
            state = {"site": self.get_site_name(site), "reachable": error is None, "error": error and str(error)}
            rows.append(state | (unknown_lag if error else lags.get(site, unknown_lag)))
        return rows

    def close(self) -> None:
        self._connections.close()
        self._loop_connections.close()

    def _abort_requests(self) -> None:
        """Abort all requests, so that an unresponsive site cannot block shutdown."""
        with self._lock:
            self._is_stopping = True
            for connections in self._active_pools:
                connections.abort()
