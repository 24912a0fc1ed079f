"""Compaction merges segments without changing any query result, while readers and writers continue."""

import pyarrow.parquet as pq
import pytest

from rgma_servlet.store import merging, segment_writer, transaction
from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    SECONDS_PER_DAY,
    connect_with_load_table,
    expect_temporary_error,
    get_time_ago,
    open_declared_producer,
    publish_values,
    query_history_values,
    query_latest_values,
)
from tests.store.segments import (
    compact_when_idle,
    flush_table,
    get_stored_table,
    list_row_counts,
    list_segment_files,
    list_segments,
)

ALL_COLUMNS_SQL = "SELECT host, v, RgmaTimestamp, RgmaInsertTime, RgmaProducer, RgmaTupleId FROM load"


@pytest.fixture
def servlet(start_embedded):
    return start_embedded()


@pytest.fixture
def grid(servlet):
    return connect_with_load_table(servlet)


def write_segments(servlet, producer, *values):
    for value in values:
        producer.insert("load", [(host, value) for host in "cab"])
        flush_table(servlet)


def test_merge_sorts_by_key_and_preserves_results(servlet, grid, monkeypatch):
    monkeypatch.setattr(segment_writer, "MIN_SORTED_ROWS", 4)
    write_segments(servlet, open_declared_producer(grid), 0, 1, 2)
    expected = sorted(grid.history(ALL_COLUMNS_SQL))
    compact_when_idle(servlet)
    (name,) = list_segment_files(servlet)
    rows = pq.read_table(servlet.data / "store" / "segments" / name).to_pylist()
    assert " ".join(f"{row['host']}{row['v']:.0f}" for row in rows) == "a0 a1 a2 b0 b1 b2 c0 c1 c2"
    servlet.restart()
    assert sorted(grid.history(ALL_COLUMNS_SQL)) == expected


def test_busy_table_is_merged_only_with_many_segments(servlet, grid):
    producer = open_declared_producer(grid)
    write_segments(servlet, producer, *range(7))
    servlet.run_jobs("compaction")
    assert list_row_counts(servlet) == [3] * 7
    write_segments(servlet, producer, 7)
    servlet.run_jobs("compaction")
    assert list_row_counts(servlet) == [24]


def test_segments_of_different_days_stay_apart(servlet, grid):
    producer = open_declared_producer(grid)
    for days in (3, 3, 0, 0):
        rows = [(f"h{index}", 0, get_time_ago(days * SECONDS_PER_DAY)) for index in range(3000)]
        producer.insert("load", rows, columns=COLUMNS_WITH_TIMESTAMP)
        flush_table(servlet)
    compact_when_idle(servlet)
    assert list_row_counts(servlet) == [6000, 6000]


def test_files_outlive_their_merge_until_the_reader_finishes(servlet, grid):
    write_segments(servlet, open_declared_producer(grid), 0, 1)
    store = servlet.servlet.storage.store
    with store.open_session() as connection:
        relation = store.prepare_relation(connection, get_stored_table(servlet).table, "history")
        compact_when_idle(servlet)
        assert len(list_segment_files(servlet)) == 3
        assert connection.execute(f"SELECT count(*) FROM {relation}").fetchall() == [(6,)]
    servlet.run_jobs("compaction")
    assert len(list_segment_files(servlet)) == 1


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("INSERT INTO load VALUES ('a', 9)", [0, 0, 0, 1, 1, 1, 9]),
        ("DELETE FROM load WHERE host < 'c'", [0, 1]),
        ("DELETE FROM load WHERE v = 0", [1, 1, 1]),
    ],
)
def test_statement_during_merge_neither_waits_nor_is_undone(servlet, grid, monkeypatch, sql, expected):
    write_segments(servlet, open_declared_producer(grid), 0, 1)
    merge_segments, results = merging.merge_segments, []

    def merge_and_execute(*arguments):
        merged = merge_segments(*arguments)
        if arguments[2].kind == "history" and not results:
            grid.execute(sql)
            results.append(query_history_values(grid))
        return merged

    monkeypatch.setattr(merging, "merge_segments", merge_and_execute)
    compact_when_idle(servlet)
    assert results == [expected]
    assert list_segment_files(servlet) == sorted(segment.name for segment in list_segments(servlet))
    servlet.restart()
    assert query_history_values(grid) == expected


def test_merge_of_latest_keeps_tombstones_for_their_lifetime(servlet, grid, monkeypatch):
    monkeypatch.setattr(transaction, "MAX_CACHED_BYTES", 0)
    write_segments(servlet, open_declared_producer(grid), 0, 1)
    grid.execute("DELETE FROM load WHERE host = 'b'")
    flush_table(servlet)
    compact_when_idle(servlet)
    assert list_row_counts(servlet, "latest") == [3]
    servlet.clock.advance(9 * SECONDS_PER_DAY)
    compact_when_idle(servlet)
    assert list_row_counts(servlet, "latest") == [2]
    assert query_latest_values(grid) == {"a": 1, "c": 1}


def test_corrupt_segment_is_never_read_or_merged(servlet, grid):
    write_segments(servlet, producer := open_declared_producer(grid), 0, 1)
    path = servlet.data / "store" / "segments" / list_segments(servlet)[0].name
    content = bytearray(path.read_bytes())
    content[20] ^= 1
    path.write_bytes(content)
    since = get_time_ago(0)
    servlet.clock.advance(10)
    with expect_temporary_error("disk_error", f"{path.name} has a wrong checksum"):
        servlet.servlet.storage.compactor.compact_tables()
    with expect_temporary_error("disk_error", f"^[^/]*{path.name} has a wrong checksum"):
        query_history_values(servlet.connect(retry_for=0))
    publish_values(producer, 2)
    assert query_latest_values(grid) == {"a": 2, "b": 1, "c": 1}
    assert [row.v for row in grid.history("SELECT v FROM load", since=since)] == [2]
