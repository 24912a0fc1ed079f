"""The binary format of a log's messages in JetStream. Integers are little-endian u64, and the checksum is XXH3.

    header   version, sequence, term, end, size, marker_sequence, part_index, part_count, length, checksum
    message  the header, then one part of a batch; the checksum covers both
    batch    the record count, each payload's length, then each payload, padded to a multiple of 8 bytes

A batch of small records is one message. A larger record is a batch of its own in several parts, and exists only once
its last part is stored. A message with `part_count` 0 is a marker, which starts a segment. A part that is shorter than
its `length` is compressed with Zstandard, because each byte costs three servers a network hop, a checksum and two
writes.
"""

import struct
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import pyarrow as pa
from xxhash import xxh3_64_intdigest as checksum

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.log.format import check_version

VERSION = 1
_HEADER = struct.Struct("<10Q")
HEADER_BYTES = _HEADER.size
_MIN_COMPRESSED_BYTES = 1024
_MAX_CACHE_BYTES = 128 << 20
_CACHE_ENTRY_OVERHEAD_BYTES = 512


class MessageHeader(NamedTuple):
    sequence: int
    # The term of the servlet that wrote the message.
    term: int
    # Including this message: the number after the last complete record, and the total bytes ever appended to the log.
    end: int
    size: int
    # The sequence number of the preceding marker.
    marker_sequence: int
    part_index: int = 0
    part_count: int = 0

    @property
    def is_marker(self) -> bool:
        return self.part_count == 0

    @property
    def is_batch_end(self) -> bool:
        return self.part_index == self.part_count - 1

    def create_successor(
        self, term: int, length: int = 0, part_index: int = 0, part_count: int = 0, record_count: int = 0
    ) -> MessageHeader:
        """Return the header of the next message, which completes `record_count` records. The default is a marker."""
        marker_sequence = self.sequence if self.is_marker else self.marker_sequence
        return MessageHeader(
            self.sequence + 1,
            term,
            self.end + record_count,
            self.size + HEADER_BYTES + length,
            marker_sequence,
            part_index,
            part_count,
        )


class Message(NamedTuple):
    header: MessageHeader
    body: memoryview = memoryview(b"")


def encode_message(message: Message) -> bytes:
    """Encode `message` deterministically, so that an in-doubt message can be recognised by its bytes."""
    header, body = message
    stored_body: bytes | memoryview = body
    if len(body) >= _MIN_COMPRESSED_BYTES:
        stored_body = min(body, pa.Codec("zstd", 1).compress(body, asbytes=True), key=len)
    digest = checksum(stored_body, checksum(_HEADER.pack(VERSION, *header, len(body), 0)))
    return b"".join((_HEADER.pack(VERSION, *header, len(body), digest), stored_body))


def decode_message(stream_name: str, sequence: int, data: bytes) -> Message:
    """Decode `data`. Raises `log_damaged` unless it is the intact message `sequence`."""
    version, *fields, length, digest = _HEADER.unpack_from(data[:HEADER_BYTES].ljust(HEADER_BYTES))
    header, body = MessageHeader(*fields), memoryview(data)[HEADER_BYTES:]
    if digest != checksum(body, checksum(_HEADER.pack(version, *fields, length, 0))) or header.sequence != sequence:
        reason = f"message {sequence} of stream {stream_name} has a wrong checksum or sequence number"
        raise PermanentError(ErrorCode.LOG_DAMAGED, reason)
    check_version(stream_name, version, VERSION)
    if len(body) < length:
        body = memoryview(pa.Codec("zstd").decompress(body, length, asbytes=True))
    return Message(header, body)


def pack_messages(
    payloads: Sequence[bytes], previous: MessageHeader, term: int, max_message_size: int
) -> Iterator[Message]:
    """Yield the messages that contain `payloads` and follow the header `previous`."""
    max_body_size = max_message_size - HEADER_BYTES
    for batch in _split_batches(payloads, max_body_size):
        padded = (part for payload in batch for part in (payload, bytes(-len(payload) % 8)))
        data = memoryview(b"".join((struct.pack(f"<{len(batch) + 1}Q", len(batch), *map(len, batch)), *padded)))
        parts = [data[start : start + max_body_size] for start in range(0, len(data), max_body_size)]
        for part_index, part in enumerate(parts):
            record_count = len(batch) if part_index == len(parts) - 1 else 0
            previous = previous.create_successor(term, len(part), part_index, len(parts), record_count)
            yield Message(previous, part)


def unpack_payloads(parts: Sequence[Message]) -> list[memoryview]:
    batch = parts[0].body if len(parts) == 1 else memoryview(b"".join(part.body for part in parts))
    lengths = struct.unpack_from(f"<{int.from_bytes(batch[:8], 'little')}Q", batch, 8)
    starts = accumulate((length + -length % 8 for length in lengths), initial=8 * (len(lengths) + 1))
    return [batch[start : start + length] for start, length in zip(starts, lengths, strict=False)]


def _split_batches(payloads: Sequence[bytes], max_body_size: int) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 8
    for payload in payloads:
        if batch and size + len(payload) + 16 > max_body_size:
            yield batch
            batch, size = [], 8
        batch.append(payload)
        size += len(payload) + 16
    if batch:
        yield batch


class MessageCache:
    """An LRU cache of the messages of all logs. It serves all reads of the applier and of consumers that do not lag."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._messages: OrderedDict[tuple[int, int], Message] = OrderedDict()
        self._size = 0

    def find_message(self, log_id: int, sequence: int) -> Message | None:
        with self._lock:
            if message := self._messages.get((log_id, sequence)):
                self._messages.move_to_end((log_id, sequence))
            return message

    def add_message(self, log_id: int, message: Message) -> None:
        with self._lock:
            if self._messages.setdefault((log_id, message.header.sequence), message) is message:
                self._size += len(message.body) + _CACHE_ENTRY_OVERHEAD_BYTES
            while self._size > _MAX_CACHE_BYTES:
                self._size -= len(self._messages.popitem(last=False)[1].body) + _CACHE_ENTRY_OVERHEAD_BYTES
