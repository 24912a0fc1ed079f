"""A Parquet file whose dictionary repeats a long text is sent in vectors that fit a request."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rgma_cli.parquet_batches import read_batches
from tests.harness.load import open_declared_producer

TEXT = "x" * 100_000
SUMMARY = "SELECT count(*), sum(length(message)) FROM {}"


def test_an_export_larger_than_a_request_is_imported(run_command, grid, create_table, tmp_path):
    source, copy = create_table("message TEXT"), create_table("message TEXT")
    with open_declared_producer(grid, source) as producer:
        for _ in range(2):
            producer.insert(source, [(TEXT,)] * 350)
    run_command("export", source, tmp_path / "export")
    pq.write_table(pq.read_table(tmp_path / "export"), tmp_path / "compacted")
    run_command("import", copy, tmp_path / "compacted")
    assert list(grid.history(SUMMARY.format(copy))) == [(700, 700 * len(TEXT))]


def test_a_file_larger_than_a_request_is_inserted(run_command, grid, create_table, tmp_path):
    table = create_table("message TEXT")
    pq.write_table(pa.table({"message": pa.repeat(TEXT, 700)}), tmp_path / "rows")
    run_command("insert", table, tmp_path / "rows")
    assert list(grid.history(SUMMARY.format(table))) == [(700, 700 * len(TEXT))]


@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())])
@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"dictionary_pagesize_limit": 1}])
def test_batches_are_bounded_and_keep_every_row(tmp_path, text_type, options):
    messages = ["a", None, *["x" * 5000] * 50, *map(str, range(3000)), "y" * 30_000]
    table = pa.table({"message": pa.array(messages, text_type), "n": range(len(messages))})
    pq.write_table(table, tmp_path / "rows", row_group_size=2000, **options)
    with (tmp_path / "rows").open("rb") as file:
        batches = list(read_batches(file, pq.ParquetFile(file), table.column_names, 20_000))
    assert pa.Table.from_batches(batches).to_pylist() == table.to_pylist()
    assert all(batch.nbytes < 21_000 or len(batch) == 1 for batch in batches)
