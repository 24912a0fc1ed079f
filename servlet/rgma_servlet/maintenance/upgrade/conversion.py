"""Converts the old store's tables to segments and a manifest."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from rgma import files
from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.log import CORRUPTION_ADVICE
from rgma_servlet.maintenance.manifest_copy import write_manifest
from rgma_servlet.maintenance.stored_tables import build_stored_tables
from rgma_servlet.model.republishers import MIN_REPUBLISHER_ID
from rgma_servlet.model.tables import TIMESTAMP, Table
from rgma_servlet.store import batches, segment_writer
from rgma_servlet.store.layout import HISTORY, LATE, LATEST
from rgma_servlet.store.manifest import TableRecord
from rgma_servlet.store.progress import Deletion, Progress
from rgma_servlet.store.relations import RelationSchema, Segment
from rgma_servlet.store.segment_files import SegmentFiles
from rgma_servlet.store.segment_store import MANIFEST_FILE, SEGMENT_DIRECTORY
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS

log = logging.getLogger(__name__)

_SEGMENT_BYTES = 64 << 20
_REPORT_INTERVAL_SECONDS = 5.0


class OldStoreReader(Protocol):
    table_names: list[str]
    # In any unit.
    total_work: int
    completed_work: int

    def read_batches(self, table_name: str) -> Iterator[pa.RecordBatch]:
        """Yield the table's rows in their stored order, in non-empty batches. A missing column is NULL."""


class _OldProgress(NamedTuple):
    """It is stored by field position."""

    next_record: int
    column_count: int
    late_tracking_start: int | None = None
    complete_since: int = MIN_TIMESTAMP_MICROS
    is_latest_complete: bool = True
    deletions: Sequence[Sequence[Any]] = ()
    imported_epochs: Sequence[int] = ()
    compacted_until: int = 0
    first_unstored_records: Mapping[str, int] = {}


def convert_store(
    reader: OldStoreReader,
    catalog_tables: Mapping[int, Table | None],
    store_directory: Path,
    report_progress: Callable[[str], None] = log.info,
) -> None:
    """Write and sync a store in the new `store_directory`. `catalog_tables` is from `Catalog.read_tables`.

    Raises `PermanentError` (`data_damaged`) if the old store has a table or a column that the catalog lacks.
    """
    progress_by_id, states = read_progress(reader), _read_states(reader, "followers")
    tables, table_names = build_stored_tables(catalog_tables), set(reader.table_names)
    segment_files = SegmentFiles(store_directory / SEGMENT_DIRECTORY)
    next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS

    def write_segments(schema: RelationSchema) -> Iterator[Segment]:
        nonlocal next_report_time
        for group in _group_batches(_read_relation(reader, schema)):
            yield segment_writer.write_batch(segment_files, schema, schema.join_batches(group))
            if time.monotonic() >= next_report_time:
                next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
                report_progress(f"upgrading the store: {reader.completed_work / reader.total_work:.0%}")

    records = {}
    for table_id in sorted(progress_by_id.keys() | states.keys()):
        if table := tables.get(table_id):
            kinds = [kind for kind in (HISTORY, LATEST, LATE) if f"{kind}_{table_id}" in table_names]
            segments = {kind: tuple(write_segments(RelationSchema(table, kind))) for kind in kinds}
            records[table_id] = TableRecord(progress_by_id.get(table_id, Progress()), states.get(table_id), segments)
        elif table_id not in catalog_tables and table_id < MIN_REPUBLISHER_ID:  # Otherwise a drop was interrupted.
            raise _create_catalog_error(f"the table with id {table_id}")
    write_manifest(store_directory / MANIFEST_FILE, records)
    files.sync_path(store_directory)


def read_progress(reader: OldStoreReader) -> dict[int, Progress]:
    """Return the progress of each table, by id. Raises `PermanentError` (`newer_format`) for an unknown version."""
    for row in _read_rows(reader, "format"):
        if row["version"] != 1:
            raise PermanentError(ErrorCode.NEWER_FORMAT, f"the store was written by a newer R-GMA ({row['version']})")
    states = _read_states(reader, "progress")
    return {table_id: _convert_progress(_OldProgress(*wire.unpack(state))) for table_id, state in states.items()}


def _convert_progress(old: _OldProgress) -> Progress:
    return Progress(
        next_record=old.next_record,
        late_tracking_start=old.late_tracking_start,
        complete_since=old.complete_since,
        is_latest_complete=old.is_latest_complete,
        deletions=tuple(map(Deletion._make, old.deletions)),
        imported_epochs=tuple(old.imported_epochs),
        first_unstored_records=old.first_unstored_records,
    )


def _read_rows(reader: OldStoreReader, table_name: str) -> list[dict[str, Any]]:
    if table_name not in reader.table_names:  # The first start was interrupted.
        return []
    return [row for batch in reader.read_batches(table_name) for row in batch.to_pylist()]


def _read_states(reader: OldStoreReader, table_name: str) -> dict[int, bytes]:
    return {row["id"]: row["state"] for row in _read_rows(reader, table_name)}


def _read_relation(reader: OldStoreReader, schema: RelationSchema) -> Iterator[pa.RecordBatch]:
    for batch in reader.read_batches(f"{schema.kind}_{schema.table.id}"):
        for name in set(batch.schema.names).difference(schema.fields):
            raise _create_catalog_error(f"the column {name} of {schema.table.name}")
        if schema.kind == LATE:  # Every segment has timestamps, but nothing reads these.
            batch = batch.append_column(TIMESTAMP.name, pa.repeat(pa.scalar(0, TIMESTAMP.arrow_type), len(batch)))
        yield schema.concat_batches([batch])


def _group_batches(parts: Iterator[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Yield the batches of each segment. `batches.group_by_size` alone would read all of `parts` into memory."""
    buffer: list[pa.RecordBatch] = []
    size = 0
    for batch in parts:
        if (size := size + batches.get_size(batch)) > _SEGMENT_BYTES:
            yield from batches.group_by_size(buffer, _SEGMENT_BYTES)
            buffer, size = [], batches.get_size(batch)
        buffer.append(batch)
    yield from batches.group_by_size(buffer, _SEGMENT_BYTES)


def _create_catalog_error(description: str) -> PermanentError:
    reason = f"the store has {description}, which is not in the catalog; {CORRUPTION_ADVICE}"
    return PermanentError(ErrorCode.DATA_DAMAGED, reason)
