"""Dispatches a SQL statement to the service that executes it."""

import logging
from collections.abc import Iterator

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.api_types import QueryRequest, SqlRequest
from rgma_servlet.auth.principal import Principal
from rgma_servlet.catalog import StatementKey
from rgma_servlet.ingest.inserts import InsertOptions, InsertService
from rgma_servlet.query.frames import Frame, create_single_frame_result
from rgma_servlet.query.service import QueryService
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.schema.ddl import DdlService
from rgma_servlet.sql.ddl_parser import Delete, Describe, ShowTables, parse_ddl
from rgma_servlet.sql.grant_parser import ShowGrants, parse_access_statement
from rgma_servlet.sql.insert_parser import is_insert, parse_inserts
from rgma_servlet.statements import show
from rgma_servlet.statements.delete.service import DeleteService
from rgma_servlet.statements.explain import ExplainService

log = logging.getLogger(__name__)


class StatementDispatcher:
    def __init__(
        self,
        authorizer: Authorizer,
        ddl: DdlService,
        insert_service: InsertService,
        delete_service: DeleteService,
        query_service: QueryService,
        explain_service: ExplainService,
    ) -> None:
        self._delete_service = delete_service
        self._explain_service = explain_service
        self._authorizer = authorizer
        self._ddl = ddl
        self._insert_service = insert_service
        self._query_service = query_service

    def execute_statement(self, principal: Principal, request: SqlRequest) -> Iterator[Frame | None]:
        """Execute one statement of any type, and return the frames of its result. A SELECT runs as a history query."""
        query_request = QueryRequest("history", request.sql, request.params)
        if plan := self._explain_service.explain_query(principal, query_request):
            return plan
        if is_insert(request.sql):
            return create_single_frame_result(self._execute_insert(principal, request), [])
        statement = parse_access_statement(request.sql) or parse_ddl(request.sql)
        if statement is None:
            return self._query_service.execute_query(principal, query_request)
        if isinstance(statement, Delete):
            deleted_count, warnings = self._delete_service.execute_delete(principal, request)
            return create_single_frame_result(pa.record_batch({"deleted": [deleted_count]}), warnings)
        if request.params:
            raise PermanentError(ErrorCode.BAD_PARAMS, "only SELECT, INSERT and DELETE take params")
        match statement:
            case ShowTables():
                rows = show.list_tables(self._authorizer, principal)
            case ShowGrants():
                rows = show.list_grants(self._authorizer, principal)
            case Describe():
                rows = show.list_columns(self._authorizer, principal, statement.name)
            case _:
                key = StatementKey(ascii([principal.name, request.key]), xxh3_128_hexdigest(request.sql.encode()))
                if self._ddl.execute_statement(principal, statement, key if request.key else None):
                    log.info("%s ran %.2000r", principal.name, request.sql)
                rows = pa.record_batch({})
        return create_single_frame_result(rows, [])

    def _execute_insert(self, principal: Principal, request: SqlRequest) -> pa.RecordBatch:
        if isinstance(request.params, dict):
            raise PermanentError(ErrorCode.BAD_PARAMS, "INSERT takes a list of params, one for each ?")
        insert_options = InsertOptions(wire.pack([request.sql, request.params]), request.key)
        statements = parse_inserts([request.sql], request.params or ())
        outcome = self._insert_service.insert_sql(principal, None, statements, insert_options)
        return pa.record_batch({"stored": [outcome.stored_count]})
