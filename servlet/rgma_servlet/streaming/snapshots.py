"""Writes the snapshot with which a consumer starts: the result of its query on the latest tuples."""

from collections.abc import Callable, Mapping
from functools import partial
from threading import Event

from rgma.cursor import Position
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock
from rgma_servlet.engine.connections import Connection
from rgma_servlet.query.distributed.mediator import Mediator, TableScan
from rgma_servlet.query.distributed.scatter_gather import ScatterGather
from rgma_servlet.query.result_files import ResultFile
from rgma_servlet.query.results import ResultService
from rgma_servlet.schema.authorization import AuthorizedTable
from rgma_servlet.sql.pushdown import build_tuple_scan
from rgma_servlet.sql.query_compiler import compile_query
from rgma_servlet.sql.selection import ContinuousQuery
from rgma_servlet.store import layout
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.segment_store import Store


class SnapshotWriter:
    def __init__(
        self,
        mediator: Mediator,
        scatter_gather: ScatterGather,
        result_service: ResultService,
        applier: Applier,
        store: Store,
        clock: Clock,
    ) -> None:
        self._mediator = mediator
        self._scatter_gather = scatter_gather
        self._result_service = result_service
        self._applier = applier
        self._store = store
        self._clock = clock

    def write_local_snapshot(
        self, principal: Principal, authorized_table: AuthorizedTable, query: ContinuousQuery
    ) -> tuple[ResultFile, int]:
        """Write a snapshot of this site alone. Return it, and the record at which later changes start."""
        log = authorized_table.log

        def build_tuples_sql(connection: Connection) -> str:
            # Read only the store, because the changes that follow are also determined from the store.
            relation = self._store.prepare_relation(connection, log.table, layout.LATEST)
            return layout.select_retained(log.table, layout.LATEST, self._clock.now(), relation)

        with self._store.get_table(log.table.id).lock:
            self._applier.catch_up(log)
            snapshot = self._write_snapshot(principal, authorized_table, query, build_tuples_sql)
            self._store.start_tracking_late_tuples(log.table)
            return snapshot, self._store.get_position(log.table.id)

    def write_distributed_snapshot(
        self,
        principal: Principal,
        authorized_table: AuthorizedTable,
        query: ContinuousQuery,
        positions: Mapping[str, Position],
    ) -> ResultFile:
        """Write a snapshot of the latest tuples that precede `positions`, which has a log position by site id."""
        states = self._mediator.fetch_site_states(principal, authorized_table.table.name, positions).require_all()
        record_ranges = [(states[site].epochs, 0, position.record) for site, position in positions.items()]
        log_ranges = layout.LogRanges(record_ranges, includes_other_logs=True)
        pushdown = build_tuple_scan(authorized_table.log.table, query.region)
        table_scan = TableScan(principal, authorized_table, layout.LATEST, pushdown, archivers=())
        plan = self._mediator.create_plan(table_scan)
        with self._scatter_gather.start_execution(table_scan, plan, as_stored=True, log_ranges=log_ranges) as execution:

            def build_tuples_sql(connection: Connection) -> str:
                return f"FROM ({execution.build_tuples_select(connection)}) WHERE {layout.REMOVED} IS NULL"

            return self._write_snapshot(principal, authorized_table, query, build_tuples_sql)

    def _write_snapshot(
        self,
        principal: Principal,
        authorized_table: AuthorizedTable,
        query: ContinuousQuery,
        build_tuples_sql: Callable[[Connection], str],
    ) -> ResultFile:
        compiled = compile_query(query.text, None, lambda _: authorized_table.table)

        def build_sql(connection: Connection) -> str:
            return compiled.build_sql(lambda source: layout.select_visible(source, build_tuples_sql(connection)))

        write_batches = partial(self._result_service.write_snapshot, principal, authorized_table)
        snapshot = self._store.read_query(build_sql, compiled.stored_columns, Event(), write_batches)
        self._result_service.replicate_snapshot(snapshot)
        return snapshot
