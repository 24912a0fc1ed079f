"""An archiver's query of the stored tuples, which it copies at its start and then at each `interval`."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import NamedTuple

import pyarrow as pa

from rgma_servlet.common.scheduler import Scheduler
from rgma_servlet.engine.connections import Connection, register_incoming
from rgma_servlet.grid.rpc_messages import ArchiverState
from rgma_servlet.model.republishers import STREAM, RepublisherDefinition
from rgma_servlet.republishers.backfill import BackfillReader
from rgma_servlet.republishers.completeness import CompletenessResolver
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.republishers.schedule import PersistentSchedule
from rgma_servlet.republishers.stored_tuples import StoredTupleReader
from rgma_servlet.store import layout
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import HISTORY, LATEST
from rgma_servlet.store.segment_store import Store
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS

_BATCH_ROWS = 122_880


class QueryResult(NamedTuple):
    # The query runs when the first batch is read.
    batches: Iterator[pa.RecordBatch]
    # As in `BackfillBatch`, but None if an older archiver supplied the trimmed tuples.
    trimmed_until: int | None
    # The timestamp from which the local store had every tuple.
    local_complete_since: int


class ArchiveQuery:
    """Reads the stores of all sites and the table's older archivers, and for a continuous query also the backfill."""

    def __init__(
        self,
        reader: LogReader,
        stored_tuples: StoredTupleReader,
        backfill_reader: BackfillReader,
        completeness: CompletenessResolver,
        store: Store,
        scheduler: Scheduler,
    ) -> None:
        self._reader = reader
        self._stored_tuples = stored_tuples
        self._backfill_reader = backfill_reader
        self._completeness = completeness
        self._store = store
        self.schedule = PersistentSchedule(scheduler)

    @contextmanager
    def open_result(
        self,
        log_ranges: layout.LogRanges,
        end_records: dict[str, int],
        excluded_sites: Collection[str],
        has_remote_sources: bool,
    ) -> Iterator[QueryResult]:
        """Yield the stored tuples in `log_ranges`, and the unstored ones before each site's `end_records`."""
        definition, is_latest_archive = self._reader.definition, self._reader.table_kind == LATEST
        table_kinds = [LATEST] if definition.options["query"] == LATEST else [HISTORY]
        if is_latest_archive and definition.options["query"] == "continuous":
            table_kinds.append(LATEST)  # For producers that store no history.
        # In latest, tuples replace each other, so their order matters.
        order = f"{'RgmaInsertTime, ' if has_remote_sources else ''}{layout.REPLACING_ORDER}"
        sql_suffix = f"ORDER BY {order}" if is_latest_archive else f"WHERE {layout.REMOVED} IS NULL"
        with ExitStack() as resources:
            scans = (
                self._stored_tuples.open_scan(kind, ScanFilter(), log_ranges, self._list_older_ids(), excluded_sites)
                for kind in table_kinds
            )
            select_builders = list(map(resources.enter_context, scans))
            connection = resources.enter_context(self._store.open_session())
            tuples_sql = " UNION ALL BY NAME ".join(f"({build_select(connection)})" for build_select in select_builders)
            trimmed_until, local_complete_since = None, MIN_TIMESTAMP_MICROS
            if definition.is_stream_stored:
                tuples_sql, trimmed_until = self._add_backfill(connection, tuples_sql, end_records)
                local_complete_since = self._completeness.get_local_complete_since(self._reader.source)

            def read_batches() -> Iterator[pa.RecordBatch]:
                sql = f"SELECT * REPLACE (NULL::TIMESTAMPTZ AS RgmaExpires) FROM ({tuples_sql}) {sql_suffix}"
                yield from connection.sql(sql).to_arrow_reader(_BATCH_ROWS)

            yield QueryResult(read_batches(), trimmed_until, local_complete_since)

    def fetch_older_archiver_states(self) -> list[ArchiverState]:
        """Return the states of the older archivers at active sites that can have any producer's tuples."""
        archivers = self._completeness.list_archivers(self._reader.source)
        return list(self._fetch_older_states(archiver for archiver in archivers if archiver.options["kind"] != STREAM))

    def _add_backfill(
        self, connection: Connection, stored_sql: str, end_records: dict[str, int]
    ) -> tuple[str, int | None]:
        """Return `stored_sql` extended by the unstored tuples in each site's log, and the value of "trimmed_until"."""
        trim_times, column_names = [], list[str]()
        for tuples, _, trimmed_until in self._backfill_reader.read_sites(end_records):
            trim_times += [] if trimmed_until is None else [trimmed_until]
            if tuples:
                tuples = self._reader.conform_to_schema(tuples)
                statement = "INSERT INTO backfill" if column_names else "CREATE TEMP TABLE backfill AS"
                column_names = column_names or tuples.column_names
                with register_incoming(connection, tuples.select(column_names)):
                    connection.execute(f"{statement} FROM incoming")
        if column_names:
            # An older archiver may have the same tuples.
            same_tuple = layout.build_same_row_condition(self._reader.source.table, HISTORY)
            new_tuples_sql = f"FROM backfill AS incoming ANTI JOIN ({stored_sql}) AS existing ON {same_tuple}"
            stored_sql += f" UNION ALL BY NAME ({new_tuples_sql})"
        return stored_sql, max(trim_times) if trim_times and not self._has_complete_older_archiver() else None

    def _has_complete_older_archiver(self) -> bool:
        """Return whether an older archiver has every tuple, so that the result includes the trimmed ones."""
        archivers = self._completeness.list_continuous_archivers(self._reader.source, self._reader.table_kind, None)
        return any(
            state.start_bounds and state.retained_since == MIN_TIMESTAMP_MICROS and state.trimmed_until is None
            for state in self._fetch_older_states(archivers)
        )

    def _fetch_older_states(self, archivers: Iterable[RepublisherDefinition]) -> Iterator[ArchiverState]:
        source, older_ids = self._reader.source, self._list_older_ids()
        for archiver in archivers:
            if archiver.id in older_ids and (state := self._completeness.fetch_archiver_state(source, archiver)):
                yield state

    def _list_older_ids(self) -> list[int]:
        """Return the ids of the table's older republishers, which are the only ones that the query reads.

        This prevents an archiver from reading its own output, and prevents a deadlock between two archivers.
        """
        ids = (definition.id for definition in self._reader.source.table.republishers)
        return list(takewhile(self._reader.definition.id.__ne__, ids))
