"""ClickHouse through clickhouse-driver's native protocol."""

import time
from collections.abc import Iterator, Sequence
from operator import itemgetter

from clickhouse_driver import Client

from benchmarks.dataset import COLUMNS, TABLE, VALUE_LIST, Row
from benchmarks.processes import LOOPBACK
from benchmarks.result_checks import ResultRow
from benchmarks.shapes import Shape, ShapedRow
from benchmarks.systems.base import MultiSchemaSystem, QueryableSystem

# Only the native port is configured, so no other listener opens.
CONFIG = """<yandex>
    <logger><level>warning</level><console>1</console></logger>
    <listen_host>{host}</listen_host>
    <tcp_port>{port}</tcp_port>
    <path>{directory}/data/</path>
    <mark_cache_size>1073741824</mark_cache_size>
    <send_crash_reports><enabled>false</enabled></send_crash_reports>
    <users_config>config.xml</users_config>
    <profiles><default/></profiles>
    <quotas><default/></quotas>
    <users><default>
        <password/><profile>default</profile><quota>default</quota>
        <networks><ip>{host}</ip></networks>
    </default></users>
</yandex>
"""
TYPES = {str: "String", float: "Float64", int: "Int64"}


class ClickHouse(QueryableSystem, MultiSchemaSystem):
    program = "clickhouse-server"
    debian_package = "clickhouse-server"
    syncs_before_reply = False
    description = "clickhouse-driver, native protocol by column, MergeTree in time order; merged before queries"

    def start(self) -> None:
        config = self.directory / "config.xml"
        config.write_text(CONFIG.format(host=LOOPBACK, port=self.port, directory=self.directory))
        self.launch_server(f"--config-file={config}", cwd=self.directory)
        self.connect_publisher()
        self._create_table(TABLE, "")

    def connect_publisher(self) -> None:
        self.client = self.cleanup.enter_context(Client(LOOPBACK, self.port))

    def create_tables(self, shape: Shape) -> None:
        type_template = "Nullable({})" if shape.has_nulls else "{}"
        extra_columns = "".join(
            f" {name} {type_template.format(TYPES[python_type])}," for name, python_type in shape.extra_columns.items()
        )
        for table in shape.tables:
            self._create_table(table, extra_columns)

    def _create_table(self, table: str, extra_columns: str) -> None:
        # The time is in microseconds, as an integer: Debian's version has no DateTime64.
        self.client.execute(
            f"CREATE TABLE {table} (site String, host String, load1 Float64, cpu_percent Float64,"
            f" free_mb Int64, jobs Int64,{extra_columns} measured Int64) ENGINE = MergeTree ORDER BY measured"
        )

    def get_version(self) -> str:
        return str(self.client.execute("SELECT version()")[0][0])

    def insert(self, vector: list[Row]) -> None:
        self.insert_into(Shape(), TABLE, vector)

    def insert_into(self, shape: Shape, table: str, vector: list[ShapedRow]) -> None:
        # Faster than zip(*vector), and than letting the driver transpose the rows.
        columns = [list(map(itemgetter(index), vector)) for index in range(len(vector[0]))]
        if shape.has_timestamp:
            columns[-1] = [round(timestamp.timestamp() * 1e6) for timestamp in columns[-1]]
        else:
            columns.append([time.time_ns() // 1000] * len(vector))
        self.client.execute(f"INSERT INTO {table} VALUES", columns, columnar=True)

    def optimize_for_reads(self) -> None:
        self.client.execute(f"OPTIMIZE TABLE {TABLE} FINAL")

    def query_site_totals(self, table: str = TABLE) -> Sequence[ResultRow]:
        return list(self.client.execute(f"SELECT site, count(), sum(load1) FROM {table} GROUP BY site"))

    def query_latest(self) -> Sequence[ResultRow]:
        latest_columns = ", ".join(f"argMax({column}, measured)" for column in COLUMNS[2:])
        return list(self.client.execute(f"SELECT site, host, {latest_columns} FROM {TABLE} GROUP BY site, host"))

    def query_host_history(self, site: str, host: str) -> Sequence[ResultRow]:
        query = f"SELECT measured, {VALUE_LIST} FROM {TABLE} WHERE site = %(site)s AND host = %(host)s"
        return list(self.client.execute(query, {"site": site, "host": host}))

    def get_history_bytes(self) -> int:
        # Count only active parts: merged parts stay on disk for several minutes.
        query = f"SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table = '{TABLE}'"
        return int(self.client.execute(query)[0][0])

    def select_all(self, table: str = TABLE) -> Iterator[ResultRow]:
        return iter(self.client.execute_iter(f"SELECT * FROM {table}"))
