"""Query latency, read throughput and disk usage."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from benchmarks import shapes
from benchmarks.dataset import HOST_COUNT, TABLE, Row, split_into_vectors
from benchmarks.measurements import DiskUsage, Latency, Measurement, Throughput
from benchmarks.result_checks import (
    ResultRow,
    check_count,
    check_rows,
    check_sequence,
    compute_site_totals,
    get_latest_rows,
)
from benchmarks.systems.base import MultiSchemaSystem, QueryableSystem, StreamingSystem, System
from benchmarks.systems.servlet import Servlet
from benchmarks.workloads.base import RunConfig, Workload

MAX_EXPORT_TUPLES = 500_000


def preload_system(system: System, config: RunConfig) -> None:
    """Insert the tuples that the read workloads query."""
    rows = config.get_rows(system)
    # Hosts are distinct within a vector, so no two tuples of a host share a timestamp.
    for vector in split_into_vectors(rows, HOST_COUNT):
        system.insert(vector)
    system.finish_inserts(len(rows))
    system.wait_until_visible(len(rows))
    system.optimize_for_reads()


def time_replay(stream: StreamingSystem, config: RunConfig) -> list[Throughput]:
    rows = config.get_rows(stream)
    count = len(rows)
    # Comparing rows can cost more than fetching them, so an untimed pass compares and the timed passes only count.
    check_sequence(chain.from_iterable(stream.replay(count)), rows)
    seconds = _measure_median_seconds(
        lambda: sum(map(len, stream.replay(count))), lambda actual: check_count(actual, count), config.repeats
    )
    return [Throughput(count, seconds)]


def time_group_by(store: QueryableSystem, config: RunConfig) -> list[Latency]:
    return _time_query(store, config, store.query_site_totals, compute_site_totals)


def time_latest(store: QueryableSystem, config: RunConfig) -> list[Latency]:
    return _time_query(store, config, store.query_latest, get_latest_rows)


def time_host_history(store: QueryableSystem, config: RunConfig) -> list[Latency]:
    rows = config.get_rows(store)
    site, host = rows[min(HOST_COUNT, len(rows)) // 3][:2]
    expected = [row[2:] for row in rows if row[1] == host]
    read = partial(store.query_host_history, site, host)
    seconds = _measure_median_seconds(
        read, lambda actual: check_rows((row[1:] for row in actual), expected), config.repeats
    )
    return [Latency(len(rows), seconds)]


def measure_disk(store: QueryableSystem, config: RunConfig) -> list[DiskUsage]:
    return [DiskUsage(len(config.get_rows(store)), store.get_history_bytes())]


def time_export(count_rows: Callable[[Servlet, str], int], servlet: Servlet, config: RunConfig) -> list[Throughput]:
    count = min(len(config.rows), MAX_EXPORT_TUPLES)
    read = partial(count_rows, servlet, f"SELECT * FROM {TABLE} LIMIT {count}")
    return [Throughput(count, _measure_median_seconds(read, partial(check_count, expected=count), config.repeats))]


def time_shaped_history(
    shape: shapes.Shape, tuple_fraction: float, system: MultiSchemaSystem, config: RunConfig
) -> list[Throughput]:
    rows, (table,) = config.rows[: max(int(len(config.rows) * tuple_fraction), 1)], shape.tables
    system.create_tables(shape)
    for vector in split_into_vectors(shape.reshape(rows), 10_000):
        system.insert_into(shape, table, vector)
    check = partial(check_rows, expected=compute_site_totals(rows))
    seconds = _measure_median_seconds(lambda: compute_site_totals(system.select_all(table)), check, config.repeats)
    return [Throughput(len(rows), seconds)]


def _time_query(
    store: QueryableSystem,
    config: RunConfig,
    query: Callable[[], Sequence[ResultRow]],
    compute_expected: Callable[[list[Row]], Sequence[ResultRow]],
) -> list[Latency]:
    rows = config.get_rows(store)
    expected = compute_expected(rows)
    seconds = _measure_median_seconds(query, lambda actual: check_rows(actual, expected), config.repeats)
    return [Latency(len(rows), seconds)]


def _measure_median_seconds[Result](read: Callable[[], Result], check: Callable[[Result], None], repeats: int) -> float:
    durations = []
    read()  # Warm the caches.
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = read()
        durations.append(time.perf_counter() - start_time)
        check(result)
    return statistics.median(durations)


def _create_read_workload(
    title: str, required_interface: type, measure: Callable[..., Sequence[Measurement]], **targets: float
) -> Workload:
    return Workload(title, required_interface, measure, targets, is_read_only=True)


def _create_select_workload(title: str, shape: shapes.Shape, tuple_fraction: float) -> Workload:
    return Workload(f"SELECT * of {title}", MultiSchemaSystem, partial(time_shaped_history, shape, tuple_fraction))


_SCALABLE_WORKLOADS = {
    "group-by": _create_read_workload(
        "history GROUP BY site", QueryableSystem, time_group_by, clickhouse=1.5, postgresql=10
    ),
    "host-history": _create_read_workload("one host's history", QueryableSystem, time_host_history, influxdb=1),
    "disk": _create_read_workload("disk for history", QueryableSystem, measure_disk, postgresql=5),
}

READ_WORKLOADS = {
    "replay": _create_read_workload("replay a stream into rows", StreamingSystem, time_replay, redis=10),
    "latest": _create_read_workload(
        f"latest of {HOST_COUNT:,} keys", QueryableSystem, time_latest, clickhouse=3, influxdb=5
    ),
    **_SCALABLE_WORKLOADS,
    **{f"large-{name}": replace(workload, is_large=True) for name, workload in _SCALABLE_WORKLOADS.items()},
    "export-arrow": _create_read_workload("SELECT * as Arrow", Servlet, partial(time_export, Servlet.count_as_arrow)),
    "export-json": _create_read_workload(
        "SELECT * as JSON, by curl", Servlet, partial(time_export, Servlet.count_as_json)
    ),
    "export-csv": _create_read_workload(
        "SELECT * as CSV, by the command", Servlet, partial(time_export, Servlet.count_as_csv)
    ),
    "select-rows": _create_select_workload("the usual tuples", shapes.Shape(), 0.25),
    "select-wide": _create_select_workload("40 columns", shapes.WIDE, 0.05),
    "select-text": _create_select_workload("text of 930 bytes", shapes.LONG_TEXT, 0.05),
    "select-nulls": _create_select_workload("16 columns, half NULL", shapes.MANY_NULLS, 0.1),
    "select-keys": _create_select_workload("distinct keys", shapes.MANY_KEYS, 0.25),
    "select-shuffled": _create_select_workload("shuffled timestamps", shapes.SHUFFLED, 0.1),
}
