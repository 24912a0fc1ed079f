"""Scalar conversion rules and error messages for each column type."""

import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, NoReturn

from rgma.codec import wire
from rgma.errors import format_value

_SUBMICROSECOND_FRACTION = re.compile(r"[.,]\d{6}0*[1-9]")
_ALL_DIGITS = re.compile(r"[\d.]+")
MIN_TIMESTAMP_MICROS = wire.to_micros(datetime.min.replace(tzinfo=UTC))
MAX_TIMESTAMP_MICROS = wire.to_micros(datetime.max.replace(tzinfo=UTC))


class ConversionError(Exception):
    """A value cannot be converted to a column's type. The message gives the reason."""


def _reject_value(value: object, problem: str) -> NoReturn:
    raise ConversionError(f"{format_value(value)} {problem}")


def _convert_integer(value: Any) -> int:
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    # From 2**53 upwards, a float does not identify a unique integer.
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if type(value) is Decimal and value.is_finite() and value.adjusted() < 38 and value == value.to_integral_value():
        value = int(value)
    if type(value) is not int:
        _reject_value(value, "is not an integer")
    if not -(2**63) <= value < 2**63:
        _reject_value(value, "does not fit in 64 bits")
    return value


def _convert_double(value: Any) -> float:
    if type(value) is Decimal and value.is_finite():
        if Decimal(repr(float(value))) != value:
            _reject_value(value, "would be rounded as a DOUBLE")
        return float(value)
    if type(value) is int and not (value.bit_length() < 1024 and float(value) == value):
        _reject_value(value, "would be rounded as a DOUBLE")
    if type(value) not in (int, float):
        _reject_value(value, "is not a number")
    return float(value)


def _convert_boolean(value: Any) -> bool:
    if type(value) is not bool:
        _reject_value(value, "is not true or false")
    return value


def _convert_text(value: Any) -> str:
    if type(value) is not str:
        _reject_value(value, "is not text")
    try:
        value.encode()
    except UnicodeError:
        _reject_value(value, "is not valid Unicode")
    return value


def _parse_iso(temporal_type: Any, text: str, example: str) -> Any:
    if _SUBMICROSECOND_FRACTION.search(text):
        _reject_value(text, "is finer than a microsecond, and would be rounded")
    try:
        return temporal_type.fromisoformat(text)
    except ValueError as error:
        cause = "" if "isoformat" in str(error) else f": {error}"
        _reject_value(text, f"is not an ISO 8601 {temporal_type.__name__} such as {example}{cause}")


def _convert_date(value: Any) -> date:
    parsed_date = _parse_iso(date, value, "2026-03-31") if type(value) is str else value
    if type(parsed_date) is not date:
        _reject_value(value, "is not a date")
    return parsed_date


def _convert_time(value: Any) -> time:
    parsed_time = _parse_iso(time, value, "14:30:00") if type(value) is str else value
    if type(parsed_time) is not time or parsed_time.tzinfo is not None:
        _reject_value(value, "is not a time of day without a zone")
    if type(value) is str and value.removeprefix("T").startswith("24"):
        _reject_value(value, "would be stored as 00:00; the maximum TIME is 23:59:59.999999")
    return parsed_time


def convert_timestamp(value: Any) -> int:
    """Convert an aware datetime, ISO 8601 text or epoch seconds to epoch microseconds, or raise `ConversionError`."""
    if type(value) is str:
        # `fromisoformat` would parse some digit strings as dates, such as 1701011200 as the year 1701.
        if _ALL_DIGITS.fullmatch(value):
            _reject_value(value, "is text; give epoch seconds as a number, or ISO 8601 such as 2026-03-31T14:30:00Z")
        parsed_datetime = _parse_iso(datetime, value, "2026-03-31T14:30:00Z")
        micros = wire.to_micros(parsed_datetime if parsed_datetime.tzinfo else parsed_datetime.replace(tzinfo=UTC))
    elif isinstance(value, datetime):
        if value.utcoffset() is None:
            _reject_value(value, "has no time zone; give an aware datetime, such as datetime.now(UTC)")
        micros = wire.to_micros(value)
    elif type(value) is int or (type(value) is float and math.isfinite(value)):
        integer_seconds = math.floor(value)
        micros = integer_seconds * 1_000_000 + round((value - integer_seconds) * 1_000_000)
    else:
        _reject_value(value, "is not a timestamp")
    if not MIN_TIMESTAMP_MICROS <= micros <= MAX_TIMESTAMP_MICROS:
        _reject_value(value, "is outside the years 1 to 9999; a number must be epoch seconds")
    return micros


# By column kind. Each converter returns a value that Arrow accepts, or raises ConversionError.
CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "integer": _convert_integer,
    "double": _convert_double,
    "boolean": _convert_boolean,
    "text": _convert_text,
    "date": _convert_date,
    "time": _convert_time,
    "timestamp": convert_timestamp,
}
