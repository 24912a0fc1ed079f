"""Reads parts of one row group of a segment with Arrow, and decodes only the pages that it needs."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, takewhile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rgma_servlet.store import parquet_pages, rows, scans
from rgma_servlet.store.parquet_pages import ColumnPages
from rgma_servlet.store.segment_metadata import Footer


class RowGroupReader:
    """Reads the row group `number` of `file`. Those of `encoded_names` that have a dictionary are not decoded."""

    def __init__(self, file: pa.NativeFile, footer: Footer, number: int, encoded_names: frozenset[str]) -> None:
        self._file = file
        self._footer = footer
        self._number = number
        self._dictionary_indices = [
            footer.column_indices[name] for name in encoded_names.intersection(footer.dictionary_names)
        ]

    def iterate_batches(self, names: Sequence[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        return self._decode_batches(self._file, names, batch_rows)

    def read_rows(self, names: Sequence[str], start: int, end: int) -> pa.RecordBatch:
        """Return the columns `names` of the rows from `start` to before `end`, of which there is at least one."""
        columns = list(map(self._get_pages, names))
        boundaries = parquet_pages.list_common_boundaries(columns)
        first_row = boundaries[bisect_right(boundaries, start) - 1]
        source = pa.PythonFile(parquet_pages.SplicedFile(self._file, columns, first_row, end), "r")
        reader, parts = self._decode_batches(source, names, end - first_row), list[pa.RecordBatch]()
        while sum(map(len, parts)) < end - first_row:  # Arrow splits a batch where a dictionary changes.
            parts.append(next(reader))
        return (pa.concat_batches(parts) if len(parts) > 1 else parts[0])[start - first_row :]

    def search_rows(
        self, names: Sequence[str], text_values: scans.TextValues, sort_columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        """Yield the columns `names` of the rows that have `text_values`. The rows are ordered by `sort_columns`."""
        text_names = list(text_values)
        other_names = [name for name in names if name not in text_values]
        prefix_names = list(takewhile(text_values.__contains__, sort_columns))
        max_prefix = [max(text_values[name], default="") for name in prefix_names]
        for start, end in pairwise(parquet_pages.list_common_boundaries(list(map(self._get_pages, text_names)))):
            if not all(_may_contain(self._get_pages(name), start, end, text_values[name]) for name in text_names):
                continue
            texts = self.read_rows(text_names, start, end)
            if len(matches := pc.indices_nonzero(scans.match_text_values(texts, text_values))):
                batch = self.read_rows(other_names, start, start + matches[-1].as_py() + 1)
                yield rows.set_columns(batch, {name: texts[name][: len(batch)] for name in text_names}).take(matches)
            last_prefix = [texts[name][-1].as_py() for name in prefix_names]
            if None not in last_prefix and last_prefix > max_prefix:
                return

    def _get_pages(self, name: str) -> ColumnPages:
        key = self._number, name
        if (pages := self._footer.pages.get(key)) is None:
            chunk = self._footer.metadata.row_group(self._number).column(self._footer.column_indices[name])
            pages = self._footer.pages[key] = parquet_pages.read_column_pages(self._file, chunk)
        return pages

    def _decode_batches(self, source: pa.NativeFile, names: Sequence[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
        reader = pq.ParquetReader(parquet_pages.MEMORY_POOL)
        reader.open(source, metadata=self._footer.metadata, read_dictionary=self._dictionary_indices, pre_buffer=False)
        indices = [self._footer.column_indices[name] for name in names]
        yield from reader.iter_batches(batch_rows, [self._number], indices, use_threads=False)


def _may_contain(pages: ColumnPages, start: int, end: int, values: Collection[str]) -> bool:
    """Return whether the statistics of the pages from the row `start` to `end` permit one of `values`."""
    return any(
        text_range is None or any(text_range[0] <= value.encode() <= text_range[1] for value in values)
        for first_row, text_range in zip(pages.first_rows, pages.text_ranges, strict=False)
        if start <= first_row < end
    )
