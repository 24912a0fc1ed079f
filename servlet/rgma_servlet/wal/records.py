"""Encodes and decodes the records of a table's log. The package docstring describes the format.

Fields, and the types in `_RECORD_TYPES`, are stored by position, so they must never be reordered.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import replace
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.log import Record
from rgma_servlet.common.buffers import join_buffers
from rgma_servlet.common.request_memory import BYTES_PER_VALUE

VERSION = 2
_encode_msgpack, _decode_msgpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
# Returns the body of a small vector. Arrow's would take 500 bytes more, and ten times as long to build.
encode_rows: Callable[[Sequence[Sequence[Any]]], bytes] = _encode_msgpack
_decode_row_lists = msgspec.msgpack.Decoder(list[list[tuple[Any, ...]]]).decode


class IdempotencyRecord(NamedTuple):
    """Identifies a write, so that its retry is detected. A user's idempotency key is a series with one number."""

    # A hash of the idempotency key and its owner.
    series: bytes
    # The sequence number within the series.
    number: int
    # A hash of the request body, which distinguishes a retry from another write with the same key.
    digest: bytes


class Vector(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The header fields of a record that contains the tuples of one insert, or of several small ones."""

    # 0 for the rows of the registry.
    producer_id: int
    row_count: int
    column_count: int
    # Whether the tuples are stored in history, and in latest. These fields are also read by name, with getattr.
    history: bool
    latest: bool
    # In microseconds. With None, the table's retention applies.
    history_retention: int | None = None
    latest_retention: int | None = None
    idempotency_record: IdempotencyRecord | None = None
    # The external store that keeps the history of these tuples instead of the embedded store.
    store: str | None = None
    # Written by a roll-up or a watch: its checkpoint, and the size in bytes of its attachment at the end of the body.
    state: dict[str, Any] | None = None
    attachment_size: int = 0
    # Whether the body is from `encode_rows`, instead of an Arrow record batch. Added in version 2.
    has_row_body: bool = False
    # If the record joins several inserts: the producer id, row count and idempotency record of each, in order. They
    # replace `producer_id` and `idempotency_record`. Added in version 2.
    parts: Sequence[tuple[int, int, IdempotencyRecord | None]] = ()
    # For a body that expands when it is decoded: the size in bytes of its tuples as an Arrow batch. Added in version 2.
    decoded_size: int = 0
    # For line protocol: the nanoseconds by which each row's exact time follows its RgmaTimestamp, as little-endian
    # uint16. It is empty if all are 0. Added in version 2.
    nanoseconds: bytes | None = None
    # Whether the body is from `packed_bodies.encode_body`, or from `samples.encode_body`. Added in version 2.
    has_packed_body: bool = False
    has_sample_body: bool = False


class Cleanup(NamedTuple):
    """The header fields of a record that removes tuples: a clean-up or a DELETE."""

    # None for a DELETE, which removes the tuples of all producers, also from archivers and later replays.
    producer_ids: list[int] | None
    # DuckDB SQL, with the current time replaced by a constant.
    condition: str
    idempotency_record: IdempotencyRecord | None = None
    # For a DELETE: the timestamp range of the matching tuples, including those in archivers.
    since: int | None = None
    until: int | None = None


class LostRecord(NamedTuple):
    """A placeholder for a record that a repair discarded. Its time is an upper bound of the original record's time."""


_RECORD_TYPES: list[type[Vector] | type[Cleanup] | type[LostRecord]] = [Vector, Cleanup, LostRecord]


class LogEntry(msgspec.Struct, frozen=True, gc=False):
    """A decoded record. Times are in microseconds since the Unix epoch."""

    number: int
    time: int
    # The time of the previous record, which shows whether a trimmed log is still complete from a timestamp.
    previous_time: int
    content: Vector | Cleanup | LostRecord
    body: memoryview
    epoch: int

    def get_decoded_size(self, column_count: int) -> int:
        """Return the approximate size in bytes of the record's `Span.tuples`, in a table of `column_count` columns."""
        if type(vector := self.content) is not Vector:
            return len(self.body)
        null_count = vector.row_count * max(column_count - vector.column_count, 0)
        return (vector.decoded_size or len(self.body)) + null_count * BYTES_PER_VALUE


def scale_for_store(content: Vector | Cleanup | LostRecord, decoded_size: int) -> int:
    """Return about how much of a record's `decoded_size` the store needs, since it does not repeat a sample's tags."""
    return decoded_size // 4 if type(content) is Vector and content.has_sample_body else decoded_size


def join_vectors(vectors: Sequence[Vector]) -> Vector:
    """Return the header of the record whose body is the concatenated bodies of `vectors`."""
    parts = list(map(attrgetter("producer_id", "row_count", "idempotency_record"), vectors))
    row_count, nanoseconds = sum(map(itemgetter(1), parts)), _join_nanoseconds(vectors)
    return replace(vectors[0], row_count=row_count, idempotency_record=None, parts=parts, nanoseconds=nanoseconds)


def _join_nanoseconds(vectors: Sequence[Vector]) -> bytes | None:
    if any(parts := [vector.nanoseconds for vector in vectors]):
        return b"".join(vector.nanoseconds or bytes(2 * vector.row_count) for vector in vectors)
    return b"" if b"" in parts else None


def list_idempotency_records(content: Vector | Cleanup | LostRecord) -> list[IdempotencyRecord]:
    if isinstance(content, LostRecord):
        return []
    parts = content.parts if isinstance(content, Vector) else ()
    return [
        IdempotencyRecord(*fields) for fields in (content.idempotency_record, *(part[2] for part in parts)) if fields
    ]


def encode_entry(
    time: int, previous_time: int, content: Vector | Cleanup | LostRecord, body: bytes | memoryview
) -> bytes:
    header = _encode_msgpack((VERSION, _RECORD_TYPES.index(type(content)), time, previous_time, content))
    return join_buffers(len(header).to_bytes(4, "little"), header, bytes(-(4 + len(header)) % 8), body)


def decode_entry(record: Record) -> LogEntry:
    """Decode `record` without copying its body. Raises `newer_format` if its version is above `VERSION`."""
    number, payload, epoch = record
    header_end = 4 + int.from_bytes(payload[:4], "little")
    header = _decode_msgpack(payload[4:header_end])
    if (version := header[0]) > VERSION:
        reason = f"a table's log was written by a newer R-GMA (record format {version}; the maximum is {VERSION})"
        raise PermanentError(ErrorCode.NEWER_FORMAT, reason)
    _, type_index, time, previous_time, fields = header
    content, body = _RECORD_TYPES[type_index](*fields), payload[header_end + -header_end % 8 :]
    return LogEntry(number, time, previous_time, content, body, epoch)


def decode_rows(vectors_with_bodies: Sequence[tuple[Vector, memoryview]]) -> Iterable[tuple[Any, ...]]:
    """Return the rows of vectors with row bodies, which are decoded together as one msgpack array."""
    insert_count = sum(len(vector.parts) or 1 for vector, _ in vectors_with_bodies)
    array_header = b"\xdd" + insert_count.to_bytes(4)
    return chain.from_iterable(_decode_row_lists(b"".join([array_header, *(body for _, body in vectors_with_bodies)])))
