"""Executes the shell's input: SQL statements and backslash commands."""

import difflib
import time
from collections.abc import Callable
from functools import partial
from os.path import expanduser
from typing import NamedTuple

import click

import rgma
from rgma.durations import to_seconds
from rgma.error_codes import ErrorCode
from rgma_cli.messages import format_count
from rgma_cli.output import WRITERS, print_rows
from rgma_cli.plans import print_statement_result, to_continuous_explain
from rgma_cli.query_polling import DEFAULT_INTERVAL_SECONDS, QueryPoller
from rgma_cli.scripts import read_script, run_script
from rgma_cli.stream_output import print_stream
from rgma_servlet.sql.scanner import Scanner

_QUERY_KEYWORDS = frozenset(["SELECT", "WITH", "FROM", "VALUES", "(", "EXPLAIN"])
_READ_ONLY_KEYWORDS = _QUERY_KEYWORDS | {"SHOW", "DESCRIBE"}
# Commands that users of other SQL shells expect.
_COMMAND_ALIASES = {"help": "\\?", "\\h": "\\?", "\\help": "\\?", "\\quit": "\\q", "quit": "\\q", "exit": "\\q"}


def _split_input(text: str) -> tuple[list[str], str]:
    """Return the leading backslash commands, one per line, and the SQL after them. Pasted text may contain both."""
    if aliased_command := _COMMAND_ALIASES.get(text.strip().removesuffix(";").lower()):
        return [aliased_command], ""
    commands = []
    while (text := text.lstrip()).startswith("\\"):
        line, _, text = text.partition("\n")
        commands.append(line.rstrip().removesuffix(";"))
    return commands, text


def is_complete(text: str) -> bool:
    _, script = _split_input(text)
    tokens = Scanner(script).tokens[:-1]
    # A quote is a separate token only if it is unclosed.
    return not tokens or (tokens[-1] == ";" and "'" not in tokens and '"' not in tokens)


def _create_command_error(reason: str) -> rgma.PermanentError:
    return rgma.PermanentError(ErrorCode.BAD_COMMAND, reason)


def _print_status(text: str) -> None:
    click.secho(text, dim=True, err=True)


