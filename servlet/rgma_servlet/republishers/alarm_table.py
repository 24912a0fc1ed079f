"""A watch's table in the store: each key's latest tuple and its alarm state. Times are in epoch microseconds."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.common.clock import to_microseconds
from rgma_servlet.common.scheduler import Scheduler, Timer
from rgma_servlet.engine.connections import Connection, to_single_batch
from rgma_servlet.model.republishers import ENTER, EVENT, LEAVE, STALE, RepublisherDefinition
from rgma_servlet.model.tables import INSERT_TIME, TIMESTAMP, Column, Table
from rgma_servlet.republishers import alarm_transitions, row_lookup
from rgma_servlet.republishers.alarm_transitions import SINCE, STATUS
from rgma_servlet.republishers.stored_tuples import SelectBuilder
from rgma_servlet.republishers.uptime_intervals import UptimeIntervals
from rgma_servlet.store import layout, removal, rows
from rgma_servlet.store.archive.interface import ScanFilter, State
from rgma_servlet.store.layout import LATEST, REMOVED
from rgma_servlet.store.relations import Chunk
from rgma_servlet.store.retention_clock import RetentionClock
from rgma_servlet.store.segment_store import Store
from rgma_servlet.store.transaction import Transaction
from rgma_servlet.wal.table_log import TableLog

_ALARM_COLUMNS = (Column(SINCE, "BIGINT"), Column(STATUS, "TEXT"))
# What the due times and the order of a key's tuples depend on.
_CONTROL_NAMES = (SINCE, STATUS, TIMESTAMP.name, INSERT_TIME.name, "RgmaEpoch", "RgmaExpires", REMOVED)
_EVENT_TIME = "RgmaEventTime"
_PURGE_INTERVAL_SECONDS = 3600.0


def build_alarm_table(source_table: Table, watch_id: int) -> Table:
    # The alarm columns come first, since new columns are always appended.
    return replace(source_table, id=watch_id, columns=(*_ALARM_COLUMNS, *source_table.columns))


class TimedEvent(NamedTuple):
    """An event that is caused by elapsed time, not by a tuple."""

    event: str
    # SQL for the time at which it is due for a row, which is NULL if it never is.
    due_time_sql: str


class AlarmTable:
    """The methods that take a transaction from `begin_transaction` return events, with their time in RgmaTimestamp."""

    def __init__(
        self,
        definition: RepublisherDefinition,
        source: TableLog,
        target: TableLog,
        store: Store,
        retention_clock: RetentionClock,
        scheduler: Scheduler,
    ) -> None:
        self._watch_id = definition.id
        self._source = source
        self._store = store
        self._retention_clock = retention_clock
        self._hold_micros = to_microseconds(definition.options["hold"])
        self._output_columns = [column for column in target.table.columns if column.name != EVENT]
        self._purge_timer = Timer(scheduler, 0)
        self._table = build_alarm_table(source.table, definition.id)
        # None of `_timed_events` is due before `_next_due_time`, so most steps need not scan the table.
        self._timed_events: list[TimedEvent] = []
        self._next_due_time = -math.inf

    def ensure_table(self) -> None:
        """Create the table, or add the source's new columns to it."""
        table = build_alarm_table(self._source.table, self._watch_id)
        self._store.ensure_table(table)
        self._table = table

    def drop_table(self) -> None:
        self._purge_timer.cancel()
        self._store.drop_table(self._watch_id)

    def read_state(self) -> State | None:
        return self._store.read_republisher_state(self._watch_id)

    def begin_transaction(self, state: State) -> AbstractContextManager[Transaction]:
        """Return a transaction that commits with the final value of `state`."""
        return self._store.begin_republisher_transaction(self._watch_id, state)

    def purge_tombstones_if_due(self) -> None:
        if self._purge_timer.is_due:
            with self._store.begin_transaction(self._table, is_durable=False) as transaction:
                removal.purge_tombstones(transaction, self._retention_clock.now())
            self._purge_timer.start(_PURGE_INTERVAL_SECONDS)

    def read_unprocessed_tuples(self, build_select: SelectBuilder) -> pa.Table:
        """Return the selected tuples, except those already processed, which would clear their key's stale alarm."""
        with self._store.open_session() as connection:
            return connection.sql(f"""
                SELECT incoming.* FROM ({build_select(connection)}) AS incoming
                ANTI JOIN {self._store.prepare_relation(connection, self._table, LATEST)} AS existing
                ON {layout.build_same_row_condition(self._table, LATEST)}
                AND (existing.RgmaTimestamp, existing.RgmaInsertTime)
                    >= (incoming.RgmaTimestamp, incoming.RgmaInsertTime)
                ORDER BY {layout.REPLACING_ORDER}
            """).to_arrow_table()

    def add_tuples(self, transaction: Transaction, tuples: pa.Table) -> list[pa.Table]:
        """Store `tuples` and update their keys' alarms. They have the extra column RgmaMatches."""
        if not len(tuples):
            return []
        schema = transaction.schemas[LATEST]
        batch = schema.concat_batches([to_single_batch(tuples)])
        if stored_rows := self._read_stored_rows(transaction, batch):
            batch = schema.concat_batches([stored_rows, batch])
        new_rows, events = alarm_transitions.apply_tuples(batch, self._table, self._hold_micros)
        self._replace_rows(transaction, new_rows)
        if not events:
            return []
        indices, event_types, times = map(pa.array, zip(*events, strict=True))
        return [self._build_events(batch.take(indices), event_types, times)]

    def remove_keys(self, transaction: Transaction, condition: str, time: int, is_delete: bool = False) -> pa.Table:
        """Replace the rows that satisfy `condition` by tombstones. With `is_delete`, also erase superseded rows."""
        has_alarm = f"{STATUS} IS NOT NULL AND {REMOVED} IS NULL AND {condition}"
        events = self._emit_events(transaction, LEAVE, has_alarm, str(time))
        removal.remove_tuples(transaction, LATEST, condition, time)
        if is_delete:
            removal.request_erasure(transaction)
        return events

    def has_due_keys(self, now: int, uptime: UptimeIntervals | None) -> bool:
        """Return whether `emit_due_events` has work at `now`."""
        timed_events = self._list_timed_events(uptime)
        if timed_events != self._timed_events or self._next_due_time <= now:
            self._timed_events, self._next_due_time = timed_events, -math.inf
            with self._store.open_session() as connection:
                scan_filter = ScanFilter(columns=[name.lower() for name in _CONTROL_NAMES])
                rows_sql = self._store.prepare_relation(connection, self._table, LATEST, scan_filter)
                self._next_due_time = self._find_next_due_time(connection, rows_sql)
        return self._next_due_time <= now

    def emit_due_events(self, transaction: Transaction, now: int) -> list[pa.Table]:
        # A key leaves when the watch notices the expiry, since a change of retention can make it due in the past.
        return [
            self._emit_events(transaction, event, f"{due_time} <= {now}", str(now) if event == LEAVE else due_time)
            for event, due_time in self._timed_events
        ]

    def _list_timed_events(self, uptime: UptimeIntervals | None) -> list[TimedEvent]:
        enter_time, timed_events = f"{SINCE} + {self._hold_micros}", []
        stale_time = uptime.build_stale_time_sql("epoch_us(RgmaInsertTime)") if uptime else None
        if self._hold_micros:
            is_pending = f"{STATUS} IS NULL" + (f" AND {enter_time} <= {stale_time}" if stale_time else "")
            timed_events.append(TimedEvent(ENTER, f"CASE WHEN {is_pending} THEN {enter_time} END"))
        if stale_time:
            is_fresh = f"{REMOVED} IS NULL AND {STATUS} IS DISTINCT FROM '{STALE}'"
            return [*timed_events, TimedEvent(STALE, f"CASE WHEN {is_fresh} THEN {stale_time} END")]
        expiry_time = "epoch_us(RgmaExpires)"
        if (retention := layout.get_retention_micros(self._source.table, LATEST)) is not None:
            expiry_time = f"coalesce({expiry_time}, epoch_us(RgmaTimestamp) + {retention})"
        return [*timed_events, TimedEvent(LEAVE, f"CASE WHEN {STATUS} = '{ENTER}' THEN {expiry_time} END")]

    def _find_next_due_time(self, connection: Connection, rows_sql: str) -> float:
        minima = ", ".join(f"min({due_time})" for _, due_time in self._timed_events)
        (due_times,) = connection.execute(f"SELECT {minima} FROM {rows_sql}").fetchall()
        return min((time for time in due_times if time is not None), default=math.inf)

    def _read_stored_rows(self, transaction: Transaction, tuples: pa.RecordBatch) -> pa.RecordBatch | None:
        """Return the rows of the keys in `tuples`, if there are any. Their values are read only if they are needed."""
        schema, relation = transaction.schemas[LATEST], transaction.get_relation(LATEST)
        key_columns = {
            name: alarm_transitions.get_column(tuples, name, schema.fields[name].type)
            for name in (*schema.key, TIMESTAMP.name)
        }
        keys = rows.keep_last_rows(pa.record_batch(key_columns), schema.key)
        find_rows = partial(
            row_lookup.find_rows, transaction.connection, transaction.create_scanner(LATEST), schema, relation, keys
        )
        stored_rows = find_rows(_CONTROL_NAMES)
        if stored_rows and self._needs_values(stored_rows, tuples):
            stored_rows = find_rows([name for name in schema.sql_types if name not in schema.key])
        if not stored_rows:
            return None
        stored_rows = rows.set_columns(stored_rows, {name: keys[name] for name in schema.key})
        return stored_rows.filter(stored_rows[TIMESTAMP.name].is_valid())

    def _needs_values(self, stored_rows: pa.RecordBatch, tuples: pa.RecordBatch) -> bool:
        """Return whether an enter event may report the values of `stored_rows`, or `tuples` may merge with them."""
        pending_since = pc.min(stored_rows[SINCE].filter(stored_rows[STATUS].is_null())).as_py()
        if pending_since is not None and pending_since + self._hold_micros <= pc.max(tuples[INSERT_TIME.name]).value:
            return True
        return self._table.merge_fields and pc.is_in(stored_rows[TIMESTAMP.name], tuples[TIMESTAMP.name]).true_count > 0

    def _replace_rows(self, transaction: Transaction, new_rows: pa.RecordBatch) -> None:
        if not len(new_rows):
            return
        transaction.replace_rows(LATEST, new_rows)
        if self._timed_events:
            chunk = Chunk.from_batch(new_rows, transaction.schemas[LATEST])
            rows_sql = f"({transaction.create_scanner(LATEST).select_runs([chunk], _CONTROL_NAMES)})"
            self._next_due_time = min(self._next_due_time, self._find_next_due_time(transaction.connection, rows_sql))

    def _emit_events(self, transaction: Transaction, event: str, condition: str, time_sql: str) -> pa.Table:
        """Return `event` for each row that satisfies `condition`, and update the alarms of those rows."""
        sql = f"SELECT *, ({time_sql})::BIGINT AS {_EVENT_TIME} FROM {transaction.prepare_relation(LATEST)}"
        batch = to_single_batch(transaction.connection.sql(f"{sql} WHERE {condition}").to_arrow_table())
        event_types = pa.repeat(event, len(batch))
        if event != LEAVE:
            batch = rows.set_columns(batch, {STATUS: event_types})
        cleared_names = {ENTER: [], STALE: [SINCE], LEAVE: [SINCE, STATUS]}[event]
        self._replace_rows(transaction, batch.drop_columns([*cleared_names, _EVENT_TIME]))
        return self._build_events(batch, event_types, batch[_EVENT_TIME])

    def _build_events(self, event_rows: pa.RecordBatch, event_types: pa.Array, times: pa.Array) -> pa.Table:
        values = {
            column.name: alarm_transitions.get_column(event_rows, column.name, column.arrow_type)
            for column in self._output_columns
        }
        return pa.table(values | {EVENT: event_types, TIMESTAMP.name: times})
