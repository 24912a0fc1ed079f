"""Distributed latest and history queries: plans each table's scan, then runs the final query on the gathered rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Event
from typing import NamedTuple

from rgma_servlet.api_types import QueryRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.engine.connections import Connection
from rgma_servlet.query.compiler import BoundQuery, QueryCompiler
from rgma_servlet.query.distributed.mediator import Mediator, Plan, ProducerFilter, TableScan
from rgma_servlet.query.distributed.scatter_gather import PlanExecution, ScatterGather
from rgma_servlet.query.executor import BatchConsumer, QueryExecutor
from rgma_servlet.sql.pushdown import SplitQuery
from rgma_servlet.store.segment_store import Store


class QueryPlan(NamedTuple):
    split: SplitQuery
    producer_filter: ProducerFilter | None
    table_plans: list[tuple[TableScan, Plan]]


class _FinalQuery(NamedTuple):
    # Waits for the remote sources.
    build_sql: Callable[[Connection], str]
    # Returns the "warnings" and "missing" fields, which are complete only after `build_sql` has been called.
    get_fields: Callable[[], dict[str, list[str]]]


class DistributedQueryExecutor(QueryExecutor):
    def __init__(
        self, compiler: QueryCompiler, mediator: Mediator, scatter_gather: ScatterGather, store: Store
    ) -> None:
        self._compiler = compiler
        self._mediator = mediator
        self._scatter_gather = scatter_gather
        self._store = store

    def execute_query[T](self, query: BoundQuery, cancel_event: Event, consume_batches: BatchConsumer[T]) -> T:
        with self._start_scans(query, cancel_event) as (build_sql, get_fields):
            return self._store.read_query(
                build_sql,
                query.compiled.stored_columns,
                cancel_event,
                lambda batches: consume_batches(batches, get_fields()),
            )

    def fetch_count(self, principal: Principal, sql: str) -> int:
        """Run a history query that returns one integer. `max_query_time` does not apply at this site."""
        query = self._compiler.bind_query(principal, QueryRequest("history", sql))
        with self._start_scans(query, Event()) as final_query, self._store.open_session() as connection:
            return int(connection.sql(final_query.build_sql(connection)).fetchall()[0][0])

    def plan_query(self, query: BoundQuery) -> QueryPlan:
        """Split `query`, and choose the sources of each table that it reads."""
        principal, request = query.principal, query.request
        split = self._compiler.compile_split(principal, request.sql, request.params)
        producer_filter = None
        if request.producers is not None:
            producer_filter = self._mediator.resolve_producers(principal, request.producers)
        sites, table_plans = producer_filter.sites if producer_filter else None, []
        for table_name, pushdown in split.pushdown_queries.items():
            compiled, (authorized_table,) = self._compiler.compile_query(principal, pushdown.sql, None)
            assert authorized_table.table.name == table_name
            since, until = query.since, query.until
            if authorized_table.log.table.republishers:  # Time bounds in the SQL affect only the choice of archivers.
                since, until = self._compiler.build_scan_filter(compiled, authorized_table.table, since, until)[:2]
            table_scan = TableScan(principal, authorized_table, request.type, pushdown, since, until, sites)
            table_plans.append((table_scan, self._mediator.create_plan(table_scan)))
        return QueryPlan(split, producer_filter, table_plans)

    @contextmanager
    def _start_scans(self, query: BoundQuery, cancel_event: Event) -> Iterator[_FinalQuery]:
        """Start the scans of all tables and yield the final query. Remote requests are aborted on exit."""
        split, producer_filter, table_plans = self.plan_query(query)
        executions: dict[str, PlanExecution] = {}

        def build_sql(connection: Connection) -> str:
            return split.final_query.build_sql(
                lambda source: executions[source.table.name].build_pushdown_select(connection)
            )

        def get_fields() -> dict[str, list[str]]:
            warnings = [
                *(producer_filter.warnings if producer_filter else ()),
                *(warning for execution in executions.values() for warning in execution.warnings),
            ]
            missing_sites = {name for execution in executions.values() for name in execution.missing_sites}
            return {"warnings": list(dict.fromkeys(warnings)), "missing": sorted(missing_sites)}

        with ExitStack() as exit_stack:
            for table_scan, plan in table_plans:
                # The registry tables are used to diagnose a site that is down, so they always allow a partial result.
                is_registry_table = table_scan.authorized_table.log.table.owner is None
                execution = self._scatter_gather.start_execution(
                    table_scan,
                    plan,
                    allow_partial=query.request.allow_partial or is_registry_table,
                    producer_ids=producer_filter.ids if producer_filter else None,
                    cancel_event=cancel_event,
                )
                executions[table_scan.authorized_table.table.name] = exit_stack.enter_context(execution)
            yield _FinalQuery(build_sql, get_fields)
