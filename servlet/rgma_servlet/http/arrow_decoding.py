"""Decodes a request's Arrow IPC stream, rejecting it before it expands beyond `max_request_size`."""

import struct

import pyarrow as pa
import pyarrow.compute as pc

from rgma.codec import arrow, wire
from rgma.codec.arrow_sizes import get_decoded_size
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.common.request_memory import BYTES_PER_VALUE, CURRENT_REQUEST, reserve_memory
from rgma_servlet.validation.vectors import ColumnPayload, Values

# Field indexes of the tables in Arrow's Message.fbs.
_MESSAGE_HEADER, _DICTIONARY_DATA, _BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 1, 2, 3
# Arrow 0.17 marked compression with this metadata key, and its reader still honours it.
_LEGACY_COMPRESSION_KEY = b"ARROW:experimental_compression"


def decode_arrow(body: bytes) -> ColumnPayload:
    """Decode `body`. Raises `PermanentError`: `bad_request` if it is malformed, `too_large` if it exceeds the limit."""
    try:
        # Arrow's reader does not detect a stream that was truncated between two batches.
        if not body.endswith(arrow.END_OF_STREAM):
            raise ValueError("it has no end marker")
        messages = pa.ipc.MessageReader.open_stream(body)
        _reserve_size(sum(_get_decompressed_size(message) for message in messages if message.type != "schema"))
        return _read_columns(pa.ipc.open_stream(body))
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise PermanentError(ErrorCode.BAD_REQUEST, f"the request is not a valid Arrow IPC stream: {error}") from None


def _reserve_size(size: int) -> None:
    if (memory := CURRENT_REQUEST.get()) and size > (max_size := memory.max_request_size):
        raise PermanentError(
            ErrorCode.TOO_LARGE,
            f"the request's Arrow data decodes to {size:,} bytes or more, and max_request_size is {max_size:,}; "
            "send smaller vectors",
        )
    reserve_memory(size)


def _read_columns(reader: pa.RecordBatchReader) -> ColumnPayload:
    """Decode each batch before reading the next, because every dictionary delta copies the dictionary."""
    types = reader.schema.types
    chunks: list[list[pa.Array]] = [[] for _ in types]
    size = value_count = 0
    for batch in reader:
        value_count += len(batch) * len(types)
        reserve_memory(value_count * BYTES_PER_VALUE)
        batch.validate()
        arrays = [array if _is_supported(array.type) else _get_validity(array) for array in batch.columns]
        size += sum(map(get_decoded_size, arrays))
        _reserve_size(size)
        for column_chunks, array in zip(chunks, arrays, strict=True):
            array.validate(full=True)
            column_chunks.append(_decode_array(array))
    return ColumnPayload(reader.schema.names, list(map(_join_chunks, chunks, types, strict=True)))


def _is_supported(arrow_type: pa.DataType) -> bool:
    return _is_plain(arrow_type.value_type if _is_encoded(arrow_type) else arrow_type)


def _get_validity(array: pa.Array) -> pa.Array:
    """Return a mask of the non-NULL values, from the top-level bitmap. The unvalidated child arrays are not read."""
    if bitmap := array.buffers()[0]:
        return pa.Array.from_buffers(pa.bool_(), len(array), [None, bitmap])
    return pa.repeat(True, len(array))


def _is_encoded(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_dictionary(arrow_type) or pa.types.is_run_end_encoded(arrow_type))


def _is_plain(arrow_type: pa.DataType) -> bool:
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _is_plain(arrow_type.storage_type)
    return not (_is_encoded(arrow_type) or pa.types.is_nested(arrow_type))


def _decode_array(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return _decode_array(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        run_indexes = pa.RunEndEncodedArray.from_arrays(array.run_ends, pa.arange(0, len(array.run_ends)))
        return _decode_array(array.values).take(pc.run_end_decode(run_indexes[: len(array)]))
    return array.cast(pa.string()) if array.type == pa.string_view() else array


def _join_chunks(chunks: list[pa.Array], arrow_type: pa.DataType) -> Values:
    array = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks or [pa.nulls(0)])
    if _is_supported(arrow_type):
        return array
    # No column type holds a list or a struct. A placeholder lets validation name the row.
    placeholder = wire.UnsupportedValue(f"a value of Arrow type {arrow_type!s:.100}")
    return [placeholder if is_valid else None for is_valid in array.to_pylist()]


def _get_decompressed_size(message: pa.ipc.Message) -> int:
    """Return the total bytes of a batch's buffers. pyarrow does not report their sizes before it decompresses them."""
    metadata = message.metadata.to_pybytes()
    batch = _find_field(metadata, _read_integer("<I", metadata, 0), _MESSAGE_HEADER)
    if batch and message.type == "dictionary":
        batch = _find_field(metadata, batch, _DICTIONARY_DATA)
    if not batch or not (buffers := _find_field(metadata, batch, _BATCH_BUFFERS)):
        raise ValueError(f"a {message.type} message has no buffers")
    is_compressed = bool(_find_field(metadata, batch, _BATCH_COMPRESSION)) or _LEGACY_COMPRESSION_KEY in metadata
    entries = metadata[buffers + 4 : buffers + 4 + 16 * _read_integer("<I", metadata, buffers)]
    # A compressed buffer starts with its original length, or with -1 if it is stored uncompressed.
    return sum(
        max(length, _read_integer("<q", message.body or b"", offset) if is_compressed and length else 0)
        for offset, length in struct.iter_unpack("<QQ", entries)
    )


def _find_field(flatbuffer: bytes, table_offset: int, field_index: int) -> int | None:
    """Return the offset of the table or vector that a field refers to, or None if the field is absent."""
    vtable_offset = table_offset - _read_integer("<i", flatbuffer, table_offset)
    slot = 4 + 2 * field_index
    if slot >= _read_integer("<H", flatbuffer, vtable_offset):
        return None
    if not (field_offset := _read_integer("<H", flatbuffer, vtable_offset + slot)):
        return None
    return table_offset + field_offset + _read_integer("<I", flatbuffer, table_offset + field_offset)


def _read_integer(struct_format: str, data: bytes, offset: int) -> int:
    if not 0 <= offset < len(data):
        raise ValueError(f"offset {offset} is outside a message of {len(data)} bytes")
    return int(struct.unpack_from(struct_format, data, offset)[0])
