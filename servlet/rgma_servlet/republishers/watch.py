"""The watch: tracks each key's latest tuple, and publishes an event when the key enters, leaves or becomes stale.

Events commit to its `AlarmTable` with the log position, and are then published under the commit's serial number, so a
crash between the two duplicates none.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rgma.codec import arrow
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.engine import connections
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.republishers.alarm_table import AlarmTable
from rgma_servlet.republishers.alarm_transitions import MATCHES
from rgma_servlet.republishers.log_reader import LogReader, combine_masks
from rgma_servlet.republishers.publisher import RowPublisher
from rgma_servlet.republishers.remote_sources import RemoteLogSources, RemoteRemoval
from rgma_servlet.republishers.runner import Runner
from rgma_servlet.republishers.scope import derive_scope
from rgma_servlet.republishers.stored_tuples import StoredTupleReader
from rgma_servlet.republishers.uptime_intervals import UptimeIntervals
from rgma_servlet.sql.selection import wrap_in_try
from rgma_servlet.store import apply_records, rows
from rgma_servlet.store.archive.interface import ScanFilter, State
from rgma_servlet.store.layout import LATEST, REMOVED
from rgma_servlet.store.transaction import Transaction
from rgma_servlet.wal.records import Cleanup, LogEntry
from rgma_servlet.wal.spans import Span

# Updates the alarm table and returns the events, each with its event time in RgmaTimestamp.
StateUpdate = Callable[[Transaction], list[pa.Table]]


class Watch(Runner):
    """Runs one watch.

    Keys of its stored state: "next", the next log record; "serial", the commit counter; "started"; "scope"; "runs", the
    uptime intervals; "events", those of the last commit; and "time", the last event time.
    """

    poll_interval_seconds = 0.2
    max_batch_bytes = 16 << 20
    allows_partial_start = True

    def __init__(
        self,
        reader: LogReader,
        remote_sources: RemoteLogSources,
        stored_tuples: StoredTupleReader,
        alarms: AlarmTable,
        publisher: RowPublisher,
        clock: Clock,
    ) -> None:
        super().__init__(reader, remote_sources, publisher.target)
        self._stored_tuples = stored_tuples
        self._alarms = alarms
        self._publisher = publisher
        self._clock = clock
        self._stale_after_micros = to_microseconds(reader.definition.options["stale_after"] or 0)
        self._start_time = clock.now()
        self._uptime: UptimeIntervals | None = None

    def drop_storage(self) -> None:
        self._alarms.drop_table()

    def _load_state(self) -> State:
        self._alarms.ensure_table()
        published_serial = (self._publisher.read_published_state() or {"serial": 0})["serial"]
        initial_state: State = {
            "next": self.start_record,
            "serial": published_serial,
            "started": False,
            "events": None,
            "time": 0,
        }
        self.state = state = self._alarms.read_state() or initial_state
        if self._stale_after_micros:
            self._uptime = UptimeIntervals(self._start_time, self._stale_after_micros, state.get("runs", ()))
        if state["serial"] > published_serial:
            self._publish_events()
        return state

    def _process_sources(self, force: bool) -> None:
        assert self.state is not None
        now = self._clock.now()
        if not self.state["started"]:
            self._load_stored_tuples([])
        if (scope := self._get_scope()) != self.state.get("scope"):
            out_of_scope = f"{wrap_in_try(scope or 'true')} IS NOT TRUE"
            self._commit_state(
                lambda transaction: [self._alarms.remove_keys(transaction, out_of_scope, now)], scope=scope
            )
        self.consume_local_log()
        self.consume_remote_logs(force)
        if self._alarms.has_due_keys(now, self._uptime):
            self._commit_state(lambda transaction: self._alarms.emit_due_events(transaction, now))
        if self._uptime and self._uptime.is_save_due(self.state.get("runs", ()), now):
            self._commit_state(lambda _: [], runs=self._uptime.list_intervals(now))
        self._alarms.purge_tombstones_if_due()

    def _get_scope(self) -> str | None:
        """Return the scope, which narrows when an agent first writes one of the condition's columns as a tag."""
        table = self.source.table
        return derive_scope(self.definition.options["condition"], table.tag_columns.union(table.key))

    def _load_stored_tuples(self, sites: list[str]) -> None:
        """Load the latest tuples of all reachable sites, since an archiver in `sites` may have any site's keys."""
        scan = self._stored_tuples.open_scan(
            LATEST,
            ScanFilter(),
            self.get_consumed_ranges(),
            excluded_sites=self.remote_sources.list_unreachable_sites(),
            defer_unreachable_archivers=True,  # They must delay no alarm. Their tuples are added when they respond.
        )
        with scan as build_select:
            tuples = self._alarms.read_unprocessed_tuples(build_select)
        self._alarms.ensure_table()
        tuples = self.reader.conform_to_schema(tuples)
        self._commit_state(lambda transaction: self._process_tuples(transaction, tuples, None), started=True)

    def _process_local_entries(self, entries: list[LogEntry]) -> None:
        table = self.source.table
        self._alarms.ensure_table()
        groups = list(apply_records.group_records(entries, table))
        undeleted_masks = [
            self.reader.compute_undeleted_mask(group) if isinstance(group, Span) else None for group in groups
        ]

        def update_state(transaction: Transaction) -> list[pa.Table]:
            events = []
            for group, undeleted_mask in zip(groups, undeleted_masks, strict=True):
                if isinstance(group, Span):
                    tuples = rows.to_stored_form(group, table, LATEST)
                    events += self._process_tuples(transaction, tuples, undeleted_mask)
                elif isinstance(group.content, Cleanup):
                    condition = self.build_local_cleanup_condition(group.content)
                    is_delete = group.content.producer_ids is None
                    events.append(self._alarms.remove_keys(transaction, condition, group.time, is_delete))
            return events

        self._commit_state(update_state, next=entries[-1].number + 1)

    def _process_remote_groups(self, groups: list[pa.Table | RemoteRemoval]) -> None:
        self._alarms.ensure_table()

        def update_state(transaction: Transaction) -> list[pa.Table]:
            events = []
            for group in groups:
                if isinstance(group, RemoteRemoval):
                    is_delete = group.cleanup.producer_ids is None
                    events.append(self._alarms.remove_keys(transaction, group.condition, group.time, is_delete))
                else:
                    events += self._process_tuples(transaction, self.reader.conform_to_schema(group), None)
            return events

        self._commit_state(update_state)

    def _process_tuples(
        self, transaction: Transaction, tuples: pa.Table, undeleted_mask: pa.Array | None
    ) -> list[pa.Table]:
        reader, table, options = self.reader, self.source.table, self.definition.options
        batch = connections.to_single_batch(tuples)
        is_present = combine_masks(reader.compute_selection_mask(batch, None), undeleted_mask, batch[REMOVED].is_null())
        assert is_present is not None
        is_match = combine_masks(is_present, reader.compute_selection_mask(batch, options["condition"]))
        tuples = rows.convert_to_tombstones(tuples, table, pc.invert(is_present))
        tuples = tuples.append_column(MATCHES, is_match)
        if scope := reader.compile_condition(self._get_scope()):
            is_in_scope = scope.evaluate(batch)
            if table.tag_columns:  # A tombstone has its key but no tags.
                is_in_scope = pc.or_kleene(is_in_scope, batch[REMOVED].is_valid())
            tuples = tuples.filter(is_in_scope)
        if table.merge_fields and (condition := reader.compile_condition(options["condition"])):
            # A partial point that lacks one of the condition's fields does not affect the alarm.
            field_names = set(condition.column_names).difference(table.key, table.tag_columns)
            if field_masks := [tuples[name].is_valid() for name in field_names]:
                tuples = tuples.filter(pc.or_(reduce(pc.and_, field_masks), tuples[REMOVED].is_valid()))
        return self._alarms.add_tuples(transaction, tuples)

    def _commit_state(self, update_state: StateUpdate, **fields: Any) -> None:
        assert self.state is not None
        state = {**self.state, **fields, "serial": self.state["serial"] + 1, "events": None}
        state |= self.remote_sources.get_state()
        with self._alarms.begin_transaction(state) as transaction:
            if events := [event_batch for event_batch in update_state(transaction) if len(event_batch)]:
                # Event times are made non-decreasing, so that a key's last event is also its latest tuple.
                all_events = pa.concat_tables(event_batch.sort_by(TIMESTAMP.name) for event_batch in events)
                times = pc.cumulative_max(all_events[TIMESTAMP.name], start=state["time"])
                all_events = all_events.drop_columns(TIMESTAMP.name).append_column(TIMESTAMP.name, times)
                schema = self.target.table.schema
                state |= {
                    "events": arrow.to_ipc(all_events.select(schema.names).cast(schema)),
                    "time": times[-1].as_py(),
                }
        self.state = state
        self._publish_events()

    def _publish_events(self) -> None:
        assert self.state is not None
        if events := self.state["events"]:
            batch = connections.to_single_batch(arrow.from_ipc(events))
            self._publisher.publish_rows(batch, {"serial": self.state["serial"]})
