"""The deduplication index: idempotency records, which outlive the trimming of the logs until `key_expiry` purges them.

Consecutive numbers of a series share one row, so a continuous publisher needs one row regardless of how much it sends.
The SQL table `runs` has these ranges, and `positions` has the log position up to which each table is indexed.
"""

import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cache
from itertools import batched, chain, filterfalse
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_128_digest

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.wal.records import IdempotencyRecord
from rgma_servlet.wal.series_filter import SeriesFilter

VERSION = 1
# The digest of a write whose key is derived from its content, as an agent's is. It conflicts with no other digest.
EMPTY_DIGEST = xxh3_128_digest(b"")
_MAX_CACHED_SERIES = 100_000
# A purge deletes about this many rows in each transaction, so that saves can run in between.
_PURGE_BATCH_ROWS = 20_000
# With 8 columns, this stays below SQLite's limit of 32,766 parameters.
_MAX_INPUT_ROWS = 1024
# The filter is loaded in pages, so that lookups can run in between, and over several calls, so that a shutdown can.
_PAGE_ROWS, _MAX_PAGES_PER_LOAD = 2000, 1000
# It is loaded again, without the expired series, after at least this many additions.
_MIN_RELOAD_COUNT = 1 << 20
_FIRST_KEY, _LAST_KEY = (-1, b""), (2**63 - 1, b"")


class SequenceRange(NamedTuple):
    """Consecutive numbers of one series, from `first` to `last` inclusive."""

    series: bytes
    first: int
    last: int
    # None if a repair has split the range.
    last_digest: bytes | None
    # When the range was last extended, in epoch microseconds.
    time: int
    # The log records of `first` and `last`, from which a repair determines the series that lost vectors.
    first_record: int
    last_record: int


