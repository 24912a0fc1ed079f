"""An external merge sort's runs: sorted tables in a temporary file, which are read back by key range."""

import tempfile
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma.codec import arrow
from rgma_servlet.store.spill import get_disk_quota

# Reading buffers one block of each run, so these two bound its memory.
_BLOCK_ROWS = 4096
_MAX_RUN_COUNT = 64
_BLOCKS_PER_RANGE = 16

# For each sort column: whether it is NULL, and its value. These compare as Arrow sorts, with NULLs last.
type _SortKey = tuple[tuple[bool, Any], ...]


class _Block(NamedTuple):
    offset: int
    size: int
    last_key: _SortKey


class SortedRuns:
    """The file has no name, so a crash leaves nothing in `directory`. `max_size` is a soft limit in bytes."""

    def __init__(self, directory: Path, max_size: int, sort_columns: Sequence[str]) -> None:
        directory.mkdir(exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._max_size = min(max_size, get_disk_quota(directory, 0))
        self._sort_columns = sort_columns
        self._runs: list[list[_Block]] = []
        self._size = 0
        self.row_count = 0

    @property
    def is_full(self) -> bool:
        return len(self._runs) >= _MAX_RUN_COUNT or self._size >= self._max_size

    def add_run(self, rows: pa.Table) -> None:
        """Sort `rows`, and append them. Arrow sorts in half the time that DuckDB takes."""
        rows, blocks = rows.combine_chunks(), []
        order = pc.sort_indices(rows, [(name, "ascending") for name in self._sort_columns])
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = rows.take(order.slice(start, _BLOCK_ROWS))
            size = self._file.write(arrow.to_ipc(block, compressed=True))
            blocks.append(_Block(self._size, size, self._get_sort_key(block, len(block) - 1)))
            self._size += size
        self._runs.append(blocks)
        self.row_count += len(rows)

    def read_key_ranges(self) -> Iterator[pa.Table]:
        """Yield the rows of all runs for each of a series of disjoint, ascending key ranges. A range is not sorted."""
        last_keys = sorted(block.last_key for blocks in self._runs for block in blocks)
        upper_bounds = sorted({*last_keys[_BLOCKS_PER_RANGE - 1 :: _BLOCKS_PER_RANGE], *last_keys[-1:]})
        for run_parts in zip(*(self._split_run(deque(blocks), upper_bounds) for blocks in self._runs), strict=True):
            yield pa.concat_tables(part for parts in run_parts for part in parts)

    def _split_run(self, blocks: deque[_Block], upper_bounds: list[_SortKey]) -> Iterator[list[pa.Table]]:
        """Yield, for each of the inclusive `upper_bounds`, the rows of one run that no earlier bound includes."""
        remainder = None  # The unread rows of the first of `blocks`.
        for bound in upper_bounds:
            parts = []
            while blocks:
                rows = self._read_block(blocks[0]) if remainder is None else remainder
                if blocks[0].last_key > bound:
                    count = bisect_right(range(len(rows)), bound, key=partial(self._get_sort_key, rows))
                    parts.append(rows.slice(0, count))
                    remainder = rows.slice(count)
                    break
                parts.append(rows)
                blocks.popleft()
                remainder = None
            yield parts

    def _read_block(self, block: _Block) -> pa.Table:
        self._file.seek(block.offset)
        return arrow.from_ipc(self._file.read(block.size))

    def _get_sort_key(self, rows: pa.Table, index: int) -> _SortKey:
        scalars = (rows[name][index] for name in self._sort_columns)
        # A computed date can be outside Python's range.
        return tuple(
            (not scalar.is_valid, scalar.value if pa.types.is_temporal(scalar.type) else scalar.as_py())
            for scalar in scalars
        )
