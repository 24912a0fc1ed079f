"""Finds the header of a delimited file, its delimiter, and the titles above it."""

import csv
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Final, NamedTuple

from rgma.errors import format_value
from rgma_cli.loader import dates
from rgma_cli.loader.source import BlockReader, FormatOptions, LineError

_DELIMITERS = ",\t;|"
_MAX_SAMPLE_LINES = 40
_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=.\W*')
# A boolean, or digits without a word: a number, a time, an IP address.
_VALUE = re.compile(r"true|false|[\W_]*\d[\W\d_]*(e[-+]?\d+)?", re.IGNORECASE)


class Header(NamedTuple):
    """A line, split at `delimiter`. With --columns, `line` is the first row's and `text` is empty."""

    line: int
    delimiter: str
    names: list[str]
    text: str

    @property
    def filled_count(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    @property
    def is_comment(self) -> bool:
        return self.text.startswith("#")

    @property
    def excerpt(self) -> str:
        return format_value(self.text.strip())


def read_header(
    source: BlockReader, options: FormatOptions, is_known: Callable[[str], bool] | None
) -> tuple[Header, list[Header]]:
    """Consume and return the header and its titles. `is_known` tests a column name, and is None without a table."""
    block = source.read()
    lines = block.split_lines()
    sample = [
        (block.line + index, text) for index, text in enumerate(lines[:1000]) if text.strip(_DELIMITERS + " \r\n")
    ]
    delimiters = options.delimiter or ("\t" if options.format_name == "tsv" else _DELIMITERS)
    quoting: Final = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
    splits = {
        delimiter: [
            Header(number, delimiter, next(csv.reader([text], delimiter=delimiter, quoting=quoting)), text)
            for number, text in sample[:_MAX_SAMPLE_LINES]
        ]
        for delimiter in delimiters
    }
    if options.column_names:
        source.push_back(block.text)
        return _build_header(options.column_names, splits, block.line), []
    if not sample:
        raise LineError(block.line, "there is no header that names the columns")
    header = _find_by_names(splits, is_known) if is_known else _find_first_row(splits)
    titles = [line for line in splits[header.delimiter] if line.line < header.line]
    rows = splits[header.delimiter][len(titles) + 1 :]
    for line in (*titles, header):
        if line.names[-1].endswith(("\n", "\r")):
            reason = f"{line.excerpt} has an unclosed quote; to replace the header, pass --skip-lines and --columns"
            raise LineError(line.line, reason)
    is_confirmed = bool(is_known) or any(_find_value(row.names) for row in rows)
    _validate_titles(titles, header, is_confirmed)
    if not is_known:
        _validate_names(header, [] if is_confirmed else rows)
    source.push_back("".join(lines[header.line - block.line + 1 :]))
    return header, titles


def _find_value(cells: Sequence[str]) -> str | None:
    """Return the first cell that is a number, date, time or boolean."""
    return next((cell for cell in map(str.strip, cells) if _VALUE.fullmatch(cell) or dates.is_date(cell)), None)


def _build_header(names: Sequence[str], splits: dict[str, list[Header]], line: int) -> Header:
    def rank_delimiter(delimiter: str) -> tuple[int, int]:
        cell_counts = [len(row.names) for row in splits[delimiter]]
        return cell_counts.count(len(names)), sum(cell_counts)

    return Header(line, max(splits, key=rank_delimiter), list(names), "")


def _find_by_names(splits: dict[str, list[Header]], is_known: Callable[[str], bool]) -> Header:
    def rank_line(line: Header) -> tuple[int, int, int]:
        return sum(map(is_known, line.names)), -line.line, len(line.names)

    header = max((line for lines in splits.values() for line in lines), key=rank_line)
    if not any(map(is_known, header.names)):
        reason = (
            f"{header.excerpt} names none of the table's columns, and no line below it does. If the file has no "
            "header, pass --columns NAME,NAME,...; otherwise see --rename, --skip-lines and --delimiter"
        )
        raise LineError(header.line, reason)
    return header


def _find_first_row(splits: dict[str, list[Header]]) -> Header:
    """Return the first line with several cells, if those can be column names. Otherwise return the first line."""

    def matches_next_row(line: Header) -> bool:
        rows = (row for row in splits[line.delimiter] if row.line > line.line and not row.is_comment)
        return len(next(rows, line).names) == len(line.names)

    def rank_split(line: Header) -> tuple[bool, int, bool]:
        is_split = len(line.names) > 1
        # A comma also occurs in numbers and prose, so it loses a tie, unless no delimiter splits the line.
        return is_split and matches_next_row(line), len(line.names), is_split != (line.delimiter == ",")

    lines: list[Header] = [max(alternatives, key=rank_split) for alternatives in zip(*splits.values(), strict=True)]
    for line, next_line in pairwise([*lines, lines[-1]]):
        is_detached = line.is_comment or next_line.line > line.line + 1
        if line.filled_count > 1 and (matches_next_row(line) or not is_detached):
            return lines[0] if _find_value(line.names) else line
    return lines[0]


def _validate_titles(titles: list[Header], header: Header, is_confirmed: bool) -> None:
    """Reject a line above `header` that could be a row. `is_confirmed`: the table or the rows identify the header."""
    for index, title in enumerate(titles):
        has_blank_line_below = header.line - title.line > len(titles) - index
        is_text = title.filled_count == 1 and not _find_value(re.split(f"[{_DELIMITERS}]", title.text))
        if len(title.names) == len(header.names):  # A spreadsheet pads a title with delimiters.
            is_title = is_text and has_blank_line_below and (header.filled_count > 1 or len(titles) == 1)
        else:
            is_prose = ", " in title.text and ", " not in header.text
            is_title = title.is_comment or ((is_text or is_prose) and (has_blank_line_below or is_confirmed))
        if not is_title and not _SEPARATOR_DIRECTIVE.fullmatch(title.text):
            reason = (
                f"this could be a row, above the header on line {header.line}: {title.excerpt}; if the header is "
                f"{header.excerpt}, pass --skip-lines {header.line - 1}; otherwise see --delimiter and --columns"
            )
            raise LineError(title.line, reason)


def _validate_names(header: Header, rows: list[Header]) -> None:
    """Reject a header with a value in it, or with a name that equals a cell below it apart from digits."""

    def mask_digits(line: Header) -> list[str]:
        return [re.sub(r"\d+", "0", cell.strip()) for cell in line.names]

    cells = {cell for row in rows if row.names != header.names for cell in enumerate(mask_digits(row)) if cell[1]}
    recurring_names = (header.names[cell[0]] for cell in enumerate(mask_digits(header)) if cell in cells)
    if value := _find_value(header.names) or next(recurring_names, None):
        reason = (
            f"{format_value(value)} looks like a value, not a column name; "
            "pass the column names with --columns NAME,NAME,... "
            f"and, if this line is not a row, --skip-lines {header.line}"
        )
        raise LineError(header.line, reason)
