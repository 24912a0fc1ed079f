"""Splits a delimited file into blocks of complete rows.

Arrow lets a stray quote consume the rows after it, so the csv module validates each block that contains a quote.
"""

import csv
from collections.abc import Iterator

from rgma.errors import format_value
from rgma_cli.loader.source import Block, BlockReader, LineError


class _QuotingError(LineError):
    pass


def read_row_blocks(source: BlockReader, delimiter: str, quotes: bool | None) -> Iterator[tuple[Block, bool]]:
    """Yield each non-blank block, and whether quotes enclose cells in it.

    TSV is written both with and without quoting. If `quotes` is None, the file uses quoting unless a cell is invalid
    under it, such as `"sda" failed`.
    """
    while (block := source.read()).text:
        if quotes is not False and '"' in block.text:
            try:
                block = _take_complete_rows(block, source, delimiter, reject_ambiguous=quotes is None)
            except _QuotingError:
                if quotes:
                    raise
                quotes = False
            else:
                if block.text.startswith('"') or any(f'{start}"' in block.text for start in (delimiter, "\n", "\r")):
                    quotes = True
        if block.text.strip():
            yield block, quotes is not False


def _take_complete_rows(block: Block, source: BlockReader, delimiter: str, reject_ambiguous: bool) -> Block:
    """Return the complete rows of `block`. A row whose quoted cell continues in the next block is pushed back."""
    lines, line_count = block.split_lines(), 0
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        for cells in reader:
            if reject_ambiguous and reader.line_num > line_count + 1:
                row_lines = lines[line_count : reader.line_num]
                if all(line.count(delimiter) == len(cells) - 1 for line in row_lines):
                    reason = (
                        f"the quote in {format_value(row_lines[0].strip())} may be text, "
                        f"or open a cell that ends on line {block.line + reader.line_num - 1}; "
                        "pass --no-quotes or --quotes"
                    )
                    raise LineError(block.line + line_count, reason)
            line_count = reader.line_num
    except csv.Error as error:
        if source.is_at_end or "end of data" not in str(error):
            reason = (
                f"a quoted cell does not end with a quote in {format_value(lines[line_count].strip())}; "
                'inside one, write a quote as "", or pass --no-quotes if quotes are ordinary text in this file'
            )
            raise _QuotingError(block.line + line_count, reason) from None
        source.push_back("".join(lines[line_count:]))
        return Block(block.line, "".join(lines[:line_count]))
    return block
