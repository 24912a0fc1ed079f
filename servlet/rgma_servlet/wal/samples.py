"""The compact body of a vector of Prometheus samples. It stores each sample's series, but not its tag columns.

The body is the msgpack list [series blocks, numbers, skipped count]:

    series blocks   Each is [row count, size of the text, text as a Zstandard frame]. The text has a series for each of
                    those rows, followed by the byte FF. It is that of the column `series`, except that each label
                    starts with NUL instead of a comma. `Table.agent_keys` gives the labels' columns.
    numbers         An LZ4 block with two little-endian arrays: the 64 bits of each value as it was sent, from which
                    `value` and `stale` are derived, and each timestamp in microseconds.
    skipped count   The series of the first block that precede the record's first row. The last block may also have more
                    series than rows, so that a request that ends within a block can use it as it is.

A record depends on no other record, so that a log can be trimmed or repaired anywhere. But the same blocks recur with
each scrape, so the writer compresses each only once, and a reader decodes each once for all the records that it reads.
"""

from collections.abc import Iterator, Sequence
from itertools import filterfalse

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rgma_servlet.common.request_memory import BYTES_PER_VALUE
from rgma_servlet.model.agent_keys import FIELD, MEASUREMENT, TAG
from rgma_servlet.model.tables import SERIES, TIMESTAMP, Table

METRIC, VALUE, STALE = "metric", "value", "stale"
LABEL_SEPARATOR = b"\0"
_SERIES_TERMINATOR = b"\xff"
# The NaN that Prometheus uses as a staleness marker: the series has ended.
_STALE_BITS = pa.scalar(0x7FF0000000000002)
# Decoding takes several times the size of the distinct series, so a batch ends once they reach this.
_MAX_TEXT_BYTES = 6 << 20
_MIN_ROWS_PER_SERIES = 3
_TEXT_CODEC, _NUMBER_CODEC = pa.Codec("zstd", 1), pa.Codec("lz4_raw")


