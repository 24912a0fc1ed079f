"""Rebuilds a table from its segment files, when the manifest is lost or outdated.

A file's name gives its table and relation. It may also be obsolete, or never have been committed, so a row can be in
several files. The order of the files, their checksums and their delete conditions are unknown.
"""

import re
from collections.abc import Collection, Sequence
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rgma.log.repair import format_record_range
from rgma_servlet.common.clock import Clock
from rgma_servlet.maintenance import row_copying
from rgma_servlet.maintenance.check_report import TableReport
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.store import layout
from rgma_servlet.store.layout import REMOVED
from rgma_servlet.store.progress import MAX_TIMESTAMP_LEAD_MICROS, Progress
from rgma_servlet.store.relations import Bounds, Segment, get_extremes
from rgma_servlet.store.scans import RelationScanner
from rgma_servlet.store.segment_files import compute_checksum
from rgma_servlet.store.segment_store import Store
from rgma_servlet.store.transaction import Transaction

_NAME_PATTERN = re.compile(r"\d+-([a-z]+)-[0-9a-f]{16}\.parquet")


def salvage_table(
    store: Store, table_report: TableReport, unlisted_names: Sequence[str], corrupt_names: Collection[str]
) -> list[str]:
    """Rebuild a table from its listed and unlisted files, so that a start applies its whole log. Return messages."""
    table, log, messages = table_report.table, table_report.log, []
    with store.begin_transaction(table) as transaction:
        segments_by_kind = {
            kind: [segment for segment in transaction.get_relation(kind).segments if segment.name not in corrupt_names]
            for kind in layout.get_table_kinds(table)
        }
        for name in unlisted_names:
            if (match := _NAME_PATTERN.fullmatch(name)) and match[1] in segments_by_kind:
                try:
                    segments_by_kind[match[1]].append(_describe_file(store.segment_files.directory / name))
                except pa.ArrowException, OSError, KeyError:
                    messages.append(f"{table.name}: discarded {name}, which is incomplete or corrupt")
        transaction.state = transaction.state._replace(relations={})
        imported_epochs = _scan_epochs(transaction, segments_by_kind, table_report)
        for kind, segments in segments_by_kind.items():
            if transaction.schemas[kind].row_key is None:
                _copy_history(store, transaction, segments, table_report)
            elif segments:
                _copy_keyed_relation(store, transaction, kind, segments)
        transaction.progress = Progress(log.first, imported_epochs=imported_epochs)
        for kind in segments_by_kind if log.first else ():
            until = Clock().now() + MAX_TIMESTAMP_LEAD_MICROS
            transaction.progress = transaction.progress.mark_incomplete(kind, until)
    file_count = sum(map(len, segments_by_kind.values()))
    message = f"{table.name}: history and latest are rebuilt from {file_count:,} files and from its log"
    if log.first:
        message += (
            f". The log no longer has {format_record_range(range(log.first))}: if one was a DELETE "
            "that compaction had not completed, its tuples are back, so repeat it"
        )
    return [*messages, message]


def _describe_file(path: Path) -> Segment:
    """Return an entry that suffices to read the file, after decoding all of it."""
    bounds, decoded_size = [], 0
    with pq.ParquetFile(path) as file:
        for row_group in map(file.read_row_group, range(file.num_row_groups)):
            row_group.validate(full=True)
            bounds.append(Bounds(*get_extremes(row_group[TIMESTAMP.name].combine_chunks()), None))
            decoded_size += row_group.nbytes
        return Segment(
            name=path.name,
            size=path.stat().st_size,
            checksum=compute_checksum(path),
            row_count=file.metadata.num_rows,
            decoded_size=decoded_size,
            column_names=tuple(file.schema_arrow.names),
            bounds=reduce(Bounds.union, bounds),
            is_sorted=False,
            max_record=0,
        )


def _scan_epochs(
    transaction: Transaction, segments_by_kind: dict[str, list[Segment]], table_report: TableReport
) -> list[int]:
    """Return the epochs of imported tuples. Record how far the other tuples show that the log has reached."""
    log, imported_epochs = table_report.log, set()
    for kind, segments in segments_by_kind.items():
        if not segments:
            continue
        rows_sql = transaction.create_scanner(kind).select_runs(segments, ["RgmaEpoch", "RgmaRecord"])
        sql = f"SELECT RgmaEpoch, max(RgmaRecord) FROM ({rows_sql}) GROUP BY RgmaEpoch"
        for epoch, last_record in transaction.connection.execute(sql).fetchall():
            if epoch in log.lineage.epoch_ids:
                log.require_end(last_record + 1, "the store's tuples end")
            else:
                imported_epochs.add(epoch)
    return sorted(imported_epochs)


def _copy_history(store: Store, transaction: Transaction, segments: list[Segment], table_report: TableReport) -> None:
    """Copy the rows that the log cannot supply."""
    log, lost_records = table_report.log, ", ".join(map(str, [-1, *table_report.list_lost_records()]))
    is_in_log = f"{layout.build_epoch_condition(log.lineage.epoch_ids)} AND RgmaRecord >= {log.first}"
    condition = f"NOT ({is_in_log}) OR RgmaRecord IN ({lost_records})"
    for segment in sorted(segments, key=lambda segment: (segment.bounds.min_time, -segment.row_count)):
        row_copying.copy_missing_rows(store, transaction, segment, condition)


def _copy_keyed_relation(store: Store, transaction: Transaction, kind: str, segments: list[Segment]) -> None:
    """Copy each row key's last row. A tombstone follows the tuple whose id it has. Applying the log is idempotent."""
    schema = transaction.schemas[kind]
    present_names = {REMOVED, *schema.key}.union(*(segment.column_names for segment in segments))
    row_key = ", ".join(map(quote_identifier, schema.row_key or ())) or "1"
    order = f"RgmaInsertTime DESC, RgmaRecord DESC, RgmaRow DESC, {REMOVED} NULLS LAST"
    with store.open_session() as connection:
        rows_sql = RelationScanner(connection, store.segment_files, schema).select_runs(segments, list(present_names))
        rows_sql = f"FROM ({rows_sql}) QUALIFY row_number() OVER (PARTITION BY {row_key} ORDER BY {order}) = 1"
        for batch in row_copying.read_batches(connection, rows_sql, segments):
            transaction.replace_rows(kind, batch)
