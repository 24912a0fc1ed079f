"""Writes the output of a roll-up or a watch to the log of its table."""

import pyarrow as pa

from rgma_servlet.common.buffers import join_buffers
from rgma_servlet.store.archive.interface import State
from rgma_servlet.store.log_retention import LogRetention
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.table_log import TableLog


class RowPublisher:
    """The only producer of the table of `target`. Each of its log records also holds the republisher's state."""

    def __init__(
        self, republisher_id: int, target: TableLog, log_writer: LogWriter, log_retention: LogRetention
    ) -> None:
        self.republisher_id = republisher_id
        self.target = target
        self._log_writer = log_writer
        self._log_retention = log_retention

    def publish_rows(self, rows: pa.RecordBatch, state: State, attachment: bytes | memoryview = b"") -> None:
        self.enforce_size_limit()
        self.append_record(rows, state, attachment)

    def enforce_size_limit(self) -> None:
        """See `LogRetention.enforce_size_limit`."""
        self._log_retention.enforce_size_limit(self.target)

    def append_record(self, rows: pa.RecordBatch, state: State, attachment: bytes | memoryview = b"") -> None:
        """Append `rows`, `state` and `attachment` in one record, so that they commit atomically, and sync it."""
        column_count = len(self.target.table.columns)
        vector = Vector(
            self.republisher_id, len(rows), column_count, True, True, state=state, attachment_size=len(attachment)
        )
        self._log_writer.write(self.target, vector, join_buffers(rows.serialize(), attachment), wait=True)

    def read_published_state(self) -> State | None:
        """Return the state in the newest vector record. The newest record is never trimmed."""
        self.target.sync()
        numbers = reversed(range(self.target.segments.first, self.target.end))
        newest_first = (entry.content for number in numbers for entry in self.target.read(number, 1))
        return next((content.state for content in newest_first if isinstance(content, Vector)), None)
