"""The deltas of a roll-up's flush that is too large for one log record.

The source position may pass a tuple only once its delta is durable. All the deltas are therefore first appended to the
roll-up's own log, as records without rows, which repeat the last committed state with "is_staged". Each is then
published as an ordinary record, whose state has the new position and, as "staged", the range of records that remain.

After a crash before the first such record, the staged records are ignored, and the source is read again. After a later
one, the flush resumes from "staged", and needs neither the source log nor another site.
"""

from collections.abc import Iterator

import pyarrow as pa

from rgma.codec import arrow
from rgma_servlet.republishers.publisher import RowPublisher
from rgma_servlet.store.archive.interface import State
from rgma_servlet.wal.records import LogEntry, Vector


def is_staged(vector: Vector) -> bool:
    return bool(vector.state and vector.state.get("is_staged"))


def get_attachment(entry: LogEntry) -> memoryview:
    """Return the deltas of a roll-up's record as an Arrow stream, which is empty if it has none."""
    size = entry.content.attachment_size if isinstance(entry.content, Vector) else 0
    return entry.body[len(entry.body) - size :]


def encode_attachment(deltas: pa.Table) -> bytes:
    return arrow.to_ipc(deltas, compressed=True)


class StagedDeltas:
    """Call `load_state` before any other method."""

    def __init__(self, publisher: RowPublisher) -> None:
        self._publisher = publisher
        self._log = publisher.target
        self._records = range(0)
        # The first record of the log that must not be trimmed, if any. It is unknown until the state is loaded.
        self.retained_record: int | None = self._log.segments.first

    @property
    def is_empty(self) -> bool:
        return not self._records

    def load_state(self, state: State) -> None:
        self._records = range(*state.get("staged", [0]))
        self.retained_record = max(self._records.start, self._log.segments.first) if self._records else None

    def get_state_fields(self) -> State:
        return {"staged": [self._records.start, self._records.stop]} if self._records else {}

    def stage_batch(self, deltas: pa.Table, committed_state: State) -> None:
        if self.is_empty:
            self._publisher.enforce_size_limit()
            self.retained_record = self._log.appended_end
        assert self.retained_record is not None
        no_rows = pa.RecordBatch.from_pylist([], self._log.table.schema)
        self._publisher.append_record(no_rows, committed_state | {"is_staged": True}, encode_attachment(deltas))
        self._records = range(self.retained_record, self._log.appended_end)

    def pop_attachments(self) -> Iterator[memoryview]:
        """Yield the deltas of each record, or nothing in place of one that a repair has discarded.

        The caller must commit each, with `get_state_fields`, before it requests the next.
        """
        while self._records:
            number, self._records = self._records[0], self._records[1:]
            is_retained = number >= self._log.segments.first
            yield get_attachment(self._log.read(number, 1)[0]) if is_retained else memoryview(b"")
        self.retained_record = None
