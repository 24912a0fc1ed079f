"""Validates Prometheus label sets for one table, and converts them to the series blocks of `wal.samples`.

Each scrape repeats its series in the same order. The label sets of a request are therefore cut into blocks at points
that depend only on their content, so that the same blocks recur wherever a request starts. A known block costs one
hash and one lookup. The two at a request's ends are usually parts of known blocks. The others are built from cached
series, and those from cached labels.
"""

import math
import secrets
from collections.abc import Callable, Sequence
from itertools import chain, compress, islice
from operator import itemgetter, not_
from typing import Any, NamedTuple

import pyarrow as pa

from rgma_servlet.ingest.agents import remote_write
from rgma_servlet.ingest.agents.points import escape_text
from rgma_servlet.ingest.agents.series_blocks import EnclosingBlocks, cut_blocks
from rgma_servlet.model.agent_keys import FIELD, MEASUREMENT, TAG
from rgma_servlet.model.tables import SERIES, Column
from rgma_servlet.validation.rows import RowConverter
from rgma_servlet.validation.values import ConversionError
from rgma_servlet.wal.samples import LABEL_SEPARATOR, METRIC, STALE, VALUE, SeriesBlock, encode_block

# A record stores no block that has many more series than the request.
_MIN_ROWS_PER_EXTRA_SERIES = 4
# The memory of a cached item, apart from its text.
_BYTES_PER_SERIES, _BYTES_PER_BLOCK, _BYTES_PER_LABEL = 130, 500, 260
_MAX_SERIES_CACHE_BYTES, _MAX_CACHE_BYTES = 32 << 20, 96 << 20
# This label precedes each label set when several are parsed as one. It is random, so that no request contains it.
_DELIMITER_LABEL = secrets.token_bytes(16)
_DELIMITER_FIELD = b"\x0a\x10" + _DELIMITER_LABEL
# Its text, which is not valid UTF-8.
_DELIMITER = b"\xff"


class CacheBudget:
    """The memory of all encoders' caches. It only paces them, so a lost update is harmless."""

    def __init__(self) -> None:
        self.cached_bytes = 0

    @property
    def is_exhausted(self) -> bool:
        """Whether the caches must be discarded, which also removes the series that have ended."""
        return self.cached_bytes > _MAX_CACHE_BYTES


class EncodedSeries(NamedTuple):
    blocks: list[SeriesBlock]
    # The series of the first block that precede the request's.
    skipped_count: int
    # What was not cached, by its cache key. A new block, here with its label sets, may consist of cached series.
    new_blocks: dict[bytes, tuple[SeriesBlock, list[bytes]]]
    new_series: dict[bytes, bytes]


class _Memo[T](dict[bytes, T]):
    """Computes each missing item. A lookup of any other runs no Python code."""

    def __init__(self, compute_item: Callable[[bytes], T], budget: CacheBudget) -> None:
        self._compute_item = compute_item
        self._budget = budget

    def __missing__(self, key: bytes) -> T:
        item = self[key] = self._compute_item(key)
        self._budget.cached_bytes += _BYTES_PER_LABEL + 2 * len(key)
        return item


