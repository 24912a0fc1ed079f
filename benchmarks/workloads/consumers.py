"""Delivery latency to consumers, and the effect of high fan-out on insert throughput."""

import multiprocessing
import statistics
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import rgma
from benchmarks.dataset import COLUMN_LIST, TABLE, Row, split_into_vectors
from benchmarks.measurements import Latency, Throughput
from benchmarks.processes import TIMEOUT_SECONDS, configure_for_many_clients, wait_until
from benchmarks.result_checks import check_count
from benchmarks.systems.servlet import Servlet
from benchmarks.workloads.base import RunConfig, Workload

VECTOR_SIZE = 1_000
TUPLES_PER_SECOND = 100_000
DELIVERY_TUPLE_COUNT = 1_500_000
IDLE_TUPLE_COUNT = 200_000
CONSUMER_COUNT = 1_000

# For each pop: the consumer's cumulative row count, and the monotonic time.
Arrivals = list[tuple[int, float]]


@dataclass(frozen=True)
class FanOutThroughput(Throughput):
    catch_up_seconds: float

    def __str__(self) -> str:
        return f"{super().__str__()}, all delivered {self.catch_up_seconds:.1f} s later"


def time_idle_insert(servlet: Servlet, config: RunConfig) -> list[Latency]:
    round_trips = [
        time.monotonic() - send_time for send_time in _insert_at_fixed_rate(servlet, config.rows[:IDLE_TUPLE_COUNT])
    ]
    return [Latency(VECTOR_SIZE, statistics.median(round_trips))]


def time_delivery(servlet: Servlet, config: RunConfig) -> list[Latency]:
    """Measure the p99 latency from the `insert` call until a consumer receives the vector's last row."""
    rows = config.rows[:DELIVERY_TUPLE_COUNT]
    with _start_consumer_process(servlet, {f"SELECT {COLUMN_LIST} FROM {TABLE}": len(rows)}) as connection:
        send_times = list(_insert_at_fixed_rate(servlet, rows))
        (arrivals,) = connection.recv()
    cumulative_counts = (min(index * VECTOR_SIZE, len(rows)) for index in range(1, len(send_times) + 1))
    latencies = sorted(
        arrivals[bisect_left(arrivals, (cumulative_count,))][1] - send_time
        for cumulative_count, send_time in zip(cumulative_counts, send_times, strict=True)
    )
    return [Latency(VECTOR_SIZE, latencies[len(latencies) * 99 // 100])]


def time_fan_out_inserts(servlet: Servlet, config: RunConfig) -> list[FanOutThroughput]:
    vectors = list(split_into_vectors(config.rows, VECTOR_SIZE))
    hosts = list(Counter(row[1] for row in config.rows).items())[:CONSUMER_COUNT]
    queries = {f"SELECT {COLUMN_LIST} FROM {TABLE} WHERE host = '{host}'": count for host, count in hosts}
    with _start_consumer_process(servlet, queries) as connection:
        start_time = time.monotonic()
        for vector in vectors:
            servlet.insert(vector)
        servlet.finish_inserts(len(config.rows))
        stored_time = time.monotonic()
        delivered_time = max(stored_time, *(arrivals[-1][1] for arrivals in connection.recv()))
    return [FanOutThroughput(len(config.rows), stored_time - start_time, delivered_time - stored_time)]


def _insert_at_fixed_rate(servlet: Servlet, rows: list[Row]) -> Iterator[float]:
    """Insert `rows` at TUPLES_PER_SECOND.

    After each insert returns, yield the monotonic time at which it was called.
    """
    vectors = list(split_into_vectors(rows, VECTOR_SIZE))
    start_time = time.monotonic()
    for index, vector in enumerate(vectors):
        time.sleep(max(start_time + index * VECTOR_SIZE / TUPLES_PER_SECOND - time.monotonic(), 0))
        send_time = time.monotonic()
        servlet.insert(vector)
        yield send_time


@contextmanager
def _start_consumer_process(servlet: Servlet, expected_counts: Mapping[str, int]) -> Iterator[Connection]:
    """Run one consumer per query in a child process, which sends the arrivals once each has its expected row count."""
    context = multiprocessing.get_context("spawn")
    parent_connection, child_connection = context.Pipe()
    consumer_process = context.Process(
        target=_run_consumers, args=[servlet.url, servlet.token, expected_counts, child_connection]
    )
    consumer_process.start()
    child_connection.close()  # If the child exits, recv() raises EOFError instead of blocking.
    try:
        parent_connection.recv()
        wait_until(lambda: servlet.grid.status()["open_streams"] == len(expected_counts), "the streams to open")
        yield parent_connection
    finally:
        consumer_process.kill()
        consumer_process.join()


def _run_consumers(url: str, token: str, expected_counts: Mapping[str, int], parent: Connection) -> None:
    configure_for_many_clients()
    grid = rgma.connect(url, token=token)
    consumers = list(map(grid.continuous, expected_counts))
    with ThreadPoolExecutor(len(consumers)) as pool:
        arrivals = pool.map(_record_arrivals, consumers, expected_counts.values())
        parent.send("open")
        parent.send(list(arrivals))


def _record_arrivals(consumer: rgma.Consumer, expected_count: int) -> Arrivals:
    count, arrivals = 0, []
    while count < expected_count and (rows := consumer.pop(Servlet.replay_batch_size, TIMEOUT_SECONDS)):
        count += len(rows)
        arrivals.append((count, time.monotonic()))
    check_count(count, expected_count)
    return arrivals


CONSUMER_WORKLOADS = {
    "idle-insert": Workload("an idle insert's round trip", Servlet, time_idle_insert),
    "delivery": Workload("insert to delivery, p99", Servlet, time_delivery, baseline_target=("idle-insert", 1 / 5)),
    "crowd": Workload(
        f"insert beside {CONSUMER_COUNT:,} consumers",
        Servlet,
        time_fan_out_inserts,
        baseline_target=("insert-1000", 0.5),
    ),
}
