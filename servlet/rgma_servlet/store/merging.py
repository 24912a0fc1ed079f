"""Merges adjacent segments into one, in memory that is bounded by a few row groups."""

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rgma_servlet.engine.connections import Connection
from rgma_servlet.store import batches, ranks, rows, scans, segment_writer
from rgma_servlet.store.relations import RelationSchema, Segment
from rgma_servlet.store.segment_files import SegmentFiles

_MIN_READ_ROWS = 64

type _Batches = Iterator[pa.RecordBatch]


def merge_segments(
    connection: Connection,
    segment_files: SegmentFiles,
    schema: RelationSchema,
    segments: Sequence[Segment],
    filter_output: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda batch: batch,
) -> Segment | None:
    """Write the rows of `segments` that are neither removed nor superseded. Return None if there are none.

    `filter_output` is applied to each batch of the result, and may raise to cancel the merge.
    """
    column_names = {name for segment in segments for name in segment.column_names}
    row_count = sum(segment.row_count for segment in segments)
    null_count = sum(segment.row_count * (len(column_names) - len(segment.column_names)) for segment in segments)
    decoded_size = sum(segment.decoded_size for segment in segments) + null_count * 8
    group_length = segment_writer.get_row_group_length(row_count, decoded_size)
    is_sorted = segment_writer.needs_sorting(row_count, decoded_size)
    # Each input is read in proportion to its length, so that all advance through their keys at a similar rate.
    lengths = [max(group_length * segment.row_count // row_count, _MIN_READ_ROWS) for segment in segments]
    inputs = [
        read_live_batches(connection, segment_files, schema, segment, length)
        for segment, length in zip(segments, lengths, strict=True)
    ]
    if is_sorted:
        inputs = [
            source if segment.is_sorted else _sort_rows(source, schema)
            for segment, source in zip(segments, inputs, strict=True)
        ]
    if schema.row_key is not None and not (is_sorted and schema.sort_columns):
        merged = _keep_last_rows([batch for source in inputs for batch in source], schema)
    elif is_sorted and schema.sort_columns and len(inputs) > 1:
        merged = _merge_sorted(inputs, lengths, schema)
    else:
        merged = (batch for source in inputs for batch in source)
    row_groups = _regroup(map(filter_output, merged), group_length, schema)
    required_names = set.intersection(*(_read_required_names(segment_files, segment) for segment in segments))
    return segment_writer.write_row_groups(
        segment_files, schema, column_names, row_groups, is_sorted or not schema.sort_columns, required_names
    )


def read_live_batches(
    connection: Connection,
    segment_files: SegmentFiles,
    schema: RelationSchema,
    segment: Segment,
    max_row_count: int,
) -> _Batches:
    """Yield the rows of `segment` that have not been removed, as non-empty batches."""
    conditions = segment.list_removal_conditions()
    for batch in segment_files.read_batches(segment, schema, max_row_count):
        if conditions:
            batch = batch.filter(pc.invert(scans.evaluate_conditions(connection, schema, batch, conditions)))
        if len(batch):
            yield batch


def _read_required_names(segment_files: SegmentFiles, segment: Segment) -> set[str]:
    return {field.name for field in pq.read_schema(segment_files.verify_segment(segment)) if not field.nullable}


def _sort_rows(source: _Batches, schema: RelationSchema) -> _Batches:
    if parts := list(source):
        batch = schema.concat_batches(parts)
        yield batch.take(ranks.sort_ranks(ranks.compute_ranks(batch, schema.sort_columns)))


def _keep_last_rows(parts: list[pa.RecordBatch], schema: RelationSchema) -> _Batches:
    if parts:
        yield rows.keep_last_rows(schema.concat_batches(parts), schema.row_key or ())


def _merge_sorted(inputs: list[_Batches], lengths: list[int], schema: RelationSchema) -> _Batches:
    """Yield the rows of the sorted `inputs` in order. Of rows with equal keys, those of earlier inputs come first."""
    buffers: list[list[pa.RecordBatch]] = [[] for _ in inputs]
    unfinished = set(range(len(inputs)))
    while True:
        for index in sorted(unfinished):
            while index in unfinished and sum(map(len, buffers[index])) < lengths[index]:
                if (next_batch := next(inputs[index], None)) is None:
                    unfinished.remove(index)
                else:
                    buffers[index].append(next_batch)
        if not any(buffers):
            return
        batch = schema.concat_batches([part for parts in buffers for part in parts])
        row_ranks = ranks.compute_ranks(batch, schema.sort_columns)
        input_ranks, offset = [], 0
        for parts in buffers:
            input_ranks.append(row_ranks.slice(offset, sum(map(len, parts))))
            offset += len(input_ranks[-1])
        counts = _count_final_rows(input_ranks, unfinished, has_unique_keys=schema.row_key is not None)
        order = ranks.sort_ranks(row_ranks)[: sum(counts)]
        if schema.row_key is not None:
            sorted_ranks = row_ranks.take(order)
            is_last = pc.not_equal(sorted_ranks[:-1], sorted_ranks[1:])
            order = order.filter(pa.concat_arrays([is_last, pa.array([True])]))
        yield batch.take(order)
        buffers = list(map(batches.skip_rows, buffers, counts, strict=True))


def _count_final_rows(input_ranks: list[pa.Array], unfinished: set[int], has_unique_keys: bool) -> list[int]:
    """Return how many of each input's buffered rows precede every row that has not been read yet."""
    if not unfinished:
        return list(map(len, input_ranks))
    last_rank, last_index = min((input_ranks[index][-1].as_py(), index) for index in unfinished)
    return [
        (pc.less_equal if has_unique_keys or index <= last_index else pc.less)(row_ranks, last_rank).true_count
        for index, row_ranks in enumerate(input_ranks)
    ]


def _regroup(parts: _Batches, length: int, schema: RelationSchema) -> _Batches:
    """Yield the rows of `parts` in batches of about `length` rows."""
    buffer: list[pa.RecordBatch] = []
    for part in filter(len, parts):
        buffer.append(part)
        if sum(map(len, buffer)) >= length * 3 // 4:
            yield schema.concat_batches(buffer)
            buffer = []
    if buffer:
        yield schema.concat_batches(buffer)
