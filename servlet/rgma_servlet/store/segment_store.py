"""The embedded store of history and latest tuples. The package docstring describes its design."""

import math
import threading
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from rgma.codec import wire
from rgma_servlet.common.clock import Clock
from rgma_servlet.engine.connections import Connection
from rgma_servlet.model.tables import Table
from rgma_servlet.sql import results
from rgma_servlet.store import apply_records, layout, removal
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.manifest import Manifest, TableRecord
from rgma_servlet.store.progress import MAX_TIMESTAMP_LEAD_MICROS, Progress
from rgma_servlet.store.query_engine import QueryEngine
from rgma_servlet.store.relations import Relation
from rgma_servlet.store.scans import RelationScanner
from rgma_servlet.store.segment_files import SegmentFiles
from rgma_servlet.store.spill import DEFAULT_MAX_SPILL_SIZE, SpillLimit
from rgma_servlet.store.stored_table import StoredTable, StoreReplicator, StoreResources, create_dropped_error
from rgma_servlet.store.transaction import Transaction
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS
from rgma_servlet.wal.records import Cleanup, LogEntry

MANIFEST_FILE, SEGMENT_DIRECTORY, SPILL_DIRECTORY = "manifest.sqlite", "segments", "spill"
_MAX_FLUSH_BYTES = 96 << 20


