"""Compiles latest and history queries for a principal, with an LRU cache of the compiled queries."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.api_types import QueryRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.clock import Clock
from rgma_servlet.engine import connections
from rgma_servlet.model.tables import Table
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sql.parsing import Params, bind_current_time
from rgma_servlet.sql.pushdown import SplitQuery, split_query
from rgma_servlet.sql.query_compiler import OneTimeQuery, ResolvedQuery, resolve_query
from rgma_servlet.sql.query_templates import extract_template
from rgma_servlet.sql.selection import SelectionCompiler
from rgma_servlet.store import layout
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.segment_store import Store


class BoundQuery(NamedTuple):
    """A latest or history request that is compiled and authorized, with its time bounds in epoch microseconds."""

    principal: Principal
    request: QueryRequest
    compiled: OneTimeQuery
    authorized_tables: list[AuthorizedTable]
    since: int | None
    until: int | None


def check_query_type(table: Table, query_type: str) -> None:
    """Raise `PermanentError` (`no_primary_key`) for a latest query on a table that has no primary key."""
    if query_type not in layout.get_table_kinds(table):
        reason = f"{table.name} has no primary key, and so no latest tuples; use a history query"
        raise PermanentError(ErrorCode.NO_PRIMARY_KEY, reason)


class _CachedSplit(NamedTuple):
    split: SplitQuery
    reads_clock: bool


class QueryCompiler:
    """Compiles a query either for local execution, or split into pushdown queries and a final query."""

    def __init__(
        self,
        schema: SchemaManager,
        authorizer: Authorizer,
        selection_compiler: SelectionCompiler,
        store: Store,
        clock: Clock,
    ) -> None:
        self._schema = schema
        self._authorizer = authorizer
        self._selection_compiler = selection_compiler
        self._store = store
        self._clock = clock
        self._compile_query_cached = lru_cache(maxsize=256)(self._compile_query)
        self._compile_split_cached = lru_cache(maxsize=256)(self._compile_split)

    def bind_query(self, principal: Principal, request: QueryRequest) -> BoundQuery:
        """Compile `request` and resolve its time bounds. Raises `PermanentError` if it is invalid or forbidden."""
        compiled, authorized_tables = self.compile_query(principal, request.sql, request.params)
        for authorized_table in authorized_tables:
            check_query_type(authorized_table.table, request.type)
        since, until = request.resolve_time_range(self._clock.now())
        return BoundQuery(principal, request, compiled, authorized_tables, since, until)

    def compile_query(
        self, principal: Principal, sql: str, params: Params
    ) -> tuple[OneTimeQuery, list[AuthorizedTable]]:
        """Return the compiled query and the tables that it reads, as authorized for `principal`."""
        version = self._schema.version
        if template := extract_template(sql, params):
            with suppress(PermanentError):  # The error should quote the original query.
                compiled, tables = self._compile_query_cached(
                    version, principal, template.sql, wire.pack(template.params)
                )
                if bound_query := template.bind_texts(compiled):
                    return bound_query, tables
        return self._compile_query_cached(version, principal, sql, wire.pack(params))

    def compile_split(self, principal: Principal, sql: str, params: Params) -> SplitQuery:
        """Split a query for distributed execution. now() is evaluated here, so that every site uses the same value."""
        cache_key = self._schema.version, principal, sql, wire.pack(params)
        cached = self._compile_split_cached(*cache_key)
        return self._compile_split(*cache_key).split if cached.reads_clock else cached.split

    def get_result_schema(self, principal: Principal, sql: str, params: Params) -> pa.Schema:
        """Return the schema of the query's result, without executing the query."""
        with self._store.open_session() as connection:
            empty_result = connection.sql(self._build_store_sql(principal, sql, params)).limit(0).to_arrow_table()
        return connections.to_result_batch(connections.to_single_batch(empty_result)).schema

    def build_scan_filter(self, query: OneTimeQuery, table: Table, since: int | None, until: int | None) -> ScanFilter:
        """Return the filter to push down to the data sources, from the query's WHERE and `since <= time < until`."""
        lower_bounds, upper_bounds = (
            [time for sql in bounds if (time := self._selection_compiler.evaluate_timestamp(sql)) is not None]
            for bounds in query.time_bounds
        )
        text_columns = {column.name.lower() for column in table.columns if column.kind == "text"}
        return ScanFilter(
            max(lower_bounds if since is None else [since, *lower_bounds], default=None),
            min([time + 1 for time in upper_bounds] + ([] if until is None else [until]), default=None),
            {name: values for name, values in query.text_constraints.items() if name in text_columns},
            None if table.row_rule else query.referenced_names,
        )

    def _resolve_query(
        self, principal: Principal, sql: str, params: Params
    ) -> tuple[ResolvedQuery, list[AuthorizedTable]]:
        authorized_tables: dict[str, AuthorizedTable] = {}

        def find_table(name: str) -> Table:
            return authorized_tables.setdefault(name.lower(), self._authorizer.authorize_select(principal, name)).table

        return resolve_query(sql, params, find_table), list(authorized_tables.values())

    def _compile_query(
        self, _schema_version: int, principal: Principal, sql: str, packed_params: bytes
    ) -> tuple[OneTimeQuery, list[AuthorizedTable]]:
        resolved, authorized_tables = self._resolve_query(principal, sql, wire.unpack(packed_params))
        return resolved.compile_sql(), authorized_tables

    def _compile_split(
        self, _schema_version: int, principal: Principal, sql: str, packed_params: bytes
    ) -> _CachedSplit:
        params, now, reads_clock = wire.unpack(packed_params), self._clock.now(), False

        def resolve_with_fixed_clock() -> ResolvedQuery:
            nonlocal reads_clock
            resolved, _ = self._resolve_query(principal, sql, params)
            reads_clock = bind_current_time(resolved.tree, now)
            return resolved

        full_sql = self._build_store_sql(principal, sql, params)
        split = split_query(
            resolve_with_fixed_clock,
            lambda pushdown_sql: self._build_store_sql(principal, pushdown_sql, None),
            full_sql,
            self._get_column_types,
        )
        return _CachedSplit(split, reads_clock)

    def _build_store_sql(self, principal: Principal, sql: str, params: Params) -> str:
        query, authorized_tables = self.compile_query(principal, sql, params)
        sql_by_table = {
            authorized_table.table.name: layout.select_no_tuples(authorized_table.log.table)
            for authorized_table in authorized_tables
        }
        return query.build_sql(lambda source: layout.select_visible(source, sql_by_table[source.table.name]))

    def _get_column_types(self, sql: str) -> list[tuple[str, str]]:
        with self._store.open_session() as connection:
            relation = connection.sql(sql)
            return list(zip(relation.columns, map(str, relation.types), strict=True))
