"""R-GMA, with default settings and a `full` producer."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

import msgspec
import pyarrow

import rgma
from benchmarks.dataset import COLUMN_LIST, COLUMNS, TABLE, VALUE_LIST, Row
from benchmarks.job_records import JOB_COLUMN_TYPES, JOB_TABLE, JobRecord
from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.result_checks import ResultRow, check_count
from benchmarks.shapes import Shape, ShapedRow
from benchmarks.systems.base import (
    HttpSystem,
    JobRecordSystem,
    MultiSchemaSystem,
    QueryableSystem,
    RelationalSystem,
    StreamingSystem,
    get_directory_size,
)

TYPES = {str: "TEXT", float: "DOUBLE", int: "INTEGER"}
_QUIESCENCE_SECONDS = 10


class Servlet(QueryableSystem, StreamingSystem, RelationalSystem, MultiSchemaSystem, JobRecordSystem, HttpSystem):
    program = sys.executable
    syncs_before_reply = True
    description = "default settings, full producer; inserts are timed until a history query counts them all"

    def start(self) -> None:
        self.start_servlet()
        self.connect_publisher()

    def connect_publisher(self) -> None:
        self.connect(self.token)
        self.producer.declare_table(TABLE)

    def start_servlet(self) -> None:
        data_directory = self.directory / "data"
        address_file = data_directory / "servlet.json"
        environment = os.environ | {f"RGMA_{name.upper()}": value for name, value in self.settings.items()}
        arguments = "-m", "rgma_cli", "serve", "--data", str(data_directory), "--port", "0"
        self.launch_server(*arguments, is_ready=address_file.exists, env=environment)
        self.url = json.loads(address_file.read_text())["url"]
        self.port = int(self.url.rpartition(":")[2])
        self.token = (data_directory / "admin.token").read_text().strip()

    def connect(self, token: str) -> None:
        self.session = self.open_http_session()
        self.session.headers["Authorization"] = f"Bearer {token}"
        self.grid = self.cleanup.enter_context(
            rgma.connect(self.url, token=token, ca_file=self.settings.get("ca_file"))
        )
        self.create_table(TABLE)
        self.producer = self.cleanup.enter_context(self.grid.producer())

    def create_tables(self, shape: Shape) -> None:
        extra_columns = "".join(f" {name} {TYPES[python_type]}," for name, python_type in shape.extra_columns.items())
        for table in shape.tables:
            self.create_table(table, extra_columns)
            self.producer.declare_table(table)

    def create_table(self, table: str, extra_columns: str = "") -> None:
        self.grid.execute(
            f"CREATE TABLE IF NOT EXISTS {table} (site VARCHAR(64), host VARCHAR(255), load1 DOUBLE,"
            f" cpu_percent DOUBLE, free_mb INTEGER, jobs INTEGER,{extra_columns} PRIMARY KEY (site, host))"
        )

    def get_version(self) -> str:
        return metadata.version("rgma")

    def insert(self, vector: Any) -> None:
        """Insert tuples, dicts or an Arrow table."""
        self.producer.insert(TABLE, vector)

    def insert_sql(self, statements: list[str]) -> None:
        self.producer.insert_sql(statements)

    def insert_arrow(self, table: pyarrow.Table) -> None:
        self.insert(table)

    def insert_into(self, shape: Shape, table: str, vector: list[ShapedRow]) -> None:
        columns = [*COLUMNS, *shape.extra_columns, "RgmaTimestamp"] if shape.has_timestamp else None
        self.producer.insert(table, vector, columns=columns)

    def create_job_table(self) -> None:
        columns = ", ".join(f"{name} {TYPES[python_type]}" for name, python_type in JOB_COLUMN_TYPES.items())
        self.producer.declare_table(
            JOB_TABLE, create=f"CREATE TABLE {JOB_TABLE} ({columns}, PRIMARY KEY (site, job_id))"
        )

    def insert_jobs(self, vector: list[JobRecord]) -> None:
        self.producer.insert(JOB_TABLE, vector, columns=[*JOB_COLUMN_TYPES, "RgmaTimestamp"])

    def query_job_totals(self, count: int) -> Sequence[ResultRow]:
        return list(self.grid.history(f"SELECT site, count(*), sum(wall_seconds) FROM {JOB_TABLE} GROUP BY site"))

    def insert_json(self, rows: list[dict[str, Any]]) -> None:
        self.send_post(
            f"/v1/tables/{TABLE}/tuples", msgspec.json.encode(rows), {"Authorization": f"Bearer {self.token}"}
        )

    def insert_over_http(self, vector: list[Row]) -> None:
        self.insert_json([dict(zip(COLUMNS, row, strict=True)) for row in vector])

    def count_values(self, table: str, column: str) -> int:
        return int(self.grid.history(f'SELECT count("{column}") FROM "{table}"')[0][0])

    def finish_inserts(self, count: int, tables: Sequence[str] = (TABLE,)) -> None:
        # No polling: R-GMA guarantees that a query after the last acknowledgement sees every tuple.
        check_count(sum(self.grid.history(f"SELECT count(*) FROM {table}")[0][0] for table in tables), count)

    def optimize_for_reads(self) -> None:
        """Wait for the flush and the compaction that the servlet runs automatically when inserts pause."""
        data_directory, modified_times = self.directory / "data", None
        # Earlier releases have a single file.
        paths = [path for name in ("store/segments", "store.duckdb") if (path := data_directory / name).exists()]
        while modified_times != (modified_times := [path.stat().st_mtime_ns for path in paths]):
            time.sleep(_QUIESCENCE_SECONDS)

    def query_site_totals(self, table: str = TABLE) -> Sequence[ResultRow]:
        return list(self.grid.history(f"SELECT site, count(*), sum(load1) FROM {table} GROUP BY site"))

    def query_latest(self) -> Sequence[ResultRow]:
        return list(self.grid.latest(f"SELECT {COLUMN_LIST} FROM {TABLE}"))

    def query_host_history(self, site: str, host: str) -> Sequence[ResultRow]:
        query = f"SELECT RgmaTimestamp, {VALUE_LIST} FROM {TABLE} WHERE site = ? AND host = ?"
        return list(self.grid.history(query, [site, host]))

    def get_history_bytes(self) -> int:
        return super().get_history_bytes() - get_directory_size(self.directory / "data" / "logs")

    def select_all(self, table: str = TABLE) -> Iterator[ResultRow]:
        return iter(self.grid.history(f"SELECT * FROM {table}"))

    def count_as_arrow(self, query: str) -> int:
        return len(self.grid.history(query).to_arrow())

    def count_as_json(self, query: str) -> int:
        request = json.dumps({"type": "history", "sql": query})
        curl = ["curl", "--silent", "--fail", "--header", "@-", "--json", request, f"{self.url}/v1/query"]
        header = f"Authorization: Bearer {self.token}".encode()
        return subprocess.run(curl, input=header, stdout=subprocess.PIPE, check=True).stdout.count(b'{"site":')

    def count_as_csv(self, query: str) -> int:
        command = [sys.executable, "-m", "rgma_cli", "query", "--history", "--format", "csv", query]
        environment = os.environ | {"RGMA_URL": self.url, "RGMA_TOKEN": self.token}
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.count(b"\n") - 1

    def replay(self, count: int) -> Iterator[Sequence[ResultRow]]:
        with self.grid.continuous(f"SELECT {COLUMN_LIST} FROM {TABLE}", since=3600) as consumer:
            while count > 0:
                rows = consumer.pop(max_count=min(count, self.replay_batch_size), timeout=TIMEOUT_SECONDS)
                if not rows:
                    return
                count -= len(rows)
                yield rows
