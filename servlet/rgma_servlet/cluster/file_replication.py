"""Replicates small files to PostgreSQL: keys, the initial catalog, submissions, snapshots and the retention time."""

import secrets
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

from rgma import files
from rgma_servlet.cluster.database import SiteDatabase
from rgma_servlet.common.file_replicator import FileReplicator
from rgma_servlet.common.postgresql import Session, execute_sql, stream_rows

_CHUNK_BYTES = 8 << 20


class PostgresFileReplicator(FileReplicator):
    has_replicas = True

    def __init__(self, database: SiteDatabase, directory: Path) -> None:
        self._database = database
        self._directory = directory
        # By file name: the id of the version that the data directory has.
        self._version_ids: dict[str, int] = {}

    def replicate(self, path: Path) -> None:
        name, version_id = str(path.relative_to(self._directory)), secrets.randbits(63)
        # Set first, so that a file whose commit outcome is unknown can be discarded too.
        self._version_ids[name] = version_id
        with self._database.open_write_transaction() as session, path.open("rb") as file:
            _delete_file(session, name)
            chunks = iter(partial(file.read, _CHUNK_BYTES), b"") if path.stat().st_size else [b""]
            for number, chunk in enumerate(chunks):
                session.exec_driver_sql("INSERT INTO files VALUES (%s, %s, %s, %b)", (name, number, version_id, chunk))

    def discard(self, path: Path) -> None:
        if (name := str(path.relative_to(self._directory))) in self._version_ids:
            with self._database.open_write_transaction() as session:
                _delete_file(session, name)
            del self._version_ids[name]
        path.unlink(missing_ok=True)

    def update_local_files(self, local_paths: Iterable[Path]) -> None:
        """Download changed files, and delete the `local_paths` that the database does not have.

        Nothing is fsynced, because every start downloads the files again.
        """
        with self._database.open_read_transaction() as session:
            rows = execute_sql(session, "SELECT name, id FROM files WHERE part = 0")
            version_ids = {row.name: row.id for row in rows}
            for path in local_paths:
                if str(path.relative_to(self._directory)) not in version_ids:
                    path.unlink()
            for name, version_id in version_ids.items():
                if self._version_ids.get(name) != version_id or not (self._directory / name).exists():
                    self._download_file(session, name)
        self._version_ids = version_ids

    def _download_file(self, session: Session, name: str) -> None:
        path = self._directory / name
        files.create_directory(path.parent)
        (temporary_path := path.with_name(f"{path.name}.draft")).unlink(missing_ok=True)
        chunks = stream_rows(session, "SELECT content FROM files WHERE name = %s ORDER BY part", name)
        with files.create_private_file(temporary_path) as file, closing(chunks):
            file.writelines(content for (content,) in chunks)
        temporary_path.replace(path)


def _delete_file(session: Session, name: str) -> None:
    session.exec_driver_sql("DELETE FROM files WHERE name = %s", (name,))
