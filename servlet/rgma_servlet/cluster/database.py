"""A site's schema in PostgreSQL, and the fencing that lets only the servlet with the latest term write to it."""

import hashlib
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.cluster.lease import create_deposed_error
from rgma_servlet.common.postgresql import Database, Session, acquire_writer_lock, execute_sql, terminate_writers
from rgma_servlet.store import manifest

# Version 1 had no segments: see `maintenance.upgrade.cluster_changes`.
VERSION = 2
DISPLAY_NAME = "the site's database"
# In state MOVED_OUT the data is in a data directory: `rgma move` has moved it out, or has not finished moving it in.
READY, MOVED_OUT = "ready", "away"
_IDLE_TRANSACTION_TIMEOUT = "5s"

_CREATE_TABLES_SQL = """
    CREATE TABLE site (version integer, id text, state text, term bigint);
    CREATE TABLE files (name text, part integer, id bigint, content bytea, PRIMARY KEY (name, part));
    CREATE TABLE runs (
        table_id bigint, series bytea, first bigint, last bigint, last_digest bytea, time bigint,
        first_record bigint, last_record bigint,
        PRIMARY KEY (table_id, series, first)
    );
    CREATE INDEX ON runs (time);
    CREATE TABLE positions (table_id bigint PRIMARY KEY, next_record bigint);
"""
# Segments are compressed already.
_CREATE_STORE_FILES_SQL = """
    CREATE TABLE store_files (name text, part integer, content bytea NOT NULL, PRIMARY KEY (name, part));
    ALTER TABLE store_files ALTER content SET STORAGE EXTERNAL;
"""


class SiteRow(NamedTuple):
    version: int
    # Part of the names of the site's streams.
    id: str
    state: str
    # The term of the latest takeover, or 0 before the first.
    term: int


class SiteDatabase:
    """The schema of the site `site_name` in the database at `url`. Call `fence_earlier_terms` before writing."""

    def __init__(self, url: str, site_name: str) -> None:
        digest = hashlib.sha256(site_name.lower().encode()).hexdigest()
        self._schema = f"rgma_site_{re.sub('[^a-z0-9]', '_', site_name.lower())[:32]}_{digest[:8]}"
        self._advisory_lock_id = int(digest[:15], 16)
        self._database = Database(DISPLAY_NAME, url, search_path=self._schema, synchronous_commit="on")
        self._term = -1

    def read_site(self) -> SiteRow | None:
        """Return the site's row, or None if its schema does not exist."""
        with self._database.begin_transaction() as session:
            return self._read_site_row(session)

    def ensure_site(self, state: str = READY) -> SiteRow:
        """Return the site's row. If the schema does not exist, create it with `state`."""
        with self._open_locking_transaction() as session:
            execute_sql(session, f"SELECT pg_advisory_xact_lock({-self._advisory_lock_id})")
            if row := self._read_site_row(session):
                return row
            row = SiteRow(VERSION, secrets.token_hex(8), state, 0)
            execute_sql(session, f"CREATE SCHEMA {self._schema}; {_CREATE_TABLES_SQL}")
            _create_store_tables(session)
            execute_sql(session, f"INSERT INTO site VALUES ({VERSION}, '{row.id}', '{state}', 0)")
            return row

    def drop_schema(self) -> None:
        with self._database.begin_transaction() as session:
            execute_sql(session, f"DROP SCHEMA {self._schema} CASCADE")

    def fence_earlier_terms(self, term: int) -> None:
        """Prevent transactions of terms before `term` from committing. Raises `standby` if a later term has begun."""
        with self._open_locking_transaction() as session:
            if not execute_sql(session, f"UPDATE site SET term = {term:d} WHERE term <= {term:d}").rowcount:
                raise create_deposed_error()
        with self._open_locking_transaction() as session:
            # A writer may have passed its term check already.
            terminate_writers(session, self._advisory_lock_id)
        self._term = term

    def set_state(self, state: str) -> None:
        with self.open_write_transaction() as session:
            execute_sql(session, f"UPDATE site SET state = '{state}'")

    @contextmanager
    def open_upgrade_transaction(self) -> Iterator[Session]:
        """Yield a fenced transaction that gives a schema of version 1 an empty store, and the current version."""
        with self.open_write_transaction() as session:
            _create_store_tables(session)
            yield session
            # Last, because the lock on this row would delay another servlet's takeover.
            execute_sql(session, f"UPDATE site SET version = {VERSION}")

    @contextmanager
    def open_write_transaction(self) -> Iterator[Session]:
        """Yield a fenced transaction. Raises `standby` if another servlet has taken over."""
        with self._database.begin_transaction() as session:
            acquire_writer_lock(session, self._advisory_lock_id)
            if execute_sql(session, "SELECT term FROM site").scalar() != self._term:
                raise create_deposed_error()
            yield session

    @contextmanager
    def open_read_transaction(self) -> Iterator[Session]:
        """Yield a read-only transaction that sees one snapshot."""
        with self._database.begin_transaction() as session:
            execute_sql(session, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield session

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _open_locking_transaction(self) -> Iterator[Session]:
        """Yield a transaction for locks that the next servlet needs.

        Its idle timeout keeps a suspended process from holding them indefinitely.
        """
        with self._database.begin_transaction() as session:
            execute_sql(session, f"SET LOCAL idle_in_transaction_session_timeout = '{_IDLE_TRANSACTION_TIMEOUT}'")
            yield session

    def _read_site_row(self, session: Session) -> SiteRow | None:
        if not execute_sql(session, f"SELECT 1 FROM pg_namespace WHERE nspname = '{self._schema}'").scalar():
            return None
        version, *fields = execute_sql(session, f"SELECT * FROM {self._schema}.site").one()
        if version > VERSION:
            reason = f"the site's database was written by a newer R-GMA (format {version}; the maximum is {VERSION})"
            raise PermanentError(ErrorCode.NEWER_FORMAT, reason)
        return SiteRow(version, *fields)


def _create_store_tables(session: Session) -> None:
    execute_sql(session, _CREATE_STORE_FILES_SQL)
    manifest.create_tables(session, DISPLAY_NAME)
