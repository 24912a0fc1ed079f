"""Reads CSV and other delimited formats.

Arrow parses the cells but reports no line numbers, so the csv module locates invalid rows.
"""

import csv
from collections.abc import Callable, Iterator
from functools import cache, reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from rgma.errors import format_value
from rgma_cli.loader import slurm
from rgma_cli.loader.cells import has_decimal_comma
from rgma_cli.loader.headers import Header, read_header
from rgma_cli.loader.quoting import read_row_blocks
from rgma_cli.loader.source import Block, BlockReader, Chunk, FormatOptions, LineError
from rgma_cli.messages import format_count

_TOTAL_ROW_LABELS = ("Total", "Totals", "TOTAL", "Grand Total", "Grand total", "Sum")
# What may surround a name in a concatenated file's header. After a byte-order mark, a quote is not parsed as one.
_NAME_PADDING = ' \ufeff"'


class _Row(NamedTuple):
    line: int
    cell_count: int
    text: str


def read_delimited(
    source: BlockReader, options: FormatOptions, is_known: Callable[[str], bool] | None
) -> Iterator[Chunk]:
    header, titles = read_header(source, options, is_known)
    template, quotes = create_empty_chunk(header), options.quotes
    if options.format_name == "sacct" or (not options.format_name and slurm.is_sacct(header)):
        template = template._replace(is_sacct=True, declared_kinds=list(map(slurm.get_field_kind, header.names)))
        quotes = bool(quotes)  # Slurm does not quote fields, and a job name may begin with a quote.
    elif quotes is None and (header.delimiter != "\t" or '\t"' in f"\t{header.text}"):
        quotes = True
    # Yield the header before parsing rows, so that a header error is reported instead of the row errors that it causes.
    yield template._replace(skipped_lines=[(title.line, f"the title {title.excerpt}") for title in titles])
    block = None
    for block, is_quoted in read_row_blocks(source, header.delimiter, quotes):
        yield parse_block(block, header, options, template, is_quoted)
    if block and not template.is_sacct:
        _check_for_totals(block, header)


def create_empty_chunk(header: Header) -> Chunk:
    columns = [pa.array([], pa.string())] * len(header.names)
    return Chunk(header.names, columns, pa.arange(0, 0), list, header.line, header.text)


def parse_block(block: Block, header: Header, options: FormatOptions, template: Chunk, is_quoted: bool) -> Chunk:
    """Return `template` with the rows of `block`."""
    columns, column_count = _parse_cells(block, header, options, is_quoted), len(header.names)
    get_rows = cache(lambda: {row.line: row for row in _split_rows(block, header, is_quoted)})
    lines, unparsed_rows = pa.arange(block.line, block.get_line_number(len(block.text.rstrip("\r\n"))) + 1), []

    def is_blank(line: int) -> bool:
        return not get_rows()[line].text.strip(f"{header.delimiter} \t\r\n")

    if len(lines) != len(columns[0]):  # Some rows are blank, invalid or multi-line.
        rows = get_rows().values()
        lines = pa.array([row.line for row in rows if row.cell_count == column_count], pa.int64())
        unparsed_rows = [
            (_describe_cell_count(row, header, template.is_sacct), row.text)
            for row in rows
            if row.cell_count != column_count and not is_blank(row.line)
        ]
    is_empty = reduce(pc.and_, (column.is_null() for column in columns))
    dropped_lines = lines.filter(is_empty).to_pylist()
    if options.nulls:  # A row of --null markers is data.
        dropped_lines = list(filter(is_blank, dropped_lines))
    skipped_lines = []
    for line in _find_header_lines(block, header, columns, lines):
        if '"' in (text := get_rows()[line].text) and '"' not in header.text:
            continue
        dropped_lines.append(line)
        if error := _check_repeated_header(line, text, header):
            unparsed_rows.append((error, text))
        else:
            skipped_lines.append((line, "a repeated header"))
    if dropped_lines:
        is_data = pc.invert(pc.is_in(lines, pa.array(dropped_lines, pa.int64())))
        columns, lines = [column.filter(is_data) for column in columns], lines.filter(is_data)
    may_group_by_points = not template.is_sacct and (header.delimiter == ";" or any(map(has_decimal_comma, columns)))
    return template._replace(
        columns=columns,
        lines=lines,
        get_row_texts=lambda: [get_rows()[line].text for line in lines.to_pylist()],
        unparsed_rows=unparsed_rows,
        skipped_lines=skipped_lines,
        may_group_by_points=may_group_by_points,
    )


