"""An archive table in PostgreSQL."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.common.postgresql import Database, Session, acquire_writer_lock, execute_sql, terminate_writers
from rgma_servlet.engine.connections import Connection
from rgma_servlet.model.tables import Table
from rgma_servlet.store.archive.interface import ScanFilter, State
from rgma_servlet.store.archive.postgres import checkpoints, copy_encoding, ddl, packing, partitions
from rgma_servlet.store.archive.postgres.layout import (
    INTERNAL_PREFIX,
    NUMBER,
    REASON,
    Layout,
    build_internal_name,
    format_timestamp,
    quote_identifier,
)
from rgma_servlet.store.archive.postgres.loader import Loader
from rgma_servlet.store.archive.postgres.transaction import PostgresTransaction
from rgma_servlet.store.layout import HISTORY, LATEST, REMOVED, TOMBSTONE_LIFETIME_MICROS

_MIN_SERVER_VERSION = 14


class PostgresArchiveTable:
    """Implements `ArchiveTable`. A revision counter in `rgma_holdings` fences off a second writer."""

    def __init__(
        self, database: Database, scratch_connection: Connection, archive_id: int, name: str, table_kind: str
    ) -> None:
        self._database = database
        self._scratch_connection = scratch_connection
        self._id = archive_id
        self._name = name
        self._table_kind = table_kind
        self._expiry = partitions.PartitionExpiry()
        # Set by `open`.
        self._opened_layout: Layout | None = None
        # The last checkpoint revision that it saw, and whether the commit of the next one is in doubt.
        self._revision = 0
        self._is_in_doubt = False

    def open(self, table: Table) -> State | None:
        with self._database.begin_transaction() as session:
            terminate_writers(session, self._id >> 1)
            checkpoint = self._lock_checkpoint(session) or self._create_tables(session, table)
            layout = Layout(table, self._table_kind, self._name, checkpoint.number)
            ddl.add_missing_columns(session, layout)
        self._opened_layout, self._revision, self._is_in_doubt = layout, checkpoint.revision, False
        return checkpoint.state

    @contextmanager
    def begin_transaction(self, table: Table, state: State) -> Iterator[PostgresTransaction]:
        with self._begin_write(table) as (session, layout):
            yield PostgresTransaction(session, layout, self._scratch_connection)
            checkpoints.save_checkpoint(session, layout.number, self._revision + 1, state)
            self._is_in_doubt = True
        self._revision, self._is_in_doubt = self._revision + 1, False

    def prepare_relation(self, table: Table, connection: Connection, scan_filter: ScanFilter) -> str:
        layout, name = self._get_layout(table), f"fetched_{uuid.uuid4().hex}"
        schema = pa.schema([(column.name, copy_encoding.get_arrow_type(column)) for column in layout.stored_columns])
        _execute_with_rows(connection, f"CREATE TEMP TABLE {name} AS", schema.empty_table())
        source = f"{layout.rows_table} WHERE {layout.build_filter_condition(scan_filter)}"
        with (
            self._database.begin_transaction() as session,
            copy_encoding.copy_out(session, layout.list_required_columns(scan_filter), source) as rows,
        ):
            for tuples in rows:
                _execute_with_rows(connection, f"INSERT INTO {name} BY NAME", tuples)
        return name

    def purge_expired(self, table: Table, now: int) -> None:
        with self._begin_write(table) as (session, layout):
            expired, removed = layout.build_expired_condition(now), quote_identifier(REMOVED)
            if self._table_kind == HISTORY:
                execute_sql(session, f"DELETE FROM {layout.dead_letter_table} WHERE {expired}")
                partitions.ensure_future_partitions(session, layout, now)
                self._expiry.purge_expired(session, layout, now)
                return
            tombstone_cutoff = format_timestamp(now - TOMBSTONE_LIFETIME_MICROS)
            for relation in (layout.rows_table, layout.dead_letter_table):
                assignments = packing.build_removal_assignments(layout, relation, now)
                execute_sql(session, f"UPDATE {relation} SET {assignments} WHERE {removed} IS NULL AND {expired}")
                execute_sql(session, f"DELETE FROM {relation} WHERE {removed} < {tombstone_cutoff}")
            Loader(session, layout).retry_dead_letters(f"{removed} IS NOT NULL")

    def list_dead_letters(self, limit: int) -> tuple[int, list[dict[str, Any]]]:
        layout = self._get_layout()
        with self._database.begin_transaction() as session:
            count = execute_sql(session, f"SELECT count(*) FROM {layout.dead_letter_table}").scalar_one()
            if not count or not limit:
                return count, []
            columns = [REASON, *layout.table.published_columns]
            source = packing.build_unpacking_query(layout, layout.dead_letter_table, [NUMBER, *columns])
            limited_source = f"{source} AS dead_letters ORDER BY {quote_identifier(NUMBER.name)} LIMIT {limit:d}"
            with copy_encoding.copy_out(session, columns, limited_source) as batches:
                rows = [row for tuples in batches for row in tuples.to_pylist()]
        return count, [{"reason": row.pop(REASON.name), "values": row} for row in rows]

    def retry_dead_letters(self, table: Table) -> int:
        with self._begin_write(table) as (session, layout):
            return Loader(session, layout).retry_dead_letters()

    def drop_storage(self) -> None:
        with self._database.begin_transaction() as session:
            if checkpoint := self._lock_checkpoint(session):
                dead_letter_table = build_internal_name(checkpoint.number, "set_aside")
                if (
                    ddl.has_relation(session, dead_letter_table)
                    and not execute_sql(session, f"SELECT 1 FROM {dead_letter_table} LIMIT 1").first()
                ):
                    execute_sql(session, f"DROP TABLE {dead_letter_table}")
                checkpoints.delete_checkpoint(session, checkpoint.number)

    def _get_layout(self, table: Table | None = None) -> Layout:
        if self._opened_layout is None:
            raise TemporaryError(ErrorCode.STORE_ERROR, f"{self._display_name} has not been opened yet")
        return Layout(table or self._opened_layout.table, self._table_kind, self._name, self._opened_layout.number)

    @property
    def _display_name(self) -> str:
        return f"the {'view' if self._table_kind == LATEST else 'table'} {self._name} in {self._database.display_name}"

    def _lock_checkpoint(self, session: Session) -> checkpoints.Checkpoint | None:
        if not checkpoints.has_checkpoint_table(session):
            return None
        checkpoint = checkpoints.lock_checkpoint(session, self._name)
        return checkpoint if checkpoint and checkpoint.archive_id == self._id else None

    def _create_tables(self, session: Session, table: Table) -> checkpoints.Checkpoint:
        self._check_server(session)
        checkpoints.ensure_checkpoint_table(session)
        checkpoint = checkpoints.lock_checkpoint(session, self._name)
        if checkpoint and checkpoint.archive_id == self._id:  # An earlier attempt has committed since.
            return checkpoint
        if self._name.startswith(INTERNAL_PREFIX):
            raise PermanentError(
                ErrorCode.NAME_CONFLICT, f"in a PostgreSQL store, no name may start with {INTERNAL_PREFIX}"
            )
        if ddl.has_relation(session, quote_identifier(self._name)):
            advice = "choose another name, or rename or drop the existing relation"
            raise PermanentError(
                ErrorCode.NAME_CONFLICT, f"{self._database.display_name} already has a relation {self._name}: {advice}"
            )
        if checkpoint:
            checkpoints.delete_checkpoint(session, checkpoint.number)
        checkpoint = checkpoints.create_checkpoint(session, self._name, self._id)
        ddl.create_tables(session, Layout(table, self._table_kind, self._name, checkpoint.number))
        return checkpoint

    def _check_server(self, session: Session) -> None:
        version, encoding = (
            execute_sql(session, f"SHOW server_{setting}").scalar_one() for setting in ("version_num", "encoding")
        )
        if int(version) // 10_000 < _MIN_SERVER_VERSION or encoding not in ("UTF8", "SQL_ASCII"):
            requirement = f"PostgreSQL {_MIN_SERVER_VERSION} or later, and a database with the encoding UTF8"
            raise PermanentError(ErrorCode.BAD_SETTING, f"{self._database.display_name} must be {requirement}")

    @contextmanager
    def _begin_write(self, table: Table) -> Iterator[tuple[Session, Layout]]:
        """Yield an exclusive write transaction, after verifying that the checkpoint is the one last seen."""
        layout = self._get_layout(table)
        with self._database.begin_transaction() as session:
            acquire_writer_lock(session, self._id >> 1)
            checkpoint = checkpoints.lock_checkpoint(session, self._name)
            if checkpoint and checkpoint.number == layout.number and checkpoint.revision == self._revision:
                yield session, layout
            elif not checkpoint or checkpoint.revision < self._revision or self._is_in_doubt:
                # The database was restored to an earlier state, or committed a transaction whose response was lost.
                raise TemporaryError(
                    ErrorCode.STORE_ERROR, f"{self._display_name} has another checkpoint, and must be opened again"
                )
            else:
                raise PermanentError(
                    ErrorCode.TAKEN_OVER, f"another servlet, perhaps a copy of this one, writes {self._display_name}"
                )


def _execute_with_rows(connection: Connection, statement: str, tuples: pa.Table) -> None:
    connection.register("fetched", tuples)
    connection.execute(f"{statement} FROM fetched")
    connection.unregister("fetched")
