"""Operations on the store's record batches.

In such a batch, a missing column is NULL, and a text column may be dictionary-encoded. `concat_batches` makes each key
column's dictionary free of duplicates and NULLs, which `take`, `filter` and `slice` preserve and the other functions
rely on.

The tags of Prometheus samples share the indices of their series, so that a row costs nothing for each tag. Their
dictionaries have an entry for each series, with duplicates and NULLs, until `compact_dictionaries` removes those.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.store.ranks import find_last_rows

ENCODED_TEXT = pa.dictionary(pa.int32(), pa.string())
_NULL_BYTES = 8
# A filter copies runs of rows, which is faster than gathering them if the runs are long.
_MIN_FILTERED_FRACTION = 0.9
# Batches with shared indices of this size in total are not concatenated with others, which would expand them.
_MIN_SEPARATE_BYTES = 16 << 20


def concat_batches(
    batches: Sequence[pa.RecordBatch], encoded_names: Container[str], series_name: str | None = None
) -> pa.RecordBatch:
    """Return `batches` as one, without the columns that are entirely NULL. Only `encoded_names` have dictionaries.

    If the dictionary columns of each batch share the indices of `series_name`, that column must determine them, and its
    dictionary must be free of duplicates. They then share their indices in the result too.
    """
    shared_columns = {}
    if series_name and all(series_name in _list_sharing_names(batch) for batch in batches):
        shared_columns = _concat_sharing_columns(batches, series_name)
    arrays_by_name: dict[str, dict[int, pa.Array]] = {}
    for index, batch in enumerate(batches):
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            if array.null_count < len(array):
                arrays_by_name.setdefault(name, {})[index] = array
    columns = {}
    for name, arrays in arrays_by_name.items():
        if name in shared_columns and name in encoded_names:
            columns[name] = shared_columns[name]
            continue
        if name in encoded_names:
            dictionary, values = _unify_dictionaries(list(arrays.values()))
        else:
            dictionary, values = None, list(map(decode_dictionary, arrays.values()))
        if len(values) < len(batches):
            present = dict(zip(arrays, values, strict=True))
            values = [
                present[index] if index in present else pa.nulls(len(batch), values[0].type)
                for index, batch in enumerate(batches)
            ]
        column = pa.concat_arrays(values)  # A single array is copied too, or it would keep its whole log record.
        columns[name] = column if dictionary is None else _build_encoded(column, dictionary)
    return pa.record_batch(columns)


def group_by_size(batches: Iterable[pa.RecordBatch], max_size: int) -> Iterator[list[pa.RecordBatch]]:
    """Yield consecutive groups of `batches` whose concatenation has about `max_size` bytes at most.

    The NULLs of missing columns take half of that at most, because no tail's size has counted them.
    """
    runs = [
        (is_shared, list(run)) for is_shared, run in groupby(batches, lambda batch: bool(_list_sharing_names(batch)))
    ]
    for _, adjacent_runs in groupby(runs, lambda run: run[0] and sum(map(get_size, run[1])) >= _MIN_SEPARATE_BYTES):
        flags, parts = zip(*adjacent_runs, strict=True)
        yield from _split_by_size(chain.from_iterable(parts), max_size, are_indices_shared=all(flags))


def _split_by_size(
    batches: Iterable[pa.RecordBatch], max_size: int, are_indices_shared: bool
) -> Iterator[list[pa.RecordBatch]]:
    group: list[pa.RecordBatch] = []
    names: set[str] = set()
    size = row_count = value_count = 0
    for batch in batches:
        batch_names, batch_size = batch.schema.names, get_size(batch)
        if are_indices_shared:
            batch_size -= (len(_list_sharing_names(batch)) - 1) * len(batch) * ENCODED_TEXT.index_type.byte_width
        names.update(batch_names)
        size, row_count = size + batch_size, row_count + len(batch)
        value_count += len(batch) * len(batch_names)
        null_size = (row_count * len(names) - value_count) * _NULL_BYTES
        if group and (size + null_size > max_size or null_size > max_size // 2):
            yield group
            group, names = [], set(batch_names)
            size, row_count, value_count = batch_size, len(batch), len(batch) * len(batch_names)
        group.append(batch)
    if group:
        yield group


def skip_rows(parts: Iterable[pa.RecordBatch], count: int) -> list[pa.RecordBatch]:
    """Return `parts` without their first `count` rows in total."""
    remaining_parts = []
    for part in parts:
        if count < len(part):
            remaining_parts.append(part.slice(count))
        count = max(count - len(part), 0)
    return remaining_parts


def get_size(batch: pa.RecordBatch) -> int:
    return int(batch.nbytes)


def estimate_tail_size(batch: pa.RecordBatch) -> int:
    """Return the bytes that `batch` holds, plus those that a flush needs to hash its keys, if they rarely repeat."""
    sizes = [array.dictionary.nbytes for array in batch.columns if isinstance(array, pa.DictionaryArray)]
    return int(batch.get_total_buffer_size() + max(sizes, default=0))


def decode_dictionary(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def may_have_nulls(array: pa.Array) -> bool:
    return bool(array.null_count or (isinstance(array, pa.DictionaryArray) and array.dictionary.null_count))


def take_rows(batch: pa.RecordBatch, rows: pa.Array, constant_names: Container[str] = ()) -> pa.RecordBatch:
    """As `RecordBatch.take`, but shared indices stay shared. The columns `constant_names` each have a single value."""
    sharing_names = _list_sharing_names(batch)
    indices = pc.take(batch[sharing_names[0]].indices, rows, boundscheck=False) if sharing_names else None

    def take_column(name: str, array: pa.Array) -> pa.Array:
        if name in constant_names:
            return array[: len(rows)]
        if indices is not None and array.type == ENCODED_TEXT:
            return _build_encoded(indices, array.dictionary)
        return pc.take(array, rows, boundscheck=False)

    columns = list(map(take_column, batch.schema.names, batch.columns, strict=True))
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def select_rows(batch: pa.RecordBatch, rows: pa.Array) -> pa.RecordBatch:
    """Return the distinct `rows` of `batch`, in any order."""
    if len(rows) < _MIN_FILTERED_FRACTION * len(batch) or _list_sharing_names(batch):
        return take_rows(batch, rows)
    mask = np.zeros(len(batch), np.bool_)
    mask[rows.to_numpy()] = True
    return batch.filter(pa.array(mask))


def list_constant_names(batch: pa.RecordBatch) -> list[str]:
    """Return the names of the integer and boolean columns that have a single value, such as the producer's id."""

    def is_constant(array: pa.Array) -> bool:
        if pa.types.is_boolean(array.type):
            return not (array.null_count or (array.true_count and array.false_count))
        return pa.types.is_integer(array.type) and array[0] == array[-1] and bool(array[1:].equals(array[:-1]))

    return [name for name, array in zip(batch.schema.names, batch.columns, strict=True) if is_constant(array)]


