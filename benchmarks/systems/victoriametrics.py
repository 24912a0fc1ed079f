"""VictoriaMetrics through requests, since it has no official Python client."""

import json
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import requests

from benchmarks.dataset import COLUMNS, TABLE, Row
from benchmarks.job_records import JOB_TABLE, JobRecord
from benchmarks.processes import LOOPBACK, find_program, wait_until
from benchmarks.result_checks import ResultRow
from benchmarks.systems.base import JobRecordSystem, QueryableSystem
from benchmarks.systems.line_protocol import LineEncoder

ALL_COLUMNS_SELECTOR = f'{{__name__=~"{TABLE}_.+"}}[1d]'


class VictoriaMetrics(QueryableSystem, JobRecordSystem):
    program = "victoria-metrics"
    debian_package = "victoria-metrics"
    syncs_before_reply = False
    description = "requests, line protocol; flushed before queries, result cache off"

    def start(self) -> None:
        self.launch_server(
            f"-httpListenAddr={LOOPBACK}:{self.port}",
            f"-storageDataPath={self.directory / 'data'}",
            "-search.latencyOffset=0s",  # The default hides the last 30 seconds.
            "-search.disableCache",  # Evaluate repeated queries again, as the other systems do.
        )
        self.session = self.open_http_session()
        self.encoder = LineEncoder()

    def get_version(self) -> str:
        match = re.search(r'vm_app_version\{version="([^"]*)"', self._send_request("GET", "/metrics").text)
        if match and match[1]:
            return match[1]
        if find_program("dpkg-query"):  # Debian's build reports an empty version.
            query = ["dpkg-query", "--show", "--showformat=${source:Upstream-Version}", self.debian_package]
            return subprocess.run(query, capture_output=True, text=True).stdout or "unknown"
        return "unknown"

    def insert(self, vector: list[Row]) -> None:
        self._send_request("POST", "/write?precision=ms", data=self.encoder.encode(vector))

    def insert_jobs(self, vector: list[JobRecord]) -> None:
        # The job id is a field. As a label it would create a series for each job, which the manual advises against.
        lines = [
            f"{JOB_TABLE},owner={owner},queue={queue},site={site} job_id={job_id}i,wall_seconds={wall_seconds},"
            f"cpu_seconds={cpu_seconds},memory_kb={memory_kb}i {int(finished.timestamp() * 1000)}\n"
            for site, job_id, wall_seconds, cpu_seconds, memory_kb, owner, queue, finished in vector
        ]
        self._send_request("POST", "/write?precision=ms", data="".join(lines).encode())

    def query_job_totals(self, count: int) -> Sequence[ResultRow]:
        self._wait_for_samples(f"{JOB_TABLE}_wall_seconds[30d]", count)
        return self._query_totals(f"{JOB_TABLE}_wall_seconds[30d]")

    def wait_until_visible(self, count: int) -> None:
        self._wait_for_samples(ALL_COLUMNS_SELECTOR, count * len(COLUMNS[2:]))

    def _wait_for_samples(self, selector: str, count: int) -> None:
        def is_fully_searchable() -> bool:
            self._send_request("GET", "/internal/force_flush")
            return sum(value for _, value in self._run_query(f"sum(count_over_time({selector}))")) >= count

        wait_until(is_fully_searchable, f"VictoriaMetrics to show {count:,} samples")

    def query_site_totals(self) -> Sequence[ResultRow]:
        return self._query_totals(f"{TABLE}_load1[1d]")

    def _query_totals(self, selector: str) -> Sequence[ResultRow]:
        count_and_sum = f'aggr_over_time(("count_over_time", "sum_over_time"), {selector})'
        sites: dict[str, dict[str, float]] = defaultdict(dict)
        for labels, value in self._run_query(f"sum({count_and_sum}) by (site, rollup)"):
            sites[labels["site"]][labels["rollup"]] = value
        return [(site, values["count_over_time"], values["sum_over_time"]) for site, values in sites.items()]

    def query_latest(self) -> Sequence[ResultRow]:
        hosts: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for labels, value in self._run_query(f"last_over_time({ALL_COLUMNS_SELECTOR})"):
            hosts[labels["site"], labels["host"]][labels["__name__"]] = value
        metrics = [f"{TABLE}_{column}" for column in COLUMNS[2:]]
        return [(*key, *map(values.get, metrics)) for key, values in hosts.items()]

    def query_host_history(self, site: str, host: str) -> Sequence[ResultRow]:
        response = self._send_request("GET", "/api/v1/export", params={"match[]": f'{{site="{site}",host="{host}"}}'})
        series = {record["metric"]["__name__"]: record for record in map(json.loads, response.content.splitlines())}
        columns = [series[f"{TABLE}_{column}"] for column in COLUMNS[2:]]
        return list(zip(columns[0]["timestamps"], *(column["values"] for column in columns), strict=True))

    def _run_query(self, query: str) -> list[tuple[dict[str, str], float]]:
        evaluation_time = max(self.encoder.last_timestamp_ms / 1000, time.time()) + 1
        response = self._send_request("GET", "/api/v1/query", params={"query": query, "time": evaluation_time})
        return [(series["metric"], float(series["value"][1])) for series in response.json()["data"]["result"]]

    def _send_request(self, http_method: str, path: str, **options: Any) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}  # Compression has no benefit on loopback.
        response = self.session.request(http_method, f"http://{LOOPBACK}:{self.port}{path}", headers=headers, **options)
        response.raise_for_status()
        return response
