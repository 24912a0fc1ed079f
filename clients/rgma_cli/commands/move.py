import os
from pathlib import Path

import click

from rgma_cli.messages import escape_text
lazy from rgma_servlet.cluster import migration
lazy from rgma_servlet.common.settings import Settings


@click.command("move")
@click.option("--in/--out", "into_cluster", required=True, default=None, help="Move into the cluster, or out of it.")
@click.option("--config", metavar="FILE", type=Path, help="The TOML settings file, as for `rgma serve`.")
@click.option("--data", metavar="DIR", help="The source data directory, or with --out a new one.")
@click.option("--name", metavar="SITE", help="The site name.")
@click.option("--log", metavar="URLS", help="The JetStream cluster.")
@click.option("--database", metavar="URL", help="The PostgreSQL database.")
@click.option("--registry", metavar="URLS", help="The registry, if the site uses one.")
def move_site(into_cluster: bool, config: Path | None, **options: str | None) -> None:
    """Move a stopped site's data from its data directory into a cluster, or back.

    Pass the settings that the site's servlets use in the cluster. Tokens, producers and cursors remain valid. If a
    move fails, the source data is unchanged, and the same command restarts the move.

    \b
    Example:
      rgma move --in --data /var/lib/rgma --name RAL --log nats://a,nats://b,nats://c --database postgresql://db/rgma
    """
    os.umask(0o077)
    settings = Settings.load(config, options)
    if not settings.log:
        raise click.UsageError("specify the cluster with --log and --database")
    name, data_directory = escape_text(settings.name), escape_text(str(settings.data))
    if into_cluster:
        migration.move_into_cluster(settings)
        click.echo(f"Moved {name} into the cluster. Serve it with the same --name, --log and --database.")
    else:
        migration.move_out_of_cluster(settings)
        click.echo(f"Moved {name} into {data_directory}. Serve it without --log, and with --database or --registry.")
