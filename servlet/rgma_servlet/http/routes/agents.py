"""Routes for InfluxDB and Prometheus agents, with the paths and responses that those agents expect."""

from functools import partial
from urllib.parse import parse_qs

import flask

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma_servlet.common.counters import Counters
from rgma_servlet.common.worker_processes import WorkerProcessPool
from rgma_servlet.http import encoding
from rgma_servlet.http.messages import Response
from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.http.workers import Pool
from rgma_servlet.ingest.agents.line_protocol import parse_lines
from rgma_servlet.ingest.agents.line_syntax import AUTO_PRECISION
from rgma_servlet.ingest.agents.remote_write import parse_samples
from rgma_servlet.ingest.agents.sample_writes import SampleWriter
from rgma_servlet.ingest.agents.writer import AgentWriter, WriteResult

# InfluxDB clients select their protocol from these headers.
INFLUXDB_HEADERS = (("X-Influxdb-Version", "1.8.10"), ("X-Influxdb-Build", "R-GMA"))
_V1_PATHS, _V2_WRITE_PATH, _V3_WRITE_PATH = ("/write", "/query"), "/api/v2/write", "/api/v3/write_lp"
_V2_ERROR_CODES = {
    401: "unauthorized",
    403: "forbidden",
    413: "request too large",
    422: "unprocessable entity",
    500: "internal error",
    503: "unavailable",
}
INFLUXDB_PATHS = (*_V1_PATHS, _V2_WRITE_PATH, _V3_WRITE_PATH)


def build_routes(
    agent_writer: AgentWriter,
    sample_writer: SampleWriter,
    process_pool: WorkerProcessPool,
    counters: Counters,
    max_columns: int,
) -> ApiBlueprint:
    blueprint = ApiBlueprint("agents", url_prefix="", pool=Pool.INSERTS)
    route = blueprint.define_route

    async def store_lines(call: Call, default_precision: str = "ns", is_atomic: bool = False) -> WriteResult:
        precision = call.request.target.arguments.get("precision") or default_precision
        return await call.run_blocking(partial(parse_and_store_lines, call, precision, is_atomic))

    def parse_and_store_lines(call: Call, precision: str, is_atomic: bool) -> WriteResult:
        with process_pool.reserve_executor(len(call.body)) as execute:
            parsed = execute(parse_lines, call.body, precision, max_columns)
        return agent_writer.write_lines(call.principal, parsed, is_atomic)

    @route("POST", "/write", "Lines", "Nothing")
    async def write_lines(call: Call) -> object:
        """Store InfluxDB line protocol. Valid lines are stored even if others are rejected, with status 400."""
        return _build_response(await store_lines(call))

    @route("POST", _V2_WRITE_PATH, "Lines", "Nothing")
    async def write_lines_v2(call: Call) -> object:
        """Store InfluxDB line protocol. Valid lines are stored even if others are rejected, with status 422."""
        write_result = await store_lines(call)
        # InfluxDB 2 returns 400 for invalid syntax, which tells its clients that nothing was stored.
        has_only_syntax_errors = all(rejection.error.code == ErrorCode.BAD_ROW for rejection in write_result.rejections)
        if write_result.rejections and has_only_syntax_errors and not write_result.point_count:
            raise write_result.rejections[0].error
        return _build_response(write_result)

    @route("POST", _V3_WRITE_PATH, "Lines", "Nothing")
    async def write_lines_v3(call: Call) -> object:
        """Store InfluxDB line protocol.

        Valid lines are stored even if others are rejected, unless accept_partial=false.
        """
        accept_partial = call.request.target.arguments.get("accept_partial", "true").lower()
        if accept_partial not in ("true", "false"):
            raise PermanentError(
                ErrorCode.BAD_REQUEST, f"accept_partial must be true or false, not {accept_partial!r:.20}"
            )
        return _build_response(await store_lines(call, AUTO_PRECISION, is_atomic=accept_partial == "false"))

    @route("POST", "/query", "Form")
    def create_database(call: Call) -> object:
        """Accept and ignore the CREATE DATABASE statement that InfluxDB agents send at start-up."""
        (statement, *_) = parse_qs(call.body.decode(errors="replace")).get(
            "q", [call.request.target.arguments.get("q", "")]
        )
        if statement.upper().split()[:2] != ["CREATE", "DATABASE"]:
            raise PermanentError(ErrorCode.UNSUPPORTED_SQL, "InfluxQL is not supported; send SQL to /v1/query")
        return encoding.build_response(encoding.JSON, {"results": [{"statement_id": 0}]})

    @route("POST", "/api/v1/write", "Samples", "Nothing")
    async def write_samples(call: Call) -> object:
        """Store Prometheus remote write samples in `?table=` (default `prometheus`).

        `?table=*` uses a table per metric.
        """
        if "proto=io.prometheus.write.v2" in call.request.headers.get("content-type", ""):
            raise PermanentError(ErrorCode.UNSUPPORTED_FORMAT, "only version 1 of remote write is supported")
        table = call.request.target.arguments.get("table") or "prometheus"
        if table != "*":
            non_finite_count = await sample_writer.try_write(call.principal, table, call.body, call.run_blocking)
            if non_finite_count is not None:
                counters.null_samples.inc(non_finite_count)
                return Response(204, INFLUXDB_HEADERS)
        return _build_response(await call.run_blocking(partial(parse_and_store_samples, call, table)))

    def parse_and_store_samples(call: Call, table: str) -> WriteResult:
        with process_pool.reserve_executor(len(call.body)) as execute:
            parsed, non_finite_count = execute(parse_samples, call.body, None if table == "*" else table, max_columns)
        write_result = agent_writer.write_points(call.principal, parsed, call.body)
        counters.null_samples.inc(non_finite_count)
        return write_result

    return blueprint


def build_ping_routes() -> flask.Blueprint:
    blueprint = flask.Blueprint("ping", __name__)

    @blueprint.get("/ping")
    def answer_ping() -> flask.Response:
        return flask.Response(status=204, headers=INFLUXDB_HEADERS)

    return blueprint


def build_influxdb_error(path: str, error: RGMAError) -> Response:
    """Return the response for `error`, in the format of the InfluxDB version that serves `path`."""
    status = 422 if path == _V2_WRITE_PATH and error.code == ErrorCode.PARTIAL_WRITE else error.http_status
    code, message = _V2_ERROR_CODES.get(status, "invalid"), error.to_wire()["message"]
    content = {"code": code, "message": message} if path == _V2_WRITE_PATH else {"error": message}
    return encoding.build_status_response(encoding.JSON, content, status)


def _build_response(write_result: WriteResult) -> Response:
    if not write_result.rejections:
        return Response(204, INFLUXDB_HEADERS)
    errors = [rejection.error for rejection in write_result.rejections]
    # Telegraf resends a batch after 403, which blocks its later points. Return 403 only if no point was stored.
    forbidden_errors = [error for error in errors if error.code == ErrorCode.FORBIDDEN]
    if forbidden_errors and not write_result.point_count:
        raise forbidden_errors[0]
    dropped_count = sum(rejection.point_count for rejection in write_result.rejections)
    raise PermanentError(ErrorCode.PARTIAL_WRITE, f"partial write: {errors[0]} dropped={dropped_count}")
