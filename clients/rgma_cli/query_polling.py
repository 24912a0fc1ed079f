"""Reruns a query at an interval. A terminal shows a live table; other outputs get each result that has changed."""

import heapq
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

import click
lazy from rich.live import Live
lazy from rich.text import Text

import rgma
from rgma.durations import format_duration
from rgma.error_codes import ErrorCode
from rgma_cli.exit_codes import format_error
from rgma_cli.messages import escape_text, format_count, print_message
from rgma_cli.output import WRITERS, Rows, TableWriter, format_warnings, print_rows
from rgma_cli.pipes import check_pipe_open
from rgma_servlet.sql.scanner import Scanner

DEFAULT_INTERVAL_SECONDS = 2.0
_MIN_INTERVAL_SECONDS = 0.1


class _Snapshot(NamedTuple):
    columns: list[str]
    rows: Rows
    row_count: int
    warnings: list[str]
    query_time: datetime
    # The temporary error that prevented a refresh, if any.
    error_message: str | None = None


class QueryPoller:
    """Displays the result of `sql` every `interval` seconds."""

    def __init__(self, sql: str, format_name: str, interval: float) -> None:
        self._sql = sql
        self._format_name = format_name
        self._interval = max(interval, _MIN_INTERVAL_SECONDS)
        self._is_live = format_name == "table" and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._is_ordered = "ORDER" in map(str.upper, Scanner(sql).tokens)

    def run(self, first_result: rgma.Result, rerun_query: Callable[[], rgma.Result]) -> None:
        """Poll until Ctrl-C, a closed pipe or a permanent error."""
        snapshots = self._poll_snapshots(first_result, rerun_query)
        if self._is_live:
            self._draw_live_table(snapshots)
        else:
            self._print_changes(first_result.columns, snapshots)

    def _poll_snapshots(self, first_result: rgma.Result, rerun_query: Callable[[], rgma.Result]) -> Iterator[_Snapshot]:
        snapshot = self._build_snapshot(first_result)
        while True:
            terminal_size = shutil.get_terminal_size()
            yield snapshot
            self._wait_for_interval(terminal_size)
            try:
                snapshot = self._build_snapshot(rerun_query())
            except rgma.TemporaryError as error:
                snapshot = snapshot._replace(error_message=format_error(error))

    def _wait_for_interval(self, terminal_size: os.terminal_size) -> None:
        """Sleep for the interval, or until the terminal of a live table is resized."""
        deadline = time.monotonic() + self._interval
        while (remaining_seconds := deadline - time.monotonic()) > 0 and not (
            self._is_live and shutil.get_terminal_size() != terminal_size
        ):
            time.sleep(min(remaining_seconds, _MIN_INTERVAL_SECONDS))
            check_pipe_open()

    def _build_snapshot(self, result: rgma.Result) -> _Snapshot:
        max_rows = shutil.get_terminal_size().lines if self._is_live else len(result)
        # Sort unordered results, so that rows keep their positions between refreshes.
        rows = list(islice(result, max_rows)) if self._is_ordered else heapq.nsmallest(max_rows, result, _get_sort_key)
        return _Snapshot(result.columns, rows, len(result), format_warnings(result), datetime.now(UTC))

    def _draw_live_table(self, snapshots: Iterator[_Snapshot]) -> None:
        with Live(screen=True, auto_refresh=False) as live:
            for snapshot in snapshots:
                lines = self._format_screen(snapshot, live.console.height)
                texts = [Text(line, style) for line, style in lines]
                live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(texts), refresh=True)

    def _format_screen(self, snapshot: _Snapshot, height: int) -> list[tuple[str, str]]:
        """Return the text and style of each line."""
        row_summary = format_count(snapshot.row_count, "row")
        summary = f"{row_summary} at {snapshot.query_time:%H:%M:%S} UTC, every {format_duration(self._interval)}"
        lines = [(escape_text(" ".join(self._sql.split())), "cyan"), (f"{summary}; Ctrl-C ends it", "dim")]
        if snapshot.error_message:
            lines.append((f"Out of date: {escape_text(snapshot.error_message)}", "bold red"))
        lines += [(escape_text(warning), "yellow") for warning in snapshot.warnings]

        available_lines = height - len(lines) - 3  # A blank line, the column names and the separator.
        has_space = len(snapshot.rows) == snapshot.row_count <= available_lines
        rows = snapshot.rows if has_space else snapshot.rows[: max(available_lines - 1, 0)]
        table = TableWriter(snapshot.columns)
        body = table.format_body(rows).splitlines()
        names, separator = table.format_header()
        lines += [("", ""), (names.rstrip(), "bold"), (separator.rstrip(), "dim"), *((line, "") for line in body)]
        if len(rows) < snapshot.row_count:
            lines.append((f"and {snapshot.row_count - len(rows):,} more", "dim"))
        return lines

    def _print_changes(self, columns: list[str], snapshots: Iterator[_Snapshot]) -> None:
        # Machine-readable formats have one header. The table format repeats it for each result.
        writer = None if self._format_name == "table" else WRITERS[self._format_name](columns)
        printed_content, printed_messages = None, set[str]()
        for snapshot in snapshots:
            messages = list(snapshot.warnings)
            if snapshot.error_message:
                messages.append(f"{snapshot.error_message}; retrying")
            for message in messages:
                if message not in printed_messages:
                    print_message(message)
            printed_messages = set(messages)
            if writer and snapshot.columns != columns:
                raise rgma.PermanentError(
                    ErrorCode.COLUMNS_CHANGED, "the result's columns have changed; rerun the command"
                )
            # Compare as text, because NaN is not equal to itself.
            if (content := repr(snapshot.rows)) == printed_content:
                continue
            printed_content = content
            if writer:
                writer.write(snapshot.rows)
            else:
                print_rows(snapshot.columns, snapshot.rows, "table")
                click.echo()


def _get_sort_key(row: Sequence[Any]) -> list[tuple[bool, Any]]:
    return [(value is None, repr(value) if isinstance(value, list | dict) else value) for value in row]
