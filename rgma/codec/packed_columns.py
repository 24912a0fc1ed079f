"""Packed columns: many values of one type in one buffer, so that neither side loops over them in Python.

A packed column is `{"type": ..., "data": bytes, "nulls": bytes}`. A plain list is valid wherever one is.

- `data`, for `text` and `hugeint`: UTF-8 strings joined by NUL, which no value may contain.
- `data`, for other types: 8 little-endian bytes per value. It is a double, or an integer that counts days for `date`
  and microseconds for `timestamp`, `time` and `interval`.
- `nulls`: the indices of the NULL values, as 8-byte integers.
- `picks`, if the column is dictionary-encoded: a 4-byte index for each row. `data` and `nulls` then describe only the
  distinct values.
"""

import struct
import sys
from array import array
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import repeat
from operator import countOf
from typing import Any

lazy import msgspec

from rgma.codec import wire
lazy from rgma.codec.timestamps import pack_timestamps

Column = dict[str, Any] | list[Any]

# Fewer values would not repay the import of msgspec.
_MIN_MSGSPEC_VALUES = 256
_TO_TIMESTAMP = (wire.MICROSECOND.__mul__, wire.EPOCH.__add__)
# The functions to apply in order. All are built-ins, so no bytecode runs for each value.
_CONVERSIONS: dict[str, tuple[Callable[[Any], object], ...]] = {
    "hugeint": (int,),
    "boolean": (bool,),
    "timestamp": _TO_TIMESTAMP,
    "date": (timedelta, wire.EPOCH.date().__add__),
    "time": (*_TO_TIMESTAMP, datetime.time),
    "interval": (wire.MICROSECOND.__mul__,),
}


def pack_column(values: list[Any], is_stable: bool = True) -> Column:
    """Pack `values` if all have the same supported type. Otherwise return the list, for the servlet to validate.

    Unless `is_stable`, numbers of a subclass, such as an `IntEnum`, may be packed too. That check is faster.
    """
    value_type, count = type(values[0]), len(values)
    try:
        if value_type is str:
            if "\0" not in "".join(values):
                return {"type": "text", "data": "\0".join(values).encode()}
        elif value_type in (float, int, datetime) and _has_only_type(values, value_type, is_stable):
            # Unlike `struct.pack`, the method takes no other argument, so the values are copied once less.
            if value_type is float:
                return {"type": "double", "data": struct.Struct(f"<{count}d").pack(*values)}
            if value_type is int:
                return {"type": "integer", "data": struct.Struct(f"<{count}q").pack(*values)}
            return {"type": "timestamp", "data": pack_timestamps(values)}
    except TypeError, ValueError, OverflowError, struct.error:
        pass
    return values


def _has_only_type(values: list[Any], value_type: type, is_stable: bool) -> bool:
    """It may raise `TypeError`, `ValueError` or `OverflowError` instead of returning False."""
    if is_stable or value_type is datetime or len(values) < _MIN_MSGSPEC_VALUES:
        return countOf(map(type, values), value_type) == len(values)
    if value_type is int:
        return bool(msgspec.convert(values, list[int]))
    # That conversion would accept integers as floats. In msgpack, only a float is this tag and 8 bytes.
    tags = msgspec.msgpack.encode(values)[len(wire.pack_array_header(len(values))) :: 9]
    return tags == b"\xcb" * len(values)


def unpack_numbers(data: bytes, type_code: str = "q") -> Sequence[Any]:
    """Decode little-endian `data` as an array of `type_code`."""
    values: array[Any] = array(type_code, data)
    if sys.byteorder == "big":
        values.byteswap()
    return values


def unpack_column(column: Column, convert_eagerly: bool = False) -> Iterable[Any]:
    """Return the values of `column`. Timestamps and the like are converted on access, unless `convert_eagerly`."""
    if isinstance(column, list):
        return column
    type_name, data = column["type"], column["data"]
    values: Iterable[Any]
    if type_name in ("text", "hugeint"):
        values = data.decode().split("\0")
    else:
        values = unpack_numbers(data, "d" if type_name == "double" else "q")
    for convert in (conversions := _CONVERSIONS.get(type_name, ())):
        values = map(convert, values)
    if conversions and convert_eagerly:
        values = list(values)
    if nulls := column.get("nulls"):
        values = list(values)
        for row in unpack_numbers(nulls):
            values[row] = None
    if "picks" in column:
        return map(list(values).__getitem__, unpack_numbers(column["picks"], "i"))
    return values


@lru_cache(maxsize=256)
def get_row_type(column_names: tuple[str, ...]) -> Any:
    return namedtuple("Row", column_names, rename=True)


def unpack_rows(column_names: tuple[str, ...], columns: list[Column], convert_eagerly: bool = False) -> Iterator[Any]:
    """Return a lazy iterator of named tuples, so that the memory of consumed rows is reused while it is cached."""
    column_values = map(unpack_column, columns, repeat(convert_eagerly))
    return map(tuple.__new__, repeat(get_row_type(column_names)), zip(*column_values, strict=True))
