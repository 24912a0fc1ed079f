import sys
from pathlib import Path
from typing import Any

import click

import rgma
from rgma_cli.messages import format_count, print_message
from rgma_cli.options import Duration, add_format_option, with_grid
from rgma_cli.output import print_records

_COLUMNS = ("id", "name", "mapping", "state", "owner", "submitted", "rows", "reason")


@click.command("submit")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(dir_okay=False, allow_dash=True))
@click.option("--mapping", metavar="NAME", default="rteval", help="The mapping from a report to rows. Default: rteval.")
@click.option("--wait", is_flag=True, help="Wait until each report is processed or fails.")
@with_grid
def submit_reports(grid: rgma.Grid, files: tuple[str, ...], mapping: str, wait: bool) -> None:
    """Submit XML or JSON reports, optionally gzipped, and print their ids.

    A report is durable once its id is printed. The servlet processes it asynchronously.

    \b
    Example:
      rgma submit summary.xml --wait
    """
    submissions = []
    for file in files:
        submissions.append(grid.submit(sys.stdin.buffer.read() if file == "-" else Path(file), mapping))
        click.echo(submissions[-1].id)
    for pending_submission in submissions if wait else ():
        _print_completion(pending_submission.wait())


@click.group("submission")
def submission_group() -> None:
    """List, wait for, retry and drop submitted reports.

    \b
    Example:
      rgma submission list --state failed
    """


@submission_group.command("list")
@click.option("--state", type=click.Choice(["queued", "running", "done", "failed"]), help="Filter by state.")
@add_format_option()
@with_grid
def list_submissions(grid: rgma.Grid, state: str | None, format_name: str) -> None:
    """List your submissions. The monitor role lists all users' submissions.

    \b
    Example:
      rgma submission list --format csv
    """
    records = [
        record | {"rows": record["rows"] and _count_rows(record)}
        for record in grid.submissions()
        if state in (None, record["state"])
    ]
    print_records(_COLUMNS, records, format_name)


@submission_group.command("wait")
@click.argument("submission_id", metavar="ID")
@click.option("--timeout", type=Duration(), help="Default: none.")
@with_grid
def wait_for_submission(grid: rgma.Grid, submission_id: str, timeout: float | None) -> None:
    """Wait until a submission is done. Exits with an error if the submission fails.

    \b
    Example:
      rgma submission wait "$(rgma submit summary.xml)"
    """
    _print_completion(grid.submission(submission_id).wait(timeout))


@submission_group.command("retry")
@click.argument("submission_id", metavar="ID")
@with_grid
def retry_submission(grid: rgma.Grid, submission_id: str) -> None:
    """Queue a failed submission again, for example after fixing its mapping or a grant.

    \b
    Example:
      rgma submission retry 9f2c41d07be35a6810c4
    """
    (failed_submission := grid.submission(submission_id)).retry()
    print_message(f"submission {submission_id} is {failed_submission.status()['state']}")


@submission_group.command("drop")
@click.argument("submission_id", metavar="ID")
@with_grid
def drop_submission(grid: rgma.Grid, submission_id: str) -> None:
    """Delete a completed or failed submission and its report. Its tuples are retained.

    \b
    Example:
      rgma submission drop 9f2c41d07be35a6810c4
    """
    (finished_submission := grid.submission(submission_id)).status()
    finished_submission.drop()


def _count_rows(status: dict[str, Any]) -> int:
    return int(sum(status["rows"].values()))


def _print_completion(status: dict[str, Any]) -> None:
    row_summary = format_count(_count_rows(status), "row")
    print_message(f"submission {status['id']} is done: {row_summary} in {format_count(len(status['rows']), 'table')}")
