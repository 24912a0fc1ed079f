"""The in-memory DuckDB database that evaluates queries over segments and tails. It stores nothing."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from rgma.durations import format_duration
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.common.clock import Clock
from rgma_servlet.engine import connections
from rgma_servlet.engine.connections import Connection
from rgma_servlet.store.spill import SpillLimit

# DuckDB counts a cached Parquet footer at a sixth of its size, so its limit alone would allow gigabytes of them.
_FOOTER_CACHE_DIVISOR = 32


class QueryEngine:
    """DuckDB can read only the files in `segment_directory`. `memory` is its memory limit in bytes."""

    def __init__(self, segment_directory: Path, spill_limit: SpillLimit, memory: int, clock: Clock) -> None:
        self._segment_directory = segment_directory
        self._spill_limit = spill_limit
        self._memory = memory
        self._clock = clock
        self._deadlines: dict[Connection, tuple[float, threading.Event | None]] = {}
        self._reconnect_lock = threading.Lock()  # Also held to add to `_deadlines`.
        self._is_closed = self._is_footer_cache_full = False
        self._connect()

    @contextmanager
    def open_connection(self, timeout_seconds: float, cancel_event: threading.Event | None) -> Iterator[Connection]:
        """Yield a connection with its own temporary tables.

        Its query is interrupted after `timeout_seconds`, or when `cancel_event` is set.
        """
        deadline = self._clock.monotonic() + timeout_seconds
        try:
            with connections.convert_errors():
                with self._reconnect_lock:
                    self._clear_full_cache()
                    connection = self._database.cursor()
                    self._deadlines[connection] = deadline, cancel_event
                try:
                    with connection:
                        yield connection
                finally:
                    del self._deadlines[connection]
        except TemporaryError as error:
            if error.code == ErrorCode.DISK_ERROR:
                self._reconnect_if_invalid()
            if self._clock.monotonic() < deadline:
                raise
            reason = f"the query ran for longer than max_query_time ({format_duration(timeout_seconds)})"
            raise PermanentError(ErrorCode.TOO_SLOW, reason) from None

    def interrupt_overdue_queries(self) -> None:
        """Interrupt the queries that have passed their deadline or have been cancelled."""
        self._interrupt_queries(self._clock.monotonic())

    def stop_queries(self) -> None:
        self._interrupt_queries(math.inf)

    def update_spill_limit(self) -> None:
        self._spill_limit.update(self._database)

    def check_footer_cache(self) -> None:
        """If the cache of Parquet footers is too large, have it cleared once no connection is open."""
        with self.open_connection(math.inf, None) as connection:
            sql = "SELECT memory_usage_bytes FROM duckdb_memory() WHERE tag = 'OBJECT_CACHE'"
            self._is_footer_cache_full = connection.sql(sql).fetchall()[0][0] > self._memory // _FOOTER_CACHE_DIVISOR

    def close(self) -> None:
        with self._reconnect_lock:
            self._is_closed = True
            self.stop_queries()
            self._database.close()

    def _connect(self) -> None:
        with connections.convert_errors():
            self._database = connections.connect(
                ":memory:",
                memory=self._memory,
                allowed_directory=self._segment_directory,
                temp_directory=str(self._spill_limit.directory),
                enable_external_file_cache="false",  # The page cache has the files.
                async_threads="0",  # Handing a local file's reads to other threads makes a scan slower.
            )
        self.update_spill_limit()

    def _clear_full_cache(self) -> None:
        """Only a new database has an empty cache. Two must not run queries at once, as both would spill."""
        if self._is_footer_cache_full and not (self._deadlines or self._is_closed):
            previous_database = self._database
            self._connect()
            previous_database.close()
            self._is_footer_cache_full = False

    def _reconnect_if_invalid(self) -> None:
        """DuckDB rejects every query after a fatal error."""
        with self._reconnect_lock:
            try:
                with self._database.cursor() as connection:
                    connection.execute("SELECT 1")
            except duckdb.Error:
                if not self._is_closed:
                    self._connect()

    def _interrupt_queries(self, due_by: float) -> None:
        for connection, (deadline, cancel_event) in self._deadlines.copy().items():
            if deadline <= due_by or (cancel_event and cancel_event.is_set()):
                with suppress(duckdb.Error):  # It has just finished.
                    connection.interrupt()
