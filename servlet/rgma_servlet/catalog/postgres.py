"""A catalog in PostgreSQL, shared by several registry servlets."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.catalog import models
from rgma_servlet.catalog.database import CatalogDatabase, run_migrations
from rgma_servlet.catalog.entries import (
    COMMIT_TIMEOUT_SECONDS,
    REFRESH_TIMEOUT_SECONDS,
    Heartbeat,
    Proposal,
    StatementKey,
    Update,
)
from rgma_servlet.common.circuit_breaker import CircuitBreaker
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.postgresql import Database, execute_sql
from rgma_servlet.common.threads import run_in_background

log = logging.getLogger(__name__)

_SCHEMA_NAME = "rgma_catalog"
# Notifications only trigger a poll, so a missed one delays an update by at most this interval.
_POLL_INTERVAL_SECONDS = 2.0
# The timeout stops a servlet that is paused inside a transaction from blocking all other writers.
_SESSION_SETTINGS = {"synchronous_commit": "on", "idle_in_transaction_session_timeout": "10s"}
_DATABASE_TIME_MICROS = sa.literal_column("(extract(epoch FROM now()) * 1e6)::bigint", sa.BigInteger)


class PostgresCatalog(CatalogDatabase):
    """Connects lazily, so a servlet that has a local replica can start while the database is down."""

    def __init__(self, url: str, clock: Clock) -> None:
        super().__init__(clock)
        self._database = Database("the catalog's database", url, search_path=_SCHEMA_NAME, **_SESSION_SETTINGS)
        self._breaker = CircuitBreaker(self._database.display_name, ErrorCode.STORE_UNREACHABLE, self._probe_database)
        self._is_migrated = False
        self._listener_stack = ExitStack()
        self._listener: Any = None
        self._is_pooled = False
        self._stop_event = threading.Event()

    def fetch_updates(self, version: int, wait: float = 0, heartbeat: Heartbeat | None = None) -> Update:
        """Return the changes since `version`. Only one thread at a time may pass a nonzero `wait`."""
        if heartbeat:
            self._run_with_breaker(REFRESH_TIMEOUT_SECONDS, lambda: self._record_heartbeat(heartbeat))
        if wait:
            self._wait_for_notification(min(wait, _POLL_INTERVAL_SECONDS))
        timeout = REFRESH_TIMEOUT_SECONDS if version else COMMIT_TIMEOUT_SECONDS
        return self._run_with_breaker(timeout, lambda: self.read_changes_since(version))

    def commit(self, proposal: Proposal) -> bool:
        return self._run_with_breaker(COMMIT_TIMEOUT_SECONDS, partial(super().commit, proposal))

    def has_run(self, key: StatementKey) -> bool:
        return self._run_with_breaker(REFRESH_TIMEOUT_SECONDS, partial(super().has_run, key))

    def merge(self, replica_contents: Update) -> None:
        self._run_with_breaker(COMMIT_TIMEOUT_SECONDS, partial(super().merge, replica_contents))

    def get_heartbeats(self) -> dict[str, tuple[float, int]]:
        return self._run_with_breaker(REFRESH_TIMEOUT_SECONDS, self._read_heartbeats)

    def stop_waiting(self) -> None:
        self._stop_event.set()

    def close(self) -> None:
        self._breaker.stop()
        self._listener_stack.close()
        self._database.close()

    def _read_heartbeats(self) -> dict[str, tuple[float, int]]:
        site, time, producers = models.heartbeats.c
        with self._begin_transaction() as connection:
            rows = connection.execute(sa.select(site, _DATABASE_TIME_MICROS - time, producers))
            return {site: (idle_micros / 1e6, producer_count) for site, idle_micros, producer_count in rows}

    def _record_heartbeat(self, heartbeat: Heartbeat) -> None:
        fields = {"time": _DATABASE_TIME_MICROS, "producers": heartbeat.producers}
        insert_statement = insert(models.heartbeats).values(site=heartbeat.site, **fields)
        with self._begin_transaction() as connection:
            connection.execute(insert_statement.on_conflict_do_update(index_elements=["site"], set_=fields))

    def _run_with_breaker[T](self, timeout: float, operation: Callable[[], T]) -> T:
        wakeup_event = threading.Event()
        with self._breaker.guard_call(wakeup_event.set):
            return self._run_with_timeout(timeout, operation, wakeup_event)

    def _probe_database(self, timeout: float) -> None:
        self._run_with_timeout(timeout, self._read_heartbeats, threading.Event())

    def _run_with_timeout[T](self, timeout: float, operation: Callable[[], T], wakeup_event: threading.Event) -> T:
        """Run `operation` on a background thread.

        The driver would block indefinitely on a hung server whose host still acknowledges TCP packets.
        """
        future = run_in_background(operation)
        future.add_done_callback(lambda _: wakeup_event.set())
        wakeup_event.wait(timeout)
        if not future.done():
            reason = f"{self._database.display_name} did not respond within {timeout:g} s"
            raise TemporaryError(ErrorCode.STORE_UNREACHABLE, reason)
        return future.result()

    def _wait_for_notification(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for NOTIFY.

        Return at once after a new LISTEN, so the caller polls for missed changes.
        """
        try:
            with self._database.convert_errors():
                if self._is_pooled:
                    self._stop_event.wait(timeout)
                elif self._listener is None:
                    self._start_listening()
                else:
                    list(self._listener.notifies(timeout=timeout, stop_after=1))
        except TemporaryError:
            self._listener = None
            self._listener_stack.close()
            self._stop_event.wait(timeout)  # A pooler may always reject LISTEN but accept queries.

    def _start_listening(self) -> None:
        self._listener = self._listener_stack.enter_context(self._database.listen_to_channel(_SCHEMA_NAME))
        if self._listener is None:
            self._is_pooled = True
            self._listener_stack.close()
            log.info(
                "LISTEN is unavailable through a connection pooler; polling the catalog every %g s",
                _POLL_INTERVAL_SECONDS,
            )

    @contextmanager
    def _begin_transaction(self) -> Iterator[sa.Connection]:
        if not self._is_migrated:
            with self._database.begin_transaction() as connection:
                execute_sql(connection, f"SELECT pg_advisory_xact_lock(hashtext('{_SCHEMA_NAME}'))")
                if not connection.scalar(sa.select(sa.func.to_regnamespace(_SCHEMA_NAME))):
                    execute_sql(connection, f"CREATE SCHEMA {_SCHEMA_NAME}")
                run_migrations(connection, self._database.display_name)
            self._is_migrated = True
        try:
            with self._database.begin_transaction() as connection:
                yield connection
        except TemporaryError:
            self._is_migrated = False  # The server may come back with a new, empty database.
            raise

    @contextmanager
    def _begin_write_transaction(self) -> Iterator[sa.Connection]:
        with self._begin_transaction() as connection:
            yield connection
            execute_sql(connection, f"NOTIFY {_SCHEMA_NAME}")