class Store:
    """Holds each table, and each republisher's data, under its id. It is thread-safe.

    `memory` is DuckDB's memory limit in bytes, and also scales the tails.
    """

    def __init__(
        self,
        directory: Path,
        memory: int,
        max_query_time: float,
        clock: Clock,
        store_replicator: StoreReplicator | None = None,
        max_spill_size: int = DEFAULT_MAX_SPILL_SIZE,
    ) -> None:
        directory = directory.resolve()
        self.segment_files = segment_files = SegmentFiles(directory / SEGMENT_DIRECTORY, store_replicator)
        self.flush_size = min(memory // 6, _MAX_FLUSH_BYTES)
        self.memory = memory
        self._max_query_time = max_query_time
        self._clock = clock
        self._manifest = store_replicator or Manifest(
            directory / MANIFEST_FILE, must_exist=any(segment_files.directory.iterdir())
        )
        records = self._manifest.read_records()
        self.spill_directory = directory / SPILL_DIRECTORY
        spill_limit = SpillLimit(self.spill_directory, max_spill_size)
        self.engine = QueryEngine(segment_files.directory, spill_limit, memory, clock)
        self._resources = StoreResources(
            self._manifest, segment_files, store_replicator, self.open_session, self.flush_size, clock
        )
        self._tables = {
            table_id: StoredTable(table_id, record, self._resources) for table_id, record in records.items()
        }
        # By session: the relations that it has read, by table id and kind.
        self._pinned_relations: dict[Hashable, dict[tuple[int, str], Relation]] = {}

    def discard_unlisted_files(self) -> None:
        """Schedule the removal of the files that a crash has left. Call it before any write."""
        names = {name for stored_table in self.list_tables() for name in stored_table.committed.list_file_names()}
        # A missing file suggests an outdated copy of the manifest, whose unlisted files may be the only data.
        if self._resources.replicator or all((self.segment_files.directory / name).exists() for name in names):
            self.segment_files.discard_other_files(names)

    def list_tables(self) -> list[StoredTable]:
        return list(self._tables.values())

    def get_table(self, table_id: int) -> StoredTable:
        """Raises `TemporaryError` (`busy`) if the table has been dropped."""
        if stored_table := self._tables.get(table_id):
            return stored_table
        raise create_dropped_error()

    def get_progress(self, table_id: int) -> Progress:
        return stored_table.state.progress if (stored_table := self._tables.get(table_id)) else Progress()

    def get_position(self, table_id: int) -> int:
        """Return the first record of the table's log that has not been applied."""
        return self.get_progress(table_id).next_record

    def ensure_table(self, table: Table) -> None:
        """Create `table`, or update its definition. Nothing is written until it has data."""
        self._find_or_create(table.id).define_table(table)

    def drop_table(self, table_id: int) -> None:
        """Drop the data of a table, or the data and the state of a republisher."""
        if stored_table := self._tables.get(table_id):
            stored_table.drop()
            self._tables.pop(table_id, None)

    def begin_transaction(self, table: Table, is_durable: bool = True) -> AbstractContextManager[Transaction]:
        """See `StoredTable.begin_transaction`."""
        stored_table = self.get_table(table.id)
        stored_table.define_table(table)
        return stored_table.begin_transaction(is_durable)

    def apply_entries(self, table: Table, entries: list[LogEntry]) -> None:
        """Apply `entries`, the next records of the table's log, in one transaction."""
        with self.begin_transaction(table, is_durable=False) as transaction:
            apply_records.apply_entries(transaction, table, entries)

    def purge_expired(self, table: Table, first_record: int, now: int) -> None:
        with self.begin_transaction(table, is_durable=False) as transaction:
            apply_records.purge_expired(transaction, table, first_record, now)

    def import_rows(self, table: Table, tuples: pa.Table) -> int:
        """Insert exported `tuples` into history, replacing any copies. Return the number of new tuples."""
        with self.begin_transaction(table) as transaction:
            epochs = {*transaction.progress.imported_epochs, *tuples["RgmaEpoch"].unique().to_pylist()}
            transaction.progress = transaction.progress._replace(imported_epochs=sorted(epochs))
            return removal.import_rows(transaction, tuples) if len(tuples) else 0

    def start_tracking_late_tuples(self, table: Table) -> None:
        if self.get_progress(table.id).late_tracking_start is None:
            with self.begin_transaction(table) as transaction:
                transaction.progress = transaction.progress._replace(late_tracking_start=self.get_position(table.id))

    def resume_at(self, table: Table, record: int) -> None:
        """For a repair: resume applying the log at `record`."""
        complete_since = self._clock.now() + MAX_TIMESTAMP_LEAD_MICROS if record else MIN_TIMESTAMP_MICROS
        with self.begin_transaction(table) as transaction:
            transaction.progress = Progress(record, complete_since=complete_since, is_latest_complete=not record)

    def read_republisher_state(self, republisher_id: int) -> dict[str, Any] | None:
        packed_state = (stored_table := self._tables.get(republisher_id)) and stored_table.state.republisher_state
        return wire.unpack(packed_state) if packed_state else None

    def list_republisher_ids(self) -> set[int]:
        return {stored_table.id for stored_table in self.list_tables() if stored_table.state.republisher_state}

    @contextmanager
    def begin_republisher_transaction(self, republisher_id: int, state: dict[str, Any]) -> Iterator[Transaction]:
        """Yield a transaction that commits with the final value of `state`. Rows need `ensure_table`."""
        with self._find_or_create(republisher_id).begin_transaction(is_durable=True) as transaction:
            yield transaction
            transaction.state = transaction.state._replace(republisher_state=wire.pack(state))

    @contextmanager
    def open_session(
        self, timeout_seconds: float = math.inf, cancel_event: threading.Event | None = None
    ) -> Iterator[Connection]:
        """Yield a connection for `prepare_relation`. See `QueryEngine.open_connection`."""
        with self.engine.open_connection(timeout_seconds, cancel_event) as connection, self.track_pins(connection):
            yield connection

    @contextmanager
    def track_pins(self, session: Hashable) -> Iterator[None]:
        """Make `session` valid for `pin_relation` during the block. A reader without SQL needs no connection."""
        self._pinned_relations[session] = {}
        try:
            yield
        finally:
            for relation in self._pinned_relations.pop(session).values():
                self.segment_files.unpin_files(segment.name for segment in relation.segments)

    def pin_relation(self, session: Hashable, table_id: int, kind: str) -> Relation:
        """Return the relation as it was at the session's first call for it. Its files exist until the session ends."""
        pinned_relations = self._pinned_relations[session]
        if (relation := pinned_relations.get((table_id, kind))) is None:
            relation = pinned_relations[table_id, kind] = self.get_table(table_id).pin_relation(kind)
        return relation

    def prepare_relation(
        self, connection: Connection, table: Table, kind: str, scan_filter: ScanFilter | None = None
    ) -> str:
        """Return the SQL of a relation, which includes expired rows and latest's tombstones, for one session."""
        relation = self.pin_relation(connection, table.id, kind)
        scanner = RelationScanner(connection, self.segment_files, self.get_table(table.id).schemas[kind])
        return scanner.select_relation(relation, scan_filter or ScanFilter())

    @contextmanager
    def pin_records(self) -> Iterator[dict[int, TableRecord]]:
        """Yield the committed record of each table, by id. Their files exist until the block ends."""
        with self.segment_files.lock:
            records = {stored_table.id: stored_table.committed for stored_table in self.list_tables()}
            names = [name for record in records.values() for name in record.list_file_names()]
            self.segment_files.pin_files(names)
        try:
            yield {table_id: record for table_id, record in records.items() if record != TableRecord()}
        finally:
            self.segment_files.unpin_files(names)

    def read_relation(self, table: Table, kind: str, build_sql: Callable[[str], str]) -> pa.Table:
        """Return the result of the SELECT that `build_sql` builds from the SQL of a relation."""
        with self.open_session() as connection:
            return connection.sql(build_sql(self.prepare_relation(connection, table, kind))).to_arrow_table()

    def read_query[T](
        self,
        build_sql: Callable[[Connection], str],
        stored_columns: Container[str],
        cancel_event: threading.Event,
        consume: results.BatchConsumer[T],
    ) -> T:
        """Run a user's query under `max_query_time`, and pass its result to `consume`."""
        with self.open_session(self._max_query_time, cancel_event) as connection:
            return results.read_result(connection, build_sql(connection), stored_columns, self.memory, consume)

    def measure_cleanup(self, selects: Sequence[Callable[[Connection], str]], cleanup: Cleanup) -> removal.RemovalStats:
        """Return the count and the timestamp range of the tuples in `selects` that `cleanup` would remove."""
        columns, condition = "RgmaEpoch, RgmaRecord, RgmaRow, RgmaTimestamp", layout.build_cleanup_condition(cleanup)
        with self.open_session(self._max_query_time) as connection:
            chosen = (f"SELECT {columns} FROM ({select(connection)}) WHERE {condition}" for select in selects)
            return removal.measure_tuples(connection, f"({' UNION '.join(chosen)})")

    def close(self) -> None:
        self.engine.close()
        if isinstance(self._manifest, Manifest):
            self._manifest.close()

    def _find_or_create(self, table_id: int) -> StoredTable:
        return self._tables.get(table_id) or self._tables.setdefault(
            table_id, StoredTable(table_id, TableRecord(), self._resources)
        )