class SeriesBlock(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The series of consecutive rows."""

    row_count: int
    text_size: int
    compressed_text: bytes


class _Body(msgspec.Struct, array_like=True, gc=False):
    blocks: Sequence[SeriesBlock]
    numbers: memoryview
    skipped_count: int = 0


_encode_body = msgspec.msgpack.Encoder().encode
_decode_body = msgspec.msgpack.Decoder(_Body).decode


def encode_block(series: Sequence[bytes]) -> SeriesBlock:
    """The metrics and the labels' names in `series` must not contain an escaped character."""
    text = _SERIES_TERMINATOR.join(series) + _SERIES_TERMINATOR
    return SeriesBlock(len(series), len(text), _TEXT_CODEC.compress(text, asbytes=True))


def encode_body(
    blocks: Sequence[SeriesBlock], skipped_count: int, bits: NDArray[np.int64], times: NDArray[np.int64]
) -> bytes:
    numbers = _NUMBER_CODEC.compress(np.concatenate([bits, times]).data)
    return _encode_body(_Body(blocks, memoryview(numbers), skipped_count))


def estimate_decoded_size(blocks: Sequence[SeriesBlock], column_count: int) -> int:
    """Return `Vector.decoded_size`. Each tuple has its series' text, and the same again as tags."""
    row_size = (column_count + 1) * BYTES_PER_VALUE
    return sum([2 * block.text_size + block.row_count * row_size for block in blocks])


def decode_batches(bodies: Sequence[tuple[int, bytes | memoryview]], table: Table) -> Iterator[pa.RecordBatch]:
    """Yield the tuples of `bodies`, each given with its row count, without the columns that no series has.

    If the series of a batch repeat, its text columns share their indices, and each dictionary has an entry for each
    distinct series. Otherwise each has its own indices, which is then smaller.
    """
    decoder = _BatchDecoder()
    for index, (row_count, body) in enumerate(bodies, 1):
        decoder.add_body(row_count, _decode_body(body))
        if decoder.text_size >= _MAX_TEXT_BYTES or index == len(bodies):
            yield decoder.build_batch(table)
            decoder = _BatchDecoder()


class _BatchDecoder:
    def __init__(self) -> None:
        self.text_size = self._series_count = 0
        # By distinct block: the positions of its series among those of all the distinct blocks.
        self._positions_by_block: dict[SeriesBlock, NDArray[np.int32]] = {}
        self._positions: list[NDArray[np.int32]] = []
        self._numbers: list[NDArray[np.int64]] = []

    def add_body(self, row_count: int, body: _Body) -> None:
        for block in filterfalse(self._positions_by_block.__contains__, body.blocks):
            start, self._series_count = self._series_count, self._series_count + block.row_count
            self._positions_by_block[block] = np.arange(start, self._series_count, dtype=np.int32)
            self.text_size += block.text_size
        positions = np.concatenate(list(map(self._positions_by_block.__getitem__, body.blocks)))
        self._positions.append(positions[body.skipped_count :][:row_count])
        numbers = _NUMBER_CODEC.decompress(body.numbers, 16 * row_count)
        self._numbers.append(np.frombuffer(numbers, "<i8").reshape(2, row_count))

    def build_batch(self, table: Table) -> pa.RecordBatch:
        bits, times = map(pa.array, np.concatenate(self._numbers, axis=1))
        frames = b"".join(block.compressed_text for block in self._positions_by_block)
        series = _split_series(_TEXT_CODEC.decompress(frames, self.text_size))
        indices = series.indices.take(np.concatenate(self._positions))
        shares_indices = len(indices) >= _MIN_ROWS_PER_SERIES * len(series.dictionary)
        arrays = {
            name: pa.DictionaryArray.from_arrays(indices, values.dictionary_decode(), safe=False)
            if shares_indices
            else values.take(indices)
            for name, values in _expand_series(series.dictionary, table)
        }
        arrays |= {table.columns_by_agent_key[FIELD, name]: values for name, values in decode_fields(bits)}
        arrays[TIMESTAMP.name] = times.view(TIMESTAMP.arrow_type)
        return pa.record_batch({name: arrays[name] for name in table.schema.names if name in arrays})


def decode_fields(bits: pa.Array) -> list[tuple[str, pa.Array]]:
    """Return the fields of the samples whose values have `bits`. NaNs and infinities become NULL."""
    values = bits.view(pa.float64())
    if (is_finite := pc.is_finite(values)).false_count:
        values = pc.if_else(is_finite, values, None)
    return [(VALUE, values), (STALE, pc.equal(bits, _STALE_BITS))]


def _split_series(text: pa.Buffer) -> pa.DictionaryArray:
    """NumPy finds the terminators several times as fast as `split_pattern`."""
    ends = np.flatnonzero(np.frombuffer(text, np.uint8) == _SERIES_TERMINATOR[0]) + 1
    offsets = pa.py_buffer(np.insert(ends, 0, 0).astype(np.int32))
    series = pa.Array.from_buffers(pa.binary(), len(ends), [None, offsets, text]).dictionary_encode()
    dictionary = pc.binary_slice(series.dictionary, 0, -1).view(pa.string())
    return pa.DictionaryArray.from_arrays(series.indices, dictionary, safe=False)


def _expand_series(series: pa.Array, table: Table) -> Iterator[tuple[str, pa.DictionaryArray]]:
    """Yield the name and the values of each text column that some of `series` have."""
    _, offsets, text = series.buffers()
    for column in table.columns:
        if column.name.lower() == SERIES.name:
            text_with_commas = pa.py_buffer(text.to_pybytes().replace(LABEL_SEPARATOR, b","))
            texts = pa.StringArray.from_buffers(len(series), offsets, text_with_commas)
            yield column.name, pa.DictionaryArray.from_arrays(np.arange(len(series), dtype=np.int32), texts, safe=False)
    label_lists = pc.split_pattern(series, LABEL_SEPARATOR)
    labels = label_lists.values.dictionary_encode()
    column_names, values = _parse_labels(labels.dictionary, table)
    # Sorted by column, each column's labels are one slice. Arrow sorts such small integers in linear time.
    label_columns = column_names.indices.take(labels.indices)
    order = pc.array_sort_indices(label_columns)
    rows, value_indices = pc.list_parent_indices(label_lists).take(order), labels.indices.take(order)
    start = 0
    for name, label_count in zip(column_names.dictionary.to_pylist(), _count_indices(label_columns), strict=True):
        used = value_indices.slice(start, label_count).dictionary_encode()
        indices = used.indices
        if label_count < len(series):
            indices = pc.scatter(indices, rows.slice(start, label_count), max_index=len(series) - 1)
        yield name, pa.DictionaryArray.from_arrays(indices, values.take(used.dictionary), safe=False)
        start += label_count


def _parse_labels(labels: pa.Array, table: Table) -> tuple[pa.DictionaryArray, pa.Array]:
    """Return the column name and the value of each of `labels`, which is `NAME=VALUE` or else a metric."""
    pairs = pc.split_pattern(labels, "=", max_splits=1)
    names = pc.if_else(pc.equal(pc.list_value_length(pairs), 2), pc.list_element(pairs, 0), None)
    names = names.dictionary_encode(null_encoding="encode")
    keys = [(MEASUREMENT, METRIC) if name is None else (TAG, name) for name in names.dictionary.to_pylist()]
    column_names = pa.array([table.columns_by_agent_key[key] for key in keys]).take(names.indices)
    values = pairs.values.take(pc.subtract(pairs.offsets[1:], 1))
    return column_names.dictionary_encode(), pc.replace_substring_regex(values, r"\\([ ,=])", r"\1")


def _count_indices(indices: pa.Array) -> list[int]:
    """Return how often each index occurs. They are counted in order of first appearance, as they were assigned."""
    return list(indices.value_counts().field("counts").to_pylist())
