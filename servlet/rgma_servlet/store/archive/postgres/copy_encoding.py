"""Transfers Arrow tables to and from PostgreSQL with COPY.

Rows are written in the binary format, which needs no escaping and no parsing on the server: each row is a 16-bit
field count, and each field a 32-bit length (-1 for NULL) and a big-endian value. Rows are read as CSV.
"""

import array
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rgma.codec.arrow import get_raw_bytes
from rgma_servlet.common.postgresql import Session
from rgma_servlet.model.tables import Column
from rgma_servlet.store.archive.postgres.layout import PRODUCER_ID_COLUMN, TYPES, format_column_names, quote_identifier

_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_TRAILER = b"\xff\xff"
_NULL = struct.pack(">i", -1)
# PostgreSQL's epoch is 2000-01-01.
_EPOCH_DAYS = 10_957
_EPOCHS = {"date": _EPOCH_DAYS, "timestamp": _EPOCH_DAYS * 86_400_000_000}
# Small enough for the socket buffer, so that the server stores one batch while the next is encoded.
_WRITE_BATCH_ROWS = 8192
_READ_CHUNK_BYTES = 4 << 20


def get_arrow_type(column: Column) -> pa.DataType:
    return pa.uint64() if column.name == PRODUCER_ID_COLUMN else column.arrow_type


def copy_in(session: Session, relation: str, columns: Sequence[Column], tuples: pa.Table) -> None:
    """Write `tuples` to `relation`, whose columns must have exactly their `TYPES`: binary COPY does not check them."""
    with _open_copy(session, f"COPY {relation} ({format_column_names(columns)}) FROM STDIN (FORMAT binary)") as copy:
        copy.write(_HEADER)
        for start in range(0, len(tuples), _WRITE_BATCH_ROWS):
            copy.write(_encode_rows(columns, tuples.slice(start, _WRITE_BATCH_ROWS)))
        copy.write(_TRAILER)


def copy_csv_in(session: Session, relation: str, chunks: Iterable[bytes]) -> None:
    with _open_copy(session, f"COPY {relation} FROM STDIN (FORMAT csv)") as copy:
        for chunk in chunks:
            copy.write(chunk)


@contextmanager
def copy_out(
    session: Session, columns: Sequence[Column], source: str, system_columns: Sequence[str] = ()
) -> Iterator[Iterator[pa.Table]]:
    """Yield an iterator of Arrow tables. `source` is the SQL after FROM. `system_columns` are returned as text."""
    select_list = [*(f"{quote_identifier(column.name)}::{TYPES[column.kind]}" for column in columns), *system_columns]
    fields = [(column.name, column.arrow_type) for column in columns]
    schema = pa.schema([*fields, *((f"Rgma{name}", pa.string()) for name in system_columns)])
    # The empty first field stops Arrow from treating the start of a text value as a byte order mark.
    statement = f"COPY (SELECT NULL, {', '.join(select_list)} FROM {source}) TO STDOUT (FORMAT csv)"
    with _open_copy(session, statement) as copy:
        yield (_decode_csv(chunk, schema) for chunk in _read_chunks(copy))


@contextmanager
def _open_copy(session: Session, statement: str) -> Iterator[Any]:
    driver: Any = session.connection.driver_connection
    with driver.cursor() as cursor, cursor.copy(statement) as copy:
        yield copy


def _encode_rows(columns: Sequence[Column], tuples: pa.Table) -> memoryview:
    fragments: list[Any] = [struct.pack(">h", len(columns))]
    for column in columns:
        values = tuples[column.name]
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
        if values.type != (arrow_type := get_arrow_type(column)):
            values = values.cast(arrow_type)
        for fragment in _encode_field(column, values):
            if isinstance(fragment, bytes) and isinstance(fragments[-1], bytes):
                fragments[-1] += fragment
            else:
                fragments.append(fragment)
    if len(fragments) == 1:
        return memoryview(fragments[0] * len(tuples))
    fragments = [
        pa.scalar(fragment, pa.binary()) if isinstance(fragment, bytes) else fragment for fragment in (*fragments, b"")
    ]
    rows = pc.binary_join_element_wise(*fragments, null_handling="replace")
    _, offsets, data = rows.buffers()
    return memoryview(data).cast("B")[: memoryview(offsets).cast("i")[len(rows)]]


def _encode_field(column: Column, values: pa.Array) -> list[Any]:
    """Return a column's encoded lengths and values. A constant is returned as bytes, which are cheaper to join."""
    if values.null_count == len(values):
        return [_NULL]
    if column.kind == "text":
        lengths = pc.binary_length(values)
        return [_to_big_endian(lengths.fill_null(-1) if values.null_count else lengths), values.view(pa.binary())]
    if column.kind == "boolean":
        numbers = values.cast(pa.int8())
    else:
        numbers = values.view(pa.int32() if column.kind == "date" else pa.int64())
    if epoch := _EPOCHS.get(column.kind):
        numbers = pc.subtract(numbers, pa.scalar(epoch, numbers.type))
    length = struct.pack(">i", numbers.type.byte_width)
    if not values.null_count:
        return [length, _to_big_endian(numbers)]
    is_valid = values.is_valid()
    return [pc.if_else(is_valid, length, _NULL), pc.if_else(is_valid, _to_big_endian(numbers), b"")]


def _to_big_endian(numbers: pa.Array) -> pa.Array | bytes:
    byte_width, raw = numbers.type.byte_width, get_raw_bytes(numbers)
    if raw == raw[:byte_width] * len(numbers):
        return raw[:byte_width][::-1]
    swapped = array.array({1: "b", 4: "i", 8: "q"}[byte_width], raw)
    swapped.byteswap()
    return pa.Array.from_buffers(pa.binary(byte_width), len(numbers), [None, pa.py_buffer(swapped)]).cast(pa.binary())


def _read_chunks(copy: Any) -> Iterator[bytearray]:
    """Yield chunks that end at row boundaries, since the server sends one message per row."""
    chunk = bytearray()
    for row in copy:
        chunk += row
        if len(chunk) >= _READ_CHUNK_BYTES:
            yield chunk
            chunk = bytearray()
    if chunk:
        yield chunk


def _decode_csv(chunk: bytearray, schema: pa.Schema) -> pa.Table:
    tuples = pyarrow.csv.read_csv(
        pa.BufferReader(chunk),
        pyarrow.csv.ReadOptions(column_names=["Rgma", *schema.names], block_size=len(chunk) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=schema,
            include_columns=schema.names,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
            true_values=["t"],
            false_values=["f"],
        ),
    )
    if PRODUCER_ID_COLUMN not in schema.names:
        return tuples
    producer_ids = tuples[PRODUCER_ID_COLUMN].combine_chunks().view(pa.uint64())
    return tuples.set_column(schema.get_field_index(PRODUCER_ID_COLUMN), PRODUCER_ID_COLUMN, producer_ids)
