"""The JSON text of harvested values. Checkpoints store hashes of it, so the encoding must not change."""

import json
import math
from datetime import date, time

import msgspec

_INTEGER_RANGE = range(-(2**63), 2**64)
# From this magnitude, a float is written with an exponent.
_MIN_EXPONENT_FLOAT = 1e16


def encode_json(value: object, sort_keys: bool = False) -> bytes:
    """Encode `value` compactly. Dates and times become ISO 8601, and other types that JSON lacks their `str`."""
    try:
        return msgspec.json.encode(_normalize_value(value), order="sorted" if sort_keys else None)
    except OverflowError, RecursionError:
        return json.dumps(value, default=str, sort_keys=sort_keys, separators=(",", ":")).encode()


def _normalize_value(value: object) -> object:
    """Raises `OverflowError` for an integer beyond 64 bits: the json module encodes such a record."""
    match value:
        case dict():
            return {key: item if type(item) is str else _normalize_value(item) for key, item in value.items()}
        case int() if value not in _INTEGER_RANGE:
            raise OverflowError
        case float() if _MIN_EXPONENT_FLOAT <= abs(value) < math.inf:
            return msgspec.Raw(repr(value))  # msgspec omits the plus sign of 1e+16.
        case None | str() | int() | float():
            return value
        case list() | tuple():
            return list(map(_normalize_value, value))
        case date() | time():
            return value.isoformat()
        case _:
            return str(value)
