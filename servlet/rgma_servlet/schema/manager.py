"""Keeps each table's log and store tables in sync with the catalog."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import NamedTuple

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma.log import CORRUPTION_ADVICE, Log
from rgma_servlet.catalog import Replica, StatementKey
from rgma_servlet.catalog.entries import TABLE, Entry, Proposal
from rgma_servlet.model.grants import View
from rgma_servlet.model.republishers import RepublisherDefinition
from rgma_servlet.model.tables import RESERVED_PREFIX, Table
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.log_manager import JOURNAL_LOG_NAME, LogManager, get_table_log_name
from rgma_servlet.wal.quarantine import QuarantineError
from rgma_servlet.wal.table_log import TableLog


class TableEdit(NamedTuple):
    """A table definition before and after a change. None means that the table does not exist."""

    before: Table | None
    after: Table | None


class SchemaManager:
    """Applies schema changes. A change commits to the catalog first, then to the logs, store and session tracker."""

    def __init__(
        self,
        replica: Replica,
        store: Store,
        tracker: SessionTracker,
        log_manager: LogManager,
        open_log: Callable[[Table, Callable[..., Log]], TableLog],
    ) -> None:
        self._replica = replica
        self._store = store
        self._tracker = tracker
        self._log_manager = log_manager
        self._open_log = open_log
        self._change_lock = threading.RLock()
        self._applied_tables: dict[int, Table | None] | None = None
        self._logs_by_id: dict[int, TableLog] = {}
        self._objects_by_name: dict[str, tuple[TableLog, View | None]] = {}
        # Incremented on each change, to invalidate caches of compiled queries.
        self.version = 0
        self._listeners: list[Callable[[], None]] = []
        for orphan_log_name in log_manager.list_names() - {JOURNAL_LOG_NAME, *map(get_table_log_name, replica.tables)}:
            reason = f"the log {orphan_log_name} has no table in the catalog; {CORRUPTION_ADVICE}"
            raise PermanentError(ErrorCode.LOG_DAMAGED, reason)
        self._apply_catalog()
        replica.add_listener(self._apply_catalog)

    def list_logs(self) -> list[TableLog]:
        return list(self._logs_by_id.values())

    def get_quarantined_tables(self) -> list[TableLog]:
        return [log for log in self.list_logs() if log.quarantine_reason]

    def find_by_name(self, name: str) -> tuple[TableLog, View | None] | None:
        """Return the log and view for `name`, ignoring case. The view is None if `name` is a table."""
        return self._objects_by_name.get(name.lower())

    def get_log(self, table_id: int) -> TableLog | None:
        return self._logs_by_id.get(table_id)

    def list_republishers(self) -> list[RepublisherDefinition]:
        """Return the republishers of all sites."""
        return [republisher for log in self.list_logs() for republisher in log.table.republishers]

    def find_republisher(self, kind: str, name: str) -> RepublisherDefinition | None:
        for republisher in self.list_republishers():
            if (republisher.type, republisher.name.lower()) == (kind, name.lower()):
                return republisher
        return None

    def get_republisher_owners(self, republisher: RepublisherDefinition) -> tuple[str | None, ...]:
        """Return the owner of `republisher` and the owner of its source table."""
        source = self.get_log(republisher.source_id)
        return republisher.owner, source.table.owner if source else None

    def get_table_name(self, table_id: int) -> str | None:
        return log.table.name if (log := self.get_log(table_id)) else None

    def run_for_each_log(self, operation: Callable[[TableLog], None], logs: list[TableLog] | None = None) -> None:
        """Call `operation` on each of `logs` (default: all), then raise the first error, if any.

        Quarantined tables are skipped, and errors from tables dropped in the meantime are ignored.
        """
        failures = []
        for log in self.list_logs() if logs is None else logs:
            try:
                log.check_not_quarantined()
                operation(log)
            except QuarantineError:
                continue
            except (RGMAError, OSError) as error:
                failures += [error] if log.table.id in self._logs_by_id else []
        if failures:
            raise failures[0]

    def apply_change(self, build_edit: Callable[[], TableEdit], key: StatementKey | None = None) -> bool:
        """Commit the edit that `build_edit` returns, and return whether the schema changed.

        `build_edit` is called again after a conflict with another site's change. `key` makes retries idempotent.
        """
        return bool(self._commit_edits(lambda: [build_edit()], key))

    def apply_edits(self, edits: Sequence[TableEdit]) -> list[TableEdit]:
        """Commit, in one transaction, those of `edits` that are not out of date, and return them.

        Each must create or alter a different table.
        """

        def is_current(edit: TableEdit) -> bool:
            assert edit.after
            name_entry = self.find_by_name(edit.after.name)
            return edit.before == (name_entry[0].table if name_entry else None)

        return self._commit_edits(lambda: list(filter(is_current, edits)), None)

    @contextmanager
    def block_changes(self) -> Iterator[None]:
        """Apply pending catalog changes, then hold the schema lock until the context exits."""
        with self._change_lock:
            self._apply_catalog()
            yield

    def add_listener(self, listener: Callable[[], None]) -> None:
        """Register `listener` to be called after each change, with the schema lock held."""
        self._listeners.append(listener)

    def build_drop_edit(self, table: Table) -> TableEdit:
        """Return the edit that drops `table`.

        Raises `PermanentError` (`in_use`) if another table is derived from it.
        """
        for log in self.list_logs():
            if (republisher := log.table.generator) and republisher.source_id == table.id:
                raise PermanentError(ErrorCode.IN_USE, f"{republisher} reads {table.name}; drop that first")
        return TableEdit(table, None)

    def ensure_builtin_table(self, table: Table) -> TableLog:
        """Create a built-in table if it is missing, and return its log.

        Built-in tables have the same ids at every site.
        """
        if table.id not in self._replica.tables:
            self._replica.store_unshared_entry(Entry(TABLE, str(table.id), table.to_dict()))
            self._apply_catalog()
        return self._logs_by_id[table.id]

    def close(self) -> None:
        for log in self.list_logs():
            log.stop()
            log.close()

    def _commit_edits(self, build_edits: Callable[[], list[TableEdit]], key: StatementKey | None) -> list[TableEdit]:
        replica = self._replica
        with self._change_lock:
            # A no-op succeeds even if the registry is unreachable.
            if replica.try_refresh() and key is not None and replica.primary.has_run(key):
                return []
            while True:
                version, new_ids = replica.version, count(max(replica.tables) + 1)
                self._apply_catalog()
                try:
                    edits = [edit for edit in build_edits() if edit.after != edit.before]
                except PermanentError:
                    if not replica.is_connected:  # It may be a retry, or depend on a change not yet replicated.
                        replica.refresh()
                        if key is not None and replica.primary.has_run(key):
                            return []
                        continue
                    raise
                entries = [
                    Entry(TABLE, str(before.id if before else next(new_ids)), after and after.to_dict())
                    for before, after in edits
                ]
                if not entries or replica.commit(Proposal(entries, version, key)):
                    return edits

    def _apply_catalog(self) -> None:
        if self._applied_tables is self._replica.tables:
            return
        with self._change_lock:
            tables = self._replica.tables
            installed_tables = {table_id: log.table for table_id, log in self._logs_by_id.items()}
            if changed_tables := [
                table for table in filter(None, tables.values()) if installed_tables.get(table.id) != table
            ]:
                self._install_tables(changed_tables)
            # Drops are applied last, newest table first, because a republisher may read an older table.
            for table_id in reversed([table_id for table_id, table in tables.items() if table is None]):
                self._remove_table(table_id)
            self._applied_tables = tables

    def _install_tables(self, tables: list[Table]) -> None:
        altered_logs = {log: table for table in tables if (log := self._logs_by_id.get(table.id))}
        for table in tables:
            self._store.ensure_table(table)
        for log, table in altered_logs.items():
            log.table = table
        try:
            for table in tables:
                if table.id not in self._logs_by_id:
                    open_segments = partial(self._log_manager.open, get_table_log_name(table.id))
                    self._logs_by_id[table.id] = self._open_log(table, open_segments)
        finally:  # After an error, the next call installs only the remaining tables.
            self._index_names()
            for log in altered_logs:
                log.wake_readers()  # Consumers then recheck their privileges.

    def _index_names(self) -> None:
        # If a table about to be dropped has the same name as a new one, the new one comes later and wins.
        objects = ((log, view) for log in self.list_logs() for view in (None, *log.table.views))
        self._objects_by_name = {(view or log.table).name.lower(): (log, view) for log, view in objects}
        self.version += 1
        for listener in self._listeners:
            listener()

    def _remove_table(self, table_id: int) -> None:
        if log := self._logs_by_id.pop(table_id, None):
            self._index_names()
            log.close()
        # The log is removed last, so its presence shows that an earlier removal may be incomplete.
        has_log = self._log_manager.has_log(get_table_log_name(table_id))
        if not has_log and not log:
            return
        self._store.drop_table(table_id)
        with self._tracker.lock:
            self._tracker.save(
                *(
                    producer.remove_declaration(table_id)
                    for producer in self._tracker.producers.values()
                    if table_id in producer.declarations
                ),
                removed=[rule for rule in self._tracker.cleanups.values() if rule.table_id == table_id],
            )
        if has_log:
            self._log_manager.remove_log(get_table_log_name(table_id))


def reject_reserved_name(name: str) -> None:
    """Raise `PermanentError` (`reserved_name`) if `name` has the prefix of the built-in tables."""
    if name.lower().startswith(RESERVED_PREFIX):
        reason = f"names that start with Rgma are reserved for built-in tables: {name}"
        raise PermanentError(ErrorCode.RESERVED_NAME, reason)
