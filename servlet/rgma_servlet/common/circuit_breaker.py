"""Circuit breakers that bound the wait for a server that accepts connections but never responds.

A slow call does not show a failure, since a query may run for minutes. So an overdue call only triggers a liveness
probe. If the probe times out too, the circuit opens: calls in flight are interrupted, and new calls fail fast until a
probe succeeds.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma.runtime.threads import run_blocking
from rgma.transport.client import create_unexpected_response_error
from rgma.transport.pool import Address, ConnectionPool
from rgma.transport.tls import TlsConnector
from rgma_servlet.common.threads import run_in_background

log = logging.getLogger(__name__)


class Timing(NamedTuple):
    """Delays and timeouts of a circuit breaker, in seconds."""

    # How long a call may be overdue, with no response to any other, before the first probe.
    probe_delay: float = 1.0
    # The probe timeout grows from the minimum to the maximum with the latency of a loaded server.
    min_probe_timeout: float = 3.0
    max_probe_timeout: float = 15.0
    # The period of the monitor thread's checks.
    tick: float = 0.25
    # An open circuit with no calls for this long is reset, so that a retired site is not probed indefinitely.
    idle_timeout: float = 3600.0


class _Call(NamedTuple):
    due_time: float
    interrupt: Callable[[], None]


class CircuitBreaker:
    """Circuit breaker for one server. Its monitor thread runs only while needed.

    `probe(timeout)` must raise `TemporaryError` unless the server responds.
    """

    def __init__(
        self, server_name: str, error_code: str, probe: Callable[[float], object], timing: Timing | None = None
    ) -> None:
        self._server_name = server_name
        self._error_code = error_code
        self._probe = probe
        self._timing = timing or Timing()
        self.is_open = False
        self._lock = threading.Lock()  # Guards `_calls` and `_is_monitoring`.
        self._calls: dict[object, _Call] = {}
        self._is_monitoring = False
        self._stopping = threading.Event()
        self._last_call_time = self._last_response_time = -math.inf
        self._probe_latency = 0.0

    @contextmanager
    def guard_call(self, interrupt: Callable[[], None], long_poll_seconds: float = 0) -> Iterator[None]:
        """Monitor the call made in the `with` block. Raises `TemporaryError` if the circuit is open.

        `interrupt` must make the call fail when invoked from another thread. The call becomes overdue only after
        `long_poll_seconds`.
        """
        key = object()
        with self._lock:
            self._last_call_time = time.monotonic()
            if self.is_open:
                raise self._create_error()
            if not self._is_monitoring:
                threading.Thread(target=self._monitor_calls, name="circuit-breaker", daemon=True).start()
                self._is_monitoring = True
            self._calls[key] = _Call(self._last_call_time + long_poll_seconds, interrupt)
        try:
            yield
        except TemporaryError as error:
            if self.is_open and error.code == self._error_code:
                raise self._create_error() from None
            raise
        else:
            self._last_response_time = time.monotonic()
        finally:
            with self._lock:
                del self._calls[key]

    def stop(self) -> None:
        self._stopping.set()

    def _create_error(self) -> TemporaryError:
        return TemporaryError(self._error_code, f"{self._server_name} does not respond to liveness probes")

    def _monitor_calls(self) -> None:
        timing = self._timing
        while not self._stopping.wait(timing.tick):
            with self._lock:
                now = time.monotonic()
                if now - self._last_call_time > timing.idle_timeout:
                    self.is_open, self._probe_latency = False, 0.0
                # Probing continues after a slow response, so that the timeout shrinks again when the load ends.
                is_degraded = self.is_open or self._probe_latency > timing.tick
                if not (self._calls or is_degraded):
                    self._is_monitoring = False
                    return
                due_time = min((call.due_time for call in self._calls.values()), default=math.inf)
            if is_degraded or now - max(due_time, self._last_response_time) >= timing.probe_delay:
                # If the probe's thread cannot start, retry: were this thread to exit, the circuit would stay open.
                with suppress(RuntimeError, MemoryError):
                    self._run_probe()

    def _run_probe(self) -> None:
        timing, start_time = self._timing, time.monotonic()
        timeout = min(timing.min_probe_timeout + 3 * self._probe_latency, timing.max_probe_timeout)
        probe = run_in_background(partial(self._probe, timing.max_probe_timeout))
        # Count ticks rather than clock time, so that a pause of this process does not count against the server.
        elapsed = 0.0
        while not futures.wait([probe], timing.tick).done:
            if self._stopping.is_set():
                return
            elapsed += timing.tick
            if self.is_open or (elapsed >= timeout and self._last_response_time < start_time):
                self._open_circuit()
        # An immediate error, such as a refused connection, needs no breaker: each call fails just as quickly.
        if not isinstance(probe.exception(), TemporaryError) or elapsed < timing.probe_delay:
            self._close_circuit(elapsed)
        elif self._last_response_time < start_time:
            self._open_circuit()

    def _open_circuit(self) -> None:
        """Called at every tick while open, because a call that was still connecting could not be interrupted."""
        with self._lock:
            was_open, self.is_open = self.is_open, True
            calls = list(self._calls.values())
        for call in calls:
            call.interrupt()
        if not was_open:
            log.warning("%s; calls to it fail fast until it does", self._create_error())

    def _close_circuit(self, probe_latency: float) -> None:
        if self.is_open:
            log.info("calls to %s no longer fail fast", self._server_name)
        self.is_open, self._probe_latency, self._last_response_time = False, probe_latency, time.monotonic()


class CircuitBreakers:
    """One breaker per servlet URL, so that registry calls and peer calls to the same servlet share its state."""

    def __init__(self, tls_connector: TlsConnector) -> None:
        self._tls_connector = tls_connector
        self._breakers_by_url: dict[str, CircuitBreaker] = {}

    def get_breaker(self, url: str) -> CircuitBreaker:
        url = url.rstrip("/")
        if breaker := self._breakers_by_url.get(url):
            return breaker
        breaker = CircuitBreaker(f"the servlet at {url}", ErrorCode.UNREACHABLE, partial(self._send_ping, url))
        return self._breakers_by_url.setdefault(url, breaker)  # Another thread may have added one.

    def close(self) -> None:
        for breaker in list(self._breakers_by_url.values()):
            breaker.stop()

    def _send_ping(self, url: str, timeout: float) -> None:
        """Send GET /ping, which needs no lock and no token.

        Uses a new connection, because a firewall may have dropped an idle one.
        """
        with (
            closing(ConnectionPool(self._tls_connector)) as connections,
            run_blocking(connections.send(Address(url), "GET", "/ping", None, {}, timeout)) as exchange,
        ):
            if (status := run_blocking(exchange.read_head()).status) >= 500:
                raise create_unexpected_response_error(url, status)
