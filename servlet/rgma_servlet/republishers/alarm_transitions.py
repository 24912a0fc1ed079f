"""Applies a batch of tuples to the alarms of their keys. Python sees only the tuples that can change an alarm."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.model.republishers import ENTER
from rgma_servlet.model.tables import INSERT_TIME, TIMESTAMP, Table
from rgma_servlet.republishers.alarm_state import AlarmState
from rgma_servlet.store import ranks, rows

# The stored fields of `AlarmState`, and whether a tuple satisfies the watch's condition.
SINCE, STATUS, MATCHES = "RgmaSince", "RgmaStatus", "RgmaMatches"
_KEY_ID = "RgmaKeyId"


class Event(NamedTuple):
    # The index of the row whose values it reports.
    row_index: int
    type: str
    time: int


def apply_tuples(batch: pa.RecordBatch, table: Table, hold_micros: int) -> tuple[pa.RecordBatch, list[Event]]:
    """Return the new rows of the keys whose latest tuple changes, and the events.

    `batch` has the stored rows of the keys, in which MATCHES is NULL, and then the tuples in insertion order.
    """
    key_ids, key_count = ranks.compute_group_ids(batch, table.key)
    batch = batch.append_column(_KEY_ID, key_ids)
    new_rows = rows.keep_latest_rows(batch, table)
    new_rows = new_rows.filter(new_rows[MATCHES].is_valid())
    stored_indices = ranks.find_last_rows(key_ids[: batch[MATCHES].null_count], key_count).take(key_ids)
    alarms = {
        name: get_column(batch, name, arrow_type).take(stored_indices)
        for name, arrow_type in ((SINCE, pa.int64()), (STATUS, pa.string()))
    }
    batch = rows.set_columns(batch, alarms)
    changed_ids, changed_alarms, events = _run_state_machines(
        batch, _find_transitions(batch, new_rows[_KEY_ID], table), hold_micros
    )
    alarm_indices = pc.coalesce(
        pc.index_in(new_rows[_KEY_ID], changed_ids), pc.add(pc.index_in(new_rows[_KEY_ID], key_ids), len(changed_ids))
    )
    new_alarms = {name: pa.concat_arrays([changed_alarms[name], alarms[name]]).take(alarm_indices) for name in alarms}
    return rows.set_columns(new_rows, new_alarms).drop_columns([MATCHES, _KEY_ID]), events


def get_column(batch: pa.RecordBatch, name: str, arrow_type: pa.DataType) -> pa.Array:
    """Return a column of `batch`, which lacks those that are entirely NULL."""
    return batch[name].cast(arrow_type) if name in batch.schema.names else pa.nulls(len(batch), arrow_type)


def _find_transitions(batch: pa.RecordBatch, updated_key_ids: pa.Array, table: Table) -> pa.Array:
    """Return the indices of the rows that the state machines need, ordered by key and then by arrival.

    For each key whose alarm may change, these are the stored row and the tuples on either side of a change between
    matching and not matching. A late tuple does not count.
    """
    key_ids, has_alarm = batch[_KEY_ID], pc.or_(batch[SINCE].is_valid(), batch[STATUS].is_valid())
    may_change = pc.if_else(batch[MATCHES], pc.not_equal(batch[STATUS], ENTER).fill_null(True), has_alarm)
    changing_ids = key_ids.filter(pc.and_(may_change, pc.is_in(key_ids, updated_key_ids)))
    indices = pc.indices_nonzero(pc.is_in(key_ids, changing_ids))
    if not len(indices):
        return indices
    indices = indices.take(ranks.sort_ranks(ranks.compute_ranks(batch.take(indices), table.key)))
    key_numbers = key_ids.take(indices).dictionary_encode().indices.cast(pa.int64())
    time_ranks = pc.rank(batch[TIMESTAMP.name].take(indices), tiebreaker="dense").view(pa.int64())
    positions = pc.add(pc.multiply(key_numbers, len(indices) + 1), time_ranks)
    indices = indices.filter(pc.equal(positions, pc.cumulative_max(positions)))
    match_codes = batch[MATCHES].take(indices).cast(pa.int64()).fill_null(2)
    run_codes = pc.add(pc.multiply(key_ids.take(indices).cast(pa.int64()), 3), match_codes)
    differences = (pc.not_equal(pc.pairwise_diff(run_codes, period), 0).fill_null(True) for period in (1, -1))
    return indices.filter(pc.or_(*differences))


def _run_state_machines(
    batch: pa.RecordBatch, indices: pa.Array, hold_micros: int
) -> tuple[pa.Array, dict[str, pa.Array], list[Event]]:
    """Process the rows at `indices`. Return their distinct key ids, the alarm columns of those keys, and the events."""
    alarms: dict[int, AlarmState] = {}
    events, previous_index = [], 0
    columns = [batch[_KEY_ID], batch[MATCHES], batch[INSERT_TIME.name].view(pa.int64()), batch[SINCE], batch[STATUS]]
    values = zip(indices.to_pylist(), *(column.take(indices).to_pylist() for column in columns), strict=True)
    for index, key_id, is_match, arrival, since, status in values:
        alarm = alarms.get(key_id) or alarms.setdefault(key_id, AlarmState(since, status))
        if is_match is not None:
            if alarm.try_enter(arrival, hold_micros):  # The hold time elapsed before this tuple arrived.
                enter_time = (alarm.matching_since or 0) + hold_micros
                events.append(Event(index if is_match else previous_index, ENTER, enter_time))
            if event_type := alarm.process_tuple(is_match, arrival, hold_micros):
                events.append(Event(index, event_type, arrival))
        previous_index = index
    alarm_columns = {
        SINCE: pa.array([alarm.matching_since for alarm in alarms.values()], pa.int64()),
        STATUS: pa.array([alarm.status for alarm in alarms.values()], pa.string()),
    }
    return pa.array(list(alarms), batch[_KEY_ID].type), alarm_columns, events
