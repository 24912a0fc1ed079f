"""Caches ranges of log records for continuous queries, either in log order or indexed by one text column.

Indexing a range costs about as much as filtering it three times. Any number of streams with an equality filter, such as
`host = 'wn1'`, then find their tuples without a scan.
"""

import threading
from bisect import bisect_left
from collections.abc import KeysView
from itertools import count, takewhile
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.common.single_flight_cache import SingleFlightCache
from rgma_servlet.model.tables import Column
from rgma_servlet.sql.selection import ContinuousQuery
from rgma_servlet.wal.records import LostRecord, Vector
from rgma_servlet.wal.spans import Span
from rgma_servlet.wal.table_log import TableLog

RECORD_COLUMN, ROW_COLUMN = "RgmaRecord", "RgmaRow"

_MAX_RANGE_BYTES, _MAX_RANGE_CACHE_BYTES = 2 << 20, 16 << 20
_MAX_INDEXED_RANGE_BYTES, _MAX_INDEX_CACHE_BYTES = 4 << 20, 64 << 20
_MAX_INDEXED_RANGES = 256
# Python's memory overhead for a string key in a dict, excluding its characters.
_KEY_OVERHEAD_BYTES = 150
# The memory of a decoded record, excluding its body.
_ENTRY_OVERHEAD_BYTES = 500
# How far one scan reads ahead. Less than the cache size, so that the next stream finds all those ranges cached.
MAX_LOOKAHEAD_BYTES = _MAX_INDEX_CACHE_BYTES * 3 // 4


class RecordRange(NamedTuple):
    """Consecutive records of a log. `size` is in bytes."""

    span: Span
    # The record after the last one. It equals the start record if that record is lost.
    stop: int
    size: int
    epoch: int
    # By record: the vectors whose retention may differ from the table's history retention.
    retention_overrides: dict[int, Vector]


class IndexedRange:
    """A record range whose tuples are grouped by the value of one text column, in log order within each group."""

    def __init__(self, start: int, record_range: RecordRange, column: str, metadata: tuple[Column, ...]) -> None:
        self.start, self.stop, self.epoch = start, record_range.stop, record_range.epoch
        self.retention_overrides = record_range.retention_overrides
        self._group_by_value: dict[str | None, int] = {}
        self.size = 0
        if len(record_range.span):
            encoded_column = pc.dictionary_encode(record_range.span.tuples[column], null_encoding="encode")
            sort_indices = pc.array_sort_indices(encoded_column.indices)
            self._tuples = add_offset_columns(record_range.span, metadata).take(sort_indices)
            # Dictionary codes are assigned in order of first appearance, which is also the order of the counts.
            group_sizes = encoded_column.indices.value_counts().field("counts")
            self._group_starts = [0, *pc.cumulative_sum(group_sizes).to_pylist()]
            self._group_by_value = dict(zip(encoded_column.dictionary.to_pylist(), count()))
            key_bytes = encoded_column.dictionary.nbytes + _KEY_OVERHEAD_BYTES * len(self._group_by_value)
            self.size = self._tuples.nbytes + key_bytes

    @property
    def values(self) -> KeysView[str | None]:
        """The distinct values of the indexed column."""
        return self._group_by_value.keys()

    def find_tuples(self, values: frozenset[str], start_offset: tuple[int, int]) -> list[pa.RecordBatch]:
        """Return a batch for each of `values` that occurs, with its tuples from `start_offset` (record, row) on."""
        groups = [self._group_by_value[value] for value in values if value in self._group_by_value]
        batches = [self._tuples[self._group_starts[group] : self._group_starts[group + 1]] for group in groups]
        if start_offset == (self.start, 0):
            return batches
        return [_slice_from_offset(tuples, start_offset) for tuples in batches]


class _IndexKey(NamedTuple):
    log: TableLog
    column_count: int
    column: str
    metadata: tuple[Column, ...]


def _get_index_key(log: TableLog, query: ContinuousQuery) -> _IndexKey:
    assert query.equality_filter
    return _IndexKey(log, len(log.table.columns), query.equality_filter.column, query.metadata)


