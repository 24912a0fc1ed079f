"""Parses cell text into values of the column's kind. The servlet's validation rules then check the values.

Arrow converts an entire column when its conversion is guaranteed exact. Other columns are parsed cell by cell.
"""

import contextlib
import math
import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from rgma_cli.loader import dates, epochs
from rgma_cli.loader.source import FormatOptions
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.validation.values import ConversionError
from rgma_servlet.validation.vectors import Values

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,4})?")
_INTEGER = re.compile(r"[-+]?[0-9]{1,400}")
_GROUPED_NUMBER = re.compile(r"[-+]?[0-9][0-9.]*[,' _\xa0\u202f][0-9,.' _\xa0\u202f]+")
_AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_UNAMBIGUOUS_DECIMAL_COMMA = re.compile(rf"(?!{_AMBIGUOUS_COMMA.pattern}$)[-+]?[0-9]+,[0-9]+")
_NONZERO_PATTERN = r"^[-+]?[0.]*[1-9]"
NULL_WORDS = ("null", "na", "n/a", "#n/a", "nan", "none", "nil", "-", r"\n")
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "1"), True) | dict.fromkeys(("false", "f", "no", "0"), False)
_SAMPLE_SIZE = 200


class ColumnParser:
    """Parses the cells of one column. A date order or decimal mark inferred from one chunk applies to later chunks."""

    def __init__(self, kind: str, options: FormatOptions) -> None:
        self._kind = kind
        self._zone = options.timezone if kind == "timestamp" else None
        self._date_order = options.date_order
        self._has_decimal_comma = options.decimal_comma
        self._null_markers = options.nulls

    def parse_cells(self, cells: pa.Array, on_error: Callable[[int, ConversionError], None]) -> Values:
        """Call `on_error` with the row index and error of each invalid cell, which becomes NULL."""
        if self._kind == "text":
            return cells
        # Match quoted and padded markers too. Those count as values only in a text column.
        if self._null_markers:
            is_marker = pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(self._null_markers, pa.string()))
            cells = pc.if_else(is_marker, None, cells)
        if not (self._zone or self._has_decimal_comma):
            with contextlib.suppress(pa.ArrowInvalid):
                if (values := _BULK_PARSERS[self._kind](cells)) is not None:
                    return values
        texts = [cell and cell.strip() for cell in cells.to_pylist()]
        distinct_texts = list(filter(None, dict.fromkeys(texts)))
        self._infer_format(distinct_texts)
        values_by_text: dict[str | None, object] = dict(
            zip(distinct_texts, map(self._try_parse, distinct_texts), strict=True)
        )
        converted = list(map(values_by_text.get, texts))
        for row, value in enumerate(converted):
            if isinstance(value, ConversionError):
                on_error(row, value)
                converted[row] = None
        return converted

    def _infer_format(self, texts: list[str]) -> None:
        if self._kind in ("date", "timestamp") and self._date_order is None:
            self._date_order = dates.infer_date_order(texts)
        if self._kind == "double" and self._has_decimal_comma is None and not any("." in text for text in texts):
            self._has_decimal_comma = any(map(_UNAMBIGUOUS_DECIMAL_COMMA.fullmatch, texts)) or None

    def _try_parse(self, text: str) -> object:
        try:
            if text.lower() in NULL_WORDS:
                raise ConversionError(f"is not a valid {self._kind}; if it means NULL, pass --null '{text}'")
            return self._parse_cell(text)
        except ConversionError as error:
            return error

    def _parse_cell(self, text: str) -> object:
        if self._kind in ("integer", "double"):
            return (_parse_integer if self._kind == "integer" else _parse_double)(self._normalize_decimal_mark(text))
        if self._kind == "timestamp" and _NUMBER.fullmatch(text):
            return epochs.parse_epoch(text)
        if self._kind in ("timestamp", "date"):
            iso_text = dates.to_iso(text, self._date_order, self._zone)
            return iso_text.removesuffix("T00:00:00") if self._kind == "date" else iso_text
        return _parse_boolean(text) if self._kind == "boolean" else dates.normalize_time(text)

    def _normalize_decimal_mark(self, text: str) -> str:
        if self._has_decimal_comma:
            if "." in text:
                raise ConversionError("has a point, in a column whose decimal mark is a comma")
            return text.replace(",", ".")
        if self._kind == "double" and self._has_decimal_comma is None and _AMBIGUOUS_COMMA.fullmatch(text):
            raise dates.AmbiguousValueError(
                "may have a decimal comma or a thousands separator; for the first, pass --decimal-comma"
            )
        return text


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def has_decimal_comma(cells: pa.Array) -> bool:
    return bool(pc.match_substring_regex(cells[:_SAMPLE_SIZE], r"^\s*[-+]?[0-9][0-9.]*,[0-9]+\s*$").true_count)


