"""A log that is stored as a JetStream stream.

Each message carries its expected sequence number, and is sent only when the previous one is stored. Opening a log
appends a marker, which therefore fences the previous writer: none of its messages can follow.
"""

import base64
import threading
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma.log import Record, create_gap_error
from rgma.log.lineage import Lineage
from rgma.log.trimming import TrimGuard
from rgma_servlet.cluster import message_format
from rgma_servlet.cluster.jetstream import MessagePurgedError, SequenceConflictError, Stream
from rgma_servlet.cluster.lease import create_deposed_error
from rgma_servlet.cluster.message_format import Message, MessageCache, MessageHeader

# Limits the records that non-durable producers can buffer while the cluster is unavailable.
_MAX_UNSYNCED_BYTES = 128 << 20
_MAX_FETCHED_MESSAGES = 256
_UNKNOWN_END = -1


@dataclass
class _Segment:
    marker: MessageHeader
    size: int
    # The `end` of each message, starting with the marker; _UNKNOWN_END until the message has been read.
    ends: array[int]


class JetStreamLog:
    """An `rgma.log.Log`. `append` buffers a record in memory, and `sync` sends the buffered records."""

    def __init__(
        self,
        stream: Stream,
        term: int,
        cache: MessageCache,
        segment_bytes: int,
        max_message_size: int,
        origin: tuple[Lineage, int] | None = None,
    ) -> None:
        """Open the log and fence its previous writer.

        For a copy of another log, `origin` is its lineage and first record number.
        """
        self._stream = stream
        self._term = term
        self._cache = cache
        self._segment_bytes = segment_bytes
        self._max_message_size = max_message_size
        self._sync_lock = threading.Lock()  # Acquired before _lock. Guards _outgoing, _in_flight and _last_header.
        self._trim_guard = TrimGuard()
        self._lock = threading.Lock()  # Guards _segments, _pending_payloads, _unsynced_bytes and `end`.
        self._pending_payloads: list[bytes] = []
        self._unsynced_bytes = 0
        # An in-doubt message may still be stored, so it is never discarded, and is resent unchanged.
        self._outgoing: deque[Message] = deque()
        # The append of the first outgoing message, if `start_sync` has begun it.
        self._in_flight: Future[None] | None = None
        lineage, first = origin or (Lineage.create(), 0)
        stream_state = stream.ensure_exists(base64.b64encode(lineage.encode()).decode())
        self._description = stream_state.description
        self.lineage = Lineage.decode(base64.b64decode(stream_state.description), stream.name)
        self._last_header = self._fence_previous_writer(first)
        self._segments = self._recover_segments(self._last_header, max(stream_state.first_sequence, 1))
        self.end = self.synced = self._last_header.end

    @property
    def id(self) -> int:
        return self.lineage.log_id

    @property
    def first(self) -> int:
        return self._segments[0].marker.end

    @property
    def size(self) -> int:
        with self._lock:
            return self._get_total_size() - self._segments[0].marker.size + self._unsynced_bytes

    @property
    def is_sync_slow(self) -> bool:
        return False

    def append(self, payload: bytes, expected_number: int) -> None:
        self.extend([payload], expected_number)

    def extend(self, payloads: Sequence[bytes], expected_number: int) -> None:
        with self._lock:
            if expected_number != self.end or self._unsynced_bytes > _MAX_UNSYNCED_BYTES:
                raise TemporaryError(ErrorCode.DISK_ERROR, "earlier writes have not reached the JetStream cluster yet")
            self._pending_payloads += payloads
            self._unsynced_bytes += sum(map(len, payloads))
            self.end += len(payloads)

    def try_commit(self, payload: bytes, expected_number: int) -> bool:
        return False

    def sync(self) -> None:
        with self._sync_lock:
            self._send_pending()
            self._roll_if_full()

    def start_sync(self) -> Callable[[], None]:
        """Send the first message without waiting for its acknowledgement."""
        with self._sync_lock:
            if self._outgoing:
                return self.sync
            self._enqueue_pending()
            with suppress(TemporaryError):  # `_finish_sync` tries again, and reports the error.
                self._in_flight = self._start_append() if self._outgoing else None
        return self._finish_sync

    def roll(self) -> None:
        with self._sync_lock:
            self._send_pending()
            self._start_segment()

    def read(self, start: int, max_bytes: int, stop: int | None = None) -> list[Record]:
        epoch = self.lineage.get_epoch_id(start)
        with self._lock:
            limits = stop, self.synced, self.lineage.get_epoch_end(epoch, self.synced)
            stop = min(limit for limit in limits if limit is not None)
            if start >= stop:
                return []
            if start < self.first:
                raise create_gap_error(start)
            segment = self._segments[bisect_right(self._segments, start, key=lambda segment: segment.marker.end) - 1]
        records: list[Record] = []
        try:
            for number, payload in self._read_payloads(segment, start, max_bytes):
                records.append(Record(number, payload, epoch))
                if (max_bytes := max_bytes - len(payload)) <= 0 or number + 1 == stop:
                    break
        except MessagePurgedError:
            raise create_gap_error(start) from None
        return records

    def get_boundaries(self) -> list[tuple[int, int]]:
        with self._lock:
            total_size = self._get_total_size() + self._unsynced_bytes
            return [(segment.marker.end, total_size - segment.marker.size) for segment in self._segments]

    def trim(self, keep_from: int) -> None:
        def purge_segments() -> None:
            segment_count = bisect_right(self._segments, keep_from, key=lambda segment: segment.marker.end) - 1
            if segment_count > 0:
                # First, because a failed purge may have deleted some messages. The next purge deletes the rest.
                with self._lock:
                    del self._segments[:segment_count]
                self._stream.purge_before(self._segments[0].marker.sequence, self._description)

        self._trim_guard.run_unless_suspended(purge_segments)

    def suspend_trimming(self) -> AbstractContextManager[None]:
        return self._trim_guard.suspend_trimming()

    def close(self) -> None:
        """Do nothing: the log has no open resources."""

    def _get_total_size(self) -> int:
        return self._segments[-1].marker.size + self._segments[-1].size

    def _finish_sync(self) -> None:
        with self._sync_lock:
            self._send_outgoing()
            self._roll_if_full()

    def _roll_if_full(self) -> None:
        if self._segments[-1].size >= self._segment_bytes:
            # The records are already durable. The next sync reports a failure.
            with suppress(TemporaryError):
                self._start_segment()

    def _send_pending(self) -> None:
        self._send_outgoing()  # First, so that records appended during an outage count towards _unsynced_bytes.
        self._enqueue_pending()
        self._send_outgoing()

    def _enqueue_pending(self) -> None:
        with self._lock:
            payloads, self._pending_payloads, self._unsynced_bytes = self._pending_payloads, [], 0
        messages = message_format.pack_messages(payloads, self._last_header, self._term, self._max_message_size)
        self._enqueue_messages(*messages)

    def _start_segment(self) -> None:
        if self._last_header.end > self._segments[-1].marker.end:
            self._enqueue_messages(Message(self._last_header.create_successor(self._term)))
            self._send_outgoing()

    def _enqueue_messages(self, *new_messages: Message) -> None:
        self._outgoing += new_messages
        self._last_header = new_messages[-1].header if new_messages else self._last_header

    def _start_append(self) -> Future[None]:
        message = self._outgoing[0]
        return self._stream.start_append(message.header.sequence, message_format.encode_message(message))

    def _send_outgoing(self) -> None:
        while self._outgoing:
            header, _ = message = self._outgoing[0]
            append, self._in_flight = self._in_flight or self._start_append(), None
            try:
                append.result()
            except SequenceConflictError:
                raise create_deposed_error() from None
            self._outgoing.popleft()
            self._cache.add_message(self.id, message)
            with self._lock:
                if header.is_marker:
                    self._segments.append(_Segment(header, 0, array("q")))
                segment = self._segments[-1]
                segment.ends.append(header.end)
                segment.size, self.synced = header.size - segment.marker.size, header.end

    def _read_payloads(self, segment: _Segment, start: int, max_bytes: int) -> Iterator[tuple[int, memoryview]]:
        """Yield (record number, payload) from record `start`, fetching the messages for about `max_bytes`."""
        message_count = len(segment.ends)
        start_index = bisect_right(range(message_count), start, key=partial(self._get_message_end, segment))
        read_ahead_count = min(max_bytes * message_count // segment.size, _MAX_FETCHED_MESSAGES)
        stop_index = min(message_count, start_index + 1 + read_ahead_count)
        for message in self._fetch_messages(segment, range(start_index, stop_index)):
            if message.header.is_batch_end:
                index = message.header.sequence - segment.marker.sequence
                earlier_parts = self._fetch_messages(segment, range(index - message.header.part_index, index))
                payloads = message_format.unpack_payloads([*earlier_parts, message])
                first = message.header.end - len(payloads)
                yield from enumerate(payloads[max(start - first, 0) :], max(start, first))

    def _get_message_end(self, segment: _Segment, index: int) -> int:
        if segment.ends[index] == _UNKNOWN_END:
            self._fetch_messages(segment, [index])
        return segment.ends[index]

    def _fetch_messages(self, segment: _Segment, indices: Sequence[int]) -> list[Message]:
        sequences = [segment.marker.sequence + index for index in indices]
        messages_by_sequence = {
            sequence: message for sequence in sequences if (message := self._cache.find_message(self.id, sequence))
        }
        if missing_sequences := [sequence for sequence in sequences if sequence not in messages_by_sequence]:
            for sequence, data in zip(missing_sequences, self._stream.read(missing_sequences), strict=True):
                messages_by_sequence[sequence] = message = self._decode_message(sequence, data)
                self._cache.add_message(self.id, message)
        for sequence, message in messages_by_sequence.items():
            segment.ends[sequence - segment.marker.sequence] = message.header.end
        return [messages_by_sequence[sequence] for sequence in sequences]

    def _decode_message(self, sequence: int, data: bytes) -> Message:
        return message_format.decode_message(self._stream.name, sequence, data)

    def _fence_previous_writer(self, first: int) -> MessageHeader:
        """Append a marker with this term, and return its header. Raises `standby` if a later term has written."""
        while True:
            sequence, data = self._stream.read_last()
            last_header = self._decode_message(sequence, data).header if data else MessageHeader(0, 0, first, 0, 0)
            if last_header.term > self._term:
                raise create_deposed_error()
            marker = last_header.create_successor(self._term)
            with suppress(SequenceConflictError):  # The previous servlet is still writing.
                self._stream.append(marker.sequence, message_format.encode_message(Message(marker)))
                return marker

    def _recover_segments(self, marker: MessageHeader, first_sequence: int) -> list[_Segment]:
        """Rebuild the segment list from the chain of markers. A segment whose marker is purged counts as trimmed."""
        segments = [_Segment(marker, 0, array("q", [marker.end]))]
        with suppress(MessagePurgedError):
            while (next_marker := segments[-1].marker).marker_sequence >= first_sequence:
                (data,) = self._stream.read([next_marker.marker_sequence])
                marker = self._decode_message(next_marker.marker_sequence, data).header
                unread_count = next_marker.sequence - marker.sequence - 1
                ends = array("q", [marker.end]) + array("q", [_UNKNOWN_END]) * unread_count
                segments.append(_Segment(marker, next_marker.size - marker.size, ends))
        return segments[::-1]
