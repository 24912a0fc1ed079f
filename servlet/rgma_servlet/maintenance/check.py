"""Read-only verification of a stopped servlet's data directory."""

import fcntl
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.log import Record, format, lineage, repair
from rgma.log.repair import Corruption, LogScan
from rgma_servlet.catalog import Catalog
from rgma_servlet.common.clock import Clock
from rgma_servlet.maintenance import corruption, paths, sqlite_check, store_check
from rgma_servlet.maintenance.check_report import CheckReport, TableReport
from rgma_servlet.maintenance.restore import reject_unfinished_restore
from rgma_servlet.model.tables import Table
from rgma_servlet.sessions import tracker
from rgma_servlet.sessions.instances import Consumer, decode_instance
from rgma_servlet.wal import commit_recovery, records
from rgma_servlet.wal.deduplication import SqliteDeduplicationIndex
from rgma_servlet.wal.log_manager import get_table_log_name


@contextmanager
def lock_stopped_directory(directory: Path) -> Iterator[None]:
    """Hold the lock of `directory` so that no servlet can start in it. Creates no file.

    Raises `PermanentError` if it is not a data directory, a servlet is running in it, a restore is unfinished, or it is
    a cluster's working copy.
    """
    if not any((directory / name).exists() for name in (paths.CATALOG, paths.LOGS, paths.RESTORE_MARKER)):
        reason = f"{directory} is not a servlet's data directory; specify --data"
        raise PermanentError(ErrorCode.NOT_A_DATA_FOLDER, reason)
    with ExitStack() as resources:
        if (directory / paths.LOCK).exists():
            try:
                fcntl.flock(resources.enter_context((directory / paths.LOCK).open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                reason = f"a servlet is running in {directory}; stop it first"
                raise PermanentError(ErrorCode.FOLDER_IN_USE, reason) from None
        reject_unfinished_restore(directory)
        paths.reject_working_copy(directory)
        yield


def check_directory(directory: Path, memory_limit: int) -> CheckReport:
    """Verify every file in `directory`. `memory_limit` is DuckDB's, in bytes."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        catalog_copy = Path(scratch_directory, paths.CATALOG)
        index_copy = Path(scratch_directory, paths.DEDUPLICATION_INDEX)
        catalog_errors = sqlite_check.check_database(directory / paths.CATALOG, catalog_copy)
        tables = {} if catalog_errors else _read_catalog_tables(catalog_copy, directory)
        index_errors = sqlite_check.check_database(directory / paths.DEDUPLICATION_INDEX, index_copy)
        positions = {} if index_errors else _read_deduplication_positions(index_copy, directory, tables)
        journal, cursors, uptime = _scan_journal(directory / paths.JOURNAL)
        store_report = store_check.check_store(directory, Path(scratch_directory), memory_limit)
        commit_log = commit_recovery.scan_commit_log(directory / paths.LOGS)
        report = CheckReport(directory, tables, journal, uptime, store_report, index_errors, positions, commit_log)
        report.unrepairable_errors += catalog_errors or _find_uncataloged_data(report, tables)
        for index, path in enumerate(paths.list_durable_files(directory)):
            copy_path = Path(scratch_directory, str(index))
            report.unrepairable_errors += _check_other_file(report, path, copy_path, bool(catalog_errors))
    for table in filter(None, tables.values()):
        _scan_table_log(report, table, cursors)
    return report


def _read_catalog_tables(copy_path: Path, directory: Path) -> dict[int, Table | None]:
    with (
        sqlite_check.report_original_path(copy_path, directory),
        corruption.convert_corruption_errors(directory),
        closing(Catalog(copy_path, Clock())) as catalog,
    ):
        return catalog.read_tables()


def _read_deduplication_positions(copy_path: Path, directory: Path, tables: dict[int, Table | None]) -> dict[int, int]:
    with (
        sqlite_check.report_original_path(copy_path, directory),
        closing(SqliteDeduplicationIndex(copy_path)) as deduplication_index,
    ):
        return {table_id: deduplication_index.get_position(table_id) for table_id in tables}


def _find_uncataloged_data(report: CheckReport, tables: dict[int, Table | None]) -> list[str]:
    table_ids = set(map(str, tables))
    orphan_paths = [path for path in (report.directory / paths.LOGS).glob("[0-9]*") if path.name not in table_ids]
    if store_check.has_uncataloged_data(report.store, tables):
        orphan_paths.append(report.directory / paths.STORE_DIRECTORY)
    return [f"{path} has a table or column that is not in {report.directory / paths.CATALOG}" for path in orphan_paths]


def _check_other_file(report: CheckReport, path: Path, copy_path: Path, is_catalog_unreadable: bool) -> list[str]:
    """Return the errors in a SQLite database or a log that has no dedicated check."""
    top_level_name = path.relative_to(report.directory).parts[0]
    if path.suffix == ".sqlite" and top_level_name not in (paths.CATALOG, paths.DEDUPLICATION_INDEX):
        return sqlite_check.check_database(path, copy_path)
    if (
        path.name == lineage.FILE_NAME
        and top_level_name != paths.JOURNAL
        and (is_catalog_unreadable or top_level_name != paths.LOGS)
    ):
        return list(map(str, repair.scan_log(path.parent).corruptions))
    return []


def _scan_journal(directory: Path) -> tuple[LogScan, Counter[tuple[int, int]], float]:
    """Return the journal's scan result, the furthest consumer position by (log id, epoch), and the last uptime."""
    cursors, has_snapshot, uptime = Counter[tuple[int, int]](), False, 0.0

    def visit_record(record: Record) -> None:
        nonlocal has_snapshot, uptime
        uptime, is_snapshot, saved_instances, *_ = tracker.decode_command(record)
        has_snapshot |= is_snapshot
        for instance_type, fields in saved_instances:
            if isinstance(instance := decode_instance(instance_type, fields), Consumer):
                log_id, epoch, record_number, row = instance.cursor.position
                cursors[log_id, epoch] = max(cursors[log_id, epoch], record_number + bool(row))

    scan_result = repair.scan_log(directory, visit_record)
    is_first_lost = any(scan_result.first in item.lost_records for item in scan_result.corruptions)
    if scan_result.first and not has_snapshot and not is_first_lost:
        scan_result.first -= 1
        description = "the journal does not start with a snapshot: this segment or an earlier one is missing"
        segment_path = format.get_segment_path(directory, scan_result.first)
        lost_records = range(scan_result.first, scan_result.first + 1)
        scan_result.corruptions.append(Corruption(segment_path, 0, description, lost_records))
    return scan_result, cursors, uptime


def _scan_table_log(report: CheckReport, table: Table, cursors: Counter[tuple[int, int]]) -> None:
    directory, lost_records, column_counts = report.directory / get_table_log_name(table.id), [], {0}
    reader_positions = {
        "the store is": report.store.positions.get(table.id, 0),
        f"{paths.DEDUPLICATION_INDEX} is": report.deduplication_positions.get(table.id, 0),
    }
    if not any(reader_positions.values()) and not directory.exists():
        return  # The servlet stopped while it was creating the table.

    def visit_record(record: Record) -> None:
        if isinstance(content := records.decode_entry(record).content, records.LostRecord):
            lost_records.append(record.number)
        elif isinstance(content, records.Vector):
            column_counts.add(content.column_count)

    scan_result = repair.scan_log(directory, visit_record, max(reader_positions.values()), report.commit_log.redo)
    reader_positions["a consumer is"] = cursors[scan_result.lineage.log_id, scan_result.lineage.epochs[-1].id]
    for reader_description, position in reader_positions.items():
        scan_result.require_end(position, reader_description)
    if max(column_counts) > len(table.columns):
        report.unrepairable_errors.append(f"{directory} has a column that is not in {report.directory / paths.CATALOG}")
    report.tables.append(TableReport(table, scan_result, lost_records))
