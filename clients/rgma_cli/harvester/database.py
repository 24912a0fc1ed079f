"""A harvest source that reads an SQL table in order of increasing id."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from rgma import PermanentError, TemporaryError
from rgma.credentials import redact_secrets
from rgma.error_codes import ErrorCode
from rgma_cli.harvester.harvest import RecordRange
from rgma_servlet.common import postgresql


@dataclass(frozen=True)
class SqlTable:
    url: str
    # A table name, or schema.table.
    name: str
    id_field: str
    # The number of ids to reread: a transaction may commit after others with higher ids.
    look_back: int
    page_size: int

    def read_ranges(self, start_position: int | None, seen_until: int | None) -> Iterator[RecordRange]:
        try:
            with self._create_engine().connect() as connection:
                yield from self._read_pages(connection, start_position)
        except sa.exc.NoSuchTableError:
            raise PermanentError(ErrorCode.BAD_SOURCE, f"the database has no table {self.name}") from None
        except (sa.exc.SQLAlchemyError, ImportError) as error:
            error_class = TemporaryError if isinstance(error, sa.exc.OperationalError) else PermanentError
            error_text = " ".join(str(getattr(error, "orig", error)).split())
            raise error_class(ErrorCode.BAD_SOURCE, redact_secrets(f"cannot read the database: {error_text}")) from None

    def _create_engine(self) -> sa.Engine:
        create_engine = partial(sa.create_engine, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        if self.url.startswith(postgresql.URL_PREFIXES):
            return create_engine(
                postgresql.DRIVER_URL, connect_args=postgresql.parse_connect_arguments(self.url, "the source")
            )
        url = sa.make_url(self.url)
        # SQLite would create the file.
        if url.drivername == "sqlite" and not Path(url.database or "").is_file():
            raise PermanentError(ErrorCode.BAD_SOURCE, f"there is no SQLite file {url.database}")
        return create_engine(url)

    def _read_pages(self, connection: sa.Connection, start_position: int | None) -> Iterator[RecordRange]:
        table = self._reflect_table(connection)
        names, id_column = [column.name for column in table.c], table.c[self.id_field]
        min_id, max_id = connection.execute(sa.select(sa.func.min(id_column), sa.func.max(id_column))).one()
        if max_id is None:
            return
        if not isinstance(min_id, int) or not isinstance(max_id, int):
            raise PermanentError(ErrorCode.BAD_SOURCE, f"{self.id_field} (--id) must contain increasing integers")
        start_id = page_start = min_id - self.look_back if start_position is None else start_position
        while page_start <= max_id:
            page_query = table.select().where(id_column >= page_start, id_column <= max_id).order_by(id_column)
            rows = connection.execute(page_query.limit(self.page_size + 1)).all()
            self._check_distinct(ids := [row._mapping[id_column] for row in rows])
            rows, page_end = rows[: self.page_size], ids[-1] if len(ids) > self.page_size else max_id + 1
            records = [dict(zip(names, map(_normalize_value, row), strict=True)) for row in rows]
            yield RecordRange(page_start, page_end, records, (page_end - start_id) / (max_id + 1 - start_id))
            page_start = page_end

    def _reflect_table(self, connection: sa.Connection) -> sa.TableClause:
        schema, _, name = self.name.rpartition(".")
        types = {column["name"]: column["type"] for column in sa.inspect(connection).get_columns(name, schema or None)}
        if self.id_field not in types:
            raise PermanentError(
                ErrorCode.BAD_SOURCE, f"{self.name} has no column {self.id_field}; name the id with --id"
            )
        # Columns are untyped, so that SQLAlchemy converts no values. Booleans are typed, because SQLite stores them as
        # integers.
        columns = [
            sa.column(column_name, column_type if isinstance(column_type, sa.Boolean) else None)
            for column_name, column_type in types.items()
        ]
        return sa.table(name, *columns, schema=schema or None)

    def _check_distinct(self, ids: list[int]) -> None:
        if duplicate_ids := [current_id for current_id, next_id in pairwise(ids) if current_id == next_id]:
            reason = f"several rows have {self.id_field} {duplicate_ids[0]}; --id must name a column with unique values"
            raise PermanentError(ErrorCode.BAD_SOURCE, reason)


def _normalize_value(value: Any) -> Any:
    if isinstance(value, datetime) and value.tzinfo is None:
        return value.replace(tzinfo=UTC)
    return str(value) if isinstance(value, UUID | Decimal) else value
