"""Executes a latest or history query that reads no other site."""

from threading import Event

from rgma_servlet.engine.connections import Connection, convert_errors
from rgma_servlet.query.compiler import BoundQuery, QueryCompiler
from rgma_servlet.query.executor import BatchConsumer, QueryExecutor
from rgma_servlet.query.producer_warnings import ProducerWarnings
from rgma_servlet.query.sources import SourceResolver
from rgma_servlet.query.store_queries import StoreQueries
from rgma_servlet.registry.registry_tables import Registry
from rgma_servlet.store import layout
from rgma_servlet.store.segment_store import Store


class LocalQueryExecutor(QueryExecutor):
    def __init__(
        self,
        compiler: QueryCompiler,
        source_resolver: SourceResolver,
        producer_warnings: ProducerWarnings,
        registry: Registry,
        store: Store,
        store_queries: StoreQueries,
    ) -> None:
        self._compiler = compiler
        self._source_resolver = source_resolver
        self._producer_warnings = producer_warnings
        self._registry = registry
        self._store = store
        self._store_queries = store_queries

    def execute_query[T](self, query: BoundQuery, cancel_event: Event, consume_batches: BatchConsumer[T]) -> T:
        principal, request, compiled, authorized_tables, since, until = query
        self._registry.publish_changes()
        warnings, scans_by_table = [], {}
        for authorized_table in authorized_tables:
            log, table = authorized_table.log, authorized_table.table
            scan_filter = self._compiler.build_scan_filter(compiled, table, since, until)
            scans_by_table[table.name] = scan = self._source_resolver.prepare_scan(log, request.type, scan_filter)
            warnings += self._producer_warnings.get_warnings(
                principal, authorized_table, request.type, compiled.text_constraints
            )
            warnings += scan.warnings
        store_scan = scan.store_scan if len(authorized_tables) == 1 else None
        if store_scan and (result := self._store_queries.select_rows(compiled, store_scan)):
            with convert_errors():  # Stored values need no conversion, and a simple SELECT has unique names.
                return consume_batches(iter(result), {"warnings": warnings}, lambda batch: batch)

        def build_sql(connection: Connection) -> str:
            if store_scan:
                return self._store_queries.build_sql(connection, compiled, store_scan, since, until)
            return compiled.build_sql(
                lambda source: layout.select_visible(
                    source, scans_by_table[source.table.name].build_select(connection), since, until
                )
            )

        return self._store.read_query(
            build_sql,
            compiled.stored_columns,
            cancel_event,
            lambda batches: consume_batches(batches, {"warnings": warnings}),
        )
