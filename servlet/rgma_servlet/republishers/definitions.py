"""Validates requests for archivers, roll-ups and watches, and builds their catalog definitions."""

import secrets
from dataclasses import replace
from typing import Any

import msgspec
from sqlglot import exp

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.api_types import (
    DEFAULT_CLEANUP_INTERVAL_SECONDS,
    OpenArchiverRequest,
    OpenRollupRequest,
    OpenWatchRequest,
)
from rgma_servlet.auth.principal import ADMIN, CREATOR, Principal
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.model.republishers import (
    ARCHIVER,
    EVENT,
    MIN_REPUBLISHER_ID,
    ROLLUP,
    STREAM,
    WATCH,
    RepublisherDefinition,
)
from rgma_servlet.model.tables import Column, Table, build_unknown_name_error
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer, get_owner_principal, has_owner_rights
from rgma_servlet.sql.ddl_parser import check_columns
from rgma_servlet.sql.parsing import generate_sql, parse_select
from rgma_servlet.sql.rollups import CompiledRollup, compile_rollup
from rgma_servlet.sql.selection import ContinuousQuery, SelectionCompiler
from rgma_servlet.store import layout


def _extract_options(request: object) -> dict[str, Any]:
    return {name: value for name, value in msgspec.to_builtins(request).items() if name not in ("sql", "replace")}


def _parse_where_condition(query: ContinuousQuery) -> exp.Expr | None:
    where = parse_select(query.text, None).args.get("where")
    return where.this if where else None


class DefinitionBuilder:
    """Builds republisher definitions. Raises `PermanentError` for an invalid or unauthorized request."""

    def __init__(
        self,
        authorizer: Authorizer,
        selection_compiler: SelectionCompiler,
        store_names: list[str],
        site: str,
        clock: Clock,
    ) -> None:
        self.site = site
        self._authorizer = authorizer
        self._selection_compiler = selection_compiler
        self._store_names = store_names
        self._clock = clock

    def build_archiver(self, principal: Principal, name: str, request: OpenArchiverRequest) -> RepublisherDefinition:
        query, authorized_table = self._compile_query(principal, request.sql)
        if not has_owner_rights(principal, authorized_table.log.table):
            principal.require_role(CREATOR, "archive another user's table")
        _check_archiver(request, query, authorized_table)
        if request.cleanup is not None:
            self._selection_compiler.compile_cleanup(request.cleanup, authorized_table.table, self._clock.now())
        self.check_store(principal, request.store)
        condition = _parse_where_condition(query)
        options = _extract_options(request) | {"condition": condition and generate_sql(condition)}
        options["cleanup_interval"] = request.cleanup_interval or DEFAULT_CLEANUP_INTERVAL_SECONDS
        return self._build_definition(principal, ARCHIVER, name, query.text, options, authorized_table)

    def build_producer_archiver(
        self, principal: Principal, table_name: str, store: str, table_kind: str
    ) -> RepublisherDefinition:
        """Return the definition of the archiver that writes to `store` the tuples of the producers that name it."""
        self.check_store(principal, store)
        authorized_table = self._authorizer.authorize_select(principal, table_name)
        name = authorized_table.table.name + ("" if table_kind == layout.HISTORY else f"_{table_kind}")
        republishers = authorized_table.log.table.republishers
        if any(definition.is_for_producers and definition.site != self.site for definition in republishers):
            name += f"_{self.site}"  # Names are unique across the grid.
        sql = f"SELECT * FROM {generate_sql(exp.table_(authorized_table.table.name))}"
        options = _extract_options(OpenArchiverRequest(sql, table_kind, store=store)) | {"producers": True}
        return self._build_definition(principal, ARCHIVER, name, sql, options, authorized_table)

    def build_rollup_table(self, principal: Principal, name: str, request: OpenRollupRequest) -> Table:
        plan = self._compile_rollup(principal, request.sql, request.period)
        authorized_table = self._authorizer.authorize_select(principal, plan.source)
        lower_rollup = authorized_table.log.table.generator
        if lower_rollup and lower_rollup.type == ROLLUP:
            lower_period = lower_rollup.options["period"]
            if plan.period % to_microseconds(lower_period):
                reason = f"period must be a multiple of the period of {lower_rollup.name}, {lower_period:g} seconds"
                raise PermanentError(ErrorCode.BAD_REQUEST, reason)
        self.check_store(principal, request.store)
        functions = {
            output.name: [index, output.function] for index, output in enumerate(plan.outputs) if output.function
        }
        sql = generate_sql(parse_select(request.sql, None))
        options = _extract_options(request) | {"functions": functions, "condition": plan.condition}
        definition = self._build_definition(principal, ROLLUP, name, sql, options, authorized_table)
        return _build_output_table(definition, plan.get_columns(), plan.key, request.history_retention)

    def compile_rollup_definition(self, definition: RepublisherDefinition) -> CompiledRollup:
        """Compile an existing roll-up with its owner's current privileges."""
        return self._compile_rollup(get_owner_principal(definition), definition.sql, definition.options["period"])

    def build_watch_table(self, principal: Principal, name: str, request: OpenWatchRequest) -> Table:
        query, authorized_table = self._compile_query(principal, request.sql)
        source = authorized_table.table
        if not self._authorizer.describe_table(principal, source.name).key:  # A view may omit the key.
            raise PermanentError(ErrorCode.NO_PRIMARY_KEY, f"{source.name} has no primary key, and so no keys to watch")
        columns, condition = _build_event_columns(query, source), _parse_where_condition(query)
        options = _extract_options(request) | {"condition": condition and generate_sql(condition)}
        definition = self._build_definition(principal, WATCH, name, query.text, options, authorized_table)
        return _build_output_table(definition, columns, source.key, None)

    def check_store(self, principal: Principal, store: str | None) -> None:
        """Raise `PermanentError` unless `store` is None, or is configured and `principal` has the admin role."""
        if store is not None:
            # Anyone with access to that database can read the tuples, regardless of grants.
            principal.require_role(ADMIN, "write a table's tuples to an external store")
            if store not in self._store_names:
                raise build_unknown_name_error("store", store, self._store_names, " in the servlet's config")

    def _compile_rollup(self, principal: Principal, sql: str, period: float) -> CompiledRollup:
        if to_microseconds(period) < 1000:
            raise PermanentError(ErrorCode.BAD_REQUEST, f"period must be at least 0.001 seconds, not {period:g}")

        def get_lower_functions(table: Table) -> dict[str, Any] | None:
            if not table.is_revised or table.generator is None:
                return None
            functions: dict[str, Any] = table.generator.options["functions"]
            # It reads the lower roll-up's deltas, not its rows, so it cannot evaluate a row rule on the aggregates.
            rule = self._authorizer.get_row_filter(self._authorizer.authorize_select(principal, table.name))
            if rule and functions.keys() & set(rule.column_names):
                raise PermanentError(
                    ErrorCode.FORBIDDEN, f"{principal.name} may read {table.name} only by a rule on its aggregates"
                )
            return functions

        return compile_rollup(
            sql,
            to_microseconds(period),
            lambda table_name: self._authorizer.authorize_select(principal, table_name).table,
            get_lower_functions,
            self._selection_compiler,
        )

    def _compile_query(self, principal: Principal, sql: str) -> tuple[ContinuousQuery, AuthorizedTable]:
        query = self._selection_compiler.compile_continuous_query(
            sql, None, lambda table_name: self._authorizer.authorize_select(principal, table_name).table
        )
        if query.metadata:
            raise PermanentError(
                ErrorCode.UNSUPPORTED_SQL, f"an archiver or a watch cannot use {query.metadata[0].name}"
            )
        return query, self._authorizer.authorize_select(principal, query.table.name)

    def _build_definition(
        self,
        principal: Principal,
        republisher_type: str,
        name: str,
        sql: str,
        options: dict[str, Any],
        source: AuthorizedTable,
    ) -> RepublisherDefinition:
        log = source.log
        log.sync()
        return RepublisherDefinition(
            id=secrets.randbits(61) + MIN_REPUBLISHER_ID,
            type=republisher_type,
            name=name,
            sql=sql,
            options=options,
            source=source.table.name,
            source_id=log.table.id,
            start_record=log.end,
            owner=principal.name,
            groups=sorted(principal.groups),
            roles=sorted(principal.roles),
            site=self.site,
            created_at=self._clock.now(),
        )


