"""The time for one insert to reach many streams, and the cost of many idle streams and producers."""

import statistics
import time
from contextlib import closing
from itertools import cycle, islice

import psutil

from benchmarks.dataset import TABLE
from benchmarks.measurements import MIB
from benchmarks.result_checks import check_count
from benchmarks.small_requests.connection import Connection
from benchmarks.small_requests.messages import build_api_request, build_json_insert, get_rows
from benchmarks.small_requests.producers import open_producers
from benchmarks.small_requests.report import TableRow, format_milliseconds
from benchmarks.small_requests.streams import PopStream, QueryStream, Stream, StreamGroup
from benchmarks.small_requests.usage import UsageMonitor
from benchmarks.systems.servlet import Servlet

STREAM_TYPES: dict[str, type[Stream]] = {"pop": PopStream, "query": QueryStream}

_ROUND_TRIP_SAMPLE_COUNT = 1000
_DELIVERY_SAMPLE_COUNT = 11
# Time for the servlet to register the renewed pops and become idle.
_SETTLE_SECONDS = 0.5
# As in the Python client, for the default termination interval. The C client sends none.
_HEARTBEAT_INTERVAL_SECONDS = 400


def measure_fan_out(stream_type: type[Stream], stream_count: int) -> TableRow:
    with Servlet.run_temporary() as servlet, closing(Connection(servlet.port)) as connection:
        inserts = [build_json_insert(servlet, [row]).encode() for row in get_rows()[:_ROUND_TRIP_SAMPLE_COUNT]]
        round_trip_seconds = statistics.median(_time_round_trip(connection, insert) for insert in inserts)
        streams = StreamGroup(servlet)
        streams.open_streams(stream_type, [f"SELECT * FROM {TABLE}"] * stream_count)
        delivery_times = []
        for insert in inserts[:_DELIVERY_SAMPLE_COUNT]:
            streams.serve_streams(_SETTLE_SECONDS)
            delivery_times.append(streams.time_delivery(connection, insert))
        servlet.finish_inserts(len(inserts) + len(delivery_times))
    return {
        "Streams": f"{stream_count:,}",
        "Idle round trip, ms": format_milliseconds(round_trip_seconds),
        "Last stream, median, ms": format_milliseconds(statistics.median(delivery_times)),
        "Maximum, ms": format_milliseconds(max(delivery_times)),
        "Median, in round trips": f"{statistics.median(delivery_times) / round_trip_seconds:,.0f}",
    }


def _time_round_trip(connection: Connection, request: bytes) -> float:
    start_time = time.perf_counter()
    connection.exchange_bytes(request)
    return time.perf_counter() - start_time


def measure_scale(stream_type: type[Stream], stream_count: int, producer_count: int, idle_seconds: int) -> TableRow:
    with Servlet.run_temporary() as servlet, UsageMonitor(servlet.pid) as total_usage:
        start_time = time.perf_counter()
        producer_paths = open_producers(servlet, (f"host = 'wn{index}'" for index in range(producer_count)))
        producers_open_time = time.perf_counter()
        streams = StreamGroup(servlet)
        streams.open_streams(
            stream_type, (f"SELECT * FROM {TABLE} WHERE host = 'wn{index}'" for index in range(stream_count))
        )
        streams_open_time = time.perf_counter()
        streams.serve_streams(_SETTLE_SECONDS)

        with closing(Connection(servlet.port)) as connection:
            idle_cpu_fraction = _measure_idle_cpu(servlet, connection, streams, producer_paths, idle_seconds)
            process = psutil.Process(servlet.pid)
            idle_thread_count, idle_rss_bytes = process.num_threads(), process.memory_info().rss
            rows = [("site", f"wn{index}", 1.0, 1.0, 1, 1) for index in range(stream_count)]
            delivery_seconds = streams.time_delivery(connection, build_json_insert(servlet, rows).encode())
        ((live_count,),) = servlet.grid.latest("SELECT count(*) FROM RgmaProducers WHERE state = 'live'")
        check_count(live_count, producer_count + 2)  # With the driver's producer and the implicit one.
    return {
        "Producers / streams": f"{producer_count:,} / {stream_count:,}",
        "Opening, s": f"{producers_open_time - start_time:.1f} / {streams_open_time - producers_open_time:.1f}",
        "Threads, idle / peak": f"{idle_thread_count:,} / {total_usage.peak_thread_count:,}",
        "RSS, idle / peak, MiB": f"{idle_rss_bytes / MIB:,.0f} / {total_usage.peak_rss_bytes / MIB:,.0f}",
        "Idle CPU": f"{idle_cpu_fraction:.1%}",
        "One row to each, ms": format_milliseconds(delivery_seconds),
    }


def _measure_idle_cpu(
    servlet: Servlet, connection: Connection, streams: StreamGroup, producer_paths: list[str], seconds: int
) -> float:
    """Return the fraction of a core that the servlet uses for heartbeats and idle streams."""
    heartbeat_count = max(1, len(producer_paths) * seconds // _HEARTBEAT_INTERVAL_SECONDS)
    start_time = time.perf_counter()
    with UsageMonitor(servlet.pid) as usage:
        for number, path in enumerate(islice(cycle(producer_paths), heartbeat_count), 1):
            connection.call_api(build_api_request(servlet, path, {}, "PATCH"))
            streams.serve_streams(start_time + seconds * number / heartbeat_count - time.perf_counter())
    return usage.cpu_seconds / (time.perf_counter() - start_time)
