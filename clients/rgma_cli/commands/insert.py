import csv
import io
import re
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, BinaryIO
from zoneinfo import ZoneInfo

import click

import rgma
from rgma.error_codes import ErrorCode
from rgma_cli.messages import format_count, print_message
from rgma_cli.options import add_mapping_options, with_grid
lazy from rgma_cli.loader.formats import InputFile
lazy from rgma_cli.loader.inference import infer_create_statement
lazy from rgma_cli.loader.load import BulkLoader
lazy from rgma_cli.loader.matching import ColumnMapping, ColumnMatcher
lazy from rgma_cli.loader.rejects import RejectFile
lazy from rgma_cli.loader.source import FormatOptions
lazy from rgma_servlet.model.tables import VALUE_KINDS, Table
lazy from rgma_servlet.sql.ddl_parser import CreateTable, parse_ddl


def _parse_delimiter(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    delimiter = "\t" if text in ("tab", r"\t") else text
    if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
        raise click.BadParameter("must be `tab`, or one ASCII character other than a quote or line break.")
    return delimiter


def _validate_encoding(_context: click.Context, _option: click.Parameter, encoding_name: str | None) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding_name or "utf-8")
    except LookupError:
        raise click.BadParameter(f"unknown text encoding {encoding_name}.") from None
    return encoding_name


def _parse_time_zone(_context: click.Context, _option: click.Parameter, zone_name: str | None) -> ZoneInfo | None:
    try:
        return ZoneInfo(zone_name) if zone_name else None
    except LookupError, ValueError, OSError:
        raise click.BadParameter(f"unknown time zone {zone_name}; use a name such as Europe/Zurich.") from None


def _parse_column_names(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str]:
    return next(csv.reader(io.StringIO(text or ""), skipinitialspace=True), [])


def _parse_types(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[tuple[str, str]]:
    types = []
    for text in texts:
        match = re.fullmatch(r"(.+)=\s*((\w+)(\(\d+\))?)", text)
        if not match or match[3].upper() not in VALUE_KINDS:
            raise click.BadParameter(f"{text!r} is not COLUMN=TYPE, where TYPE is one of {', '.join(VALUE_KINDS)}.")
        types.append((match[1], match[2].upper()))
    return types


@click.command("insert")
@click.argument("table")
@click.argument("file", type=click.File("rb"))
@click.option("--create", is_flag=True, help="Create the table from the file if it does not exist.")
@click.option("--key", metavar="COLUMNS", default="", help="With --create: the primary key, such as site,host.")
@click.option(
    "--type",
    "types",
    metavar="COLUMN=TYPE",
    multiple=True,
    callback=_parse_types,
    help="With --create: a column's type. Default: inferred from its values.",
)
@click.option("--again", is_flag=True, help="Store timestamped rows even if they were already loaded.")
@add_mapping_options
@click.option("--skip-bad-rows", is_flag=True, help="Store valid rows, and write invalid rows to a file.")
@click.option("--rejects", metavar="FILE", type=Path, help="The file for invalid rows. Default: ./TABLE.rejects.")
@click.option(
    "--kind",
    type=click.Choice(["full", "history", "latest", "resilient", "stream"]),
    default="full",
    help="The kind of producer. Default: full.",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["csv", "tsv", "jsonl", "json", "parquet", "sacct"]),
    help="Default: detected from the start of the file.",
)
@click.option(
    "--encoding",
    metavar="NAME",
    callback=_validate_encoding,
    help="Default: utf-8, or detected from a byte-order mark.",
)
@click.option("--skip-lines", metavar="N", type=click.IntRange(0), default=0, help="Skip the first N lines.")
@click.option(
    "--columns",
    "column_names",
    metavar="NAMES",
    callback=_parse_column_names,
    help="The column names of a file without a header, such as host,load.",
)
@click.option(
    "--delimiter", metavar="CHAR", callback=_parse_delimiter, help="Default: the header's comma, tab, ; or |."
)
@click.option("--quotes/--no-quotes", default=None, help='Whether " encloses cells, or is ordinary text.')
@click.option("--null", "nulls", metavar="TEXT", multiple=True, help="An unquoted cell that means NULL, such as NA.")
@click.option("--trim/--no-trim", default=None, help="Whether to strip whitespace around text cells.")
@click.option(
    "--date-order",
    type=click.Choice(["dmy", "mdy"]),
    help="Field order in 03/04/2026. Default: inferred from other dates.",
)
@click.option(
    "--decimal-comma/--decimal-point",
    default=None,
    help="Decimal mark in 1,234 and 1.234. Default: inferred from other numbers.",
)
@click.option(
    "--timezone",
    metavar="ZONE",
    callback=_parse_time_zone,
    help="Time zone of timestamps without an offset. Default: UTC.",
)
@with_grid
def insert_file(
    grid: rgma.Grid,
    table: str,
    file: BinaryIO,
    create: bool,
    key: str,
    types: list[tuple[str, str]],
    again: bool,
    constants: list[tuple[str, str]],
    renames: list[tuple[str, str]],
    ignored: tuple[str, ...],
    skip_bad_rows: bool,
    rejects: Path | None,
    kind: str,
    **format_options: Any,
) -> None:
    """Load a file into a table: CSV, TSV, JSON Lines, JSON, Parquet, or an export of sacct or InfluxDB.

    FILE may be gzipped, or - for standard input. Columns are matched by name. The entire file is validated first, so
    an invalid file stores nothing. --type, --set, --rename, --ignore and --null may be repeated.

    \b
    Example:
      rgma insert cpu wn1.csv --create --set host=wn1 --key host --rename timestamp=RgmaTimestamp
    """
    if (key or types) and not create:
        raise click.UsageError(f"{'--key' if key else '--type'} requires --create.")
    with ExitStack() as exit_stack:
        input_file = InputFile(file, FormatOptions(**format_options), exit_stack)
        column_mapping = ColumnMapping(constants, renames, ignored)

        def infer_statement() -> str:
            input_file.make_rereadable()
            key_names = list(filter(None, key.split(",")))
            return infer_create_statement(
                table, input_file.read_chunks(None), column_mapping, key_names, types, input_file.options.nulls
            )

        table_definition, statement = _resolve_table(grid, table, infer_statement if create else None)
        reject_file = (
            RejectFile(rejects or Path(f"{table_definition.name}.rejects")) if skip_bad_rows or rejects else None
        )
        matcher = ColumnMatcher(table_definition, column_mapping, input_file.options, is_new_table=bool(statement))
        loader = BulkLoader(exit_stack.enter_context(grid.producer(kind)), matcher, statement, reject_file)
        with reject_file or nullcontext():
            stored_count = loader.run(
                input_file, lambda: f"{grid.status()['grid']}-{grid.describe(table)['id']}", again
            )
    summary = f"stored {format_count(stored_count, 'row')} in {table_definition.name}"
    if reject_file and reject_file.row_count:
        summary += f"; wrote {format_count(reject_file.row_count, 'invalid row')} to {reject_file.path}"
    print_message(summary)


def _resolve_table(grid: rgma.Grid, name: str, infer_statement: Callable[[], str] | None) -> tuple[Table, str | None]:
    """Return the table and, if it does not exist yet, the statement from `infer_statement` that creates it."""
    try:
        return Table.from_dict(grid.describe(name)), None
    except rgma.PermanentError as error:
        if error.code != ErrorCode.UNKNOWN_TABLE:
            raise
        if infer_statement is None:
            error.add_note("--create creates it from the file")
            raise
    parsed = parse_ddl(statement := infer_statement())
    assert isinstance(parsed, CreateTable)
    return parsed.table, statement
