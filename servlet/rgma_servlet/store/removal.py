"""Removes tuples within a transaction: by condition, by retention, or to replace them with imported copies."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.engine.connections import Connection, register_incoming, to_single_batch
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.store import layout, rows, scans
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import HISTORY, IDENTITY_COLUMNS, LATE, LATEST, REMOVED
from rgma_servlet.store.relations import Chunk, Segment, get_extremes
from rgma_servlet.store.scans import Run
from rgma_servlet.store.transaction import Transaction

_PAGE_ROWS = 65_536


class RemovalStats(NamedTuple):
    tuple_count: int = 0
    # The range of their timestamps. `until` is exclusive.
    since: int | None = None
    until: int | None = None


def measure_tuples(connection: Connection, tuples: str) -> RemovalStats:
    times = "epoch_us(min(RgmaTimestamp)), epoch_us(max(RgmaTimestamp)) + 1"
    return RemovalStats(*connection.execute(f"SELECT count(*), {times} FROM {tuples}").fetchall()[0])


def remove_tuples(transaction: Transaction, kind: str, condition: str, time: int) -> RemovalStats:
    """Remove the rows that satisfy `condition`. In a relation with a row key, they become tombstones at `time`."""
    if transaction.schemas[kind].row_key is not None:
        return _write_tombstones(
            transaction, kind, f"FROM {transaction.prepare_relation(kind)} WHERE {condition}", time
        )

    segments = transaction.get_relation(kind).segments
    removed = _remove_rows(
        transaction, kind, condition, lambda _: True, lambda old: old.add_delete_condition(condition)
    )
    transaction.is_durable |= transaction.get_relation(kind).segments != segments
    return removed


@contextmanager
def rebuild_points(transaction: Transaction, condition: str, time: int) -> Iterator[None]:
    """Around a DELETE with `condition` from a table with `merge_fields`: keep latest equal to its lines in history.

    A point in latest merges several lines, of which the condition may match only some, or only their combination.
    """
    connection, table = transaction.connection, transaction.schemas[LATEST].table
    same_point = layout.build_same_point_condition(table)
    points_sql = f"FROM {transaction.prepare_relation(LATEST)} WHERE {REMOVED} IS NULL"
    columns = ", ".join([*map(quote_identifier, table.key), "RgmaTimestamp", "RgmaExpires"])
    connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE points AS SELECT {columns} FROM ({points_sql} AND {condition})
        UNION SELECT {columns} FROM ({points_sql}) AS existing
        SEMI JOIN (FROM {transaction.prepare_relation(HISTORY)} WHERE {condition}) AS incoming ON {same_point}
    """)
    yield
    if not (points := measure_tuples(connection, "points")).tuple_count:
        return
    latest_sql, history_sql = (
        transaction.prepare_relation(kind, ScanFilter(points.since, points.until)) for kind in (LATEST, HISTORY)
    )
    connection.execute(f"""
        CREATE OR REPLACE TEMP TABLE lines AS SELECT existing.* REPLACE (incoming.RgmaExpires AS RgmaExpires)
        FROM {history_sql} AS existing JOIN points AS incoming ON {same_point} ORDER BY RgmaRecord, RgmaRow
    """)
    _write_tombstones(
        transaction, LATEST, f"FROM {latest_sql} AS existing SEMI JOIN points AS incoming ON {same_point}", time
    )
    for offset in range(0, measure_tuples(connection, "lines").tuple_count, _PAGE_ROWS):
        transaction.add_tuples(LATEST, _read_page(connection, "FROM lines", offset))


def request_erasure(transaction: Transaction) -> None:
    """Make compaction drop the superseded rows of latest, which may have values that a DELETE has removed."""
    if (relation := transaction.get_relation(LATEST)).segments:
        segments = tuple(replace(segment, erasure_count=segment.erasure_count + 1) for segment in relation.segments)
        transaction.set_relation(
            LATEST, relation if relation.is_tail_complete else relation._replace(segments=segments)
        )
        transaction.is_durable = True


