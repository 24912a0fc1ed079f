"""The servlet's replica of the catalog: cached in memory, persisted locally and refreshed from the primary catalog."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma.serialization import from_dict
from rgma_servlet.catalog.entries import (
    COVERAGE,
    LOCAL_VERSION,
    SITE,
    TABLE,
    TOKEN,
    Entry,
    Heartbeat,
    PrimaryCatalog,
    Proposal,
    TokenRecord,
    Update,
)
from rgma_servlet.catalog.local import Catalog, decode_table
from rgma_servlet.common.circuit_breaker import CircuitBreakers
from rgma_servlet.common.file_replicator import FileReplicator
from rgma_servlet.common.notifications import wait_for_condition
from rgma_servlet.model.sites import Site
from rgma_servlet.model.tables import Table


class Replica:
    """In-memory view of the catalog. Its dicts are copy-on-write, so readers need no lock."""

    def __init__(
        self,
        local_catalog: Catalog,
        primary: PrimaryCatalog,
        file_replicator: FileReplicator,
        breakers: CircuitBreakers,
    ) -> None:
        self._file_replicator = file_replicator
        self._local_catalog = local_catalog
        self.primary = primary
        # Shared by all calls to other servlets, including the registry.
        self.breakers = breakers
        self.site_id = local_catalog.servlet_id
        self.tables: dict[int, Table | None] = {}
        self.tokens: dict[str, TokenRecord] = {}
        # Includes retired sites, whose keys still verify the tokens that they signed.
        self.sites: dict[str, Site] = {}
        # Keyed by table id, then site id.
        self.coverage: dict[int, dict[str, Any]] = {}
        # Whether the last request to the primary catalog succeeded.
        self.is_connected = True
        # Whether it failed because the primary rejected this site, in which case the primary may still be changing.
        self.is_rejected = False
        self._state_lock = threading.Lock()  # Guards all updates to the state above.
        self._waiters: list[Callable[[], None]] = []
        self._refresh_lock = threading.Lock()
        self._last_request_time = self._last_failure_time = 0.0
        self._listeners: list[Callable[[], None]] = []
        self._is_stopping = False
        # Each callback interrupts pending waits on other servlets.
        self.stop_callbacks: list[Callable[[], None]] = [primary.stop_waiting]
        self.grid_id, self.version, entries = local_catalog.read_snapshot()
        self._load_entries(entries or ())
        # The latest version that all listeners have processed.
        self.applied_version = self.version

    @property
    def has_remote_primary(self) -> bool:
        """Whether the primary catalog is at the registry or in PostgreSQL, rather than in the data directory."""
        return self.primary is not self._local_catalog

    def add_listener(self, listener: Callable[[], None]) -> None:
        """Register `listener` to run on the refreshing thread after each refresh.

        It must be fast if nothing changed.
        """
        self._listeners.append(listener)

    def refresh(self, wait: float = 0, heartbeat: Heartbeat | None = None) -> None:
        """Pull updates from the primary catalog, waiting up to `wait` seconds for one, then notify the listeners.

        The caller may hold the schema lock, but no lock that follows it in the lock order.
        """
        try:
            self._pull_updates(wait, heartbeat)
        finally:
            self._notify_listeners()

    def try_refresh(self) -> bool:
        """Refresh from the primary catalog. Return False if it is unreachable. Concurrent calls share one request."""
        call_time = time.monotonic()
        with self._refresh_lock, suppress(RGMAError):
            if self._last_request_time <= call_time and (self.is_connected or not self.has_remote_primary):
                self._last_request_time = time.monotonic()
                self._pull_updates(0, None)
        self._notify_listeners()
        return self.is_connected

    def commit(self, proposal: Proposal) -> bool:
        """Commit `proposal` to the primary catalog and refresh. Return False on a version conflict."""
        is_committed = self.primary.commit(proposal)
        self.refresh()
        return is_committed

    def store_unshared_entry(self, entry: Entry) -> None:
        """Store an entry locally only. Call this only during start-up, when the catalog file has no other writer."""
        with self._state_lock:
            self._local_catalog.store_entries([entry])
            self._file_replicator.replicate(self._local_catalog.path)
            self._load_entries([entry])

    def list_unshared_entries(self, kind: str) -> list[Entry]:
        entries = self._local_catalog.read_snapshot().entries or ()
        return [entry for entry in entries if (entry.kind, entry.version) == (kind, LOCAL_VERSION)]

    async def wait_for_change(self, version: int, timeout: float) -> None:
        """Wait until the catalog is newer than `version`, the replica stops, or `timeout` seconds pass."""
        await wait_for_condition(self._waiters, lambda: self.version > version or self._is_stopping, timeout)

    def stop(self) -> None:
        """Interrupt all waits for catalog changes, both incoming and outgoing."""
        for stop_waiting in self.stop_callbacks:
            stop_waiting()
        self._is_stopping = True
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        for wake_waiter in tuple(self._waiters):
            wake_waiter()

    def _notify_listeners(self) -> None:
        version = self.version
        for listener in self._listeners:
            listener()
        self.applied_version = max(self.applied_version, version)

    def _pull_updates(self, wait: float, heartbeat: Heartbeat | None) -> None:
        start_time = time.monotonic()
        try:
            update = self.primary.fetch_updates(self.version, wait, heartbeat)
            is_in_sync = update.grid_id == self.grid_id and update.entries is not None and self._local_catalog.is_copy
            if self.has_remote_primary and not is_in_sync:
                update = self._reconcile_with_primary(update)
        except RGMAError as error:
            with self._state_lock:
                self._last_failure_time = time.monotonic()
                self.is_connected = False
                self.is_rejected = error.code in (ErrorCode.REGISTRY_REFUSED, ErrorCode.OTHER_GRID)
            raise
        with self._state_lock:
            if update.version > self.version:
                if self.has_remote_primary:
                    self._local_catalog.store_entries(update.entries or [], update.version)
                self._load_entries(update.entries or ())
                self.version = update.version
                self._wake_waiters()
            # A long poll can succeed well after the primary has started to reject this site.
            self.is_connected |= start_time > self._last_failure_time

    def _reconcile_with_primary(self, primary_state: Update) -> Update:
        """Resynchronize on first contact, or after the primary has lost changes, which this replica merges back."""
        local_state = self._local_catalog.read_snapshot()
        if primary_state.grid_id == self.grid_id or not primary_state.version:
            self.primary.merge(local_state)
        primary_state = self.primary.fetch_updates(0)
        with self._state_lock:
            if primary_state.grid_id != self.grid_id:
                if self._local_catalog.is_copy or any(map(_is_user_created, local_state.entries or ())):
                    reason = "the data directory has the tables or tokens of another grid; to join, use a new directory"
                    raise PermanentError(ErrorCode.OTHER_GRID, reason)
                self.sites, self.version, self.applied_version = {}, 0, 0
            self._local_catalog.join_grid(primary_state.grid_id, is_copy=True)
            self.grid_id = primary_state.grid_id
        return primary_state

    def _load_entries(self, entries: Iterable[Entry]) -> None:
        entries = list(entries)
        if tables := {int(entry.id): decode_table(entry) for entry in entries if entry.kind == TABLE}:
            self.tables = dict(sorted((self.tables | tables).items()))
        if tokens := {entry.id: from_dict(TokenRecord, entry.content) for entry in entries if entry.kind == TOKEN}:
            self.tokens = self.tokens | tokens
        if sites := {entry.id: from_dict(Site, entry.content) for entry in entries if entry.kind == SITE}:
            self.sites = self.sites | sites
        coverage_updates: dict[int, dict[str, Any]] = {}
        for entry in entries:
            if entry.kind == COVERAGE:
                table_id, _, site = entry.id.partition("/")
                coverage_updates.setdefault(int(table_id), {})[site] = entry.content
        if coverage_updates:
            self.coverage = self.coverage | {
                table_id: self.coverage.get(table_id, {}) | coverage_by_site
                for table_id, coverage_by_site in coverage_updates.items()
            }


def _is_user_created(entry: Entry) -> bool:
    if entry.kind == TOKEN:
        return entry.content["expires"] is not None
    return entry.kind == TABLE and entry.version != LOCAL_VERSION
