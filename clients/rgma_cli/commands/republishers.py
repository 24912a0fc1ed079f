"""The `archiver`, `rollup` and `watch` command groups, which share all subcommands except `create`."""

from collections.abc import Callable
from typing import Any

import click
import msgspec

import rgma
from rgma.republishers import Republisher
from rgma_cli.messages import format_count, print_message
from rgma_cli.options import Duration, add_format_option, with_grid
from rgma_cli.output import print_records

_LIST_COLUMNS = ("name", "site", "state", "lag", "lag_records", "unreachable", "sql", "last_error")
_LIST_HELP = "List each one's site, state, lag in seconds, unreachable sites and last error."
_ACTION_HELP = {
    "pause": "Pause processing. The source table's log is retained until it resumes.",
    "resume": "Resume processing after a pause.",
    "flush": "Wait until it has processed all published tuples.",
    "drop": "Delete it and all data that it stores in the servlet.",
}

_store_option = click.option("--store", metavar="NAME", help="A PostgreSQL store in the servlet's config.")


def _define_create_command(group: click.Group) -> Callable[[Callable[..., None]], click.Command]:
    def register_command(callback: Callable[..., None]) -> click.Command:
        replace_option = click.option("--replace", is_flag=True, help="Replace an existing definition of this name.")
        return group.command("create")(click.argument("name")(click.argument("select")(replace_option(callback))))

    return register_command


def _drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _add_unreachable_sites(status: dict[str, Any]) -> dict[str, Any]:
    """Add the `unreachable` column to `status`, because state and lag do not reflect a source site that is down."""
    sites = [source["site"] for source in status.get("sources") or () if not source["reachable"]]
    return {"dropped_tuples": None} | status | {"unreachable": ", ".join(sites) or None}


def _add_common_commands(
    group: click.Group,
    example_name: str,
    get_republisher: Callable[[rgma.Grid, str], Republisher],
    list_statuses: Callable[[rgma.Grid], list[dict[str, Any]]],
) -> None:
    def format_help(summary: str, arguments: str) -> str:
        return f"{summary}\n\n\b\nExample:\n  rgma {group.name} {arguments}"

    @group.command("list", help=format_help(_LIST_HELP, "list --format csv"))
    @add_format_option()
    @with_grid
    def list_republishers(grid: rgma.Grid, format_name: str) -> None:
        columns = (*_LIST_COLUMNS, "dropped_tuples") if group.name == "rollup" else _LIST_COLUMNS
        print_records(columns, map(_add_unreachable_sites, list_statuses(grid)), format_name)

    def add_action(action: str) -> None:
        @group.command(action, help=format_help(_ACTION_HELP[action], f"{action} {example_name}"))
        @click.argument("name")
        @with_grid
        def run_action(grid: rgma.Grid, name: str) -> None:
            republisher = get_republisher(grid, name)
            republisher.status()  # Raises for an unknown name, which `drop` alone would ignore.
            getattr(republisher, action)()

    for action in _ACTION_HELP:
        add_action(action)


@click.group("archiver")
def archiver_group() -> None:
    """Archive a table's tuples with a longer retention, or in PostgreSQL.

    \b
    Example:
      rgma archiver create keep "SELECT * FROM cpu" --retention 365d
    """


@_define_create_command(archiver_group)
@click.option("--kind", type=click.Choice(["history", "latest", "stream"]), help="Default: history.")
@click.option("--query", type=click.Choice(["continuous", "history", "latest"]), help="Default: continuous.")
@click.option("--interval", type=Duration(), help="Time between copies of a history or latest result. Default: once.")
@click.option("--retention", type=Duration(), help="Default: unlimited.")
@click.option("--cleanup", metavar="CONDITION", help="Delete archived tuples that match this condition.")
@click.option("--cleanup-interval", type=Duration(), help="Default: 1m.")
@_store_option
@with_grid
def create_archiver(grid: rgma.Grid, name: str, select: str, **options: Any) -> None:
    """Create an archiver of SELECT * FROM a table [WHERE ...].

    \b
    Example:
      rgma archiver create keep "SELECT * FROM cpu" --store warehouse
    """
    grid.archiver(name, select, **_drop_unset_options(options))


