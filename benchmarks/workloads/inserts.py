"""Insert throughput. Timing starts with the vectors already in the publisher's format, and includes their encoding."""

import gc
import multiprocessing
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, cycle, islice
from typing import Any

import pyarrow

from benchmarks import shapes
from benchmarks.dataset import COLUMNS, TABLE, Row, split_into_vectors
from benchmarks.job_records import JOB_TABLE, generate_job_records
from benchmarks.measurements import Throughput
from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.result_checks import check_rows, compute_site_totals, merge_site_totals
from benchmarks.systems import DRIVERS, RGMA
from benchmarks.systems.base import HttpSystem, JobRecordSystem, MultiSchemaSystem, RelationalSystem, System
from benchmarks.systems.servlet import Servlet
from benchmarks.workloads.base import RunConfig, Workload

Vector = list[Any]
SendFunction = Callable[[Any], object]

_get_job_records = cache(generate_job_records)


@dataclass(frozen=True)
class TimedInsert:
    vector_size: int
    convert_vector: Callable[[list[Row]], Any] = list
    method_name: str = "insert"  # The System method that accepts the converted vector.
    tuple_fraction: float = 1  # Multiplies the run's tuple count.
    publisher_count: int = 1

    def __call__(self, system: System, config: RunConfig) -> list[Throughput]:
        rows = islice(cycle(config.rows), max(int(len(config.rows) * self.tuple_fraction), 1))
        vectors = list(split_into_vectors(rows, self.vector_size))
        publish = self._publish_serially if self.publisher_count == 1 else self._publish_concurrently
        start_time, sent_vectors = publish(system, vectors, config.insert_seconds * max(self.tuple_fraction, 1))
        system.finish_inserts(count := sum(map(len, sent_vectors)))
        seconds = time.monotonic() - start_time

        system.wait_until_visible(count)
        check_rows(system.query_site_totals(), compute_site_totals(chain.from_iterable(sent_vectors)))
        return [Throughput(count, seconds)]

    def _publish_serially(self, system: Any, vectors: list[Vector], seconds: float) -> tuple[float, list[Vector]]:
        """Return the start time and the vectors that were sent."""
        converted_vectors = list(map(self.convert_vector, vectors))
        start_time, count = _send_until_timeout(seconds, getattr(system, self.method_name), converted_vectors)
        return start_time, vectors[:count]

    def _publish_concurrently(self, system: Any, vectors: list[Vector], seconds: float) -> tuple[float, list[Vector]]:
        """Publish from one process per publisher. With threads, GIL contention would exceed the wait for the server."""
        partitions = [vectors[index :: self.publisher_count] for index in range(self.publisher_count)]
        context = multiprocessing.get_context("fork")
        start_barrier, results = context.Barrier(self.publisher_count, timeout=TIMEOUT_SECONDS), context.Queue()

        def run_publisher(publisher_index: int) -> None:
            try:
                system.connect_publisher()
                # Copy first, or the timing would include copy-on-write faults on pages shared with the parent.
                local_vectors = pickle.loads(pickle.dumps(list(map(self.convert_vector, partitions[publisher_index]))))
                start_barrier.wait()
                start_time, count = _send_until_timeout(seconds, getattr(system, self.method_name), local_vectors)
                results.put((publisher_index, start_time, count))
            except BaseException as error:
                results.put(repr(error))
                start_barrier.abort()
                raise

        for publisher_index in range(self.publisher_count):
            publisher = context.Process(target=run_publisher, args=[publisher_index], daemon=True)
            system.cleanup.callback(publisher.join)
            publisher.start()
        outcomes = [results.get(timeout=seconds + 2 * TIMEOUT_SECONDS) for _ in partitions]
        if failures := [result for result in outcomes if isinstance(result, str)]:
            raise ChildProcessError(f"a publisher failed: {failures[0]}")
        sent_vectors = [vector for index, _, count in outcomes for vector in partitions[index][:count]]
        return min(start_time for _, start_time, _ in outcomes), sent_vectors


@dataclass(frozen=True)
class ShapedInsert:
    """Inserts vectors of 1,000 tuples, round-robin over the shape's tables."""

    shape: shapes.Shape
    tuple_fraction: float = 1

    def __call__(self, system: MultiSchemaSystem, config: RunConfig) -> list[Throughput]:
        rows = self.shape.reshape(config.rows[: max(int(len(config.rows) * self.tuple_fraction), 1)])
        vectors = list(split_into_vectors(rows, 1_000))
        system.create_tables(self.shape)
        table_vector_pairs = list(zip(cycle(self.shape.tables), vectors))
        start_time, sent_count = _send_until_timeout(
            config.insert_seconds, lambda pair: system.insert_into(self.shape, *pair), table_vector_pairs
        )
        system.finish_inserts(count := sum(map(len, vectors[:sent_count])), self.shape.tables)
        seconds = time.monotonic() - start_time

        actual = merge_site_totals(chain.from_iterable(map(system.query_site_totals, self.shape.tables)))
        check_rows(actual, compute_site_totals(chain.from_iterable(vectors[:sent_count])))
        return [Throughput(count, seconds)]


