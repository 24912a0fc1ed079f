"""Throughput and memory usage of archivers and roll-ups: `python -m benchmarks.republishers`."""

import time
from collections.abc import Iterable
from itertools import cycle, islice
from statistics import median
from typing import Any

import click

from benchmarks.dataset import TABLE, Row, generate_rows, split_into_vectors
from benchmarks.processes import LOOPBACK
from benchmarks.result_checks import check_count
from benchmarks.systems.postgresql import PostgreSQL
from benchmarks.systems.servlet import Servlet
from benchmarks.workloads.memory import MemorySampler

_WORKLOADS = ("archiver", "overhead", "rollup", "cascade")
_ROLLUP_PERIOD_SECONDS = {"by10s": 10, "by1m": 60, "by1h": 3600}
_BASE_AGGREGATES = "avg(load1) AS mean, max(cpu_percent) AS peak, count(*) AS n"
_CASCADED_AGGREGATES = "avg(mean) AS mean, max(peak) AS peak, sum(n) AS n"


def _create_rollup_cascade(servlet: Servlet, level_count: int = len(_ROLLUP_PERIOD_SECONDS)) -> list[Any]:
    rollups: list[Any] = []
    source = TABLE
    for name, period in islice(_ROLLUP_PERIOD_SECONDS.items(), level_count):
        aggregates = _CASCADED_AGGREGATES if rollups else _BASE_AGGREGATES
        select = f"SELECT site, host, {aggregates} FROM {source} GROUP BY site, host"
        rollups.append(servlet.grid.rollup(name, select, period=period))
        source = name
    return rollups


def _measure_insert_rate(servlet: Servlet, vectors: Iterable[list[Row]], count: int, rollups: list[Any]) -> float:
    """Return tuples per second, timed until both history and the last roll-up include all `count` tuples."""
    start_time = time.perf_counter()
    for vector in vectors:
        servlet.insert(vector)
    servlet.finish_inserts(count)
    for rollup in rollups:
        rollup.flush()
    if rollups:
        check_count(servlet.grid.history(f"SELECT sum(n) FROM {rollups[-1].name}")[0][0], count)
    return count / (time.perf_counter() - start_time)


def _report_rollup_overhead(rows: list[Row], vector_size: int, repeats: int) -> None:
    rates: dict[bool, list[float]] = {False: [], True: []}
    for has_rollups in (False, True) * repeats:
        with Servlet.run_temporary() as servlet:
            rollups = _create_rollup_cascade(servlet) if has_rollups else []
            vectors = split_into_vectors(rows, vector_size)
            rates[has_rollups].append(_measure_insert_rate(servlet, vectors, len(rows), rollups))
    baseline_rate, rollup_rate = median(rates[False]), median(rates[True])
    click.echo(
        f"vectors of {vector_size:,}: {baseline_rate:,.0f} tuples/s; {rollup_rate:,.0f} with roll-ups, "
        f"{1 - rollup_rate / baseline_rate:.0%} less"
    )


def _report_many_groups(group_count: int, round_count: int, level_count: int) -> None:
    count = group_count * round_count
    # Generated before the clock starts, because the client would otherwise take CPU time from the servlet.
    round_rows = [(f"site{index % 20}", f"wn{index}", 1.0, 50.0, 1, 1) for index in range(group_count)]
    with Servlet.run_temporary() as servlet, MemorySampler(servlet.pid) as sampler:
        rows = sampler.track_progress(islice(cycle(round_rows), count), count)
        vectors = split_into_vectors(rows, 10_000)
        rate = _measure_insert_rate(servlet, vectors, count, _create_rollup_cascade(servlet, level_count))
    peaks_text = " ".join(str(size >> 20) for size in sampler.decile_peaks)
    click.echo(
        f"{count:,} tuples in {group_count:,} groups, roll-ups of depth {level_count}: {rate:,.0f} tuples/s; "
        f"MiB by tenth: {peaks_text}"
    )


def _report_archiver_rate(rows: list[Row], repeats: int) -> None:
    copy_rates, archiver_rates = [], []
    for _ in range(repeats):
        with PostgreSQL.run_temporary() as database:
            start_time = time.perf_counter()
            for vector in split_into_vectors(rows, 10_000):
                database.insert(vector)
            copy_rates.append(len(rows) / (time.perf_counter() - start_time))
        with PostgreSQL.run_temporary() as database:
            archiver_rates.append(_measure_archiver_rate(rows, database))
    copy_rate, archiver_rate = median(copy_rates), median(archiver_rates)
    click.echo(
        f"into PostgreSQL: binary COPY {copy_rate:,.0f} tuples/s, an archiver {archiver_rate:,.0f}: "
        f"{archiver_rate / copy_rate:.2f}x"
    )


def _measure_archiver_rate(rows: list[Row], database: PostgreSQL) -> float:
    """Return the archiver's tuples per second.

    The log is preloaded, as the COPY client's rows are already in memory.
    """
    url = f"postgresql://benchmark@{LOOPBACK}:{database.port}/postgres"
    with Servlet.run_temporary(stores=f"warehouse={url}") as servlet:
        archiver = servlet.grid.archiver("archived", f"SELECT * FROM {TABLE}", store="warehouse")
        archiver.flush()
        archiver.pause()
        _measure_insert_rate(servlet, split_into_vectors(rows, 10_000), len(rows), [])
        start_time = time.perf_counter()
        archiver.resume()
        archiver.flush()
        elapsed = time.perf_counter() - start_time
    check_count(database.connection.execute("SELECT count(*) FROM archived").fetchall()[0][0], len(rows))
    return len(rows) / elapsed


@click.command()
@click.option("--tuples", default=2_000_000, show_default=True)
@click.option("--groups", default=1_000_000, show_default=True)
@click.option("--rounds", default=8, show_default=True, help="Tuples for each of the groups.")
@click.option("--only", type=click.Choice(_WORKLOADS), multiple=True, default=_WORKLOADS, help="A workload to run.")
@click.option("--repeats", default=3, show_default=True, help="Runs per measurement; the median is reported.")
def main(tuples: int, groups: int, rounds: int, only: tuple[str, ...], repeats: int) -> None:
    if "archiver" in only:
        _report_archiver_rate(generate_rows(tuples), repeats)
    if "overhead" in only:
        for vector_size in (1_000, 10_000):
            _report_rollup_overhead(generate_rows(tuples), vector_size, repeats)
    if "rollup" in only:
        _report_many_groups(groups, rounds, level_count=1)
    if "cascade" in only:
        _report_many_groups(groups, rounds, level_count=len(_ROLLUP_PERIOD_SECONDS))


if __name__ == "__main__":
    main()
