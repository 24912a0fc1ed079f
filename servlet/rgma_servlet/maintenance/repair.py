"""Repairs a corrupt data directory so that the servlet can start, and reports the data loss.

Each step is an atomic file replacement or a commit, and corrupt log records are replaced last, so an interrupted repair
can be run again.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.log import Record, repair
from rgma.log.repair import Corruption, format_record_range
from rgma_servlet.common.clock import Clock
from rgma_servlet.maintenance import deduplication_repair, paths, store_repair, upgrade
from rgma_servlet.maintenance.check import check_directory
from rgma_servlet.maintenance.check_report import CheckReport, TableReport
from rgma_servlet.model.tables import Table
from rgma_servlet.sessions import tracker
from rgma_servlet.store import layout
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal import commit_recovery, records
from rgma_servlet.wal.deduplication import SqliteDeduplicationIndex


class Repair:
    """One repair of the problems in a `CheckReport`. It reports each action through `print_message`."""

    def __init__(self, report: CheckReport, memory_limit: int, print_message: Callable[[str], None]) -> None:
        self._report = report
        self._directory = report.directory
        self._memory_limit = memory_limit
        self._print_message = print_message
        self._now = Clock().now()
        self._preserved_directory = self._directory / paths.CORRUPT_FILES / f"{datetime.now(UTC):%Y-%m-%dT%H%M%S.%fZ}"

    def run(self) -> None:
        """Repair the directory. Raises `PermanentError` (`beyond_repair`), with nothing changed, if it cannot."""
        report = self._report
        if report.unrepairable_errors:
            reason = "nothing was changed: the lost data cannot be rebuilt from other files; restore a backup"
            raise PermanentError(ErrorCode.BEYOND_REPAIR, reason)
        if report.store.is_upgrade_pending:
            self._upgrade_store()
            report = self._report = check_directory(self._directory, self._memory_limit)
        if report.commit_log.paths:
            self._replay_commit_log()
            report = self._report = check_directory(self._directory, self._memory_limit)
        is_store_corrupt = bool(report.store.errors) or any(
            report.store.positions.get(item.table.id, 0) < item.log.first for item in report.tables
        )
        if is_store_corrupt:
            store_repair.preserve_unlisted_files(report, self._preserve_file)
        if report.deduplication_errors:
            self._discard_database(self._directory / paths.DEDUPLICATION_INDEX)
        with (
            store_repair.open_store(self._directory, self._memory_limit) as store,
            closing(SqliteDeduplicationIndex(self._directory / paths.DEDUPLICATION_INDEX)) as deduplication_index,
        ):
            for message in store_repair.repair_tables(report, store, self._preserve_file) if is_store_corrupt else ():
                self._print_message(message)
            for table_report in report.tables:
                self._advance_to_log_start(table_report, store, deduplication_index)
                if table_report.log.corruptions:
                    self._repair_table_log(table_report, store, deduplication_index)
        if report.deduplication_errors:
            self._print_message("the deduplication index is rebuilt from the logs")
        if report.journal.corruptions:
            self._repair_journal()
        if self._preserved_directory.exists():
            self._print_message(f"the corrupt files are preserved in {self._preserved_directory}")

    def _replay_commit_log(self) -> None:
        """Replay the intact commits, and remove the commit log, whose offsets would be wrong in a rewritten segment."""
        commit_log = self._report.commit_log
        commit_recovery.replay_writes(commit_log.redo)
        if commit_log.corruptions:
            for path in {corruption.path for corruption in commit_log.corruptions}:
                self._preserve_file(path)
            # Any log may have lost its last records, whose positions must not be reused.
            for table_report in self._report.tables:
                if not (log := table_report.log).corruptions:
                    for path in log.directory.glob("*.log"):  # An epoch asserts that earlier records are synced.
                        files.sync_path(path)
                    log.lineage.start_epoch(log.end).save(log.directory)
            self._print_message(
                "the commit log: discarded the corrupt commits. If the machine lost power, "
                "any table may lack tuples that were inserted in the last minute before that"
            )
        commit_recovery.remove_files(commit_log.paths)

    def _upgrade_store(self) -> None:
        try:
            upgrade.upgrade_directory(self._directory, self._memory_limit, self._print_message)
        except PermanentError as error:
            if error.code != ErrorCode.DATA_DAMAGED:
                raise
            raise PermanentError(ErrorCode.BEYOND_REPAIR, error.reason) from None

    def _advance_to_log_start(
        self, table_report: TableReport, store: Store, deduplication_index: SqliteDeduplicationIndex
    ) -> None:
        """Advance the store and the deduplication index to the log's first record, if they are behind it."""
        table, first_record = table_report.table, table_report.log.first
        store.ensure_table(table)
        if missing_records := range(store.get_position(table.id), first_record):
            store.resume_at(table, first_record)
            self._print_message(
                f"{table.name}: discarded {format_record_range(missing_records)}, "
                "whose tuples are in neither history nor latest"
            )
        if missing_records := range(deduplication_index.get_position(table.id), first_record):
            deduplication_index.save_records(table.id, {}, first_record, self._now)
            self._print_message(
                f"{table.name}: no idempotency records for {format_record_range(missing_records)}; "
                "a retry is stored again"
            )

    def _repair_table_log(
        self, table_report: TableReport, store: Store, deduplication_index: SqliteDeduplicationIndex
    ) -> None:
        table, lost_records = table_report.table, []
        store_position = store.get_position(table.id)
        for corruption in sorted(table_report.log.corruptions, key=lambda corruption: corruption.lost_records.start):
            if not (lost_range := corruption.lost_records):
                self._print_message(f"{table.name}: {corruption.path} was rewritten, and no record is lost")
                continue
            tuple_counts, surviving_records = {}, set()
            for table_kind in layout.get_table_kinds(table):
                rows = _count_tuples_by_record(store, table, table_kind, lost_range)
                tuple_counts[table_kind] = sum(rows[1].to_pylist())
                surviving_records |= set(rows[0].to_pylist())
            lost_records += [number for number in lost_range if number not in surviving_records]
            outcome = _describe_surviving_tuples(lost_range, store_position, tuple_counts, surviving_records)
            self._print_message(f"{table.name}: discarded {_describe_lost_range(corruption)} of its log. {outcome}")
        removed_count = deduplication_repair.remove_lost_vectors(
            deduplication_index, table.id, table_report.log, lost_records
        )
        if removed_count:
            self._print_message(f"{table.name}: removed {removed_count:,} idempotency records; retries are stored")

        def build_placeholder(_: int, next_record: Record | None) -> bytes:
            time = records.decode_entry(next_record).time if next_record else self._now
            return records.encode_entry(time, time, records.LostRecord(), b"")

        repair.repair_log(table_report.log, build_placeholder, self._preserve_file)

    def _repair_journal(self) -> None:
        journal = self._report.journal

        def build_placeholder(number: int, _: Record | None) -> bytes:
            return tracker.encode_empty_command(self._report.uptime, is_snapshot=number == journal.first)

        repair.repair_log(journal, build_placeholder, self._preserve_file)
        lost_ranges = [_describe_lost_range(item) for item in journal.corruptions if item.lost_records]
        if lost_ranges:
            self._print_message(
                f"the journal: discarded {', '.join(lost_ranges)}, but no tuple. Running producers register again "
                "automatically. A named consumer may be missing or at an earlier commit, and a clean-up may be "
                "missing or active again after being cancelled: see `rgma status`"
            )
        else:
            self._print_message("the journal was rewritten, and no record is lost")

    def _discard_database(self, database: Path) -> None:
        for file_path in paths.list_database_files(database):
            self._preserve_file(file_path)
            file_path.unlink()

    def _preserve_file(self, path: Path) -> None:
        """Hard-link or copy `path` into `damaged/`. The caller then replaces or unlinks it, and never writes to it."""
        copy_path = self._preserved_directory / path.relative_to(self._directory)
        files.create_directory(copy_path.parent)
        try:
            os.link(path, copy_path)
        except OSError:
            shutil.copy(path, copy_path)
        for written_path in (copy_path, copy_path.parent):
            files.sync_path(written_path)


def _count_tuples_by_record(store: Store, table: Table, table_kind: str, record_range: range) -> pa.Table:
    condition = f"RgmaRecord >= {record_range.start} AND RgmaRecord < {record_range.stop} AND {layout.REMOVED} IS NULL"
    return store.read_relation(
        table, table_kind, lambda relation: f"SELECT RgmaRecord, count(*) FROM {relation} WHERE {condition} GROUP BY 1"
    )


def _describe_lost_range(corruption: Corruption) -> str:
    return format_record_range(corruption.lost_records) + (" and any that followed" if corruption.is_open_ended else "")


def _describe_surviving_tuples(
    lost_range: range, store_position: int, tuple_counts: dict[str, int], surviving_records: set[int]
) -> str:
    if not surviving_records:
        return "Neither history nor latest contains any of those tuples"
    summary = ", ".join(f"{count:,} in {table_kind}" for table_kind, count in tuple_counts.items())
    if unapplied := range(max(store_position, max(surviving_records) + 1), lost_range.stop):
        return f"Surviving tuples: {summary}, and none of {format_record_range(unapplied)}"
    return f"Surviving tuples: {summary}"
