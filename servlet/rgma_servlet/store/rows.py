"""Converts tuples to the stored form: adds bookkeeping columns, marks tombstones and drops superseded rows."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.engine.connections import to_single_batch
from rgma_servlet.model.republishers import COUNT, EVENT, LEAVE, WATCH
from rgma_servlet.model.tables import INSERT_TIME, TIMESTAMP, Table
from rgma_servlet.store import batches, ranks
from rgma_servlet.store.layout import LATEST, REMOVED
from rgma_servlet.wal.spans import Span


def to_stored_form(span: Span, table: Table, table_kind: str, use_producer_retention: bool = True) -> pa.Table:
    """Return the tuples of `span` with all bookkeeping columns.

    Unless `use_producer_retention` is set, the producers' retention is ignored and RgmaExpires is NULL.
    """
    expires = null_times = pa.nulls(len(span), TIMESTAMP.arrow_type)
    if use_producer_retention and (retention := get_producer_retention(span, table_kind)) is not None:
        expires = pc.add(span.tuples[TIMESTAMP.name], retention)
    extra_columns = span.provenance_columns | {"RgmaExpires": expires, REMOVED: null_times}
    return mark_removals(pa.table(set_columns(span.tuples, extra_columns)), table, table_kind)


def get_producer_retention(span: Span, table_kind: str) -> pa.Array | None:
    """Return the retention that each tuple's producer has set, or None if no producer has."""
    retention = span.expand_per_vector(lambda _, vector: getattr(vector, f"{table_kind}_retention"), pa.duration("us"))
    return None if retention.null_count == len(span) else retention


def set_columns[T: (pa.Table, pa.RecordBatch)](tuples: T, columns: dict[str, pa.Array]) -> T:
    """Return `tuples` with `columns` replaced or appended."""
    all_columns = dict(zip(tuples.schema.names, tuples.columns, strict=True)) | columns
    return type(tuples).from_arrays(list(all_columns.values()), names=list(all_columns))


def mark_removals[T: (pa.Table, pa.RecordBatch)](tuples: T, table: Table, table_kind: str) -> T:
    """Convert to tombstones the tuples that only remove a row: a roll-up's empty revisions, a watch's leave events."""
    if table.is_revised:
        return convert_to_tombstones(tuples, table, pc.equal(tuples[COUNT], 0))
    if table.generator_type == WATCH and table_kind == LATEST:  # So that latest lists only the active alarms.
        return convert_to_tombstones(tuples, table, pc.equal(tuples[EVENT], LEAVE))
    return tuples


def convert_to_tombstones[T: (pa.Table, pa.RecordBatch)](tuples: T, table: Table, mask: pa.Array) -> T:
    """Turn the tuples selected by `mask` into tombstones: set RgmaRemoved, and set the non-key user columns to NULL."""
    if not pc.any(mask := mask.fill_null(False)).as_py():
        return tuples
    present_names = set(tuples.schema.names)
    retained_rows = pc.if_else(mask, None, pa.arange(0, len(tuples)))
    value_names = present_names.intersection(column.name for column in table.columns).difference(table.key)
    removal_times = pc.if_else(mask, tuples[INSERT_TIME.name], tuples[REMOVED] if REMOVED in present_names else None)
    return set_columns(
        tuples, {name: tuples[name].take(retained_rows) for name in value_names} | {REMOVED: removal_times}
    )


def drop_tombstones(batch: pa.RecordBatch, before: int | None) -> pa.RecordBatch:
    """Drop the tombstones of removals before the time `before`, or all if that is None."""
    if REMOVED not in batch.schema.names:
        return batch
    removal_times = batch[REMOVED].view(pa.int64())
    return batch.filter(
        removal_times.is_null() if before is None else pc.greater_equal(removal_times, before).fill_null(True)
    )


def keep_newest_per_row_key(tuples: pa.Table, table: Table, table_kind: str) -> pa.Table:
    """Drop the tuples that another of `tuples` supersedes. `tuples` must be in insertion order."""
    if table_kind == LATEST:
        return pa.table(keep_latest_rows(to_single_batch(tuples), table))
    return (
        pa.table(keep_last_rows(to_single_batch(tuples), (*table.key, TIMESTAMP.name))) if table.is_revised else tuples
    )


def keep_last_rows(batch: pa.RecordBatch, row_key: Sequence[str]) -> pa.RecordBatch:
    group_ids, group_count = ranks.compute_group_ids(batch, row_key)
    if group_count == len(batch):
        return batch
    return batches.select_rows(batch, ranks.find_last_rows(group_ids, group_count))


def keep_latest_rows(batch: pa.RecordBatch, table: Table) -> pa.RecordBatch:
    """Return each key's row with the greatest timestamp. `layout.build_no_older_condition` defines how ties break."""
    key_ids, key_count = ranks.compute_group_ids(batch, table.key)
    if key_count == len(batch):
        return batch
    newest_rows = ranks.find_maximal_rows(batch[TIMESTAMP.name], key_ids, key_count)
    latest_rows = _order_by_arrival(batch, newest_rows, table) if len(newest_rows) > key_count else newest_rows
    latest_rows = latest_rows.take(ranks.find_last_rows(key_ids.take(latest_rows), key_count))
    if table.merge_fields and len(newest_rows) > key_count:
        return _merge_fields(batch.take(latest_rows), batch.take(newest_rows), key_ids.take(newest_rows), table)
    return batches.select_rows(batch, latest_rows)


def _order_by_arrival(batch: pa.RecordBatch, indices: pa.Array, table: Table) -> pa.Array:
    """Return `indices` so that each key's last is the one inserted last. Insert times matter only between epochs."""
    if pc.count_distinct(batch["RgmaEpoch"].take(indices)).as_py() == 1:
        return indices
    names = [name for name in (*table.key, "RgmaEpoch") if name in batch.schema.names]
    last_rows = ranks.find_last_rows(*ranks.compute_group_ids(batch.select(names).take(indices), names))
    indices = indices.take(last_rows.sort())
    return indices.take(pc.sort_indices(batch[INSERT_TIME.name].take(indices)))


def _merge_fields(latest: pa.RecordBatch, lines: pa.RecordBatch, key_ids: pa.Array, table: Table) -> pa.RecordBatch:
    """Fill each NULL of `latest` with the last value among the `lines` of its point. Its row numbers are `key_ids`."""
    present_names, merged_columns = set(latest.schema.names), {}
    is_live = latest[REMOVED].is_null() if REMOVED in present_names else pa.repeat(True, len(latest))
    for name in present_names.intersection(column.name for column in table.columns):
        if latest[name].null_count and (values := lines[name]).null_count < len(values):
            last_values = ranks.find_last_rows(pc.if_else(values.is_valid(), key_ids, None), len(latest))
            merged_columns[name] = values.take(pc.if_else(is_live, last_values, None))
    return set_columns(latest, merged_columns)
