"""A cluster's store: the manifest and the segment files, in PostgreSQL. The local files are only a cache.

A file is uploaded before a record lists it, and is removed only after a commit that drops it is known to have
succeeded. Whatever the outcome of a commit, the database therefore has each file that it lists. A takeover removes
the unlisted files that a failure has left.

Downloads are neither synced nor verified: the store verifies a file before it reads it, and downloads it again.
"""

import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.log import CORRUPTION_ADVICE
from rgma_servlet.cluster.database import DISPLAY_NAME, SiteDatabase
from rgma_servlet.common.postgresql import Session, execute_sql, stream_rows
from rgma_servlet.engine import connections
from rgma_servlet.maintenance import paths
from rgma_servlet.maintenance.manifest_copy import write_manifest
from rgma_servlet.store import manifest
from rgma_servlet.store.manifest import Manifest, TableRecord
from rgma_servlet.store.relations import Segment
from rgma_servlet.store.segment_files import find_corruption

_CHUNK_BYTES = 4 << 20


class PostgresStoreReplicator:
    """The `StoreReplicator` of a cluster. `data_directory` has its working copy."""

    def __init__(self, database: SiteDatabase, data_directory: Path) -> None:
        self._database = database
        self._directory = data_directory / paths.SEGMENTS
        self._manifest_path = data_directory / paths.MANIFEST
        # The files that the manifest listed when it was last read, and the row versions of its records then.
        self._listed_names: set[str] = set()
        self._row_versions: set[str] = set()

    def read_records(self) -> dict[int, TableRecord]:
        with self._database.open_read_transaction() as session:
            return _read_records(session)

    def write_record(self, table_id: int, record: TableRecord | None, base: TableRecord | None) -> None:
        with self._database.open_write_transaction() as session:
            # Waits for an earlier commit whose connection was lost, but which the server is still running.
            execute_sql(session, "LOCK TABLE store_format IN EXCLUSIVE MODE")
            manifest.write_record(session, table_id, record, base)

    def replicate_segments(self, segments: Sequence[Segment]) -> None:
        with self._database.open_write_transaction() as session:
            _upload_files(session, self._directory, [segment.name for segment in segments])

    @connections.convert_errors()
    def download_file(self, name: str) -> None:
        if not self._directory.exists():
            files.create_directory(self._directory)
        temporary_path = self._directory / f"{secrets.token_hex(8)}.draft"
        query = "SELECT content FROM store_files WHERE name = %s ORDER BY part"
        try:
            with (
                self._database.open_read_transaction() as session,
                closing(stream_rows(session, query, name)) as chunks,
                files.create_private_file(temporary_path) as file,
            ):
                file.writelines(content for (content,) in chunks)
            if temporary_path.stat().st_size:
                temporary_path.replace(self._directory / name)
        finally:
            temporary_path.unlink(missing_ok=True)

    def remove_files(self, names: Collection[str]) -> None:
        with self._database.open_write_transaction() as session:
            session.exec_driver_sql("DELETE FROM store_files WHERE name = ANY(%s)", (list(names),))

    def remove_unlisted_files(self) -> None:
        """Call this after fencing and before the store opens, when no upload is waiting for its record."""
        with self._database.open_write_transaction() as session:
            stored_names = set(execute_sql(session, "SELECT name FROM store_files WHERE part = 0").scalars())
            self._refresh_listed_names(session)
        self.remove_files(stored_names - self._listed_names)

    @connections.convert_errors()
    def update_local_files(self) -> None:
        """Download the listed files that the working copy lacks, and delete its other files."""
        with self._database.open_read_transaction() as session:
            self._refresh_listed_names(session)
        local_names = set(os.listdir(self._directory)) if self._directory.exists() else set()
        for name in local_names - self._listed_names:
            (self._directory / name).unlink(missing_ok=True)
        for name in self._listed_names - local_names:
            self.download_file(name)

    def import_store(self, session: Session) -> None:
        """Copy the local, standalone store to an empty database. Raises `data_damaged` if a file is corrupt."""
        files.create_directory(directory := self._directory)
        with closing(Manifest(self._manifest_path, must_exist=any(directory.iterdir()))) as local_manifest:
            records = local_manifest.read_records()
        for table_id, record in records.items():
            for segment in record.list_segments():
                if corruption := find_corruption(directory, segment):
                    reason = f"{directory / segment.name} {corruption}; {CORRUPTION_ADVICE}"
                    raise PermanentError(ErrorCode.DATA_DAMAGED, reason)
            _upload_files(session, directory, record.list_file_names())
            manifest.write_record(session, table_id, record, None)

    def export_store(self) -> None:
        """Make the working copy a standalone store, without syncing it. Each file is downloaded again."""
        shutil.rmtree(self._directory, ignore_errors=True)
        self.remove_local_manifest()
        files.create_directory(self._directory)
        self.update_local_files()
        write_manifest(self._manifest_path, self.read_records())

    def remove_local_manifest(self) -> None:
        for path in paths.list_database_files(self._manifest_path):
            path.unlink()

    def _refresh_listed_names(self, session: Session) -> None:
        """Read the manifest, unless no record has been written since the previous call."""
        row_versions = set(execute_sql(session, "SELECT id || ' ' || xmin::text FROM store_tables").scalars())
        if row_versions != self._row_versions:
            self._listed_names = {
                name for record in _read_records(session).values() for name in record.list_file_names()
            }
            self._row_versions = row_versions


def _read_records(session: Session) -> dict[int, TableRecord]:
    manifest.create_tables(session, DISPLAY_NAME)  # They exist, so this only checks the version.
    return manifest.read_records(session, DISPLAY_NAME)


def _upload_files(session: Session, directory: Path, names: Iterable[str]) -> None:
    for name in names:
        with (directory / name).open("rb") as file:
            for part, chunk in enumerate(iter(partial(file.read, _CHUNK_BYTES), b"")):
                session.exec_driver_sql("INSERT INTO store_files VALUES (%s, %s, %b)", (name, part, chunk))
