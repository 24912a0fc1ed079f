import click

import rgma
from rgma_cli.messages import escape_text, print_message
from rgma_cli.options import with_grid
from rgma_cli.output import print_records


@click.group("access")
def access_group() -> None:
    """Review tokens and grants, and confirm them after a restore. Requires the admin role.

    \b
    Examples:
      rgma access review
      rgma access confirm
    """


@access_group.command("review")
@with_grid
def review_access(grid: rgma.Grid) -> None:
    """List the valid tokens, the grants and the trusted sites.

    \b
    Example:
      rgma access review
    """
    review = grid.review_access()
    tokens = [token | {name: " ".join(token[name]) for name in ("groups", "roles")} for token in review["tokens"]]
    for title, columns, records in (
        ("Tokens", ("id", "name", "groups", "roles", "expires"), tokens),
        ("Grants", ("name", "privilege", "grantee_type", "grantee", "predicate"), review["grants"]),
        ("Other sites", ("name", "url", "token"), review["sites"]),
    ):
        click.echo(f"{title}: {len(records):,}")
        if records:
            print_records(columns, records, "table")
    if review["issuer"]:
        click.echo(f"External issuer, whose tokens have the grants above: {escape_text(review['issuer'])}")
    if not (restore := review["unconfirmed_restore"]):
        return
    print_message(
        f"the servlet was restored from the backup of {restore['backup_time']}, and accepts only its admin.token"
    )
    if not review["is_registry"]:
        print_message(
            "it accepts other tokens automatically once it has synchronized with a registry that has lost no changes"
        )
    elif review["sites"] and not restore["sites_confirmed"]:
        print_message(
            "first revoke the tokens of sites that are no longer trusted, and run `rgma access confirm --sites`: "
            "the other sites then send the changes made since the backup"
        )
    print_message(
        "revoke each token and grant listed above that was revoked after the backup, then run `rgma access confirm`"
    )


@access_group.command("confirm")
@click.option("--sites", "sites_only", is_flag=True, help="On a restored registry, accept only site tokens.")
@with_grid
def confirm_access(grid: rgma.Grid, sites_only: bool) -> None:
    """Confirm the tokens and grants of a restored servlet, so that it accepts them again.

    \b
    Example:
      rgma access confirm
    """
    if grid.confirm_access(sites_only=sites_only):
        print_message(
            "the sites may now send their changes; run `rgma access review` again, then `rgma access confirm`"
        )
    else:
        print_message("the servlet accepts all valid tokens")
