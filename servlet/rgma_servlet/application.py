"""The composition root: recovers a servlet's stored state, and calls each package's builder, lowest layer first."""

from contextlib import ExitStack, closing
from threading import Lock

from rgma_servlet.auth.builder import build_auth_services
from rgma_servlet.backend import StorageBackend, open_local_backend
from rgma_servlet.catalog import Catalog
from rgma_servlet.common.build_context import BuildContext, JobSpec
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.counters import Counters
from rgma_servlet.common.jobs import Job, ScheduledJob, WorkerJob
from rgma_servlet.common.scheduler import Scheduler
from rgma_servlet.common.settings import Settings
from rgma_servlet.grid.builder import build_grid_services
from rgma_servlet.grid.membership import open_replica
from rgma_servlet.ingest.builder import build_ingest_services
from rgma_servlet.maintenance import paths
from rgma_servlet.maintenance.backup import BackupService
from rgma_servlet.maintenance.corruption import convert_corruption_errors
from rgma_servlet.maintenance.snapshot import SnapshotSource
from rgma_servlet.monitoring.builder import build_monitoring_services
from rgma_servlet.monitoring.health import DiskProbe
from rgma_servlet.query.builder import build_query_services
from rgma_servlet.query.result_files import ResultFiles
from rgma_servlet.registry.builder import build_registry_services
from rgma_servlet.republishers.builder import build_republisher_services
from rgma_servlet.schema.builder import build_table_services
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.statements.builder import build_statement_services
from rgma_servlet.store.builder import build_store_services
from rgma_servlet.streaming.builder import build_streaming_services
from rgma_servlet.wal.log_manager import JOURNAL_LOG_NAME

# A job with a period up to this is a polling loop, not a schedule. On APScheduler these would double the idle CPU time.
_MAX_POLLING_PERIOD_SECONDS = 1


class Servlet:
    """Owns all services of one servlet.

    Locks are acquired in this order: schema, republisher, registry, store, tracker, table log.
    """

    def __init__(self, settings: Settings, clock: Clock, backend: StorageBackend | None = None) -> None:
        """Open the stored state and build the services. `backend` defaults to the data directory in `settings`."""
        self.settings = settings
        self.clock = clock
        self.counters = Counters()
        self._close_lock = Lock()
        with convert_corruption_errors(settings.data.absolute()), ExitStack() as exit_stack:
            backend = backend or open_local_backend(settings, exit_stack)
            self.data_directory = backend.directory
            self._scheduler = scheduler = exit_stack.enter_context(closing(Scheduler(clock)))
            context = BuildContext(settings, clock, scheduler, self.counters, backend.file_replicator, exit_stack)
            self._build_services(context, backend)
            self._exit_stack = exit_stack.pop_all()

    def start_jobs(self) -> None:
        self._scheduler.start()
        for job in self.jobs:
            job.start()
            self._exit_stack.callback(job.stop)

    def stop_serving(self) -> None:
        """Stop advertising this servlet, and end its long-running requests: streams, long polls and queries."""
        self.data_directory.withdraw_address()
        self.streaming.stream_limiter.stop()
        self.ingest.submission_service.stop()
        self.replica.stop()
        self.storage.compactor.stop()
        self.storage.store.engine.stop_queries()

    def close(self) -> None:
        with self._close_lock:
            self.replica.stop()
            self.storage.compactor.stop()
            self._exit_stack.close()

    def _build_services(self, context: BuildContext, backend: StorageBackend) -> None:
        settings, clock, exit_stack = context.settings, context.clock, context.exit_stack
        data_path, logs, deduplication_index = backend.directory.path, backend.logs, backend.deduplication_index

        catalog = exit_stack.enter_context(closing(Catalog(data_path / paths.CATALOG, clock)))
        self.replica = replica = open_replica(settings, catalog, backend.file_replicator, clock, exit_stack)
        journal = logs.open(JOURNAL_LOG_NAME)
        tracker = exit_stack.enter_context(closing(SessionTracker(journal, clock, context.scheduler)))
        self.storage = storage = build_store_services(
            context, data_path / paths.STORE_DIRECTORY, backend.store_replicator, tracker
        )
        self.tables = tables = build_table_services(context, replica, tracker, storage, logs, deduplication_index)
        result_files = ResultFiles(data_path / paths.RESULTS, settings.max_answers_size, backend.file_replicator, clock)
        registry, registry_jobs = build_registry_services(context, tracker, storage, tables.schema)

        self.auth = auth = build_auth_services(context, data_path, replica)
        self.grid = grid = build_grid_services(context, replica, tracker, tables.schema, auth.token_service)
        self.queries = queries = build_query_services(context, result_files, tracker, storage, tables, registry, grid)
        self.streaming = streaming = build_streaming_services(
            context, replica.site_id, tracker, storage, tables, registry, grid, queries
        )
        self.republishers = republishers = build_republisher_services(
            context, replica.site_id, storage, tables, grid, queries, streaming
        )
        self.ingest = ingest = build_ingest_services(
            context, data_path / paths.SUBMISSIONS, replica, tracker, storage, tables, grid, queries, republishers
        )
        self.statements = build_statement_services(
            context, storage, tables, grid, queries, streaming, republishers, ingest
        )
        snapshot_source = SnapshotSource(
            tables.schema, storage.store, tracker, logs, deduplication_index, republishers.supervisor, storage.applier
        )
        self.backup_service = BackupService(data_path, snapshot_source, clock)

        disk_probe = DiskProbe(data_path, clock)
        job_specs = [*storage.jobs, *_build_backend_jobs(backend, tracker, disk_probe), *registry_jobs]
        for services in (tables, auth, grid, streaming, republishers, ingest):
            job_specs += services.jobs
        self.jobs = [_create_job(spec, backend, context) for spec in job_specs]
        self.monitoring = build_monitoring_services(
            context,
            self.jobs,
            disk_probe,
            replica,
            tracker,
            storage,
            tables,
            registry,
            auth,
            grid,
            streaming,
            republishers,
            ingest,
        )


def _build_backend_jobs(backend: StorageBackend, tracker: SessionTracker, disk_probe: DiskProbe) -> list[JobSpec]:
    jobs = [JobSpec("journal", 0.5, tracker.run_maintenance), JobSpec("disk", 2, disk_probe.run), *backend.jobs]
    if backend.check_replicas:
        jobs.append(JobSpec("replicas", 10, backend.check_replicas))
    # Only in a cluster: on a local disk, unsynced journal records already survive a process crash.
    if backend.store_replicator:
        jobs.append(JobSpec("journal-sync", 1, tracker.sync))
    return jobs


def _create_job(spec: JobSpec, backend: StorageBackend, context: BuildContext) -> Job:
    def run_if_active() -> None:
        if backend.is_active(0.5):
            spec.task()

    if spec.wakeup_event or spec.period <= _MAX_POLLING_PERIOD_SECONDS:
        return WorkerJob(spec.name, run_if_active, spec.period, context.clock, spec.wakeup_event, spec.min_delay)
    return ScheduledJob(spec.name, run_if_active, spec.period, context.clock, context.scheduler)
