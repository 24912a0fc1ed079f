"""The circuit opens only for a server that fails its liveness probe, and closes when a probe succeeds."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rgma.errors import TemporaryError
from rgma_servlet.common.circuit_breaker import CircuitBreaker, Timing
from rgma_servlet.query.local_fragment import FragmentExecutor
from tests.grid.conftest import GridTable
from tests.harness.load import expect_temporary_error
from tests.harness.servlets import EmbeddedServlet, wait_until

_SHORT_TIMING = Timing(probe_delay=0.02, min_probe_timeout=0.05, max_probe_timeout=30, tick=0.01)


class PausableServer:
    def __init__(self, timing):
        self.running = threading.Event()
        self.probe_count = 0
        self.probe_error = None
        self.breaker = CircuitBreaker("the server", "unreachable", self.handle_probe, timing)

    def handle_probe(self, timeout):
        self.probe_count += 1
        self.running.wait(timeout)
        if self.probe_error:
            raise self.probe_error

    def wait_for_interrupt(self):
        interrupted = threading.Event()
        with self.breaker.guard_call(interrupted.set):
            assert interrupted.wait(30)
            raise TemporaryError("unreachable", "the connection was shut down")

    def send_call(self):
        with self.breaker.guard_call(lambda: None):
            return "response"


@pytest.fixture
def start_server():
    servers = []
    yield lambda **timing: servers.append(PausableServer(_SHORT_TIMING._replace(**timing))) or servers[-1]
    for server in servers:
        server.breaker.stop()
        server.running.set()


def test_calls_in_flight_are_interrupted_and_later_ones_fail_until_a_probe_succeeds(start_server):
    server = start_server()
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(server.wait_for_interrupt) for _ in range(3)]
    assert {str(call.exception()) for call in calls} == {"the server does not respond to liveness probes"}
    with expect_temporary_error("unreachable", "liveness probes"):
        server.send_call()
    server.running.set()
    wait_until(lambda: not server.breaker.is_open)
    assert server.send_call() == "response"


def test_a_refused_probe_closes_the_circuit_so_that_a_restarted_server_is_called_immediately(start_server):
    server = start_server()
    with expect_temporary_error("unreachable"):
        server.wait_for_interrupt()
    server.probe_error = TemporaryError("unreachable", "connection refused")
    server.running.set()
    wait_until(lambda: not server.breaker.is_open)
    assert server.send_call() == "response"


def test_an_open_circuit_without_calls_is_reset(start_server):
    server = start_server(idle_timeout=1, max_probe_timeout=0.1)
    server.probe_error = TemporaryError("unreachable", "timed out")
    with expect_temporary_error("unreachable"):
        server.wait_for_interrupt()
    wait_until(lambda: not server.breaker.is_open)
    assert server.send_call() == "response"


def test_probing_continues_after_a_probe_thread_cannot_be_started(start_server, monkeypatch):
    def fail_once(_):
        monkeypatch.undo()
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("rgma_servlet.common.circuit_breaker.run_in_background", fail_once)
    with expect_temporary_error("unreachable", "liveness probes"):
        start_server().wait_for_interrupt()


def test_a_long_poll_is_not_probed_before_its_due_time(start_server):
    server = start_server()
    with server.breaker.guard_call(lambda: None, long_poll_seconds=3600):
        time.sleep(0.2)
    assert server.probe_count == 0


def test_a_slow_call_to_a_site_that_responds_to_probes_is_not_interrupted(start_sites, start_proxy, monkeypatch):
    monkeypatch.setattr(
        "rgma_servlet.common.circuit_breaker.Timing", lambda: _SHORT_TIMING._replace(min_probe_timeout=1)
    )
    sites, original_prepare = start_sites("RAL", "CERN", kind=EmbeddedServlet), FragmentExecutor.prepare_fragment
    proxy = start_proxy(sites["CERN"])
    sites["CERN"].settings["public_url"] = proxy.url
    sites["CERN"].restart()
    table = GridTable(sites)
    table.publish_values("CERN", 1)
    proxy.requests = bytearray()

    def prepare_slowly(*arguments):
        deadline = time.monotonic() + 1.5
        wait_until(lambda: time.monotonic() > deadline and proxy.requests.count(b"GET /ping") >= 3)
        return original_prepare(*arguments)

    monkeypatch.setattr(FragmentExecutor, "prepare_fragment", prepare_slowly)
    assert table.get_history_values() == [1]
