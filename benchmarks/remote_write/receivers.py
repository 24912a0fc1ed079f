"""Sends pre-built requests to a system, and measures its speed and disk usage."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from selectors import EVENT_READ, DefaultSelector
from typing import Any, NamedTuple

from benchmarks.processes import LOOPBACK, TIMEOUT_SECONDS, wait_until
from benchmarks.remote_write.bodies import Load
from benchmarks.result_checks import check_count
from benchmarks.small_requests.connection import Connection
from benchmarks.small_requests.messages import Request, build_authorization
from benchmarks.small_requests.usage import UsageMonitor
from benchmarks.systems import RGMA, load_system
from benchmarks.systems.base import get_directory_size
from benchmarks.systems.servlet import Servlet
from benchmarks.systems.victoriametrics import VictoriaMetrics

# VictoriaMetrics merges in the background, and caches its metrics for a second.
_MERGE_START_SECONDS = 2
_HEADERS = {
    "Content-Encoding": "snappy",
    "Content-Type": "application/x-protobuf",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_rss_bytes: int
    # After the system has flushed and compacted.
    store_bytes: int
    log_bytes: int = 0


def measure_receiver(name: str, bodies_by_shard: list[list[bytes]], load: Load) -> Result:
    with load_system(name).run_temporary() as system:
        return RECEIVERS[name](system, bodies_by_shard, load)


def _measure_servlet(servlet: Servlet, bodies_by_shard: list[list[bytes]], load: Load) -> Result:
    requests = _encode_requests(bodies_by_shard, build_authorization(servlet.token))
    with UsageMonitor(servlet.pid) as usage:
        start_time = time.perf_counter()
        _send_requests(servlet.port, requests)
        servlet.finish_inserts(load.sample_count, ["prometheus"])
        seconds = time.perf_counter() - start_time
    log_bytes = get_directory_size(servlet.directory / "data" / "logs")
    servlet.optimize_for_reads()
    return Result(seconds, usage.cpu_seconds, usage.peak_rss_bytes, servlet.get_history_bytes(), log_bytes)


def _measure_victoriametrics(server: VictoriaMetrics, bodies_by_shard: list[list[bytes]], load: Load) -> Result:
    """The clock stops at the last response, although the samples are then neither durable nor visible."""
    requests = _encode_requests(bodies_by_shard, {})
    with UsageMonitor(server.pid) as usage:
        start_time = time.perf_counter()
        _send_requests(server.port, requests)
        seconds = time.perf_counter() - start_time
    wait_until(lambda: _count_stored_samples(server) >= load.sample_count, "VictoriaMetrics to store every sample")
    check_count(_count_stored_samples(server), load.sample_count)
    _fetch_text(server, "/internal/force_merge")
    time.sleep(_MERGE_START_SECONDS)
    wait_until(lambda: not _sum_metric(server, "vm_active_force_merges"), "VictoriaMetrics to merge its parts")
    return Result(seconds, usage.cpu_seconds, usage.peak_rss_bytes, _sum_metric(server, "vm_data_size_bytes"))


def _count_stored_samples(server: VictoriaMetrics) -> int:
    _fetch_text(server, "/internal/force_flush")
    return _sum_metric(server, 'vm_rows{type="storage/')


def _sum_metric(server: VictoriaMetrics, prefix: str) -> int:
    lines = _fetch_text(server, "/metrics").splitlines()
    return sum(int(line.rpartition(" ")[2]) for line in lines if line.startswith(prefix))


def _fetch_text(server: VictoriaMetrics, path: str) -> str:
    response = server.session.get(f"http://{LOOPBACK}:{server.port}{path}")
    response.raise_for_status()
    return response.text


RECEIVERS: dict[str, Callable[[Any, list[list[bytes]], Load], Result]] = {
    RGMA: _measure_servlet,
    "victoriametrics": _measure_victoriametrics,
}


def _encode_requests(bodies_by_shard: list[list[bytes]], headers: dict[str, str]) -> list[list[bytes]]:
    return [
        [Request("/api/v1/write", body, _HEADERS | headers).encode() for body in bodies] for bodies in bodies_by_shard
    ]


def _send_requests(port: int, requests_by_shard: list[list[bytes]]) -> None:
    """Each shard sends its next request when it has the response to the previous one."""
    with ExitStack() as exit_stack, DefaultSelector() as selector:
        for first_request, *remaining_requests in filter(None, requests_by_shard):
            connection = exit_stack.enter_context(closing(Connection(port)))
            selector.register(connection, EVENT_READ, (connection, iter(remaining_requests)))
            connection.socket.sendall(first_request)
        while selector.get_map():
            if not (events := selector.select(TIMEOUT_SECONDS)):
                raise TimeoutError(f"no response in {TIMEOUT_SECONDS} s")
            for connection, requests in (key.data for key, _ in events):
                if not connection.receive_available():
                    continue
                if request := next(requests, None):
                    connection.socket.sendall(request)
                else:
                    selector.unregister(connection)
