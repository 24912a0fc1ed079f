"""Writes rows to standard output in batches, so that memory use is bounded for any result size."""

import codecs
import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from itertools import islice
from operator import add
from types import NoneType
from typing import Any

import click
import msgspec
from rich.cells import cell_len

from rgma import Result
from rgma_cli.messages import escape_json, escape_text, print_message

Rows = Sequence[Sequence[Any]]

BATCH_ROWS = 2000
# A longer cell is printed in full, but the other rows are not padded to its width.
_MAX_PADDED_WIDTH = 60
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')
# A spreadsheet configured for another delimiter starts a cell after a semicolon, tab or line break, even inside quotes.
_BEFORE_FORMULA = re.compile(
    r"""(?:^|(?<=[;\t\r\n])) (?=(?:[^\S\t\r\n]|")*+ [-=+@\uff0d\uff1d\uff0b\uff20]) | ^(?=[\t\r\n])""", re.VERBOSE
)
# A spreadsheet also converts text that resembles a number or date. Only a short, plain integer is unchanged.
_BEFORE_NUMBER = re.compile(r"^(?!(?:0|[1-9]\d{0,14})\Z)(?= *[.,]?\d[\d.,:/eE%+ -]*\Z)", re.ASCII)


def _to_json_value(value: Any) -> Any:
    """Convert `value` to its JSON representation in the HTTP API."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, timedelta):
        return value.total_seconds()
    return list(map(_to_json_value, value)) if isinstance(value, list) else value


def _format_json(value: object) -> str:
    return msgspec.json.encode(_to_json_value(value)).decode()


_TEXT_FORMATTERS: dict[type, Callable[[Any], str]] = {
    str: str,
    int: str,
    float: repr,
    datetime: lambda timestamp: msgspec.json.encode(timestamp)[1:-1].decode(),
    date: date.isoformat,
    time: time.isoformat,
    timedelta: lambda interval: repr(interval.total_seconds()),
}


def _get_value_type(values: Sequence[Any]) -> type:
    """Return the type of the first non-null value. All values of a column have one type."""
    return next((type(value) for value in values if value is not None), NoneType)


def _format_column(values: Sequence[Any], null_text: str, escape: Callable[[str], str]) -> list[str]:
    value_type = _get_value_type(values)
    if value_type is str:
        return [null_text if value is None else escape(value) for value in values]
    format_value = _TEXT_FORMATTERS.get(value_type) or (lambda value: escape(_format_json(value)))
    return [null_text if value is None else format_value(value) for value in values]


class RowWriter(ABC):
    """Writes rows to standard output in one format."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns

    @abstractmethod
    def write(self, rows: Rows) -> None:
        """Write `rows`, and flush standard output."""

    def finish(self) -> None:  # noqa: B027
        """Called after the last row."""

    def _write_bytes(self, data: bytes) -> None:
        # Unbuffered output (python -u) may accept only part of the data.
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[sys.stdout.buffer.write(remaining) :]
        sys.stdout.buffer.flush()


class CsvWriter(RowWriter):
    """Writes CSV. The csv module is not used, because it distinguishes NULL from '' only by quoting all text."""

    def __init__(self, columns: Sequence[str]) -> None:
        super().__init__(columns)
        self._is_terminal = sys.stdout.isatty()
        self._header_cells = sorted(header_cells := list(map(self._quote_cell, columns)))
        self._write_bytes(f"{','.join(header_cells)}\n".encode())

    def write(self, rows: Rows) -> None:
        columns = [_format_column(values, "", self._quote_cell) for values in zip(*rows, strict=True)]
        # `rgma insert` reads an unquoted row of the column names as the header of a concatenated file.
        if all(not set(self._header_cells).isdisjoint(cells) for cells in columns):
            for index, cells in enumerate(zip(*columns, strict=True)):
                if sorted(cells) == self._header_cells and not cells[0].startswith('"'):
                    columns[0][index] = f'"{cells[0]}"'
        self._write_bytes("\n".join([*map(",".join, zip(*columns, strict=True)), ""]).encode())

    def _quote_cell(self, text: str) -> str:
        if self._is_terminal:
            text = escape_text(text)
        return '"' + text.replace('"', '""') + '"' if not text or _NEEDS_QUOTES.search(text) else text


