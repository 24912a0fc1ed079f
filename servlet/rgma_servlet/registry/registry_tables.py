"""The registry, which publishes every change of a producer or consumer to RgmaProducers and RgmaConsumers."""

import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.instances import Consumer, Instance, Producer
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.sql.ddl_parser import CreateTable, parse_ddl
from rgma_servlet.sql.query_compiler import TableSource
from rgma_servlet.store import layout
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.quarantine import QuarantineError
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.table_log import TableLog

REMOVED = "removed"
_REMOVED_RETENTION_MICROSECONDS = to_microseconds(60)

_COMMON_COLUMNS = "id TEXT PRIMARY KEY, name TEXT, state TEXT, owner TEXT, servlet TEXT, terminationInterval DOUBLE"
_RETENTION_CLAUSE = "WITH (history_retention = '7d')"
_TABLE_DEFINITIONS = {
    Producer: (
        f"CREATE TABLE RgmaProducers ({_COMMON_COLUMNS}, kind TEXT, tables TEXT, declarations TEXT) {_RETENTION_CLAUSE}"
    ),
    Consumer: f"CREATE TABLE RgmaConsumers ({_COMMON_COLUMNS}, tableName TEXT, query TEXT) {_RETENTION_CLAUSE}",
}


class _Change(NamedTuple):
    log: TableLog
    row: dict[str, Any]


class Registry:
    """Creates the two tables, and queues a row whenever the tracker changes an instance."""

    def __init__(
        self, servlet_name: str, tracker: SessionTracker, schema: SchemaManager, log_writer: LogWriter, clock: Clock
    ) -> None:
        self._servlet_name = servlet_name
        self._tracker = tracker
        self._schema = schema
        self._log_writer = log_writer
        self._clock = clock
        self._logs: dict[type, TableLog] = {}
        for table_id, (instance_type, sql) in enumerate(_TABLE_DEFINITIONS.items(), 1):
            statement = parse_ddl(sql)
            assert isinstance(statement, CreateTable)
            self._logs[instance_type] = schema.ensure_builtin_table(replace(statement.table, id=table_id))
        self._publish_lock = threading.Lock()
        self._pending_changes: deque[_Change] = deque()
        self._last_time = 0
        self.wakeup_event = threading.Event()
        tracker.add_listener(self._on_instance_change)

    def build_row(self, instance: Producer | Consumer) -> dict[str, Any]:
        """Return the row of `instance` in its registry table, without RgmaTimestamp."""
        row = {
            "id": instance.id,
            "name": instance.name,
            "state": instance.state,
            "owner": instance.owner,
            "servlet": self._servlet_name,
            "terminationInterval": instance.termination_interval,
        }
        if isinstance(instance, Consumer):
            return row | {"tableName": self._schema.get_table_name(instance.table_id), "query": instance.sql}
        declarations = {
            name: f"{name} WHERE {declaration.predicate}" if declaration.predicate else name
            for table_id, declaration in instance.declarations.items()
            if (name := self._schema.get_table_name(table_id))
        }
        return row | {
            "kind": instance.kind,
            "tables": ", ".join(declarations),
            "declarations": "; ".join(declarations.values()),
        }

    def reconcile_tables(self, applier: Applier, store: Store) -> None:
        """Queue a change for each row that differs from the journal. After a crash, the tables can be behind it."""
        for instance_type, instances in ((Producer, self._tracker.producers), (Consumer, self._tracker.consumers)):
            log = self._logs[instance_type]
            try:
                applier.catch_up(log)
            except QuarantineError:
                continue
            with store.open_session() as connection:
                relation = store.prepare_relation(connection, log.table, layout.LATEST)
                retained_sql = layout.select_retained(log.table, layout.LATEST, self._clock.now(), relation)
                visible_sql = layout.select_visible(TableSource(log.table, ()), retained_sql)
                latest_rows = connection.sql(visible_sql).to_arrow_table()
            times = latest_rows["RgmaTimestamp"].cast(pa.int64()).to_pylist()
            self._last_time = max([self._last_time, *times])
            rows = {row["id"]: row for row in latest_rows.drop_columns("RgmaTimestamp").to_pylist()}
            for instance in instances.values():
                if (row := self.build_row(instance)) != rows.pop(instance.id, None):
                    self._enqueue_change(log, row)
            for row in rows.values():
                if row["state"] != REMOVED:
                    self._enqueue_change(log, row | {"state": REMOVED})

    def publish_changes_to(self, log: TableLog) -> None:
        """Write the pending changes if `log` belongs to a registry table."""
        if log in self._logs.values():
            self.publish_changes()

    def publish_changes(self) -> None:
        """Write the pending changes, so that a subsequent query sees them."""
        if not self._pending_changes:
            return
        with self._publish_lock:
            for (log, is_removed), changes in groupby(self._pending_changes.copy(), _get_batch_key):
                batch = pa.RecordBatch.from_pylist([change.row for change in changes], log.table.schema)
                retention = _REMOVED_RETENTION_MICROSECONDS if is_removed else None
                vector = Vector(
                    producer_id=0,
                    row_count=len(batch),
                    column_count=len(log.table.columns),
                    history=True,
                    latest=True,
                    latest_retention=retention,
                )
                # After the repair, `reconcile_tables` publishes the current rows.
                with suppress(QuarantineError):
                    self._log_writer.write(log, vector, memoryview(batch.serialize()), wait=True)
                for _ in range(len(batch)):
                    self._pending_changes.popleft()

    def _on_instance_change(self, before: Instance | None, after: Instance | None) -> None:
        old_row, new_row = (
            self.build_row(instance) if isinstance(instance, Producer | Consumer) else None
            for instance in (before, after)
        )
        # The rows name only tables that exist, so they cannot show that a dropped one has been undeclared.
        if old_row != new_row or _get_declared_table_ids(before) != _get_declared_table_ids(after):
            self._enqueue_change(self._logs[type(after or before)], new_row or (old_row or {}) | {"state": REMOVED})

    def _enqueue_change(self, log: TableLog, row: dict[str, Any]) -> None:
        # The latest row must be the last change, even if the clock steps back.
        self._last_time = max(self._last_time, self._clock.now())
        self._pending_changes.append(_Change(log, row | {"RgmaTimestamp": self._last_time}))
        self.wakeup_event.set()


def _get_batch_key(change: _Change) -> tuple[TableLog, bool]:
    """Rows of removed instances have a shorter retention, so they need a separate vector."""
    return change.log, change.row["state"] == REMOVED


def _get_declared_table_ids(instance: Instance | None) -> set[int]:
    return set(instance.declarations) if isinstance(instance, Producer) else set()
