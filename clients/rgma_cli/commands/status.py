from datetime import timedelta
from typing import Any

import click
import msgspec
from rich.filesize import decimal

import rgma
from rgma.error_codes import ErrorCode
from rgma_cli.messages import escape_json, escape_text, format_count
from rgma_cli.options import add_format_option, with_grid
from rgma_cli.output import TableWriter

# A site may have thousands of producers and consumers.
_MAX_SECTION_ROWS = 50
_PRODUCER_STATE_ORDER = {"expired": 0, "live": 1}


@click.command("status")
@click.option("--all", "show_all", is_flag=True, help="Also list closed producers, and do not truncate long lists.")
@add_format_option("table", "json")
@with_grid
def show_status(grid: rgma.Grid, show_all: bool, format_name: str) -> None:
    """Show a servlet's problems, tables, republishers, producers and consumers, and the sites of its grid.

    \b
    Example:
      rgma status --format json
    """
    report = grid.status()
    report["sites"] = _fetch_visible_sites(grid)
    if format_name == "json":
        click.echo(escape_json(msgspec.json.format(msgspec.json.encode(report))))
        return
    problems = report["problems"]
    health = format_count(len(problems), "problem") if problems else "no problems"
    click.echo(
        f"Servlet {escape_text(report['name'])}: R-GMA {escape_text(report['version'])}, "
        f"up {_format_duration(report['uptime'])}, {format_count(report['open_streams'], 'open stream')}, {health}"
    )
    # Not in a table, which would truncate long messages.
    if problems:
        click.secho("\nProblems", bold=True, fg="red")
        for problem in problems:
            click.echo(escape_text(problem["message"]))
    producers = [producer for producer in report["producers"] if show_all or producer["state"] != "closed"]
    producers.sort(key=lambda producer: _PRODUCER_STATE_ORDER.get(producer["state"], 2))
    consumers = sorted(report["consumers"], key=lambda consumer: -(consumer["lag"] or 0))
    sites = report["sites"] if len(report["sites"]) > 1 else []
    republishers = sorted(report["republishers"], key=lambda row: (row["state"] == "running", -(row["lag"] or 0)))
    sections = {
        "Dropped points": [
            {name.replace("_", " "): value for name, value in row.items()} for row in report["dropped_points"]
        ],
        "Sites": list(map(_format_site, sorted(sites, key=lambda site: site["state"] == "live"))),
        "Tables": list(map(_format_table, sorted(report["tables"], key=lambda table: table["name"].lower()))),
        "Archivers, roll-ups and watches": list(map(_format_republisher, republishers)),
        "Producers": list(map(_format_producer, producers)),
        "Consumers": list(map(_format_consumer, consumers)),
        "Clean-ups": list(map(_format_cleanup, report["cleanups"])),
    }
    for title, rows in sections.items():
        if rows:
            _print_section(title, rows, len(rows) if show_all else _MAX_SECTION_ROWS)
    if closed_count := len(report["producers"]) - len(producers):
        click.echo(f"\n--all also lists {format_count(closed_count, 'closed producer')}.")


def _fetch_visible_sites(grid: rgma.Grid) -> list[dict[str, Any]]:
    """Return the grid's sites, or an empty list if the token lacks the monitor role."""
    try:
        return grid.sites()
    except rgma.PermanentError as error:
        if error.code != ErrorCode.FORBIDDEN:
            raise
        return []


def _print_section(title: str, rows: list[dict[str, Any]], max_rows: int) -> None:
    click.secho(f"\n{title}", bold=True, fg="cyan")
    TableWriter(list(rows[0])).write([list(row.values()) for row in rows[:max_rows]])
    if len(rows) > max_rows:
        click.echo(f"and {len(rows) - max_rows:,} more, which --all lists")


def _format_duration(seconds: float) -> str:
    return f"{seconds:.1f}s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _format_republisher(republisher: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": republisher["name"],
        "type": republisher["type"],
        "reads": republisher["table"],
        "state": republisher["state"],
        "vectors behind": republisher["lag_records"],
        "lag": None if republisher["lag"] is None else _format_duration(republisher["lag"]),
        "dead-letter rows": republisher["set_aside"] or 0,
    }


def _format_site(site: dict[str, Any]) -> dict[str, Any]:
    return {
        "site": site["name"],
        "role": "registry" if site["registry"] else "member",
        "state": site["state"],
        "idle for": None if site["silence"] is None else _format_duration(site["silence"]),
        "live producers": site["producers"],
        "url": site["url"],
    }


def _format_table(table: dict[str, Any]) -> dict[str, Any]:
    vector_count = table["log_end"] - table["log_first"]
    return {"table": table["name"], "vectors in log": vector_count, "log size": decimal(table["log_size"])}


def _format_producer(producer: dict[str, Any]) -> dict[str, Any]:
    return {
        "producer": producer["name"] or producer["id"],
        "kind": producer["kind"],
        "state": producer["state"],
        "idle for": _format_duration(producer["silence"]),
        "publishes": producer["declarations"],
    }


def _format_consumer(consumer: dict[str, Any]) -> dict[str, Any]:
    return {
        "consumer": consumer["name"] or consumer["id"],
        "state": consumer["state"],
        "vectors behind": consumer["lag_records"],
        "lag": "gap" if consumer["lag"] is None else _format_duration(consumer["lag"]),
        "query": consumer["query"],
    }


def _format_cleanup(rule: dict[str, Any]) -> dict[str, Any]:
    interval_text = _format_duration(rule["interval"]) if rule["interval"] else "on request"
    row = {"producer": rule["producer"], "table": rule["table"], "every": interval_text, "deletes": rule["predicate"]}
    return row | {"error": rule["error"]}