_SCHEMA_SQL = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS runs (
        table_id INTEGER, series BLOB, first INTEGER, last INTEGER, last_digest BLOB, time INTEGER,
        first_record INTEGER, last_record INTEGER,
        PRIMARY KEY (table_id, series, first)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS runs_by_time ON runs (time);
    CREATE TABLE IF NOT EXISTS positions (table_id INTEGER PRIMARY KEY, next_record INTEGER);
    PRAGMA user_version = {VERSION};
"""
TABLE_NAMES = ("runs", "positions")
_PRECEDING_RANGE_SQL = """
    SELECT first, last, last_digest FROM runs WHERE table_id = :table AND series = :series AND first <= :first
    ORDER BY first DESC LIMIT 1
"""
# These two read their rows from the relation `input`, whose columns follow with their PostgreSQL types.
_SERIES_COLUMNS = {"table_id": "bigint", "series": "bytea"}
_MAX_NUMBERS_SQL = """
    SELECT table_id, series, max_number FROM (
        SELECT table_id, series, (
            SELECT last FROM runs WHERE runs.table_id = input.table_id AND runs.series = input.series
            ORDER BY first DESC LIMIT 1
        ) AS max_number FROM input
    ) AS maxima WHERE max_number IS NOT NULL
"""
_RANGE_COLUMNS = (
    dict.fromkeys(("table_id", *SequenceRange._fields), "bigint") | _SERIES_COLUMNS | {"last_digest": "bytea"}
)
# Extends the range that ends immediately before the new one, if there is one.
_SAVE_RANGES_SQL = """
    INSERT INTO runs SELECT table_id, series, coalesce((
        SELECT CASE WHEN runs.last + 1 = input.first THEN runs.first END FROM runs
        WHERE input.first > 0 AND runs.table_id = input.table_id AND runs.series = input.series
            AND runs.first <= input.first
        ORDER BY runs.first DESC LIMIT 1
    ), first), last, last_digest, time, first_record, last_record FROM input WHERE series IS NOT NULL
    ON CONFLICT (table_id, series, first) DO UPDATE
    SET last = excluded.last, last_digest = excluded.last_digest, time = excluded.time,
        last_record = excluded.last_record
"""
_BATCH_END_SQL = "SELECT time FROM runs WHERE time >= :start AND time < :stop ORDER BY time LIMIT 1 OFFSET :row_count"
_PAGE_END_SQL = """
    SELECT table_id, series FROM runs WHERE (table_id, series) > (:table, :series)
    ORDER BY table_id, series LIMIT 1 OFFSET :row_count
"""
_PAGE_SQL = """
    SELECT series FROM runs WHERE (table_id, series) > (:table, :series)
        AND (table_id, series) <= (:end_table, :end_series) AND (last_digest IS NULL OR last_digest <> :digest)
"""
_SAVE_POSITION_SQL = """
    INSERT INTO positions VALUES (:table, :position) ON CONFLICT (table_id) DO UPDATE SET next_record = :position
"""

type Rows = Sequence[Sequence[Any]]


class Executor(Protocol):
    """Runs statements in a transaction."""

    def execute_many(self, sql: str, parameter_sets: list[dict[str, Any]]) -> None: ...

    def execute_with_input(self, sql: str, columns: Mapping[str, str], rows: Rows) -> Rows:
        """Run `sql` with `rows` as the relation `input`, which may also have rows of NULLs, and return its rows."""


class DeduplicationIndex(ABC):
    """The base of the SQLite and PostgreSQL indexes. Its SQL is valid in both."""

    def __init__(self) -> None:
        # By table and series: the highest stored number. With it, inserts in sequence never query the database.
        self._max_numbers: dict[tuple[int, bytes], int] = {}
        self._cache_lock = threading.Lock()
        # They omit agents' series, which are too many. The second is being loaded, and has those up to `_loaded_key`.
        self._filter: SeriesFilter | None = None
        self._next_filter: SeriesFilter | None = None
        self._loaded_key = _FIRST_KEY
        self._reload_count = _MIN_RELOAD_COUNT

    def may_contain(self, idempotency_record: IdempotencyRecord) -> bool:
        """Return False if the index certainly has no number of the record's series. It makes no query."""
        series_filter = self._filter
        return (
            not series_filter
            or idempotency_record[2] == EMPTY_DIGEST
            or series_filter.may_contain(idempotency_record[0])
        )

    def load_filter(self) -> None:
        """Continue to load the filter of `may_contain`, if there is none or it is stale. One thread may call this."""
        if self._filter and self._filter.added_count < self._reload_count:
            return
        with self._cache_lock:
            self._next_filter = next_filter = self._next_filter or SeriesFilter()
        for _ in range(_MAX_PAGES_PER_LOAD):
            start = dict(zip(("table", "series"), self._loaded_key, strict=True))
            ((end_table, end_series),) = self._fetch_rows(_PAGE_END_SQL, **start, row_count=_PAGE_ROWS) or [_LAST_KEY]
            rows = self._fetch_rows(_PAGE_SQL, **start, end_table=end_table, end_series=end_series, digest=EMPTY_DIGEST)
            with self._cache_lock:
                next_filter.add_series([bytes(series) for (series,) in rows])
                self._loaded_key = end_table, bytes(end_series)
                if self._loaded_key == _LAST_KEY:
                    self._filter, self._next_filter, self._loaded_key = next_filter, None, _FIRST_KEY
                    self._reload_count = max(2 * next_filter.added_count, _MIN_RELOAD_COUNT)
                    return

    def select_unknown_series(self, keys: Iterable[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
        """Return those of the (table id, series) `keys` for which `find_digest` would need `load_series`."""
        return list(filterfalse(self._max_numbers.__contains__, keys))

    def load_series(self, keys: Sequence[tuple[int, bytes]]) -> None:
        """Cache the (table id, series) `keys` with at most one query, so that `find_digest` needs none for each."""
        if unknown_keys := self.select_unknown_series(keys):
            self._load_max_numbers(unknown_keys)

    def find_digest(self, table_id: int, idempotency_record: IdempotencyRecord) -> bytes | None:
        """Return the digest stored for the number of `idempotency_record`, or None if that number is not stored.

        Only the last number of a range has a stored digest. For the others, the digest of `idempotency_record` is
        returned.
        """
        if not self.may_contain(idempotency_record):
            return None
        series, number, digest = idempotency_record
        if (max_number := self._max_numbers.get((table_id, series))) is None:
            max_number = self._load_max_numbers([(table_id, series)])[table_id, series]
        if number > max_number:
            return None
        for _, last, last_digest in self._fetch_rows(_PRECEDING_RANGE_SQL, table=table_id, series=series, first=number):
            if number <= last:
                return bytes(last_digest) if last_digest and number == last else digest
        return None

    def get_position(self, table_id: int) -> int:
        """Return the number of the first record of the table's log that is not indexed yet."""
        rows = self._fetch_rows("SELECT next_record FROM positions WHERE table_id = :table", table=table_id)
        return max((int(position) for (position,) in rows), default=0)

    def save_records(
        self, table_id: int, idempotency_records: Mapping[IdempotencyRecord, int], position: int, now: int
    ) -> None:
        """Index `idempotency_records`, which maps each to its log record number, and advance the table's `position`.

        `now` is in epoch microseconds.
        """
        rows = _build_range_rows(table_id, idempotency_records, now)
        with self._open_write_transaction() as executor:
            if rows:
                executor.execute_with_input(_SAVE_RANGES_SQL, _RANGE_COLUMNS, rows)
            executor.execute_many(_SAVE_POSITION_SQL, [{"table": table_id, "position": position}])
        # After the commit, so that a filter that is being loaded either reads a series or gets it here.
        user_series = [row[1] for row in rows if row[4] != EMPTY_DIGEST]
        with self._cache_lock:
            for series_filter in filter(None, (self._filter, self._next_filter)):
                series_filter.add_series(user_series)
            for _, series, _, last_number, _, _, _, _ in rows:
                if self._max_numbers.get((table_id, series), last_number) < last_number:
                    self._max_numbers[table_id, series] = last_number

    def purge_ranges(self, start: int, stop: int, digest: bytes | None = None) -> None:
        """Delete the ranges that were last extended from time `start` up to `stop`. `digest` restricts them."""
        sql = "DELETE FROM runs WHERE time >= :start AND time < :stop" + (" AND last_digest = :digest" * bool(digest))
        while start < stop:
            rows = self._fetch_rows(_BATCH_END_SQL, start=start, stop=stop, row_count=_PURGE_BATCH_ROWS)
            batch_stop = rows[0][0] + 1 if rows else stop
            with self._open_write_transaction() as executor:
                executor.execute_many(sql, [{"start": start, "stop": batch_stop, "digest": digest}])
            start = batch_stop

    def insert_rows(self, table: str, rows: list[dict[str, Any]]) -> None:
        """Insert `rows` unchanged into the index's SQL table `table`, to copy an index."""
        with self._open_write_transaction() as executor:
            executor.execute_many(f"INSERT INTO {table} VALUES ({', '.join(f':{name}' for name in rows[0])})", rows)

    @abstractmethod
    def copy_to(self, path: Path) -> None:
        """Copy the index to a new `SqliteDeduplicationIndex` file at `path`."""

    def _load_max_numbers(self, keys: list[tuple[int, bytes]]) -> dict[tuple[int, bytes], int]:
        max_numbers = dict.fromkeys(keys, -1)
        with self._cache_lock:
            if len(self._max_numbers) >= _MAX_CACHED_SERIES:
                self._max_numbers = {}
            for table_id, series, number in self._fetch_with_input(_MAX_NUMBERS_SQL, _SERIES_COLUMNS, keys):
                max_numbers[table_id, bytes(series)] = number
            self._max_numbers |= max_numbers
        return max_numbers

    @abstractmethod
    def _fetch_rows(self, sql: str, **params: object) -> Rows: ...

    @abstractmethod
    def _fetch_with_input(self, sql: str, columns: Mapping[str, str], rows: Rows) -> Rows:
        """As `Executor.execute_with_input`, for a query."""

    @abstractmethod
    def _open_write_transaction(self) -> AbstractContextManager[Executor]: ...


class _SqliteExecutor:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def execute_many(self, sql: str, parameter_sets: list[dict[str, Any]]) -> None:
        self._connection.executemany(sql, parameter_sets)

    def execute_with_input(self, sql: str, columns: Mapping[str, str], rows: Rows) -> Rows:
        """`executemany` would release the GIL for each row. This releases it for each statement and result row."""
        result_rows = []
        for batch in batched(rows, _MAX_INPUT_ROWS, strict=False):
            # Padded to a power of two, so that few statements are prepared.
            row_count = 1 << (len(batch) - 1).bit_length()
            parameters = [*chain.from_iterable(batch), *[None] * (len(columns) * (row_count - len(batch)))]
            result_rows += self._connection.execute(_add_input(sql, tuple(columns), row_count), parameters).fetchall()
        return result_rows


class SqliteDeduplicationIndex(DeduplicationIndex):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._is_closed = False
        # Separate writer and reader connections, each with a lock, so that lookups never wait for the fsync of a save.
        self._writer, self._writer_lock = sqlite3.connect(path, check_same_thread=False), threading.Lock()
        with self._open_transaction() as writer:
            if (version := writer.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise PermanentError(ErrorCode.NEWER_FORMAT, f"{path} was written by a newer R-GMA (format {version})")
            writer.executescript(_SCHEMA_SQL)
            # Commits whose fsync failed may exist only in the page cache, and later commits would be lost with them.
            writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._reader, self._reader_lock = sqlite3.connect(path, check_same_thread=False), threading.Lock()

    def find_ranges(self, table_id: int, start: int, stop: int) -> list[SequenceRange]:
        """Return the ranges that may have a vector in the log records from `start` up to `stop`."""
        overlap_sql = "max(first_record, last_record) >= :start AND min(first_record, last_record) < :stop"
        query = f"SELECT * FROM runs WHERE table_id = :table AND {overlap_sql}"
        rows = self._fetch_rows(query, table=table_id, start=start, stop=stop)
        return [SequenceRange(*fields) for _table_id, *fields in rows]

    def replace_range(
        self, table_id: int, sequence_range: SequenceRange, replacements: Iterable[SequenceRange]
    ) -> None:
        with self._open_transaction() as writer:
            primary_key = table_id, sequence_range.series, sequence_range.first
            writer.execute("DELETE FROM runs WHERE table_id = ? AND series = ? AND first = ?", primary_key)
            rows = [(table_id, *replacement) for replacement in replacements]
            writer.executemany("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def read_rows(self, table: str) -> Iterator[dict[str, Any]]:
        """Iterate over the index's SQL table `table`, to copy an index. The index must not be in concurrent use."""
        cursor = self._reader.execute(f"SELECT * FROM {table}")
        names = [column[0] for column in cursor.description]
        return (dict(zip(names, row, strict=True)) for row in cursor)

    def copy_to(self, path: Path) -> None:
        copy_sqlite(self._path, path)

    def close(self) -> None:
        with self._reader_lock:
            self._is_closed = True
            self._reader.close()
        self._writer.close()

    def _fetch_rows(self, sql: str, **params: object) -> Rows:
        with self._reader_lock:
            return self._reader.execute(sql, params).fetchall()

    def _fetch_with_input(self, sql: str, columns: Mapping[str, str], rows: Rows) -> Rows:
        with self._reader_lock:
            if self._is_closed:
                raise TemporaryError(ErrorCode.STOPPING, "the servlet is stopping")
            return _SqliteExecutor(self._reader).execute_with_input(sql, columns, rows)

    @contextmanager
    def _open_write_transaction(self) -> Iterator[Executor]:
        with self._open_transaction() as writer:
            writer.execute("BEGIN")  # sqlite3 begins no transaction for a statement that starts with WITH.
            yield _SqliteExecutor(writer)

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._writer_lock, self._writer:
                yield self._writer
        except sqlite3.DatabaseError as error:
            reason = f"the servlet cannot write its deduplication index: {error}"
            raise TemporaryError(ErrorCode.DISK_ERROR, reason) from error


def copy_sqlite(path: Path, target_path: Path) -> None:
    """Copy the SQLite database at `path`, which may be in use, without syncing the copy. Raises `disk_error`."""
    try:
        with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(target_path)) as target:
            target.execute("PRAGMA synchronous = OFF")
            source.backup(target)
    except sqlite3.Error as error:
        raise TemporaryError(ErrorCode.DISK_ERROR, f"the servlet cannot copy {path.name}: {error}") from error


@cache
def _add_input(sql: str, column_names: tuple[str, ...], row_count: int) -> str:
    row = f"({', '.join('?' * len(column_names))})"
    return f"WITH input ({', '.join(column_names)}) AS (VALUES {', '.join([row] * row_count)}) {sql}"


def _build_range_rows(table_id: int, record_numbers: Mapping[IdempotencyRecord, int], now: int) -> list[list[Any]]:
    """Return a row of `runs` for each range of consecutive numbers."""
    rows: list[list[Any]] = []
    previous_series, previous_number = None, 0
    # Two sorts by one field each are several times faster than one that compares named tuples.
    for idempotency_record in sorted(sorted(record_numbers, key=itemgetter(1)), key=itemgetter(0)):
        (series, number, digest), record = idempotency_record, record_numbers[idempotency_record]
        if series == previous_series and number == previous_number + 1:
            rows[-1][3:5], rows[-1][7] = (number, digest), record
        else:
            rows.append([table_id, series, number, number, digest, now, record, record])
        previous_series, previous_number = series, number
    return rows