class RecordRangeCache:
    def __init__(self) -> None:
        self._range_cache = SingleFlightCache[RecordRange](
            _MAX_RANGE_CACHE_BYTES, lambda record_range: record_range.size
        )
        self._index_lock = threading.Lock()  # So that no range is indexed twice.
        # Newest first, each with its index key. The list is replaced atomically, so readers need no lock.
        self._indexed_ranges: list[tuple[_IndexKey, IndexedRange]] = []

    def get_range(self, log: TableLog, start: int, end_record: int) -> RecordRange:
        key = log, len(log.table.columns), start, end_record
        return self._range_cache.get_or_compute(key, lambda: _read_range(log, start, _MAX_RANGE_BYTES, end_record))

    def find_indexed_range(self, log: TableLog, query: ContinuousQuery, record: int) -> IndexedRange | None:
        index_key = _get_index_key(log, query)
        for range_key, indexed_range in self._indexed_ranges:
            if indexed_range.start <= record < indexed_range.stop and range_key == index_key:
                return indexed_range
        return None

    def get_indexed_range(self, log: TableLog, query: ContinuousQuery, record: int) -> IndexedRange:
        """Return a range that contains `record`, indexed by the column of the query's equality filter.

        A cached range may start before `record`, so that streams at different positions share it.
        """
        with self._index_lock:
            return self.find_indexed_range(log, query, record) or self._build_index(log, query, record)

    def _build_index(self, log: TableLog, query: ContinuousQuery, record: int) -> IndexedRange:
        index_key = _get_index_key(log, query)
        starts = [indexed_range.start for range_key, indexed_range in self._indexed_ranges if range_key == index_key]
        stop = min((start for start in starts if start > record), default=None)
        record_range = _read_range(log, record, _MAX_INDEXED_RANGE_BYTES, stop)
        new_range = IndexedRange(record, record_range, index_key.column, index_key.metadata)
        cached_ranges = [(index_key, new_range), *self._indexed_ranges[:_MAX_INDEXED_RANGES]]
        while (
            len(cached_ranges) > 1
            and sum(indexed_range.size for _, indexed_range in cached_ranges) > _MAX_INDEX_CACHE_BYTES
        ):
            cached_ranges.pop()
        self._indexed_ranges = cached_ranges
        return new_range


def add_offset_columns(span: Span, metadata: tuple[Column, ...]) -> pa.RecordBatch:
    """Return the span's tuples with each one's record number, row index and `metadata` columns."""
    batch = span.tuples.append_column(RECORD_COLUMN, span.record_numbers).append_column(ROW_COLUMN, span.row_indices)
    for column in metadata:
        batch = batch.append_column(column.name, span.build_metadata_column(column))
    return batch


def get_row_offset(tuples: pa.RecordBatch, index: int) -> tuple[int, int]:
    """Return the (record, row) in the log of the tuple at `index`."""
    return tuples[RECORD_COLUMN][index].as_py(), tuples[ROW_COLUMN][index].as_py()


def _slice_from_offset(tuples: pa.RecordBatch, start_offset: tuple[int, int]) -> pa.RecordBatch:
    return tuples[bisect_left(range(len(tuples)), start_offset, key=lambda index: get_row_offset(tuples, index)) :]


def _read_range(log: TableLog, start: int, max_bytes: int, stop: int | None) -> RecordRange:
    entries = list(takewhile(lambda entry: not isinstance(entry.content, LostRecord), log.read(start, max_bytes, stop)))
    size = sum(entry.get_decoded_size(len(log.table.columns)) + _ENTRY_OVERHEAD_BYTES for entry in entries)
    overrides = {
        entry.number: vector
        for entry in entries
        if isinstance(vector := entry.content, Vector)
        and (vector.history_retention or (vector.latest and not vector.history))
    }
    return RecordRange(
        Span(entries, log.table), start + len(entries), size, log.segments.lineage.get_epoch_id(start), overrides
    )
