"""A PostgreSQL store that is named in the servlet's configuration."""

from rgma_servlet.common.postgresql import Database
from rgma_servlet.engine.connections import Connection
from rgma_servlet.store.archive.interface import ArchiveTable
from rgma_servlet.store.archive.postgres.table import PostgresArchiveTable


class PostgresStore:
    """Connects when an archive table is first used. Conditions are evaluated on cursors of `scratch_connection`."""

    def __init__(self, name: str, url: str, scratch_connection: Connection) -> None:
        self.name = name
        self._database = Database(f"store {name}", url)
        self._scratch_connection = scratch_connection

    def create_archive_table(self, archive_id: int, name: str, table_kind: str) -> ArchiveTable:
        return PostgresArchiveTable(self._database, self._scratch_connection, archive_id, name, table_kind)

    def close(self) -> None:
        self._database.close()
