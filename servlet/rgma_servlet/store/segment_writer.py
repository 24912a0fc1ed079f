"""Writes rows to a new segment file."""

from collections.abc import Collection, Container, Iterable, Iterator
from copy import replace
from functools import reduce
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from rgma import files
from rgma_servlet.store import batches, encodings, ranks
from rgma_servlet.store.layout import REMOVED
from rgma_servlet.store.relations import Bounds, RelationSchema, Segment, get_extremes
from rgma_servlet.store.segment_files import SegmentFiles, compute_checksum
from rgma_servlet.store.summaries import SummaryBuilder

# Sorting less would save neither space nor time.
MIN_SORTED_ROWS, _MIN_SORTED_BYTES = 4096, 1 << 20
_ROW_GROUP_ROWS = 131_072
_ROW_GROUP_BYTES = 12 << 20
# Each column of a row group adds to the footer, which readers keep in memory. Wide rows therefore get larger groups.
_MIN_ROW_GROUP_ROWS, _MAX_ROW_GROUP_BYTES = 4096, 24 << 20


def get_row_group_length(row_count: int, decoded_size: int) -> int:
    """Return the number of rows for each row group, given the size of `row_count` rows."""
    length = max(_ROW_GROUP_BYTES * row_count // decoded_size, _MIN_ROW_GROUP_ROWS)
    return min(length, _ROW_GROUP_ROWS, _MAX_ROW_GROUP_BYTES * row_count // decoded_size or 1)


def needs_sorting(row_count: int, decoded_size: int) -> bool:
    return row_count >= MIN_SORTED_ROWS or decoded_size >= _MIN_SORTED_BYTES


def write_batch(segment_files: SegmentFiles, schema: RelationSchema, batch: pa.RecordBatch) -> Segment:
    """Sort the non-empty `batch`, and write it as a segment."""
    size = batches.get_size(batch)
    length = get_row_group_length(len(batch), size)
    offsets = range(0, len(batch), length)
    is_sorted = not schema.sort_columns or needs_sorting(len(batch), size)
    if schema.sort_columns and is_sorted:
        order = ranks.sort_ranks(ranks.compute_ranks(batch, schema.sort_columns))
        batch = encodings.encode_repeating_text(batch)
        constant_names = batches.list_constant_names(batch)
        row_groups = (batches.take_rows(batch, order.slice(offset, length), constant_names) for offset in offsets)
    else:
        row_groups = (batch.slice(offset, length) for offset in offsets)
    required_names = {name for name in batch.schema.names if not batches.may_have_nulls(batch[name])}
    segment = write_row_groups(segment_files, schema, batch.schema.names, row_groups, is_sorted, required_names)
    assert segment
    # Readers decode the text that was encoded here.
    return replace(segment, decoded_size=segment.decoded_size + size - batches.get_size(batch))


def write_row_groups(
    segment_files: SegmentFiles,
    schema: RelationSchema,
    column_names: Collection[str],
    row_groups: Iterator[pa.RecordBatch],
    is_sorted: bool,
    required_names: Container[str],
) -> Segment | None:
    """Write and sync a segment with the columns `column_names`. Return None if there are no `row_groups`.

    The columns `required_names` must have no NULLs.
    """
    if (first_group := next(row_groups, None)) is None:
        return None
    fields = [field for name, field in schema.fields.items() if name in column_names]
    assert len(fields) == len(column_names), "the schema lacks a column"
    column_encodings = encodings.choose_encodings(schema, first_group, fields)
    encoded_names = {field.name for field in (*fields, *first_group.schema) if field.type == batches.ENCODED_TEXT}
    distinct_names = encoded_names.difference(schema.encoded_names).union(schema.key)
    file_schema = encodings.build_file_schema(fields, column_encodings, encoded_names, required_names)
    # Statistics of other text would be large, and rarely exclude a row group.
    indexed_names = [field.name for field in fields if field.type != pa.string() or field.name in schema.key]
    path, statistics = segment_files.create_path(schema), _Statistics(schema)
    summary_builder = SummaryBuilder(schema, file_schema.names)
    try:
        with pa.OSFile(str(path), "wb") as file:
            with encodings.open_writer(file, file_schema, column_encodings, indexed_names, len(first_group)) as writer:
                for row_group in _split_row_groups(chain([first_group], row_groups), file_schema):
                    row_group = batches.compact_dictionaries(row_group, distinct_names)
                    statistics.add_row_group(row_group)
                    row_group = encodings.conform_batch(row_group, file_schema)
                    summary_builder.add_row_group(row_group)
                    writer.write_batch(row_group, len(row_group))
                summary_range = summary_builder.write_summary(file)
            files.sync_file(file.fileno())
        files.sync_path(path.parent)
        segment = statistics.build_segment(
            path.name, path.stat().st_size, compute_checksum(path), tuple(file_schema.names), is_sorted
        )
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    segment_files.verified_names.add(segment.name)
    return replace(segment, summary_range=summary_range)


class _Statistics:
    def __init__(self, schema: RelationSchema) -> None:
        self._schema = schema
        self._row_count = self._decoded_size = 0
        self._bounds: list[Bounds] = []
        self._extremes: dict[str, list[int]] = {name: [] for name in ("RgmaRecord", "RgmaExpires", REMOVED)}

    def add_row_group(self, row_group: pa.RecordBatch) -> None:
        self._row_count += len(row_group)
        self._decoded_size += batches.get_size(row_group)
        self._bounds.append(Bounds.from_batch(row_group, self._schema))
        for name in self._extremes.keys() & row_group.schema.names:
            if row_group[name].null_count < len(row_group):
                self._extremes[name] += get_extremes(row_group[name])

    def build_segment(
        self, name: str, size: int, checksum: str, column_names: tuple[str, ...], is_sorted: bool
    ) -> Segment:
        return Segment(
            name=name,
            size=size,
            checksum=checksum,
            row_count=self._row_count,
            decoded_size=self._decoded_size,
            column_names=column_names,
            bounds=reduce(Bounds.union, self._bounds),
            is_sorted=is_sorted,
            max_record=max(self._extremes["RgmaRecord"]),
            min_expiry_time=min(self._extremes["RgmaExpires"], default=None),
            min_removal_time=min(self._extremes[REMOVED], default=None),
        )


def _split_row_groups(row_groups: Iterable[pa.RecordBatch], file_schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Split the row groups that would be too large once the columns that the file stores as plain text are decoded."""
    plain_names = {field.name for field in file_schema if field.type == pa.string()}
    for row_group in row_groups:
        size = sum(
            pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py()
            for array in map(row_group.column, plain_names.intersection(row_group.schema.names))
            if array.type == batches.ENCODED_TEXT
        )
        if size > _ROW_GROUP_BYTES and (middle := len(row_group) // 2):
            yield from _split_row_groups([row_group[:middle], row_group[middle:]], file_schema)
        else:
            yield row_group
