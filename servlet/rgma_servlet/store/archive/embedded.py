"""An archive table in the embedded store. It has the layout of a virtual table, under the archiver's id."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from rgma_servlet.engine.connections import Connection
from rgma_servlet.model.tables import Table
from rgma_servlet.store import layout, removal
from rgma_servlet.store.archive.interface import ScanFilter, State
from rgma_servlet.store.segment_store import Store
from rgma_servlet.store.transaction import Transaction


class EmbeddedTransaction(NamedTuple):
    transaction: Transaction
    table_kind: str

    def add_tuples(self, tuples: pa.Table) -> None:
        self.transaction.add_tuples(self.table_kind, tuples)

    def remove_tuples(self, condition: str, time: int, scan_filter: ScanFilter) -> int:
        return removal.remove_tuples(self.transaction, self.table_kind, condition, time).tuple_count

    def erase_superseded_rows(self) -> None:
        if self.table_kind == layout.LATEST:
            removal.request_erasure(self.transaction)


class EmbeddedArchiveTable:
    def __init__(self, store: Store, archive_id: int, table_kind: str) -> None:
        self._store = store
        self._id = archive_id
        self._table_kind = table_kind

    def open(self, table: Table) -> State | None:
        self._store.ensure_table(self._with_archive_id(table))
        return self._store.read_republisher_state(self._id)

    @contextmanager
    def begin_transaction(self, table: Table, state: State) -> Iterator[EmbeddedTransaction]:
        with self._store.begin_republisher_transaction(self._id, state) as transaction:
            yield EmbeddedTransaction(transaction, self._table_kind)

    def prepare_relation(self, table: Table, connection: Connection, scan_filter: ScanFilter) -> str:
        scan_filter = scan_filter.restrict_to_key(table, self._table_kind)
        if self._table_kind == layout.LATEST:  # A newer row must still supersede another source's older one.
            scan_filter = scan_filter._replace(until=None)
        return self._store.prepare_relation(connection, self._with_archive_id(table), self._table_kind, scan_filter)

    def purge_expired(self, table: Table, now: int) -> None:
        self._store.purge_expired(self._with_archive_id(table), 0, now)

    def list_dead_letters(self, limit: int) -> tuple[int, list[dict[str, Any]]]:
        """Always empty: the embedded store has the table's own types, so it rejects no row."""
        return 0, []

    def retry_dead_letters(self, table: Table) -> int:
        return 0

    def drop_storage(self) -> None:
        self._store.drop_table(self._id)

    def _with_archive_id(self, table: Table) -> Table:
        return replace(table, id=self._id)
