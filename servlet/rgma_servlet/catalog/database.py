"""Versioned catalog entries in an SQL database: the logic common to SQLite and PostgreSQL."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager

import sqlalchemy as sa
from alembic import command, config, util

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.serialization import to_dict
from rgma_servlet.catalog import models
from rgma_servlet.catalog.entries import COVERAGE, LOCAL_VERSION, Entry, Proposal, StatementKey, Update
from rgma_servlet.common.clock import Clock, to_microseconds

_STATEMENT_KEY_LIFETIME_MICROS = to_microseconds(86400)


class CatalogDatabase(ABC):
    """Implements the parts of `PrimaryCatalog` that need only a transaction, which a subclass provides."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def read_changes_since(self, version: int) -> Update:
        """Return the entries changed after `version`. `entries` is None if this catalog never had that version."""
        with self._begin_transaction() as connection:
            grid_id, current_version = self._read_grid_id_and_version(connection)
            if version == current_version:
                return Update(grid_id, current_version, [])
            if connection.scalar(models.versions.select().where(models.versions.c.version == version)) is None:
                return Update(grid_id, current_version, None)
            # A single statement keeps the entries and the version consistent under concurrent commits.
            changes_query = sa.select(models.servlet.c.version.label("catalog_version"), models.entries).select_from(
                models.servlet.outerjoin(models.entries, models.entries.c.version > version)
            )
            rows = connection.execute(changes_query).all()
            return Update(grid_id, rows[0].catalog_version, [Entry._make(row[1:]) for row in rows if row.kind])

    def commit(self, proposal: Proposal) -> bool:
        entries, statements, now = models.entries, models.statements, self._clock.now()
        with self._begin_write_transaction() as connection:
            version = self._allocate_version(connection)
            if proposal.key and _is_statement_recorded(connection, proposal.key):
                return True
            if proposal.base_version is not None:
                first_entry = proposal.entries[0]
                conflict_condition = (entries.c.kind == first_entry.kind) & (entries.c.version > proposal.base_version)
                if first_entry.kind == COVERAGE:
                    conflict_condition &= entries.c.id.in_([entry.id for entry in proposal.entries])
                if connection.scalar(sa.select(sa.exists().where(conflict_condition))):
                    return False
            new_entries = [entry._replace(version=version, origin_version=version) for entry in proposal.entries]
            self._write_entries(connection, new_entries, version)
            if proposal.key:
                connection.execute(statements.delete().where(statements.c.time < now - _STATEMENT_KEY_LIFETIME_MICROS))
                connection.execute(statements.insert().values(**to_dict(proposal.key), time=now))
            return True

    def has_run(self, key: StatementKey) -> bool:
        with self._begin_transaction() as connection:
            return _is_statement_recorded(connection, key)

    def merge(self, replica_contents: Update) -> None:
        with self._begin_write_transaction() as connection:
            version = max(self._allocate_version(connection), replica_contents.version + 1)
            # A catalog at version 0 joins the grid of the first replica that merges into it.
            empty_catalog_update = models.servlet.update().where(models.servlet.c.version == 0)
            connection.execute(empty_catalog_update.values(grid=replica_contents.grid_id))
            if connection.scalar(sa.select(models.servlet.c.grid)) == replica_contents.grid_id:
                stored_rows = connection.execute(models.entries.select())
                origin_versions = {(row.kind, row.id): row.written for row in stored_rows}
                newer_entries = [
                    entry
                    for entry in replica_contents.entries or ()
                    if entry.origin_version > origin_versions.get((entry.kind, entry.id), LOCAL_VERSION)
                ]
                self._write_entries(connection, [entry._replace(version=version) for entry in newer_entries], version)

    def stop_waiting(self) -> None:  # noqa: B027
        """Do nothing by default, because waits are short."""

    @abstractmethod
    def _begin_transaction(self) -> AbstractContextManager[sa.Connection]: ...

    def _begin_write_transaction(self) -> AbstractContextManager[sa.Connection]:
        return self._begin_transaction()

    def _read_grid_id_and_version(self, connection: sa.Connection) -> tuple[str, int]:
        grid_id, version = connection.execute(sa.select(models.servlet.c.grid, models.servlet.c.version)).one()
        return grid_id, version

    def _allocate_version(self, connection: sa.Connection) -> int:
        """Return the next version, and lock out other writers until the transaction ends."""
        current_version: int = connection.execute(sa.select(models.servlet.c.version).with_for_update()).scalar_one()
        return max(current_version + 1, self._clock.now())

    def _write_entries(self, connection: sa.Connection, entries: Iterable[Entry], version: int | None) -> None:
        table = models.entries
        if rows := list(map(to_dict, entries)):
            is_same_entry = (table.c.kind == sa.bindparam("kind")) & (table.c.id == sa.bindparam("id"))
            connection.execute(table.delete().where(is_same_entry), rows)
            connection.execute(table.insert(), rows)
        if version is not None:
            connection.execute(models.servlet.update().values(version=version))
            connection.execute(models.versions.delete().where(models.versions.c.version == version))
            connection.execute(models.versions.insert().values(version=version))


def _is_statement_recorded(connection: sa.Connection, key: StatementKey) -> bool:
    digest = connection.scalar(sa.select(models.statements.c.digest).where(models.statements.c.key == key.key))
    if digest not in (None, key.digest):
        raise PermanentError(ErrorCode.KEY_CONFLICT, "this idempotency key was already used for another statement")
    return digest is not None


def run_migrations(connection: sa.Connection, database_name: object) -> None:
    """Upgrade the catalog's schema. Raises `PermanentError` (`newer_format`) if its revision is unknown."""
    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", "rgma_servlet.catalog:migrations")
    try:
        command.upgrade(alembic_config, "head")
    except util.CommandError as error:
        reason = f"{database_name} was written by a newer R-GMA ({error})"
        raise PermanentError(ErrorCode.NEWER_FORMAT, reason) from None
