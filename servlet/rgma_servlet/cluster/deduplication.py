"""A site's deduplication index in PostgreSQL."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from rgma_servlet.cluster.database import SiteDatabase
from rgma_servlet.wal.deduplication import TABLE_NAMES, DeduplicationIndex, Executor, Rows, SqliteDeduplicationIndex

_BATCH_ROW_COUNT = 10_000


class _PostgresExecutor(NamedTuple):
    connection: sa.Connection

    def execute_many(self, sql: str, parameter_sets: list[dict[str, Any]]) -> None:
        self.connection.execute(sa.text(sql), parameter_sets)

    def execute_with_input(self, sql: str, columns: Mapping[str, str], rows: Rows) -> Rows:
        arrays = ", ".join(f"CAST(:{name} AS {sql_type}[])" for name, sql_type in columns.items())
        statement = sa.text(f"WITH input ({', '.join(columns)}) AS (SELECT * FROM unnest({arrays})) {sql}")
        parameters = dict(zip(columns, map(list, zip(*rows, strict=True)), strict=True))
        result = self.connection.execute(statement, parameters)
        return result.all() if result.returns_rows else []


class PostgresDeduplicationIndex(DeduplicationIndex):
    def __init__(self, database: SiteDatabase) -> None:
        super().__init__()
        self._database = database

    def copy_to(self, path: Path) -> None:
        with self._database.open_read_transaction() as session, closing(SqliteDeduplicationIndex(path)) as target:
            for table in TABLE_NAMES:
                rows = session.execute(sa.text(f"SELECT * FROM {table}").execution_options(yield_per=_BATCH_ROW_COUNT))
                for batch in rows.mappings().partitions():
                    target.insert_rows(table, list(map(dict, batch)))

    def copy_from(self, source: SqliteDeduplicationIndex) -> None:
        for table in TABLE_NAMES:
            for batch in batched(source.read_rows(table), _BATCH_ROW_COUNT, strict=False):
                self.insert_rows(table, list(batch))

    def _fetch_rows(self, sql: str, **params: object) -> Rows:
        with self._database.open_read_transaction() as session:
            return session.execute(sa.text(sql), params).all()

    def _fetch_with_input(self, sql: str, columns: Mapping[str, str], rows: Rows) -> Rows:
        with self._database.open_read_transaction() as session:
            return _PostgresExecutor(session).execute_with_input(sql, columns, rows)

    @contextmanager
    def _open_write_transaction(self) -> Iterator[Executor]:
        with self._database.open_write_transaction() as session:
            yield _PostgresExecutor(session)
