"""The insert workloads that compare R-GMA with InfluxDB."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.dataset import HOST_COUNT, TABLE
from benchmarks.processes import LOOPBACK
from benchmarks.small_requests import telegraf
from benchmarks.small_requests.libraries import create_c_client, create_python_client
from benchmarks.small_requests.load import Client, ClientResult, LoadResult, ValueCounts, measure_loads
from benchmarks.small_requests.messages import (
    MICROSECONDS_PLACEHOLDER,
    TIMESTAMP_SUFFIX,
    Request,
    build_authorization,
    build_json_insert,
    build_json_inserts,
    build_line_write,
    build_msgpack_insert,
    get_rows,
)
from benchmarks.small_requests.producers import open_producers
from benchmarks.small_requests.wrk import create_wrk_client
from benchmarks.systems import RGMA, load_system
from benchmarks.systems.base import HttpSystem, QueryableSystem
from benchmarks.systems.line_protocol import format_lines
from benchmarks.systems.servlet import Servlet
lazy from tests.harness.certificates import CertificateAuthority

# The servlet creates this table from the first line, as it does for an agent.
_AGENT_TABLE = "agent_sample"

# Takes a running system and a connection count.
ClientFactory = Callable[[Any, int], Client]


def use_wrk(build_requests: Callable[[Any], list[Request]], headers: dict[str, str] | None = None) -> ClientFactory:
    def create_client(system: HttpSystem, connection_count: int) -> Client:
        requests = [request.add_headers(headers or {}) for request in build_requests(system)]
        return create_wrk_client(system, requests, connection_count)

    return create_client


def add_queries(create_insert_client: ClientFactory) -> ClientFactory:
    return lambda system, count: partial(_run_with_queries, system, create_insert_client(system, count))


def _run_with_queries(system: QueryableSystem, client: Client, seconds: int) -> ClientResult:
    stop_event = threading.Event()

    def run_queries() -> int:
        query_count = 0
        while not stop_event.is_set():
            system.query_site_totals()
            system.query_latest()
            query_count += 2
        return query_count

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_queries)
        try:
            result = client(seconds)
        finally:
            stop_event.set()
    return replace(result, query_count=future.result())


def build_line_writes(system: HttpSystem, suffix: str = "", measurement: str = TABLE) -> list[Request]:
    return [build_line_write(system, format_lines([row], suffix, measurement)) for row in get_rows()]


def build_flushes(system: HttpSystem) -> list[Request]:
    return [build_line_write(system, flush) for flush in telegraf.generate_flushes()]


def build_msgpack_inserts(servlet: Servlet) -> list[Request]:
    return [build_msgpack_insert(servlet, [row]) for row in get_rows()]


def build_producer_inserts(predicate_template: str, servlet: Servlet) -> list[Request]:
    """Open one producer per host. `predicate_template` can refer to `{site}` and `{host}`."""
    predicates = [predicate_template.format(site=site, host=host) for site, host, *_ in get_rows()[:HOST_COUNT]]
    paths: Iterable[str] = cycle(open_producers(servlet, predicates))
    return [
        build_json_insert(servlet, [row], f"{path}/tables/{TABLE}")
        for row, path in zip(get_rows(), paths, strict=False)
    ]


def build_restricted_inserts(servlet: Servlet) -> list[Request]:
    token = servlet.grid.create_token("publisher", groups=sorted({site for site, *_ in get_rows()}))["token"]
    servlet.grid.execute(f"GRANT INSERT ON {TABLE} TO publisher WHERE member_of(site)")
    return [request.add_headers(build_authorization(token)) for request in build_json_inserts(servlet)]


_JSON_CLIENT = use_wrk(build_json_inserts)
_LINE_CLIENT = use_wrk(build_line_writes)


@dataclass(frozen=True)
class InsertWorkload:
    rgma_client: ClientFactory
    influxdb_client: ClientFactory = _LINE_CLIENT
    connection_counts: tuple[int, ...] = (1, 32)
    value_counts: ValueCounts = field(default_factory=lambda: {(TABLE, "load1"): 1})
    uses_tls: bool = False
    default_seconds: int = 10
    # With None, each system has one round.
    round_seconds: int | None = 2

    def measure_systems(
        self, names: Sequence[str], connection_count: int, seconds: int | None
    ) -> dict[str, LoadResult]:
        seconds = seconds or self.default_seconds
        round_seconds = min(self.round_seconds or seconds, seconds)
        with TemporaryDirectory(prefix="rgma-benchmark-tls-") as directory, ExitStack() as exit_stack:
            settings, clients = _create_tls_settings(Path(directory)) if self.uses_tls else {}, {}
            for name in names:
                system = exit_stack.enter_context(load_system(name).run_temporary(**settings))
                assert isinstance(system, HttpSystem)
                clients[system] = (self.rgma_client if name == RGMA else self.influxdb_client)(system, connection_count)
            results = measure_loads(clients, self.value_counts, [round_seconds] * (seconds // round_seconds))
        return dict(zip(names, results, strict=True))


def _create_tls_settings(directory: Path) -> dict[str, str]:
    authority = CertificateAuthority(directory)
    paths = authority.issue_certificate(LOOPBACK) | {"ca_file": authority.ca_file}
    return {name: str(path) for name, path in paths.items()}


def _define_line_workload(suffix: str) -> InsertWorkload:
    client = use_wrk(partial(build_line_writes, suffix=suffix, measurement=_AGENT_TABLE))
    return InsertWorkload(client, client, (1, 32, 256), {(_AGENT_TABLE, "load1"): 1})


def _define_telegraf_workload(headers: dict[str, str]) -> InsertWorkload:
    client = use_wrk(build_flushes, headers)
    return InsertWorkload(client, client, (8,), telegraf.count_flush_values())


INSERT_WORKLOADS = {
    "json": InsertWorkload(_JSON_CLIENT, connection_counts=(1, 32, 256)),
    "line": _define_line_workload(TIMESTAMP_SUFFIX),
    "line-no-timestamp": _define_line_workload(""),
    "telegraf": _define_telegraf_workload({}),
    "telegraf-gzip": _define_telegraf_workload({"Content-Encoding": "gzip"}),
    "msgpack": InsertWorkload(use_wrk(build_msgpack_inserts)),
    "predicate-per-host": InsertWorkload(
        use_wrk(partial(build_producer_inserts, "site = '{site}' AND host = '{host}'"))
    ),
    "predicate-shared": InsertWorkload(use_wrk(partial(build_producer_inserts, "load1 >= 0"))),
    "row-rule": InsertWorkload(use_wrk(build_restricted_inserts)),
    "idempotency-key": InsertWorkload(use_wrk(build_json_inserts, {"Idempotency-Key": MICROSECONDS_PLACEHOLDER})),
    "tls": InsertWorkload(_JSON_CLIENT, uses_tls=True),
    "python": InsertWorkload(create_python_client, create_python_client),
    "c": InsertWorkload(create_c_client, create_c_client),
    "with-queries": InsertWorkload(add_queries(_JSON_CLIENT), add_queries(_LINE_CLIENT)),
    "sustained": InsertWorkload(_JSON_CLIENT, connection_counts=(32,), default_seconds=60, round_seconds=None),
    "sustained-telegraf": replace(_define_telegraf_workload({}), default_seconds=60, round_seconds=None),
}
