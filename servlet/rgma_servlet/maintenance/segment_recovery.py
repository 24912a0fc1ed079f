"""Drops corrupt segments, and recovers their rows from the table's log as far as it still has their records."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import replace
from functools import reduce

from rgma.codec import wire
from rgma.log import Record, repair
from rgma_servlet.maintenance.check_report import TableReport
from rgma_servlet.maintenance.row_copying import copy_missing_rows
from rgma_servlet.model.tables import Table
from rgma_servlet.store import apply_records, layout, removal, scans
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import LATE, LATEST
from rgma_servlet.store.relations import Bounds, Relation, Segment
from rgma_servlet.store.segment_store import Store
from rgma_servlet.store.transaction import Transaction
from rgma_servlet.wal import records

_REPLAY_BATCH_BYTES = 32 << 20


def recover_segments(
    store: Store, table: Table, table_report: TableReport | None, corrupt_names: Collection[str]
) -> list[str]:
    """Remove the segments `corrupt_names` from `table`. Return messages that describe the loss.

    `table_report` is None for a republisher's table, which has no log.
    """
    messages: list[str] = []
    with store.begin_transaction(table) as transaction:
        for kind, relation in transaction.state.relations.items():
            if lost := [segment for segment in relation.segments if segment.name in corrupt_names]:
                transaction.set_relation(kind, Relation(tuple(item for item in relation.segments if item not in lost)))
                outcome = ". ".join(_recover_relation(store, transaction, kind, relation.segments, lost, table_report))
                messages.append(f"{table.name}: discarded {', '.join(segment.name for segment in lost)}. {outcome}")
    return messages


def _recover_relation(
    store: Store,
    transaction: Transaction,
    kind: str,
    segments: Sequence[Segment],
    lost: list[Segment],
    table_report: TableReport | None,
) -> Iterator[str]:
    """`segments` are those that the relation `kind` had, including the `lost` ones."""
    if kind == LATE:
        end_record = max(segment.max_record for segment in lost) + 1
        start_record = max(transaction.progress.late_tracking_start or 0, end_record)
        transaction.progress = transaction.progress._replace(late_tracking_start=start_record)
        yield f"No tuple is lost, but a consumer with a snapshot gets a gap error before record {start_record}"
        return
    schema, bounds = transaction.schemas[kind], reduce(Bounds.union, (segment.bounds for segment in lost))
    is_keyed, row_count = schema.row_key is not None, _count_rows(lost)
    earlier_segments = [segment for segment in segments[: segments.index(lost[-1])] if segment not in lost]
    lost_count = row_count
    if table_report and is_keyed:
        lost_count -= _replay_keyed_relation(transaction, kind, bounds, table_report)
        if _has_all_changes(transaction, segments[: segments.index(lost[0])], table_report):
            lost_count = 0
    elif table_report:
        lost_count -= _replay_history(store, transaction, kind, lost, bounds, table_report)
    has_log_gaps = bool(table_report and table_report.list_lost_records())
    if lost_count <= 0 and not has_log_gaps:
        yield f"All of the {row_count:,} rows of {kind} are recovered from the log"
        return
    _mark_incomplete(transaction, kind, bounds.max_time + 1)
    qualifier = "Up to " if is_keyed and table_report else ""
    time_range = f"with timestamps from {_format_time(bounds.min_time)} to {_format_time(bounds.max_time)}"
    yield f"{qualifier}{max(lost_count, 0):,} of the {row_count:,} rows of {kind}, {time_range}, are lost"
    if is_keyed and any(scans.may_share_row_keys(schema, left, right) for left in earlier_segments for right in lost):
        yield f"Where a lost row had replaced an older one, {kind} has the older one again"
        if removal_times := [segment.min_removal_time for segment in lost if segment.min_removal_time is not None]:
            yield f"That includes removed rows: repeat each DELETE since {_format_time(min(removal_times))}"
    if has_log_gaps:
        yield "If one of the log's lost records was a DELETE, repeat it"


def _format_time(time: int) -> str:
    return wire.from_micros(time).isoformat()


def _count_rows(segments: Iterable[Segment]) -> int:
    return sum(segment.row_count - segment.removed_count for segment in segments)


def _has_all_changes(transaction: Transaction, earlier_segments: Sequence[Segment], table_report: TableReport) -> bool:
    """Return whether the log has every record that was applied to a keyed relation after `earlier_segments`."""
    last_record = max((segment.max_record for segment in earlier_segments), default=0)
    return table_report.log.first <= last_record and not transaction.progress.imported_epochs


def _replay_keyed_relation(transaction: Transaction, kind: str, bounds: Bounds, table_report: TableReport) -> int:
    """Apply the log to the remaining rows, which is idempotent. Return the number of row keys that this adds."""
    condition = "true" if kind == LATEST else _build_time_condition(bounds)

    def count_rows() -> int:
        rows_sql = f"{transaction.prepare_relation(kind, ScanFilter(columns=()))} WHERE {condition}"
        return removal.measure_tuples(transaction.connection, rows_sql).tuple_count

    previous_count = count_rows()
    transaction.set_relation(kind, _replay_log(transaction, kind, transaction.get_relation(kind), table_report))
    return count_rows() - previous_count


def _replay_history(
    store: Store, transaction: Transaction, kind: str, lost: list[Segment], bounds: Bounds, table_report: TableReport
) -> int:
    """Add the rows of the `lost` segments that the log has. Return their number."""
    replayed = _replay_log(transaction, kind, Relation(), table_report)
    condition = " OR ".join(
        " AND ".join(
            [
                _build_time_condition(segment.bounds),
                f"RgmaRecord <= {segment.max_record}",
                # Delete conditions do not apply to later records, and the log has the DELETEs.
                *(f"{sql} IS NOT TRUE" for sql in replace(segment, delete_conditions=()).list_removal_conditions()),
            ]
        )
        for segment in lost
    )
    return sum(
        copy_missing_rows(store, transaction, segment, condition)
        for segment in replayed.segments
        if segment.bounds.overlaps_times(bounds.min_time, bounds.max_time + 1)
    )


def _replay_log(transaction: Transaction, kind: str, relation: Relation, table_report: TableReport) -> Relation:
    """Return `relation`, flushed, after the intact records that the store has applied. Leave the table unchanged."""
    table, state, progress = table_report.table, transaction.state, transaction.progress
    transaction.state = state._replace(relations={kind: relation})
    transaction.progress = progress._replace(late_tracking_start=None)
    entries: list[records.LogEntry] = []
    size = 0

    def visit_record(record: Record) -> None:
        nonlocal entries, size
        if record.number >= progress.next_record:
            return
        if size > _REPLAY_BATCH_BYTES:
            apply_records.apply_entries(transaction, table, entries)
            entries, size = [], 0
        entries.append(entry := records.decode_entry(record))
        size += entry.get_decoded_size(len(table.columns))

    repair.scan_log(table_report.log.directory, visit_record)
    if entries:
        apply_records.apply_entries(transaction, table, entries)
    transaction.flush_tails()
    replayed = Relation(transaction.get_relation(kind).segments)
    transaction.state, transaction.progress = state, progress
    return replayed


def _build_time_condition(bounds: Bounds) -> str:
    return layout.build_scope_condition([(None, bounds.min_time, bounds.max_time + 1)], None)


def _mark_incomplete(transaction: Transaction, kind: str, until: int) -> None:
    """Make queries read other copies of the tuples before the timestamp `until`, in archivers or at their sites."""
    transaction.progress = transaction.progress.mark_incomplete(kind, until)
    if not transaction.state.republisher_state:
        return
    if "copied" in (state := wire.unpack(transaction.state.republisher_state)):  # It is an archiver's.
        for site_position in state.get("sites", {}).values():
            site_position["whole_from"] = max(site_position["whole_from"], until)
        transaction.state = transaction.state._replace(republisher_state=wire.pack(state | {"has_skipped": True}))
