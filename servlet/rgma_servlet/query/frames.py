"""Frames: size-limited batches of a query result or a stream, before they are encoded in a wire format."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

MAX_FRAME_ROWS = 32768
_MAX_FRAME_BYTES = 4 << 20
# JSON repeats the column names in each row, and its encoder needs a Python object for each value.
_MAX_OVERHEAD_BYTES, _OVERHEAD_BYTES_PER_VALUE = 16 << 20, 16
_UNCONVERTED_METADATA_KEY = b"rgma.unconverted"


@dataclass(frozen=True)
class Frame:
    rows: pa.RecordBatch
    fields: dict[str, Any]
    # Streams only: each row's record number and row index in the log, so a client can build a cursor after any row.
    row_offsets: tuple[pa.Array, pa.Array] | None = None
    # Cache of the encoded frame by content type, for the consumers that share it.
    encoded: dict[str, bytes] = field(default_factory=dict)
    # Another site's "count", "packed" and "places" fields, forwarded without decoding. `rows` is then empty.
    forwarded_rows: dict[str, Any] | None = None

    @property
    def row_count(self) -> int:
        return int(self.forwarded_rows["count"]) if self.forwarded_rows else len(self.rows)


def create_single_frame_result(rows: pa.RecordBatch, warnings: list[str]) -> Iterator[Frame]:
    return iter([Frame(rows, {"total": len(rows), "warnings": warnings, "end": True})])


def mark_unconverted(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Mark a batch that goes to another site, to be sent as Arrow without type conversion."""
    return batch.replace_schema_metadata({_UNCONVERTED_METADATA_KEY: b""})


def is_unconverted(batch: pa.RecordBatch) -> bool:
    return _UNCONVERTED_METADATA_KEY in (batch.schema.metadata or ())


def get_max_row_count(schema: pa.Schema) -> int:
    """Return the row limit of a frame with this schema, regardless of the size of its values."""
    row_overhead = sum(map(len, schema.names)) + _OVERHEAD_BYTES_PER_VALUE * len(schema)
    return min(MAX_FRAME_ROWS, _MAX_OVERHEAD_BYTES // row_overhead) or 1


def count_frame_rows(batch: pa.RecordBatch, max_count: int = MAX_FRAME_ROWS) -> int:
    """Return how many leading rows of `batch` fit in one frame, and at least 1."""
    row_count = min(max_count, len(batch))
    if (size_bytes := batch.nbytes) > _MAX_FRAME_BYTES:
        row_count = min(row_count, len(batch) * _MAX_FRAME_BYTES // size_bytes)
        # The leading rows may be larger than the average row.
        while row_count > 1 and batch[:row_count].nbytes > 2 * _MAX_FRAME_BYTES:
            row_count //= 2
    return row_count or 1


def split_batch(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Split `batch` into one or more frame-sized batches."""
    max_count = get_max_row_count(batch.schema)
    while (row_count := count_frame_rows(batch, max_count)) < len(batch):
        yield batch[:row_count]
        batch = batch[row_count:]
    yield batch


def coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Concatenate consecutive batches that fit in one frame. DuckDB may return even 20 rows in several batches."""
    pending_batches: list[pa.RecordBatch] = []
    row_count = size_bytes = 0
    for batch in batches:
        row_count, size_bytes = row_count + len(batch), size_bytes + batch.get_total_buffer_size()
        if pending_batches and (row_count > MAX_FRAME_ROWS or size_bytes > _MAX_FRAME_BYTES):
            yield _concat_batches(pending_batches)
            pending_batches, row_count, size_bytes = [], len(batch), batch.get_total_buffer_size()
        pending_batches.append(batch)
    if pending_batches:
        yield _concat_batches(pending_batches)


def _concat_batches(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
