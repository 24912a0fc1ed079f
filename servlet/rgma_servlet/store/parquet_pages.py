"""Lets Arrow start at a page of a Parquet row group. By itself, it decodes each column from the row group's first row.

A column chunk is an optional dictionary page and then data pages, each of which can be decoded without the others.
Arrow is given chunks in which the required data pages directly follow the dictionary page.
"""

import os
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

# The default pool takes new huge pages for buffers of varying sizes, and a fault on one can take longer than a query.
MEMORY_POOL = pa.system_memory_pool()
# The writer omits a minimum or a maximum of over 4 KiB.
_MAX_HEADER_BYTES, _MAX_TEXT_HEADER_BYTES = 256, 16_384
# Field ids in parquet.thrift. Each version of a data page's header has its own id, and that of its statistics.
_COMPRESSED_SIZE, _VALUE_COUNT, _MAX_VALUE, _MIN_VALUE = 3, 1, 5, 6
_STATISTICS_BY_DATA_HEADER = frozendict({5: 5, 8: 8})
# Field types in Thrift's compact protocol.
_BOOLEAN_TYPES, _INTEGER_TYPES, _BINARY_TYPE, _STRUCT_TYPE = (1, 2), (4, 5, 6), 8, 12


class ColumnPages(NamedTuple):
    """The data pages of a column chunk that starts at `chunk_offset` in the file."""

    chunk_offset: int
    # For each page, and then for the chunk's end: the offset in the file, and the row number in the row group.
    offsets: list[int]
    first_rows: list[int]
    # For each page: the minimum and the maximum in UTF-8, if the column is text and has statistics.
    text_ranges: list[tuple[bytes, bytes] | None]


def read_column_pages(file: pa.NativeFile, chunk: pq.ColumnChunkMetaData) -> ColumnPages:
    """Read the page headers of `chunk` from `file`, whose checksum must have been verified."""
    offset, is_text = chunk.data_page_offset, chunk.physical_type == "BYTE_ARRAY"
    pages = ColumnPages(chunk.dictionary_page_offset or offset, [offset], [0], [])
    descriptor, end_offset = file.fileno(), pages.chunk_offset + chunk.total_compressed_size
    while offset < end_offset:
        header_data = os.pread(descriptor, _MAX_TEXT_HEADER_BYTES if is_text else _MAX_HEADER_BYTES, offset)
        header, header_size = _parse_struct(header_data, 0)
        offset += header_size + header[_COMPRESSED_SIZE]
        (data_header_id,) = header.keys() & _STATISTICS_BY_DATA_HEADER.keys()
        statistics = header[data_header_id].get(_STATISTICS_BY_DATA_HEADER[data_header_id], {})
        has_range = is_text and _MIN_VALUE in statistics and _MAX_VALUE in statistics
        pages.offsets.append(offset)
        pages.first_rows.append(pages.first_rows[-1] + header[data_header_id][_VALUE_COUNT])
        pages.text_ranges.append((statistics[_MIN_VALUE], statistics[_MAX_VALUE]) if has_range else None)
    return pages


def list_common_boundaries(columns: Sequence[ColumnPages]) -> list[int]:
    """Return the rows at which each of `columns` starts a page, and then the number of rows."""
    return sorted(set(columns[0].first_rows).intersection(*(pages.first_rows for pages in columns)))


class SplicedFile:
    """A view of `file` in which `columns` have only the pages of the rows from `start` to before `end`.

    `start` must be a common boundary. The reader must use the metadata of `file`, and must not buffer: any read but
    that of one whole chunk raises an error.
    """

    closed = False

    def __init__(self, file: pa.NativeFile, columns: Sequence[ColumnPages], start: int, end: int) -> None:
        self._descriptor: int = file.fileno()
        self._size: int = file.size()
        self._columns = {(pages.chunk_offset, pages.offsets[-1] - pages.chunk_offset): pages for pages in columns}
        self._rows = start, end
        self._position = 0

    def seek(self, offset: int, whence: int) -> None:
        self._position = offset + (self._size if whence == os.SEEK_END else 0)

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        """The caller closes `file`."""

    def read_buffer(self, size: int) -> pa.Buffer:
        chunk_offset, offsets, first_rows, _ = self._columns[self._position, size]
        start_offset, end_offset = (offsets[bisect_left(first_rows, row)] for row in self._rows)
        chunk = memoryview(buffer := pa.allocate_buffer(size, MEMORY_POOL)).cast("B")
        length = os.preadv(self._descriptor, [chunk[: offsets[0] - chunk_offset]], chunk_offset)
        length += os.preadv(self._descriptor, [chunk[length : length + end_offset - start_offset]], start_offset)
        if length < size:
            chunk[length] = 0  # An invalid page header, so that the uninitialized remainder cannot be decoded.
        return buffer


def _parse_struct(data: bytes, position: int) -> tuple[dict[int, Any], int]:
    """Return the fields by id, except booleans, and the end position. A page header has no negative integer."""
    fields: dict[int, Any] = {}
    field_id = 0
    while tag := data[position]:
        # No struct of a page header has ids so far apart that they need the long form of a tag.
        field_id, field_type, position = field_id + (tag >> 4), tag & 15, position + 1
        if field_type in _INTEGER_TYPES or field_type == _BINARY_TYPE:
            number = shift = 0
            while (byte := data[position]) > 127:
                number, shift, position = number | (byte & 127) << shift, shift + 7, position + 1
            number, position = number | byte << shift, position + 1
            is_binary = field_type == _BINARY_TYPE
            fields[field_id] = data[position : (position := position + number)] if is_binary else number >> 1
        elif field_type == _STRUCT_TYPE:
            fields[field_id], position = _parse_struct(data, position)
        elif field_type not in _BOOLEAN_TYPES:
            raise ValueError(f"a page header has a field of the unexpected Thrift type {field_type}")
    return fields, position + 1
