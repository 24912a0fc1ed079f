"""Builds the services that run SQL statements."""

from typing import NamedTuple

from rgma_servlet.common.build_context import BuildContext
from rgma_servlet.grid.builder import GridServices
from rgma_servlet.ingest.builder import IngestServices
from rgma_servlet.query.builder import QueryServices
from rgma_servlet.republishers.builder import RepublisherServices
from rgma_servlet.schema.builder import TableServices
from rgma_servlet.statements.delete.distributed import DeletePlanner, DistributedDeleteExecutor
from rgma_servlet.statements.delete.local import LocalDeleteExecutor
from rgma_servlet.statements.delete.service import DeleteService
from rgma_servlet.statements.dispatcher import StatementDispatcher
from rgma_servlet.statements.explain import ExplainService
from rgma_servlet.store.builder import StoreServices
from rgma_servlet.streaming.builder import StreamingServices


class StatementServices(NamedTuple):
    dispatcher: StatementDispatcher
    local_delete_executor: LocalDeleteExecutor
    explain_service: ExplainService


def build_statement_services(
    context: BuildContext,
    storage: StoreServices,
    tables: TableServices,
    grid: GridServices,
    queries: QueryServices,
    streaming: StreamingServices,
    republishers: RepublisherServices,
    ingest: IngestServices,
) -> StatementServices:
    explain_service = ExplainService(
        grid.peers, grid.coverage, queries.compiler, queries.distributed_executor, streaming.consumer_service
    )
    local_delete_executor = LocalDeleteExecutor(
        tables.authorizer,
        tables.selection_compiler,
        queries.source_resolver,
        republishers.supervisor,
        storage.log_writer,
        storage.applier,
        storage.store,
        queries.delete_filter,
    )
    planner = DeletePlanner(grid.peers, grid.coverage, tables.schema, tables.authorizer, tables.selection_compiler)
    distributed_delete_executor = DistributedDeleteExecutor(
        planner, grid.peers, queries.mediator, local_delete_executor, queries.distributed_executor
    )
    delete_service = DeleteService(grid.peers, local_delete_executor, distributed_delete_executor, context.clock)
    dispatcher = StatementDispatcher(
        tables.authorizer, tables.ddl, ingest.insert_service, delete_service, queries.query_service, explain_service
    )
    return StatementServices(dispatcher, local_delete_executor, explain_service)
