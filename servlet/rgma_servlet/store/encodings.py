"""Chooses the Parquet encoding of each column of a segment, and converts rows to the file's schema."""

from collections.abc import Container, Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.store import batches
from rgma_servlet.store.layout import BOOKKEEPING
from rgma_servlet.store.relations import RelationSchema

DICTIONARY, _PLAIN, _DELTA, _SPLIT = "dictionary", "PLAIN", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"
_MIN_SAMPLED_ROWS, _SAMPLE_ROWS = 4096, 8192
# A dictionary is faster to scan, and takes a smaller share of a row group than of a sample.
_DICTIONARY_PREFERENCE = 1.5
# Above this fraction of distinct values, a dictionary is not tried. Below the other, text always gets one.
_MAX_DISTINCT_FRACTION, _MIN_PLAIN_TEXT_FRACTION = 0.9, 0.25
_MAX_DICTIONARY_BYTES = 24 << 20
_PAGE_ROWS = 32_768
_MIN_WRITE_BATCH_ROWS = 256

# By column name.
type Encodings = Mapping[str, str]


def encode_repeating_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return `batch` with dictionaries for the text that repeats, which make it cheaper to sort and to write."""
    if len(batch) < _MIN_SAMPLED_ROWS:
        return batch
    columns = [
        array.dictionary_encode() if array.type == pa.string() and _is_repeating(array[:_SAMPLE_ROWS]) else array
        for array in batch.columns
    ]
    return pa.record_batch(columns, batch.schema.names)


def choose_encodings(schema: RelationSchema, row_group: pa.RecordBatch, fields: list[pa.Field]) -> Encodings:
    """Return the encoding in which a sample of each column is smallest."""
    encodings = {field.name: _list_encodings(schema, field, None)[0] for field in fields}
    if len(row_group) < _MIN_SAMPLED_ROWS:
        return encodings
    # Timestamps repeat from one key to the next, which only a sample with many keys shows.
    other_names = [name for name in row_group.schema.names if name in encodings and name != TIMESTAMP.name]
    for sample in (row_group.select([TIMESTAMP.name]), row_group.select(other_names)[:_SAMPLE_ROWS]):
        encodings |= _compare_encodings(schema, batches.compact_dictionaries(sample[: len(row_group) // 2]))
    return encodings


def build_file_schema(
    fields: Iterable[pa.Field], encodings: Encodings, encoded_names: Container[str], required_names: Container[str] = ()
) -> pa.Schema:
    """`encoded_names` have dictionaries in memory. `required_names` have no NULLs, which saves encoding those."""

    def convert_field(field: pa.Field) -> pa.Field:
        if field.name in encoded_names:
            field = field.with_type(batches.ENCODED_TEXT if encodings[field.name] == DICTIONARY else pa.string())
        return field.with_nullable(field.name not in required_names)

    return pa.schema(map(convert_field, fields))


def conform_batch(batch: pa.RecordBatch, file_schema: pa.Schema) -> pa.RecordBatch:
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = [
        pc.cast(arrays[field.name], field.type) if field.name in arrays else pa.nulls(len(batch), field.type)
        for field in file_schema
    ]
    return pa.RecordBatch.from_arrays(columns, schema=file_schema)


def open_writer(
    file: pa.NativeFile, file_schema: pa.Schema, encodings: Encodings, indexed_names: Iterable[str], row_count: int
) -> pq.ParquetWriter:
    """Return a writer for row groups of about `row_count` rows, with statistics of the columns `indexed_names`."""
    return pq.ParquetWriter(
        file,
        file_schema,
        compression="zstd",
        use_dictionary=[name for name, encoding in encodings.items() if encoding == DICTIONARY],
        column_encoding={name: encoding for name, encoding in encodings.items() if encoding != DICTIONARY},
        dictionary_pagesize_limit=_MAX_DICTIONARY_BYTES,
        write_statistics=list(indexed_names),
        # Each batch has a fixed cost, but a page can end only between two.
        write_batch_size=max(row_count // 16, _MIN_WRITE_BATCH_ROWS),
        max_rows_per_page=_PAGE_ROWS,
        store_schema=False,
    )


def _list_encodings(schema: RelationSchema, field: pa.Field, sample: pa.Array | None) -> tuple[str, ...]:
    """Return the encodings to consider, of which the first is the default."""
    is_text = field.type in (pa.string(), batches.ENCODED_TEXT)
    if field.type == pa.bool_():
        return (_PLAIN,)
    # A sample has few series, and so favours a dictionary that for a row group is several times larger.
    if schema.table.has_series_key and (field.type == pa.float64() or field.name in BOOKKEEPING):
        return (_SPLIT,)
    encoding = _PLAIN if is_text else _SPLIT if field.type == pa.float64() else _DELTA
    if sample is not None:
        if is_text and _is_repeating(sample):
            return (DICTIONARY,)
        distinct_count = len(sample.unique())
        if distinct_count > _MAX_DISTINCT_FRACTION * len(sample):
            return (encoding,)
        if distinct_count == 1 and field.name in BOOKKEEPING:  # It is the fastest that compresses to nothing.
            return (_SPLIT,)
    return (encoding, DICTIONARY) if encoding == _DELTA else (DICTIONARY, encoding)


def _is_repeating(sample: pa.Array) -> bool:
    return len(sample.unique()) < _MIN_PLAIN_TEXT_FRACTION * len(sample)


def _compare_encodings(schema: RelationSchema, sample: pa.RecordBatch) -> dict[str, str]:
    costs = {
        name: dict.fromkeys(_list_encodings(schema, schema.fields[name], array), 0.0)
        for name, array in zip(sample.schema.names, sample.columns, strict=True)
    }
    fields = [schema.fields[name] for name, cost in costs.items() if len(cost) > 1]
    for trial in range(2 if fields else 0):
        encodings = {field.name: list(costs[field.name])[trial] for field in fields}
        sample_schema, file = build_file_schema(fields, encodings, schema.encoded_names), pa.BufferOutputStream()
        with open_writer(file, sample_schema, encodings, (), len(sample)) as writer:
            writer.write_batch(conform_batch(sample, sample_schema))
        metadata = writer.writer.metadata.row_group(0)
        for index, (name, encoding) in enumerate(encodings.items()):
            preference = _DICTIONARY_PREFERENCE if encoding == DICTIONARY else 1
            costs[name][encoding] = metadata.column(index).total_compressed_size / preference
    return {name: min(cost, key=cost.__getitem__) for name, cost in costs.items()}
