"""Conversion between Arrow arrays and packed columns. Imported lazily, only by calls that use Arrow."""

import struct
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
lazy from pandas.api.types import infer_dtype  # type: ignore[import-untyped]

from rgma.codec.packed_columns import Column
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError

TYPES = {
    "integer": pa.int64(),
    "double": pa.float64(),
    "boolean": pa.bool_(),
    "text": pa.string(),
    "timestamp": pa.timestamp("us", "UTC"),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "interval": pa.duration("us"),
    "hugeint": pa.decimal128(38, 0),
}
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_TYPE_NAMES = {arrow_type: name for name, arrow_type in TYPES.items()}
_MIN_DICTIONARY_ROWS = 64
_SEARCH_BYTES = 1 << 20
_NUL = pa.scalar("\0")
_SPLIT_AT_NUL = pc.SplitPatternOptions("\0")


def get_type_name(arrow_type: pa.DataType) -> str:
    """Return the packed-column type name of `arrow_type`; "list" for any type that is not in `TYPES`."""
    return _TYPE_NAMES.get(arrow_type, "list")


def get_raw_bytes(numbers: pa.Array) -> bytes:
    """Return the value buffer of a fixed-width array, limited to the array's slice."""
    byte_width = numbers.type.byte_width
    return bytes(numbers.buffers()[1].slice(numbers.offset * byte_width, len(numbers) * byte_width))


def _array_from_bytes(data: bytes, arrow_type: pa.DataType) -> pa.Array:
    if len(data) % arrow_type.byte_width:
        raise ValueError(f"{len(data)} bytes is not a multiple of the value size ({arrow_type.byte_width} bytes)")
    return pa.Array.from_buffers(arrow_type, len(data) // arrow_type.byte_width, [None, pa.py_buffer(data)])


def wrap_text(data: bytes) -> pa.Array:
    """Return an array whose one string is `data`, which is neither copied nor checked to be UTF-8."""
    offsets = pa.py_buffer(struct.pack("=ii", 0, len(data)))
    return pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(data)])


def split_text(joined_texts: pa.Array) -> pa.Array:
    """Return the NUL-separated values in the one string of `joined_texts`."""
    return pc.call_function("split_pattern", [joined_texts], _SPLIT_AT_NUL).values


def contains_nul_byte(data: memoryview) -> bool:
    # Only `bytes` can be searched quickly. Slices reuse one allocation, and let other threads run.
    return any(b"\0" in bytes(data[start : start + _SEARCH_BYTES]) for start in range(0, len(data), _SEARCH_BYTES))


def _contains_nul(texts: pa.Array) -> bool:
    _, offsets, data = texts.buffers()
    bounds = memoryview(offsets).cast("i")
    start, stop = bounds[texts.offset], bounds[texts.offset + len(texts)]
    return data is not None and contains_nul_byte(memoryview(data)[start:stop])


def pack_array(array: pa.Array) -> Column:
    """Encode `array` as a packed column, or as a plain list if its values cannot be packed."""
    type_name = get_type_name(array.type)
    # Stored text never contains NUL, but a query can compute it.
    if type_name == "list" or (type_name == "text" and _contains_nul(array)):
        return list(array.to_pylist())
    if type_name not in ("integer", "double") and len(array) >= _MIN_DICTIONARY_ROWS:
        # Hosts and timestamps repeat. With a dictionary, the client creates one Python object per distinct value.
        encoded = pc.dictionary_encode(array, null_encoding="encode")
        if len(encoded.dictionary) <= len(array) // 2:
            return _pack_values(encoded.dictionary, type_name) | {"picks": get_raw_bytes(encoded.indices)}
    return _pack_values(array, type_name)


def _pack_values(array: pa.Array, type_name: str) -> dict[str, Any]:
    column: dict[str, Any] = {"type": type_name}
    if array.null_count:
        column["nulls"] = get_raw_bytes(pc.indices_nonzero(array.is_null()))
    if type_name in ("text", "hugeint"):
        list_array = pa.ListArray.from_arrays([0, len(array)], array.cast(pa.string()).fill_null("0"))
        return column | {"data": bytes(pc.binary_join(list_array, _NUL)[0].as_buffer())}
    if type_name != "double":
        array = (array.view(pa.int32()) if type_name == "date" else array).cast(pa.int64())
    return column | {"data": get_raw_bytes(array.fill_null(0) if array.null_count else array)}


def _decode_text(data: Any) -> pa.Array:
    if type(data) is not bytes:
        return pa.array([data], TYPES["text"])
    array = wrap_text(data)
    array.validate(full=True)  # Unlike `pa.array`, it releases the GIL.
    return array


def unpack_array(column: dict[str, Any]) -> pa.Array:
    """Decode a packed column into an Arrow array."""
    type_name, data = column["type"], column["data"]
    if type_name in ("text", "hugeint"):
        array = split_text(_decode_text(data))
    elif type_name in ("boolean", "date"):
        array = _array_from_bytes(data, pa.int64()).cast(pa.int32())
    else:
        array = _array_from_bytes(data, TYPES[type_name])
    if array.type != TYPES[type_name]:
        array = array.cast(TYPES[type_name])
    if nulls := column.get("nulls"):
        is_null = pc.is_in(pa.arange(0, len(array)), _array_from_bytes(nulls, pa.int64()))
        array = pc.if_else(is_null, None, array)
    return array.take(_array_from_bytes(column["picks"], pa.int32())) if "picks" in column else array


def unpack_table(columns: Sequence[dict[str, str]], frames: Sequence[list[Column]]) -> pa.Table:
    """Build a table from result `frames`. `columns` gives the `name` and `type` of each column."""
    arrays = []
    for index, column in enumerate(columns):
        chunks: list[Any] = [frame[index] for frame in frames]
        if column["type"] == "list":
            arrays.append(pa.array([value for chunk in chunks for value in chunk]))
        else:
            arrow_type = TYPES[column["type"]]
            chunks = [
                pa.array(chunk, arrow_type) if isinstance(chunk, list) else unpack_array(chunk) for chunk in chunks
            ]
            arrays.append(_narrow_hugeint(pa.chunked_array(chunks, arrow_type)))
    return pa.table(arrays, names=[column["name"] for column in columns])


def _narrow_hugeint(array: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast a 128-bit integer column (a sum) to int64 if every value fits, because data frames handle it badly."""
    try:
        return array.cast(pa.int64()) if array.type == TYPES["hugeint"] else array
    except pa.ArrowInvalid:
        return array


def to_table(data: Any) -> pa.Table:
    """Convert `data` to an Arrow table. Raises `PermanentError` (`bad_request`) if Arrow cannot read it."""
    try:
        return pa.table(data)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        cause = "; ".join(map(str, error.args))
        raise PermanentError(
            ErrorCode.BAD_REQUEST, f"the {type(data).__name__} cannot be read as a table: {cause}"
        ) from None


def from_pandas(frame: Any) -> pa.Table | None:
    """Convert a pandas data frame to an Arrow table, or return None if it must be encoded row by row.

    Arrow would coerce an object column to one type, or reject it without identifying the row.
    """
    if any(column.dtype == object and infer_dtype(column) != "string" for _, column in frame.items()):
        return None
    try:
        return pa.Table.from_pandas(frame, preserve_index=False)
    except pa.ArrowException, ValueError, OverflowError:
        return None


def from_ipc(data: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def to_ipc(table: pa.Table, compressed: bool = False) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4" if compressed else None, use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