def find_ambiguous_points(cells: pa.Array) -> pa.Array:
    """Return a mask of the cells such as 1.200, or all false if another cell shows that the point is a decimal mark."""
    is_ambiguous = pc.match_substring_regex(cells, r"^\s*[-+]?[1-9][0-9]{0,2}\.[0-9]{3}\s*$")
    is_decimal = pc.match_substring_regex(cells.filter(pc.invert(is_ambiguous)), r"^[^.,]*\.[^.,]*$")
    return pc.and_(is_ambiguous, not is_decimal.true_count)


def _parse_integer_column(cells: pa.Array) -> pa.Array | None:
    # Arrow also parses hexadecimal, with wraparound on overflow.
    return None if pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-")).false_count else cells.cast(pa.int64())


def _parse_double_column(cells: pa.Array) -> pa.Array | None:
    values = cells.cast(pa.float64())
    may_be_rounded = pc.less(pc.abs(values), 2.0**53).false_count
    underflow_count = pc.match_substring_regex(cells.filter(pc.equal(values, 0.0)), _NONZERO_PATTERN).true_count
    return None if may_be_rounded or underflow_count else values


def _parse_timestamp_column(cells: pa.Array) -> pa.Array | None:
    # A failed cast of an entire column is slow, so the first cell selects the format.
    first_cell = cells.drop_null()[:1]
    if pc.match_substring_regex(first_cell, r"^[0-9.]+$").true_count:
        return epochs.parse_epoch_column(cells)
    if pc.match_substring_regex(cells[:_SAMPLE_SIZE], r"\.\d{7}").true_count:
        cells = pc.replace_substring_regex(cells, r"(\.\d{6})\d+", r"\1")
    has_zone = pc.match_substring_regex(first_cell, r":.*[Z+-]").true_count
    return cells.cast(TIMESTAMP.arrow_type if has_zone else pa.timestamp("us")).cast(TIMESTAMP.arrow_type)


_BULK_PARSERS: dict[str, Callable[[pa.Array], pa.Array | None]] = {
    "integer": _parse_integer_column,
    "double": _parse_double_column,
    "boolean": lambda cells: cells.cast(pa.bool_()),
    "timestamp": _parse_timestamp_column,
    "date": lambda cells: cells.cast(pa.date32()),
    "time": lambda _: None,
}


def _check_number(text: str) -> None:
    if not _NUMBER.fullmatch(text):
        hint = "; write a decimal point, and no thousands separator" if _GROUPED_NUMBER.fullmatch(text) else ""
        raise ConversionError(f"is not a number{hint}")


def _parse_integer(text: str) -> int:
    _check_number(text)
    # A data frame writes 5.0 for an integer in a column with missing values. 1.2E+15 may have lost digits.
    integer_part, _, fraction = text.partition(".")
    if fraction.strip("0") or not _INTEGER.fullmatch(integer_part):
        raise ConversionError("is not an integer")
    return int(integer_part)


def _parse_double(text: str) -> float:
    _check_number(text)
    value = float(text)
    if math.isinf(value) or (value == 0 and re.match(_NONZERO_PATTERN, text)):
        raise ConversionError("is outside the range of a DOUBLE")
    return int(text) if abs(value) >= 2**53 and _INTEGER.fullmatch(text) else value


def _parse_boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(text.lower())) is None:
        raise ConversionError("is not true or false")
    return value