def _find_header_lines(block: Block, header: Header, columns: list[pa.Array], lines: pa.Array) -> list[int]:
    """Return the lines whose cells are the header's names, in any order, as in concatenated files."""
    names = sorted(name.strip(_NAME_PADDING) for name in header.names)
    if not all(name in block.text for name in names):
        return []
    indices = pa.arange(0, len(lines))
    for column in columns:
        cells = pc.utf8_trim(column.take(indices), _NAME_PADDING).fill_null("")
        indices = indices.filter(pc.is_in(cells, pa.array(names)))
    rows = zip(*(column.take(indices).fill_null("").to_pylist() for column in columns), strict=True)
    return [
        line
        for line, row in zip(lines.take(indices).to_pylist(), rows, strict=True)
        if sorted(cell.strip(_NAME_PADDING) for cell in row) == names
    ]


def _check_repeated_header(line: int, text: str, header: Header) -> LineError | None:
    """Return an error if the header on `line` could be a value. Raise one if it reorders the columns."""
    names = next(csv.reader([text.removeprefix("\ufeff")], delimiter=header.delimiter))
    if [name.strip() for name in names] != [name.strip() for name in header.names]:
        reason = (
            f"{format_value(text.strip())} is a header with another column order; load the lines from here separately"
        )
        raise LineError(line, reason)
    if len(names) > 1:
        return None
    reason = (
        f"{format_value(names[0])} could be a repeated header or a value; pass --skip-bad-rows, or to store it quote it"
    )
    return LineError(line, reason)


def _check_for_totals(last_block: Block, header: Header) -> None:
    text = last_block.text.rstrip(f"{header.delimiter} \t\r\n")
    start = max(text.rfind("\n"), text.rfind("\r")) + 1
    if (first_cell := text[start:].partition(header.delimiter)[0]) in _TOTAL_ROW_LABELS:
        reason = (
            f'this last row could be a spreadsheet\'s totals; delete it, or to store it write "{first_cell}" in quotes'
        )
        raise LineError(last_block.get_line_number(start), reason)


def _split_rows(block: Block, header: Header, is_quoted: bool) -> Iterator[_Row]:
    lines, start = block.split_lines(), 0
    reader = csv.reader(lines, delimiter=header.delimiter, quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE)
    for cells in reader:
        yield _Row(block.line + start, len(cells), "".join(lines[start : reader.line_num]))
        start = reader.line_num


def _parse_cells(block: Block, header: Header, options: FormatOptions, is_quoted: bool) -> list[pa.Array]:
    """Return the columns of the rows that have as many cells as the header."""
    data, column_ids = block.text.encode(), list(map(str, range(len(header.names))))
    try:
        table = arrow_csv.read_csv(
            # The leading newline stops Arrow from treating U+FEFF in the first cell as a byte-order mark.
            pa.BufferReader(b"\n" + data),
            arrow_csv.ReadOptions(column_names=column_ids, use_threads=False, block_size=len(data) + 2),
            arrow_csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char=is_quoted and '"',
                newlines_in_values=True,
                invalid_row_handler=lambda _: "skip",
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(column_ids, pa.string()),
                null_values=["", *options.nulls],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid as error:
        raise LineError(block.line, f"the rows from here on cannot be read: {error}") from None
    return [column.combine_chunks() for column in table.columns]


def _describe_cell_count(row: _Row, header: Header, is_sacct: bool) -> LineError:
    origin = f"the header on line {header.line}" if header.text else "--columns"
    reason = (
        f"{format_count(row.cell_count, 'cell')}, but {origin} has {len(header.names)}: "
        f"{format_value(row.text.strip())}"
    )
    if row.cell_count < len(header.names):
        return LineError(row.line, f"{reason}; --skip-bad-rows stores the other rows")
    if is_sacct:
        return LineError(row.line, f"{reason}; {slurm.DELIMITER_ADVICE}")
    advice = f"quote a cell that contains {header.delimiter!r}, or see --delimiter, --skip-lines and --skip-bad-rows"
    return LineError(row.line, f"{reason}; {advice}")
