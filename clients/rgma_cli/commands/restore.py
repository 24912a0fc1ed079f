import os
from pathlib import Path

import click

from rgma_cli.messages import escape_text, print_message
lazy from rgma_servlet.common.settings import Settings
lazy from rgma_servlet.maintenance.restore import restore_backup


@click.command("restore")
@click.argument("file", type=Path)
@click.option(
    "--data", metavar="DIR", required=True, help="The data directory to create. It must be empty or not exist."
)
def run_restore(file: Path, data: str) -> None:
    """Create a data directory from the backup in FILE.

    \b
    Example:
      rgma restore site.rgma --data /var/lib/rgma
    """
    os.umask(0o077)
    settings = Settings.load(None, {"data": data})
    restore_result = restore_backup(file, settings.data, print_message)
    click.echo(
        f"Restored the backup of {restore_result.backup_time:%F %T}Z into {escape_text(str(settings.data))}.\n"
        "Start the servlet with its previous settings, which a backup does not contain.\n"
        "The backup may contain revoked tokens and grants, so the servlet accepts only its admin.token.\n"
        "Once it runs, use `rgma access review`, then `rgma access confirm`. A site that catches up from its registry "
        "needs neither.\n"
        "If admin.token was replaced after the backup, remove the restored one before you start the servlet.\n"
        "A consumer that had read past the backup gets a gap error."
    )
    for corruption in restore_result.corruptions:
        print_message(f"{corruption}. This predates the backup; run `rgma check --repair`")
