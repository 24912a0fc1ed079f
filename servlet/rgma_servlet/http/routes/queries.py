"""Routes for SQL statements and queries."""

from functools import partial

from rgma_servlet.api_types import QueryRequest, SqlRequest
from rgma_servlet.common.counters import Counters
from rgma_servlet.http import decoding, encoding
from rgma_servlet.http.messages import Response
from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.http.workers import Pool
from rgma_servlet.query.results import ResultService
from rgma_servlet.query.service import QueryService
from rgma_servlet.statements.dispatcher import StatementDispatcher
from rgma_servlet.statements.explain import ExplainService, is_explain
from rgma_servlet.streaming.reader import ReadContext
from rgma_servlet.streaming.service import StreamService


def build_routes(
    dispatcher: StatementDispatcher,
    query_service: QueryService,
    result_service: ResultService,
    explain_service: ExplainService,
    stream_service: StreamService,
    counters: Counters,
) -> ApiBlueprint:
    blueprint = ApiBlueprint("queries", pool=Pool.QUERIES)
    route = blueprint.define_route

    @route("POST", "/sql", SqlRequest, "Frame", needs_current_catalog=True)
    def execute_statement(call: Call, request: SqlRequest) -> object:
        """Run one SQL statement. A SELECT is a history query. With `key`, a retry does not run the statement again."""
        counters.queries.labels("statement").inc()
        frames = dispatcher.execute_statement(call.principal, request)
        history_query = QueryRequest("history", request.sql, request.params)
        get_schema = partial(query_service.get_result_schema, call.principal, history_query)
        return encoding.build_stream_response(
            call.response_type, frames, call.check_token, request.first_frame_only, get_schema
        )

    @route("POST", "/query", QueryRequest, "Frame", needs_current_catalog=True)
    async def run_query(call: Call, request: QueryRequest) -> object:
        """Run a query. The last frame of a latest or history result has `end`; a continuous query has no last frame."""
        counters.queries.labels(request.type).inc()
        if request.type != "continuous" or is_explain(request.sql):
            return await call.run_blocking(partial(run_one_time_query, call, request))
        context = ReadContext(call.principal, call.check_token, encoding.FRAME_ENCODERS[call.response_type])
        frames = stream_service.stream_query(context, request, call.request.connection.send_chunk)
        return await encoding.build_continuous_response(call.response_type, frames, request.first_frame_only)

    def run_one_time_query(call: Call, request: QueryRequest) -> Response:
        principal = call.principal
        frames = explain_service.explain_query(principal, request) or query_service.execute_query(principal, request)
        get_schema = partial(query_service.get_result_schema, principal, request)
        return encoding.build_stream_response(
            call.response_type, frames, call.check_token, request.first_frame_only, get_schema
        )

    @route("GET", "/answers/<answer>", response_schema="Frame")
    def resume_result(call: Call, answer: str) -> object:
        """Resume reading a large result from `?row=`."""
        start_row = decoding.parse_integer(call.request.target.arguments.get("row"), "row") or 0
        frames = result_service.resume_result(call.principal, answer, start_row)
        return encoding.build_stream_response(call.response_type, frames, call.check_token)

    return blueprint
