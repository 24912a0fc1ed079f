from typing import Any

import click

import rgma
from rgma.error_codes import ErrorCode
from rgma_cli.messages import print_message
from rgma_cli.options import add_format_option, with_grid
from rgma_cli.output import print_records
from rgma_servlet.auth.principal import ADMIN

_COLUMNS = ("name", "id", "owner", "state", "lag", "lag_records", "query")


@click.group("consumer")
def consumer_group() -> None:
    """List and drop a servlet's consumers.

    \b
    Example:
      rgma consumer drop alarms
    """


@consumer_group.command("list")
@add_format_option()
@with_grid
def list_consumers(grid: rgma.Grid, format_name: str) -> None:
    """List your consumers, with their lag in seconds. The monitor role lists all users' consumers.

    \b
    Example:
      rgma consumer list --format csv
    """
    print_records(_COLUMNS, grid.status()["consumers"], format_name)


@consumer_group.command("drop")
@click.argument("name_or_id")
@with_grid
def drop_consumer(grid: rgma.Grid, name_or_id: str) -> None:
    """Delete a consumer and its position, so that it no longer prevents log trimming.

    An administrator can drop any user's consumer by its id.

    \b
    Example:
      rgma consumer drop alarms
    """
    # The servlet ignores an unknown name so that retries are idempotent. Here it is more likely a typing error.
    principal = grid.caller()
    if not any(
        _matches_consumer(consumer_status, name_or_id, principal) for consumer_status in grid.status()["consumers"]
    ):
        reason = f"{principal['name']} has no consumer {name_or_id} at this servlet; see `rgma consumer list`"
        raise rgma.PermanentError(ErrorCode.UNKNOWN_CONSUMER, reason)
    grid.drop_consumer(name_or_id)
    print_message(f"dropped consumer {name_or_id}")


def _matches_consumer(consumer_status: dict[str, Any], name_or_id: str, principal: dict[str, Any]) -> bool:
    if consumer_status["owner"] == principal["name"]:
        return name_or_id in (consumer_status["name"], consumer_status["id"])
    return ADMIN in principal["roles"] and name_or_id == consumer_status["id"]
