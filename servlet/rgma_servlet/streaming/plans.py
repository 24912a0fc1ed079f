"""Caches each consumer's compiled query and row rule, so that the event loop finds them without compiling anything."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import pyarrow as pa

from rgma.cursor import Cursor
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.model.tables import Column, Table
from rgma_servlet.query.frames import Frame
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.instances import Consumer, Instance
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.sql.selection import Condition, ContinuousQuery, SelectionCompiler
from rgma_servlet.wal.table_log import TableLog

_MAX_CACHED_AUTHORIZATIONS = 50_000
_MAX_CACHED_SCHEMAS, _MAX_CACHED_EMPTY_FRAMES = 256, 16

# Takes the frame's cursor, and whether the log has more records.
type EmptyFrameFactory = Callable[[Cursor, bool], Frame]


class StreamPlan(NamedTuple):
    """What a principal's reads of one consumer evaluate. It is valid until the schema or a grant changes."""

    log: TableLog
    query: ContinuousQuery
    rule: Condition | None
    permission_hash: str
    # Idle streams with the same columns share the frame, and thus its encoding.
    get_empty_frame: EmptyFrameFactory


class _Authorization(NamedTuple):
    schema_version: int
    authorized_table: AuthorizedTable
    rule: Condition | None


class _QueryKey(NamedTuple):
    log: TableLog
    source: str
    columns: tuple[Column, ...]
    sql: str


class _CompiledQuery(NamedTuple):
    key: _QueryKey
    query: ContinuousQuery
    get_empty_frame: EmptyFrameFactory


class StreamPlanner:
    def __init__(
        self,
        tracker: SessionTracker,
        schema: SchemaManager,
        authorizer: Authorizer,
        selection_compiler: SelectionCompiler,
    ) -> None:
        self._tracker = tracker
        self._schema = schema
        self._authorizer = authorizer
        self._selection_compiler = selection_compiler
        # By principal, and the name of the table or view.
        self._authorizations: dict[tuple[Principal, str], _Authorization] = {}
        self._queries_by_consumer: dict[str, _CompiledQuery] = {}
        # Consumers of the same query get the same compiled object, which lets them share frames.
        self._shared_queries = WeakValueDictionary[_QueryKey, ContinuousQuery]()
        self._get_empty_frame_factory = lru_cache(maxsize=_MAX_CACHED_SCHEMAS)(_create_empty_frame_factory)
        tracker.add_listener(self._on_instance_change)

    def get_log(self, consumer: Consumer) -> TableLog:
        if log := self._schema.get_log(consumer.table_id):
            return log
        raise PermanentError(ErrorCode.UNKNOWN_TABLE, "the table of this continuous query has been dropped")

    def find_plan(self, principal: Principal, consumer: Consumer) -> StreamPlan | None:
        """Return the cached plan if it is still valid. It does not block."""
        authorization = self._authorizations.get((principal, consumer.source))
        compiled = self._queries_by_consumer.get(consumer.id)
        if not (authorization and compiled) or authorization.schema_version != self._schema.version:
            return None
        if compiled.key != _build_query_key(authorization, consumer) or compiled.key.log.table.id != consumer.table_id:
            return None
        return _build_plan(authorization, compiled)

    def share_query(self, log: TableLog, query: ContinuousQuery) -> None:
        """Let `get_plan` use `query`, for as long as it is referenced, instead of compiling its text again."""
        self._shared_queries.setdefault(_QueryKey(log, query.table.name, query.table.columns, query.text), query)

    def get_plan(self, principal: Principal, consumer: Consumer) -> StreamPlan:
        """Return the plan, compiling it if necessary. Raises `PermanentError` if `principal` cannot read the source."""
        if plan := self.find_plan(principal, consumer):
            return plan
        log, authorization = self.get_log(consumer), self._authorize_select(principal, consumer.source)
        if authorization.authorized_table.log is not log:
            raise PermanentError(ErrorCode.UNKNOWN_TABLE, "the view of this continuous query has been dropped")
        key = _build_query_key(authorization, consumer)
        if (query := self._shared_queries.get(key)) is None:
            table_at_open = Table(key.source, key.columns, (), 0)
            query = self._selection_compiler.compile_continuous_query(key.sql, None, lambda _: table_at_open)
            query = self._shared_queries.setdefault(key, query)
        compiled = _CompiledQuery(key, query, self._get_empty_frame_factory(query.projection.schema))
        self._queries_by_consumer[consumer.id] = compiled
        if consumer.id not in self._tracker.consumers:  # It was removed during the compilation.
            self._queries_by_consumer.pop(consumer.id, None)
        return _build_plan(authorization, compiled)

    def _authorize_select(self, principal: Principal, source: str) -> _Authorization:
        schema_version = self._schema.version
        authorized_table = self._authorizer.authorize_select(principal, source)
        if len(self._authorizations) >= _MAX_CACHED_AUTHORIZATIONS:
            self._authorizations.clear()
        authorization = _Authorization(
            schema_version, authorized_table, self._authorizer.get_row_filter(authorized_table)
        )
        self._authorizations[principal, source] = authorization
        return authorization

    def _on_instance_change(self, before: Instance | None, after: Instance | None) -> None:
        if isinstance(before, Consumer) and after is None:
            self._queries_by_consumer.pop(before.id, None)


def _build_query_key(authorization: _Authorization, consumer: Consumer) -> _QueryKey:
    log, table = authorization.authorized_table[:2]
    return _QueryKey(log, table.name, table.columns[: consumer.column_count], consumer.sql)


def _build_plan(authorization: _Authorization, compiled: _CompiledQuery) -> StreamPlan:
    permission_hash = authorization.authorized_table.permission_hash
    return StreamPlan(compiled.key.log, compiled.query, authorization.rule, permission_hash, compiled.get_empty_frame)


def _create_empty_frame_factory(schema: pa.Schema) -> EmptyFrameFactory:
    return lru_cache(maxsize=_MAX_CACHED_EMPTY_FRAMES)(partial(_create_frame, pa.RecordBatch.from_pylist([], schema)))


def _create_frame(rows: pa.RecordBatch, cursor: Cursor, has_more: bool) -> Frame:
    return Frame(rows, {"cursor": cursor.encode(), "more": has_more})
