"""Applies log records to a table in the store, and updates the table's `Progress`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.model.tables import TIMESTAMP, Table
from rgma_servlet.store import batches, latest, layout, removal, rows
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import HISTORY, LATE, LATEST
from rgma_servlet.store.progress import MAX_TIMESTAMP_LEAD_MICROS, Deletion
from rgma_servlet.store.transaction import Transaction
from rgma_servlet.wal.records import Cleanup, LogEntry, Vector
from rgma_servlet.wal.spans import Span

_MAX_BATCH_BYTES = 32 << 20


def group_records(entries: list[LogEntry], table: Table) -> Iterator[Span | LogEntry]:
    """Yield each sequence of consecutive vectors as a `Span`, and every other record individually."""
    for is_vector, group in groupby(entries, lambda entry: isinstance(entry.content, Vector)):
        if not is_vector:
            yield from group
        elif span := Span(group, table):
            yield span


def apply_entries(transaction: Transaction, table: Table, entries: list[LogEntry]) -> None:
    """Apply `entries`, the next records of the table's log, to history and latest."""
    for group in group_records(entries, table):
        if isinstance(group, Span):
            _apply_span(transaction, table, group)
        else:
            with _rebuild_points(transaction, table, group):
                for table_kind in layout.get_table_kinds(table):
                    _apply_removal(transaction, table_kind, group)
    transaction.progress = transaction.progress._replace(next_record=entries[-1].number + 1)


def purge_expired(transaction: Transaction, table: Table, first_record: int, now: int) -> None:
    """Remove expired rows, and the state that only records before `first_record` needed."""
    progress = transaction.progress
    for table_kind in layout.get_table_kinds(table):
        removed = removal.purge_expired(transaction, table_kind, layout.get_retention_micros(table, table_kind), now)
        progress = progress.mark_incomplete(table_kind, removed.until)
    removal.purge_tombstones(transaction, now)
    removal.purge_late_tuples(transaction, first_record)
    deletions = tuple(deletion for deletion in progress.deletions if deletion.record >= first_record)
    transaction.progress = progress._replace(deletions=deletions)


def _compute_stored_mask(span: Span, table_kind: str) -> pa.Array:
    return span.expand_per_vector(
        lambda _, vector: vector.latest if table_kind == LATEST else vector.history and vector.store is None, pa.bool_()
    )


def _apply_span(transaction: Transaction, table: Table, span: Span) -> None:
    stored_masks = {table_kind: _compute_stored_mask(span, table_kind) for table_kind in layout.get_table_kinds(table)}
    retentions = {table_kind: rows.get_producer_retention(span, table_kind) for table_kind in stored_masks}
    offset = 0
    for group in batches.group_by_size(span.list_batches(), _MAX_BATCH_BYTES):
        batch = transaction.schemas[HISTORY].concat_batches(group)
        rows_slice = slice(offset, offset := offset + len(batch))
        batch = rows.set_columns(batch, {name: values[rows_slice] for name, values in span.provenance_columns.items()})
        for table_kind, is_stored in stored_masks.items():
            retention = retentions[table_kind]
            _add_tuples(
                transaction,
                table_kind,
                batch,
                is_stored[rows_slice],
                None if retention is None else retention[rows_slice],
            )
    for table_kind, is_stored in stored_masks.items():
        if is_stored.false_count:
            _record_first_unstored(transaction, table_kind, span)


def _add_tuples(
    transaction: Transaction, table_kind: str, batch: pa.RecordBatch, is_stored: pa.Array, retention: pa.Array | None
) -> None:
    """Add the rows of `batch` that `is_stored` selects. `retention` has their producers' retention."""
    schema, times = transaction.schemas[table_kind], batch[TIMESTAMP.name]
    is_transient = pc.invert(is_stored)
    if retention is not None:
        is_transient = pc.or_(is_transient, retention.is_valid())
        batch = batch.append_column("RgmaExpires", pc.add(times, retention))
    if is_transient.true_count:
        until = pc.max(times.filter(is_transient)).value + 1
        transaction.progress = transaction.progress.mark_incomplete(table_kind, until)
    if not is_stored.true_count:
        return
    batch = rows.mark_removals(batch.filter(is_stored) if is_stored.false_count else batch, schema.table, table_kind)
    if table_kind == LATEST and transaction.progress.late_tracking_start is not None:
        latest_sql = transaction.prepare_relation(LATEST, ScanFilter(since=pc.min(times).value, columns=()))
        transaction.add_tuples(LATE, latest.find_late_tuples(transaction.connection, schema, latest_sql, batch))
    transaction.add_batch(table_kind, batch)


def _record_first_unstored(transaction: Transaction, table_kind: str, span: Span) -> None:
    if table_kind in (first_records := transaction.progress.first_unstored_records):
        return
    # An archiver of latest tuples copies from history too.
    is_unstored = span.expand_per_vector(
        lambda _, vector: not (vector.history or getattr(vector, table_kind)), pa.bool_()
    )
    if is_unstored.true_count:
        first_records = {**first_records, table_kind: span.record_numbers.filter(is_unstored)[0].as_py()}
        transaction.progress = transaction.progress._replace(first_unstored_records=first_records)


def _rebuild_points(transaction: Transaction, table: Table, entry: LogEntry) -> AbstractContextManager[None]:
    if table.merge_fields and table.key and isinstance(entry.content, Cleanup) and entry.content.producer_ids is None:
        return removal.rebuild_points(transaction, layout.build_cleanup_condition(entry.content), entry.time)
    return nullcontext()


def _apply_removal(transaction: Transaction, table_kind: str, entry: LogEntry) -> None:
    cleanup, progress = entry.content, transaction.progress
    if not isinstance(cleanup, Cleanup):  # A lost record, whose tuples an archiver may still have.
        transaction.progress = progress.mark_incomplete(table_kind, entry.time + MAX_TIMESTAMP_LEAD_MICROS)
        return
    removed = removal.remove_tuples(transaction, table_kind, layout.build_cleanup_condition(cleanup), entry.time)
    if cleanup.producer_ids is not None:
        transaction.progress = progress.mark_incomplete(table_kind, removed.until)
    elif table_kind == LATEST:
        removal.request_erasure(transaction)
    else:  # Archivers delete these tuples too, so completeness is unchanged.
        times = [time for time in (removed.since, removed.until, cleanup.since, cleanup.until) if time is not None]
        deletion = Deletion(entry.number, cleanup.condition, min(times, default=None), max(times, default=None))
        transaction.progress = progress._replace(deletions=(*progress.deletions, deletion))
