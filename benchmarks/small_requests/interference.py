"""The latency of small inserts at a fixed rate, alone and beside heavy queries or large vectors."""

import select
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle, islice

from benchmarks.dataset import HOST_COUNT, TABLE, Row, split_into_vectors
from benchmarks.measurements import MIB
from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.small_requests.connection import Connection
from benchmarks.small_requests.load import compute_p99
from benchmarks.small_requests.messages import (
    Request,
    build_json_insert,
    build_json_inserts,
    build_line_write,
    build_msgpack_insert,
    get_rows,
)
from benchmarks.small_requests.report import TableRow, format_milliseconds
from benchmarks.systems.line_protocol import format_lines
from benchmarks.systems.servlet import Servlet

INSERTS_PER_SECOND = 200
_MAX_CONNECTIONS = 256
_OTHER_TABLE = "bulk_sample"
_QUERIED_TUPLE_COUNT = 2_000_000
_HEAVY_QUERY = f"SELECT host, median(load1), count(DISTINCT free_mb), stddev(cpu_percent) FROM {TABLE} GROUP BY host"
# Each format's vector is close to the default max_request_size of 64 MiB, which also limits its decoded size.
_PACKED_ROW_COUNT = 880_000
_JSON_ROW_COUNT = 570_000
_LINE_COUNT = 520_000
_SECONDS_PLACEHOLDER = "<seconds>"


@dataclass(frozen=True)
class BackgroundLoad:
    """`run_once` sends one request and waits for it. Each call adds `row_count` tuples to `table`."""

    run_once: Callable[[], object]
    description: str
    table: str = TABLE
    row_count: int = 0


def _repeat_rows(row_count: int) -> list[Row]:
    return list(islice(cycle(get_rows()), row_count))


def _prepare_queries(servlet: Servlet) -> BackgroundLoad:
    for vector in split_into_vectors(_repeat_rows(_QUERIED_TUPLE_COUNT), 100_000):
        servlet.insert(vector)
    return BackgroundLoad(lambda: list(servlet.grid.history(_HEAVY_QUERY)), "queries")


def _prepare_packed_vectors(table: str, servlet: Servlet) -> BackgroundLoad:
    request = build_msgpack_insert(servlet, _repeat_rows(_PACKED_ROW_COUNT), table)
    return _create_vector_load(servlet, request, table, _PACKED_ROW_COUNT)


def _prepare_json_vectors(table: str, servlet: Servlet) -> BackgroundLoad:
    request = build_json_insert(servlet, _repeat_rows(_JSON_ROW_COUNT), f"tables/{table}")
    return _create_vector_load(servlet, request, table, _JSON_ROW_COUNT)


def _prepare_line_vectors(table: str, servlet: Servlet) -> BackgroundLoad:
    lines = "".join(
        format_lines(rows, f" {_SECONDS_PLACEHOLDER}{microsecond:06}000", table)
        for microsecond, rows in enumerate(split_into_vectors(_repeat_rows(_LINE_COUNT), HOST_COUNT))
    )
    # A repeated body would be a retry, so each request gets its own second.
    seconds = count(int(time.time()) - 3600)
    return _create_vector_load(
        servlet,
        build_line_write(servlet, lines),
        table,
        _LINE_COUNT,
        lambda body: body.replace(_SECONDS_PLACEHOLDER.encode(), b"%d" % next(seconds)),
    )


def _create_vector_load(
    servlet: Servlet, request: Request, table: str, row_count: int, fill_body: Callable[[bytes], bytes] = bytes
) -> BackgroundLoad:
    return BackgroundLoad(
        lambda: servlet.send_post(request.target, fill_body(request.body), request.headers),
        f"vectors of {row_count:,} in {len(fill_body(request.body)) / MIB:.0f} MiB",
        table,
        row_count,
    )


BACKGROUND_LOADS: dict[str, Callable[[Servlet], BackgroundLoad]] = {"queries": _prepare_queries} | {
    f"{format_name}-{table_name}": partial(prepare_load, table)
    for format_name, prepare_load in (
        ("packed", _prepare_packed_vectors),
        ("json", _prepare_json_vectors),
        ("line", _prepare_line_vectors),
    )
    for table_name, table in (("same-table", TABLE), ("other-table", _OTHER_TABLE))
}


def measure_interference(prepare_load: Callable[[Servlet], BackgroundLoad], seconds: int) -> TableRow:
    # The small inserts run in another process, so that the background load cannot delay them through the GIL.
    with Servlet.run_temporary() as servlet, ProcessPoolExecutor(1) as pool:
        servlet.create_table(_OTHER_TABLE)
        load = prepare_load(servlet)
        inserts = [request.encode() for request in build_json_inserts(servlet)[:HOST_COUNT]]
        send_inserts = partial(run_open_loop, servlet.port, inserts)
        pool.submit(send_inserts, 1).result()  # Warm-up.
        expected_counts = Counter({TABLE: servlet.count_values(TABLE, "load1")})

        idle_latencies = pool.submit(send_inserts, seconds).result()
        future, request_count = pool.submit(send_inserts, seconds), 0
        while not future.done():
            load.run_once()
            request_count += 1
        loaded_latencies = future.result()

        expected_counts[TABLE] += len(idle_latencies) + len(loaded_latencies)
        expected_counts[load.table] += request_count * load.row_count
        for table, expected_count in expected_counts.items():
            servlet.finish_inserts(expected_count, [table])
    return {
        "Background load": f"{request_count:,} {load.description}",
        "Alone, p50 / p99, ms": _format_percentiles(idle_latencies),
        "With load, p50 / p99, ms": _format_percentiles(loaded_latencies),
        "Added to p99, ms": format_milliseconds(compute_p99(loaded_latencies) - compute_p99(idle_latencies)),
    }


def _format_percentiles(latencies: list[float]) -> str:
    return f"{format_milliseconds(statistics.median(latencies))} / {format_milliseconds(compute_p99(latencies))}"


def run_open_loop(port: int, requests: list[bytes], seconds: int) -> list[float]:
    """Send `requests` in rotation at INSERTS_PER_SECOND. Return each one's latency from its scheduled send time."""
    start_time, next_requests, latencies = time.perf_counter(), cycle(requests), []
    schedule = deque(start_time + index / INSERTS_PER_SECOND for index in range(seconds * INSERTS_PER_SECOND))
    idle_connections: list[Connection] = []
    scheduled_times: dict[Connection, float] = {}
    with ExitStack() as cleanup:
        while schedule or scheduled_times:
            can_send = bool(schedule) and len(scheduled_times) < _MAX_CONNECTIONS
            timeout = schedule[0] - time.perf_counter() if can_send else TIMEOUT_SECONDS
            if timeout <= 0:
                connection = (
                    idle_connections.pop() if idle_connections else cleanup.enter_context(closing(Connection(port)))
                )
                connection.socket.sendall(next(next_requests))
                scheduled_times[connection] = schedule.popleft()
                continue
            # Unlike epoll, select does not round its timeout up to a millisecond.
            readable, _, _ = select.select(scheduled_times, [], [], timeout)
            if not readable and not can_send:
                raise TimeoutError(f"no response within {TIMEOUT_SECONDS} s")
            for connection in readable:
                if connection.receive_available():
                    latencies.append(time.perf_counter() - scheduled_times.pop(connection))
                    idle_connections.append(connection)
    return latencies
