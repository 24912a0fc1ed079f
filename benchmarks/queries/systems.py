"""Loads the history into each system, and times its queries."""

import json
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.dataset import HOST_COUNT, TABLE
from benchmarks.queries.cases import LIVE_TABLE, MANY_KEYS_TABLE, TINY_TABLE
from benchmarks.queries.history import TIMESTAMP, iterate_vectors
from benchmarks.result_checks import ResultRow
from benchmarks.systems.influxdb import DATABASE, InfluxDB
from benchmarks.systems.servlet import Servlet

# A query's duration in seconds, and its rows.
type TimedResult = tuple[float, Sequence[ResultRow]]

_MAX_KEY_COUNT = 1_000_000
_LIVE_TUPLES_PER_SECOND = 100_000


class QueriedSystem(Protocol):
    def start(self) -> None: ...

    def get_version(self) -> str: ...

    def load_history(self, tuple_count: int) -> None: ...

    def optimize_for_reads(self) -> None: ...

    def get_history_bytes(self) -> int: ...

    def time_query(self, sql: str, query_type: str) -> TimedResult: ...


class QueriedServlet(Servlet):
    """The setting `python` is the interpreter of the installation to run. The client is always this one's."""

    def start(self) -> None:
        (self.directory / "data" / "servlet.json").unlink(missing_ok=True)
        super().start()
        for table in (TINY_TABLE, MANY_KEYS_TABLE, LIVE_TABLE):
            self.create_table(table)
            self.producer.declare_table(table)

    def launch_server(self, *arguments: str, **options: Any) -> None:
        self.program = self.settings.pop("python")  # type: ignore[misc]
        # -P keeps the working directory's packages from shadowing those of the installation.
        super().launch_server("-P", *arguments, **options)

    def load_history(self, tuple_count: int) -> None:
        for vector in iterate_vectors(tuple_count):
            self.insert(vector)
        self.finish_inserts(tuple_count)

    def load_other_tables(self, tuple_count: int) -> None:
        """Fill the tiny table, and insert two tuples for each key of the table that has many."""
        vectors = list(iterate_vectors(min(tuple_count, 2 * _MAX_KEY_COUNT)))
        self.producer.insert(TINY_TABLE, vectors[0].slice(0, 100))
        for prefix, vector in zip(cycle(range(len(vectors) // 2)), vectors):
            hosts = pc.binary_join_element_wise(str(prefix), vector["host"], ".")
            self.producer.insert(MANY_KEYS_TABLE, vector.set_column(1, "host", hosts))

    def time_query(self, sql: str, query_type: str) -> TimedResult:
        start_time = time.perf_counter()
        rows = list(getattr(self.grid, query_type)(sql))
        return time.perf_counter() - start_time, rows

    @contextmanager
    def insert_concurrently(self) -> Iterator[None]:
        """Insert a tuple for each host into the live table, repeatedly, until the block ends."""
        vectors = cycle([vector.drop_columns(TIMESTAMP) for vector in iterate_vectors(10 * HOST_COUNT)])
        stop_event = threading.Event()

        def insert_until_stopped() -> None:
            while not stop_event.wait(HOST_COUNT / _LIVE_TUPLES_PER_SECOND):
                self.producer.insert(LIVE_TABLE, next(vectors))

        self.producer.insert(LIVE_TABLE, next(vectors))
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(insert_until_stopped)
            try:
                yield
            finally:
                stop_event.set()
            future.result()


class QueriedInfluxDB(InfluxDB):
    def load_history(self, tuple_count: int) -> None:
        for vector in iterate_vectors(tuple_count):
            site, host, load1, cpu, free_mb, jobs = (column.cast(pa.string()) for column in vector.columns[:-1])
            milliseconds = vector[TIMESTAMP][0].value // 1000
            parts = f"{TABLE},host=", host, ",site=", site, " load1=", load1, ",cpu_percent=", cpu, ",free_mb=", free_mb
            lines = pc.binary_join_element_wise(*parts, "i,jobs=", jobs, f"i {milliseconds}", "")
            self.send_post(f"/write?db={DATABASE}&precision=ms", "\n".join(lines.to_pylist()).encode(), {})

    def time_query(self, sql: str, query_type: str) -> TimedResult:
        start_time = time.perf_counter()
        rows = self.client.query(sql, epoch="ms").raw["series"][0]["values"]
        return time.perf_counter() - start_time, rows


class EmbeddedClickHouse:
    """The setting `python` is an interpreter that has chdb. Queries are timed in its process, without any transport."""

    def __init__(self, directory: Path, cleanup: ExitStack, settings: dict[str, str]) -> None:
        self.directory = directory
        self.cleanup = cleanup
        self.settings = settings

    def start(self) -> None:
        command = [self.settings["python"], "-P", Path(__file__).with_name("chdb_worker.py"), self.directory / "data"]
        self._worker = self.cleanup.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

    def get_version(self) -> str:
        return str(self._execute("SELECT version()")[0][0])

    def load_history(self, tuple_count: int) -> None:
        self._execute(
            f"CREATE TABLE {TABLE} (site LowCardinality(String), host LowCardinality(String), load1 Float64,"
            f" cpu_percent Float64, free_mb Int64, jobs Int64, {TIMESTAMP} DateTime64(6))"
            f" ENGINE = MergeTree ORDER BY (site, host, {TIMESTAMP})"
        )
        path, vectors = self.directory / "input.parquet", iterate_vectors(tuple_count)
        for first_vector in vectors:
            pq.write_table(pa.concat_tables(chain([first_vector], islice(vectors, 499))), path)
            self._execute(f"INSERT INTO {TABLE} SELECT * FROM file('{path}')")
        path.unlink()

    def optimize_for_reads(self) -> None:
        self._execute(f"OPTIMIZE TABLE {TABLE} FINAL")

    def get_history_bytes(self) -> int:
        return int(
            self._execute(f"SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table = '{TABLE}'")[0][0]
        )

    def time_query(self, sql: str, query_type: str) -> TimedResult:
        assert self._worker.stdin and self._worker.stdout
        print(json.dumps(sql), file=self._worker.stdin, flush=True)
        if not (line := self._worker.stdout.readline()):
            raise ChildProcessError(f"chdb exited with status {self._worker.wait()}")
        seconds, rows = json.loads(line)
        return seconds, rows

    def _execute(self, sql: str) -> Sequence[ResultRow]:
        return self.time_query(sql, "history")[1]
