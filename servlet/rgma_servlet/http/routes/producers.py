"""Routes for producers and inserts."""

from functools import partial
from typing import Any

from rgma.codec import wire
from rgma_servlet.api_types import ChangeProducerRequest, DeclareTableRequest, OpenProducerRequest
from rgma_servlet.auth.principal import ADMIN
from rgma_servlet.common.worker_processes import WorkerProcessPool
from rgma_servlet.http import decoding
from rgma_servlet.http.messages import Response
from rgma_servlet.http.routing import ApiBlueprint, Call
from rgma_servlet.http.workers import Pool
from rgma_servlet.ingest.cleanups import CleanupService
from rgma_servlet.ingest.imports import ImportService
from rgma_servlet.ingest.insert_plans import InsertPlan, InsertPlanner
from rgma_servlet.ingest.inserts import InsertOptions, InsertResult, InsertService
from rgma_servlet.ingest.packed_inserts import PackedInsertService
from rgma_servlet.ingest.producers import ProducerService
from rgma_servlet.sql.ddl_parser import parse_positive_duration

_DECLARATION_PATH = "/producers/<producer>/tables/<table>"


def build_insert_routes(
    insert_service: InsertService,
    planner: InsertPlanner,
    packed_service: PackedInsertService,
    import_service: ImportService,
    process_pool: WorkerProcessPool,
) -> ApiBlueprint:
    blueprint = ApiBlueprint("inserts", pool=Pool.INSERTS)
    route = blueprint.define_route

    @route("POST", "/tables/<table>/tuples", "Tuples", "Outcome")
    @route("POST", f"{_DECLARATION_PATH}/tuples", "Tuples", "Outcome")
    async def insert_tuples(call: Call, table: str, producer: str | None = None) -> object:
        """Store a vector. If the path names no producer, the token's implicit `full` producer is used."""
        options = decoding.parse_insert_options(call.request, call.body)
        may_be_packed = decoding.get_media_type(call.request) == wire.MSGPACK
        plans = await planner.ensure_plans(call.principal, producer, [table]) if may_be_packed else None
        plan = plans[table] if plans else None
        return await call.run_blocking(partial(insert_vector, call, table, producer, options, plan))

    def insert_vector(
        call: Call, table: str, producer: str | None, options: InsertOptions, plan: InsertPlan | None
    ) -> Response:
        media_type = decoding.get_media_type(call.request)
        if plan and (row_count := packed_service.try_insert(plan, options)):
            result = InsertResult(row_count, [])
        elif columns := decoding.try_decode_columns(media_type, call.body):
            result = insert_service.insert(call.principal, producer, table, columns, options)
        else:
            with process_pool.reserve_executor(len(call.body)) as execute:
                tuples = execute(decoding.decode_pinned_tuples, media_type, call.body)
                result = insert_service.insert(call.principal, producer, table, tuples, options)
        return call.build_response(_describe_result(result))

    @route("POST", "/producers/<producer>/statements", "Statements", "Outcome")
    def insert_sql(call: Call, producer: str) -> object:
        """Store the rows of INSERT statements."""
        options = decoding.parse_insert_options(call.request, call.body)
        media_type = decoding.get_media_type(call.request)
        with process_pool.reserve_executor(len(call.body)) as execute:
            statements = execute(decoding.decode_statements, media_type, call.body, options.skips_invalid_rows)
            return _describe_result(insert_service.insert_sql(call.principal, producer, statements, options))

    @route("POST", "/tables/<table>/import", "Tuples", needs_current_catalog=True)
    def import_rows(call: Call, table: str) -> object:
        """Import exported tuples, as Arrow, into history.

        They are retained indefinitely, or for `?keep_for=` from now.
        """
        keep_for = call.request.target.arguments.get("keep_for")
        retention_seconds = None if keep_for is None else parse_positive_duration(keep_for, "keep_for")
        tuples = decoding.decode_tuples(decoding.get_media_type(call.request), call.body)
        tuple_count = import_service.import_tuples(call.principal, table, tuples, retention_seconds, call.is_from_site)
        return {"imported": tuple_count}

    return blueprint


def build_producer_routes(producer_service: ProducerService, cleanup_service: CleanupService) -> ApiBlueprint:
    blueprint = ApiBlueprint("producers")
    route = blueprint.define_route

    @route("PUT", "/producers/<producer>", OpenProducerRequest, "Producer")
    def open_producer(call: Call, request: OpenProducerRequest, producer: str) -> object:
        """Open a producer.

        The path has 16 random hexadecimal digits, and the response has the `id` for later requests.
        """
        return producer_service.describe_producer(producer_service.open_producer(call.principal, producer, request))

    @route("PATCH", "/producers/<producer>", ChangeProducerRequest, "Producer")
    async def change_producer(call: Call, request: ChangeProducerRequest, producer: str) -> object:
        """Record a heartbeat. The fields can also disconnect or close the producer, or set its termination interval."""
        return producer_service.describe_producer(
            producer_service.try_record_heartbeat(call.principal, producer, request)
            or await call.run_blocking(partial(producer_service.update_producer, call.principal, producer, request))
        )

    @route("PUT", _DECLARATION_PATH, DeclareTableRequest, "Producer")
    def declare_table(call: Call, request: DeclareTableRequest, producer: str, table: str) -> object:
        """Declare a table, replacing the producer's earlier declaration of it."""
        return producer_service.describe_producer(
            producer_service.declare_table(call.principal, producer, table, request)
        )

    @route("DELETE", _DECLARATION_PATH, response_schema="Producer")
    def undeclare_table(call: Call, producer: str, table: str) -> object:
        """Undeclare a table. Its tuples and its clean-up predicate remain."""
        return producer_service.describe_producer(producer_service.undeclare_table(call.principal, producer, table))

    @route("POST", f"{_DECLARATION_PATH}/clean")
    def run_cleanup(call: Call, producer: str, table: str) -> object:
        """Apply the clean-up predicate now. `removed` is the number of deleted tuples."""
        producer_service.record_heartbeat(call.principal, producer)
        return {"removed": cleanup_service.run_cleanup(call.principal, producer, table)}

    @route("DELETE", f"{_DECLARATION_PATH}/cleanup", role=ADMIN)
    def cancel_cleanup(call: Call, producer: str, table: str) -> None:
        """Cancel a clean-up predicate."""
        cleanup_service.cancel_cleanup(call.principal, producer, table)

    return blueprint


def _describe_result(result: InsertResult) -> dict[str, Any]:
    return {"stored": result.stored_count, "rejected": [error.to_wire() for error in result.rejected]}
