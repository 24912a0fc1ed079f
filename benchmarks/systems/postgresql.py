"""PostgreSQL through psycopg."""

import os
import pwd
import subprocess
from collections.abc import Sequence
from typing import Any

import psycopg
import pyarrow
import pyarrow.csv

from benchmarks.dataset import COLUMN_LIST, TABLE, VALUE_LIST, Row
from benchmarks.job_records import JOB_COLUMN_TYPES, JOB_TABLE, JobRecord
from benchmarks.processes import LOOPBACK, find_program
from benchmarks.result_checks import ResultRow
from benchmarks.systems.base import JobRecordSystem, QueryableSystem, RelationalSystem

COLUMN_TYPES = ("text", "text", "float8", "float8", "int8", "int8")
TYPES = {str: "text", float: "float8", int: "int8"}

# One index probe for each key. DISTINCT ON would read every row.
LATEST_QUERY = f"""
    WITH RECURSIVE newest AS (
        (SELECT {COLUMN_LIST} FROM {TABLE} ORDER BY site DESC, host DESC, measured DESC LIMIT 1)
        UNION ALL
        SELECT following.* FROM newest, LATERAL (
            SELECT {COLUMN_LIST} FROM {TABLE} WHERE (site, host) < (newest.site, newest.host)
            ORDER BY site DESC, host DESC, measured DESC LIMIT 1
        ) AS following
    )
    SELECT * FROM newest
"""


class PostgreSQL(QueryableSystem, RelationalSystem, JobRecordSystem):
    program = "postgres"
    debian_package = "postgresql"
    syncs_before_reply = True
    description = "psycopg, binary COPY, time index; vacuumed and given a key index before queries"

    def start(self) -> None:
        data_directory = str(self.directory / "data")
        owner_options = self._assign_directory_owner()
        initdb = [find_program("initdb") or "initdb", data_directory, "--username=benchmark", "--auth=trust"]
        subprocess.run(
            [*initdb, "--locale=C", "--encoding=UTF8"], check=True, stdout=subprocess.DEVNULL, **owner_options
        )
        self.launch_server(
            *("-D", data_directory, "-h", LOOPBACK, "-p", str(self.port), "--unix_socket_directories="),
            # The defaults suit a very small machine. JIT compilation costs these short queries more than it saves.
            *("--shared_buffers=1GB", "--max_wal_size=4GB", "--work_mem=64MB", "--jit=off"),
            is_ready=self._try_connect,
            **owner_options,
        )
        self.cleanup.callback(self.connection.close)
        self.connection.execute(
            f"CREATE TABLE {TABLE} (site text, host text, load1 float8, cpu_percent float8,"
            " free_mb int8, jobs int8, measured timestamptz DEFAULT now())"
        )
        self.connection.execute(f"CREATE INDEX ON {TABLE} (measured)")

    def _assign_directory_owner(self) -> dict[str, Any]:
        """When run as root, which PostgreSQL rejects, chown the directory to `nobody`.

        Return the subprocess options to use.
        """
        if os.geteuid() != 0:
            return {}
        account = pwd.getpwnam("nobody")
        os.chown(self.directory, account.pw_uid, account.pw_gid)
        return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": [], "cwd": self.directory}

    def _try_connect(self) -> bool:
        try:
            self.connection = psycopg.connect(
                host=LOOPBACK, port=self.port, user="benchmark", dbname="postgres", autocommit=True
            )
        except psycopg.OperationalError:
            return False
        return True

    def get_version(self) -> str:
        return str(self.connection.info.parameter_status("server_version")).split()[0]

    def insert(self, vector: list[Row]) -> None:
        self._copy_rows(f"{TABLE} ({COLUMN_LIST})", COLUMN_TYPES, vector)

    def _copy_rows(self, target: str, column_types: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        with self.connection.cursor().copy(f"COPY {target} FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(column_types)
            for row in rows:
                copy.write_row(row)

    def create_job_table(self) -> None:
        # No index on the key, although R-GMA maintains a latest table: that would slow down the COPY.
        columns = ", ".join(f"{name} {TYPES[python_type]}" for name, python_type in JOB_COLUMN_TYPES.items())
        self.connection.execute(f"CREATE TABLE {JOB_TABLE} ({columns}, finished timestamptz)")
        self.connection.execute(f"CREATE INDEX ON {JOB_TABLE} (finished)")

    def insert_jobs(self, vector: list[JobRecord]) -> None:
        self._copy_rows(JOB_TABLE, [*map(TYPES.__getitem__, JOB_COLUMN_TYPES.values()), "timestamptz"], vector)

    def query_job_totals(self, count: int) -> Sequence[ResultRow]:
        query = f"SELECT site, count(*), sum(wall_seconds) FROM {JOB_TABLE} GROUP BY site"
        return self.connection.execute(query, binary=True).fetchall()

    def insert_arrow(self, table: pyarrow.Table) -> None:
        # Writing CSV with Arrow is much faster than converting the table to Python rows for a binary COPY.
        pyarrow.csv.write_csv(table, csv_buffer := pyarrow.BufferOutputStream())
        with self.connection.cursor().copy(f"COPY {TABLE} ({COLUMN_LIST}) FROM STDIN (FORMAT CSV, HEADER)") as copy:
            copy.write(memoryview(csv_buffer.getvalue()))

    def insert_sql(self, statements: list[str]) -> None:
        self.connection.execute(";".join(statements))  # A multi-statement query is one transaction.

    def optimize_for_reads(self) -> None:
        self.connection.execute(f"CREATE INDEX ON {TABLE} (site, host, measured)")
        self.connection.execute(f"VACUUM ANALYZE {TABLE}")

    def query_site_totals(self) -> Sequence[ResultRow]:
        query = f"SELECT site, count(*), sum(load1) FROM {TABLE} GROUP BY site"
        return self.connection.execute(query, binary=True).fetchall()

    def query_latest(self) -> Sequence[ResultRow]:
        return self.connection.execute(LATEST_QUERY, binary=True).fetchall()

    def query_host_history(self, site: str, host: str) -> Sequence[ResultRow]:
        query = f"SELECT measured, {VALUE_LIST} FROM {TABLE} WHERE site = %s AND host = %s"
        return self.connection.execute(query, [site, host], binary=True).fetchall()

    def get_history_bytes(self) -> int:
        # Exclude the key index, which exists only for the read workloads.
        query = f"SELECT pg_table_size('{TABLE}') + pg_relation_size('{TABLE}_measured_idx')"
        return int(self.connection.execute(query).fetchall()[0][0])
