"""Reads and caches what queries need to know about a segment's file before they scan it: its footer and its summary."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rgma_servlet.common.single_flight_cache import SingleFlightCache
from rgma_servlet.store import summaries
from rgma_servlet.store.parquet_pages import ColumnPages
from rgma_servlet.store.relations import Segment
from rgma_servlet.store.segment_files import SegmentFiles
from rgma_servlet.store.summaries import RunIndex

_MAX_FOOTER_BYTES, _MAX_SUMMARY_BYTES, _MAX_RUN_INDEX_BYTES, _MAX_RANGE_BYTES = 24 << 20, 16 << 20, 16 << 20, 2 << 20
# Estimates of the memory that the metadata of a column chunk takes with its pages, and a `ValueRange`.
_BYTES_PER_COLUMN_CHUNK, _BYTES_PER_RANGE = 1536, 160


class Footer(NamedTuple):
    metadata: pq.FileMetaData
    column_indices: dict[str, int]
    # The text columns that are dictionary-encoded.
    dictionary_names: list[str]
    # For each row group: its first row, and the minimum and maximum of the text columns that have statistics.
    first_rows: list[int]
    text_ranges: list[dict[str, tuple[str, str]]]
    # By row group and column name. `RowGroupReader` adds a chunk's pages when it first reads it.
    pages: dict[tuple[int, str], ColumnPages]


class ValueRange(NamedTuple):
    """The values of a numeric or timestamp column in one row group, without NULLs. Times are in epoch microseconds."""

    minimum: float
    maximum: float
    value_count: int


class SegmentMetadata:
    """It is thread-safe. The segments must be pinned. A file never changes, so no cache entry becomes stale."""

    def __init__(self, segment_files: SegmentFiles) -> None:
        self._segment_files = segment_files
        self._footers = SingleFlightCache(_MAX_FOOTER_BYTES, _estimate_footer_size)
        self._summaries = SingleFlightCache[pa.RecordBatch](_MAX_SUMMARY_BYTES, pa.RecordBatch.get_total_buffer_size)
        self._run_indexes = SingleFlightCache(_MAX_RUN_INDEX_BYTES, RunIndex.estimate_size)
        self._ranges = SingleFlightCache[list[ValueRange]](
            _MAX_RANGE_BYTES, lambda ranges: _BYTES_PER_RANGE * len(ranges)
        )

    def get_footer(self, segment: Segment) -> Footer:
        def read_footer() -> Footer:
            with pa.OSFile(str(self._segment_files.verify_segment(segment))) as file:
                return parse_footer(pq.read_metadata(file))

        return self._footers.get_or_compute(segment.name, read_footer)

    def get_summary(self, segment: Segment, names: Iterable[str]) -> pa.RecordBatch:
        """See `summaries.read_summary`."""
        key = segment.name, frozenset(names)
        return self._summaries.get_or_compute(key, lambda: self._read_summary(segment, key[1]))

    def get_run_index(self, segment: Segment, names: Iterable[str]) -> RunIndex:
        """Return the index of the summary of `segment` by those of the text columns `names` that it has."""
        key = segment.name, frozenset(names)
        return self._run_indexes.get_or_compute(key, lambda: RunIndex(self._read_summary(segment, key[1])))

    def get_value_ranges(self, segment: Segment, name: str) -> list[ValueRange]:
        """Return the range of the column `name` in each row group that has statistics of it."""
        if name not in segment.column_names:
            return []
        return self._ranges.get_or_compute(
            (segment.name, name), lambda: _list_value_ranges(self.get_footer(segment), name)
        )

    def _read_summary(self, segment: Segment, names: frozenset[str]) -> pa.RecordBatch:
        return summaries.read_summary(self._segment_files.verify_segment(segment), segment, names)


def _estimate_footer_size(footer: Footer) -> int:
    return int(_BYTES_PER_COLUMN_CHUNK * footer.metadata.num_row_groups * footer.metadata.num_columns)


def parse_footer(metadata: pq.FileMetaData) -> Footer:
    row_groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    first_chunks = enumerate(map(row_groups[0].column, range(metadata.num_columns)))
    text_chunks = {index: chunk for index, chunk in first_chunks if chunk.physical_type == "BYTE_ARRAY"}
    text_ranges = [
        {
            chunk.path_in_schema: (statistics.min, statistics.max)
            for index, chunk in text_chunks.items()
            if (statistics := row_group.column(index).statistics) and statistics.has_min_max
        }
        for row_group in row_groups
    ]
    return Footer(
        metadata,
        {name: index for index, name in enumerate(metadata.schema.names)},
        [chunk.path_in_schema for chunk in text_chunks.values() if chunk.has_dictionary_page],
        list(accumulate((row_group.num_rows for row_group in row_groups), initial=0)),
        text_ranges,
        {},
    )


def _list_value_ranges(footer: Footer, name: str) -> list[ValueRange]:
    metadata, index = footer.metadata, footer.column_indices[name]
    return [
        ValueRange(statistics.min_raw, statistics.max_raw, statistics.num_values)
        for row_group in map(metadata.row_group, range(metadata.num_row_groups))
        if (statistics := row_group.column(index).statistics) and statistics.has_min_max
    ]
