"""Insert throughput of one publisher against one JetStream message per tuple, and resource usage per component."""

import statistics
import time
from itertools import cycle, islice

from benchmarks.cluster.site import ClusteredServlet, ReplicatedStream
from benchmarks.dataset import Row, generate_rows, split_into_vectors
from benchmarks.systems.base import System

_JETSTREAM_TUPLE_COUNT = 50_000
# Time for the standby, the NATS replicas and the store checkpoint to finish.
_SETTLE_SECONDS = 6.0
_IDLE_SECONDS = 10.0


def compare_throughput(site: ClusteredServlet, vector_size: int, tuple_count: int, run_count: int) -> None:
    rows, rgma_rates, jetstream_rates = generate_rows(tuple_count), [], []
    for run in range(1, run_count + 1):
        rgma_rates.append(_measure_insert_rate(site, rows, vector_size, run * tuple_count))
        with ReplicatedStream.run_temporary() as stream:
            stream.join_cluster(site.nats)
            sent_rows = rows[:_JETSTREAM_TUPLE_COUNT]
            jetstream_rates.append(_measure_insert_rate(stream, sent_rows, vector_size, len(sent_rows)))
            assert stream.count_messages() == len(sent_rows)
    print(f"| Tuples a second, in vectors of {vector_size:,} | Median | Lowest | Highest |\n|---|--:|--:|--:|")
    for name, rates in (("R-GMA", rgma_rates), ("JetStream, one tuple a message", jetstream_rates)):
        print(f"| {name} | {statistics.median(rates):,.0f} | {min(rates):,.0f} | {max(rates):,.0f} |")
    ratio = statistics.median(rgma_rates) / statistics.median(jetstream_rates)
    print(f"\nR-GMA is {ratio:.1f} times as fast; the target is 3.")


def measure_resource_usage(site: ClusteredServlet, vector_size: int, tuple_count: int) -> None:
    vectors = list(split_into_vectors(generate_rows(min(tuple_count, 1_000_000)), vector_size))
    site.insert(vectors[0])  # Warm-up: the first insert and query import libraries.
    site.finish_inserts(sent_count := len(vectors[0]))
    time.sleep(_SETTLE_SECONDS)
    cpu_before_idle = site.get_cpu_seconds()
    time.sleep(_IDLE_SECONDS)
    start_time, cpu_before, bytes_before = time.monotonic(), site.get_cpu_seconds(), site.get_stored_bytes()
    million_tuples = 0.0
    for vector in islice(cycle(vectors), max(tuple_count // vector_size, 1)):
        site.insert(vector)
        sent_count, million_tuples = sent_count + len(vector), million_tuples + len(vector) / 1e6
    site.finish_inserts(sent_count)
    seconds = time.monotonic() - start_time
    time.sleep(_SETTLE_SECONDS)
    print(f"{million_tuples * 1e6:,.0f} tuples in vectors of {vector_size:,}, in {seconds:.1f} s.\n")
    print("| CPU seconds of | A million tuples | An idle second |\n|---|--:|--:|")
    for name, current_value in site.get_cpu_seconds().items():
        print(
            f"| {name} | {(current_value - cpu_before[name]) / million_tuples:.3f} | "
            f"{(cpu_before[name] - cpu_before_idle[name]) / _IDLE_SECONDS:.3f} |"
        )
    print("\n| MB in | A million tuples |\n|---|--:|")
    for name, current_value in site.get_stored_bytes().items():
        print(f"| {name} | {(current_value - bytes_before[name]) / 1e6 / million_tuples:.1f} |")


def _measure_insert_rate(system: System, rows: list[Row], vector_size: int, expected_total_count: int) -> float:
    vectors = list(split_into_vectors(rows, vector_size))
    start_time = time.perf_counter()
    for vector in vectors:
        system.insert(vector)
    system.finish_inserts(expected_total_count)
    return len(rows) / (time.perf_counter() - start_time)
