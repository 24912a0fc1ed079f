"""Reading single pages gives the same rows as reading the whole row group."""

import random
from itertools import combinations

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rgma_servlet.store import parquet_pages
from rgma_servlet.store.row_group_reader import RowGroupReader
from rgma_servlet.store.segment_metadata import parse_footer

ROW_COUNT, PAGE_ROWS = 50, 8


@pytest.fixture(params=["1.0", "2.0"])
def path(request, tmp_path):
    """A file with two row groups, sorted by `key`. The pages of `note` end by size, and so at other rows."""
    rng, path, indices = random.Random(1), tmp_path / "segment.parquet", range(2 * ROW_COUNT)
    columns = {
        "key": [f"k{index // 3:02}" if index < 95 else None for index in indices],
        "tag": [rng.choice(["a", "é", None]) for _ in indices],
        "note": [str(index) * rng.choice([1, 3000]) for index in indices],
        "n": [rng.choice([-index, None]) for index in indices],
        "x": [index / 4 for index in indices],
        "is_up": [index % 3 == 0 for index in indices],
    }
    pq.write_table(
        pa.table(columns),
        path,
        row_group_size=ROW_COUNT,
        compression="zstd",
        use_dictionary=["key", "tag"],
        column_encoding={"n": "DELTA_BINARY_PACKED", "x": "BYTE_STREAM_SPLIT"},
        write_statistics=["key", "note", "n"],
        data_page_version=request.param,
        data_page_size=10_000,
        write_batch_size=1,
        max_rows_per_page=PAGE_ROWS,
    )
    return path


@pytest.fixture
def reader(path):
    with pa.OSFile(str(path)) as file:
        yield RowGroupReader(file, parse_footer(pq.read_metadata(path)), 1, frozenset({"key", "tag"}))


@pytest.mark.parametrize("names", [["key", "tag", "n", "x", "is_up"], ["note"], ["key", "note"]])
def test_every_row_range(path, reader, names):
    expected_rows = pq.ParquetFile(path).read_row_group(1, names).to_pylist()
    for start, end in combinations(range(ROW_COUNT + 1), 2):
        assert reader.read_rows(names, start, end).to_pylist() == expected_rows[start:end]


@pytest.mark.parametrize("sort_columns", [(), ("key",)])
def test_search_finds_all_matches(path, reader, sort_columns):
    all_rows = pq.ParquetFile(path).read_row_group(1).to_pylist()
    for text_values in (
        *({"key": {f"k{number:02}"}} for number in range(15, 34)),
        {"key": {"k17", "k30"}, "tag": {"é", "z"}},
        {"key": set()},
        {"tag": {"a"}},
        {"note": {row["note"] for row in all_rows[::7]}},
    ):
        batches = reader.search_rows(list(all_rows[0]), text_values, sort_columns)
        expected_rows = [row for row in all_rows if all(row[name] in text_values[name] for name in text_values)]
        assert [row for batch in batches for row in batch.to_pylist()] == expected_rows


def test_search_decodes_only_candidate_pages(reader, monkeypatch):
    row_ranges, spliced_file = [], parquet_pages.SplicedFile
    monkeypatch.setattr(
        parquet_pages, "SplicedFile", lambda *arguments: row_ranges.append(arguments[2:]) or spliced_file(*arguments)
    )
    (batch,) = reader.search_rows(["x"], {"key": {"k25"}}, ["key"])
    assert batch["x"].to_pylist() == [18.75, 19, 19.25]
    assert row_ranges == [(24, 32), (24, 28)]
