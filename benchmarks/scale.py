"""Memory, insert rate and the time of a query on the last five minutes, during each tenth of a large load."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.dataset import COLUMNS, HOST_COUNT, TABLE, generate_rows
from benchmarks.restart import RestartingServlet
from benchmarks.systems.base import get_directory_size
from benchmarks.workloads.memory import MemorySampler

_REPORT_INTERVAL = timedelta(seconds=10)
_SOURCE_TUPLE_COUNT = 200_000
_SPARSE_COLUMN_COUNT = 1000 - len(COLUMNS)


class Load(NamedTuple):
    tuple_count: int
    vector_size: int
    # Returns the vector to insert, given standard tuples and the vector's number.
    reshape: Callable[[pa.Table, int], pa.Table] = lambda vector, _: vector
    table_count: int = 1
    extra_columns: str = ""


def _make_keys_distinct(vector: pa.Table, number: int) -> pa.Table:
    hosts = pc.binary_join_element_wise(vector["host"], pa.arange(0, len(vector)).cast(pa.string()), str(number), "-")
    return vector.set_column(1, "host", hosts)


def _add_sparse_columns(vector: pa.Table, number: int) -> pa.Table:
    for index in random.Random(number).sample(range(_SPARSE_COLUMN_COUNT), 10):
        vector = vector.append_column(f"c{index}", vector["load1"])
    return vector


LOADS = {
    "tuples": Load(200_000_000, 50_000),
    "keys": Load(20_000_000, 50_000, _make_keys_distinct),
    "columns": Load(
        2_000_000, 2000, _add_sparse_columns, 1, "".join(f" c{index} DOUBLE," for index in range(_SPARSE_COLUMN_COUNT))
    ),
    "tables": Load(20_000_000, 2000, table_count=2000),
}


def run_load(name: str, load: Load, source: pa.Table) -> None:
    vector_count = load.tuple_count // load.vector_size
    tables = [TABLE, *(f"{TABLE}{index}" for index in range(1, load.table_count))]
    vector_interval = _REPORT_INTERVAL * load.vector_size / HOST_COUNT / load.table_count
    offsets = pc.multiply(
        pc.divide(pa.arange(0, load.vector_size), HOST_COUNT), _REPORT_INTERVAL // timedelta.resolution
    )
    start_time = datetime.now(UTC) - vector_interval * vector_count
    rates, query_times = [], []
    with RestartingServlet.run_temporary() as servlet:
        servlet.grid.execute(f"DROP TABLE {TABLE}")
        for table in tables:
            servlet.create_table(table, load.extra_columns)
            servlet.producer.declare_table(table)
        with MemorySampler(servlet.pid) as sampler:
            tenth_start = time.perf_counter()
            for number in sampler.track_progress(range(vector_count), vector_count):
                vector_time = start_time + vector_interval * number
                vector = source.slice(number * load.vector_size % len(source), load.vector_size)
                vector = vector.append_column("RgmaTimestamp", pc.add(vector_time, offsets.cast(pa.duration("us"))))
                servlet.producer.insert(tables[number % len(tables)], load.reshape(vector, number))
                if (number + 1) % (vector_count // 10) == 0:
                    servlet.grid.history(f"SELECT 1 FROM {TABLE} LIMIT 1")
                    rates.append(load.tuple_count / 10 / (time.perf_counter() - tenth_start))
                    query_times.append(_time_recent_query(servlet, vector_time + vector_interval))
                    tenth_start = time.perf_counter()
            servlet.finish_inserts(load.tuple_count, tables)
            servlet.grid.latest(f"SELECT site, count(*), max(load1) FROM {TABLE} GROUP BY site")
        size = get_directory_size(servlet.directory / "data" / "store")
        servlet.stored_count = len(range(0, vector_count, load.table_count)) * load.vector_size  # In the first table.
        ready_seconds, query_seconds = servlet.restart()
    for measure, values in (
        ("peak RSS, MiB", [peak / 2**20 for peak in sampler.decile_peaks]),
        ("thousand tuples/s", [rate / 1000 for rate in rates]),
        ("last five minutes, ms", [seconds * 1000 for seconds in query_times]),
    ):
        print(f"| {name}: {measure} | {' | '.join(f'{value:,.0f}' for value in values)} |")
    print(
        f"{name}: {load.tuple_count:,} tuples of {size / load.tuple_count:.1f} bytes. After SIGKILL, ready in "
        f"{ready_seconds:.1f} s, and counted after {query_seconds:.1f} s.",
        flush=True,
    )


def _time_recent_query(servlet: RestartingServlet, end_time: datetime) -> float:
    durations = []
    for _ in range(5):
        start_time = time.perf_counter()
        servlet.grid.history(
            f"SELECT site, avg(load1) FROM {TABLE} GROUP BY site", since=end_time - timedelta(minutes=5)
        )
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--divisor", type=int, default=1, help="divides each load's number of tuples")
    options = parser.parse_args()
    source = pa.table(list(zip(*generate_rows(_SOURCE_TUPLE_COUNT), strict=True)), names=COLUMNS)
    for name in options.loads:
        load = LOADS[name]
        vector_count = load.tuple_count // load.vector_size // options.divisor // 10 * 10
        run_load(name, load._replace(tuple_count=vector_count * load.vector_size), source)


if __name__ == "__main__":
    main()
