"""The `export` and `import` commands."""

from pathlib import Path

import click

import rgma
from rgma_cli.messages import format_count, print_message
from rgma_cli.options import Duration, with_grid
lazy from rgma_cli import parquet


@click.command("export")
@click.argument("table")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--since", metavar="WHEN", help="Start: a duration before now, such as 7d, or an ISO 8601 time.")
@click.option("--until", metavar="WHEN", help="End (exclusive), in the same format as --since.")
@with_grid
def export_history(grid: rgma.Grid, table: str, file: Path, since: str | None, until: str | None) -> None:
    """Write a table's history to a new Parquet file.

    \b
    Example:
      rgma export cpu cpu-2026.parquet --since 2026-01-01 --until 2027-01-01
    """
    print_message(f"wrote {format_count(parquet.export_table(grid, table, file, since, until), 'tuple')} to {file}")


@click.command("import")
@click.argument("table")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--keep-for", type=Duration(), help="Retention from now, overriding the table's. Default: unlimited.")
@with_grid
def import_history(grid: rgma.Grid, table: str, file: Path, keep_for: float | None) -> None:
    """Import an exported file into a table's history. Repeating an import stores no duplicates.

    \b
    Example:
      rgma import cpu cpu-2026.parquet --keep-for 30d
    """
    added_count, total_count = parquet.import_rows(grid, table, file, keep_for)
    print_message(f"the file has {format_count(total_count, 'tuple')}, of which {added_count:,} were new to {table}")
