import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from xxhash import xxh3_64_hexdigest

import rgma
from rgma.credentials import redact_secrets
from rgma.durations import to_seconds
from rgma.error_codes import ErrorCode
from rgma_cli.exit_codes import format_error
from rgma_cli.harvester.time_formats import TIME_FORMATS
from rgma_cli.messages import format_count, print_message
from rgma_cli.options import Duration, add_mapping_options, with_grid
lazy from rgma_cli.harvester.checkpoints import CheckpointStore
lazy from rgma_cli.harvester.database import SqlTable
lazy from rgma_cli.harvester.harvest import Harvester, RecordSource
lazy from rgma_cli.harvester.http_client import ServiceClient
lazy from rgma_cli.harvester.service import PagedService
lazy from rgma_cli.loader.checkpoints import get_state_directory
lazy from rgma_cli.loader.matching import ColumnMapping, ColumnMatcher
lazy from rgma_cli.loader.progress import ProgressBar
lazy from rgma_cli.loader.source import FormatOptions
lazy from rgma_servlet.api_types import parse_time_bound
lazy from rgma_servlet.model.tables import Table

_DEFAULT_RETRY_SECONDS = 120.0


@click.command("harvest")
@click.argument("table")
@click.argument("source")
@click.option("--from-table", metavar="NAME", help="The table to read, if SOURCE is a database.")
@click.option("--id", "id_field", metavar="FIELD", help="The unique record id. Default: all fields; in SQL, id.")
@click.option("--since", metavar="TIME", help="HTTP source: start time of the first pass. Default: 1970.")
@click.option("--until", metavar="TIME", help="HTTP source: end time. Default: now.")
@click.option("--look-back", metavar="AMOUNT", help="Range to reread for late records. Default: 1h; in SQL, 10000 ids.")
@click.option("--interval", type=Duration(), help="Repeat the harvest, with this delay between passes. Default: once.")
@click.option("--page-size", metavar="N", type=click.IntRange(1), default=1000, help="Default: 1000.")
@click.option(
    "--time-format",
    type=click.Choice(list(TIME_FORMATS)),
    default="iso",
    help="The format of the HTTP source's time parameters. Default: iso, with milliseconds.",
)
@click.option("--state", metavar="FILE", type=Path, help="The checkpoint file. Default: in ~/.local/state/rgma.")
@click.option("--again", is_flag=True, help="Restart if an earlier harvest's checkpoint file is missing.")
@click.option("--skip-bad-rows", is_flag=True, help="Report invalid records and continue.")
@add_mapping_options
@with_grid
def run_harvest(
    grid: rgma.Grid,
    table: str,
    source: str,
    interval: float | None,
    state: Path | None,
    again: bool,
    skip_bad_rows: bool,
    constants: list[tuple[str, str]],
    renames: list[tuple[str, str]],
    ignored: tuple[str, ...],
    **source_options: Any,
) -> None:
    """Copy an existing log into a table: from a paged HTTP service by time, or from a database by id.

    A repeated run stores only new records, even after a crash. SOURCE is the URL of the service or database.

    \b
    Example:
      rgma harvest events https://node.example/mn/v2/log --id entryId --rename dateLogged=RgmaTimestamp --interval 5m
      rgma harvest jobs postgresql://db.example/accounting --from-table job_log
    """

    def create_matcher() -> ColumnMatcher:
        mapping = ColumnMapping(constants, renames, ignored)
        return ColumnMatcher(Table.from_dict(grid.describe(table)), mapping, FormatOptions(trim=False))

    create_source = _create_service_source if source.startswith(("http://", "https://")) else _create_database_source
    record_source = create_source(source, source_options)
    table_description, status = grid.describe(table), grid.status()
    # The hash includes the table id, so a table that is dropped and recreated is harvested from the start.
    identity = [status["grid"], table_description["id"], redact_secrets(source), source_options["from_table"]]
    harvest_id = xxh3_64_hexdigest(ascii(identity).encode())
    name = f"harvest-{harvest_id}"
    state = state or get_state_directory() / f"harvest-{table_description['name']}-{harvest_id}.sqlite"
    was_harvested = any(producer_status["name"] == name for producer_status in status["producers"])
    if was_harvested and not (again or state.exists()):
        reason = (
            f"this source was harvested into {table_description['name']} before, but {state} does not exist; "
            "pass the checkpoint file with --state, or pass --again to store the records again"
        )
        raise rgma.PermanentError(ErrorCode.BAD_FILE, reason)
    with closing(CheckpointStore(state, harvest_id)) as checkpoint_store, grid.producer(name=name) as producer:
        producer.declare_table(table)
        while True:
            try:
                with closing(ProgressBar()) as progress:
                    stored_count = Harvester(
                        record_source, checkpoint_store, producer, create_matcher, skip_bad_rows
                    ).run(progress)
                print_message(f"stored {format_count(stored_count, 'new record')} in {table_description['name']}")
            except rgma.TemporaryError as error:
                if interval is None:
                    raise
                print_message(f"{format_error(error)}; retrying in the next pass")
            if interval is None:
                return
            time.sleep(interval)


def _create_service_source(url: str, options: dict[str, Any]) -> RecordSource:
    now_micros, retry_for = time.time_ns() // 1000, click.get_current_context().params["retry_for"]
    since, until = (
        parse_time_bound(options[option_name], f"--{option_name}").to_timestamp(now_micros)
        if options[option_name]
        else None
        for option_name in ("since", "until")
    )
    return PagedService(
        url=url,
        fetch_body=ServiceClient(_DEFAULT_RETRY_SECONDS if retry_for is None else retry_for).fetch_body,
        since=since or 0,
        until=until,
        look_back=round(to_seconds(options["look_back"] or "1h", "--look-back") * 1e6),
        id_field=options["id_field"],
        page_size=options["page_size"],
        time_format=TIME_FORMATS[options["time_format"]],
    )


def _create_database_source(url: str, options: dict[str, Any]) -> RecordSource:
    if options["from_table"] is None or "://" not in url:
        raise click.UsageError("SOURCE must be an HTTP URL, or a database URL with --from-table.")
    if options["since"] or options["until"] or not (look_back := options["look_back"] or "10000").isdecimal():
        raise click.UsageError("a database is read by id: --look-back must be an integer; omit --since and --until.")
    return SqlTable(url, options["from_table"], options["id_field"] or "id", int(look_back), options["page_size"])