def _check_archiver(request: OpenArchiverRequest, query: ContinuousQuery, authorized_table: AuthorizedTable) -> None:
    table = authorized_table.log.table
    column_count = len(authorized_table.table.published_columns)
    selects_all_columns = parse_select(query.text, None).is_star and len(query.projection.schema) == column_count
    if authorized_table.table.name != table.name or not selects_all_columns:
        raise PermanentError(
            ErrorCode.UNSUPPORTED_SQL, "an archiver must select all columns: SELECT * FROM table [WHERE ...]"
        )
    if layout.LATEST in (request.kind, request.query) and layout.LATEST not in layout.get_table_kinds(table):
        raise PermanentError(ErrorCode.NO_PRIMARY_KEY, f"{table.name} has no primary key, and so no latest tuples")
    if request.interval is not None and request.query == "continuous":
        raise PermanentError(ErrorCode.BAD_REQUEST, "interval requires query to be history or latest, not continuous")
    if request.kind == STREAM and request.store is not None:
        raise PermanentError(
            ErrorCode.BAD_REQUEST, "an archiver of kind stream stores no tuples, so store must not be set"
        )


def _build_event_columns(query: ContinuousQuery, source: Table) -> tuple[Column, ...]:
    """Return the columns of a watch's table: the key, the event, and the other selected columns."""
    selects = parse_select(query.text, None).selects
    if not all(isinstance(expression, exp.Column | exp.Star) for expression in selects):
        raise PermanentError(ErrorCode.UNSUPPORTED_SQL, "a watch can select only * or column names")
    has_star = any(expression.is_star for expression in selects)
    selected_names = {column.name for column in (source.columns if has_star else selects)} - {*source.key}
    if EVENT in map(str.lower, [*source.key, *selected_names]):
        raise PermanentError(
            ErrorCode.BAD_DEFINITION, f"column name {EVENT} is reserved in a watch's table; do not select it"
        )
    value_columns = (replace(column, is_required=False) for column in source.columns if column.name in selected_names)
    return (*map(source.get_column, source.key), Column(EVENT, "TEXT"), *value_columns)


def _build_output_table(
    definition: RepublisherDefinition, columns: tuple[Column, ...], key: tuple[str, ...], retention: float | None
) -> Table:
    check_columns(columns)
    return Table(
        definition.name,
        columns,
        key,
        len(columns),
        retention,
        owner=definition.owner,
        generator_type=definition.type,
        republishers=(definition,),
    )
