"""Validates a few rows one by one. A call into Arrow costs as much as converting ten rows here.

It reports no errors. After any invalid value, `vectors.validate_vector` finds the error and builds its message.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from datetime import date, time
from operator import itemgetter
from typing import Any

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.model.tables import METADATA, Column, Table
from rgma_servlet.validation.values import CONVERTERS, ConversionError

# The values of a table's published columns. Dates, times and timestamps are integers, in Arrow's units.
type Row = list[Any]
# A column's index in a `Row`, and the function that converts a value for it or raises `ConversionError`.
type ColumnSlot = tuple[int, Callable[[Any], object]]

_METADATA_COLUMN_NAMES = frozenset(column.name for column in METADATA)
_MAX_CACHED_SHAPES = 1024
_EPOCH_ORDINAL = wire.EPOCH.toordinal()


class RowConverter:
    """Converts rows for one version of `table`. Timestamps in its arguments are epoch microseconds."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._empty_row: Row = [None] * len(table.published_columns)
        self._indices = {column.name.lower(): index for index, column in enumerate(table.published_columns)}
        self._slots: dict[str, ColumnSlot] = {}
        self._required_indices = [index for index, column in enumerate(table.columns) if column.is_required]
        # By the names that a row gives, or else by the number of its values.
        self._slots_by_shape: dict[tuple[Any, ...] | int, list[ColumnSlot]] = {}

    def convert_rows(
        self, names: Sequence[Any] | None, rows: Iterable[Any], default_timestamp: int | None, max_timestamp: int
    ) -> list[Row] | None:
        """Convert dicts, or sequences in the order of `names` or of the columns. Return None if any is invalid."""
        converted_rows = []
        try:
            for values in rows:
                if type(values) is dict:
                    shape: tuple[Any, ...] | int = tuple(values)
                    values = values.values()
                elif type(values) is list or type(values) is tuple:
                    shape = len(values) if names is None else tuple(names)
                else:
                    return None
                slots = self._slots_by_shape.get(shape) or self._resolve_shape(shape)
                row = self._empty_row.copy()
                for (index, convert), value in zip(slots, values, strict=True):
                    if value is not None:
                        row[index] = convert(value)
                converted_rows.append(row)
        except ConversionError, PermanentError, TypeError, ValueError:
            return None
        return None if self.complete_rows(converted_rows, default_timestamp, max_timestamp) is None else converted_rows

    def create_empty_row(self) -> Row:
        return self._empty_row.copy()

    def has_column(self, name: str) -> bool:
        return name.lower() in self._indices

    def build_column_getter(self, names: tuple[str, ...]) -> Callable[[Row], object]:
        """Return a function that takes a row, and returns its values in the columns `names`."""
        return itemgetter(*[self._indices[name.lower()] for name in names]) if names else len

    def get_slot(self, name: str) -> ColumnSlot:
        if not (slot := self._slots.get(name)):
            index = self._indices[name.lower()]
            slot = self._slots[name] = index, _build_converter(self.table.published_columns[index])
        return slot

    def complete_rows(self, rows: list[Row], default_timestamp: int | None, max_timestamp: int) -> int | None:
        """Fill in the missing timestamps, and return their number.

        Return None if a timestamp is too late, or if a required value is NULL.
        """
        missing_count = 0
        for row in rows:
            if (timestamp := row[-1]) is None:
                timestamp = row[-1] = default_timestamp
                missing_count += 1
            if timestamp is None or timestamp > max_timestamp:
                return None
            for index in self._required_indices:
                if row[index] is None:
                    return None
        return missing_count

    def _resolve_shape(self, shape: tuple[Any, ...] | int) -> list[ColumnSlot]:
        names, value_count = (None, shape) if isinstance(shape, int) else (shape, len(shape))
        slots = [self.get_slot(column.name) for column in resolve_columns(names, value_count, self.table)]
        if len(self._slots_by_shape) < _MAX_CACHED_SHAPES:
            self._slots_by_shape[shape] = slots
        return slots


def _build_converter(column: Column) -> Callable[[Any], object]:
    convert, max_length = CONVERTERS[column.kind], column.length or math.inf

    def convert_text(value: Any) -> object:
        if type(value) is not str or not value.isascii():
            convert(value)
        if "\0" in value or len(value) > max_length:
            raise ConversionError
        return value

    def convert_double(value: Any) -> object:
        if not math.isfinite(number := value if type(value) is float else convert(value)):
            raise ConversionError
        return number

    def convert_date(value: Any) -> int:
        return date.toordinal(convert(value)) - _EPOCH_ORDINAL

    def convert_time(value: Any) -> int:
        clock_time: time = convert(value)
        return (
            (clock_time.hour * 60 + clock_time.minute) * 60 + clock_time.second
        ) * 1_000_000 + clock_time.microsecond

    converters = {"text": convert_text, "double": convert_double, "date": convert_date, "time": convert_time}
    return converters.get(column.kind, convert)


def resolve_columns(names: Sequence[Any] | None, value_count: int, table: Table) -> Sequence[Column]:
    """Return the columns for `value_count` values: those in `names`, or else the table's first."""
    if names is None:
        if not table.initial_column_count <= value_count <= len(table.columns):
            expected_names = ", ".join(column.name for column in table.columns)
            reason = f"{value_count} values, but {table.name} has {len(table.columns)} columns: {expected_names}"
            raise PermanentError(ErrorCode.BAD_ROW, reason)
        return table.columns[:value_count]
    if len(names) != value_count:
        raise PermanentError(ErrorCode.BAD_ROW, f"{value_count} values, but {len(names)} columns are named")
    columns: dict[str, Column] = {}
    for name in names:
        try:
            column = table.get_column(name)
        except PermanentError as error:
            error.column = name[:200] if isinstance(name, str) else None
            raise
        if column.name in _METADATA_COLUMN_NAMES:
            raise PermanentError(ErrorCode.BAD_ROW, "the servlet sets this column", column=column.name)
        if column.name in columns:
            raise PermanentError(ErrorCode.BAD_ROW, "this column is given twice", column=column.name)
        columns[column.name] = column
    return list(columns.values())
