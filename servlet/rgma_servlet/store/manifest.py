"""The manifest: the durable list of each table's segments, with the log position up to which they are complete.

A start removes the files that it does not list, so it must detect its own corruption, which SQLite does not. Each row
has a checksum of its other columns, and each table has the number of its segments.
"""

import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
import xxhash

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma.log import CORRUPTION_ADVICE
from rgma_servlet.common.sqlite import create_sqlite_engine
from rgma_servlet.store.progress import Progress
from rgma_servlet.store.relations import Segment

# Version 1 was a DuckDB database.
VERSION = 2
# SQLITE_ERROR is a missing table or column. The driver's error for invalid UTF-8 has no code.
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

metadata = sa.MetaData()
_format = sa.Table("store_format", metadata, sa.Column("version", sa.Integer, nullable=False))
_tables = sa.Table(
    "store_tables",
    metadata,
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("progress", sa.Text, nullable=False),
    sa.Column("republisher_state", sa.LargeBinary),
    sa.Column("segment_count", sa.BigInteger, nullable=False),
    sa.Column("checksum", sa.Text, nullable=False),
)
_segments = sa.Table(
    "store_segments",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("table_id", sa.BigInteger, nullable=False, index=True),
    sa.Column("kind", sa.Text, nullable=False),
    # Increases from the oldest segment of a relation to the newest.
    sa.Column("ordinal", sa.BigInteger, nullable=False),
    sa.Column("entry", sa.Text, nullable=False),
    sa.Column("checksum", sa.Text, nullable=False),
)


class TableRecord(NamedTuple):
    """The durable state of a table, or of a republisher."""

    progress: Progress = Progress()
    # In MessagePack.
    republisher_state: bytes | None = None
    # By relation kind, oldest first.
    segments: Mapping[str, tuple[Segment, ...]] = frozendict()

    def list_segments(self) -> list[Segment]:
        return [segment for segments in self.segments.values() for segment in segments]

    def list_file_names(self) -> list[str]:
        return [segment.name for segment in self.list_segments()]


def create_tables(connection: sa.Connection, location: object) -> None:
    """Create a missing manifest. Raises `PermanentError` (`newer_format`) if the one at `location` is newer."""
    _format.create(connection, checkfirst=True)
    if (version := connection.scalar(_format.select())) is None:
        metadata.create_all(connection)
        connection.execute(_format.insert().values(version=VERSION))
    elif version > VERSION:
        raise PermanentError(ErrorCode.NEWER_FORMAT, f"{location} was written by a newer R-GMA ({version})")


def read_records(connection: sa.Connection, location: object = "the manifest") -> dict[int, TableRecord]:
    """Raises `PermanentError` (`data_damaged`) if a row of the manifest at `location` is corrupt or missing."""
    table_rows, segment_rows = (connection.execute(table.select()).all() for table in (_tables, _segments))
    if any(_compute_checksum(row[:-1]) != row.checksum for row in (*table_rows, *segment_rows)):
        raise _create_corruption_error(location, "a row has a wrong checksum")
    if Counter(row.table_id for row in segment_rows) != Counter({row.id: row.segment_count for row in table_rows}):
        raise _create_corruption_error(location, "a row is missing")
    segments: dict[int, dict[str, list[Segment]]] = {}
    for row in sorted(segment_rows, key=attrgetter("ordinal")):
        segment = msgspec.json.decode(row.entry, type=Segment)
        segments.setdefault(row.table_id, {}).setdefault(row.kind, []).append(segment)
    return {
        row.id: TableRecord(
            msgspec.json.decode(row.progress, type=Progress),
            row.republisher_state,
            {kind: tuple(entries) for kind, entries in segments.get(row.id, {}).items()},
        )
        for row in table_rows
    }


def write_record(
    connection: sa.Connection, table_id: int, record: TableRecord | None, base: TableRecord | None
) -> None:
    """Replace the record of `table_id`, or remove it if `record` is None.

    If `base`, the record that the manifest has now, is known, the leading segments that they share are not rewritten.
    """
    connection.execute(_tables.delete().where(_tables.c.id == table_id))
    is_in_table = _segments.c.table_id == table_id
    if record is None or base is None:
        connection.execute(_segments.delete().where(is_in_table))
    if record is None:
        return
    progress = msgspec.json.encode(record.progress).decode()
    _insert_rows(connection, _tables, [(table_id, progress, record.republisher_state, len(record.list_segments()))])
    base_segments = base.segments if base else {}
    for kind in {*base_segments, *record.segments}:
        old, new = base_segments.get(kind, ()), record.segments.get(kind, ())
        differences = (index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1])
        start = next(differences, min(len(old), len(new)))
        if start < len(old):
            connection.execute(
                _segments.delete().where(is_in_table, _segments.c.kind == kind, _segments.c.ordinal >= start)
            )
        rows = [
            (segment.name, table_id, kind, ordinal, msgspec.json.encode(segment).decode())
            for ordinal, segment in enumerate(new[start:], start)
        ]
        if rows:
            _insert_rows(connection, _segments, rows)


def _insert_rows(connection: sa.Connection, table: sa.Table, rows: Sequence[Sequence[object]]) -> None:
    """Insert `rows`, which have a value for each column except the checksum."""
    names = table.columns.keys()
    connection.execute(table.insert(), [dict(zip(names, (*row, _compute_checksum(row)), strict=True)) for row in rows])


def _compute_checksum(values: Sequence[object]) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(values))


def _create_corruption_error(location: object, detail: object) -> PermanentError:
    return PermanentError(ErrorCode.DATA_DAMAGED, f"{location} is corrupt: {detail}; {CORRUPTION_ADVICE}")


class Manifest:
    """The manifest in an SQLite file. It is thread-safe."""

    def __init__(self, path: Path, must_exist: bool = False) -> None:
        """Raises `PermanentError` (`data_damaged`) if the file is corrupt, or if `must_exist` and it is missing."""
        if must_exist and not (path.exists() and path.stat().st_size):
            raise PermanentError(ErrorCode.DATA_DAMAGED, f"{path} is missing; {CORRUPTION_ADVICE}")
        self._path = path
        # An entry has keys, and the conditions of DELETEs.
        self._engine = create_sqlite_engine(path, "secure_delete = ON")
        self._lock = threading.Lock()
        with self._begin_transaction() as connection:
            if must_exist and not connection.scalar(_format.select()):
                raise _create_corruption_error(path, "it has no version")
            create_tables(connection, path)

    def read_records(self) -> dict[int, TableRecord]:
        with self._begin_transaction() as connection:
            return read_records(connection, self._path)

    def write_record(self, table_id: int, record: TableRecord | None, base: TableRecord | None = None) -> None:
        with self._begin_transaction() as connection:
            write_record(connection, table_id, record, base)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _begin_transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._lock, self._engine.begin() as connection:
                yield connection
        except sa.exc.DatabaseError as error:
            if getattr(error.orig, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _CORRUPTION_CODES:
                raise _create_corruption_error(self._path, error.orig) from error
            raise TemporaryError(ErrorCode.DISK_ERROR, f"the servlet cannot use its store: {error.orig}") from error