class SeriesEncoder:
    """It is thread-safe. Its methods raise `ConversionError` for anything that needs `AgentWriter`."""

    def __init__(self, converter: RowConverter, budget: CacheBudget) -> None:
        self._converter = converter
        self._budget = budget
        self._table = table = converter.table
        self.value_column = self._get_column(FIELD, VALUE, "double")
        self.field_names = {self.value_column.name, self._get_column(FIELD, STALE, "boolean").name}
        self._fixed_names, self._max_series_bytes = list(self.field_names), math.inf
        if converter.has_column(SERIES.name):
            if (column := table.get_column(SERIES.name)).kind != "text":
                raise ConversionError
            self._fixed_names.append(column.name)
            self._max_series_bytes = column.length or math.inf
        # By the digest of their label sets, followed by the length of each.
        self._blocks: dict[bytes, SeriesBlock] = {}
        self._enclosing_blocks = EnclosingBlocks()
        # By encoded label set.
        self._series: dict[bytes, bytes] = {}
        # By encoded label: its part of a series, and its name. Each starts with the separator.
        self._labels = _Memo(self._encode_label, budget)
        self._labels[_DELIMITER_LABEL] = _DELIMITER, _DELIMITER
        # By the names of a series' labels: the indices that sort them, or None if they are sorted.
        self._sort_orders = _Memo(self._compute_sort_order, budget)

    def encode_series(self, label_sets: pa.BinaryArray) -> EncodedSeries:
        """Return the blocks of `label_sets`. Only `cache_series` caches them, so the caller can check them first."""
        bounds, keys = cut_blocks(label_sets)
        blocks: list[Any] = list(map(self._blocks.get, keys))
        skipped_count = 0
        if len(blocks) > 1 and not (blocks[0] and blocks[-1]):
            max_extra_count = len(label_sets) // _MIN_ROWS_PER_EXTRA_SERIES
            (_, first_count), (last_start, _) = bounds[0], bounds[-1]
            blocks[0] = blocks[0] or self._enclosing_blocks.find_by_suffix(label_sets[:first_count], max_extra_count)
            blocks[-1] = blocks[-1] or self._enclosing_blocks.find_by_prefix(label_sets[last_start:], max_extra_count)
            skipped_count = blocks[0].row_count - first_count if blocks[0] else 0
        if all(blocks):
            return EncodedSeries(blocks, skipped_count, {}, {})
        missing_sets = {
            key: label_sets[start:stop].to_pylist()
            for key, (start, stop), block in zip(keys, bounds, blocks, strict=True)
            if not block
        }
        series, new_series = self._find_series(list(chain.from_iterable(missing_sets.values())))
        remaining_series = iter(series)
        new_blocks = {
            key: (encode_block(list(islice(remaining_series, len(block_sets)))), block_sets)
            for key, block_sets in missing_sets.items()
        }
        blocks = [block or new_blocks[key][0] for key, block in zip(keys, blocks, strict=True)]
        return EncodedSeries(blocks, skipped_count, new_blocks, new_series)

    def cache_series(self, encoded: EncodedSeries) -> None:
        *_, blocks, series = encoded
        self._blocks.update((key, block) for key, (block, _) in blocks.items())
        size = sum(_BYTES_PER_BLOCK + len(key) + len(block.compressed_text) for key, (block, _) in blocks.items())
        # A series takes twenty times its share of a block, so only the first ones are cached.
        if self._budget.cached_bytes < _MAX_SERIES_CACHE_BYTES:
            self._series.update(series)
            size += sum(_BYTES_PER_BLOCK + self._enclosing_blocks.add_block(*pair) for pair in blocks.values())
            size += sum(map(len, series)) + sum(map(len, series.values())) + _BYTES_PER_SERIES * len(series)
        self._budget.cached_bytes += size

    def _find_series(self, label_sets: list[bytes]) -> tuple[list[bytes], dict[bytes, bytes]]:
        """Return the series of each of `label_sets`, and those that were not cached, by label set."""
        series: list[Any] = list(map(self._series.get, label_sets))
        if all(series):
            return series, {}
        new_label_sets = list(dict.fromkeys(compress(label_sets, map(not_, series))))
        new_series = dict(zip(new_label_sets, self._build_series(new_label_sets), strict=True))
        return list(map(new_series.get, label_sets, series, strict=True)), new_series

    def _build_series(self, label_sets: Sequence[bytes]) -> list[bytes]:
        encoded_labels = remote_write.split_labels(_DELIMITER_FIELD + _DELIMITER_FIELD.join(label_sets))
        labels = list(map(self._labels.__getitem__, encoded_labels))
        series, names = (
            b"".join(map(itemgetter(index), labels)).split(_DELIMITER + LABEL_SEPARATOR)[1:] for index in (0, 1)
        )
        # A label set that is truncated, or has only empty values, joins its neighbour.
        if len(series) != len(label_sets) or max(map(len, series)) > self._max_series_bytes:
            raise ConversionError
        if any(sort_orders := list(map(self._sort_orders.__getitem__, names))):
            return list(map(_sort_labels, series, sort_orders, strict=True))
        return series

    def _encode_label(self, encoded_label: bytes) -> tuple[bytes, bytes]:
        name, value = remote_write.parse_label(encoded_label)
        if not value:
            return b"", b""
        self._converter.get_slot(self._get_label_column(name).name)[1](value)
        is_metric = name == remote_write.NAME_LABEL
        if escape_text(unescaped_text := value if is_metric else name) != unescaped_text or "\0" in name:
            raise ConversionError
        text = value if is_metric else f"{name}={escape_text(value)}"
        return LABEL_SEPARATOR + text.encode(), LABEL_SEPARATOR + name.encode()

    def _compute_sort_order(self, joined_names: bytes) -> list[int] | None:
        names = [name.decode() for name in joined_names.split(LABEL_SEPARATOR)]
        column_names = [*self._fixed_names, *(self._get_label_column(name).name for name in names)]
        required_names = {column.name for column in self._table.columns if column.is_required}
        has_duplicates = len(set(column_names)) < len(column_names)
        if has_duplicates or remote_write.NAME_LABEL not in names or not required_names.issubset(column_names):
            raise ConversionError
        order = sorted(range(len(names)), key=lambda index: (names[index] != remote_write.NAME_LABEL, names[index]))
        return None if order == sorted(order) else order

    def _get_label_column(self, name: str) -> Column:
        role, key = (MEASUREMENT, METRIC) if name == remote_write.NAME_LABEL else (TAG, name)
        return self._get_column(role, key, "text")

    def _get_column(self, role: str, key: str, kind: str) -> Column:
        column_name = self._table.columns_by_agent_key.get((role, key))
        if column_name is None or (column := self._table.get_column(column_name)).kind != kind:
            raise ConversionError
        return column


def _sort_labels(series: bytes, order: list[int] | None) -> bytes:
    return LABEL_SEPARATOR.join(itemgetter(*order)(series.split(LABEL_SEPARATOR))) if order else series
