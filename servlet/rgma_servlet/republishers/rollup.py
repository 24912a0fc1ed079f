"""The roll-up: aggregates a log by time window, and publishes a new revision of a row whenever it changes.

A record of its table contains the revisions, with their deltas as an attachment. A higher roll-up merges only the
deltas, so it does not need the lower one's history. A record without an attachment restates its windows: those of its
rows or, if it has no rows, the expired ones in its state's "restated" range. A large flush takes several records,
as `staged_deltas` describes.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma.codec import arrow, wire
from rgma.errors import RGMAError
from rgma.republishers import Restated
from rgma_servlet.engine import connections
from rgma_servlet.engine.connections import Connection
from rgma_servlet.model.republishers import COUNT, ROLLUP, RepublisherDefinition
from rgma_servlet.query.sources import PURGE_MARGIN_MICROS
from rgma_servlet.republishers import deleted_counts
from rgma_servlet.republishers.log_reader import LogReader, combine_masks
from rgma_servlet.republishers.open_windows import MAX_MEMORY_STATES, OpenWindows
from rgma_servlet.republishers.remote_sources import RemoteLogSources, RemoteRemoval
from rgma_servlet.republishers.runner import Runner
from rgma_servlet.republishers.source_history import SourceHistory
from rgma_servlet.republishers.staged_deltas import StagedDeltas, encode_attachment, get_attachment, is_staged
from rgma_servlet.republishers.stored_tuples import SelectBuilder
from rgma_servlet.republishers.stored_windows import RowFinder, StoredWindows, get_time_range
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.sql.rollups import CompiledRollup
from rgma_servlet.store import apply_records, layout
from rgma_servlet.store.archive.interface import State
from rgma_servlet.store.layout import HISTORY
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS
from rgma_servlet.wal.records import Cleanup, LogEntry, Vector
from rgma_servlet.wal.spans import Span

# The reasons for recomputing windows: the initial load, a change to their source tuples, or a user's request.
_REASON_START, _REASON_CORRECTION, _REASON_REQUEST = "start", "correction", "request"
_MAX_WARNINGS = 10


class _SourceStates(NamedTuple):
    """A roll-up's states, recomputed from history."""

    select: SelectBuilder
    # Call it after the read. It returns the timestamp from which no tuple was missing.
    find_complete_since: Callable[[], int]


