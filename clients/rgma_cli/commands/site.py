import click

import rgma
from rgma_cli.messages import print_message
from rgma_cli.options import add_format_option, with_grid
from rgma_cli.output import print_records

_COLUMNS = ("name", "state", "registry", "silence", "producers", "id", "url")


@click.group("site")
def site_group() -> None:
    """List the grid's sites, and retire a decommissioned site.

    \b
    Examples:
      rgma site list
      rgma site retire DESY
    """


@site_group.command("list")
@add_format_option()
@with_grid
def list_sites(grid: rgma.Grid, format_name: str) -> None:
    """List the sites, with the seconds since each site's last heartbeat. Requires the monitor role.

    \b
    Example:
      rgma site list --format csv
    """
    sites = [
        site_status | {"silence": site_status["silence"] and round(site_status["silence"], 1)}
        for site_status in grid.sites()
    ]
    print_records(_COLUMNS, sites, format_name)


@site_group.command("retire")
@click.argument("name")
@click.option("--undo", is_flag=True, help="Return a retired site to service.")
@with_grid
def retire_site(grid: rgma.Grid, name: str, undo: bool) -> None:
    """Exclude a site, specified by name or id, from queries and streams. Requires the admin role.

    \b
    Example:
      rgma site retire DESY --undo
    """
    grid.retire_site(name, retired=not undo)
    print_message(
        f"site {name} is in service" if undo else f"site {name} is retired and no longer queried; --undo reverts this"
    )
