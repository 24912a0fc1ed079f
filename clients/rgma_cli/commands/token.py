import os
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

import rgma
from rgma_cli.messages import format_count, print_message
from rgma_cli.options import Duration, add_format_option, with_grid
from rgma_cli.output import print_rows
from rgma_servlet.auth.principal import ROLES

_COLUMNS = ("id", "name", "state", "groups", "roles", "created", "expires")


@click.group("token")
def token_group() -> None:
    """Issue, list and revoke tokens. Requires the admin role.

    \b
    Example:
      rgma token create ral-batch --group RAL --out ral.token
    """


@token_group.command("create")
@click.argument("name")
@click.option("--group", "groups", metavar="GROUP", multiple=True, help="A group that grants can name. Repeatable.")
@click.option("--role", "roles", type=click.Choice(ROLES), multiple=True, help="Repeatable. Default: none.")
@click.option("--expires", type=Duration(), default="90d", help="The token's lifetime. Default: 90d.")
@click.option(
    "--out",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the token to this file, with mode 0600.",
)
@with_grid
def create_token(
    grid: rgma.Grid, name: str, groups: tuple[str, ...], roles: tuple[str, ...], expires: float, out: Path | None
) -> None:
    """Issue a token, and print it. The servlet does not store the token.

    \b
    Example:
      rgma token create prometheus --role monitor --expires 365d
    """

    def issue_token() -> str:
        record = grid.create_token(name, groups=groups, roles=roles, expires_in=expires)
        print_message(f"token {record['id']} for {record['name']} expires at {record['expires']:%F %T}Z")
        return str(record["token"])

    if out is None:
        click.echo(issue_token())
        return
    if out.exists() and not out.is_file():
        raise click.BadParameter("must be a regular file.", param_hint="--out")
    # Open the file first, so that a failure issues no token. The rename is atomic, so clients never read a partial
    # token.
    try:
        descriptor, temporary_path = tempfile.mkstemp(dir=out.resolve().parent, prefix=".token-")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(out)) from None
    try:
        with open(descriptor, "w") as file:
            print(issue_token(), file=file, flush=True)
            os.fsync(descriptor)
        os.replace(temporary_path, out.resolve())
    finally:
        Path(temporary_path).unlink(missing_ok=True)


@token_group.command("list")
@add_format_option()
@with_grid
def list_tokens(grid: rgma.Grid, format_name: str) -> None:
    """List the metadata of issued tokens, without their secret values.

    \b
    Example:
      rgma token list --format csv
    """
    print_rows(_COLUMNS, list(map(_format_token_row, grid.tokens())), format_name)


@token_group.command("revoke")
@click.argument("name_or_id")
@with_grid
def revoke_token(grid: rgma.Grid, name_or_id: str) -> None:
    """Revoke all tokens of a name, or one token by id. Their open streams are closed.

    \b
    Example:
      rgma token revoke ral-batch
    """
    revoked_records = grid.revoke_token(name_or_id)
    token_ids = ", ".join(record["id"] for record in revoked_records)
    print_message(f"revoked {format_count(len(revoked_records), 'token')}: {token_ids}")


def _format_token_row(record: dict[str, Any]) -> list[Any]:
    has_expired = record["expires"] is not None and record["expires"] <= datetime.now(UTC)
    state = "revoked" if record["revoked"] else "expired" if has_expired else "valid"
    fields = record | {"state": state, "groups": " ".join(record["groups"]), "roles": " ".join(record["roles"])}
    return [fields[column] for column in _COLUMNS]
