"""Throughput of CSV, line protocol, spool and harvest ingestion, each against a peer: `python -m benchmarks.ingest`."""

import csv
import json
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import requests

from benchmarks.dataset import COLUMNS, HOST_COUNT, TABLE, generate_rows, split_into_vectors
from benchmarks.processes import LOOPBACK, find_program
from benchmarks.result_checks import check_count
from benchmarks.systems.influxdb import DATABASE, InfluxDB
from benchmarks.systems.jetstream import JetStream
from benchmarks.systems.line_protocol import LineEncoder
from benchmarks.systems.postgresql import PostgreSQL
from benchmarks.systems.servlet import Servlet
from tests.harness import paged

_START_TIME = datetime(2026, 1, 1, tzinfo=UTC)
_PAGE_SIZE = 1000


def _measure_seconds(*steps: Callable[[], object]) -> float:
    start = time.perf_counter()
    for step in steps:
        step()
    return time.perf_counter() - start


def _compare_throughput(
    title: str, count: int, time_rgma: Callable[[], float], peer_name: str, time_peer: Callable[[], float], repeats: int
) -> None:
    rgma_seconds, peer_seconds = map(median, zip(*((time_rgma(), time_peer()) for _ in range(repeats)), strict=True))
    click.echo(
        f"| {title} | {count / rgma_seconds:,.0f} | {peer_name} | {count / peer_seconds:,.0f} | "
        f"{peer_seconds / rgma_seconds:.2f}x |"
    )


def _run_cli(servlet: Servlet, *arguments: object) -> None:
    environment = {"RGMA_DATA": str(servlet.directory / "data"), "XDG_STATE_HOME": str(servlet.directory)}
    subprocess.run(
        [sys.executable, "-m", "rgma_cli", *map(str, arguments)],
        env=os.environ | environment,
        check=True,
        capture_output=True,
    )


def _check_row_count(servlet: Servlet, table: str, expected: int) -> None:
    check_count(servlet.grid.history(f"SELECT count(*) FROM {table}")[0][0], expected)


@contextmanager
def _create_csv_file(count: int) -> Iterator[Path]:
    with TemporaryDirectory() as directory:
        with (path := Path(directory, "rows.csv")).open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow([*COLUMNS, "RgmaTimestamp"])
            for index, rows in enumerate(split_into_vectors(generate_rows(count), HOST_COUNT)):
                timestamp = f"{_START_TIME + timedelta(seconds=10 * index):%FT%TZ}"
                writer.writerows((*row, timestamp) for row in rows)
        yield path


def _benchmark_csv_file(count: int, repeats: int) -> None:
    def time_rgma() -> float:
        with Servlet.run_temporary() as servlet:
            return _measure_seconds(
                lambda: _run_cli(servlet, "insert", TABLE, path), lambda: _check_row_count(servlet, TABLE, count)
            )

    def time_peer() -> float:
        with PostgreSQL.run_temporary() as database:
            url = f"postgresql://benchmark@{LOOPBACK}:{database.port}/postgres"
            command = [find_program("psql") or "psql", url, "-qXc", f"\\copy {TABLE} FROM '{path}' CSV HEADER"]
            return _measure_seconds(lambda: subprocess.run(command, check=True))

    with _create_csv_file(count) as path:
        _compare_throughput(
            f"`rgma insert` of {count:,} rows of CSV", count, time_rgma, "psql's `\\copy`", time_peer, repeats
        )


def _benchmark_line_protocol(count: int, vector_size: int, repeats: int) -> None:
    bodies = list(map(LineEncoder().encode, split_into_vectors(generate_rows(count), vector_size)))

    def post_bodies(session: requests.Session, url: str) -> None:
        for body in bodies:
            session.post(url, body).raise_for_status()

    def time_rgma() -> float:
        with Servlet.run_temporary() as servlet:
            servlet.grid.execute(f"DROP TABLE {TABLE}")
            url = f"{servlet.url}/write?precision=ms"
            return _measure_seconds(
                lambda: post_bodies(servlet.session, url), lambda: _check_row_count(servlet, TABLE, count)
            )

    def time_peer() -> float:
        with InfluxDB.run_temporary() as database:
            session = database.open_http_session()
            url = f"http://{LOOPBACK}:{database.port}/write?db={DATABASE}&precision=ms"
            return _measure_seconds(lambda: post_bodies(session, url))

    _compare_throughput(f"line protocol, bodies of {vector_size:,}", count, time_rgma, "InfluxDB", time_peer, repeats)


def _benchmark_spool(count: int, repeats: int) -> None:
    rows = generate_rows(count)

    def time_rgma() -> float:
        with Servlet.run_temporary() as servlet, servlet.grid.producer(spool=servlet.directory / "spool") as producer:
            producer.declare_table(TABLE)
            insert_results = (producer.insert(TABLE, [row]) for row in rows)
            return _measure_seconds(
                lambda: list(insert_results), producer.flush, lambda: _check_row_count(servlet, TABLE, count)
            )

    def time_peer() -> float:
        with JetStream.run_temporary() as broker:
            return _measure_seconds(lambda: list(map(broker.insert, split_into_vectors(rows, 10_000))))

    _compare_throughput(
        "single tuples through a spool", count, time_rgma, "JetStream, asynchronous", time_peer, repeats
    )


def _benchmark_harvest(count: int) -> None:
    def time_rgma() -> float:
        with Servlet.run_temporary() as servlet:
            servlet.grid.execute(f"CREATE TABLE events ({paged.COLUMNS})")
            command = "harvest", "events", service.url, "--id", "entryId", "--rename", "dateLogged=RgmaTimestamp"
            return _measure_seconds(
                lambda: _run_cli(servlet, *command), lambda: _check_row_count(servlet, "events", count)
            )

    def count_page_records(offset: int) -> int:
        query = f"fromDate=1970-01-01T00:00:00Z&toDate=2100-01-01T00:00:00Z&start={offset}&count={_PAGE_SIZE}"
        with urllib.request.urlopen(f"{service.url}?{query}") as response:
            return len(json.load(response)["logEntry"])

    def time_peer() -> float:
        return _measure_seconds(lambda: check_count(sum(map(count_page_records, range(0, count, _PAGE_SIZE))), count))

    with closing(paged.PagedLog(_PAGE_SIZE)) as service:
        first_timestamp = int(_START_TIME.timestamp())
        service.add_records((index, "read", (first_timestamp + 30 * index) * 10**6) for index in range(count))
        _compare_throughput(
            f"harvest {count:,} records", count, time_rgma, "offset paging, storing nothing", time_peer, 1
        )


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(["file", "lines", "spool", "harvest"]))
@click.option("--scale", default=1.0, show_default=True, help="Multiplies each size.")
@click.option("--repeats", default=3, show_default=True, help="Runs per median; harvest always runs once.")
def main(parts: tuple[str, ...], scale: float, repeats: int) -> None:
    """Run the ingestion benchmarks named in PARTS, or all of them by default."""
    click.echo("| Work | R-GMA, a second | Peer | The peer, a second | R-GMA's speed |\n|---|--:|---|--:|--:|")
    if not parts or "file" in parts:
        _benchmark_csv_file(int(5_000_000 * scale), repeats)
    for vector_size in (1_000, 5_000) if not parts or "lines" in parts else ():
        _benchmark_line_protocol(int(500_000 * scale), vector_size, repeats)
    if not parts or "spool" in parts:
        _benchmark_spool(int(100_000 * scale), repeats)
    if not parts or "harvest" in parts:
        _benchmark_harvest(int(500_000 * scale))


if __name__ == "__main__":
    main()
