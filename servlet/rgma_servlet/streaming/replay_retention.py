"""Filters a consumer's replay of the log, which still contains tuples that had expired when it was created."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from rgma.cursor import RetentionCutoff
from rgma_servlet.model.tables import TIMESTAMP, Table
from rgma_servlet.store import layout
from rgma_servlet.streaming.scan_cache import RECORD_COLUMN
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.table_log import TableLog


def create_cutoff(table: Table, now: int) -> RetentionCutoff:
    """Copy the table's retention periods at `now`, so that a later ALTER TABLE does not affect the consumer."""
    return RetentionCutoff(
        now, layout.get_retention_micros(table, layout.HISTORY), layout.get_retention_micros(table, layout.LATEST)
    )


class ReplayRetention:
    def __init__(self) -> None:
        # (log, cutoff time) -> the first record that the cutoff does not apply to.
        self.find_replay_end = lru_cache(maxsize=4096)(TableLog.find_first_record_at)

    def get_unexpired_mask(
        self, log: TableLog, cutoff: RetentionCutoff, tuples: pa.RecordBatch, overrides: Mapping[int, Vector]
    ) -> pa.Array:
        """Return a mask of the `tuples` that had not expired at `cutoff`, or were inserted after it.

        `overrides` is the `retention_overrides` of the record ranges that the tuples come from.
        """
        records, timestamps = tuples[RECORD_COLUMN], tuples[TIMESTAMP.name].view(pa.int64())

        def get_retained_mask(retention: int | None) -> pa.Array:
            if retention is None:
                return pa.repeat(True, len(tuples))
            return pc.greater(timestamps, cutoff.time - retention)

        records_by_retention = defaultdict(list)
        for record, vector in overrides.items():
            records_by_retention[_get_retention(vector, cutoff)].append(record)
        mask = get_retained_mask(cutoff.history_retention)
        for retention, matching_records in records_by_retention.items():
            has_retention = pc.is_in(records, pa.array(matching_records, pa.int64()))
            mask = pc.if_else(has_retention, get_retained_mask(retention), mask)
        return pc.or_(mask, pc.greater_equal(records, self.find_replay_end(log, cutoff.time)))


def _get_retention(vector: Vector, cutoff: RetentionCutoff) -> int | None:
    """Return the history retention. For a tuple stored only in latest, return the shorter of both retentions."""
    retentions = [vector.history_retention or cutoff.history_retention]
    if vector.latest and not vector.history:
        retentions.append(vector.latest_retention or cutoff.latest_retention)
    return min(filter(None, retentions), default=None)
