"""Removes tuples from an archive table, by the archiver's clean-up predicate and by its retention."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from sqlglot import exp

from rgma_servlet.common.scheduler import Scheduler, Timer
from rgma_servlet.model.tables import Table
from rgma_servlet.republishers.schedule import PersistentSchedule
from rgma_servlet.schema.removal_checks import find_errors_by_producer
from rgma_servlet.sql.parsing import parse_condition
from rgma_servlet.sql.selection import SelectionCompiler
from rgma_servlet.store import layout
from rgma_servlet.store.archive.interface import ArchiveTable, ArchiveTransaction, ScanFilter
from rgma_servlet.store.retention_clock import RetentionClock
from rgma_servlet.store.segment_store import Store

_PURGE_INTERVAL_SECONDS = 60.0


class ArchivePurger:
    """Its methods run under the archiver's lock. They remove tuples for good, so they use the `RetentionClock`."""

    def __init__(
        self,
        archive_table: ArchiveTable,
        table_kind: str,
        selection_compiler: SelectionCompiler,
        store: Store,
        retention_clock: RetentionClock,
        scheduler: Scheduler,
    ) -> None:
        self._archive_table = archive_table
        self._table_kind = table_kind
        self._selection_compiler = selection_compiler
        self._store = store
        self._retention_clock = retention_clock
        self._purge_timer = Timer(scheduler, 0)
        self.cleanup_schedule = PersistentSchedule(scheduler)
        # Set if the last clean-up retained a tuple because evaluating the predicate on it failed.
        self.cleanup_warnings: list[str] = []

    def run_cleanup(
        self, table: Table, predicate: str, begin_transaction: Callable[[], AbstractContextManager[ArchiveTransaction]]
    ) -> None:
        now = self._retention_clock.now()
        condition = self._selection_compiler.compile_cleanup(predicate, table, now)
        with begin_transaction() as transaction:
            transaction.remove_tuples(layout.build_delete_condition(condition), now, ScanFilter())
        errors = self._find_evaluation_errors(table, condition, now)
        self.cleanup_warnings = [f"its clean-up keeps a tuple: {min(errors.values())}"] if errors else []

    def purge_expired_if_due(self, table: Table) -> None:
        if self._purge_timer.is_due:
            self._archive_table.purge_expired(table, self._retention_clock.now())
            self._purge_timer.start(_PURGE_INTERVAL_SECONDS)

    def cancel_schedules(self) -> None:
        self.cleanup_schedule.cancel()
        self._purge_timer.cancel()

    def _find_evaluation_errors(self, table: Table, condition: str, now: int) -> dict[int, str]:
        column_names = {column.name.lower() for column in parse_condition(condition).find_all(exp.Column)}
        with self._store.open_session() as connection:
            relation = self._archive_table.prepare_relation(table, connection, ScanFilter(columns=column_names))
            data_source = layout.ArchiveRelation(relation, table, [])
            tuples_sql = layout.select_live_rows(data_source, table, self._table_kind, now)
            return find_errors_by_producer(connection, tuples_sql, condition, "true")
