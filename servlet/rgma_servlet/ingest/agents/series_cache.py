"""Converts lines of line protocol to rows. A known series costs one dictionary lookup for all its tags."""

import math
import re
import sys
from collections.abc import Callable, Container, Iterable
from typing import Annotated

import msgspec

from rgma_servlet.common.clock import Clock
from rgma_servlet.ingest.agents import line_syntax
from rgma_servlet.ingest.agents.point_index import LineSummary
from rgma_servlet.model.agent_keys import FIELD, TAG
from rgma_servlet.model.tables import SERIES
from rgma_servlet.validation.rows import Row, RowConverter
from rgma_servlet.validation.values import ConversionError

# A masked line's series, fields and optional timestamp.
type Line = list[bytes]
type _Parser = Callable[[bytes], object]
# A column's index and its bit, the suffix of its usual values, their decoder, and the parser for any other values.
type _FieldSlot = tuple[int, int, bytes, _Parser, _Parser]

_MAX_CACHED_BYTES = 128 << 20
_BYTES_PER_SERIES = 350
# A full cache admits no series, because agents send theirs in a cycle and any eviction would miss all of them. It is
# emptied after this time instead, so that series which have ended do not stay.
_MAX_FULL_SECONDS = 600
# Without its suffix, nearly every number is valid JSON, which is decoded three times as fast as Python checks it.
# Below 2**53, an integer has the same value whether or not it has the suffix.
_NUMBER_DECODERS: dict[str, tuple[bytes, _Parser]] = {
    "integer": (b"i", msgspec.json.Decoder(Annotated[int, msgspec.Meta(gt=-(2**53), lt=2**53)]).decode),
    "double": (b"", msgspec.json.Decoder(float).decode),
}
_TAB, _CARRIAGE_RETURN, _MINUS = b"\t\r-"
_NEGATIVE_ZERO_REGEX = re.compile(rb"=-0(?![^,])")
_BOOLEANS = {
    **dict.fromkeys(map(str.encode, line_syntax.TRUE_LITERALS), True),
    **dict.fromkeys(map(str.encode, line_syntax.FALSE_LITERALS), False),
}


class ConvertedLines(msgspec.Struct):
    rows: list[Row]
    # Those of the lines that have a timestamp.
    summaries: list[LineSummary]
    # By row: the remainder of its time after the microsecond, unless that is 0.
    nanoseconds: dict[int, int]

    def drop_rows(self, dropped_rows: Container[int]) -> ConvertedLines:
        """Return the other rows with their nanoseconds, and no summaries."""
        rows = [row for row in range(len(self.rows)) if row not in dropped_rows]
        nanoseconds = {index: self.nanoseconds[row] for index, row in enumerate(rows) if row in self.nanoseconds}
        return ConvertedLines([self.rows[row] for row in rows], [], nanoseconds)


