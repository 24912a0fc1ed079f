"""InfluxDB 1.x through its Python client."""

from collections.abc import Sequence
from typing import Any

from influxdb import InfluxDBClient

from benchmarks.dataset import TABLE, VALUE_LIST, Row
from benchmarks.processes import LOOPBACK, find_free_port
from benchmarks.result_checks import ResultRow
from benchmarks.systems.base import HttpSystem, QueryableSystem, get_directory_size
from benchmarks.systems.line_protocol import LineEncoder

DATABASE = "benchmark"

# Debian's build and upstream use different option names to disable usage reporting.
CONFIG = """
reporting-enabled = false
reporting-disabled = true
bind-address = "{host}:{backup_port}"
[meta]
dir = "{directory}/meta"
[data]
dir = "{directory}/data"
wal-dir = "{directory}/wal"
query-log-enabled = false
[monitor]
store-enabled = false
[http]
bind-address = "{host}:{port}"
log-enabled = false
"""
TLS_CONFIG = """
https-enabled = true
https-certificate = "{tls_certificate}"
https-private-key = "{tls_key}"
"""


class InfluxDB(QueryableSystem, HttpSystem):
    program = "influxd"
    debian_package = "influxdb"
    syncs_before_reply = True
    description = "influxdb client, line protocol"

    def start(self) -> None:
        config = self.directory / "influxdb.conf"
        self.uses_tls = "tls_key" in self.settings
        config.write_text(
            CONFIG.format(host=LOOPBACK, port=self.port, backup_port=find_free_port(), directory=self.directory)
            + (TLS_CONFIG.format_map(self.settings) if self.uses_tls else "")
        )
        self.launch_server("run", "-config", str(config))
        self.url = f"{'https' if self.uses_tls else 'http'}://{LOOPBACK}:{self.port}"
        self.connect_publisher()
        self.client.create_database(DATABASE)
        self.encoder = LineEncoder()

    def connect_publisher(self) -> None:
        session = self.open_http_session()
        self.client = InfluxDBClient(
            LOOPBACK, self.port, database=DATABASE, session=session, ssl=self.uses_tls, verify_ssl=session.verify
        )

    def get_version(self) -> str:
        return str(self.client.ping())

    def insert(self, vector: list[Row]) -> None:
        self.client.request(
            "write",
            method="POST",
            params={"db": DATABASE, "precision": "ms"},
            data=self.encoder.encode(vector),
            expected_response_code=204,
        )

    def insert_over_http(self, vector: list[Row]) -> None:
        self.send_post(f"/write?db={DATABASE}&precision=ns", self.encoder.encode_with_current_time(vector), {})

    def count_values(self, table: str, column: str) -> int:
        return sum(
            point["count"] for point in self.client.query(f'SELECT count("{column}") FROM "{table}"').get_points()
        )

    def query_site_totals(self) -> Sequence[ResultRow]:
        groups = self._query_groups(f"SELECT count(load1), sum(load1) FROM {TABLE} GROUP BY site")
        return [(tags["site"], *values) for tags, values in groups]

    def query_latest(self) -> Sequence[ResultRow]:
        # Faster than last().
        groups = self._query_groups(f"SELECT {VALUE_LIST} FROM {TABLE} GROUP BY site, host ORDER BY time DESC LIMIT 1")
        return [(tags["site"], tags["host"], *values) for tags, values in groups]

    def query_host_history(self, site: str, host: str) -> Sequence[ResultRow]:
        query = f"SELECT {VALUE_LIST} FROM {TABLE} WHERE site = '{site}' AND host = '{host}'"
        return list(self.client.query(query, epoch="ms").raw["series"][0]["values"])

    def get_history_bytes(self) -> int:
        # The newest points are only in the write-ahead log until the shard has been idle for ten minutes.
        return super().get_history_bytes() + get_directory_size(self.directory / "wal")

    def _query_groups(self, query: str) -> list[tuple[dict[str, str], list[Any]]]:
        """Return each group's tags and its single row, without the timestamp. The raw result is the fastest to read."""
        result = self.client.query(query, epoch="ms").raw
        return [(series["tags"], series["values"][0][1:]) for series in result.get("series", [])]
