"""Recovers the tables' logs, and builds the schema services and the jobs that maintain every table."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rgma.log import Log
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.build_context import BuildContext, JobSpec
from rgma_servlet.model.tables import Table
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.schema.ddl import DdlService
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.sql.selection import SelectionCompiler
from rgma_servlet.store.builder import StoreServices
from rgma_servlet.wal.deduplication import DeduplicationIndex
from rgma_servlet.wal.key_expiry import KeyExpiry
from rgma_servlet.wal.log_manager import LogManager
from rgma_servlet.wal.table_log import TableLog


class TableServices(NamedTuple):
    schema: SchemaManager
    selection_compiler: SelectionCompiler
    authorizer: Authorizer
    ddl: DdlService
    jobs: list[JobSpec]


def build_table_services(
    context: BuildContext,
    replica: Replica,
    tracker: SessionTracker,
    storage: StoreServices,
    log_manager: LogManager,
    deduplication_index: DeduplicationIndex,
) -> TableServices:
    settings, clock = context.settings, context.clock

    def open_log(table: Table, open_segments: Callable[..., Log]) -> TableLog:
        log = TableLog(table, open_segments, storage.store.get_position(table.id), deduplication_index, clock)
        log.on_sync = context.counters.commits.record_sync
        return log

    selection_compiler = SelectionCompiler(settings.store_memory // 4)
    context.exit_stack.callback(selection_compiler.close)
    schema = SchemaManager(replica, storage.store, tracker, log_manager, open_log)
    context.exit_stack.callback(schema.close)
    if not schema.get_quarantined_tables():  # Otherwise the manifest may be outdated, and a repair needs the files.
        storage.store.discard_unlisted_files()
    authorizer = Authorizer(schema, selection_compiler)
    ddl = DdlService(schema, authorizer, selection_compiler, settings.max_columns)
    jobs = [
        *_build_table_jobs(schema, storage),
        JobSpec("keys", 60, KeyExpiry(deduplication_index, clock).purge_expired),
    ]
    return TableServices(schema, selection_compiler, authorizer, ddl, jobs)


def _build_table_jobs(schema: SchemaManager, storage: StoreServices) -> list[JobSpec]:
    store, applier = storage.store, storage.applier

    def create_log_task(task: Callable[[TableLog], None]) -> Callable[[], None]:
        return partial(schema.run_for_each_log, task)

    def apply_overdue_logs() -> None:
        schema.run_for_each_log(applier.catch_up, applier.select_overdue_logs(schema.list_logs()))

    def purge_expired_tuples(log: TableLog) -> None:
        store.purge_expired(log.table, log.segments.first, storage.retention_clock.now())

    return [
        JobSpec("apply-backlog", 60, create_log_task(applier.apply_full_batch), applier.wakeup_event),
        JobSpec("apply", 3, apply_overdue_logs),
        JobSpec("receipts", 1, create_log_task(TableLog.flush_idempotency_records)),
        JobSpec("trim", 1, create_log_task(storage.log_retention.trim_log)),
        JobSpec("retention", 60, create_log_task(purge_expired_tuples)),
    ]
