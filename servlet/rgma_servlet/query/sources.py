"""Resolves the local data sources of a table: the store, and archivers for tuples that the store may lack.

Each scan returns a tuple once, even if several sources have it.
"""

import secrets
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import pyarrow as pa

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.engine.connections import Connection
from rgma_servlet.grid.rpc_messages import ArchiverState
from rgma_servlet.model.republishers import RepublisherDefinition
from rgma_servlet.model.tables import Table
from rgma_servlet.query.delete_filter import DeleteFilter
from rgma_servlet.store import layout
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.archive.interface import ArchiveTable, ScanFilter
from rgma_servlet.store.relations import Relation, RelationSchema
from rgma_servlet.store.segment_store import Store
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS
from rgma_servlet.wal.table_log import TableLog

# The store may purge tuples between a query's arrival and its start, so archivers supply those that expire this soon.
PURGE_MARGIN_MICROS = to_microseconds(60)


class ArchiveGap(NamedTuple):
    """Tuples that an archiver lacks: when it started, they had been trimmed from the log and were in no store."""

    # Exclusive upper bound of their timestamps.
    until: int
    warning: str


class ArchiveSnapshot(NamedTuple):
    """An archiver's table, with the log position that it has reached."""

    archive_table: ArchiveTable
    table: Table
    next_record: int
    # The epochs of the tuples that it has copied from other sites.
    remote_epochs: list[int]
    # For a roll-up's table: the rows that were emptied by records which the archiver has not yet applied.
    emptied_rows: pa.Table | None
    gap: ArchiveGap | None


class ArchiveSource(Protocol):
    """The interface of an archiver that queries use."""

    id: int
    serves_producers: bool

    @property
    def definition(self) -> RepublisherDefinition: ...

    def has_remote_tuples(self) -> bool: ...

    def get_archiver_state(self) -> ArchiverState:
        """Catch up with all sites, and return how complete the archiver is."""

    def get_snapshot(self) -> tuple[ArchiveSnapshot | None, list[str]]:
        """Catch up and return a snapshot, with warnings if it is incomplete. It is None if nothing can be read."""


class StoreScan(NamedTuple):
    """A scan that reads only the store: the rows that match `scan_filter` and are retained at `now`."""

    table: Table
    schema: RelationSchema
    scan_filter: ScanFilter
    now: int
    pin_relation: Callable[[Hashable], Relation]

    @property
    def retention_cutoff(self) -> int | None:
        """The last timestamp that the table's retention excludes."""
        retention = layout.get_retention_micros(self.table, self.schema.kind)
        return None if retention is None else self.now - retention


class LocalScan(NamedTuple):
    # Fetches any external rows, and returns a SELECT of the retained tuples with their internal columns.
    build_select: Callable[[Connection], str]
    warnings: list[str]
    # For latest queries: a SELECT of each key's newest tuple, even if it is deleted or expired.
    build_candidates_select: Callable[[Connection], str]
    # Set if no archiver is read.
    store_scan: StoreScan | None = None


