"""Entry point of `python -m benchmarks`."""

import fnmatch
import gc
from collections.abc import Iterator, Sequence

import click

from benchmarks.dataset import generate_rows
from benchmarks.report import Report
from benchmarks.result_checks import IncorrectResultError
from benchmarks.systems import DRIVERS, NotInstalledError, load_system
from benchmarks.systems.base import System
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.base import RunConfig
from benchmarks.workloads.reads import preload_system

POSITIVE_INTEGER = click.IntRange(min=1)


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option("-s", "--system", "systems", type=click.Choice(list(DRIVERS)), multiple=True, help="Repeatable.")
@click.option(
    "-w", "--workload", "patterns", multiple=True, help=f"Repeatable, and * is a wildcard: {', '.join(WORKLOADS)}."
)
@click.option("--tuples", type=POSITIVE_INTEGER, default=2_000_000, help="Tuples to insert; slow cases use fewer.")
@click.option("--seconds", type=click.FloatRange(min=0.1), default=3.0, help="Time limit of an insert run.")
@click.option("--memory-tuples", type=POSITIVE_INTEGER, default=20_000_000, help="Tuple count for memory and large-*.")
@click.option("--large", is_flag=True, help="Also run large-*, which are skipped by default.")
@click.option("--repeats", type=POSITIVE_INTEGER, default=5, help="Timed runs of each read; the median is reported.")
def main(
    systems: Sequence[str],
    patterns: Sequence[str],
    tuples: int,
    seconds: float,
    memory_tuples: int,
    large: bool,
    repeats: int,
) -> None:
    """Time R-GMA and its peers on the same tuples. By default, every system runs every workload it can.

    Servers run one at a time on loopback, with their data under TMPDIR. A wrong result fails the run; a
    missed target does not.

    \b
    Example:
        python -m benchmarks -s rgma -s postgresql -w insert-1000 -w group-by
        python -m benchmarks -w 'insert-*' -w 'shape-*'
    """
    default_workloads = [name for name, workload in WORKLOADS.items() if not workload.is_large]
    workloads = _select_workloads([*(patterns or default_workloads), *(["large-*"] if large else [])])
    config = RunConfig(generate_rows(tuples), repeats, memory_tuples, seconds)
    gc.freeze()  # Keep full collections from scanning the input during timed sections.
    report = Report()
    drivers = dict(_load_installed_systems(systems or list(DRIVERS), report))
    try:
        for group in _group_by_server(workloads):
            for name, driver in drivers.items():
                supported_workloads = [
                    workload for workload in group if issubclass(driver, WORKLOADS[workload].required_interface)
                ]
                if supported_workloads:
                    _run_workloads(supported_workloads, name, driver, config, report)
    except IncorrectResultError as error:
        raise click.ClickException(f"incorrect result from {name}: {error}") from error
    finally:
        click.echo(report)  # Print the completed measurements even after a failure.


def _select_workloads(patterns: Sequence[str]) -> list[str]:
    """Return the workloads that match `patterns`, plus their baseline workloads, in the order of `WORKLOADS`."""
    selected = set()
    for pattern in patterns:
        if not (matches := fnmatch.filter(WORKLOADS, pattern)):
            raise click.BadParameter(f"{pattern} matches none of {', '.join(WORKLOADS)}", param_hint="--workload")
        selected.update(matches)
    selected |= {target[0] for name in selected if (target := WORKLOADS[name].baseline_target)}
    return [name for name in WORKLOADS if name in selected]


def _load_installed_systems(names: Sequence[str], report: Report) -> Iterator[tuple[str, type[System]]]:
    for name in names:
        try:
            yield name, load_system(name)
        except NotInstalledError as error:
            report.add_skipped(name, str(error))


def _group_by_server(workloads: Sequence[str]) -> list[list[str]]:
    """Group `workloads` by server.

    Each write workload gets its own; read workloads share one, because loading it is slow.
    """
    read_workloads = [name for name in workloads if WORKLOADS[name].is_read_only]
    read_groups = (
        [name for name in read_workloads if WORKLOADS[name].is_large == is_large] for is_large in (False, True)
    )
    return [*([name] for name in workloads if name not in read_workloads), *read_groups]


def _run_workloads(workloads: list[str], name: str, driver: type[System], config: RunConfig, report: Report) -> None:
    config = config.expand_rows() if WORKLOADS[workloads[0]].is_large else config
    with driver.run_temporary() as system:
        report.add_system(name, system)
        if WORKLOADS[workloads[0]].is_read_only:
            preload_system(system, config)
        for workload in workloads:
            for measurement in WORKLOADS[workload].measure(system, config):
                report.add_measurement(workload, name, measurement)
                click.echo(f"{workload}, {name}: {measurement}", err=True)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
