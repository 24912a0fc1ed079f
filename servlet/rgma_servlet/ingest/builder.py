"""Builds the services that accept tuples: from producers, agents, submitted reports and imports."""

from pathlib import Path
from typing import NamedTuple

from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.build_context import BuildContext, JobSpec
from rgma_servlet.grid.builder import GridServices
from rgma_servlet.ingest.agents.column_mapper import AgentColumnMapper
from rgma_servlet.ingest.agents.deduplication import LineDeduplicator
from rgma_servlet.ingest.agents.dropped_points import DroppedPointsTracker
from rgma_servlet.ingest.agents.migration import map_stored_tags
from rgma_servlet.ingest.agents.point_index import PointIndex
from rgma_servlet.ingest.agents.retries import BlockingTableTracker, RetryDetector
from rgma_servlet.ingest.agents.sample_writes import SampleWriter
from rgma_servlet.ingest.agents.small_writes import SmallLineWriter
from rgma_servlet.ingest.agents.stored_points import StoredPointReader
from rgma_servlet.ingest.agents.writer import AgentWriter
from rgma_servlet.ingest.cleanup_schedules import CleanupSchedules
from rgma_servlet.ingest.cleanups import CleanupExecutor, CleanupService
from rgma_servlet.ingest.declarations import DeclarationService
from rgma_servlet.ingest.group_commit import GroupCommitter
from rgma_servlet.ingest.imports import ImportService
from rgma_servlet.ingest.insert_plans import InsertPlanner
from rgma_servlet.ingest.inserts import InsertService
from rgma_servlet.ingest.packed_inserts import PackedInsertService
from rgma_servlet.ingest.producers import ProducerService
from rgma_servlet.ingest.reports.queue import SubmissionQueue
from rgma_servlet.ingest.reports.submissions import SubmissionService
from rgma_servlet.ingest.row_checks import RowChecker
from rgma_servlet.ingest.small_inserts import SmallInsertService
from rgma_servlet.ingest.vector_validator import VectorValidator
from rgma_servlet.query.builder import QueryServices
from rgma_servlet.republishers.builder import RepublisherServices
from rgma_servlet.schema.builder import TableServices
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.builder import StoreServices


class IngestServices(NamedTuple):
    producer_service: ProducerService
    insert_service: InsertService
    insert_planner: InsertPlanner
    group_committer: GroupCommitter
    small_insert_service: SmallInsertService
    packed_insert_service: PackedInsertService
    agent_writer: AgentWriter
    small_line_writer: SmallLineWriter
    sample_writer: SampleWriter
    submission_service: SubmissionService
    import_service: ImportService
    cleanup_service: CleanupService
    jobs: list[JobSpec]


def build_ingest_services(
    context: BuildContext,
    submissions_path: Path,
    replica: Replica,
    tracker: SessionTracker,
    storage: StoreServices,
    tables: TableServices,
    grid: GridServices,
    queries: QueryServices,
    republishers: RepublisherServices,
) -> IngestServices:
    settings, clock = context.settings, context.clock
    store, applier, log_writer = storage.store, storage.applier, storage.log_writer
    schema, authorizer, ddl = tables.schema, tables.authorizer, tables.ddl
    declaration_service = DeclarationService(
        authorizer, ddl, republishers.commands, grid.coverage, tables.selection_compiler, clock
    )
    producer_service = ProducerService(
        tracker, schema, authorizer, declaration_service, replica, settings.max_producers
    )
    vector_validator = VectorValidator(authorizer, declaration_service, settings.max_clock_skew, clock)
    insert_service = InsertService(authorizer, producer_service, vector_validator, log_writer, storage.log_retention)
    planner = InsertPlanner(producer_service, authorizer, vector_validator, tracker, schema, replica, settings)
    row_checker = RowChecker()
    delayed_committer = GroupCommitter("delayed-commit", log_writer, row_checker, None)
    committer = GroupCommitter("commit", log_writer, row_checker, delayed_committer)
    small_insert_service = SmallInsertService(row_checker, committer, clock)
    map_stored_tags(schema, applier, store)
    retry_detector = RetryDetector(authorizer, insert_service, queries.delete_filter, tracker, clock)
    blocking_tables = BlockingTableTracker(replica, clock)
    point_index = PointIndex(clock)
    point_reader = StoredPointReader(queries.source_resolver, applier, store, queries.delete_filter, clock)
    small_line_writer = SmallLineWriter(planner, row_checker, committer, point_index, blocking_tables, clock)
    agent_writer = AgentWriter(
        AgentColumnMapper(schema, authorizer, ddl, vector_validator, replica),
        retry_detector,
        LineDeduplicator(point_index, point_reader, authorizer),
        producer_service,
        insert_service,
        DroppedPointsTracker(context.counters, clock),
        blocking_tables,
        replica,
    )
    sample_writer = SampleWriter(
        planner, committer, log_writer, retry_detector, blocking_tables, settings.max_request_size, clock
    )
    submission_queue = SubmissionQueue(submissions_path, settings.max_reports_size, context.file_replicator)
    submission_service = SubmissionService(submission_queue, ddl, insert_service, settings, clock)
    import_service = ImportService(
        authorizer, grid.peers, grid.coverage, applier, store, settings.max_clock_skew, clock
    )
    cleanup_schedules = CleanupSchedules(tracker, context.scheduler)
    cleanup_executor = CleanupExecutor(
        tables.selection_compiler, queries.source_resolver, log_writer, store, storage.retention_clock
    )
    cleanup_service = CleanupService(tracker, schema, authorizer, cleanup_schedules, cleanup_executor)
    jobs = [
        JobSpec("cleanup", 0.25, cleanup_service.run_due_cleanups),
        *(
            JobSpec(f"reports-{number}", 60, submission_service.process_queue, event)
            for number, event in enumerate(submission_service.wakeup_events, 1)
        ),
        JobSpec("submissions", 3600, submission_service.purge_expired),
    ]
    return IngestServices(
        producer_service,
        insert_service,
        planner,
        committer,
        small_insert_service,
        PackedInsertService(planner, committer, log_writer, clock),
        agent_writer,
        small_line_writer,
        sample_writer,
        submission_service,
        import_service,
        cleanup_service,
        jobs,
    )