class SourceResolver:
    def __init__(self, applier: Applier, store: Store, delete_filter: DeleteFilter, clock: Clock) -> None:
        self._applier = applier
        self._store = store
        self._delete_filter = delete_filter
        self._clock = clock
        # By table id and table kind, oldest first. Maintained by the republisher supervisor.
        self.archivers: dict[tuple[int, str], list[ArchiveSource]] = {}
        # By table id: the number of producer clean-ups that have started, and that have been logged or have failed.
        self._started_cleanups: Counter[int] = Counter()
        self._finished_cleanups: Counter[int] = Counter()
        self._cleanup_count_lock = threading.Lock()

    @contextmanager
    def track_cleanup(self, log: TableLog) -> Iterator[None]:
        """Count a clean-up that is written in the block. It removes tuples from the store, but not from archivers."""
        with self._cleanup_count_lock:
            self._started_cleanups[log.table.id] += 1
        try:
            yield
        finally:
            with self._cleanup_count_lock:
                self._finished_cleanups[log.table.id] += 1

    def get_complete_since(self, log: TableLog, margin_micros: int = 0) -> int:
        """Return the timestamp from which the store's history is complete, and will be for another `margin_micros`."""
        complete_since, retention = self._store.get_progress(log.table.id).complete_since, log.table.history_retention
        if retention is None:
            return complete_since
        return max(complete_since, self._clock.now() + margin_micros - to_microseconds(retention) + 1)

    def get_archiver(self, table: Table, archiver_id: int) -> ArchiveSource:
        """Return a local archiver of `table`. Raises `TemporaryError` (`busy`) if it has been dropped."""
        for table_kind in layout.get_table_kinds(table):
            for archiver in self.archivers.get((table.id, table_kind), ()):
                if archiver.id == archiver_id:
                    return archiver
        raise TemporaryError(ErrorCode.BUSY, "an archiver was dropped during the query")

    def get_producer_archivers(self, log: TableLog, table_kind: str) -> list[ArchiveSource]:
        return [
            archiver for archiver in self.archivers.get((log.table.id, table_kind), []) if archiver.serves_producers
        ]

    def get_cleanup_count(self, log: TableLog) -> int:
        """Return the number of finished clean-ups. A later catch-up of the store applies at least that many."""
        return self._finished_cleanups[log.table.id]

    def prepare_scan(
        self,
        log: TableLog,
        table_kind: str,
        scan_filter: ScanFilter,
        archivers: Sequence[ArchiveSource] | None = None,
        planned_cleanup_count: int | None = None,
    ) -> LocalScan:
        """Prepare a scan of the local tuples. If `archivers` is given, only those and the store are read.

        A plan that partitions the tuples between this site and remote archivers passes `planned_cleanup_count`. The
        scan raises `TemporaryError` (`busy`) if another clean-up has started since.
        """
        cleanup_count = self.get_cleanup_count(log) if planned_cleanup_count is None else planned_cleanup_count
        self._applier.catch_up(log)
        table, now = log.table, self._clock.now()
        if archivers is None:
            archivers = self.archivers.get((table.id, table_kind), [])
        store_filter = scan_filter.restrict_to_key(table, table_kind)
        if table_kind == layout.LATEST:  # A newer row must still supersede an archiver's older one.
            store_filter = store_filter._replace(until=None)
        may_be_incomplete, archive_filter = self._get_archive_filter(log, table_kind, store_filter)
        snapshots_and_warnings = [archiver.get_snapshot() for archiver in archivers if may_be_incomplete]
        gaps = [snapshot.gap for snapshot, _ in snapshots_and_warnings if snapshot and snapshot.gap]
        gap_warnings = [gap.warning for gap in gaps if archive_filter.since is None or archive_filter.since < gap.until]

        def pin_relation(session: Hashable) -> Relation:
            relation = self._store.pin_relation(session, table.id, table_kind)
            # The archive filter is valid only for that state of the store.
            if (archivers or planned_cleanup_count is not None) and self._started_cleanups[table.id] != cleanup_count:
                raise TemporaryError(ErrorCode.BUSY, f"a clean-up of {table.name} ran concurrently with the query")
            return relation

        def prepare_store_relation(connection: Connection) -> str:
            pin_relation(connection)
            return self._store.prepare_relation(connection, table, table_kind, store_filter)

        def get_archive_relations(connection: Connection) -> list[layout.ArchiveRelation]:
            snapshots = [snapshot for snapshot, _ in snapshots_and_warnings if snapshot]
            return [
                self._create_archive_relation(log, snapshot, connection, archive_filter).exclude_epochs(
                    snapshot.remote_epochs
                )
                for snapshot in snapshots
            ]

        def build_select(connection: Connection) -> str:
            store_relation, archives = prepare_store_relation(connection), get_archive_relations(connection)
            return layout.select_retained(table, table_kind, now, store_relation, archives, archive_filter.until)

        def build_candidates_select(connection: Connection) -> str:
            store_relation = layout.ArchiveRelation(prepare_store_relation(connection), table, [])
            return layout.select_latest_candidates(table, now, [store_relation, *get_archive_relations(connection)])

        archive_warnings = [warning for _, warnings in snapshots_and_warnings for warning in warnings]
        store_scan = None
        if not snapshots_and_warnings:
            schema = self._store.get_table(table.id).schemas[table_kind]
            store_scan = StoreScan(table, schema, scan_filter, now, pin_relation)
        return LocalScan(build_select, archive_warnings + gap_warnings, build_candidates_select, store_scan)

    def prepare_scan_with_tombstones(
        self, log: TableLog, table_kind: str, scan_filter: ScanFilter, archivers: Sequence[ArchiveSource] | None
    ) -> Callable[[Connection], str]:
        """Return the builder of `prepare_scan`'s SELECT in the form of `layout.select_with_tombstones`."""
        scan, table = self.prepare_scan(log, table_kind, scan_filter, archivers), log.table

        def build_select(connection: Connection) -> str:
            latest_relation = table_kind == layout.LATEST and self._store.prepare_relation(
                connection, table, table_kind
            )
            return layout.select_with_tombstones(table, scan.build_select(connection), latest_relation or None)

        return build_select

    def prepare_archiver_scan(
        self, archiver: ArchiveSource, log: TableLog, table_kind: str, scan_filter: ScanFilter
    ) -> LocalScan:
        """Prepare a scan of one archiver's tuples, from all origin sites."""
        (snapshot, _), table, now = archiver.get_snapshot(), log.table, self._clock.now()
        scan_filter = scan_filter.restrict_to_key(table, table_kind)

        def get_archive_relation(connection: Connection) -> layout.ArchiveRelation:
            if snapshot is None:
                return layout.ArchiveRelation(layout.select_no_rows(table), table, [])
            return self._create_archive_relation(log, snapshot, connection, scan_filter)

        return LocalScan(
            lambda connection: layout.select_live_rows(get_archive_relation(connection), table, table_kind, now),
            [],
            lambda connection: layout.select_latest_candidates(table, now, [get_archive_relation(connection)]),
        )

    def prepare_remote_tuple_scans(self, log: TableLog, table_kind: str) -> list[LocalScan]:
        """Prepare a scan of each local archiver that has tuples of other sites, which `prepare_scan` excludes."""
        archivers = self.archivers.get((log.table.id, table_kind), [])
        return [
            self.prepare_archiver_scan(archiver, log, table_kind, ScanFilter())
            for archiver in archivers
            if archiver.has_remote_tuples()
        ]

    def _get_archive_filter(self, log: TableLog, table_kind: str, scan_filter: ScanFilter) -> tuple[bool, ScanFilter]:
        """Return whether the store may lack tuples that match `scan_filter`, and the filter to apply to archivers."""
        if table_kind == layout.LATEST:
            is_complete = (
                log.table.latest_retention is None and self._store.get_progress(log.table.id).is_latest_complete
            )
            return not is_complete, scan_filter
        until = self.get_complete_since(log, PURGE_MARGIN_MICROS)
        if scan_filter.until is not None:
            until = min(until, scan_filter.until)
        since = MIN_TIMESTAMP_MICROS if scan_filter.since is None else scan_filter.since
        return until > since, scan_filter._replace(until=until)

    def _create_archive_relation(
        self, log: TableLog, snapshot: ArchiveSnapshot, connection: Connection, scan_filter: ScanFilter
    ) -> layout.ArchiveRelation:
        # The archiver may since have applied a DELETE and added matching tuples, which that DELETE must not match.
        deletion_conditions = [
            f"({layout.build_delete_condition(deletion.condition)} AND "
            f"{layout.build_before_record_condition(log, deletion.record)})"
            for deletion in self._delete_filter.get_deletions_from(log, snapshot.next_record)
        ]
        relation = snapshot.archive_table.prepare_relation(
            snapshot.table, connection, scan_filter._replace(columns=None) if deletion_conditions else scan_filter
        )
        if snapshot.emptied_rows is not None:
            connection.register(emptied_relation := f"emptied_{secrets.token_hex(8)}", snapshot.emptied_rows)
            same_key = layout.build_same_row_condition(snapshot.table, layout.HISTORY, "archived", "emptied")
            relation = f"(FROM {relation} AS archived ANTI JOIN {emptied_relation} AS emptied ON {same_key})"
        return layout.ArchiveRelation(relation, snapshot.table, deletion_conditions)
