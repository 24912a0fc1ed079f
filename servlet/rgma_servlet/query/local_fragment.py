"""Builds the SQL for this site's fragment of a distributed query."""

from collections.abc import Callable
from typing import NamedTuple

from rgma.codec import arrow
from rgma_servlet.auth.principal import Principal
from rgma_servlet.engine.connections import Connection
from rgma_servlet.grid.rpc_messages import FragmentRequest
from rgma_servlet.query.compiler import QueryCompiler
from rgma_servlet.query.producer_warnings import ProducerWarnings
from rgma_servlet.query.sources import ArchiveSource, SourceResolver
from rgma_servlet.query.store_queries import StoreQueries
from rgma_servlet.registry.registry_tables import Registry
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer
from rgma_servlet.sql.conditions import extract_text_constraints
from rgma_servlet.sql.parsing import parse_condition, quote_identifier
from rgma_servlet.sql.selection import SelectionCompiler, wrap_in_try
from rgma_servlet.store import layout
from rgma_servlet.store.archive.interface import ScanFilter


class QueryFragment(NamedTuple):
    """`build_select` returns the fragment's SELECT, to be run on the connection that it is passed."""

    build_select: Callable[[Connection], str]
    warnings: list[str]


class FragmentExecutor:
    def __init__(
        self,
        authorizer: Authorizer,
        compiler: QueryCompiler,
        selection_compiler: SelectionCompiler,
        source_resolver: SourceResolver,
        producer_warnings: ProducerWarnings,
        registry: Registry,
        store_queries: StoreQueries,
    ) -> None:
        self._authorizer = authorizer
        self._compiler = compiler
        self._selection_compiler = selection_compiler
        self._source_resolver = source_resolver
        self._producer_warnings = producer_warnings
        self._registry = registry
        self._store_queries = store_queries

    def prepare_fragment(
        self, principal: Principal, request: FragmentRequest, archivers: list[ArchiveSource] | None = None
    ) -> QueryFragment:
        """Prepare this site's fragment of a distributed query.

        If `archivers` is given, local tuples are read only from those archivers and the store.
        """
        authorized_table = self._authorizer.authorize_select(principal, request.table)
        query = self._compiler.compile_query(principal, request.sql, None)[0] if request.sql else None
        log, table = authorized_table.log, authorized_table.log.table
        since = _combine_bounds(min, [range_since for _, range_since, _ in request.ranges])
        until = _combine_bounds(max, [range_until for _, _, range_until in request.ranges])
        scan_filter = ScanFilter(since, until)
        if query:
            scan_filter = self._compiler.build_scan_filter(query, authorized_table.table, since, until)
        if request.type == layout.LATEST:
            scan_filter = scan_filter._replace(since=None, until=None)
        if request.archiver_id is None:
            self._registry.publish_changes()
            local_scan = self._source_resolver.prepare_scan(
                log, request.type, scan_filter, archivers, request.cleanup_count
            )
            if query:
                constraints = query.text_constraints
            else:
                constraints = extract_text_constraints(parse_condition(request.condition or "true"))
            warnings = self._producer_warnings.get_warnings(principal, authorized_table, request.type, constraints)
        else:
            archiver = self._source_resolver.get_archiver(table, request.archiver_id)
            local_scan = self._source_resolver.prepare_archiver_scan(archiver, log, request.type, scan_filter)
            warnings = []
        range_condition = layout.build_scope_condition(request.ranges, request.producers)
        is_time_range = len(request.ranges) == 1 and request.ranges[0][0] is None and not request.producers
        store_scan = local_scan.store_scan if is_time_range else None

        def build_select(connection: Connection) -> str:
            if query and store_scan:
                return self._store_queries.build_sql(connection, query, store_scan, since, until)
            if query:
                tuples_sql = f"FROM ({local_scan.build_select(connection)}) WHERE {range_condition}"
                return query.build_sql(lambda source: layout.select_visible(source, tuples_sql))
            if request.type == layout.LATEST:
                candidates_sql = local_scan.build_candidates_select(connection)
                return self._build_latest_candidates_sql(authorized_table, request, candidates_sql, connection)
            conditions = [
                range_condition,
                layout.build_log_range_condition(request.log_ranges),
                *self._build_visibility_conditions(authorized_table, request.condition),
            ]
            columns = ", ".join([*map(quote_identifier, request.columns or ()), *layout.BOOKKEEPING])
            return f"SELECT {columns} FROM ({local_scan.build_select(connection)}) WHERE {' AND '.join(conditions)}"

        return QueryFragment(build_select, warnings + local_scan.warnings)

    def _build_latest_candidates_sql(
        self, authorized_table: AuthorizedTable, request: FragmentRequest, candidates_sql: str, connection: Connection
    ) -> str:
        """Return a SELECT of each key's newest local tuple.

        A tuple that is deleted, hidden or filtered out is returned as a tombstone, since it still supersedes older
        tuples at other sites.
        """
        table = authorized_table.log.table
        unmasked_columns = [*table.key, "RgmaTimestamp", *layout.BOOKKEEPING]
        masked_columns = [
            f"CASE WHEN RgmaIsVisible THEN {quote_identifier(column)} END AS {quote_identifier(column)}"
            for column in request.columns or ()
            if column not in unmasked_columns
        ]
        tombstone_column = f"CASE WHEN RgmaIsVisible IS NOT TRUE THEN RgmaInsertTime END AS {layout.REMOVED}"
        visible_condition = " AND ".join(
            ["RgmaIsLive", *self._build_visibility_conditions(authorized_table, request.condition)]
        )
        from_clause = f"(SELECT *, {visible_condition} AS RgmaIsVisible FROM ({candidates_sql})) AS existing"
        if request.keys:
            connection.register("incoming", arrow.from_ipc(request.keys))
            from_clause += f" SEMI JOIN incoming ON {layout.build_same_row_condition(table, layout.LATEST, 'existing')}"
        key_conditions = self._build_prefilter(authorized_table, request.key_condition) or ["true"]
        return (
            f"SELECT {', '.join([*map(quote_identifier, unmasked_columns), *masked_columns, tombstone_column])} "
            f"FROM {from_clause} WHERE {key_conditions[0]}"
        )

    def _build_visibility_conditions(self, authorized_table: AuthorizedTable, condition: str | None) -> list[str]:
        return [
            *map(wrap_in_try, filter(None, [authorized_table.table.row_rule])),
            *self._build_prefilter(authorized_table, condition),
        ]

    def _build_prefilter(self, authorized_table: AuthorizedTable, condition: str | None) -> list[str]:
        """Return the WHERE terms for `condition`, which also pass the tuples on which its evaluation fails.

        The final query then raises that error.
        """
        if condition is None:
            return []
        checked_condition = self._selection_compiler.compile_delete(condition, None, authorized_table.log.table, 0)
        return [f"{layout.build_delete_condition(f'CAST({checked_condition} AS BOOLEAN) IS TRUE')} IS NOT FALSE"]


def _combine_bounds(choose_bound: Callable[[list[int]], int], bounds: list[int | None]) -> int | None:
    """Return `choose_bound(bounds)`, or None (unbounded) if any bound is None."""
    finite_bounds = [bound for bound in bounds if bound is not None]
    return choose_bound(finite_bounds) if len(finite_bounds) == len(bounds) else None
