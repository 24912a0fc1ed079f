"""Reads and writes the windows of a roll-up's table, and distinguishes expired windows from new ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.common.clock import Clock
from rgma_servlet.engine.connections import Connection, register_incoming, to_single_batch
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.query.sources import SourceResolver
from rgma_servlet.republishers import row_lookup
from rgma_servlet.republishers.completeness import CompletenessResolver
from rgma_servlet.republishers.publisher import RowPublisher
from rgma_servlet.republishers.row_lookup import KEY_INDEX
from rgma_servlet.republishers.stored_tuples import SelectBuilder
from rgma_servlet.sql.rollups import PREVIOUS_SUFFIX, CompiledRollup
from rgma_servlet.store import layout, rows
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.archive.interface import ScanFilter, State
from rgma_servlet.store.layout import HISTORY
from rgma_servlet.store.progress import MAX_TIMESTAMP_LEAD_MICROS
from rgma_servlet.store.scans import RelationScanner
from rgma_servlet.store.segment_store import Store

# Takes row keys and column names, as `row_lookup.find_rows` does.
type RowFinder = Callable[[pa.RecordBatch, Sequence[str]], pa.RecordBatch | None]


def filter_by_time(rows_sql: str, since: int, until: int) -> str:
    first, last = layout.format_timestamp(since), layout.format_timestamp(until - 1)
    return f"(FROM ({rows_sql}) WHERE RgmaTimestamp BETWEEN {first} AND {last})"


def get_time_range(tuples: pa.Table | pa.RecordBatch) -> tuple[int, int]:
    """Return the smallest half-open range that contains the timestamps of `tuples`."""
    extremes = pc.min_max(tuples[TIMESTAMP.name])
    return extremes["min"].value, extremes["max"].value + 1


class StoredWindows:
    """A roll-up's table and its committed state. Times are in epoch microseconds."""

    def __init__(
        self,
        publisher: RowPublisher,
        completeness: CompletenessResolver,
        source_resolver: SourceResolver,
        store: Store,
        applier: Applier,
        clock: Clock,
    ) -> None:
        self.target = publisher.target
        self._rollup_id = publisher.republisher_id
        self._publisher = publisher
        self._completeness = completeness
        self._source_resolver = source_resolver
        self._store = store
        self._applier = applier
        self._clock = clock

    def read_state(self) -> State | None:
        """Return the last committed state, which is either in the store or in the table's log."""
        states = self._store.read_republisher_state(self._rollup_id), self._publisher.read_published_state()
        return max(filter(None, states), key=lambda state: state["serial"], default=None)

    def commit_state(
        self, state: State, revisions: pa.RecordBatch | None, attachment: bytes | memoryview, may_exceed_limit: bool
    ) -> None:
        """Commit `state` with `revisions` in the table's log, or in the store if `revisions` is None.

        With `may_exceed_limit`, `max_log_size` is not enforced.
        """
        if revisions is None:
            with self._store.begin_republisher_transaction(self._rollup_id, state):
                return
        schema = self.target.table.schema
        publish = self._publisher.append_record if may_exceed_limit else self._publisher.publish_rows
        publish(revisions.rename_columns(schema.names).cast(schema), state, attachment)

    def drop_state(self) -> None:
        self._store.drop_table(self._rollup_id)

    def may_be_expired(self, window_start: int) -> bool:
        return window_start < self._completeness.get_local_complete_since(self.target)

    def find_complete_since(self, since: int) -> int:
        """Return the timestamp from which no window is missing. The search stops once it is at most `since`."""
        return self._completeness.find_target_complete_since(self.target, since)

    def flush_table(self) -> None:
        """Write the table's tails to segments, so that a snapshot does not keep them in memory."""
        self._applier.catch_up(self.target)
        self._store.get_table(self.target.table.id).flush()

    @contextmanager
    def open_snapshot(self) -> Iterator[RowFinder]:
        """Yield a function that searches the table's history as it is now.

        It suffices for a whole flush, which revises each row once. No batch then searches the flush's earlier ones.
        """
        self._applier.catch_up(self.target)
        store, table_id = self._store, self.target.table.id
        with store.open_session() as connection:
            relation = store.pin_relation(connection, table_id, HISTORY)
            schema = store.get_table(table_id).schemas[HISTORY]
            scanner = RelationScanner(connection, store.segment_files, schema)
            yield partial(row_lookup.find_rows, connection, scanner, schema, relation)

    def compute_revisions(
        self, plan: CompiledRollup, deltas: pa.Table, find_rows: RowFinder
    ) -> tuple[pa.RecordBatch, pa.RecordBatch | None]:
        """Merge `deltas` with the stored windows. Return the revisions, and the deltas dropped for expired windows.

        The revisions are in the order of their windows.
        """
        since, until = get_time_range(deltas)
        batch, dropped = to_single_batch(deltas.sort_by(TIMESTAMP.name) if until - since > 1 else deltas), None
        keys = batch.select([*plan.key, TIMESTAMP.name])
        if self.may_be_expired(since):
            previous, is_dropped = self._find_possibly_expired_states(plan, keys)
            is_kept = pc.invert(is_dropped)
            batch, previous, dropped = batch.filter(is_kept), previous.filter(is_kept), batch.filter(is_dropped)
        else:
            previous = find_rows(keys, plan.state_names)
        states_sql = "FROM incoming"
        if previous:
            batch = rows.set_columns(batch, {name + PREVIOUS_SUFFIX: previous[name] for name in plan.state_names})
            states_sql = plan.build_combine_sql("incoming")
        with self._store.open_session() as connection, register_incoming(connection, batch):
            return to_single_batch(connection.sql(plan.build_revisions_sql(states_sql)).to_arrow_table()), dropped

    @contextmanager
    def open_comparison(self, select_recomputed: SelectBuilder, select_stored: SelectBuilder) -> Iterator[Connection]:
        """Yield a connection with the temporary tables `recomputed_states` and `stored_states`."""
        with self._store.open_session() as connection:
            connection.execute(f"CREATE TEMP TABLE recomputed_states AS {select_recomputed(connection)}")
            connection.execute(f"CREATE TEMP TABLE stored_states AS FROM {select_stored(connection)}")
            yield connection

    def prepare_scan(self, since: int, until: int, may_be_expired: bool, current_only: bool = False) -> SelectBuilder:
        """Return the builder of the relation of the newest revisions in a time range.

        With `current_only`, it ignores the archivers whose copy of a row may be outdated.
        """
        source_resolver, sources = self._source_resolver, []
        # Latest still has a group's newest window after it has expired from history.
        for table_kind in [HISTORY, layout.LATEST] if may_be_expired else [HISTORY]:
            archivers = source_resolver.archivers.get((self.target.table.id, table_kind), [])
            if current_only and may_be_expired:
                archivers = [
                    archiver
                    for archiver in archivers
                    if archiver.definition.is_stream_stored and not archiver.get_snapshot()[1]
                ]
            sources.append(source_resolver.prepare_scan(self.target, table_kind, ScanFilter(since, until), archivers))

        def build_select(connection: Connection) -> str:
            union_sql = " UNION ALL ".join(f"({source.build_select(connection)})" for source in sources)
            rows_sql = filter_by_time(union_sql, since, until)
            return f"({layout.select_newest_revisions(self.target.table, rows_sql)})" if may_be_expired else rows_sql

        return build_select

    def _find_possibly_expired_states(
        self, plan: CompiledRollup, keys: pa.RecordBatch
    ) -> tuple[pa.RecordBatch, pa.Array]:
        """Return the states of `keys` in history, latest or archivers, and the mask of those that may be lost.

        The revision of such a key would cover only part of its window.
        """
        since, until = get_time_range(keys)
        select_stored = self.prepare_scan(since, until, may_be_expired=True, current_only=True)
        with self._store.open_session() as connection, register_incoming(connection, row_lookup.add_key_indices(keys)):
            connection.execute(f"""
                CREATE TEMP TABLE previous AS SELECT {", ".join([KEY_INDEX, *plan.state_names])}
                FROM {select_stored(connection)} AS existing
                JOIN incoming ON {layout.build_same_row_condition(self.target.table, HISTORY)}
            """)
            previous = row_lookup.align_rows(connection.sql("FROM previous").to_arrow_table(), len(keys))
            lost_indices = connection.sql(self._select_lost_keys(connection, since, plan.period)).to_arrow_table()
        return previous, pc.is_in(pa.arange(0, len(keys)), lost_indices[KEY_INDEX])

    def _select_lost_keys(self, connection: Connection, since: int, period: int) -> str:
        """Return the SELECT of the rows of `incoming` whose state is neither in `previous` nor known to be empty."""
        table, now = self.target.table, self._clock.now()
        complete_since = self.find_complete_since(since)
        # A window is new if its group has no later one in latest, tombstones included, and none can have been purged.
        is_latest_complete = self._store.get_progress(table.id).is_latest_complete and table.latest_retention is None
        purged_until = now - layout.TOMBSTONE_LIFETIME_MICROS + MAX_TIMESTAMP_LEAD_MICROS
        if is_latest_complete:
            purged_until -= period
        return f"""
            SELECT {KEY_INDEX} FROM incoming ANTI JOIN previous USING ({KEY_INDEX})
            WHERE RgmaTimestamp < {layout.format_timestamp(complete_since)}
            AND (epoch_us(RgmaTimestamp) < {purged_until} OR EXISTS (
                FROM {self._store.prepare_relation(connection, table, layout.LATEST)} AS existing
                WHERE {layout.build_same_row_condition(table, layout.LATEST)}
                AND existing.RgmaTimestamp {">" if is_latest_complete else ">="} incoming.RgmaTimestamp
            ))
        """
