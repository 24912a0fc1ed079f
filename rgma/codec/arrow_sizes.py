"""The size of Arrow data once dictionaries, run-end encoding and views are expanded, measured without expanding it."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_OFFSET_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_OFFSET_BYTES = 4


def get_decoded_size(array: pa.Array) -> int:
    """Return the decoded size in bytes of a non-nested array, which need only have passed `validate(full=False)`."""
    if pa.types.is_run_end_encoded(array.type):
        run_lengths = pc.pairwise_diff(pa.concat_arrays([pa.array([0]), array.run_ends.cast(pa.int64())]))[1:]
        sizes = pc.multiply_checked(run_lengths, _get_value_sizes(array.values[: len(run_lengths)]))
        return max(_sum_sizes(sizes, len(run_lengths)), get_decoded_size(array.values))
    if pa.types.is_dictionary(array.type):
        # Views may overlap, so even the entries that no row uses can be far larger than their buffers.
        dictionary_size = get_decoded_size(array.dictionary) if _is_view(array.dictionary) else 0
        return max(_sum_sizes(_get_value_sizes(array), len(array)), dictionary_size)
    if _is_view(array) or pa.types.is_null(array.type):
        return _sum_sizes(_get_value_sizes(array), len(array))
    return int(array.get_total_buffer_size())


def split_by_decoded_size(batch: pa.RecordBatch, max_size: int) -> Iterator[pa.RecordBatch]:
    """Yield slices of at most `max_size` decoded bytes. A larger row is one slice. Nested columns are not counted."""
    row_sizes = reduce(pc.add, map(_get_value_sizes, batch.columns), pa.repeat(0, len(batch)))
    row_ends = pc.cumulative_sum(row_sizes)
    start = offset = 0
    while start < len(batch):
        stop = bisect_right(row_ends, offset + max_size, lo=start + 1, key=lambda row_end: row_end.as_py())
        yield batch[start:stop]
        start, offset = stop, row_ends[stop - 1].as_py()


def _is_view(array: pa.Array) -> bool:
    return getattr(array.type, "storage_type", array.type) in _VIEW_TYPES


def _get_value_sizes(array: pa.Array) -> pa.Array | int:
    """Return each value's size in bytes, or one int if the type has a fixed width."""
    if isinstance(array, pa.ExtensionArray):
        return _get_value_sizes(array.storage)
    if pa.types.is_dictionary(array.type):
        sizes = _get_value_sizes(array.dictionary)
        return sizes if isinstance(sizes, int) else sizes.take(array.indices).fill_null(_OFFSET_BYTES)
    if _is_view(array):
        # A view is four int32s, of which the first is the length. No compute function reads it.
        validity, views = array.buffers()[:2]
        words = pa.Array.from_buffers(pa.int32(), 4 * (array.offset + len(array)), [None, views])
        lengths = words.take(pa.arange(4 * array.offset, len(words), 4))
        lengths = pc.if_else(array.is_valid(), lengths, None) if validity else lengths
    elif array.type in _OFFSET_TYPES:
        lengths = pc.binary_length(array)
    elif pa.types.is_null(array.type) or pa.types.is_nested(array.type):
        return 1
    else:
        return max(int(array.type.bit_width) // 8, 1)
    return pc.add(lengths.cast(pa.int64()).fill_null(0), _OFFSET_BYTES)


def _sum_sizes(sizes: pa.Array | int, value_count: int) -> int:
    """Return the total size. Corrupt data may have negative or huge sizes, which must not cancel out or overflow."""
    if isinstance(sizes, int):
        return sizes * value_count
    return int(pc.sum(pc.abs(sizes.cast(pa.float64(), safe=False)), min_count=0).as_py())