def purge_expired(transaction: Transaction, kind: str, retention: int | None, now: int) -> RemovalStats:
    """Remove the rows that are expired at `now`. `retention` applies to those without an expiry time."""
    cutoff = None if retention is None else now - retention
    condition = layout.build_purge_condition(now, cutoff)

    def may_match(run: Run) -> bool:
        expiry_time = _get_min_expiry_time(run)
        return (cutoff is not None and run.bounds.min_time <= cutoff) or (
            expiry_time is not None and expiry_time <= now
        )

    if kind != LATEST:
        return _remove_rows(transaction, kind, condition, may_match, lambda segment: segment.add_purge(now, cutoff))
    # Pending tuples are resolved only if they can expire, because that is slow.
    relation = transaction.state.get_relation(kind)
    if cutoff is not None or any("RgmaExpires" in batch.schema.names for batch in relation.pending):
        relation = transaction.get_relation(kind)
    if not any(map(may_match, relation.list_runs())):
        return RemovalStats()
    latest_sql = transaction.prepare_relation(kind, ScanFilter(columns=()))
    return _write_tombstones(transaction, kind, f"FROM {latest_sql} WHERE {condition}", now)


def purge_tombstones(transaction: Transaction, now: int) -> None:
    """Drop latest's old tombstones if it is in memory. Otherwise compaction drops them."""
    relation = transaction.state.get_relation(LATEST)
    if relation.is_tail_complete and any(REMOVED in chunk.batch.schema.names for chunk in relation.tail):
        parts = [chunk.batch for chunk in transaction.get_relation(LATEST).tail]
        remaining_parts = [rows.drop_tombstones(batch, now - layout.TOMBSTONE_LIFETIME_MICROS) for batch in parts]
        if transaction.get_relation(LATEST).is_tail_complete and sum(map(len, remaining_parts)) < sum(map(len, parts)):
            transaction.set_tail(LATEST, remaining_parts)


def purge_late_tuples(transaction: Transaction, first_record: int) -> None:
    """Drop the segments of `late` that have only records before `first_record`."""
    if (relation := transaction.get_relation(LATE)).segments:
        segments = tuple(segment for segment in relation.segments if segment.max_record >= first_record)
        transaction.set_relation(LATE, relation._replace(segments=segments))


def import_rows(transaction: Transaction, tuples: pa.Table) -> int:
    """Add exported `tuples` to history, replacing any copies. Return the number of new tuples."""
    schema, connection = transaction.schemas[HISTORY], transaction.connection
    batch = rows.keep_last_rows(to_single_batch(tuples), IDENTITY_COLUMNS)
    since, last_time = get_extremes(batch["RgmaTimestamp"])
    same_row = layout.build_same_row_condition(schema.table, HISTORY)
    is_copy = f"{same_row} AND existing.RgmaTimestamp = incoming.RgmaTimestamp"
    with register_incoming(connection, batch):
        history_sql = transaction.prepare_relation(HISTORY, ScanFilter(since, last_time + 1))
        copies = measure_tuples(connection, f"{history_sql} AS existing SEMI JOIN incoming ON {is_copy}")
    if copies.tuple_count:
        _remove_copies(transaction, batch, since, last_time + 1)
    transaction.add_tuples(HISTORY, batch)
    return len(batch) - copies.tuple_count


def _remove_copies(transaction: Transaction, batch: pa.RecordBatch, since: int, until: int) -> None:
    """Rewrite the segments with rows that `batch` replaces. No condition that the manifest could store lists them."""
    names = transaction.schemas[HISTORY].row_key or (*IDENTITY_COLUMNS, "RgmaTimestamp")
    row_sql = f"[row({', '.join(map(quote_identifier, names))})]"  # In a list, NULL equals NULL.
    condition = f"{row_sql} IN (SELECT {row_sql} FROM incoming)"

    def rewrite_segment(segment: Segment) -> Segment | None:
        return transaction.rewrite_segment(HISTORY, segment.add_delete_condition(condition))

    with register_incoming(transaction.connection, batch):
        _remove_rows(
            transaction, HISTORY, condition, lambda run: run.bounds.overlaps_times(since, until), rewrite_segment
        )