class TableSeries:
    """The fields and series of one version of a table, by their masked text."""

    def __init__(self, converter: RowConverter, reserve_bytes: Callable[[int], bool]) -> None:
        self.converter = converter
        self.size = 0
        self._reserve_bytes = reserve_bytes
        self._slots_by_field: dict[bytes, _FieldSlot] = {}
        # Each row has its series and tags, and NULL in the other columns. It is paired with the hash of the series.
        self._rows_by_series: dict[bytes, tuple[Row, int]] = {}

    def convert_lines(self, lines: Iterable[Line], precision: int | None, converted: ConvertedLines) -> bool:
        """Add `lines` to `converted`. A missing timestamp is NULL.

        Return False if a line is invalid, or has a key without a column.
        """
        slots_by_field, rows = self._slots_by_field, converted.rows
        time_text = None
        try:
            for line in lines:
                row, series_hash = self._rows_by_series.get(line[0]) or self._add_series(line[0])
                row, fields, field_bits = row.copy(), line[1], 0
                # JSON would skip whitespace around a number, and drop the sign of -0.
                if _TAB in fields or _CARRIAGE_RETURN in fields:
                    return False
                if _MINUS in fields:
                    fields = _NEGATIVE_ZERO_REGEX.sub(b"=-0.0", fields)
                for field in fields.split(b","):
                    key, _, text = field.partition(b"=")
                    index, bit, suffix, decode, parse = slots_by_field.get(key) or self._add_field(key)
                    if row[index] is not None:
                        return False
                    field_bits |= bit
                    try:
                        row[index] = decode(text.removesuffix(suffix))
                    except msgspec.DecodeError:
                        row[index] = parse(text)
                if len(line) == 3:
                    if line[2] != time_text:  # An agent's lines usually share it.
                        time = _parse_timestamp(time_text := line[2], precision)
                        timestamp, remainder = divmod(time, 1000)
                    row[-1] = timestamp
                    converted.summaries.append((len(rows), series_hash, time, fields, field_bits))
                    if remainder:
                        converted.nanoseconds[len(rows)] = remainder
                rows.append(row)
        except ConversionError, LookupError, ValueError:
            return False
        return True

    def clear_series(self) -> None:
        self._rows_by_series, self.size = {}, 0

    def _add_series(self, masked_series: bytes) -> tuple[Row, int]:
        if not (series := line_syntax.parse_masked_series(masked_series)):
            raise ConversionError
        converter = self.converter
        table, row = converter.table, converter.create_empty_row()
        values = [(table.columns_by_agent_key[TAG, name], sys.intern(value)) for name, value in series.tags.items()]
        if converter.has_column(SERIES.name):
            values.append((SERIES.name, series.text))
        for column_name, value in values:
            index, convert = converter.get_slot(column_name)
            if row[index] is not None:
                raise ConversionError
            row[index] = convert(value)
        if self._reserve_bytes(size := _BYTES_PER_SERIES + 2 * len(masked_series) + 8 * len(row)):
            self.size += size
            self._rows_by_series[masked_series] = row, hash(series.text)
        return row, hash(series.text)

    def _add_field(self, key: bytes) -> _FieldSlot:
        table = self.converter.table
        column = table.get_column(table.columns_by_agent_key[FIELD, line_syntax.unmask_text(key)])
        index, convert = self.converter.get_slot(column.name)

        def parse_field(text: bytes) -> object:
            return convert(_parse_value(text))

        suffix, decode = _NUMBER_DECODERS.get(column.kind, (b"", parse_field))
        slot = self._slots_by_field[key] = index, 1 << index, suffix, decode, parse_field
        return slot


class SeriesCache:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # By table id.
        self._tables: dict[int, TableSeries] = {}
        self._size = 0
        self._reset_time = math.inf

    def get_table_series(self, converter: RowConverter) -> TableSeries:
        table_series = self._tables.get(converter.table.id)
        if table_series is None or table_series.converter is not converter:
            self._size -= table_series.size if table_series else 0
            table_series = self._tables[converter.table.id] = TableSeries(converter, self._reserve_bytes)
        return table_series

    def _reserve_bytes(self, size: int) -> bool:
        if self._size < _MAX_CACHED_BYTES:
            self._size += size
            return True
        self._reset_time = min(self._reset_time, self._clock.monotonic() + _MAX_FULL_SECONDS)
        if self._clock.monotonic() >= self._reset_time:
            for table_series in self._tables.values():
                table_series.clear_series()
            self._size, self._reset_time = 0, math.inf
        return False


def _parse_value(text: bytes) -> object:
    if text.startswith(line_syntax.QUOTE_MARKER):
        return line_syntax.unmask_text(text[1:])
    if text.endswith((b"i", b"u")) and line_syntax.is_integer_text(text[:-1]):
        return int(text[:-1])
    return float(text) if line_syntax.FLOAT_REGEX.fullmatch(text) else _BOOLEANS[text]


def _parse_timestamp(text: bytes, precision: int | None) -> int:
    """Return epoch nanoseconds. `precision` is the unit in nanoseconds, or None if the magnitude gives it."""
    if not text.isdigit() or (number := int(text)) >= 2**63:
        raise ConversionError
    if precision is None:
        units = (unit for unit in (10**9, 10**6, 10**3) if number * unit < line_syntax.MAX_AUTO_SECONDS * 10**9)
        precision = next(units, 1)
    return number * precision
