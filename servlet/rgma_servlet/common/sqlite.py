"""Opens SQLite files through SQLAlchemy, with durable commits and transactional DDL."""

import sqlite3
from pathlib import Path

import sqlalchemy as sa


def create_sqlite_engine(path: Path, *pragmas: str) -> sa.Engine:
    """Return an engine for the file `path`. Each connection also sets `pragmas`, such as `secure_delete = ON`."""

    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None  # The driver's implicit transactions exclude CREATE TABLE.
        for pragma in ("synchronous = EXTRA", *pragmas):  # EXTRA also syncs the deletion of the rollback journal.
            connection.execute(f"PRAGMA {pragma}")

    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)))
    sa.event.listen(engine, "connect", configure_connection)
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine
