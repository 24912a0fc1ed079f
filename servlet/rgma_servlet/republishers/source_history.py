"""The history of a roll-up's source table, from which the roll-up recomputes its windows."""

from contextlib import AbstractContextManager

from rgma_servlet.republishers import deleted_counts
from rgma_servlet.republishers.completeness import CompletenessResolver
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.republishers.remote_sources import RemoteLogSources
from rgma_servlet.republishers.stored_tuples import SelectBuilder, StoredTupleReader
from rgma_servlet.republishers.stored_windows import filter_by_time
from rgma_servlet.sql.rollups import CompiledRollup
from rgma_servlet.store import layout
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.records import Cleanup


class SourceHistory:
    """`log_ranges` are the records that the roll-up has consumed. Times are in epoch microseconds."""

    def __init__(
        self,
        reader: LogReader,
        remote_sources: RemoteLogSources,
        stored_tuples: StoredTupleReader,
        completeness: CompletenessResolver,
        store: Store,
    ) -> None:
        self._reader = reader
        self._remote_sources = remote_sources
        self._stored_tuples = stored_tuples
        self._completeness = completeness
        self._store = store

    def find_complete_since(self, since: int) -> int:
        """Return the timestamp from which no counted tuple is missing. The search stops once it is at most `since`."""
        return self._completeness.find_source_complete_since(self._remote_sources.site_positions, since)

    def open_scan(self, since: int, until: int, log_ranges: layout.LogRanges) -> AbstractContextManager[SelectBuilder]:
        return self._stored_tuples.open_scan(layout.HISTORY, ScanFilter(since, until), log_ranges)

    def build_states_sql(self, plan: CompiledRollup, tuples_sql: str, since: int, until: int) -> str:
        """Return the SELECT of the aggregate states of those tuples in the time range that the roll-up counts."""
        selection_sql = self._reader.build_selection_sql(plan.condition)
        return plan.build_states_sql(f"(FROM {filter_by_time(tuples_sql, since, until)} WHERE {selection_sql})")

    def count_deleted(self, plan: CompiledRollup, deletion: Cleanup, log_ranges: layout.LogRanges) -> bytes | None:
        """Count by window the local tuples that `deletion` removes, in the form of `deleted_counts`."""
        build_select = self._stored_tuples.prepare_local_history(ScanFilter(deletion.since, deletion.until))
        conditions = (
            self._reader.build_selection_sql(plan.condition),
            layout.build_cleanup_condition(deletion),
            layout.build_log_range_condition(log_ranges),
        )
        with self._store.open_session() as connection:
            tuples_sql = f"FROM ({build_select(connection)}) WHERE {' AND '.join(conditions)}"
            return deleted_counts.count_by_window(connection, tuples_sql, plan.build_window_start_sql())
