from pathlib import Path

import click
from rich.filesize import decimal

import rgma
from rgma_cli.messages import escape_text
from rgma_cli.options import with_grid


@click.command("backup")
@click.argument("file", type=Path)
@with_grid
def create_backup(grid: rgma.Grid, file: Path) -> None:
    """Back up a running servlet into FILE.

    Requires the admin role. The file contains the token signing key, so keep it private.

    \b
    Example:
      rgma backup site.rgma
    """
    size_bytes = grid.backup(file)
    click.echo(f"Backed up to {escape_text(str(file))} ({decimal(size_bytes)})")
