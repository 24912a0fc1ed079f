"""Validates packed columns as the bytes that they arrived in, so that a publisher does not wait for their conversion.

It accepts only columns that already have their table's types, and reports no errors. `vectors.validate_vector` handles
every other vector.
"""

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Raw
from msgspec.msgpack import Decoder
from numpy.typing import NDArray

from rgma.errors import PermanentError
from rgma_servlet.model.tables import TIMESTAMP, Column, Table
from rgma_servlet.validation.rows import resolve_columns
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS

MAX_PACKED_COLUMNS = 4096
NUMBER_BYTES = 8
_NUMBER_KINDS = ("integer", "double", "timestamp")
# The bits of NumPy's unsigned integers.
_WINDOW_SIZES = (64, 32, 16, 8)
# The first byte of a msgpack map with fewer than 16 keys.
_SHORT_MAP_TAGS = range(0x80, 0x90)

# By column kind. Within the bounds of a double, it is finite, and an integer is converted exactly.
LIST_DECODERS: dict[str, Decoder[list[Any]]] = {
    "integer": Decoder(list[Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None]),
    "double": Decoder(list[Annotated[float, Meta(gt=-(2**53), lt=2**53)] | None]),
    "boolean": Decoder(list[bool | None]),
    "text": Decoder(list[str | None]),
}


class PackedVector(msgspec.Struct, forbid_unknown_fields=True):
    """The body of an insert. Each item of `packed` is a packed column or a list of values, still in msgpack."""

    packed: Annotated[list[Raw], Meta(min_length=1, max_length=MAX_PACKED_COLUMNS)]
    columns: Annotated[list[str], Meta(max_length=MAX_PACKED_COLUMNS)] | None = None

    @property
    def list_size(self) -> int:
        """The total size in bytes of the lists, which take a Python object for each value."""
        return sum(map(len, filter(_is_list, self.packed)))


class _PackedColumn(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    data: bytes
    nulls: Annotated[bytes, Meta(max_length=0)] = b""


class PackedTuples(msgspec.Struct):
    """Valid tuples. The dicts are by index in `Table.published_columns`, and a column in none of them is NULL."""

    row_count: int = 0
    # The `data` of packed columns.
    numbers: dict[int, bytes] = {}
    texts: dict[int, bytes] = {}
    # In msgpack, for `LIST_DECODERS`.
    lists: dict[int, Raw] = {}
    # The RgmaTimestamp of all the tuples, unless that column is in `numbers`.
    timestamp: int | None = None


_decode_vector, _decode_column = Decoder(PackedVector).decode, Decoder(_PackedColumn).decode


def try_decode_packed(body: bytes) -> PackedVector | None:
    try:
        return _decode_vector(body)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return None


def try_validate_packed(
    vector: PackedVector, table: Table, default_timestamp: int | None, max_timestamp: int
) -> PackedTuples | None:
    """Return the tuples, or None unless all are valid as they are. Timestamps are epoch microseconds."""
    try:
        columns = resolve_columns(vector.columns, len(vector.packed), table)
        values_by_name = {column.name: values for column, values in zip(columns, vector.packed, strict=True)}
        tuples = _check_columns(values_by_name, table, max_timestamp)
    except PermanentError, ValueError, KeyError, msgspec.DecodeError:
        return None
    if TIMESTAMP.name in values_by_name:
        return tuples
    tuples.timestamp = default_timestamp
    return tuples if default_timestamp is not None and default_timestamp <= max_timestamp else None


def _check_columns(values_by_name: dict[str, Raw], table: Table, max_timestamp: int) -> PackedTuples:
    """Raises `ValueError`, or `KeyError` for a list of an unsupported kind."""
    tuples, row_counts = PackedTuples(), set()
    for index, column in enumerate(table.published_columns):
        if (values := values_by_name.get(column.name)) is None:
            _require_true(not column.is_required)
        elif _is_list(values):
            tuples.lists[index] = values
            row_counts.add(_check_list(LIST_DECODERS[column.kind].decode(values), column))
        elif (packed := _decode_column(values)).type == column.kind == "text":
            tuples.texts[index] = packed.data
            row_counts.add(_check_texts(packed.data, column.length))
        else:
            _require_true(packed.type == column.kind)
            tuples.numbers[index] = packed.data
            max_time = max_timestamp if column is TIMESTAMP else MAX_TIMESTAMP_MICROS
            row_counts.add(_check_numbers(packed.data, column.kind, max_time))
    (tuples.row_count,) = row_counts
    _require_true(tuples.row_count > 0)
    return tuples


def _is_list(values: Raw) -> bool:
    return memoryview(values)[0] not in _SHORT_MAP_TAGS


def _require_true(condition: bool) -> None:
    if not condition:
        raise ValueError("the vector needs full validation")


def _check_list(values: list[Any], column: Column) -> int:
    """Return the number of values."""
    _require_true(not (column.is_required and None in values))
    if column.kind == "text":
        texts = list(filter(None, values))
        _require_true("\0" not in "".join(texts))
        _require_true(not column.length or max(map(len, texts), default=0) <= column.length)
    return len(values)


def _check_numbers(data: bytes, kind: str, max_time: int) -> int:
    """Return the number of values."""
    _require_true(kind in _NUMBER_KINDS and len(data) % NUMBER_BYTES == 0)
    if kind == "double":  # The exponent of an infinity or a NaN has every bit set.
        high_bytes = data[NUMBER_BYTES - 1 :: NUMBER_BYTES]
        _require_true(0x7F not in high_bytes and 0xFF not in high_bytes)
    elif kind == "timestamp":
        times = np.frombuffer(data, "<i8")
        _require_true(times.min() >= MIN_TIMESTAMP_MICROS and times.max() <= max_time)
    return len(data) // NUMBER_BYTES


def _check_texts(data: bytes, max_length: int | None) -> int:
    """Return the number of values."""
    if not data.isascii():
        data.decode()
    is_separator = np.frombuffer(data, np.uint8) == 0
    # Byte lengths are cheaper to compute than character counts, and almost always suffice.
    if max_length and not (
        _has_frequent_separators(is_separator, max_length) or _get_max_size(is_separator) <= max_length
    ):
        _require_true(max(map(len, data.decode().split("\0"))) <= max_length)
    return int(np.count_nonzero(is_separator)) + 1


def _has_frequent_separators(is_separator: NDArray[np.bool_], max_size: int) -> bool:
    """Return True if each window of up to half of `max_size` has a separator. Then no value can be longer than that."""
    window = next((size for size in _WINDOW_SIZES if 2 * size <= max_size), 0)
    if not window:
        return False
    bits = np.packbits(is_separator[: len(is_separator) - len(is_separator) % window])
    return bool(bits.view(f"u{window // 8}").all())


def _get_max_size(is_separator: NDArray[np.bool_]) -> int:
    """Return the size of the longest value."""
    return int(np.diff(is_separator.nonzero()[0], prepend=-1, append=len(is_separator)).max()) - 1
