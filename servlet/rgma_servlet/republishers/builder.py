"""Builds the services that run archivers, roll-ups and watches, and recovers the existing ones."""

from contextlib import closing
from functools import partial
from typing import NamedTuple

from rgma_servlet.common.build_context import BuildContext, JobSpec
from rgma_servlet.grid.builder import GridServices
from rgma_servlet.model.republishers import ARCHIVER, ROLLUP, RepublisherDefinition
from rgma_servlet.model.tables import build_unknown_name_error
from rgma_servlet.query.builder import QueryServices
from rgma_servlet.republishers.alarm_table import AlarmTable
from rgma_servlet.republishers.archive_purger import ArchivePurger
from rgma_servlet.republishers.archive_query import ArchiveQuery
from rgma_servlet.republishers.archiver import Archiver
from rgma_servlet.republishers.backfill import BackfillReader
from rgma_servlet.republishers.commands import RepublisherCommands
from rgma_servlet.republishers.completeness import CompletenessResolver
from rgma_servlet.republishers.definitions import DefinitionBuilder
from rgma_servlet.republishers.log_reader import LogReader
from rgma_servlet.republishers.log_shipping import LogShipper
from rgma_servlet.republishers.open_windows import OpenWindows
from rgma_servlet.republishers.publisher import RowPublisher
from rgma_servlet.republishers.remote_republishers import RemoteRepublishers
from rgma_servlet.republishers.remote_sources import RemoteLogSources
from rgma_servlet.republishers.request_forwarding import RequestForwarder
from rgma_servlet.republishers.rollup import RollupRunner
from rgma_servlet.republishers.runner import Runner
from rgma_servlet.republishers.sorted_runs import SortedRuns
from rgma_servlet.republishers.source_history import SourceHistory
from rgma_servlet.republishers.staged_deltas import StagedDeltas
from rgma_servlet.republishers.stored_tuples import StoredTupleReader
from rgma_servlet.republishers.stored_windows import StoredWindows
from rgma_servlet.republishers.supervisor import RepublisherSupervisor, RunnerFactory
from rgma_servlet.republishers.watch import Watch
from rgma_servlet.schema.builder import TableServices
from rgma_servlet.store.archive.embedded import EmbeddedArchiveTable
from rgma_servlet.store.archive.interface import ArchiveTable
from rgma_servlet.store.archive.postgres import PostgresStore
from rgma_servlet.store.builder import StoreServices
from rgma_servlet.streaming.builder import StreamingServices
from rgma_servlet.wal.table_log import TableLog


class RepublisherServices(NamedTuple):
    supervisor: RepublisherSupervisor
    commands: RepublisherCommands
    request_forwarder: RequestForwarder
    log_shipper: LogShipper
    jobs: list[JobSpec]


def build_republisher_services(
    context: BuildContext,
    site_id: str,
    storage: StoreServices,
    tables: TableServices,
    grid: GridServices,
    queries: QueryServices,
    streaming: StreamingServices,
) -> RepublisherServices:
    clock, schema, store, peers = context.clock, tables.schema, storage.store, grid.peers
    store_names = list(context.settings.stores)
    definition_builder = DefinitionBuilder(tables.authorizer, tables.selection_compiler, store_names, site_id, clock)
    create_runner = _build_runner_factory(context, definition_builder, storage, tables, grid, queries)
    supervisor = RepublisherSupervisor(schema, create_runner, queries.source_resolver, store, site_id, clock)
    context.exit_stack.callback(supervisor.close)
    commands = RepublisherCommands(schema, definition_builder, supervisor)
    request_forwarder = RequestForwarder(schema, supervisor, peers)
    create_reader = partial(LogReader, authorizer=tables.authorizer, delete_filter=queries.delete_filter)
    remote_republishers = RemoteRepublishers(schema, peers, grid.coverage, create_reader)
    log_shipper = LogShipper(remote_republishers, schema, definition_builder, streaming.stream_limiter, store)
    storage.log_retention.hold_providers += [supervisor.list_retention_holds, remote_republishers.list_retention_holds]
    jobs = [JobSpec("followers", 5, supervisor.submit_steps, supervisor.wakeup_event, min_delay=0.05)]
    return RepublisherServices(supervisor, commands, request_forwarder, log_shipper, jobs)


def _build_runner_factory(
    context: BuildContext,
    definition_builder: DefinitionBuilder,
    storage: StoreServices,
    tables: TableServices,
    grid: GridServices,
    queries: QueryServices,
) -> RunnerFactory:
    clock, scheduler, store, peers = context.clock, context.scheduler, storage.store, grid.peers
    source_resolver, selection_compiler = queries.source_resolver, tables.selection_compiler
    retention_clock = storage.retention_clock
    create_runs = partial(SortedRuns, store.spill_directory, context.settings.max_spill_size)
    postgres_stores = {
        name: context.exit_stack.enter_context(closing(PostgresStore(name, url, selection_compiler.scratch_connection)))
        for name, url in context.settings.stores.items()
    }

    def create_archive_table(archiver: RepublisherDefinition, table_kind: str) -> ArchiveTable:
        if (store_name := archiver.options["store"]) is None:
            return EmbeddedArchiveTable(store, archiver.id, table_kind)
        if store_name not in postgres_stores:
            explanation = f" in the config, and archiver {archiver.name} needs it"
            raise build_unknown_name_error("store", store_name, postgres_stores, explanation)
        return postgres_stores[store_name].create_archive_table(archiver.id, archiver.name, table_kind)

    def create_runner(
        definition: RepublisherDefinition, source: TableLog, target: TableLog, upstream_runner: Runner | None
    ) -> Runner:
        reader = LogReader(definition, source, tables.authorizer, queries.delete_filter)
        remote_sources = RemoteLogSources(reader, peers, grid.coverage, clock)
        stored_tuples = StoredTupleReader(
            reader, remote_sources, source_resolver, queries.mediator, queries.scatter_gather
        )
        completeness = CompletenessResolver(reader, peers, grid.coverage, source_resolver, store)
        if definition.type == ARCHIVER:
            archive_table = create_archive_table(definition, reader.table_kind)
            backfill_reader = BackfillReader(reader, peers, store)
            query = ArchiveQuery(reader, stored_tuples, backfill_reader, completeness, store, scheduler)
            purger = ArchivePurger(
                archive_table, reader.table_kind, selection_compiler, store, retention_clock, scheduler
            )
            return Archiver(reader, remote_sources, archive_table, query, purger, clock)
        publisher = RowPublisher(definition.id, target, storage.log_writer, storage.log_retention)
        if definition.type == ROLLUP:
            history = SourceHistory(reader, remote_sources, stored_tuples, completeness, store)
            open_windows = OpenWindows(reader, definition_builder, store, create_runs, clock)
            stored_windows = StoredWindows(publisher, completeness, source_resolver, store, storage.applier, clock)
            lower_rollup = upstream_runner if isinstance(upstream_runner, RollupRunner) else None
            return RollupRunner(
                reader, remote_sources, history, open_windows, StagedDeltas(publisher), stored_windows, lower_rollup
            )
        alarms = AlarmTable(definition, source, target, store, retention_clock, scheduler)
        return Watch(reader, remote_sources, stored_tuples, alarms, publisher, clock)

    return create_runner
