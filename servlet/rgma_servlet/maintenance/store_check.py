"""Checks the store: its manifest, and the checksum of each file that the manifest lists."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.log import CORRUPTION_ADVICE
from rgma_servlet.maintenance import paths, sqlite_check, upgrade
from rgma_servlet.maintenance.check_report import StoreReport
from rgma_servlet.maintenance.stored_tables import build_stored_tables
from rgma_servlet.model.republishers import MIN_REPUBLISHER_ID
from rgma_servlet.model.tables import Table
from rgma_servlet.store.manifest import Manifest, TableRecord
from rgma_servlet.store.relations import RelationSchema
from rgma_servlet.store.segment_files import find_corruption


def check_store(directory: Path, scratch_directory: Path, memory_limit: int) -> StoreReport:
    """Verify the store of the data `directory`. Raises `PermanentError` (`newer_format`) for a newer format."""
    report = StoreReport(is_upgrade_pending=upgrade.is_upgrade_pending(directory))
    try:
        if report.is_upgrade_pending:
            progress_by_id = upgrade.verify_old_store(directory, memory_limit)
        else:
            report.records = _read_manifest(directory / paths.MANIFEST, scratch_directory / paths.MANIFEST.name)
            progress_by_id = {table_id: record.progress for table_id, record in report.records.items()}
    except PermanentError as error:
        if error.code != ErrorCode.DATA_DAMAGED:
            raise
        report.errors.append(error.reason.removesuffix(f"; {CORRUPTION_ADVICE}"))
        return report
    report.positions = {
        table_id: progress.next_record for table_id, progress in progress_by_id.items() if table_id < MIN_REPUBLISHER_ID
    }
    for record in (report.records or {}).values():
        for segment in record.list_segments():
            if corruption := find_corruption(directory / paths.SEGMENTS, segment):
                report.errors.append(f"{directory / paths.SEGMENTS / segment.name} {corruption}")
                report.corrupt_names.add(segment.name)
    return report


def has_uncataloged_data(report: StoreReport, catalog_tables: Mapping[int, Table | None]) -> bool:
    tables = build_stored_tables(catalog_tables)
    return not report.positions.keys() <= catalog_tables.keys() or any(
        any(_find_unknown_columns(tables[table_id], record))
        for table_id, record in (report.records or {}).items()
        if table_id in tables
    )


def _find_unknown_columns(table: Table, record: TableRecord) -> Iterator[str]:
    for kind, segments in record.segments.items():
        names = {name for segment in segments for name in segment.column_names}
        yield from names.difference(RelationSchema(table, kind).sql_types)


def _read_manifest(path: Path, copy_path: Path) -> dict[int, TableRecord]:
    for error in sqlite_check.check_database(path, copy_path):
        raise PermanentError(ErrorCode.DATA_DAMAGED, error)
    with (
        sqlite_check.report_original_path(copy_path, path.parent),
        closing(Manifest(copy_path, must_exist=True)) as manifest,
    ):
        return manifest.read_records()