class ShellSession:
    def __init__(self, grid: rgma.Grid, no_retry_grid: rgma.Grid, format_name: str) -> None:
        self._grid = grid
        self._no_retry_grid = no_retry_grid
        self._format_name = format_name
        self._query_type = "history"
        self._since: str | None = None
        self._is_timing = False
        self._last_query: str | None = None

    @property
    def prompt(self) -> str:
        return f"{self._query_type}{f' since {self._since}' if self._since else ''}> "

    def run(self, text: str) -> None:
        """Run the commands and statements in `text`. Raises EOFError if the user exits the shell."""
        commands, script = _split_input(text)
        for line in commands:
            self._run_command(line)
        run_script(script, self._run_statement)

    def _run_command(self, line: str) -> None:
        name = line.split()[0]
        argument = line.removeprefix(name).strip()
        if name not in COMMANDS:
            close_matches = difflib.get_close_matches(name, COMMANDS, 1, 0.7)
            hint = f"did you mean {close_matches[0]}?" if close_matches else "\\? lists them"
            raise _create_command_error(f"there is no command {name}; {hint}")
        command = COMMANDS[name]
        if command.argument:
            command.run(self, argument)
        elif argument:
            raise _create_command_error(f"{name} takes no argument")
        else:
            command.run(self)

    def set_query_type(self, query_type: str) -> None:
        self._query_type = query_type

    def set_since(self, start_time: str) -> None:
        if start_time:
            self._grid.history("SELECT 1", since=start_time)  # The servlet validates the time.
        self._since = start_time or None

    def set_format(self, name: str) -> None:
        if name not in WRITERS:
            raise _create_command_error(f"the formats are {', '.join(WRITERS)}")
        self._format_name = name

    def toggle_expanded(self) -> None:
        self._format_name = "table" if self._format_name == "expanded" else "expanded"
        _print_status(f"The format is {self._format_name}.")

    def set_timing(self, state: str) -> None:
        if state not in ("on", "off", ""):
            raise _create_command_error("\\timing takes on or off")
        self._is_timing = state == "on" if state else not self._is_timing
        _print_status(f"Timing is {'on' if self._is_timing else 'off'}.")

    def describe_table(self, table: str = "") -> None:
        self._run_statement(f"DESCRIBE {table}" if table else "SHOW TABLES")

    def run_file(self, path: str) -> None:
        if not path:
            raise _create_command_error("\\i takes the name of a file")
        try:
            with open(expanduser(path), "rb") as file:
                script = read_script(file)
        except OSError as error:
            raise _create_command_error(f"{path}: {error.strerror}") from None
        run_script(script, self._run_statement)

    def watch_last_query(self, interval: str) -> None:
        if self._query_type == "continuous" or (sql := self._last_query) is None:
            raise _create_command_error("\\watch repeats a latest or history query; run one first")
        poller = QueryPoller(sql, self._format_name, to_seconds(interval or DEFAULT_INTERVAL_SECONDS, "the interval"))
        poller.run(self._execute_query(self._grid, sql), lambda: self._execute_query(self._no_retry_grid, sql))

    def show_help(self) -> None:
        rows = [(f"{name} {command.argument}", command.description) for name, command in COMMANDS.items()]
        print_rows(("command", "description"), rows, "table")
        click.echo("\nSQL ends with a semicolon. Tab completes, Up and Ctrl-R recall, and Ctrl-C ends a query.")

    def exit_shell(self) -> None:
        raise EOFError

    def _run_statement(self, sql: str) -> None:
        start_time, keyword = time.perf_counter(), Scanner(sql).peek().upper()
        if keyword not in _QUERY_KEYWORDS:
            result = self._execute_statement(sql, keyword)
        elif self._query_type != "continuous":
            result = self._execute_query(self._grid, sql)
            self._last_query = sql
        elif explain_statement := to_continuous_explain(sql):
            result = self._grid.execute(explain_statement)
        else:
            with self._grid.continuous(sql, since=self._since) as consumer:
                print_stream(consumer, self._format_name)
            return
        elapsed = time.perf_counter() - start_time
        print_statement_result(sql, result, self._format_name)
        if not result.columns:
            _print_status("Done.")
        elif keyword in _READ_ONLY_KEYWORDS and keyword != "EXPLAIN":
            _print_status(f"({format_count(len(result), 'row')})")
        if self._is_timing:
            _print_status(f"Time: {elapsed * 1000:,.1f} ms")

    def _execute_statement(self, sql: str, keyword: str) -> rgma.Result:
        try:
            return self._grid.execute(sql)
        except KeyboardInterrupt as interrupt:
            if keyword not in _READ_ONLY_KEYWORDS:
                interrupt.add_note(f"the {keyword} may still take effect")
            raise

    def _execute_query(self, grid: rgma.Grid, sql: str) -> rgma.Result:
        return (grid.latest if self._query_type == "latest" else grid.history)(sql, since=self._since)


class ShellCommand(NamedTuple):
    argument: str
    description: str
    run: Callable[..., None]


COMMANDS = {
    "\\latest": ShellCommand(
        "", "query each key's current tuple", partial(ShellSession.set_query_type, query_type="latest")
    ),
    "\\history": ShellCommand(
        "", "query every retained tuple", partial(ShellSession.set_query_type, query_type="history")
    ),
    "\\continuous": ShellCommand(
        "", "stream tuples as they arrive", partial(ShellSession.set_query_type, query_type="continuous")
    ),
    "\\since": ShellCommand(
        "[WHEN]", "set the start of queries, such as 10m; omit WHEN to clear it", ShellSession.set_since
    ),
    "\\watch": ShellCommand("[INTERVAL]", "rerun the last query and refresh its result", ShellSession.watch_last_query),
    "\\d": ShellCommand("[TABLE]", "list the tables, or a table's columns", ShellSession.describe_table),
    "\\dt": ShellCommand("", "list the tables", ShellSession.describe_table),
    "\\format": ShellCommand("NAME", f"print rows as {', '.join(WRITERS)}", ShellSession.set_format),
    "\\x": ShellCommand("", "switch between a table and a line for each value", ShellSession.toggle_expanded),
    "\\timing": ShellCommand("[on|off]", "show the time to each result's first row", ShellSession.set_timing),
    "\\i": ShellCommand("FILE", "run the SQL in a file", ShellSession.run_file),
    "\\?": ShellCommand("", "show this list", ShellSession.show_help),
    "\\q": ShellCommand("", "exit, as Ctrl-D does", ShellSession.exit_shell),
}
