"""Repairs the store. A corrupt segment costs at most its own rows, and a corrupt manifest destroys no file."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from rgma import files
from rgma_servlet.common.clock import Clock
from rgma_servlet.maintenance import paths, segment_recovery, table_salvage
from rgma_servlet.maintenance.check_report import CheckReport
from rgma_servlet.maintenance.stored_tables import build_stored_tables
from rgma_servlet.store.manifest import Manifest, TableRecord
from rgma_servlet.store.segment_store import Store


def open_store(directory: Path, memory_limit: int) -> closing[Store]:
    return closing(Store(directory / paths.STORE_DIRECTORY, memory_limit, math.inf, Clock()))


def preserve_unlisted_files(report: CheckReport, preserve_file: Callable[[Path], None]) -> None:
    """Preserve the files that a start would remove, since the manifest may be wrong. Replace an unreadable one."""
    directory = report.directory
    for path in _list_unlisted_paths(report):
        preserve_file(path)
    if report.store.records is None:
        for path in paths.list_database_files(directory / paths.MANIFEST):
            preserve_file(path)
            path.unlink()
        files.create_directory(directory / paths.STORE_DIRECTORY)
        Manifest(directory / paths.MANIFEST).close()
        files.sync_path(directory / paths.STORE_DIRECTORY)


def repair_tables(report: CheckReport, store: Store, preserve_file: Callable[[Path], None]) -> Iterator[str]:
    """Repair each table in one transaction, and yield messages that describe the loss."""
    records, segment_directory = report.store.records, report.directory / paths.SEGMENTS
    table_reports = {table_report.table.id: table_report for table_report in report.tables}
    tables = build_stored_tables(report.catalog_tables)
    unlisted_names = defaultdict(list)
    for path in _list_unlisted_paths(report):
        unlisted_names[path.name.partition("-")[0]].append(path.name)
    for name in report.store.corrupt_names:
        if (segment_directory / name).exists():
            preserve_file(segment_directory / name)
    for table_id in sorted(tables.keys() | (records or {}).keys()):
        record, table_report = (records or {}).get(table_id, TableRecord()), table_reports.get(table_id)
        corrupt_names = report.store.corrupt_names.intersection(record.list_file_names())
        if not (table := tables.get(table_id)):
            store.drop_table(table_id)  # Its drop was interrupted.
            continue
        store.ensure_table(table)
        names = unlisted_names[str(table_id)]
        is_behind_log = table_report and record.progress.next_record < table_report.log.first
        # An older copy of the manifest lists the inputs of later compactions, and not their outputs.
        is_outdated = is_behind_log or not all((segment_directory / name).exists() for name in corrupt_names)
        if table_report and names and (records is None or is_outdated):
            yield from table_salvage.salvage_table(store, table_report, names, corrupt_names)
        elif corrupt_names:
            yield from segment_recovery.recover_segments(store, table, table_report, corrupt_names)
        elif names and records is None:
            yield f"{table.name}: its state is lost, so it starts again. Its files, {table_id}-*, are preserved"
    store.segment_files.remove_obsolete_files()


def _list_unlisted_paths(report: CheckReport) -> list[Path]:
    names = {name for record in (report.store.records or {}).values() for name in record.list_file_names()}
    return sorted(path for path in (report.directory / paths.SEGMENTS).glob("*") if path.name not in names)
