"""Reads a Parquet file in batches of bounded size, however often its dictionaries repeat a long value."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from rgma.codec.arrow_sizes import split_by_decoded_size

_MAX_ROWS = 32768


def read_batches(
    file: IO[bytes], parquet: pq.ParquetFile, column_names: list[str], max_size: int
) -> Iterator[pa.RecordBatch]:
    """`parquet` is `file`, already opened. A batch takes about `max_size` bytes at most, unless it is one row."""
    metadata = parquet.metadata
    for group_index in range(metadata.num_row_groups):
        group = metadata.row_group(group_index)
        chunks = map(group.column, range(group.num_columns))
        # The group's size counts a dictionary once. So these columns stay encoded until they have been measured.
        dictionary_names = [
            chunk.path_in_schema
            for chunk in chunks
            if chunk.physical_type == "BYTE_ARRAY"
            and chunk.has_dictionary_page
            and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
            and chunk.path_in_schema in column_names
        ]
        reader = pq.ParquetFile(
            file,
            metadata=metadata,
            read_dictionary=dictionary_names,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        row_size = group.total_byte_size // max(group.num_rows, 1) + 1
        for batch in reader.iter_batches(min(max_size // row_size + 1, _MAX_ROWS), [group_index], column_names):
            for batch_slice in split_by_decoded_size(batch, max_size):
                yield pa.RecordBatch.from_arrays(
                    list(map(_decode_dictionary, batch_slice.columns)), batch_slice.schema.names
                )


def _decode_dictionary(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
