import os

import click

import rgma
from rgma.error_codes import ErrorCode
from rgma_cli.messages import escape_text, format_count
lazy from rgma_servlet.common.settings import Settings
lazy from rgma_servlet.maintenance.check import check_directory, lock_stopped_directory
lazy from rgma_servlet.maintenance.repair import Repair


@click.command("check")
@click.option("--data", metavar="DIR", help="The data directory. Default: RGMA_DATA, else ~/.local/share/rgma.")
@click.option("--repair", "should_repair", is_flag=True, help="Discard corrupt data, so that all tables can be served.")
def run_check(data: str | None, should_repair: bool) -> None:
    """Verify the data directory of a stopped servlet.

    Without --repair it changes nothing, and exits with status 1 if it finds corruption.

    \b
    Example:
      rgma check --data /var/lib/rgma
    """

    def print_line(line: str) -> None:
        click.echo(escape_text(line))

    os.umask(0o077)
    settings = Settings.load(None, {"data": data})
    data_directory, memory_limit = settings.data.absolute(), settings.store_memory
    with lock_stopped_directory(data_directory):
        report = check_directory(data_directory, memory_limit)
        for problem in (problems := list(report.list_problems())):
            print_line(problem)
        if problems and should_repair:
            Repair(report, memory_limit, print_line).run()
            report = check_directory(data_directory, memory_limit)
            if remaining_problem := next(report.list_problems(), None):
                raise rgma.PermanentError(ErrorCode.DATA_DAMAGED, f"after the repair, {remaining_problem}")
        elif problems:
            advice = "restore a backup" if report.unrepairable_errors else "restore a backup, or pass --repair"
            raise rgma.PermanentError(
                ErrorCode.DATA_DAMAGED, f"found {format_count(len(problems), 'problem')}; {advice}"
            )
    table_summary = format_count(len(report.tables), "table")
    print_line(f"{data_directory} is sound: {table_summary}, {format_count(report.record_count, 'record')}")
