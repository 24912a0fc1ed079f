"""Numbers the rows of a batch by their values in some columns, in order to group, sort or match them."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rgma_servlet.sql.arrow_compiler import normalize_negative_zero

# A non-negative integer for each row, and an upper bound of them.
type _Codes = tuple[NDArray[np.int64], int]

_CODE_BITS = 63
# Integers within this range are their own codes. Multiplied by a batch's row count, it still fits in `_CODE_BITS`.
_MAX_DIRECT_RANGE = 1 << 35
# A larger hash table would miss the CPU's cache, and be several times slower than a sort.
_MAX_HASHED_CODES = 1 << 16


def compute_group_ids(batch: pa.RecordBatch, names: Iterable[str]) -> tuple[pa.Array, int]:
    """Return an id for each row, equal for the rows that agree in the columns `names`, and the number of ids.

    The ids count from 0, in the order of each group's first row.
    """
    codes, code_count = _combine_codes(batch, names, is_ordered=False)
    if min(code_count, len(codes)) <= _MAX_HASHED_CODES:
        groups = pa.array(codes).dictionary_encode()
        return groups.indices, len(groups.dictionary)
    order = _sort_codes(codes)
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
    first_rows, is_first = order[starts], np.zeros(len(codes), np.bool_)
    is_first[first_rows] = True
    group_ids = np.cumsum(is_first, dtype=np.int32) - 1
    if len(starts) < len(codes):
        group_ids[order] = np.repeat(group_ids[first_rows], np.diff(starts, append=len(codes)))
    return pa.array(group_ids), len(starts)


def compute_ranks(batch: pa.RecordBatch, names: Iterable[str]) -> pa.Array:
    """Return an integer for each row that compares like its values in the columns `names`. NULL is the greatest."""
    return pa.array(_combine_codes(batch, names, is_ordered=True)[0])


def sort_ranks(ranks: pa.Array) -> pa.Array:
    """Return the indices that sort the non-negative `ranks` stably."""
    return pa.array(_sort_codes(ranks.to_numpy()))


def find_last_rows(group_ids: pa.Array, group_count: int) -> pa.Array:
    """Return the index of each group's last row, or NULL for a group without rows."""
    return pc.inverse_permutation(group_ids.cast(pa.int64()), max_index=group_count - 1)


def find_maximal_rows(values: pa.Array, group_ids: pa.Array, group_count: int) -> pa.Array:
    """Return the indices of the rows that have their group's greatest value. `values` are 64-bit, without NULLs."""
    numbers, ids = values.view(pa.int64()).to_numpy(), group_ids.to_numpy()
    maxima = np.full(group_count, np.iinfo(np.int64).min)
    np.maximum.at(maxima, ids, numbers)
    return pa.array(np.flatnonzero(numbers == maxima[ids]))


def find_subset(parts: Sequence[pa.RecordBatch], subset: pa.RecordBatch, names: Sequence[str]) -> pa.Array | None:
    """Return a mask of the rows of `parts` that equal a row of `subset` in the columns `names`.

    Return None unless each row of `subset`, which has no duplicates, equals exactly one of them.
    """
    batch = pa.concat_batches([part.select(names) for part in (subset, *parts)])
    subset_codes, codes = np.split(_combine_codes(batch, names, is_ordered=False)[0], [len(subset)])
    mask = np.isin(codes, subset_codes)
    return pa.array(mask) if mask.sum() == len(subset) and np.isin(subset_codes, codes).all() else None


def _sort_codes(codes: NDArray[np.int64]) -> NDArray[np.int64]:
    index_bits = len(codes).bit_length()
    if int(codes.max(initial=0)).bit_length() + index_bits > _CODE_BITS:
        return np.argsort(codes, kind="stable")
    # With its index in its low bits each code is unique, so NumPy's vectorized sort is stable.
    packed = codes << index_bits
    packed |= np.arange(len(codes))
    packed.sort()
    packed &= (1 << index_bits) - 1
    return packed


def _combine_codes(batch: pa.RecordBatch, names: Iterable[str], is_ordered: bool) -> _Codes:
    combined, combined_count = np.zeros(len(batch), np.int64), 1
    for name in filter(set(batch.schema.names).__contains__, names):
        codes, code_count = _encode_integers(batch[name]) or _encode_values(batch[name], is_ordered)
        if combined_count * code_count >= 1 << _CODE_BITS:
            combined, combined_count = _encode_values(pa.array(combined), is_ordered)
        combined = codes if combined_count == 1 else combined * code_count + codes
        combined_count *= code_count
    return combined, combined_count


def _encode_integers(values: pa.Array) -> _Codes | None:
    """Return the offset of each value from the minimum, or None unless they are 64-bit integers in a small range."""
    if not (values.type == pa.int64() or pa.types.is_timestamp(values.type)) or values.null_count or not len(values):
        return None
    numbers = values.view(pa.int64()).to_numpy()
    minimum, maximum = int(numbers.min()), int(numbers.max())
    return (numbers - minimum, maximum - minimum + 1) if maximum - minimum < _MAX_DIRECT_RANGE else None


def _encode_values(values: pa.Array, is_ordered: bool) -> _Codes:
    """Number the distinct `values`. Only they are sorted."""
    encoded = normalize_negative_zero(values).dictionary_encode()
    codes, code_count = encoded.indices, len(encoded.dictionary)
    if is_ordered:
        codes = pc.inverse_permutation(pc.sort_indices(encoded.dictionary).view(pa.int64())).take(codes)
    if codes.null_count:
        codes, code_count = codes.fill_null(code_count), code_count + 1
    return codes.to_numpy().astype(np.int64, copy=False), code_count