class SpreadsheetWriter(CsvWriter):
    """Writes CSV in which a spreadsheet evaluates no text as a formula and drops no digits. Numbers are unchanged."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._write_bytes(codecs.BOM_UTF8)  # Without it Excel assumes a local encoding.
        super().__init__(columns)

    def _quote_cell(self, text: str) -> str:
        return super()._quote_cell(_BEFORE_NUMBER.sub("'", _BEFORE_FORMULA.sub("'", text)))


class JsonLinesWriter(RowWriter):
    def write(self, rows: Rows) -> None:
        columns = [
            values if _get_value_type(values) in (str, datetime) else map(_to_json_value, values)
            for values in zip(*rows, strict=True)
        ]
        objects = (dict(zip(self._columns, row, strict=True)) for row in zip(*columns, strict=True))
        self._write_bytes(escape_json(msgspec.json.Encoder().encode_lines(objects)))


class TableWriter(RowWriter):
    """Writes an aligned table. Columns widen as longer values arrive, and no value is truncated."""

    def __init__(self, columns: Sequence[str]) -> None:
        super().__init__(list(map(escape_text, columns)))
        self._widths = list(map(cell_len, self._columns))
        self._is_numeric = [False] * len(columns)
        self._has_header = False

    def write(self, rows: Rows) -> None:
        body = self.format_body(rows)
        if not self._has_header:
            self._has_header = True
            names, separator = self.format_header()
            click.secho(names, bold=True, nl=False)
            click.secho(separator, dim=True, nl=False)
        self._write_bytes(body.encode(sys.stdout.encoding, "backslashreplace"))

    def format_body(self, rows: Rows) -> str:
        """Return the lines of `rows`. It updates the column widths, so call it before `format_header`."""
        columns = []
        for index, values in enumerate(zip(*rows, strict=True)):
            columns.append(texts := _format_column(values, "NULL", escape_text))
            self._widths[index] = max(self._widths[index], min(max(map(cell_len, texts)), _MAX_PADDED_WIDTH))
            self._is_numeric[index] |= _get_value_type(values) in (int, float)
        return self._format_lines(columns)

    def format_header(self) -> tuple[str, str]:
        """Return the line of column names and the separator line below it."""
        names, separators = [[name] for name in self._columns], [["-" * width] for width in self._widths]
        return self._format_lines(names), self._format_lines(separators)

    def finish(self) -> None:
        self.write([])

    def _format_lines(self, columns: list[list[str]]) -> str:
        padded = [self._pad_column(index, texts) for index, texts in enumerate(columns)]
        return "\n".join([*map("  ".join, zip(*padded, strict=True)), ""])

    def _pad_column(self, index: int, texts: list[str]) -> list[str]:
        width = self._widths[index]
        if self._is_numeric[index]:
            return [text.rjust(width) for text in texts]
        if index == len(self._columns) - 1:
            return texts
        return [text + " " * (width - cell_len(text)) for text in texts]


class ExpandedWriter(RowWriter):
    """Writes one line per value, for rows that are wider than the terminal."""

    def write(self, rows: Rows) -> None:
        names = list(map(escape_text, self._columns))
        width = max(map(cell_len, names))
        labels = [name + " " * (width - cell_len(name) + 2) for name in names]
        cells = (_format_column(values, "NULL", escape_text) for values in zip(*rows, strict=True))
        blocks = ("\n".join(map(add, labels, row, strict=True)) + "\n\n" for row in zip(*cells, strict=True))
        self._write_bytes("".join(blocks).encode(sys.stdout.encoding, "backslashreplace"))


WRITERS: dict[str, Callable[[Sequence[str]], RowWriter]] = {
    "table": TableWriter,
    "expanded": ExpandedWriter,
    "csv": CsvWriter,
    "spreadsheet": SpreadsheetWriter,
    "jsonl": JsonLinesWriter,
}


def print_rows(columns: Sequence[str], rows: Rows, format_name: str) -> None:
    writer = WRITERS[format_name](columns)
    if rows:
        writer.write(rows)
    writer.finish()


def print_records(columns: Sequence[str], records: Iterable[Mapping[str, Any]], format_name: str) -> None:
    print_rows(columns, [[record[column] for column in columns] for record in records], format_name)


def format_warnings(result: Result) -> list[str]:
    partial_warnings = [f"the result is partial; missing sites: {', '.join(result.missing)}"] if result.missing else []
    return [*(f"warning: {warning}" for warning in result.warnings), *partial_warnings]


def print_result(result: Result, format_name: str) -> None:
    for warning in format_warnings(result):
        print_message(warning)
    if result.columns:
        writer, rows = WRITERS[format_name](result.columns), iter(result)
        while batch := list(islice(rows, BATCH_ROWS)):
            writer.write(batch)
        writer.finish()
