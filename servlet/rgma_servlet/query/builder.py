"""Builds the services that run latest and history queries."""

from typing import NamedTuple

from rgma_servlet.common.build_context import BuildContext
from rgma_servlet.grid.builder import GridServices
from rgma_servlet.query.compiler import QueryCompiler
from rgma_servlet.query.delete_filter import DeleteFilter
from rgma_servlet.query.distributed.executor import DistributedQueryExecutor
from rgma_servlet.query.distributed.fragment_service import FragmentService
from rgma_servlet.query.distributed.mediator import Mediator
from rgma_servlet.query.distributed.scatter_gather import ScatterGather
from rgma_servlet.query.local_executor import LocalQueryExecutor
from rgma_servlet.query.local_fragment import FragmentExecutor
from rgma_servlet.query.producer_warnings import ProducerWarnings
from rgma_servlet.query.result_files import ResultFiles
from rgma_servlet.query.results import ResultService
from rgma_servlet.query.service import QueryService
from rgma_servlet.query.site_state import SiteStateService
from rgma_servlet.query.sources import SourceResolver
from rgma_servlet.query.store_queries import StoreQueries
from rgma_servlet.registry.registry_tables import Registry
from rgma_servlet.schema.builder import TableServices
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.builder import StoreServices


class QueryServices(NamedTuple):
    query_service: QueryService
    result_service: ResultService
    site_state_service: SiteStateService
    fragment_service: FragmentService
    fragment_executor: FragmentExecutor
    compiler: QueryCompiler
    distributed_executor: DistributedQueryExecutor
    mediator: Mediator
    scatter_gather: ScatterGather
    source_resolver: SourceResolver
    delete_filter: DeleteFilter
    result_files: ResultFiles


def build_query_services(
    context: BuildContext,
    result_files: ResultFiles,
    tracker: SessionTracker,
    storage: StoreServices,
    tables: TableServices,
    registry: Registry,
    grid: GridServices,
) -> QueryServices:
    clock, store, applier = context.clock, storage.store, storage.applier
    authorizer, selection_compiler = tables.authorizer, tables.selection_compiler
    delete_filter = DeleteFilter(applier, store, selection_compiler)
    source_resolver = SourceResolver(applier, store, delete_filter, clock)
    compiler = QueryCompiler(tables.schema, authorizer, selection_compiler, store, clock)
    producer_warnings = ProducerWarnings(tracker, authorizer)
    result_service = ResultService(authorizer, result_files)
    store_queries = StoreQueries(store)
    local_executor = LocalQueryExecutor(compiler, source_resolver, producer_warnings, registry, store, store_queries)

    site_state_service = SiteStateService(authorizer, source_resolver, tracker, applier, store)
    fragment_executor = FragmentExecutor(
        authorizer, compiler, selection_compiler, source_resolver, producer_warnings, registry, store_queries
    )
    mediator = Mediator(grid.peers, grid.coverage, site_state_service, authorizer)
    scatter_gather = ScatterGather(grid.peers, fragment_executor, compiler, source_resolver, authorizer)
    distributed_executor = DistributedQueryExecutor(compiler, mediator, scatter_gather, store)

    max_queries = context.settings.max_queries
    return QueryServices(
        QueryService(compiler, mediator, local_executor, distributed_executor, result_service, max_queries),
        result_service,
        site_state_service,
        FragmentService(fragment_executor, authorizer, compiler, result_service, store, max_queries),
        fragment_executor,
        compiler,
        distributed_executor,
        mediator,
        scatter_gather,
        source_resolver,
        delete_filter,
        result_files,
    )
