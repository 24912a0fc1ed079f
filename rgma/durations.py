"""Parsing and formatting of durations."""

import re
from datetime import timedelta

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, format_value

Duration = float | timedelta | str

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION_PATTERN = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|[smhdw])?")
_MAX_SECONDS = 1000 * 365 * 86400


def to_seconds(duration: object, parameter_name: str = "a duration") -> float:
    """Convert a number of seconds, a timedelta, or text such as 90s, 10m, 2h or 7d to seconds.

    Raises `PermanentError` (`bad_request`), naming `parameter_name`, if it is invalid or not within 0 to 1,000 years.
    """
    value = duration
    if isinstance(duration, timedelta):
        value = duration.total_seconds()
    elif isinstance(duration, str) and (match := _DURATION_PATTERN.fullmatch(duration.strip())):
        value = float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= _MAX_SECONDS:
        return float(value)
    reason = (
        f"{parameter_name} must be seconds or text such as 90s, 10m, 2h or 7d, from 0 to 1,000 years, "
        f"not {format_value(duration)}"
    )
    raise PermanentError(ErrorCode.BAD_REQUEST, reason)


def format_duration(duration: float) -> str:
    """Return the shortest text that `to_seconds` parses as `duration` seconds."""
    for unit in "dhm":
        if duration and duration % _SECONDS_PER_UNIT[unit] == 0:
            return f"{duration / _SECONDS_PER_UNIT[unit]:.0f}{unit}"
    return f"{duration:f}".rstrip("0").rstrip(".") + "s"
