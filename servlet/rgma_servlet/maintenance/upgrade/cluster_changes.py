"""Converts a cluster's old store, which is the table `changes` in PostgreSQL: a snapshot, and each later transaction.

Both are sequences of SQL statements for DuckDB. A statement is the MessagePack list [SQL, parameters, inputs], where
`inputs` maps each name that the SQL reads to an Arrow stream.
"""

import logging
import shutil
import time
from collections.abc import Mapping
from contextlib import closing
from itertools import groupby
from pathlib import Path

import msgpack

from rgma.codec import arrow
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.common.postgresql import Session, execute_sql, stream_rows
from rgma_servlet.engine.connections import Connection
from rgma_servlet.maintenance import paths
from rgma_servlet.maintenance.upgrade.conversion import convert_store
from rgma_servlet.maintenance.upgrade.database import DatabaseReader, open_database
from rgma_servlet.maintenance.upgrade.directory import DATABASE_FILE
from rgma_servlet.model.tables import Table

log = logging.getLogger(__name__)

_REPORT_INTERVAL_SECONDS = 5.0
# An estimate of the size of the DuckDB file and the segments together, as a multiple of that of the changes.
_SPACE_FACTOR = 4
_SNAPSHOT_NUMBER_SQL = "(SELECT coalesce(max(number), 0) FROM changes WHERE is_snapshot)"
_CURRENT_ROWS_SQL = f"""
    FROM changes
    WHERE CASE WHEN is_snapshot THEN number = {_SNAPSHOT_NUMBER_SQL} ELSE number > {_SNAPSHOT_NUMBER_SQL} END
"""
# The content of a store before its first transaction.
_CREATE_EMPTY_STORE_SQL = """
    CREATE TABLE format AS SELECT 1 AS version;
    CREATE TABLE progress (id BIGINT, state BLOB);
    CREATE TABLE followers (id BIGINT, state BLOB);
    CREATE TABLE mirrored AS SELECT 0::BIGINT AS number, 0::BIGINT AS id;
"""


def convert_changes(
    session: Session, catalog_tables: Mapping[int, Table | None], directory: Path, memory_limit: int
) -> None:
    """Replace the store in the working copy `directory` with the conversion of `changes`. PostgreSQL is only read.

    Raises `TemporaryError` (`disk_error`) if the disk lacks space.
    """
    shutil.rmtree(store_directory := directory / paths.STORE_DIRECTORY, ignore_errors=True)
    remove_old_working_copy(directory)
    size = execute_sql(session, f"SELECT coalesce(sum(octet_length(content)), 0) {_CURRENT_ROWS_SQL}").scalar_one()
    if shutil.disk_usage(directory).free < _SPACE_FACTOR * size:
        reason = f"upgrading the store needs {_SPACE_FACTOR * size:,} free bytes in {directory}"
        raise TemporaryError(ErrorCode.DISK_ERROR, reason)
    log.info("upgrading the store of release 0.1.0, which has %s bytes in the site's database", f"{size:,}")
    try:
        with open_database(directory / f"{DATABASE_FILE}.replay", memory_limit) as connection:
            _replay_changes(connection, session, size)
            convert_store(DatabaseReader(connection), catalog_tables, store_directory)
    finally:
        remove_old_working_copy(directory)


def remove_old_working_copy(directory: Path) -> None:
    for path in directory.glob(f"{DATABASE_FILE}*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def clear_changes(session: Session) -> None:
    """Empty `changes`. A running standby of release 0.1.0 must be able to read it, to reach its version check."""
    execute_sql(session, "TRUNCATE changes")


def drop_changes(session: Session) -> None:
    execute_sql(session, "DROP TABLE IF EXISTS changes")


def replay_statements(connection: Connection, encoded: bytes) -> None:
    unpacker = msgpack.Unpacker(max_buffer_size=len(encoded))
    unpacker.feed(encoded)
    for sql, params, inputs in unpacker:
        for name, stream in inputs.items():
            connection.register(name, arrow.from_ipc(stream))
        connection.execute(sql, params)
        for name in inputs:
            connection.unregister(name)


def _replay_changes(connection: Connection, session: Session, total_size: int) -> None:
    if not (snapshot_number := execute_sql(session, f"SELECT {_SNAPSHOT_NUMBER_SQL}").scalar_one()):
        connection.execute(_CREATE_EMPTY_STORE_SQL)
    replayed_size, next_report_time = 0, time.monotonic() + _REPORT_INTERVAL_SECONDS
    with closing(stream_rows(session, f"SELECT number, content {_CURRENT_ROWS_SQL} ORDER BY number, part")) as rows:
        for expected_number, (number, parts) in enumerate(groupby(rows, lambda row: row[0]), snapshot_number or 1):
            if number != expected_number:
                reason = f"the site's database lacks the store's transaction {expected_number}; restore a backup"
                raise PermanentError(ErrorCode.DATA_DAMAGED, reason)
            connection.begin()
            for _, content in parts:
                replay_statements(connection, content)
                replayed_size += len(content)
                if time.monotonic() >= next_report_time:
                    next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
                    log.info("loading the old store: %d%%", 100 * replayed_size // total_size)
            connection.commit()
