"""Reads small selections of a relation with Arrow alone, because a DuckDB query has a fixed cost of milliseconds."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.sql.simple_select import SimpleSelect
from rgma_servlet.store import batches, rows, scans
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import LATEST, REMOVED
from rgma_servlet.store.relations import Chunk, Relation, RelationSchema, Segment
from rgma_servlet.store.row_group_reader import RowGroupReader
from rgma_servlet.store.segment_files import SegmentFiles
from rgma_servlet.store.segment_metadata import SegmentMetadata

# DuckDB takes over beyond these, since it reads in parallel, streams its result and can be interrupted.
_MAX_RESULT_BYTES = 32 << 20
_MAX_ROW_GROUPS = 64
_MAX_ROW_GROUPS_PER_SEGMENT = 3
_BATCH_ROWS = 8192
_LIVENESS_COLUMNS = (TIMESTAMP.name, "RgmaExpires", REMOVED)


class _RowGroup(NamedTuple):
    segment: Segment
    number: int
    # The start and the end of each sequence of matching rows, if the summary shows them.
    row_ranges: list[tuple[int, int]] | None


class ArrowScanner:
    """It is thread-safe. The segments that it reads must be pinned."""

    def __init__(self, segment_files: SegmentFiles, segment_metadata: SegmentMetadata) -> None:
        self._segment_files = segment_files
        self._segment_metadata = segment_metadata

    def select_rows(
        self,
        schema: RelationSchema,
        relation: Relation,
        select: SimpleSelect,
        scan_filter: ScanFilter,
        now: int,
        cutoff: int | None,
    ) -> list[pa.RecordBatch] | None:
        """Return the result of `select` on the rows that match `scan_filter` and have not expired, in batches.

        `now` and `cutoff` are those of `layout.build_purge_condition`. Return None if DuckDB should do the work.
        """
        names = {column.name for column in select.outputs.values()}.union(_LIVENESS_COLUMNS)
        limit = None if select.time_order else select.limit
        parts: Iterable[pa.RecordBatch] | None
        if schema.row_key is None or len(relation.list_runs()) <= 1:
            parts = self._read_runs(schema, relation, scan_filter, names, limit)
        else:
            parts = self._read_newest_rows(schema, relation, scan_filter, names)
        if parts is None:
            return None
        columns = list(select.outputs.values()) + [TIMESTAMP] * bool(select.time_order)
        result_schema = pa.schema([(column.name, column.arrow_type) for column in columns])
        results, size, row_count = [], 0, 0
        for part in parts:
            part = _drop_expired(rows.drop_tombstones(part, None), now, cutoff)
            part = part if limit is None else part[: limit - row_count]
            for offset in range(0, len(part), _BATCH_ROWS):
                results.append(_conform_batch(part.slice(offset, _BATCH_ROWS), result_schema))
                if (size := size + results[-1].nbytes) > _MAX_RESULT_BYTES:
                    return None
            if limit is not None and (row_count := row_count + len(part)) >= limit:
                break
        result = pa.Table.from_batches(results, result_schema)
        if select.time_order:
            order = pc.array_sort_indices(result.column(len(columns) - 1), order=select.time_order)
            result = result.remove_column(len(columns) - 1).take(order[: select.limit])
        result = result.slice(0, select.limit).rename_columns(list(select.outputs))
        return result.to_batches(_BATCH_ROWS) or [pa.RecordBatch.from_pylist([], result.schema)]

    def _read_newest_rows(
        self, schema: RelationSchema, relation: Relation, scan_filter: ScanFilter, names: set[str]
    ) -> list[pa.RecordBatch] | None:
        """As `_read_runs`, where later runs supersede rows. The filter must list the values of each key column."""
        text_values = scans.resolve_text_values(schema, scan_filter)
        if schema.kind != LATEST or not schema.key or not text_values.keys() >= set(schema.key):
            return None
        key_filter = ScanFilter(text_values={name.lower(): text_values[name] for name in schema.key})
        if (parts := self._read_runs(schema, relation, key_filter, names.union(text_values), None)) is None:
            return None
        if not (candidates := list(filter(len, parts))):
            return []
        newest_rows = rows.keep_last_rows(schema.concat_batches(candidates), schema.key)
        return [scans.filter_batch(newest_rows, text_values, scan_filter)]

    def _read_runs(
        self, schema: RelationSchema, relation: Relation, scan_filter: ScanFilter, names: set[str], limit: int | None
    ) -> Iterator[pa.RecordBatch] | None:
        """Return an iterator of the columns `names` of the matching rows, or None if too many would be read."""
        text_values = scans.resolve_text_values(schema, scan_filter)
        runs = [run for run in relation.list_runs() if scans.may_match(schema, run, scan_filter)]
        segments = [run for run in runs if isinstance(run, Segment)]
        if any(segment.delete_conditions for segment in segments):
            return None
        row_groups: Iterable[_RowGroup] = (
            row_group for segment in segments for row_group in self._find_row_groups(segment, text_values)
        )
        if limit is None or text_values or scan_filter.since is not None or scan_filter.until is not None:
            max_count = min(_MAX_ROW_GROUPS_PER_SEGMENT * len(segments), _MAX_ROW_GROUPS)
            if len(segments) > max_count or len(row_groups := list(islice(row_groups, max_count + 1))) > max_count:
                return None

        def iterate_batches() -> Iterator[pa.RecordBatch]:
            for row_group in row_groups:
                purge_times = row_group.segment.purge_times
                for batch in self._read_row_group(schema, row_group, text_values, names):
                    yield scans.filter_batch(
                        _drop_expired(batch, *purge_times) if purge_times else batch, {}, scan_filter
                    )
            for chunk in (run for run in runs if isinstance(run, Chunk)):
                present_names = names.union(text_values).intersection(chunk.batch.schema.names)
                yield scans.filter_batch(chunk.batch.select(list(present_names)), text_values, scan_filter)

        return iterate_batches()

    def _find_row_groups(self, segment: Segment, text_values: scans.TextValues) -> list[_RowGroup]:
        """Return the row groups that may have `text_values`."""
        if not set(segment.column_names).issuperset(text_values):
            return []
        footer, row_ranges = self._segment_metadata.get_footer(segment), None
        if text_values and segment.summary_range:
            row_ranges = self._segment_metadata.get_run_index(segment, text_values).find_row_ranges(text_values)
        if row_ranges is None:
            return [
                _RowGroup(segment, number, None)
                for number, text_ranges in enumerate(footer.text_ranges)
                if all(
                    any(low <= value <= high for value in text_values[name])
                    for name, (low, high) in text_ranges.items()
                    if name in text_values
                )
            ]
        first_rows = footer.first_rows
        return [
            _RowGroup(segment, number, [(start - first_rows[number], end - first_rows[number]) for start, end in group])
            for number, group in groupby(row_ranges, lambda row_range: bisect_right(first_rows, row_range[0]) - 1)
        ]

    def _read_row_group(
        self, schema: RelationSchema, row_group: _RowGroup, text_values: scans.TextValues, names: set[str]
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows that have `text_values`."""
        segment, number, row_ranges = row_group
        columns = [name for name in segment.column_names if name in names]
        with pa.OSFile(str(self._segment_files.verify_segment(segment))) as file:
            reader = RowGroupReader(file, self._segment_metadata.get_footer(segment), number, schema.encoded_names)
            if not text_values:
                yield from reader.iterate_batches(columns, _BATCH_ROWS)
            elif row_ranges:
                first_row = row_ranges[0][0]
                batch = reader.read_rows(columns, first_row, row_ranges[-1][1])
                yield pa.concat_batches([batch[start - first_row : end - first_row] for start, end in row_ranges])
            else:
                yield from reader.search_rows(columns, text_values, schema.sort_columns if segment.is_sorted else ())


def _drop_expired(batch: pa.RecordBatch, now: int, cutoff: int | None) -> pa.RecordBatch:
    """Drop the rows that `layout.build_purge_condition` selects."""
    is_live = True if cutoff is None else pc.greater(batch[TIMESTAMP.name].view(pa.int64()), cutoff)
    if "RgmaExpires" in batch.schema.names:
        is_live = pc.coalesce(pc.greater(batch["RgmaExpires"].view(pa.int64()), now), is_live)
    return batch if is_live is True else batch.filter(is_live)


def _conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = [
        batches.decode_dictionary(arrays[field.name]) if field.name in arrays else pa.nulls(len(batch), field.type)
        for field in schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
