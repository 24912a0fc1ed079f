"""A vectorised parser for InfluxDB line protocol."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rgma.codec.arrow import wrap_text
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.common.request_memory import BYTES_PER_VALUE, reserve_table_memory
from rgma_servlet.ingest.agents.line_syntax import (
    FALSE_LITERALS,
    FLOAT_REGEX,
    MAX_AUTO_SECONDS,
    PRECISIONS,
    QUOTE_MARKER,
    TRUE_LITERALS,
    UNMASK_TABLE,
    is_integer_text,
    mask_separators,
    parse_masked_series,
    restore_line,
    unmask_text,
)
from rgma_servlet.ingest.agents.points import (
    ParsedRequest,
    Points,
    Rejection,
    check_value_count,
    describe_excess_keys,
)
from rgma_servlet.model.tables import TIMESTAMP

# For each syntax error. The lines of further measurements are attributed to the last of these.
_MAX_REJECTED_MEASUREMENTS = 100

_BOOLEAN_LITERALS = pa.array(TRUE_LITERALS + FALSE_LITERALS)
_parse_cached_series = lru_cache(maxsize=100_000)(parse_masked_series)


class _InvalidLinesError(Exception):
    """`lines` has the indices of the lines that are invalid for `reason`."""

    def __init__(self, lines: pa.Array, reason: str) -> None:
        self.lines, self.reason = lines, reason


def parse_lines(body: bytes, precision: str, max_key_count: int) -> ParsedRequest:
    """Parse `body`, whose timestamps have the unit `precision`, a key of `PRECISIONS`.

    A line with invalid syntax, or with more than `max_key_count` tags or fields, is returned as a rejection.
    """
    if precision not in PRECISIONS:
        reason = f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r:.20}"
        raise PermanentError(ErrorCode.BAD_REQUEST, reason)
    lines = pc.split_pattern(wrap_text(mask_separators(body)), "\n").values
    lines = pc.ascii_trim(lines, " \t\r")
    lines = lines.filter(pc.invert(pc.or_(pc.equal(lines, ""), pc.starts_with(lines, "#"))))
    rejections: list[Rejection] = []
    while True:  # Each iteration removes all the lines that have one kind of error.
        try:
            points = _parse_points(lines, PRECISIONS[precision], max_key_count) if len(lines) else []
            return ParsedRequest(points, rejections)
        except _InvalidLinesError as error:
            is_invalid = pc.is_in(pa.arange(0, len(lines)), error.lines.cast(pa.int64()))
            rejections += _build_rejections(lines.filter(is_invalid), error.reason)
            lines = lines.filter(pc.invert(is_invalid))


def _build_rejections(lines: pa.Array, reason: str) -> Iterator[Rejection]:
    """Yield a rejection for each measurement in the invalid `lines`."""
    measurements = lines
    for separator in " ,":
        measurements = pc.list_element(pc.split_pattern(measurements, separator, max_splits=1), 0)
    indices = pc.dictionary_encode(measurements.view(pa.binary())).indices
    for group in pc.value_counts(pc.min_element_wise(indices, _MAX_REJECTED_MEASUREMENTS - 1)).to_pylist():
        row = pc.index(indices, group["values"]).as_py()
        measurement, masked_line = (texts.view(pa.binary())[row].as_py() for texts in (measurements, lines))
        name, line = unmask_text(measurement.replace(QUOTE_MARKER, b"")), restore_line(masked_line)
        error = PermanentError(ErrorCode.BAD_ROW, f"unable to parse {line!r:.200}: {reason}")
        yield Rejection(name, group["counts"], error)


def _reject_lines(is_invalid: pa.Array, reason: str, lines: pa.Array | None = None) -> None:
    """Raise for the lines where `is_invalid` is true.

    `lines` gives each value's line index, unless there is one value per line.
    """
    if is_invalid.true_count:
        raise _InvalidLinesError(pc.indices_nonzero(is_invalid) if lines is None else lines.filter(is_invalid), reason)


def _parse_points(lines: pa.Array, precision: int | None, max_key_count: int) -> list[Points]:
    sections = pc.split_pattern(lines, " ")
    section_counts, starts = pc.list_value_length(sections), sections.offsets[:-1]
    is_malformed = pc.or_(pc.less(section_counts, 2), pc.greater(section_counts, 3))
    _reject_lines(is_malformed, "expected a series, fields and an optional timestamp")
    encoded = pc.dictionary_encode(sections.values.take(starts).view(pa.binary()))
    distinct_series = list(map(_parse_cached_series, encoded.dictionary.to_pylist()))
    if None in distinct_series:
        reason = "each tag must be a unique key=value; a backslash escapes the comma, space or = that follows it"
        _reject_lines(pa.array([series is None for series in distinct_series]).take(encoded.indices), reason)
    valid_series = [series for series in distinct_series if series]
    if any(is_excessive := [len(series.tags) > max_key_count for series in valid_series]):
        _reject_lines(pa.array(is_excessive).take(encoded.indices), describe_excess_keys(max_key_count))
    timestamp_indices = pc.if_else(pc.equal(section_counts, 3), pc.add(starts, 2), None)
    times, nanoseconds = _parse_timestamps(sections.values.take(timestamp_indices), precision)
    fields = _FieldValues(sections.values.take(pc.add(starts, 1)), max_key_count)
    names = pc.dictionary_encode(pa.array([series.measurement for series in valid_series]))
    if len(names.dictionary) == 1:
        name = valid_series[0].measurement
        all_points = Points.from_series(name, valid_series, encoded.indices, fields.build_columns(name), times)
        return [all_points._replace(nanoseconds=nanoseconds)]
    check_value_count("the request", len(names.dictionary), len(lines))
    measurement_indices, points = names.indices.take(encoded.indices), []
    for measurement_index, name in enumerate(names.dictionary.to_pylist()):
        is_selected = pc.equal(measurement_indices, measurement_index)
        series_indices = pc.dictionary_encode(encoded.indices.filter(is_selected))
        series = [valid_series[index] for index in series_indices.dictionary.to_pylist()]
        columns = fields.build_columns(name, is_selected)
        selected_points = Points.from_series(name, series, series_indices.indices, columns, times.filter(is_selected))
        points.append(selected_points._replace(nanoseconds=nanoseconds and nanoseconds.filter(is_selected)))
    return points


def _parse_timestamps(texts: pa.Array, precision: int | None) -> tuple[pa.Array, pa.Array | None]:
    """Return `Points.times` and `Points.nanoseconds`."""
    numbers = _convert_texts(texts, pa.int64(), is_integer_text, "the timestamp is not an integer")
    if precision is None:
        microseconds = _infer_microseconds(numbers)
        is_in_nanoseconds = pc.greater_equal(numbers, MAX_AUTO_SECONDS * 10**6)
        return microseconds.view(TIMESTAMP.arrow_type), _compute_remainders(pc.if_else(is_in_nanoseconds, numbers, 0))
    if precision < 1000:
        return pc.divide(numbers, 1000).view(TIMESTAMP.arrow_type), _compute_remainders(numbers)
    max_timestamp = (2**63 - 1) // (precision // 1000)
    is_out_of_range = pc.or_(pc.greater(numbers, max_timestamp), pc.less(numbers, -max_timestamp))
    _reject_lines(is_out_of_range.fill_null(False), "the timestamp is out of range")
    return pc.multiply(numbers, precision // 1000).view(TIMESTAMP.arrow_type), None


def _compute_remainders(nanoseconds: pa.Array) -> pa.Array | None:
    """Return the nanoseconds after each microsecond, or None if all are 0. NULL and times before 1970 count as 0."""
    nanoseconds = pc.max_element_wise(nanoseconds, 0)
    remainders = pc.subtract(nanoseconds, pc.multiply(pc.divide(nanoseconds, 1000), 1000))
    return remainders.cast(pa.uint16()) if pc.max(remainders).as_py() else None


def _infer_microseconds(timestamps: pa.Array) -> pa.Array:
    microseconds = pc.divide(timestamps, 1000)
    for units_per_second in (10**6, 10**3, 1):
        limit = MAX_AUTO_SECONDS * units_per_second
        has_unit = pc.and_(pc.less(timestamps, limit), pc.greater(timestamps, -limit))
        microseconds = pc.if_else(has_unit, pc.multiply(timestamps, 10**6 // units_per_second), microseconds)
    return microseconds


def _convert_texts(
    texts: pa.Array,
    arrow_type: pa.DataType,
    is_valid: Callable[[bytes], Any],
    reason: str,
    lines: pa.Array | None = None,
) -> pa.Array:
    try:
        return texts.cast(arrow_type)
    except pa.ArrowInvalid, UnicodeError:
        # The cast accepts more than `is_valid`, such as +1, and a line's validity must not depend on the other lines.
        is_invalid = [
            text is not None and not is_valid(text) and not _can_cast(text, arrow_type)
            for text in texts.view(pa.binary()).to_pylist()
        ]
        _reject_lines(pa.array(is_invalid), reason, lines)
        raise


def _can_cast(text: bytes, arrow_type: pa.DataType) -> bool:
    try:
        pa.array([text]).view(pa.string()).cast(arrow_type)
    except pa.ArrowInvalid, UnicodeError:
        return False
    return True


class _FieldValues:
    """The fields of all lines, converted by type."""

    def __init__(self, field_sets: pa.Array, max_key_count: int) -> None:
        field_lists = pc.split_pattern(field_sets, ",")
        if len(field_lists.values) > max_key_count:
            is_excessive = pc.greater(pc.list_value_length(field_lists), max_key_count)
            _reject_lines(is_excessive, describe_excess_keys(max_key_count))
        self._line_count, lines = len(field_sets), pc.list_parent_indices(field_lists)
        pairs = pc.split_pattern(field_lists.values, "=", max_splits=1)
        if len(pairs.values) < 2 * len(pairs):
            _reject_lines(pc.less(pc.list_value_length(pairs), 2), "a field must be key=value", lines)
        keys, values = pc.list_element(pairs, 0), pc.list_element(pairs, 1)
        _reject_lines(pc.equal(keys, ""), "a field key is empty", lines)
        encoded = pc.dictionary_encode(keys.view(pa.binary()))
        self._keys = list(map(unmask_text, encoded.dictionary.to_pylist()))
        # For each type: its values, and the line index and key index of each.
        self._values_by_type = [
            (converted, lines.filter(has_type), encoded.indices.filter(has_type))
            for has_type, converted in _convert_by_type(values, lines)
        ]

    def build_columns(self, measurement: str, is_selected: pa.Array | None = None) -> list[tuple[str, pa.Array]]:
        """Return each field's key and values, for all lines or those where `is_selected` is true.

        If a line repeats a key, the last value is used.
        """
        row_count, columns = self._line_count if is_selected is None else is_selected.true_count, []
        rows = None if is_selected is None else pc.subtract(pc.cumulative_sum(is_selected.cast(pa.int64())), 1)
        for values, lines, keys in self._values_by_type:
            if is_selected is not None and rows is not None:
                is_included = is_selected.take(lines)
                values, keys = values.filter(is_included), keys.filter(is_included)
                lines = rows.take(lines.filter(is_included))
            if len(values):
                used_keys = pc.dictionary_encode(keys)
                check_value_count(measurement, len(used_keys.dictionary), row_count)
                reserve_table_memory(measurement, len(used_keys.dictionary) * row_count * BYTES_PER_VALUE)
                target_indices = pc.add(pc.multiply(used_keys.indices.cast(pa.int64()), row_count), lines)
                scattered = pc.scatter(values, target_indices, max_index=len(used_keys.dictionary) * row_count - 1)
                for index, key in enumerate(used_keys.dictionary.to_pylist()):
                    columns.append((key, scattered.slice(index * row_count, row_count)))
        return [(self._keys[key], values) for key, values in sorted(columns, key=lambda column: column[0])]


def _convert_by_type(values: pa.Array, lines: pa.Array) -> Iterator[tuple[pa.Array, pa.Array]]:
    """For each type that occurs in `values`, yield a mask of the values that have it, and those values converted."""
    binary_values = values.view(pa.binary())
    is_text, is_boolean = pc.starts_with(binary_values, QUOTE_MARKER), pc.is_in(values, _BOOLEAN_LITERALS)
    is_integer = pc.and_not(pc.or_(pc.ends_with(binary_values, "i"), pc.ends_with(binary_values, "u")), is_text)
    is_float = pc.invert(pc.or_(pc.or_(is_text, is_boolean), is_integer))
    if is_float.true_count:
        reason = "a field value must be a number, a boolean or a quoted string"
        texts = values.filter(is_float)
        yield is_float, _convert_texts(texts, pa.float64(), FLOAT_REGEX.fullmatch, reason, lines.filter(is_float))
    if is_integer.true_count:
        reason = "an integer must be signed and fit in 64 bits"
        digits = pc.binary_slice(binary_values.filter(is_integer), 0, -1).view(pa.string())
        yield is_integer, _convert_texts(digits, pa.int64(), is_integer_text, reason, lines.filter(is_integer))
    if is_boolean.true_count:
        yield is_boolean, pc.is_in(values.filter(is_boolean), _BOOLEAN_LITERALS[: len(TRUE_LITERALS)])
    if is_text.true_count:
        texts = pc.binary_replace_slice(binary_values.filter(is_text), 0, 1, "")
        _, offsets, data = texts.buffers()
        unmasked = pa.py_buffer(bytes(data).translate(UNMASK_TABLE))
        yield is_text, pa.Array.from_buffers(pa.string(), len(texts), [None, offsets, unmasked])
