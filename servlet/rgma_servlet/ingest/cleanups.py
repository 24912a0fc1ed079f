"""Runs producers' clean-up predicates, on request and at their intervals."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.engine.connections import Connection
from rgma_servlet.ingest.cleanup_schedules import CleanupSchedules
from rgma_servlet.query.sources import SourceResolver
from rgma_servlet.schema.authorization import AuthorizedTable, Authorizer, get_owner_principal
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.schema.removal_checks import find_errors_by_producer
from rgma_servlet.sessions.instances import CleanupRule, build_cleanup_id
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.sql.selection import SelectionCompiler
from rgma_servlet.store import layout
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.store.retention_clock import RetentionClock
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.records import Cleanup
from rgma_servlet.wal.table_log import TableLog

logger = logging.getLogger(__name__)


class CleanupExecutor:
    """Removes the tuples that satisfy a clean-up predicate, by writing a record to their table's log."""

    def __init__(
        self,
        selection_compiler: SelectionCompiler,
        source_resolver: SourceResolver,
        log_writer: LogWriter,
        store: Store,
        clock: RetentionClock,
    ) -> None:
        self._selection_compiler = selection_compiler
        self._source_resolver = source_resolver
        self._log_writer = log_writer
        self._store = store
        self._clock = clock

    def remove_tuples(
        self,
        authorized_table: AuthorizedTable,
        predicate: str,
        producer_ids: list[int],
        report_errors: Callable[[dict[int, str]], None],
    ) -> int:
        """Return the number of tuples removed.

        Before anything is written, `report_errors` gets, by producer id, an error of `predicate` on a retained tuple.
        """
        log, row_rule, resolver = authorized_table.log, authorized_table.table.row_rule, self._source_resolver
        predicate_sql = self._selection_compiler.compile_cleanup(predicate, log.table, self._clock.now())
        cleanup = Cleanup(producer_ids, f"{predicate_sql} AND {row_rule}" if row_rule else predicate_sql)
        # A clean-up affects only the producer's own storage. Other archivers retain their copies.
        scans = [
            resolver.prepare_scan(log, table_kind, ScanFilter(), resolver.get_producer_archivers(log, table_kind))
            for table_kind in layout.get_table_kinds(log.table)
        ]
        scope_sql = layout.build_cleanup_condition(Cleanup(producer_ids, row_rule or "true"))
        errors: dict[int, str] = {}

        def build_checked_select(build_select: Callable[[Connection], str], connection: Connection) -> str:
            tuples_sql = build_select(connection)
            errors.update(find_errors_by_producer(connection, tuples_sql, predicate_sql, scope_sql))
            return tuples_sql

        # Counting first prevents an idle table's log from filling with clean-ups that remove nothing.
        select_builders = [partial(build_checked_select, scan.build_select) for scan in scans]
        removed_count = self._store.measure_cleanup(select_builders, cleanup).tuple_count
        report_errors(errors)
        if removed_count:
            with resolver.track_cleanup(log):
                self._log_writer.write(log, cleanup, wait=True)
        return removed_count


class CleanupService:
    """Runs clean-up rules. Rules of one table with the same predicate and interval share one scan of it."""

    def __init__(
        self,
        tracker: SessionTracker,
        schema: SchemaManager,
        authorizer: Authorizer,
        schedules: CleanupSchedules,
        executor: CleanupExecutor,
    ) -> None:
        self._tracker = tracker
        self._schema = schema
        self._authorizer = authorizer
        self._schedules = schedules
        self._executor = executor
        # By rule id: the error with which the predicate failed on a tuple in the last run. That tuple was retained.
        self.errors: dict[str, str] = {}

    def run_cleanup(self, principal: Principal, producer_id: str, table: str) -> int:
        """Run the producer's clean-up predicate for `table`, and return the number of tuples removed.

        Raises `no_cleanup` if it has none.
        """
        authorized_table = self._authorizer.authorize_insert(principal, table)
        log = authorized_table.log
        if (rule := self._tracker.cleanups.get(build_cleanup_id(producer_id, log.table.id))) is None:
            reason = f"this producer has no clean-up predicate for {log.table.name}; declare one with cleanup="
            raise PermanentError(ErrorCode.NO_CLEANUP, reason)
        return self._apply_rules(authorized_table, [rule])

    def cancel_cleanup(self, principal: Principal, producer_id: str, table: str) -> None:
        log, _ = self._authorizer.resolve_name(principal, table)
        with self._tracker.lock:
            if rule := self._tracker.cleanups.get(build_cleanup_id(producer_id, log.table.id)):
                self._tracker.save(removed=[rule])

    def run_due_cleanups(self) -> None:
        """Run the clean-ups that are due. One that fails remains due."""
        for rule_id in self.errors.keys() - self._tracker.cleanups.keys():
            self.errors.pop(rule_id, None)
        if not self._tracker.cleanups:
            return
        due_groups = self._schedules.list_due_groups()

        def clean_table(log: TableLog) -> None:
            for group in due_groups:
                if group.table_id == log.table.id:
                    with self._schedules.begin_run(group) as rules:
                        for authorized_table, permitted_rules in self._group_by_permissions(log, rules):
                            self._apply_rules(authorized_table, permitted_rules)

        self._schema.run_for_each_log(clean_table)

    def _group_by_permissions(
        self, log: TableLog, rules: list[CleanupRule]
    ) -> Iterable[tuple[AuthorizedTable, list[CleanupRule]]]:
        """Group `rules` by their owners' permissions, omitting those whose owner may no longer publish to the table."""
        groups: dict[str, tuple[AuthorizedTable, list[CleanupRule]]] = {}
        for rule in rules:
            with suppress(PermanentError):
                authorized_table = self._authorizer.authorize_insert(get_owner_principal(rule), log.table.name)
                if authorized_table.log is log:
                    _, group_rules = groups.setdefault(authorized_table.permission_hash, (authorized_table, []))
                    group_rules.append(rule)
        return groups.values()

    def _apply_rules(self, authorized_table: AuthorizedTable, rules: Sequence[CleanupRule]) -> int:
        producer_ids = [int(rule.producer_id, 16) for rule in rules]

        def record_errors(errors: dict[int, str]) -> None:
            for rule, producer_id in zip(rules, producer_ids, strict=True):
                self._record_error(authorized_table.log, rule, errors.get(producer_id))

        return self._executor.remove_tuples(authorized_table, rules[0].predicate, producer_ids, record_errors)

    def _record_error(self, log: TableLog, rule: CleanupRule, error: str | None) -> None:
        """A rule runs unattended, so one bad tuple must not stop it from removing the others."""
        if error is None:
            self.errors.pop(rule.id, None)
            return
        if rule.id not in self.errors:
            logger.warning("clean-up of %s by producer %s keeps a tuple: %s", log.table.name, rule.producer_id, error)
        self.errors[rule.id] = error
