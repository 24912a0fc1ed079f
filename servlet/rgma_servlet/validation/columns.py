"""Vectorized column validation, with a value-by-value fallback for columns that do not convert in bulk."""

from collections.abc import Callable
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rgma.codec import arrow
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, format_value
from rgma_servlet.common.request_memory import reserve_memory
from rgma_servlet.model.tables import Column
from rgma_servlet.validation.values import CONVERTERS, MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS, ConversionError

# Python types are checked first, because Arrow would coerce True to 1.0, 1.5 to 1 and bytes to text.
_BULK_TYPES: dict[str, list[tuple[set[type], pa.DataType]]] = {
    "integer": [({int}, pa.int64())],
    "double": [({float, int}, pa.float64())],
    "boolean": [({bool}, pa.bool_())],
    "text": [({str}, pa.string())],
    "timestamp": [({str}, pa.string()), ({int}, pa.int64()), ({float, int}, pa.float64())],
    "date": [({str}, pa.string())],
}
# Estimated size of an error object and its entry in the response.
_BYTES_PER_ERROR = 512
MICROS_PER_DAY = 86_400_000_000
_RANGES = {
    "timestamp": (MIN_TIMESTAMP_MICROS, MAX_TIMESTAMP_MICROS),
    "date": (MIN_TIMESTAMP_MICROS // MICROS_PER_DAY, MAX_TIMESTAMP_MICROS // MICROS_PER_DAY),
}


class RowErrors:
    """The first error of each invalid row. Unless `skip_bad_rows` is set, only the first invalid row matters."""

    def __init__(self, skip_bad_rows: bool) -> None:
        self.skip_bad_rows = skip_bad_rows
        self.by_row: dict[int, PermanentError] = {}

    def add_error(self, row: int, column: str | None, reason: str, code: str = ErrorCode.BAD_VALUE) -> None:
        self.by_row.setdefault(row, PermanentError(code, reason, row=row, column=column))
        reserve_memory(len(self.by_row) * _BYTES_PER_ERROR)

    def add_errors_where(
        self,
        invalid_mask: pa.Array,
        column: str | None,
        build_reason: Callable[[int], str],
        code: str = ErrorCode.BAD_VALUE,
    ) -> None:
        """Add an error for each row where `invalid_mask` is true, or only the first unless `skip_bad_rows` is set."""
        if invalid_mask.true_count:
            for row in pc.indices_nonzero(invalid_mask)[: None if self.skip_bad_rows else 1].to_pylist():
                self.add_error(row, column, build_reason(row), code)


def convert_column(values: list[Any] | pa.Array, column: Column, row_errors: RowErrors) -> pa.Array:
    """Convert `values` to the Arrow type of `column`. Invalid values are reported in `row_errors`."""
    try:
        array = _convert_list(values, column) if isinstance(values, list) else _convert_array(values, column)
    except pa.ArrowException, OverflowError, UnicodeError:
        array = None
    if array is None:
        value_list = values if isinstance(values, list) else _to_list(values, column)
        array = _convert_each_value(value_list, column, row_errors)
    _check_limits(array, column, row_errors)
    return array


def _convert_list(values: list[Any], column: Column) -> pa.Array | None:
    types = set(map(type, values)) - {NoneType}
    for allowed_types, arrow_type in _BULK_TYPES.get(column.kind, ()):
        if types <= allowed_types:
            return _convert_array(pa.array(values, arrow_type), column)
    return None


def _is_text(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def _convert_array(array: pa.Array, column: Column) -> pa.Array | None:
    source_type, target_type, kind = array.type, column.arrow_type, column.kind
    if source_type == target_type:
        return array
    if pa.types.is_dictionary(source_type):
        return _convert_array(array.dictionary_decode(), column)
    if array.null_count == len(array):
        return pa.nulls(len(array), target_type)
    if kind == "timestamp" and pa.types.is_integer(source_type):
        return array.cast(pa.int64()).cast(pa.timestamp("s", "UTC")).cast(target_type)
    if kind == "timestamp" and source_type == pa.float64():
        integer_seconds = pc.floor(array)
        fraction_micros = pc.round(pc.multiply(pc.subtract(array, integer_seconds), 1e6)).cast(pa.int64())
        micros = pc.add_checked(pc.multiply_checked(integer_seconds.cast(pa.int64()), 1_000_000), fraction_micros)
        return micros.cast(target_type)
    if kind == "timestamp" and _is_text(source_type):
        try:
            return array.cast(target_type)
        except pa.ArrowInvalid:
            return array.cast(pa.timestamp("us")).cast(target_type)
    # Arrow's safe casts raise an error instead of changing a value.
    is_exact_cast_by_kind = {
        "integer": pa.types.is_integer(source_type),
        "double": pa.types.is_integer(source_type) or pa.types.is_floating(source_type),
        "text": _is_text(source_type),
        "date": pa.types.is_date(source_type) or _is_text(source_type),
        "time": pa.types.is_time(source_type),
        "timestamp": pa.types.is_timestamp(source_type) and source_type.tz is not None,
    }
    return array.cast(target_type) if is_exact_cast_by_kind.get(kind) else None


def _to_list(array: pa.Array, column: Column) -> list[Any]:
    source_type = array.type
    try:
        # Cast to text, because Python's types would truncate the nanoseconds that made the bulk cast fail.
        if pa.types.is_time(source_type) or (pa.types.is_timestamp(source_type) and source_type.tz):
            array = array.cast(pa.string()) if column.kind in ("time", "timestamp") else array
        return list(array.to_pylist())
    except (pa.ArrowException, ValueError, OverflowError) as error:
        reason = f"values of Arrow type {source_type} do not fit {column.sql_type}: {error}"
        raise PermanentError(ErrorCode.BAD_VALUE, reason, column=column.name) from None


def _convert_each_value(values: list[Any], column: Column, row_errors: RowErrors) -> pa.Array:
    convert = CONVERTERS[column.kind]
    converted_values: list[object] = [None] * len(values)
    for row, value in enumerate(values):
        if value is not None:
            try:
                converted_values[row] = convert(value)
            except ConversionError as error:
                row_errors.add_error(row, column.name, str(error))
                if not row_errors.skip_bad_rows:
                    break
    return pa.array(converted_values, column.arrow_type)


def find_out_of_range_times(array: pa.Array, kind: str) -> pa.Array:
    """Return a mask of the timestamps or dates outside the years 1 to 9999."""
    numbers, (low, high) = array.view(pa.int64() if kind == "timestamp" else pa.int32()), _RANGES[kind]
    return pc.or_(pc.less(numbers, low), pc.greater(numbers, high))


def _check_limits(array: pa.Array, column: Column, row_errors: RowErrors) -> None:
    def reject_rows(invalid_mask: pa.Array, problem: str) -> None:
        row_errors.add_errors_where(
            invalid_mask, column.name, lambda row: f"{format_value(array[row].as_py())} {problem}"
        )

    kind = column.kind
    if column.is_required and array.null_count:
        reason = "a value is required"
        row_errors.add_errors_where(array.is_null(), column.name, lambda _: reason, ErrorCode.MISSING_VALUE)
    if kind == "double":
        if (finite_mask := pc.is_finite(array)).false_count:
            reject_rows(pc.invert(finite_mask), "is not a finite number; publish NULL instead")
    elif kind == "text":
        if arrow.contains_nul_byte(text_bytes := memoryview(array.buffers()[2] or b"")):
            reject_rows(pc.match_substring(array, "\0"), "contains a NUL character")
        # Byte lengths are cheaper to compute than character counts, and almost always suffice.
        if (
            column.length
            and len(text_bytes) > column.length
            and (pc.max(pc.binary_length(array)).as_py() or 0) > column.length
        ):
            reject_rows(pc.greater(pc.utf8_length(array), column.length), f"is longer than {column.sql_type} allows")
    elif kind in _RANGES:
        reason = "it is outside the years 1 to 9999; a number must be epoch seconds"
        row_errors.add_errors_where(find_out_of_range_times(array, kind), column.name, lambda _: reason)
