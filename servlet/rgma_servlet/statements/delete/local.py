"""Executes DELETE at one site: removes tuples from the store and the archive tables, and corrects roll-ups."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import pyarrow.compute as pc

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import GapError, PermanentError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.engine.connections import Connection
from rgma_servlet.grid.rpc_messages import DeleteRequest
from rgma_servlet.ingest.inserts import InsertOptions
from rgma_servlet.model.republishers import ARCHIVER
from rgma_servlet.model.tables import TIMESTAMP, Table
from rgma_servlet.query.delete_filter import DeleteFilter
from rgma_servlet.query.sources import SourceResolver
from rgma_servlet.republishers import deleted_counts
from rgma_servlet.republishers.log_reader import combine_masks
from rgma_servlet.republishers.rollup import RollupRunner
from rgma_servlet.republishers.supervisor import RepublisherSupervisor
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.schema.removal_checks import find_evaluation_error
from rgma_servlet.sql.conditions import extract_time_bounds
from rgma_servlet.sql.ddl_parser import Delete, parse_ddl
from rgma_servlet.sql.parsing import generate_sql, parse_condition
from rgma_servlet.sql.selection import SelectionCompiler, wrap_in_try
from rgma_servlet.statements.delete.executor import DeleteExecutor, DeleteResult
from rgma_servlet.store import layout, removal, rows
from rgma_servlet.store.applier import Applier, read_batch
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.store.segment_store import Store
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS
from rgma_servlet.wal.records import Cleanup, LogEntry
from rgma_servlet.wal.spans import Span
from rgma_servlet.wal.table_log import TableLog

log = logging.getLogger(__name__)

_SCAN_BATCH_BYTES = 16 << 20

# (since, until) of the timestamps of a set of tuples. Both are None if the set is empty.
type TimeBounds = Sequence[int | None]


def merge_bounds(ranges: Iterable[TimeBounds]) -> tuple[int | None, int | None]:
    timestamps = [timestamp for time_range in ranges for timestamp in time_range if timestamp is not None]
    return min(timestamps, default=None), max(timestamps, default=None)


class DeleteCheck(NamedTuple):
    """The result of `check_delete`. Servlets send the fields by position."""

    # The end of the log when it was checked.
    checked_until: int
    # (epoch, since, until) of the tuples that match.
    epoch_bounds: list[tuple[int, int, int]]


def parse_delete(sql: str) -> Delete:
    statement = parse_ddl(sql)
    assert isinstance(statement, Delete)
    return statement


def _select_points_without_lines(
    table: Table,
    select_history: Callable[[Connection], str],
    select_latest: Callable[[Connection], str],
    connection: Connection,
) -> str:
    """Return the SELECT of the points that are only in latest. The others count as their lines in history."""
    latest_sql, history_sql = select_latest(connection), select_history(connection)
    same_point = layout.build_same_point_condition(table)
    return f"FROM ({latest_sql}) AS existing ANTI JOIN ({history_sql}) AS incoming ON {same_point}"


class _Deletion(NamedTuple):
    log: TableLog
    cleanup: Cleanup
    # The two terms of the condition of `cleanup`: the principal's row rules, and the statement's WHERE clause.
    scope: str
    condition: str

    def check_rows(self, select: Callable[[Connection], str], connection: Connection) -> str:
        """Return the SQL that `select` builds. Raises `PermanentError` if the condition fails on one of its rows."""
        sql = select(connection)
        if error := find_evaluation_error(connection, sql, self.condition, self.scope):
            advice = "exclude such tuples with AND, or use TRY_CAST"
            raise PermanentError(ErrorCode.EVALUATION_FAILED, f"nothing was deleted, because {error}; {advice}")
        return sql


class LocalDeleteExecutor(DeleteExecutor):
    def __init__(
        self,
        authorizer: Authorizer,
        selection_compiler: SelectionCompiler,
        source_resolver: SourceResolver,
        republisher_supervisor: RepublisherSupervisor,
        log_writer: LogWriter,
        applier: Applier,
        store: Store,
        delete_filter: DeleteFilter,
    ) -> None:
        self._authorizer = authorizer
        self._selection_compiler = selection_compiler
        self._source_resolver = source_resolver
        self._republisher_supervisor = republisher_supervisor
        self._log_writer = log_writer
        self._applier = applier
        self._store = store
        self._delete_filter = delete_filter
        # By table id. DELETEs are serialized, because each one's log record has the counts to subtract from roll-ups.
        self._table_locks: dict[int, threading.Lock] = {}

    def check_delete(self, principal: Principal, request: DeleteRequest) -> DeleteCheck:
        """Raise if the condition fails on a tuple at this site, including those archived for other sites."""
        deletion = self._compile_deletion(principal, request)
        table_log, idempotency_record = deletion.log, deletion.cleanup.idempotency_record
        if idempotency_record and table_log.find_append(idempotency_record):
            return DeleteCheck(table_log.end, [])
        log_end, (since, until) = self._check_log(deletion)
        ranges = [] if since is None or until is None else [(table_log.get_position(log_end).epoch, since, until)]
        for table_kind in layout.get_table_kinds(table_log.table):
            sources = [self._source_resolver.prepare_scan(table_log, table_kind, ScanFilter())]
            sources += self._source_resolver.prepare_remote_tuple_scans(table_log, table_kind)
            for source in sources:
                with self._store.open_session() as connection:
                    ranges += connection.sql(f"""
                        SELECT RgmaEpoch, epoch_us(min(RgmaTimestamp)), epoch_us(max(RgmaTimestamp)) + 1
                        FROM ({deletion.check_rows(source.build_select, connection)})
                        WHERE {layout.build_cleanup_condition(deletion.cleanup)} GROUP BY 1
                    """).fetchall()
        return DeleteCheck(log_end, ranges)

    def delete_tuples(self, principal: Principal, request: DeleteRequest) -> DeleteResult:
        """Delete this site's matching tuples.

        The condition is checked first, unless `request.checked_until` shows that `check_delete` has done so.
        """
        deletion = self._compile_deletion(principal, request)
        table_log, idempotency_record = deletion.log, deletion.cleanup.idempotency_record
        with self._table_locks.setdefault(table_log.table.id, threading.Lock()):
            if idempotency_record and (existing_record := table_log.find_append(idempotency_record)):
                table_log.wait_until_durable(existing_record)
                deleted_count = 0
            else:
                deleted_count = self._write_record(deletion, request)
                self._applier.catch_up(table_log)
                table_name, condition = table_log.table.name, deletion.cleanup.condition
                log.warning(
                    "%s deleted %d tuples of %s where %.2000r", principal.name, deleted_count, table_name, condition
                )
            warnings = self._republisher_supervisor.catch_up_downstream(principal, table_log.table.id)
        warnings = warnings + self._get_incomplete_history_warnings(table_log, deletion.condition)
        return DeleteResult(deleted_count, warnings)

    def _compile_deletion(self, principal: Principal, request: DeleteRequest) -> _Deletion:
        statement = parse_delete(request.sql)
        authorized_table = self._authorizer.authorize_delete(principal, statement.name)
        insert_options = InsertOptions(wire.pack([request.sql, request.params]), request.key)
        idempotency_record = insert_options.build_idempotency_record(principal.name, "DELETE")
        table = authorized_table.log.table
        condition = self._selection_compiler.compile_delete(statement.condition, request.params, table, request.now)
        # The deleted count reveals information about the tuples, so the SELECT privilege is required too.
        select_rule = self._authorizer.authorize_select(principal, table.name).table.row_rule
        rules = [rule for rule in (authorized_table.table.row_rule, select_rule) if rule]
        cleanup = Cleanup(None, " AND ".join([*rules, condition]), idempotency_record)
        return _Deletion(authorized_table.log, cleanup, " AND ".join(map(wrap_in_try, rules)) or "true", condition)

    def _write_record(self, deletion: _Deletion, request: DeleteRequest) -> int:
        """Log the DELETE with its matching time range and its deleted counts per roll-up. Return its tuple count."""
        table_log, is_checked = deletion.log, request.checked_until is not None
        if request.checked_until is None:
            log_end, time_range = self._check_log(deletion)
        else:
            log_end, time_range = request.checked_until, request.time_range or ()
        with ExitStack() as stack:
            rollups = self._list_rollups(table_log)
            for rollup in rollups:
                stack.enter_context(rollup.lock_position())
            selects = [
                self._source_resolver.prepare_scan(table_log, table_kind, ScanFilter()).build_select
                for table_kind in layout.get_table_kinds(table_log.table)
            ]
            if not is_checked:
                selects = [partial(deletion.check_rows, select) for select in selects]
            if table_log.table.merge_fields and len(selects) > 1:
                selects[1] = partial(_select_points_without_lines, table_log.table, selects[0], selects[1])
            deleted_count, since, until = self._store.measure_cleanup(selects, deletion.cleanup)
            cleanup = deletion.cleanup._replace(since=since, until=until)
            counts_by_rollup = {
                rollup.definition.id: rollup.count_deleted(cleanup) for rollup in rollups if deleted_count
            }
            with self._delete_filter.get_write_lock(table_log):
                # Windows of tuples that are not in the store can be restated only if the table has an archiver.
                if any(republisher.type == ARCHIVER for republisher in table_log.table.republishers):
                    _, tail_range = self._scan_log(deletion, log_end, is_checked=True)
                    since, until = merge_bounds([(since, until), time_range, tail_range])
                cleanup = cleanup._replace(since=since, until=until)
                body = deleted_counts.encode_record_body(counts_by_rollup)
                self._log_writer.write(table_log, cleanup, body, wait=True)
        return deleted_count

    def _check_log(self, deletion: _Deletion) -> tuple[int, TimeBounds]:
        """Check the condition on tuples that may exist only in the log, where consumers and new archivers read them."""
        self._applier.catch_up(deletion.log)
        applied_end = self._store.get_position(deletion.log.table.id)
        if self._source_resolver.get_complete_since(deletion.log) == MIN_TIMESTAMP_MICROS:
            return applied_end, (None, None)
        return self._scan_log(deletion, 0, is_checked=False)

    def _scan_log(self, deletion: _Deletion, record: int, is_checked: bool) -> tuple[int, TimeBounds]:
        """Return the log's end, and the time range of the matching tuples from `record` on that history may lack."""
        table_log, table, ranges = deletion.log, deletion.log.table, []
        table_log.sync()
        log_end = table_log.end
        self._applier.catch_up(table_log)  # So that `get_complete_since` covers every record before `log_end`.
        while (record := max(record, table_log.segments.first)) < log_end:
            entries: list[LogEntry] = []
            with suppress(GapError):  # The log was trimmed concurrently.
                entries, _ = read_batch(table_log, record, _SCAN_BATCH_BYTES)
            record += len(entries)
            if not (span := Span(entries, table)):
                continue
            timestamps = span.tuples[TIMESTAMP.name].cast("int64")
            may_be_unstored = pc.less(timestamps, self._source_resolver.get_complete_since(table_log))
            if not may_be_unstored.true_count:
                continue
            mask = combine_masks(may_be_unstored, self._delete_filter.get_retained_mask(table_log, span))
            with self._store.open_session() as connection:
                connection.register("logged", rows.to_stored_form(span, table, layout.HISTORY).filter(mask))
                if not is_checked:
                    deletion.check_rows(lambda _: "FROM logged", connection)
                matching_tuples = f"logged WHERE {layout.build_cleanup_condition(deletion.cleanup)}"
                ranges.append(removal.measure_tuples(connection, matching_tuples)[1:])
        return log_end, merge_bounds(ranges)

    def _list_rollups(self, table_log: TableLog) -> list[RollupRunner]:
        return [
            runner
            for runner in self._republisher_supervisor.list_by_source(table_log.table.id)
            if isinstance(runner, RollupRunner)
        ]

    def _get_incomplete_history_warnings(self, table_log: TableLog, condition: str) -> list[str]:
        """Return a warning if history may lack matching tuples, whose roll-up windows then cannot be restated."""
        if not (rollups := self._list_rollups(table_log)):
            return []
        lower_bounds, _ = extract_time_bounds(parse_condition(condition))
        timestamps = (self._selection_compiler.evaluate_timestamp(generate_sql(bound)) for bound in lower_bounds)
        since = max((timestamp for timestamp in timestamps if timestamp is not None), default=MIN_TIMESTAMP_MICROS)
        # Expired tuples that are not yet purged still identify their windows.
        is_store_complete = since >= self._store.get_progress(table_log.table.id).complete_since
        if all(
            (is_store_complete and not rollup.remote_sources.site_positions) or rollup.is_history_complete(since)
            for rollup in rollups
        ):
            return []
        return [f"roll-ups of {table_log.table.name} still count any matching tuples that its history does not hold"]