@dataclass(frozen=True)
class JobInsert:
    vector_size: int

    def __call__(self, system: JobRecordSystem, config: RunConfig) -> list[Throughput]:
        vectors = list(split_into_vectors(_get_job_records(len(config.rows)), self.vector_size))
        system.create_job_table()
        start_time, sent_count = _send_until_timeout(config.insert_seconds, system.insert_jobs, vectors)
        system.finish_inserts(count := sum(map(len, vectors[:sent_count])), [JOB_TABLE])
        seconds = time.monotonic() - start_time

        check_rows(system.query_job_totals(count), compute_site_totals(chain.from_iterable(vectors[:sent_count])))
        return [Throughput(count, seconds)]


def _send_until_timeout(seconds: float, send: SendFunction, vectors: Sequence[Any]) -> tuple[float, int]:
    """Send `vectors` for at most `seconds`. Return the start time and the number of vectors sent."""
    gc.freeze()  # Keep full collections from scanning the input.
    start_time, count = time.monotonic(), 0
    while count < len(vectors) and time.monotonic() < start_time + seconds:
        send(vectors[count])
        count += 1
    return start_time, count


def to_dicts(vector: list[Row]) -> list[dict[str, Any]]:
    return [dict(zip(COLUMNS, row, strict=True)) for row in vector]


def to_arrow_table(vector: list[Row]) -> pyarrow.Table:
    return pyarrow.table(list(zip(*vector, strict=True)), names=COLUMNS)


def to_insert_statements(vector: list[Row]) -> list[str]:
    # The rows contain no quotes or NULLs, so their repr is valid SQL.
    return [f"INSERT INTO {TABLE} VALUES {row!r}" for row in vector]


def _build_peer_targets(clickhouse_ratio: float, default_ratio: float) -> dict[str, float]:
    return dict.fromkeys(DRIVERS.keys() - {RGMA}, default_ratio) | {"clickhouse": clickhouse_ratio}


_HALF_TUPLE_INSERT_RATE = "insert-1000", 0.5

INSERT_WORKLOADS = {
    "insert-1000": Workload("insert, vectors of 1,000", System, TimedInsert(1_000), _build_peer_targets(2, 2)),
    "insert-10000": Workload("insert, vectors of 10,000", System, TimedInsert(10_000), _build_peer_targets(1.5, 2.5)),
    "jobs-1000": Workload(
        "insert job records, vectors of 1,000", JobRecordSystem, JobInsert(1_000), dict.fromkeys(DRIVERS, 2)
    ),
    "jobs-10000": Workload(
        "insert job records, vectors of 10,000", JobRecordSystem, JobInsert(10_000), dict.fromkeys(DRIVERS, 2.5)
    ),
    "insert-arrow": Workload(
        "insert Arrow, 10,000 a call",
        RelationalSystem,
        TimedInsert(10_000, to_arrow_table, "insert_arrow"),
        {"postgresql": 3},
    ),
    "insert-dicts": Workload(
        "insert dicts, 1,000 a call",
        Servlet,
        TimedInsert(1_000, to_dicts, tuple_fraction=0.5),
        baseline_target=_HALF_TUPLE_INSERT_RATE,
    ),
    "insert-json": Workload(
        "insert JSON, 1,000 a POST",
        Servlet,
        TimedInsert(1_000, to_dicts, "insert_json", 0.5),
        baseline_target=_HALF_TUPLE_INSERT_RATE,
    ),
    "insert-sql": Workload(
        "insert SQL, 1,000 a call",
        RelationalSystem,
        TimedInsert(1_000, to_insert_statements, "insert_sql", 0.25),
        {"postgresql": 2},
    ),
    "insert-single": Workload(
        "one tuple a POST", HttpSystem, TimedInsert(1, list, "insert_over_http", 0.005), {"influxdb": 1}
    ),
    "insert-single-32": Workload(
        "one tuple a POST, 32 publishers",
        HttpSystem,
        TimedInsert(1, list, "insert_over_http", 0.02, publisher_count=32),
        {"influxdb": 1},
    ),
    "insert-single-library": Workload("one tuple a call of the library", Servlet, TimedInsert(1, tuple_fraction=0.005)),
    "shape-wide": Workload("insert 40 columns", MultiSchemaSystem, ShapedInsert(shapes.WIDE, 0.25)),
    "shape-text": Workload("insert text of 930 bytes", MultiSchemaSystem, ShapedInsert(shapes.LONG_TEXT, 0.25)),
    "shape-nulls": Workload("insert 16 columns, half NULL", MultiSchemaSystem, ShapedInsert(shapes.MANY_NULLS, 0.5)),
    "shape-keys": Workload("insert a million keys", MultiSchemaSystem, ShapedInsert(shapes.MANY_KEYS)),
    "shape-shuffled": Workload("insert shuffled timestamps", MultiSchemaSystem, ShapedInsert(shapes.SHUFFLED, 0.5)),
    "shape-tables": Workload("insert into 200 tables", MultiSchemaSystem, ShapedInsert(shapes.MANY_TABLES)),
    "shape-publishers": Workload(
        "insert from 32 publishers", MultiSchemaSystem, TimedInsert(1_000, publisher_count=32)
    ),
    "shape-tenfold": Workload(
        "insert ten times the tuples, by 100,000", MultiSchemaSystem, TimedInsert(100_000, tuple_fraction=10)
    ),
}
