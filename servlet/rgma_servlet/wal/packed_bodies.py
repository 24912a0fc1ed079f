"""The body of a record that holds packed columns. Its readers convert them to Arrow, many records at a time.

The body is the msgpack list [timestamp, numbers, lists, text size, text], with the fields of `PackedTuples`. The text
is the msgpack map `texts` as an LZ4 block. Compressing the numbers too would take longer than syncing what it saves.
Instead, each of their columns is a `_Numbers`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, groupby

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw
from msgspec.msgpack import Decoder
from numpy.typing import NDArray

from rgma.codec import arrow
from rgma_servlet.model.tables import TIMESTAMP, Column, Table
from rgma_servlet.validation.packed import LIST_DECODERS, NUMBER_BYTES, PackedTuples
from rgma_servlet.wal.records import Vector

# With fewer rows, narrowing a column takes longer than syncing what it saves.
_MIN_NARROWED_ROWS = 4096
_DECIMAL_SCALES = (1, 10, 100, 1000, 10_000, 1_000_000)
_SAMPLED_VALUE_COUNT = 8
_CODEC = pa.Codec("lz4_raw")


class _Numbers(msgspec.Struct, array_like=True, gc=False):
    """`data` has each value's 64 bits minus `base`, as little-endian unsigned integers of 1, 2, 4 or 8 bytes."""

    base: int
    data: bytes
    # Unless it is 0, the values are doubles, and the integers are their products with this power of ten.
    scale: int = 0


_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_fields = Decoder(tuple[int | None, dict[int, _Numbers], dict[int, Raw], int, bytes]).decode
_decode_text_map = Decoder(dict[int, bytes]).decode


def encode_body(tuples: PackedTuples, table: Table) -> bytes:
    text = _encode_msgpack(tuples.texts)
    columns = table.published_columns
    numbers = {index: _narrow_numbers(data, columns[index].kind) for index, data in tuples.numbers.items()}
    return _encode_msgpack((tuples.timestamp, numbers, tuples.lists, len(text), memoryview(_CODEC.compress(text))))


def decode_batches(vectors_with_bodies: Sequence[tuple[Vector, memoryview]], table: Table) -> Iterator[pa.RecordBatch]:
    """Yield a batch with the columns of `table` for each run of vectors whose columns have the same encodings.

    A collector sends the same keys in each round. Such text is decoded once, and becomes a dictionary.
    """
    decode_texts = cache(_decode_texts)
    for _, run in groupby((_decode_body(*pair, decode_texts) for pair in vectors_with_bodies), _get_encodings):
        parts = list(run)
        arrays = [_join_column(parts, index, column) for index, column in enumerate(table.published_columns)]
        yield pa.RecordBatch.from_arrays(arrays, table.schema.names)


def _narrow_numbers(data: bytes, kind: str) -> _Numbers:
    if len(data) < _MIN_NARROWED_ROWS * NUMBER_BYTES:
        return _Numbers(0, data)
    values, scale = np.frombuffer(data, "<i8"), 0
    if kind == "double" and (decimals := _try_scale_decimals(values.view("<f8"))):
        values, scale = decimals
    base = int(values.min())
    if (offset_type := np.min_scalar_type(int(values.max()) - base)).itemsize == NUMBER_BYTES:
        return _Numbers(0, data)
    return _Numbers(base, (values - base).astype(offset_type.newbyteorder("<")).tobytes(), scale)


def _try_scale_decimals(values: NDArray[np.float64]) -> tuple[NDArray[np.int64], int] | None:
    """Return integers and a scale whose quotients have the same bits as `values`, as most gauges' readings allow."""
    sample = values[:_SAMPLED_VALUE_COUNT].tolist()
    for scale in _DECIMAL_SCALES:
        if all(abs(value) < 2**53 and round(value * scale) / scale == value for value in sample):
            with np.errstate(over="ignore", invalid="ignore"):
                integers = np.rint(values * scale).astype(np.int64)
            is_exact = np.array_equal((integers / scale).view(np.int64), values.view("<i8"))
            return (integers, scale) if is_exact else None
    return None


def _widen_numbers(numbers: _Numbers, count: int) -> bytes:
    if (width := len(numbers.data) // count) == NUMBER_BYTES:
        return numbers.data
    integers: NDArray[np.int64] = np.frombuffer(numbers.data, f"<u{width}").astype("<i8") + numbers.base
    return (integers / numbers.scale if numbers.scale else integers).tobytes()


def _decode_texts(compressed_text: bytes, text_size: int) -> dict[int, bytes]:
    return _decode_text_map(_CODEC.decompress(compressed_text, text_size))


def _decode_body(
    vector: Vector, body: memoryview, decode_texts: Callable[[bytes, int], dict[int, bytes]]
) -> PackedTuples:
    timestamp, narrow_numbers, lists, text_size, text = _decode_fields(body)
    numbers = {index: _widen_numbers(column, vector.row_count) for index, column in narrow_numbers.items()}
    return PackedTuples(vector.row_count, numbers, decode_texts(text, text_size), lists, timestamp)


def _get_encodings(tuples: PackedTuples) -> object:
    return tuples.numbers.keys(), tuples.texts.keys(), tuples.lists.keys()


def _join_texts(parts: list[PackedTuples], index: int) -> pa.Array:
    distinct_parts = {id(part.texts): part for part in parts}
    if 2 * len(distinct_parts) > len(parts):
        return _split_texts(parts, index)
    entries = _split_texts(distinct_parts.values(), index).dictionary_encode()
    starts = accumulate((part.row_count for part in distinct_parts.values()), initial=0)
    starts_by_id = dict(zip(distinct_parts, starts, strict=False))
    indices = pa.concat_arrays([entries.indices.slice(starts_by_id[id(part.texts)], part.row_count) for part in parts])
    return pa.DictionaryArray.from_arrays(indices, entries.dictionary, safe=False)


def _split_texts(parts: Iterable[PackedTuples], index: int) -> pa.Array:
    return arrow.split_text(arrow.wrap_text(b"\0".join([part.texts[index] for part in parts])))


def _join_column(parts: list[PackedTuples], index: int, column: Column) -> pa.Array:
    if index in parts[0].numbers:
        return arrow.unpack_array({"type": column.kind, "data": b"".join([part.numbers[index] for part in parts])})
    if index in parts[0].texts:
        return _join_texts(parts, index)
    if index in parts[0].lists:  # One part at a time, because the conversion holds the GIL.
        decode_list = LIST_DECODERS[column.kind].decode
        return pa.concat_arrays([pa.array(decode_list(part.lists[index]), column.arrow_type) for part in parts])
    if column is TIMESTAMP:
        data = b"".join([(part.timestamp or 0).to_bytes(8, "little") * part.row_count for part in parts])
        return arrow.unpack_array({"type": column.kind, "data": data})
    return pa.nulls(sum(part.row_count for part in parts), column.arrow_type)
