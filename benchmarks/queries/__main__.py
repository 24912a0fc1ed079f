"""Entry point of `python -m benchmarks.queries`."""

import fnmatch
import gc
import os
import random
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.dataset import HOST_COUNT
from benchmarks.processes import find_program
from benchmarks.queries.cases import BASELINE, CASES, CLICKHOUSE, INFLUXDB, RGMA, Case
from benchmarks.queries.history import list_keys
from benchmarks.queries.systems import EmbeddedClickHouse, QueriedInfluxDB, QueriedServlet, QueriedSystem
from benchmarks.result_checks import ResultRow, check_count, check_rows

_DRIVERS = {RGMA: QueriedServlet, BASELINE: QueriedServlet, CLICKHOUSE: EmbeddedClickHouse, INFLUXDB: QueriedInfluxDB}
_INTERPRETER = click.Path(exists=True, dir_okay=False, executable=True)
# With concurrent inserts, this pause before each query ensures that it finds new tuples.
_PAUSE_SECONDS = 0.05
_WARM_UP_COUNT = 2


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option("--baseline", type=_INTERPRETER, help="The Python of another R-GMA installation, to compare with.")
@click.option("--chdb", type=_INTERPRETER, help="A Python that has the package chdb-core, to compare with ClickHouse.")
@click.option(
    "--tuples",
    "tuple_counts",
    type=click.IntRange(min=2 * HOST_COUNT),
    multiple=True,
    default=(2_000_000, 20_000_000),
    help="The size of the history. Repeatable.",
)
@click.option("-q", "--query", "patterns", multiple=True, help=f"Repeatable, and * is a wildcard: {', '.join(CASES)}.")
@click.option("--repeats", type=click.IntRange(min=1), default=11, help="Timed runs of each query.")
@click.option("--data", type=click.Path(path_type=Path), help="Keep the loaded data in this directory, and reuse it.")
def main(
    baseline: str | None,
    chdb: str | None,
    tuple_counts: Sequence[int],
    patterns: Sequence[str],
    repeats: int,
    data: Path | None,
) -> None:
    """Time queries on the same history in R-GMA and its peers. InfluxDB takes part if it is installed.

    The systems take turns, and each time is a median. A peer's time is followed by R-GMA's speed relative to it, and by
    the required ratio if there is one. Results that differ fail the run; a missed target does not.

    \b
    Example:
        python -m benchmarks.queries --baseline ../release/.venv/bin/python --chdb ../chdb/bin/python
    """
    programs = {RGMA: sys.executable, BASELINE: baseline, CLICKHOUSE: chdb, INFLUXDB: find_program("influxd")}
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*")]
    for tuple_count in (count - count % HOST_COUNT for count in tuple_counts):
        with ExitStack() as cleanup:
            directory = data or Path(cleanup.enter_context(TemporaryDirectory(prefix="rgma-benchmark-")))
            systems = {
                name: _start_system(name, program, directory.absolute() / f"{name}-{tuple_count}", tuple_count, cleanup)
                for name, program in programs.items()
                if program
            }
            os.sync()
            gc.freeze()
            click.echo(f"\n| {tuple_count:,} tuples | {' | '.join(systems)} |\n|---|{'--:|' * len(systems)}")
            for name in names:
                click.echo(_format_row(name, systems, _time_case(CASES[name], systems, repeats)))
            sizes = [_read_history_size(directory / f"{name}-{tuple_count}", tuple_count) for name in systems]
            click.echo(f"| bytes a tuple | {' | '.join(sizes)} |")


def _start_system(name: str, program: str, directory: Path, tuple_count: int, cleanup: ExitStack) -> QueriedSystem:
    """Start a system in `directory`, and load it unless an earlier run has."""
    directory.mkdir(parents=True, exist_ok=True)
    system: QueriedSystem = _DRIVERS[name](directory, cleanup, {"python": program})
    system.start()
    if not (size_file := directory / "history-size").exists():
        click.echo(f"loading {tuple_count:,} tuples into {name} {system.get_version()}", err=True)
        system.load_history(tuple_count)
        system.optimize_for_reads()
        size = system.get_history_bytes()
        if isinstance(system, QueriedServlet):
            system.load_other_tables(tuple_count)
            system.optimize_for_reads()
        size_file.write_text(str(size))
    return system


def _read_history_size(directory: Path, tuple_count: int) -> str:
    return f"{int((directory / 'history-size').read_text()) / tuple_count:.1f}"


def _time_case(case: Case, systems: Mapping[str, QueriedSystem], repeats: int) -> dict[str, float]:
    """Return the median duration in seconds, by system. Raises `IncorrectResultError` if the results differ."""
    statements = {
        name: case.peer_sql.get(name) or case.sql for name in systems if name in (RGMA, BASELINE, *case.peer_sql)
    }
    durations: dict[str, list[float]] = {name: [] for name in statements}
    for site, host in random.choices(list_keys(), k=_WARM_UP_COUNT + repeats):
        results = {}
        for name, sql in statements.items():
            with ExitStack() as exit_stack:
                if case.has_concurrent_inserts and isinstance(system := systems[name], QueriedServlet):
                    exit_stack.enter_context(system.insert_concurrently())
                    time.sleep(_PAUSE_SECONDS * random.uniform(1, 2))
                seconds, results[name] = systems[name].time_query(sql.format(site=site, host=host), case.query_type)
            durations[name].append(seconds)
        for rows in results.values():
            check_count(len(rows), len(results[RGMA]))
            if case.is_deterministic:
                check_rows(_drop_timestamps(rows, results[RGMA]), _drop_timestamps(results[RGMA], results[RGMA]))
    return {name: statistics.median(values[_WARM_UP_COUNT:]) for name, values in durations.items()}


def _drop_timestamps(rows: Sequence[ResultRow], reference: Sequence[ResultRow]) -> list[ResultRow]:
    """Drop the columns that are timestamps in `reference`, because each system has its own format for them."""
    indices = [index for index, value in enumerate(reference[0]) if isinstance(value, str | int | float)]
    return [[row[index] for index in indices] for row in rows]


def _format_row(case_name: str, systems: Mapping[str, QueriedSystem], durations: Mapping[str, float]) -> str:
    cells = dict.fromkeys(systems, "")
    for name, seconds in durations.items():
        ratio, target = seconds / durations[RGMA], CASES[case_name].targets.get(name)
        cells[name] = f"{seconds * 1000:,.1f} ms" + (f", {ratio:.2f}x" if name != RGMA else "")
        if target:
            cells[name] += f" ({'meets' if ratio >= target else 'MISSES'} {target:.2g}x)"
    return f"| {case_name} | {' | '.join(cells.values())} |"


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.queries")
