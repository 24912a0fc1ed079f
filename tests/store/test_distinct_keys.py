"""If few keys repeat, a flush encodes the tuples that are in both history and latest once."""

from datetime import UTC, datetime

import pytest

from rgma_servlet.store import table_state, transaction
from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    connect_with_load_table,
    open_declared_producer,
    query_history_values,
    query_latest_values,
)
from tests.ingest.test_point_deduplication import write_lines

ROWS = [(f"job{value % 90}", value) for value in range(100)]


@pytest.fixture
def servlet(start_embedded, monkeypatch):
    monkeypatch.setattr(table_state, "_MIN_COPIED_ROWS", 1)
    return start_embedded()


def restart_and_count_copies(servlet):
    """Return the number of segment files that equal another, after the flush at shutdown."""
    servlet.run_jobs("apply")
    servlet.restart()
    contents = [path.read_bytes() for path in servlet.data.rglob("*.parquet")]
    return len(contents) - len(set(contents))


def test_history_keeps_the_superseded_tuples(servlet):
    grid = connect_with_load_table(servlet)
    open_declared_producer(grid).insert("load", ROWS)
    assert restart_and_count_copies(servlet) == 1
    assert (query_history_values(grid), query_latest_values(grid)) == (list(range(100)), dict(ROWS))


@pytest.mark.parametrize(("kind", "copy_count"), [("history", 1), ("latest", 0)])
def test_a_tuple_of_one_kind_stays_out_of_the_other(servlet, kind, copy_count):
    grid = connect_with_load_table(servlet)
    open_declared_producer(grid).insert("load", ROWS)
    open_declared_producer(grid, kind=kind).insert("load", [("other", 100)])
    assert restart_and_count_copies(servlet) == copy_count
    assert query_history_values(grid) == list(range(101 if kind == "history" else 100))
    assert query_latest_values(grid) == dict(ROWS) | ({"other": 100} if kind == "latest" else {})


@pytest.mark.parametrize("kind", ["history", "latest"])
def test_a_producers_retention_applies_to_its_kind_alone(servlet, kind):
    grid = connect_with_load_table(servlet)
    open_declared_producer(grid, declaring={f"{kind}_retention": 60}).insert("load", ROWS)
    assert restart_and_count_copies(servlet) == 0
    servlet.clock.advance(61)
    expected_counts = (0, 90) if kind == "history" else (100, 0)
    assert (len(query_history_values(grid)), len(query_latest_values(grid))) == expected_counts


@pytest.mark.parametrize(("second_values", "copy_count"), [(range(10, 20), 1), (range(10), 0)])
def test_rollup_with_one_revision_per_group_is_encoded_once(servlet, monkeypatch, second_values, copy_count):
    monkeypatch.setattr(transaction, "_MIN_CHUNK_BYTES", 0)
    grid = connect_with_load_table(servlet)
    rollup = grid.rollup("sums", "SELECT host, sum(v) AS v FROM load GROUP BY host", period="1h")
    producer = open_declared_producer(grid, kind="resilient")
    for hour, values in enumerate((range(10), second_values)):
        rows = [(f"job{value}", value, datetime(2020, 1, 1, hour, tzinfo=UTC)) for value in values]
        producer.insert("load", rows, columns=COLUMNS_WITH_TIMESTAMP)
        rollup.flush()
        servlet.run_jobs("apply")
    assert restart_and_count_copies(servlet) == copy_count
    assert query_history_values(grid, "sums") == sorted([*range(10), *second_values])
    assert query_latest_values(grid, "sums") == {f"job{value}": value for value in (*range(10), *second_values)}


@pytest.mark.parametrize(("stored_time", "copy_count", "latest_user"), [(1, 1, None), (2, 0, 5.0)])
def test_fields_merged_in_latest_stay_out_of_history(servlet, monkeypatch, stored_time, copy_count, latest_user):
    monkeypatch.setattr(table_state, "MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(transaction, "MAX_CACHED_BYTES", 0)
    grid = servlet.connect()
    write_lines(servlet, f"cpu,host=a usr=5 {stored_time}000", "cpu,host=a usr=4 0")
    assert restart_and_count_copies(servlet) == 0
    write_lines(servlet, "cpu,host=a idle=7 2000", "cpu,host=b usr=1,idle=2 2000")
    assert restart_and_count_copies(servlet) == copy_count
    select = "SELECT usr, idle FROM cpu WHERE host = 'a' ORDER BY usr"
    assert list(grid.latest(select)) == [(latest_user, 7)]
    assert list(grid.history(select)) == [(4, None), (5, None), (None, 7)]
