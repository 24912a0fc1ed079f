"""The records of a group commit before they are written. Its small vectors for one table are joined into one."""

from operator import attrgetter
from typing import cast

import msgspec

from rgma.errors import RGMAError
from rgma_servlet.wal import records
from rgma_servlet.wal.records import Cleanup, Vector

_MAX_JOINED_BYTES = 16 << 10
_get_shared_fields = attrgetter(
    "has_row_body", "column_count", "history", "latest", "history_retention", "latest_retention", "store"
)


class PendingAppend(msgspec.Struct, eq=False):
    """The durability state of an appended record."""

    # The record number, or -1 if there is no record in memory: it is only in the deduplication index, or was rejected.
    number: int = -1
    is_durable: bool = False
    failure: RGMAError | None = None


class StagedRecord(msgspec.Struct):
    """Each record costs its writer and every reader about 10 µs, so small vectors are joined."""

    pending: PendingAppend
    contents: list[Vector | Cleanup]
    bodies: list[bytes | memoryview]
    # The remaining fields are set by the first `try_join`.
    _shared_fields: object = None
    _size: int = 0
    _series: set[bytes] = msgspec.field(default_factory=set)

    def try_join(self, content: Vector | Cleanup, body: bytes | memoryview) -> bool:
        """Add a vector to the record, or return False if it needs a record of its own."""
        if type(content) is not Vector or self._size > _MAX_JOINED_BYTES:
            return False
        if _get_shared_fields(content) != (self._shared_fields or self._start_joining()):
            return False
        if idempotency_record := content.idempotency_record:
            # A repair infers a series' lost vectors from the order of their records.
            if (series := idempotency_record[0]) in self._series:
                return False
            self._series.add(series)
        self._size += len(body)
        self.contents.append(content)
        self.bodies.append(body)
        return True

    def join_parts(self) -> tuple[Vector | Cleanup, bytes | memoryview]:
        """Return the record's content and body."""
        if len(self.contents) == 1:
            return self.contents[0], self.bodies[0]
        return records.join_vectors(cast(list[Vector], self.contents)), b"".join(self.bodies)

    def _start_joining(self) -> object:
        """Return the fields that the other vectors must share, or None if the first cannot be joined."""
        first = self.contents[0]
        if type(first) is Vector and first.has_row_body:
            self._shared_fields, self._size = _get_shared_fields(first), len(self.bodies[0])
            if first.idempotency_record:
                self._series.add(first.idempotency_record.series)
        return self._shared_fields