class RollupRunner(Runner):
    """Runs one roll-up.

    Keys of its stored state: "next", the next log record; "serial", the commit counter; "dirty", the time ranges to
    recompute; "deferred", the ranges that wait for a paused republisher; "deleted_counts", as in that module;
    "staged", as in `staged_deltas`; and "dropped_tuples", the number of tuples that arrived for expired windows.
    """

    poll_interval_seconds = 0.2
    max_batch_bytes = 16 << 20

    def __init__(
        self,
        reader: LogReader,
        remote_sources: RemoteLogSources,
        history: SourceHistory,
        open_windows: OpenWindows,
        staged_deltas: StagedDeltas,
        stored_windows: StoredWindows,
        lower_rollup: RollupRunner | None,
    ) -> None:
        super().__init__(reader, remote_sources, stored_windows.target)
        self._history = history
        self._open_windows = open_windows
        self._staged_deltas = staged_deltas
        self._stored_windows = stored_windows
        self._lower_rollup = lower_rollup
        # Warnings of recent corrections: for the status, and for the client whose statement caused them.
        self._warnings: deque[str] = deque(maxlen=_MAX_WARNINGS)
        self._unreported_warnings: deque[str] = deque(maxlen=_MAX_WARNINGS)

    @property
    def _plan(self) -> CompiledRollup:
        return self._open_windows.plan

    @property
    def retained_target_record(self) -> int | None:
        return self._staged_deltas.retained_record

    def restate_windows(self, since: int, until: int) -> Restated:
        """Recompute from history the windows that overlap the range `since` to `until`, in microseconds."""
        self.catch_up()
        return self.run_locked(lambda: self._recompute_range(since, until, _REASON_REQUEST))

    @contextmanager
    def lock_position(self) -> Iterator[None]:
        """Lock the runner at a committed position, so that it reads no tuple until a DELETE's record is in the log."""
        with self.lock:
            if self.definition.is_paused:
                self._is_loaded = False  # Discards the open windows.
            else:
                with suppress(RGMAError):
                    self.catch_up()
            yield

    def count_deleted(self, deletion: Cleanup) -> bytes | None:
        """Count by window the consumed tuples that `deletion` removes. Call it inside `lock_position`."""

        def count_by_window() -> bytes | None:
            if any(reason == _REASON_START for *_, reason in self._dirty_ranges):
                return None
            return self._history.count_deleted(self._plan, deletion, self.get_consumed_ranges())

        with suppress(RGMAError):
            return self.run_locked(count_by_window)
        return None

    def is_history_complete(self, since: int) -> bool:
        """Return whether history has every tuple that it counts from timestamp `since` on."""
        with suppress(RGMAError):
            return self.run_locked(lambda: self._history.find_complete_since(since)) <= since
        return False

    def pop_unreported_warnings(self) -> list[str]:
        with self.lock:
            unreported = list(self._unreported_warnings)
            self._unreported_warnings.clear()
        return unreported

    def get_status(self) -> dict[str, Any]:
        return super().get_status() | {
            "warnings": list(self._warnings),
            "dropped_tuples": (self.state or {}).get("dropped_tuples", 0),
        }

    def drop_storage(self) -> None:
        self._open_windows.clear()
        self._stored_windows.drop_state()

    def _load_state(self) -> State:
        self._open_windows.reset()
        state = self._stored_windows.read_state() or {
            "next": self.start_record,
            "serial": 0,
            "dirty": [[MIN_TIMESTAMP_MICROS, MAX_TIMESTAMP_MICROS, _REASON_START]],
        }
        self._staged_deltas.load_state(state)
        self._dirty_ranges: list[list[Any]] = list(state["dirty"])
        self._deferred_ranges: list[list[Any]] = list(state.get("deferred", ()))
        self._deleted_counts: list[bytes] = list(state.get("deleted_counts", ()))
        self._dropped_tuples: int = state.get("dropped_tuples", 0)
        return state

    def _process_sources(self, force: bool) -> None:
        self._open_windows.refresh_plan()
        self._publish_staged_deltas()
        self._recompute_dirty()  # Also before consuming the log, whose new tuples may not be in history.
        has_window_ended = self._open_windows.has_large_window_ended  # First, so that all its tuples are consumed.
        self.consume_local_log()
        self.consume_remote_logs(force)
        if force or has_window_ended or self._open_windows.is_flush_due(self._is_input_pending()):
            self._flush_windows()
        self._recompute_dirty()

    def _recompute_dirty(self) -> None:
        if self._deferred_ranges and not self._is_input_paused():
            self._dirty_ranges, self._deferred_ranges = self._dirty_ranges + self._deferred_ranges, []
        while self._dirty_ranges:
            since, until, reason = self._dirty_ranges[0]
            was_input_paused = self._is_input_paused()
            warnings = self._recompute_range(since, until, reason).warnings
            self._warnings += warnings
            self._unreported_warnings += warnings
            del self._dirty_ranges[0]
            if warnings and (was_input_paused or self._is_input_paused()):
                self._deferred_ranges.append([since, until, reason])
            if not (self._dirty_ranges or self._deferred_ranges):
                self._deleted_counts = []
            self._commit_state(None)

    def _is_input_paused(self) -> bool:
        """Return whether a lower roll-up is paused, or an archiver of its table or of one that it derives from."""
        logs = [self.target, *(rollup.source for rollup in (self, *self._list_lower_rollups()))]
        return any(_is_paused_input(definition) for log in logs for definition in log.table.republishers)

    def _is_input_pending(self) -> bool:
        """Return whether a lower roll-up has states that it has not published yet."""
        return not all(
            rollup._open_windows.is_empty and rollup._staged_deltas.is_empty for rollup in self._list_lower_rollups()
        )

    def _list_lower_rollups(self) -> list[RollupRunner]:
        """Return the roll-ups that it derives from, the nearest first."""
        return [self._lower_rollup, *self._lower_rollup._list_lower_rollups()] if self._lower_rollup else []

    def _process_local_entries(self, entries: list[LogEntry]) -> None:
        batches = self._read_deltas(entries) if self._lower_rollup else self._read_raw_tuples(entries)
        self._open_windows.add_tuples(batches)
        self.next_record = entries[-1].number + 1
        self._limit_open_windows()

    def _process_remote_groups(self, groups: list[pa.Table | RemoteRemoval]) -> None:
        states = []
        for group in groups:
            if not isinstance(group, RemoteRemoval):
                states.append(group)
            elif group.cleanup.producer_ids is None and group.cleanup.since is not None:
                self._dirty_ranges.append([group.cleanup.since, group.cleanup.until, _REASON_CORRECTION])
        self._open_windows.add_states(states)
        self._limit_open_windows()

    def _limit_open_windows(self) -> None:
        if not self._open_windows.try_limit_memory():
            self._flush_windows()

    def _read_raw_tuples(self, entries: list[LogEntry]) -> list[pa.Table]:
        batches = []
        for group in apply_records.group_records(entries, self.source.table):
            if isinstance(group, Span):
                batches.append(self._filter_tuples(pa.table(group.tuples), self.reader.compute_undeleted_mask(group)))
            elif (deletion := self.reader.get_deletion_at(group.number)) and deletion.since is not None:
                self._dirty_ranges.append([deletion.since, deletion.until, _REASON_CORRECTION])
                self._deleted_counts += deleted_counts.read_record(group, self.definition.id)
        return batches

    def _read_deltas(self, entries: list[LogEntry]) -> list[pa.Table]:
        """Return the deltas in a lower roll-up's `entries`, and mark the ranges that they restate as dirty."""
        deltas = []
        for entry in entries:
            if not isinstance(entry.content, Vector) or is_staged(entry.content):
                continue
            if attachment := get_attachment(entry):
                deltas.append(arrow.from_ipc(attachment))
                continue
            span = Span([entry], self.source.table)
            since, until = get_time_range(span.tuples) if span else (entry.content.state or {})["restated"]
            if len(self._dirty_ranges) > 1:  # The first range may be in progress.
                previous_range = self._dirty_ranges.pop()
                since, until = min(since, previous_range[0]), max(until, previous_range[1])
            self._dirty_ranges.append([since, until, _REASON_CORRECTION])
        return [self._filter_tuples(pa.concat_tables(deltas), None)] if deltas else []

    def _filter_tuples(self, tuples: pa.Table, undeleted_mask: pa.Array | None) -> pa.Table:
        selection_mask = self.reader.compute_selection_mask(connections.to_single_batch(tuples), self._plan.condition)
        mask = combine_masks(selection_mask, undeleted_mask)
        return tuples if mask is None else tuples.filter(mask)

    def _flush_windows(self) -> None:
        """Publish all open windows, because the position may pass a tuple only once its delta is in the log."""
        assert self.state is not None
        if self._open_windows.is_spilled:
            for deltas in self._open_windows.merge_spilled_states():
                self._check_running()
                self._staged_deltas.stage_batch(deltas, self.state)
        elif not self._open_windows.is_empty:
            deltas = self._open_windows.merge_states()
            with self._stored_windows.open_snapshot() as find_rows:
                self._publish_deltas(deltas, encode_attachment(deltas), find_rows)
        elif self._has_uncommitted_position():
            self._commit_state(None)
        self._open_windows.clear()
        self._publish_staged_deltas()

    def _publish_staged_deltas(self) -> None:
        """Finish a large flush. After a restart, call it before consuming any input, since it commits the position."""
        if self._staged_deltas.is_empty:
            return
        self._stored_windows.flush_table()
        with self._stored_windows.open_snapshot() as find_rows:
            for attachment in self._staged_deltas.pop_attachments():
                self._check_running()
                if attachment:
                    self._publish_deltas(arrow.from_ipc(attachment), attachment, find_rows)
                else:
                    self._count_lost_records(1)

    def _publish_deltas(self, deltas: pa.Table, attachment: bytes | memoryview, find_rows: RowFinder) -> None:
        revisions, dropped = self._stored_windows.compute_revisions(self._plan, deltas, find_rows)
        if dropped:
            self._record_dropped(dropped)
        self._commit_state(revisions, attachment)

    def _has_uncommitted_position(self) -> bool:
        remote = self.remote_sources
        return self.next_record != self.resume_record or remote.site_positions != remote.committed_positions

    def _record_dropped(self, dropped: pa.RecordBatch) -> None:
        """Count the dropped tuples, or defer their windows if a paused archiver of its table may have them."""
        if not any(map(_is_paused_input, self.target.table.republishers)):
            self._dropped_tuples += pc.sum(dropped[COUNT]).as_py()
            return
        since, until = get_time_range(dropped)
        # One range, however long the pause.
        if self._deferred_ranges and self._deferred_ranges[-1][2] == _REASON_CORRECTION:
            earlier_since, earlier_until, _ = self._deferred_ranges.pop()
            since, until = min(since, earlier_since), max(until, earlier_until)
        self._deferred_ranges.append([since, until, _REASON_CORRECTION])

    def _commit_state(
        self, revisions: pa.RecordBatch | None, attachment: bytes | memoryview = b"", **fields: object
    ) -> None:
        assert self.state is not None
        state = {
            "next": self.next_record,
            "serial": self.state["serial"] + 1,
            "dirty": list(self._dirty_ranges),
            **self._staged_deltas.get_state_fields(),
            **fields,
        }
        state["sites"] = self.remote_sources.site_positions
        state |= {"deferred": list(self._deferred_ranges), "deleted_counts": list(self._deleted_counts)}
        state["dropped_tuples"] = self._dropped_tuples
        # Staged records cannot be trimmed, so waiting for a trim could be a deadlock.
        may_exceed_limit = self.retained_target_record is not None
        self._stored_windows.commit_state(state, revisions, attachment, may_exceed_limit)
        self.state = state

    def _recompute_range(self, since: int, until: int, reason: str) -> Restated:
        lower_rollups, period = self._list_lower_rollups(), self._plan.period
        since = max(since - since % period, MIN_TIMESTAMP_MICROS)
        until = min(until + -until % period, MAX_TIMESTAMP_MICROS)
        with ExitStack() as stack:
            # A lower roll-up's history has only its newest revisions, so it must not advance past this one.
            for lower_rollup in lower_rollups:
                stack.enter_context(lower_rollup.lock)
            uses_raw_tuples = (
                reason == _REASON_CORRECTION
                and any(lower_rollup._stored_windows.may_be_expired(since) for lower_rollup in lower_rollups[:1])
                and not any(lower_rollup.definition.is_paused or lower_rollup.error for lower_rollup in lower_rollups)
            )
            for lower_rollup in reversed(lower_rollups) if uses_raw_tuples else ():
                reads_log = lower_rollup._lower_rollup is not None
                lower_rollup.run_locked(partial(lower_rollup._commit_input, reads_log))
            # History reflects every DELETE in the log, so a correction needs the counts of them all.
            self._commit_input(reads_log=bool(lower_rollups) or reason != _REASON_START)
            select_stored = self._stored_windows.prepare_scan(since, until, self._stored_windows.may_be_expired(since))
            source = self._read_source(stack, since, until, uses_raw_tuples)
            connection = stack.enter_context(self._stored_windows.open_comparison(source.select, select_stored))
            if reason == _REASON_START:
                return self._replace_windows(connection, MIN_TIMESTAMP_MICROS, MIN_TIMESTAMP_MICROS)
            expired_until = min(self._stored_windows.find_complete_since(since), until)
            restated = self._replace_windows(connection, source.find_complete_since(), expired_until)
            if since < expired_until:  # An expired window that lost all its tuples gets no revision.
                no_rows = pa.RecordBatch.from_pylist([], self.target.table.schema)
                self._commit_state(no_rows, restated=[since, expired_until])
            return restated

    def _commit_input(self, reads_log: bool) -> None:
        self._publish_staged_deltas()
        if reads_log:
            self.consume_local_log()
        self._flush_windows()

    def _read_source(self, stack: ExitStack, since: int, until: int, uses_raw_tuples: bool) -> _SourceStates:
        """Return the states recomputed from history.

        With `uses_raw_tuples`, the lower roll-up's expired windows are recomputed from its own source.
        """
        history = self._history
        complete_since = history.find_complete_since(since)
        select_history = stack.enter_context(history.open_scan(since, until, self.get_consumed_ranges()))

        def select_states(tuples_sql: str) -> str:
            return history.build_states_sql(self._plan, tuples_sql, since, until)

        from_history = _SourceStates(
            lambda connection: select_states(select_history(connection)),
            lambda: max(complete_since, history.find_complete_since(since)),
        )
        if not (uses_raw_tuples and (lower_rollup := self._lower_rollup) and complete_since > MIN_TIMESTAMP_MICROS):
            return from_history
        expired_until = min(complete_since + PURGE_MARGIN_MICROS, until)
        expired_until = min(expired_until + -expired_until % lower_rollup._plan.period, MAX_TIMESTAMP_MICROS)
        if expired_until <= since:
            return from_history
        lower_source = lower_rollup._read_source(stack, since, expired_until, uses_raw_tuples)
        if (lower_complete_since := lower_source.find_complete_since()) >= complete_since:
            return from_history
        columns = ", ".join(map(quote_identifier, self.source.table.schema.names))
        is_recomputed = layout.build_scope_condition([(None, lower_complete_since, expired_until)], None)

        def build_select(connection: Connection) -> str:
            recomputed = lower_rollup._plan.build_revisions_sql(lower_source.select(connection))
            return select_states(f"""
                SELECT {columns} FROM ({select_history(connection)}) WHERE NOT {is_recomputed}
                UNION ALL FROM ({recomputed}) AS recomputed({columns}) WHERE {is_recomputed}
            """)

        return _SourceStates(build_select, lambda: max(lower_complete_since, lower_source.find_complete_since()))

    def _replace_windows(self, connection: Connection, complete_since: int, expired_until: int) -> Restated:
        """Publish `recomputed_states` in place of `stored_states`, for each window whose tuples are all in history.

        This is true from `complete_since` on. Before it, the counts must agree, which needs a window that is still
        stored: one from `expired_until` on.
        """
        is_expired = f"RgmaTimestamp < {layout.format_timestamp(expired_until)}"
        is_safe = (
            f"RgmaTimestamp >= {layout.format_timestamp(complete_since)} "
            f"OR (NOT {is_expired} AND sum(recomputed) + sum(deleted) >= sum(stored))"
        )
        deleted_counts.register_counts(connection, self._deleted_counts)
        connection.execute(f"""
            CREATE TEMP TABLE windows AS
            SELECT RgmaTimestamp, sum(stored) AS stored, sum(recomputed) AS recomputed, {is_safe} AS is_safe
            FROM (
                SELECT RgmaTimestamp, {COUNT} AS stored, 0 AS recomputed, 0 AS deleted FROM stored_states
                UNION ALL SELECT RgmaTimestamp, 0, {COUNT}, 0 FROM recomputed_states
                UNION ALL SELECT RgmaTimestamp, 0, 0, deleted FROM deleted_counts
            ) GROUP BY RgmaTimestamp HAVING sum(stored) + sum(recomputed) > 0
        """)
        same_row_key = layout.build_same_row_condition(self.target.table, HISTORY)
        emptied_rows = f"(FROM stored_states AS existing ANTI JOIN recomputed_states AS incoming ON {same_row_key})"
        states_sql = f"FROM recomputed_states UNION ALL BY NAME {self._plan.build_empty_states_sql(emptied_rows)}"
        in_safe_window = "RgmaTimestamp IN (SELECT RgmaTimestamp FROM windows WHERE is_safe)"
        sql = self._plan.build_revisions_sql(f"FROM ({states_sql}) WHERE {in_safe_window}") + " ORDER BY RgmaTimestamp"
        batch_length = self.definition.options["max_elements"] or MAX_MEMORY_STATES
        for revisions in connection.sql(sql).to_arrow_reader(batch_length):
            self._check_running()
            if len(revisions):
                self._commit_state(revisions)
        # Only after the last revision, so that a crash before it loses no count.
        self._deleted_counts = deleted_counts.filter_counts(connection, f"NOT {in_safe_window}")
        ((restated_count, skipped_count),) = connection.sql(
            "SELECT count(*) FILTER (is_safe), count(*) FILTER (NOT is_safe) FROM windows"
        ).fetchall()
        skipped_windows = connection.sql(f"""
            SELECT epoch_us(RgmaTimestamp), {is_expired}, stored, recomputed FROM windows
            WHERE NOT is_safe ORDER BY 1 LIMIT {_MAX_WARNINGS}
        """).fetchall()
        warnings = [
            f"the window of {self.definition.name} at {wire.from_micros(start).isoformat()} was not restated: it "
            f"{'is past history_retention' if has_expired else f'counts {stored_count:,} tuples'}, "
            f"but history is incomplete and has {recomputed_count:,} tuples for it"
            for start, has_expired, stored_count, recomputed_count in skipped_windows
        ]
        if skipped_count > len(warnings):
            warnings[-1] += f"; {skipped_count - len(warnings):,} more windows were not restated"
        return Restated(restated_count, warnings)


def _is_paused_input(definition: RepublisherDefinition) -> bool:
    return definition.is_paused and (definition.type == ROLLUP or definition.options.get("kind") == HISTORY)