def compact_dictionaries(batch: pa.RecordBatch, distinct_names: Container[str] = ()) -> pa.RecordBatch:
    """Return `batch` with dictionaries that have no unused entries, duplicates or NULLs.

    The dictionaries of `distinct_names` are known to have no duplicates or NULLs, so they are not hashed.
    """
    names = _list_sharing_names(batch)
    runs = pc.run_end_encode(batch[names[0]].indices) if names else None

    def compact_column(name: str) -> pa.Array:
        if (array := batch[name]).type != ENCODED_TEXT:
            return array
        if runs is None:
            is_distinct = name in distinct_names and not array.null_count
            return _drop_unused_entries(array) if is_distinct else _compact_dictionary(array)
        # In sorted rows each series is one run, which is filled several times as fast as it is gathered.
        entries = array.dictionary.take(runs.values).dictionary_encode()
        indices = pc.run_end_decode(pa.RunEndEncodedArray.from_arrays(runs.run_ends, entries.indices))
        return _build_encoded(indices, entries.dictionary)

    return pa.RecordBatch.from_arrays(list(map(compact_column, batch.schema.names)), schema=batch.schema)


def _drop_unused_entries(array: pa.DictionaryArray) -> pa.DictionaryArray:
    """`array` has no NULLs. Direct addressing is several times as fast as hashing."""
    indices, rows = array.indices.to_numpy().astype(np.intp), np.arange(len(array), dtype=np.int32)
    codes = np.empty(len(array.dictionary), np.int32)
    codes[indices] = rows
    used_indices = indices[codes[indices] == rows]
    codes[used_indices] = rows[: len(used_indices)]
    return _build_encoded(pa.array(codes[indices]), array.dictionary.take(used_indices))


def _compact_dictionary(array: pa.DictionaryArray) -> pa.DictionaryArray:
    used = array.indices.dictionary_encode()
    entries = array.dictionary.take(used.dictionary).dictionary_encode()
    is_unique = len(entries.dictionary) == len(entries)
    return _build_encoded(used.indices if is_unique else entries.indices.take(used.indices), entries.dictionary)


def _build_encoded(indices: pa.Array, dictionary: pa.Array) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)


def _list_sharing_names(batch: pa.RecordBatch) -> list[str]:
    """Return the names of the dictionary columns if there are several and all share their indices, or else none."""
    names = [field.name for field in batch.schema if field.type == ENCODED_TEXT]
    if len(names) < 2 or not len(batch):
        return []
    locations = ((array.buffers()[1].address, array.offset) for array in map(batch.column, names))
    return names if all(map(next(locations).__eq__, locations)) else []


def _concat_sharing_columns(batches: Sequence[pa.RecordBatch], series_name: str) -> dict[str, pa.DictionaryArray]:
    """Return the dictionary columns of `batches`. Only the series are hashed, and their tags follow them."""
    parts = [{name: batch[name] for name in _list_sharing_names(batch)} for batch in batches]
    if len(parts) == 1:
        return parts[0]
    series = [part[series_name] for part in parts]
    entries = pa.chunked_array([array.dictionary for array in series]).dictionary_encode().chunks
    indices = pa.concat_arrays([ids.indices.take(array.indices) for ids, array in zip(entries, series, strict=True)])
    sources = find_last_rows(pa.concat_arrays([ids.indices for ids in entries]), len(entries[-1].dictionary))
    columns = {series_name: _build_encoded(indices, entries[-1].dictionary)}
    for name in {name for part in parts for name in part} - {series_name}:
        dictionaries = [
            part[name].dictionary if name in part else pa.nulls(len(ids), pa.string())
            for part, ids in zip(parts, entries, strict=True)
        ]
        columns[name] = _build_encoded(indices, pa.concat_arrays(dictionaries).take(sources))
    return columns


def _unify_dictionaries(arrays: list[pa.Array]) -> tuple[pa.Array, list[pa.Array]]:
    """Return one dictionary for the non-empty text `arrays`, and the indices of each."""
    # A slice of a row group has that group's whole dictionary, which would cost more to hash than its values.
    is_encoded = [isinstance(array, pa.DictionaryArray) and len(array.dictionary) <= len(array) for array in arrays]
    texts = [
        array.dictionary if flag else decode_dictionary(array) for array, flag in zip(arrays, is_encoded, strict=True)
    ]
    chunks = pa.chunked_array(texts).dictionary_encode().chunks
    return chunks[-1].dictionary, [
        chunk.indices.take(array.indices) if flag else chunk.indices
        for chunk, array, flag in zip(chunks, arrays, is_encoded, strict=True)
    ]
