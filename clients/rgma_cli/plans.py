"""Detects EXPLAIN statements, and prints their results in a readable layout."""

import re
from itertools import groupby
from typing import Any

import click

from rgma import Result
from rgma_cli.messages import escape_text
from rgma_cli.output import print_result, print_rows

_EXPLAIN = re.compile(r"(?:\s|--[^\n]*+)*+EXPLAIN\b(?:\s+(LATEST|HISTORY|CONTINUOUS)\b)?", re.IGNORECASE)


def to_continuous_explain(sql: str) -> str | None:
    """Return `sql` as EXPLAIN CONTINUOUS; unchanged if it names a query type; or None if it is not an EXPLAIN."""
    if not (match := _EXPLAIN.match(sql)):
        return None
    return sql if match[1] else f"EXPLAIN CONTINUOUS {sql[match.end() :]}"


def print_statement_result(sql: str, result: Result, format_name: str) -> None:
    if format_name != "table" or not _EXPLAIN.match(sql):
        print_result(result, format_name)
    elif not len(result):
        click.echo("No site is queried.")
    else:
        for index, (table, sources) in enumerate(groupby(result, lambda row: row.table)):
            click.secho(("\n" if index else "") + f"Table {escape_text(table)}", bold=True, fg="cyan")
            _print_sources(list(sources))


def _print_sources(sources: list[Any]) -> None:
    """Print a table of `sources`, then each distinct SQL text once, because it is long and usually shared."""
    rows = [
        (_format_source_name(source), "chosen" if source.chosen else "skipped", source.reason) for source in sources
    ]
    print_rows(("source", "decision", "reason"), rows, "table")
    for sql in dict.fromkeys(source.runs for source in sources if source.runs):
        names = ", ".join(dict.fromkeys(_format_source_name(source) for source in sources if source.runs == sql))
        click.echo(f"\nRuns at {escape_text(names)}:\n  {escape_text(sql)}")


def _format_source_name(source: Any) -> str:
    return f"{source.site} (archiver {source.archiver})" if source.archiver else str(source.site)
