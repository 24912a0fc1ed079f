"""Compaction: merges small segments, and rewrites those with removed rows. Neither readers nor writers wait for it."""

import math
import threading
from collections.abc import Sequence

import pyarrow as pa

from rgma.error_codes import ErrorCode
from rgma.errors import RGMAError, TemporaryError
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.store import layout, merging, rows, scans
from rgma_servlet.store.flushing import Flusher
from rgma_servlet.store.layout import LATEST
from rgma_servlet.store.relations import RelationSchema, Segment
from rgma_servlet.store.retention_clock import RetentionClock
from rgma_servlet.store.segment_store import Store
from rgma_servlet.store.stored_table import StoredTable

# Decoded sizes. Smaller segments count as this size, since a file's fixed cost then dominates.
_MIN_SEGMENT_BYTES = 256 << 10
_MAX_SEGMENT_BYTES = 640 << 20
_MAX_INPUT_COUNT = 16
# A merge of fewer inputs waits until the table is idle.
_MIN_BUSY_INPUT_COUNT = 8
_IDLE_SECONDS = 5.0
# Merged segments must end within this time, and this fraction of the retention, so that their rows expire together.
_MAX_TIME_SPAN_MICROS = to_microseconds(86400)
_RETENTION_DIVISOR = 8
# A segment is sorted by key, so a query on its last minutes scans all of it. The segments that have a table's last ten
# minutes therefore join no merge that is large and starts over an hour earlier.
_RECENT_MICROS, _MAX_RECENT_SPAN_MICROS, _MAX_RECENT_BYTES = to_microseconds(600), to_microseconds(3600), 16 << 20
_TOMBSTONE_MARGIN_MICROS = to_microseconds(86400)


class Compactor:
    def __init__(self, store: Store, flusher: Flusher, retention_clock: RetentionClock, clock: Clock) -> None:
        self._store = store
        self._flusher = flusher
        self._retention_clock = retention_clock
        self._clock = clock
        # By table id: the commit time and the day at which an idle table last had nothing to compact.
        self._checked_versions: dict[int, tuple[float, int]] = {}
        self._is_stopping = False
        self.wakeup_event = threading.Event()

    def compact_tables(self) -> None:
        """Run at most one merge for each relation. Raises the first error, after trying the other tables."""
        errors, now = [], self._retention_clock.now()
        for stored_table in self._store.list_tables():
            version = stored_table.last_commit_time, now // _TOMBSTONE_MARGIN_MICROS
            if self._checked_versions.get(stored_table.id) == version or not stored_table.schemas:
                continue
            try:
                min_input_count = self._get_min_input_count(stored_table)
                results = [
                    self.compact_relation(stored_table, kind, min_input_count)
                    for kind in stored_table.committed.segments
                ]
            except RGMAError as error:
                errors += [] if stored_table.is_dropped or self._is_stopping else [error]
                continue
            if any(results):
                self.wakeup_event.set()
            elif min_input_count < _MIN_BUSY_INPUT_COUNT:
                self._checked_versions[stored_table.id] = version
        self._store.segment_files.remove_obsolete_files()
        if errors:
            raise errors[0]

    def compact_relation(self, stored_table: StoredTable, kind: str, min_input_count: int) -> bool:
        """Run one merge of the relation `kind`, if one is due. Return whether one was."""
        tombstone_cutoff = self._retention_clock.now() - layout.TOMBSTONE_LIFETIME_MICROS
        with self._store.segment_files.lock:
            relation = stored_table.state.get_relation(kind)
            schema = stored_table.schemas[kind]  # Second, so that it has every column of the segments.
            segments = relation.visible_segments
            selection = select_inputs(schema, segments, min_input_count, tombstone_cutoff - _TOMBSTONE_MARGIN_MICROS)
            if not (inputs := segments[selection]):
                return False
            self._store.segment_files.pin_files(names := [segment.name for segment in inputs])
        # A tombstone must stay while an earlier segment may have the row that it supersedes.
        may_drop_tombstones = schema.row_key is not None and not any(
            scans.may_share_row_keys(schema, earlier, segment)
            for earlier in segments[: selection.start]
            for segment in inputs
        )

        def filter_output(batch: pa.RecordBatch) -> pa.RecordBatch:
            if self._is_stopping:
                raise TemporaryError(ErrorCode.STOPPING, "the servlet stopped a compaction")
            if not may_drop_tombstones:
                return batch
            return rows.drop_tombstones(batch, tombstone_cutoff if kind == LATEST else None)

        try:
            with self._store.open_session() as connection:
                merged = merging.merge_segments(connection, self._store.segment_files, schema, inputs, filter_output)
        finally:
            self._store.segment_files.unpin_files(names)
        stored_table.replace_segments(kind, inputs, merged)
        return True

    def stop(self) -> None:
        self._is_stopping = True

    def _get_min_input_count(self, stored_table: StoredTable) -> int:
        now = self._clock.monotonic()
        if now - self._flusher.last_full_time < _IDLE_SECONDS:
            return _MAX_INPUT_COUNT
        return _MIN_BUSY_INPUT_COUNT if now - stored_table.last_flush_time < _IDLE_SECONDS else 2


def select_inputs(
    schema: RelationSchema, segments: Sequence[Segment], min_input_count: int, tombstone_cutoff: int
) -> slice[int, int, None]:
    """Return the range of `segments` to merge next, which may be empty."""
    if schema.kind == LATEST and segments:
        has_old_tombstones = any(
            segment.min_removal_time is not None and segment.min_removal_time < tombstone_cutoff for segment in segments
        )
        if has_old_tombstones or any(segment.erasure_count for segment in segments):
            return slice(0, len(segments))
    for index, segment in enumerate(segments):
        if segment.delete_conditions or 2 * segment.removed_count >= segment.row_count:
            return slice(index, index + 1)
    for start in range(len(segments) - min_input_count + 1):
        if end := _find_merge_end(schema, segments, start, min_input_count):
            return slice(start, end)
    return slice(0, 0)


def _find_merge_end(
    schema: RelationSchema, segments: Sequence[Segment], start: int, min_input_count: int
) -> int | None:
    """Return the end of the longest merge from `start` in which no input has more than two thirds of the size."""
    max_size, max_time_span = math.inf, math.inf
    if schema.kind != LATEST:  # Each query reads all segments of latest, so they have no limit.
        retention = layout.get_retention_micros(schema.table, layout.HISTORY)
        max_size, max_time_span = (
            _MAX_SEGMENT_BYTES,
            min(_MAX_TIME_SPAN_MICROS, (retention or math.inf) / _RETENTION_DIVISOR),
        )
    sizes, end_times, end = [], [], None
    for index, segment in enumerate(segments[start : start + _MAX_INPUT_COUNT], start):
        sizes.append(max(segment.decoded_size, _MIN_SEGMENT_BYTES))
        end_times.append(segment.bounds.max_time)
        is_tiny = sum(other.decoded_size for other in segments[start : index + 1]) <= _MIN_SEGMENT_BYTES
        if sum(sizes) > max_size or (max(end_times) - min(end_times) > max_time_span and not is_tiny):
            break
        is_recent = schema.kind != LATEST and end_times[-1] > segments[-1].bounds.max_time - _RECENT_MICROS
        is_long = end_times[-1] - segments[start].bounds.min_time > _MAX_RECENT_SPAN_MICROS
        if is_recent and is_long and sum(sizes) > _MAX_RECENT_BYTES:
            break
        if len(sizes) >= min_input_count and 3 * max(sizes) <= 2 * sum(sizes):
            end = index + 1
    return end
