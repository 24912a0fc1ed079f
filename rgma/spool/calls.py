"""The records in a spool's log, and their grouping into the operations that are sent."""

import struct
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from itertools import batched, chain
from typing import Any, NamedTuple

lazy import pyarrow as pa

from rgma.codec import request_body, wire
from rgma.codec.request_body import Body
lazy from rgma.codec import arrow

# A record is a list in one of these forms:
# OPEN, requested producer id, definition
# DECLARE, table, declaration or None
# ROWS, table, columns, call time, rows
# BODY, table or None for statements, content type, call time, data, key
OPEN, DECLARE, ROWS, BODY = range(4)
# msgpack can pack values that it cannot unpack, such as a dict with a tuple as a key.
_DECODE_ERRORS = (ValueError, TypeError, OverflowError)
# Few enough that their temporary lists are freed before the garbage collector has to traverse them.
_CALLS_PER_UNPACK = 128


@dataclass
class MergedInsert:
    """The rows of several inserts into one table, each with the time of its call in microseconds."""

    table: str
    columns: list[str] | None
    rows: list[Any] = field(default_factory=list)
    call_times: list[int] = field(default_factory=list)

    def encode_body(self) -> Body:
        time_fields = {"called": struct.pack(f"<{len(self.call_times)}q", *self.call_times)}
        return Body(wire.MSGPACK, wire.pack(request_body.rows_to_content(self.rows, self.columns) | time_fields))

    def split_in_half(self) -> list[MergedInsert]:
        """Return the two halves, or an empty list for a single row."""
        return [
            MergedInsert(self.table, self.columns, self.rows[half], self.call_times[half])
            for half in _slice_halves(self.rows)
        ]


class EncodedInsert(NamedTuple):
    """One insert whose body was encoded at the time of the call."""

    table: str | None
    content_type: str
    call_time: int
    data: bytes
    key: str | None

    def decode_rows(self) -> tuple[list[str] | None, list[Any]]:
        """Return the column names and the rows. An undecodable body is returned as one row: its repr."""
        try:
            if self.content_type == wire.ARROW:
                return None, arrow.from_ipc(self.data).to_pylist()
            return request_body.content_to_rows(wire.unpack(self.data))
        except _DECODE_ERRORS:
            return None, [repr(self.data)]

    def split_in_half(self) -> list[EncodedInsert]:
        """Return the two halves; or none for one row or statement, or if `key` identifies the complete body."""
        if self.key:
            return []
        if self.content_type == wire.ARROW:
            table = arrow.from_ipc(self.data)
            bodies = [
                request_body.encode_rows(_decode_dictionaries(table[half]), None)[0] for half in _slice_halves(table)
            ]
        else:
            columns, rows = self.decode_rows()
            halves = [rows[half] for half in _slice_halves(rows)]
            bodies = [
                request_body.encode_rows(half, columns)[0] if self.table else request_body.encode_statements(half)
                for half in halves
            ]
        return [self._replace(data=body.data) for body in bodies]


def _slice_halves(rows: Sized) -> list[slice]:
    middle = len(rows) // 2
    return [slice(middle), slice(middle, None)] if middle else []


def _decode_dictionaries(table: pa.Table) -> pa.Table:
    """A slice of a dictionary column keeps the complete dictionary, so its body would not shrink."""
    columns = [
        column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        for column in table.columns
    ]
    return pa.table(columns, names=table.column_names)


class OpenProducer(NamedTuple):
    requested_id: str
    definition: dict[str, Any]


class Declaration(NamedTuple):
    table: str
    fields: dict[str, Any] | None


class UndecodableCall(NamedTuple):
    reason: str
    payload_repr: str


Operation = MergedInsert | EncodedInsert | OpenProducer | Declaration | UndecodableCall


def decode_operations(payloads: Sequence[bytes | memoryview]) -> list[Operation]:
    """Decode log records. Inserts into one table are merged wherever that preserves the order of its tuples."""
    operations: list[Operation] = []
    open_vectors: dict[str, MergedInsert] = {}
    for call in chain.from_iterable(map(_unpack_calls, batched(payloads, _CALLS_PER_UNPACK, strict=False))):
        if call[0] == ROWS:
            _, table, columns, call_time, rows = call
            if (vector := open_vectors.get(table.lower())) is None or vector.columns != columns:
                operations.append(vector := MergedInsert(table, columns))
                open_vectors[table.lower()] = vector
            vector.rows += rows
            vector.call_times += [call_time] * len(rows)
        elif isinstance(call, UndecodableCall):
            operations.append(call)
        else:
            open_vectors.clear()
            operations.append({OPEN: OpenProducer, DECLARE: Declaration, BODY: EncodedInsert}[call[0]](*call[1:]))
    return operations


def _unpack_calls(payloads: Sequence[bytes | memoryview]) -> list[Any]:
    try:
        return wire.unpack_many(payloads)
    except _DECODE_ERRORS:
        return list(map(_unpack_call, payloads))


def _unpack_call(payload: bytes | memoryview) -> Any:
    try:
        return wire.unpack(payload)
    except _DECODE_ERRORS as error:
        return UndecodableCall(str(error), repr(bytes(payload)))
