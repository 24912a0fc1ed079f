"""Cuts a request's label sets into blocks that recur with each scrape, and recognizes parts of known blocks."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from rgma_servlet.validation.values import ConversionError
from rgma_servlet.wal.samples import SeriesBlock

# Longer blocks compress better, but a series that starts or ends then changes more of them.
_MEAN_BLOCK_LENGTH = 47


class _KnownBlock(NamedTuple):
    block: SeriesBlock
    # Its concatenated label sets, and the length of each.
    text: bytes
    lengths: bytes


class EnclosingBlocks:
    """Finds the block that a request starts or ends within, unless it has over `max_extra_count` other series."""

    def __init__(self) -> None:
        self._by_first_set: dict[bytes, _KnownBlock] = {}
        self._by_last_set: dict[bytes, _KnownBlock] = {}

    def add_block(self, block: SeriesBlock, label_sets: list[bytes]) -> int:
        """Return the size of the text that is kept for it."""
        known = _KnownBlock(block, b"".join(label_sets), np.fromiter(map(len, label_sets), np.int32).tobytes())
        self._by_first_set[label_sets[0]] = self._by_last_set[label_sets[-1]] = known
        return len(known.text) + len(known.lengths)

    def find_by_prefix(self, label_sets: pa.BinaryArray, max_extra_count: int) -> SeriesBlock | None:
        known = self._by_first_set.get(label_sets[0].as_py())
        return _match_block(known, label_sets, bytes.startswith, max_extra_count)

    def find_by_suffix(self, label_sets: pa.BinaryArray, max_extra_count: int) -> SeriesBlock | None:
        known = self._by_last_set.get(label_sets[-1].as_py())
        return _match_block(known, label_sets, bytes.endswith, max_extra_count)


def cut_blocks(label_sets: pa.BinaryArray) -> tuple[list[tuple[int, int]], list[bytes]]:
    """Return the start and stop index of each block, and its cache key."""
    text, offsets = _get_buffers(label_sets)
    if not (lengths := offsets[1:] - offsets[:-1]).all():
        raise ConversionError
    checksums = np.add.reduceat(np.frombuffer(text, np.uint8, offsets[-1]), offsets[:-1], dtype=np.uint8)
    # The samples of one series are not cut apart.
    is_start = (checksums[1:] % _MEAN_BLOCK_LENGTH == 1) & (checksums[1:] != checksums[:-1])
    indices = [0, *(np.flatnonzero(is_start) + 1).tolist(), len(label_sets)]
    bounds, length_bytes = list(pairwise(indices)), lengths.tobytes()
    return bounds, [
        xxh3_128_digest(text[text_start:text_stop]) + length_bytes[4 * start : 4 * stop]
        for (start, stop), (text_start, text_stop) in zip(bounds, pairwise(offsets[indices].tolist()), strict=True)
    ]


def _match_block(
    known: _KnownBlock | None,
    label_sets: pa.BinaryArray,
    has_part: Callable[[bytes, memoryview | bytes], bool],
    max_extra_count: int,
) -> SeriesBlock | None:
    if not known or known.block.row_count > len(label_sets) + max_extra_count:
        return None
    text, offsets = _get_buffers(label_sets)
    lengths = (offsets[1:] - offsets[:-1]).tobytes()
    is_part = has_part(known.lengths, lengths) and has_part(known.text, text[offsets[0] : offsets[-1]])
    return known.block if is_part else None


def _get_buffers(label_sets: pa.BinaryArray) -> tuple[memoryview, NDArray[np.int32]]:
    _, offsets, text = label_sets.buffers()
    return memoryview(text), np.frombuffer(offsets, np.int32, len(label_sets) + 1, 4 * label_sets.offset)
