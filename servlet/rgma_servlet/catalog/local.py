"""The SQLite catalog in the servlet's data directory: either the primary catalog or a replica of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.catalog import models
from rgma_servlet.catalog.database import CatalogDatabase, run_migrations
from rgma_servlet.catalog.entries import LOCAL_VERSION, SITE, TABLE, Entry, Heartbeat, Proposal, Update
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.sqlite import create_sqlite_engine
from rgma_servlet.model.tables import Table

# More than the number of tables that a restored catalog may lack.
_SKIPPED_TABLE_ID_COUNT = 100_000


class Catalog(CatalogDatabase):
    def __init__(self, path: Path, clock: Clock) -> None:
        super().__init__(clock)
        self.path = path
        self._engine = create_sqlite_engine(path)
        # SQLite fails the second of two read transactions that upgrade to writes.
        self._write_lock = threading.Lock()
        self._heartbeats: dict[str, tuple[float, int]] = {}
        with self._begin_transaction() as connection:
            run_migrations(connection, path)
            row = connection.execute(models.servlet.select()).one()
        self.servlet_id: str = row.id
        self.is_copy: bool = row.is_copy
        # Caches the grid id and version. A write resets it to None until the next read.
        self._cached_update: Update | None = None

    def read_snapshot(self) -> Update:
        """Return all entries, including unshared ones."""
        with self._begin_transaction() as connection:
            grid_id, version = self._read_grid_id_and_version(connection)
            return Update(grid_id, version, list(map(Entry._make, connection.execute(models.entries.select()))))

    def read_tables(self) -> dict[int, Table | None]:
        """Return every table ever created, by id. Dropped tables map to None."""
        entries = self.read_snapshot().entries or ()
        return dict(sorted((int(entry.id), decode_table(entry)) for entry in entries if entry.kind == TABLE))

    def fetch_updates(self, version: int, wait: float = 0, heartbeat: Heartbeat | None = None) -> Update:
        """Return the changes since `version`. `wait` is ignored, because only this servlet modifies the catalog."""
        if heartbeat:
            self._heartbeats[heartbeat.site] = self._clock.monotonic(), heartbeat.producers
        if (cached_update := self._cached_update) and cached_update.version == version:
            return cached_update
        with self._write_lock:
            update = self.read_changes_since(version)
            self._cached_update = update._replace(entries=[])
        return update

    def get_heartbeats(self) -> dict[str, tuple[float, int]]:
        return {
            site: (self._clock.monotonic() - heartbeat_time, producer_count)
            for site, (heartbeat_time, producer_count) in self._heartbeats.copy().items()
        }

    def store_entries(self, entries: list[Entry], version: int | None = None) -> None:
        """Store entries replicated from the primary catalog at `version`, or unshared entries if `version` is None."""
        with self._begin_write_transaction() as connection:
            self._write_entries(connection, entries, version)

    def join_grid(self, grid_id: str, is_copy: bool) -> None:
        """Set the grid id and the replica flag.

        If the grid changes, delete all sites and mark the other entries unshared.
        """
        with self._begin_write_transaction() as connection:
            if connection.scalar(sa.select(models.servlet.c.grid)) != grid_id:
                connection.execute(models.entries.delete().where(models.entries.c.kind == SITE))
                connection.execute(models.entries.update().values(version=LOCAL_VERSION, written=LOCAL_VERSION))
                connection.execute(models.servlet.update().values(version=0))
            connection.execute(models.servlet.update().values(grid=grid_id, is_copy=is_copy))
        self.is_copy = is_copy

    def skip_table_ids(self) -> None:
        """Skip a range of table ids when this catalog becomes the primary.

        Other sites may know tables that it lacks, whose ids must not be reused.
        """
        if not self.is_copy and sum(entry.kind == SITE for entry in self.read_snapshot().entries or ()) > 1:
            self.commit(Proposal([Entry(TABLE, str(max(self.read_tables()) + _SKIPPED_TABLE_ID_COUNT), None)]))

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _begin_transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DatabaseError as error:
            raise TemporaryError(ErrorCode.DISK_ERROR, f"the servlet cannot use its catalog: {error.orig}") from error

    @contextmanager
    def _begin_write_transaction(self) -> Iterator[sa.Connection]:
        with self._write_lock, self._begin_transaction() as connection:
            self._cached_update = None
            yield connection


def decode_table(entry: Entry) -> Table | None:
    """Return the table defined by `entry`, or None if it was dropped."""
    return Table.from_dict(entry.content | {"id": int(entry.id)}) if entry.content else None
