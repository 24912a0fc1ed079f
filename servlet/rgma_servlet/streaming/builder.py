"""Builds the services that run continuous queries."""

from contextlib import closing
from typing import NamedTuple

from rgma_servlet.common.build_context import BuildContext, JobSpec
from rgma_servlet.grid.builder import GridServices
from rgma_servlet.query.builder import QueryServices
from rgma_servlet.registry.registry_tables import Registry
from rgma_servlet.schema.builder import TableServices
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.builder import StoreServices
from rgma_servlet.streaming.consumers import ConsumerService
from rgma_servlet.streaming.dispatcher import StreamDispatcher
from rgma_servlet.streaming.distributed.coordinator import StreamCoordinator
from rgma_servlet.streaming.distributed.proxy_consumers import ProxyConsumerCollector
from rgma_servlet.streaming.distributed.reader import DistributedStreamReader
from rgma_servlet.streaming.local_reader import LocalStreamReader
from rgma_servlet.streaming.plans import StreamPlanner
from rgma_servlet.streaming.scan import LogScanner
from rgma_servlet.streaming.service import StreamService
from rgma_servlet.streaming.snapshots import SnapshotWriter
from rgma_servlet.streaming.start_positions import StartPositionResolver
from rgma_servlet.streaming.stream_limiter import StreamLimiter
from rgma_servlet.streaming.superseded_rows import SupersededRowFinder
from rgma_servlet.streaming.thread_pools import StreamThreadPools


class StreamingServices(NamedTuple):
    consumer_service: ConsumerService
    stream_service: StreamService
    stream_limiter: StreamLimiter
    stream_coordinator: StreamCoordinator
    jobs: list[JobSpec]


def build_streaming_services(
    context: BuildContext,
    site_id: str,
    tracker: SessionTracker,
    storage: StoreServices,
    tables: TableServices,
    registry: Registry,
    grid: GridServices,
    queries: QueryServices,
) -> StreamingServices:
    settings, clock, store, applier = context.settings, context.clock, storage.store, storage.applier
    schema, authorizer, peers, coverage = tables.schema, tables.authorizer, grid.peers, grid.coverage
    result_service, result_files = queries.result_service, queries.result_files
    snapshot_writer = SnapshotWriter(queries.mediator, queries.scatter_gather, result_service, applier, store, clock)
    start_resolver = StartPositionResolver(peers, coverage, snapshot_writer, registry, applier, store)
    superseded_row_finder = SupersededRowFinder(peers, coverage, queries.scatter_gather, authorizer, store)
    pools = context.exit_stack.enter_context(closing(StreamThreadPools()))
    dispatcher = StreamDispatcher(LogScanner(applier, store, queries.delete_filter, superseded_row_finder), pools)
    planner = StreamPlanner(tracker, schema, authorizer, tables.selection_compiler)
    consumer_service = ConsumerService(
        site_id,
        tracker,
        schema,
        authorizer,
        tables.selection_compiler,
        start_resolver,
        planner,
        dispatcher.wake_consumer,
        settings.max_consumers,
        clock,
    )
    limiter = StreamLimiter(schema, settings.max_streams)
    local_reader = LocalStreamReader(site_id, consumer_service, planner, dispatcher, limiter, result_service, pools)
    stream_coordinator = StreamCoordinator(peers, coverage, planner, tracker, pools.opens)
    context.exit_stack.callback(stream_coordinator.close)
    distributed_reader = DistributedStreamReader(
        peers, stream_coordinator, consumer_service, planner, local_reader, pools
    )
    stream_service = StreamService(
        peers, queries.mediator, consumer_service, planner, limiter, local_reader, distributed_reader, pools
    )
    jobs = [
        JobSpec("answers", 30, lambda: result_files.remove_expired(consumer_service.get_snapshots_in_use())),
        JobSpec("relays", 0.5, stream_coordinator.reconcile_readers),
        JobSpec("stand-ins", 5, ProxyConsumerCollector(peers, tracker).drop_orphans),
    ]
    return StreamingServices(consumer_service, stream_service, limiter, stream_coordinator, jobs)