@archiver_group.command("set-aside")
@click.argument("name")
@click.option("--retry", is_flag=True, help="First retry writing the rows to the store.")
@add_format_option()
@with_grid
def list_dead_letters(grid: rgma.Grid, name: str, retry: bool, format_name: str) -> None:
    """List the dead-letter rows: those that the archiver's store rejected.

    \b
    Example:
      rgma archiver set-aside keep --retry
    """
    if retry:
        print_message(f"{format_count(grid.archiver(name).retry(), 'row')} stored")
    rows = [row | {"values": msgspec.json.encode(row["values"]).decode()} for row in grid.archiver(name).set_aside()]
    print_records(("reason", "values"), rows, format_name)


@click.group("rollup")
def rollup_group() -> None:
    """Maintain a table of aggregates by time window.

    \b
    Example:
      rgma rollup create cpu1m "SELECT host, avg(value) AS mean FROM cpu GROUP BY host" --period 1m
    """


@_define_create_command(rollup_group)
@click.option("--period", type=Duration(), required=True, help="The length of a window.")
@click.option("--max-elements", type=int, metavar="N", help="Write early above N open (window, group) pairs.")
@click.option("--idle-flush", type=Duration(), help="Write open windows after this long without input. Default: 1s.")
@click.option("--history-retention", type=Duration(), help="Retention of the output table. Default: unlimited.")
@_store_option
@with_grid
def create_rollup(grid: rgma.Grid, name: str, select: str, **options: Any) -> None:
    """Create a roll-up and its table.

    \b
    Example:
      rgma rollup create cpu1h "SELECT host, max(value) AS peak FROM cpu GROUP BY host" --period 1h
    """
    grid.rollup(name, select, **_drop_unset_options(options))


@rollup_group.command("restate")
@click.argument("name")
@click.option("--since", metavar="WHEN", required=True, help="Start: a duration before now, or an ISO 8601 time.")
@click.option("--until", metavar="WHEN", default="0s", help="End, in the same format. Default: now.")
@with_grid
def restate_rollup(grid: rgma.Grid, name: str, since: str, until: str) -> None:
    """Recompute a roll-up's windows from history.

    \b
    Example:
      rgma rollup restate cpu1m --since 2d
    """
    window_count, warnings = grid.rollup(name).restate(since, until)
    for warning in warnings:
        print_message(f"warning: {warning}")
    print_message(f"restated {format_count(window_count, 'window')}")


@click.group("watch")
def watch_group() -> None:
    """Publish an event when a key starts matching, stops matching or becomes stale.

    \b
    Example:
      rgma watch create overload "SELECT * FROM cpu WHERE value > 4" --hold 1m --stale-after 5m
    """


@_define_create_command(watch_group)
@click.option("--hold", type=Duration(), help="How long a key must match before its enter event. Default: 0s.")
@click.option("--stale-after", type=Duration(), help="Time without tuples after which a key is stale. Default: never.")
@with_grid
def create_watch(grid: rgma.Grid, name: str, select: str, **options: Any) -> None:
    """Create a watch and its table.

    \b
    Example:
      rgma watch create overload "SELECT * FROM cpu WHERE value > 4" --hold 1m
    """
    grid.watch(name, select, **_drop_unset_options(options))


_add_common_commands(archiver_group, "keep", rgma.Grid.archiver, rgma.Grid.archivers)
_add_common_commands(rollup_group, "cpu1m", rgma.Grid.rollup, rgma.Grid.rollups)
_add_common_commands(watch_group, "overload", rgma.Grid.watch, rgma.Grid.watches)
