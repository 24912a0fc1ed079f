import sys
from typing import BinaryIO

import click

import rgma
from rgma_cli.messages import print_message
from rgma_cli.options import add_format_option, connect_without_retry, with_grid
from rgma_cli.plans import print_statement_result
from rgma_cli.scripts import read_script, run_script
lazy from rgma_cli.shell.prompt import run_shell
lazy from rgma_schemas import standard_tables


@click.command("sql")
@click.argument("statements", required=False)
@click.option("-f", "--file", type=click.File("rb"), metavar="FILE", help="Read the statements from this file.")
@click.option("--standard-tables", is_flag=True, help="First create HostLoad, JobStatus and the other standard tables.")
@add_format_option()
@with_grid
def run_sql(
    grid: rgma.Grid, statements: str | None, file: BinaryIO | None, standard_tables: bool, format_name: str
) -> None:
    """Run SQL statements, separated by semicolons, or open the SQL shell.

    A SELECT is a history query. The first statement that fails ends the run. With no statements it reads standard
    input, and on a terminal it opens a shell with completion, history and all three query types.

    \b
    Examples:
      rgma sql "CREATE TABLE cpu (host TEXT PRIMARY KEY, value DOUBLE)"
      rgma sql "EXPLAIN SELECT host, avg(value) FROM cpu GROUP BY host"
    """
    if statements is not None and file:
        raise click.UsageError("Pass statements or --file, not both.")
    if standard_tables:
        _create_standard_tables(grid)
    if statements is not None:
        _execute_script(grid, statements, format_name)
    elif file:
        _execute_script(grid, read_script(file), format_name)
    elif not standard_tables:
        if sys.stdin.isatty():
            _open_shell(grid, format_name)
        else:
            _execute_script(grid, read_script(sys.stdin.buffer), format_name)


def _create_standard_tables(grid: rgma.Grid) -> None:
    for statement in (tables := standard_tables()).values():
        grid.execute(statement)
    print_message(f"the standard tables exist: {', '.join(tables)}")


def _execute_script(grid: rgma.Grid, script: str, format_name: str) -> None:
    run_script(script, lambda statement: print_statement_result(statement, grid.execute(statement), format_name))


def _open_shell(grid: rgma.Grid, format_name: str) -> None:
    with connect_without_retry() as no_retry_grid:
        run_shell(grid, no_retry_grid, format_name)