def _remove_rows(
    transaction: Transaction,
    kind: str,
    condition: str,
    may_match: Callable[[Run], bool],
    update_segment: Callable[[Segment], Segment | None],
) -> RemovalStats:
    """Remove the rows that satisfy `condition`, superseded ones too, from the runs that `may_match`.

    `update_segment` returns the replacement for a segment that loses only some of its rows.
    """
    schema, relation = transaction.schemas[kind], transaction.get_relation(kind)
    removals, segments, tail = [], list[Segment](), []
    for segment in relation.segments:
        replacement: Segment | None = segment
        if not relation.is_tail_complete and may_match(segment):
            rows_sql = transaction.create_scanner(kind).select_all_columns(segment)
            removals.append(removed := measure_tuples(transaction.connection, f"({rows_sql}) WHERE {condition}"))
            if (removed_count := segment.removed_count + removed.tuple_count) == segment.row_count:
                replacement = None
            elif removed.tuple_count:
                replacement = update_segment(replace(segment, removed_count=removed_count))
        segments += filter(None, [replacement])
    for chunk in relation.tail:
        batch = chunk.batch
        if may_match(chunk):
            mask = scans.evaluate_conditions(transaction.connection, schema, batch, [condition])
            if mask.true_count:
                removals.append(_measure_batch(batch.filter(mask)))
                batch = batch.filter(pc.invert(mask))
        tail.append(batch)
    transaction.set_relation(kind, relation._replace(segments=tuple(segments)))
    if sum(map(len, tail)) < sum(len(chunk.batch) for chunk in relation.tail):
        transaction.set_tail(kind, tail)
        transaction.has_removed_tail_rows = True
    return _combine_stats(removals)


def _write_tombstones(transaction: Transaction, kind: str, rows_sql: str, time: int) -> RemovalStats:
    """Turn the live rows of the SELECT `rows_sql` into tombstones."""
    columns = ", ".join([*map(quote_identifier, transaction.schemas[kind].key), "RgmaTimestamp", *layout.BOOKKEEPING])
    # Writing a batch may run another query, which would close a streaming result.
    transaction.connection.execute(
        f"CREATE OR REPLACE TEMP TABLE removed AS SELECT {columns} FROM ({rows_sql}) WHERE {REMOVED} IS NULL"
    )
    removal_time = layout.format_timestamp(time)
    timestamp = layout.build_tombstone_timestamp(removal_time) if kind == LATEST else "RgmaTimestamp"
    tombstones_sql = f"SELECT * REPLACE ({timestamp} AS RgmaTimestamp), {removal_time} AS {REMOVED} FROM removed"
    removed = measure_tuples(transaction.connection, "removed")
    for offset in range(0, removed.tuple_count, _PAGE_ROWS):
        transaction.replace_rows(kind, _read_page(transaction.connection, tombstones_sql, offset))
    return removed


def _read_page(connection: Connection, sql: str, offset: int) -> pa.Table:
    return connection.sql(f"{sql} LIMIT {_PAGE_ROWS} OFFSET {offset}").to_arrow_table()


def _measure_batch(batch: pa.RecordBatch) -> RemovalStats:
    first_time, last_time = get_extremes(batch["RgmaTimestamp"])
    return RemovalStats(len(batch), first_time, last_time + 1)


def _combine_stats(removals: Iterable[RemovalStats]) -> RemovalStats:
    if not (removals := [removal for removal in removals if removal.tuple_count]):
        return RemovalStats()
    counts, first_times, end_times = zip(*removals, strict=True)
    return RemovalStats(sum(counts), min(first_times), max(end_times))


def _get_min_expiry_time(run: Run) -> int | None:
    if not isinstance(run, Chunk):
        return run.min_expiry_time
    return pc.min(run.batch["RgmaExpires"]).value if "RgmaExpires" in run.batch.schema.names else None
