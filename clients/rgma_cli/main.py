"""The `rgma` command."""

import logging
import signal
import sys
from typing import Any

import click

from rgma_cli.commands.access import access_group
from rgma_cli.commands.backup import create_backup
from rgma_cli.commands.check import run_check
from rgma_cli.commands.cold_storage import export_history, import_history
from rgma_cli.commands.console import open_console
from rgma_cli.commands.consumer import consumer_group
from rgma_cli.commands.demo import start_demo
from rgma_cli.commands.harvest import run_harvest
from rgma_cli.commands.insert import insert_file
from rgma_cli.commands.move import move_site
from rgma_cli.commands.query import run_query
from rgma_cli.commands.republishers import archiver_group, rollup_group, watch_group
from rgma_cli.commands.restore import run_restore
from rgma_cli.commands.serve import run_servlet
from rgma_cli.commands.site import site_group
from rgma_cli.commands.sql import run_sql
from rgma_cli.commands.status import show_status
from rgma_cli.commands.submissions import submission_group, submit_reports
from rgma_cli.commands.token import token_group
from rgma_cli.exit_codes import get_signal_exit_code, report_failures, reraise_exit_exception
from rgma_cli.messages import MessageLogHandler
from rgma_servlet.common.allocator import reuse_large_buffers


class _ErrorReportingGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with report_failures():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with report_failures():
            return super().invoke(ctx)


@click.group(
    "rgma",
    cls=_ErrorReportingGroup,
    commands=[
        access_group,
        archiver_group,
        create_backup,
        run_check,
        open_console,
        consumer_group,
        start_demo,
        export_history,
        run_harvest,
        import_history,
        insert_file,
        move_site,
        run_query,
        run_restore,
        rollup_group,
        run_servlet,
        site_group,
        run_sql,
        show_status,
        submission_group,
        submit_reports,
        token_group,
        watch_group,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="rgma", message="rgma %(version)s")
def root_group() -> None:
    """Publish monitoring tuples, and query them as one SQL database.

    Commands connect to your local servlet, or to RGMA_URL with RGMA_TOKEN (or RGMA_TOKEN_FILE).

    \b
    Example:
      rgma demo
    """


def main() -> None:
    reuse_large_buffers()
    logging.basicConfig(handlers=[MessageLogHandler()])
    # urllib3 warns of every retry with the URL's query, which may hold a secret.
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    # Raise SystemExit on SIGTERM, so that producers and consumers are closed during unwinding.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(get_signal_exit_code(signal_number)))
    sys.unraisablehook = reraise_exit_exception
    root_group(prog_name="rgma")
