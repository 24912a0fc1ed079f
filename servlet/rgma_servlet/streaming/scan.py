"""Evaluates a continuous query on the next range of its log. Consumers at the same position share the result."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma.cursor import Cursor
from rgma.error_codes import ErrorCode
from rgma.errors import GapError, PermanentError
from rgma_servlet.common.single_flight_cache import SingleFlightCache
from rgma_servlet.model.tables import INSERT_TIME, TUPLE_ID
from rgma_servlet.query.delete_filter import DeleteFilter
from rgma_servlet.query.frames import MAX_FRAME_ROWS, Frame, count_frame_rows, get_max_row_count
from rgma_servlet.sql.selection import Condition, ContinuousQuery, Projection, find_first_failing_row
from rgma_servlet.store import layout
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.segment_store import Store
from rgma_servlet.streaming.replay_retention import ReplayRetention
from rgma_servlet.streaming.scan_cache import (
    MAX_LOOKAHEAD_BYTES,
    RECORD_COLUMN,
    ROW_COLUMN,
    RecordRangeCache,
    add_offset_columns,
    get_row_offset,
)
from rgma_servlet.streaming.superseded_rows import SupersededRowFinder
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.spans import Span
from rgma_servlet.wal.table_log import TableLog

_MAX_CACHE_BYTES = 16 << 20
# With more values than this, filtering is faster than an index lookup followed by a sort into log order.
_MAX_INDEX_LOOKUP_VALUES = 32

# The scans of one round end at the same cursor, even if their queries differ.
_encode_cached_cursor = lru_cache(maxsize=16)(Cursor.encode)


class ScanRequest(NamedTuple):
    query: ContinuousQuery
    rule: Condition | None
    cursor: Cursor
    # The maximum number of rows in the frame.
    max_count: int | None


class ScanResult(NamedTuple):
    # None if no row matches.
    frame: Frame | None
    end_cursor: Cursor


class LogScanner:
    def __init__(
        self, applier: Applier, store: Store, delete_filter: DeleteFilter, superseded_row_finder: SupersededRowFinder
    ) -> None:
        self._superseded_row_finder = superseded_row_finder
        self._delete_filter = delete_filter
        self._applier = applier
        self._store = store
        self._retention = ReplayRetention()
        self.range_cache = RecordRangeCache()
        self._scan_cache = SingleFlightCache[ScanResult](
            _MAX_CACHE_BYTES, lambda scan: scan.frame.rows.get_total_buffer_size() if scan.frame else 0
        )

    def scan_next(self, log: TableLog, request: ScanRequest, end_record: int) -> ScanResult:
        """Scan the next range of records after the request's cursor, which must be before `end_record`.

        The scan may stop at `end_record`. Raises `GapError` at lost records, and `PermanentError`
        (`evaluation_failed`) if the query fails on the next tuple.
        """
        cursor, cutoff = request.cursor, request.cursor.retention_cutoff
        if cutoff is None or cursor.position.record < self._retention.find_replay_end(log, cutoff.time):
            return self._get_shared_scan(log, request, end_record)
        # The local replay has ended. Without the cutoff in its cache key, the consumer shares scans again.
        scan = self._get_shared_scan(log, request._replace(cursor=cursor._replace(retention_cutoff=None)), end_record)
        if not self._superseded_row_finder.has_remote_sites:
            return scan
        end_cursor = scan.end_cursor._replace(retention_cutoff=cutoff)  # The replay may continue at other sites.
        return ScanResult(scan.frame and replace_cursor(scan.frame, end_cursor), end_cursor)

    def _get_shared_scan(self, log: TableLog, request: ScanRequest, end_record: int) -> ScanResult:
        # With overlapping sites, the scan depends on remote state and cannot be cached.
        if request.cursor.changes_only and self._superseded_row_finder.find_overlapping_sites(log):
            return self._scan_with_filter(log, request, end_record)
        key = request, end_record, log.deletions_end
        return self._scan_cache.get_or_compute(key, lambda: self._run_scan(log, request, end_record))

    def _run_scan(self, log: TableLog, request: ScanRequest, end_record: int) -> ScanResult:
        equality_filter, cursor = request.query.equality_filter, request.cursor
        can_use_index = (
            equality_filter
            and len(equality_filter.allowed_values) <= _MAX_INDEX_LOOKUP_VALUES
            and not cursor.changes_only
        )
        if can_use_index and not self._delete_filter.get_deletions_from(log, cursor.position.record):
            # The filter path delivers the rows before the failing tuple, then reports it.
            with suppress(PermanentError):
                return self._scan_with_index(log, request, end_record)
        return self._scan_with_filter(log, request, end_record)

    def _scan_with_index(self, log: TableLog, request: ScanRequest, end_record: int) -> ScanResult:
        """Look up the equality filter's values in all cached indexed ranges, and index at most one more range.

        The first of many streams thus build the indexes that the others use, and no single scan is expensive.
        """
        query, _, cursor, max_count = request
        assert query.equality_filter
        next_record = cursor.position.record
        epoch, batches, match_count, scanned_bytes = log.segments.lineage.get_epoch_id(next_record), [], 0, 0
        overrides: dict[int, Vector] = {}
        while next_record < end_record and match_count < (max_count or MAX_FRAME_ROWS):
            cached_range = self.range_cache.find_indexed_range(log, query, next_record)
            record_range = cached_range or self.range_cache.get_indexed_range(log, query, next_record)
            # All cursors of a frame have the same epoch.
            if record_range.stop == next_record or record_range.epoch != epoch:
                break
            start_offset = max(cursor.position[2:], (next_record, 0))
            matches = record_range.find_tuples(query.equality_filter.allowed_values, start_offset)
            batches += matches
            if matches and cursor.retention_cutoff:
                overrides |= record_range.retention_overrides
            next_record = record_range.stop
            match_count += sum(map(len, matches))
            scanned_bytes += record_range.size
            if not cached_range or scanned_bytes >= MAX_LOOKAHEAD_BYTES:
                break
        if next_record == cursor.position.record:
            raise _create_gap_error(log, cursor)
        if not match_count:
            return ScanResult(None, move_cursor(cursor, epoch, next_record, 0))
        batch = pa.concat_batches(batches)
        if len(query.equality_filter.allowed_values) > 1:
            batch = batch.sort_by([(RECORD_COLUMN, "ascending"), (ROW_COLUMN, "ascending")])
        row_count = count_frame_rows(batch, get_max_row_count(query.projection.schema)) if match_count > 1 else 1
        next_offset = get_row_offset(batch, row_count) if row_count < len(batch) else (next_record, 0)
        tuples = batch[:row_count]
        visible_mask = self._get_visible_mask(log, request, tuples, overrides)
        condition = None if query.equality_filter.is_sufficient else query.condition
        tuples, rows = _evaluate_query(condition, query.projection, tuples, visible_mask)
        return _create_scan_result(request, tuples, rows, epoch, next_offset, end_record)

    def _get_visible_mask(
        self, log: TableLog, request: ScanRequest, tuples: pa.RecordBatch, overrides: Mapping[int, Vector]
    ) -> pa.Array | None:
        """Return a mask of the tuples that pass the row rule and the retention cutoff, or None if neither applies."""
        cutoff = request.cursor.retention_cutoff
        unexpired_mask = self._retention.get_unexpired_mask(log, cutoff, tuples, overrides) if cutoff else None
        return _intersect_masks(unexpired_mask, request.rule.evaluate(tuples) if request.rule else None)

    def _scan_with_filter(self, log: TableLog, request: ScanRequest, end_record: int) -> ScanResult:
        query, _, cursor, _ = request
        span, next_record, _, epoch, overrides = self.range_cache.get_range(log, cursor.position.record, end_record)
        if next_record == cursor.position.record:
            raise _create_gap_error(log, cursor)
        first_row = cursor.position.row
        if first_row >= len(span):
            return ScanResult(None, move_cursor(cursor, epoch, next_record, 0))
        all_tuples = add_offset_columns(span, query.metadata)
        max_row_count = get_max_row_count(query.projection.schema)
        batch = all_tuples.slice(first_row, count_frame_rows(span.tuples[first_row:], max_row_count))
        mask = self._get_became_latest_mask(log, span, batch, first_row) if cursor.changes_only else None
        if (retained_mask := self._delete_filter.get_retained_mask(log, span)) is not None:
            mask = _intersect_masks(mask, retained_mask.slice(first_row, len(batch)))
        mask = _intersect_masks(mask, self._get_visible_mask(log, request, batch, overrides))

        def evaluate_slice(start: int, row_count: int) -> tuple[pa.RecordBatch, pa.RecordBatch]:
            mask_slice = None if mask is None else mask.slice(start, row_count)
            return _evaluate_query(query.condition, query.projection, batch.slice(start, row_count), mask_slice)

        row_count = len(batch)
        while True:
            try:
                tuples, rows = evaluate_slice(0, row_count)
                break
            except PermanentError as error:
                if row_count == 1:
                    record, row = get_row_offset(batch, 0)
                    resume_cursor = move_cursor(cursor, epoch, record, row + 1)
                    raise _create_evaluation_error(error, query, span, first_row, resume_cursor) from None
                # Deliver as many tuples as fit in memory, or those before the one that fails.
                if error.code == ErrorCode.TOO_LARGE:
                    row_count = row_count // 4 or 1
                else:
                    row_count = find_first_failing_row(evaluate_slice, row_count) or 1
        next_row = first_row + row_count
        next_offset = get_row_offset(all_tuples, next_row) if next_row < len(span) else (next_record, 0)
        return _create_scan_result(request, tuples, rows, epoch, next_offset, end_record)

    def _get_became_latest_mask(self, log: TableLog, span: Span, batch: pa.RecordBatch, offset: int) -> pa.Array:
        """Return a mask of the rows of `batch` that became their key's latest tuple.

        `batch` starts at `offset` in `span`.
        """
        self._applier.catch_up(log)
        first_record, last_record = batch[RECORD_COLUMN][0].as_py(), batch[RECORD_COLUMN][-1].as_py()

        def get_membership_mask(kind: str) -> pa.Array:
            condition = f"RgmaRecord BETWEEN {first_record} AND {last_record} AND {layout.REMOVED} IS NULL"
            tuples = self._store.read_relation(
                log.table, kind, lambda relation: f"SELECT RgmaRecord, RgmaRow FROM {relation} WHERE {condition}"
            )
            packed_offsets = (
                pc.add(pc.shift_left(pc.subtract(rows[RECORD_COLUMN], first_record), 32), rows[ROW_COLUMN])
                for rows in (batch, tuples)
            )
            return pc.is_in(next(packed_offsets), next(packed_offsets).combine_chunks())

        tracking_start = self._store.get_progress(log.table.id).late_tracking_start
        if tracking_start is not None and first_record >= tracking_start:
            is_stored_in_latest = pc.is_in(batch[RECORD_COLUMN], pa.array(span.list_latest_records(), pa.int64()))
            became_latest = pc.and_not(is_stored_in_latest, get_membership_mask(layout.LATE))
        elif self._superseded_row_finder.has_remote_sites:
            # The snapshot was taken before this site had matching tuples.
            became_latest = get_membership_mask(layout.LATEST)
        else:
            reason = f"the store of {log.table.name} was restored or rebuilt since this snapshot; start a new one"
            raise GapError(ErrorCode.GAP, reason)
        if became_latest.true_count and (overlapping_sites := self._superseded_row_finder.find_overlapping_sites(log)):
            insert_times = span.build_metadata_column(INSERT_TIME).slice(offset, len(batch))
            tuples = span.tuples.slice(offset, len(batch)).append_column(INSERT_TIME.name, insert_times)
            is_superseded = self._superseded_row_finder.find_superseded(log, tuples, overlapping_sites)
            return pc.and_not(became_latest, is_superseded)
        return became_latest


def _intersect_masks(left: pa.Array | None, right: pa.Array | None) -> pa.Array | None:
    """Return the conjunction of two masks, where None selects every row."""
    if left is None or right is None:
        return right if left is None else left
    return pc.and_(left, right)


def replace_cursor(frame: Frame, cursor: Cursor) -> Frame:
    return replace(frame, fields=frame.fields | {"cursor": cursor.encode()}, encoded={})


def move_cursor(cursor: Cursor, epoch: int, record: int, row: int) -> Cursor:
    return cursor._replace(position=cursor.position._replace(epoch=epoch, record=record, row=row))


def _evaluate_query(
    condition: Condition | None, projection: Projection, tuples: pa.RecordBatch, visible_mask: pa.Array | None
) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    """Return the matching tuples and their projected rows.

    `visible_mask` is applied first, because an evaluation error would reveal the values of a hidden tuple.
    """
    tuples = tuples if visible_mask is None else _apply_mask(tuples, visible_mask)
    tuples = _apply_mask(tuples, condition.evaluate(tuples)) if condition else tuples
    return tuples, projection.apply(tuples)


def _apply_mask(tuples: pa.RecordBatch, mask: pa.Array) -> pa.RecordBatch:
    return tuples if mask.true_count == len(tuples) else tuples.filter(mask)


def _create_scan_result(
    request: ScanRequest,
    tuples: pa.RecordBatch,
    rows: pa.RecordBatch,
    epoch: int,
    next_offset: tuple[int, int],
    end_record: int,
) -> ScanResult:
    """Build the frame, truncated to `max_count` rows. `next_offset` is the (record, row) at which the scan stopped."""
    if request.max_count is not None and len(rows) > request.max_count:
        tuples, rows = tuples[: request.max_count], rows[: request.max_count]
        record, row = get_row_offset(tuples, -1)
        next_offset = record, row + 1
    end_cursor = move_cursor(request.cursor, epoch, *next_offset)
    if not len(rows):
        return ScanResult(None, end_cursor)
    fields = {"cursor": _encode_cached_cursor(end_cursor), "more": end_cursor.position.record < end_record}
    return ScanResult(Frame(rows, fields, (tuples[RECORD_COLUMN], tuples[ROW_COLUMN])), end_cursor)


def _create_gap_error(log: TableLog, cursor: Cursor) -> GapError:
    resume_record = log.skip_lost_records(cursor.position.record)
    reason = (
        f"a repair discarded records {cursor.position.record} to {resume_record - 1} of the log of {log.table.name}. "
        "A history query may still have their tuples; this error's cursor resumes after them"
    )
    return GapError(ErrorCode.GAP, reason, cursor=cursor._replace(position=log.get_position(resume_record)).encode())


def _create_evaluation_error(
    error: PermanentError, query: ContinuousQuery, span: Span, index: int, resume_cursor: Cursor
) -> PermanentError:
    (values,) = span.tuples.select(query.table.schema.names).slice(index, 1).to_pylist()
    formatted_values = ", ".join(f"{name}={value!s:.60}" for name, value in values.items())
    reason = (
        f"the query fails on tuple {span.build_metadata_column(TUPLE_ID)[index]} ({formatted_values:.500}): "
        f"{error.reason}"
    )
    return PermanentError(ErrorCode.EVALUATION_FAILED, reason, cursor=resume_cursor.encode())
