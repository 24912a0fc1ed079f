"""The batch views, which store small inserts and agents' lines from the event loop."""

from collections.abc import Mapping
from functools import lru_cache, partial

import msgspec

from rgma.codec import wire
from rgma.errors import RGMAError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.common.settings import KIB
from rgma_servlet.http import decoding, encoding
from rgma_servlet.http.batch_server import BatchView, BatchViewFactory
from rgma_servlet.http.messages import Request, Response
from rgma_servlet.http.routes import agents
from rgma_servlet.ingest.agents.line_syntax import AUTO_PRECISION, PRECISIONS
from rgma_servlet.ingest.agents.small_writes import LineBatch, SmallLineWriter
from rgma_servlet.ingest.builder import IngestServices
from rgma_servlet.ingest.group_commit import OutcomeCallback
from rgma_servlet.ingest.insert_plans import InsertPlan, InsertPlanner
from rgma_servlet.ingest.packed_inserts import MAX_LOOP_BODY_BYTES, PackedInsertService
from rgma_servlet.ingest.small_inserts import SmallInsertService

# Vectors between these sizes can take either service. Rows are cheaper to read from the log, but not to validate.
_MIN_PACKED_BYTES = 4 * KIB
_MAX_ROW_BYTES = 16 * KIB
_NO_CONTENT = Response(204, agents.INFLUXDB_HEADERS)


class _InsertView(msgspec.Struct):
    planner: InsertPlanner
    row_service: SmallInsertService
    packed_service: PackedInsertService
    principal: Principal
    producer_id: str | None
    table_name: str
    media_type: str
    response_type: str
    plan: InsertPlan | None = None

    def start_batch(self) -> None:
        if not (self.plan and self.planner.renew_plan(self.plan)):
            self.plan = self.planner.find_plan(self.principal, self.producer_id, self.table_name)

    def try_start_now(self, request: Request, body: bytes, on_outcome: OutcomeCallback) -> bool:
        if self.plan is None:
            return False
        try:
            options = decoding.parse_insert_options(request, body)
            may_be_packed = len(body) >= _MIN_PACKED_BYTES and self.media_type == wire.MSGPACK
            if may_be_packed and self.packed_service.try_submit(self.plan, options, on_outcome):
                return True
            if len(body) > _MAX_ROW_BYTES:
                request.was_batched = True  # `try_start` would only decode it again.
                return False
            tuples = decoding.decode_tuples(self.media_type, body, True)
        except RGMAError:
            return False
        return self.row_service.try_insert(self.plan, tuples, options, on_outcome)

    async def try_start(self, request: Request, body: bytes, on_outcome: OutcomeCallback) -> bool:
        if len(body) > (MAX_LOOP_BODY_BYTES if self.media_type == wire.MSGPACK else _MAX_ROW_BYTES):
            return False
        plans = await self.planner.ensure_plans(self.principal, self.producer_id, [self.table_name])
        self.plan = plans[self.table_name] if plans else None
        return self.try_start_now(request, body, on_outcome)

    def get_response(self, tuple_count: int) -> Response:
        return _build_success_response(self.response_type, tuple_count)


class _LineView(msgspec.Struct):
    writer: SmallLineWriter
    batch: LineBatch

    def start_batch(self) -> None:
        self.batch = self.writer.start_batch(self.batch.principal, self.batch.precision)

    def try_start_now(self, request: Request, body: bytes, on_outcome: OutcomeCallback) -> bool:
        return self.writer.try_write_now(self.batch, body, on_outcome)

    async def try_start(self, request: Request, body: bytes, on_outcome: OutcomeCallback) -> bool:
        return await self.writer.try_write(self.batch.principal, self.batch.precision, body, on_outcome)

    def get_response(self, tuple_count: int) -> Response:
        return _NO_CONTENT


def build_view_factories(ingest: IngestServices) -> dict[str, BatchViewFactory]:
    """Return the factories by the rule of their POST route."""

    def build_insert_view(
        principal: Principal, request: Request, path_arguments: Mapping[str, str]
    ) -> BatchView | None:
        if (media_type := decoding.get_media_type(request)) == wire.ARROW:
            return None
        return _InsertView(
            ingest.insert_planner,
            ingest.small_insert_service,
            ingest.packed_insert_service,
            principal,
            path_arguments.get("producer"),
            path_arguments["table"],
            media_type,
            encoding.negotiate_content_type(request),
        )

    def build_line_view(
        default_precision: str, principal: Principal, request: Request, _path_arguments: Mapping[str, str]
    ) -> BatchView | None:
        arguments = request.target.arguments
        precision = arguments.get("precision") or default_precision
        is_valid = precision in PRECISIONS and arguments.get("accept_partial", "true") in ("true", "false")
        writer = ingest.small_line_writer
        return _LineView(writer, writer.start_batch(principal, precision)) if is_valid else None

    return {
        "/v1/tables/<table>/tuples": build_insert_view,
        "/v1/producers/<producer>/tables/<table>/tuples": build_insert_view,
        "/write": partial(build_line_view, "ns"),
        "/api/v2/write": partial(build_line_view, "ns"),
        "/api/v3/write_lp": partial(build_line_view, AUTO_PRECISION),
    }


@lru_cache(maxsize=256)
def _build_success_response(response_type: str, stored_count: int) -> Response:
    return encoding.build_response(response_type, {"stored": stored_count, "rejected": []})
