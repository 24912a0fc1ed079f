"""DELETE and retention: what queries see, and when the bytes leave the disk."""

import pyarrow.parquet as pq
import pytest

from rgma_servlet.store import transaction
from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    SECONDS_PER_DAY,
    connect_with_load_table,
    drain_values,
    get_log_range,
    get_time_ago,
    open_declared_producer,
    publish_values,
    query_history_values,
    query_latest_values,
)
from tests.store.segments import compact_when_idle, flush_table, list_row_counts, list_segment_files


def list_files_with_text(directory, text):
    def read_content(path):
        return str(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()

    return [path.name for path in directory.rglob("*") if path.is_file() and text.encode() in read_content(path)]


@pytest.mark.parametrize("cache_size", [0, transaction.MAX_CACHED_BYTES])
def test_deleted_values_leave_every_file_within_the_documented_time(start_embedded, monkeypatch, cache_size):
    monkeypatch.setattr(transaction, "MAX_CACHED_BYTES", cache_size)
    servlet = start_embedded()
    grid = servlet.connect()
    grid.execute("CREATE TABLE load (job INTEGER PRIMARY KEY, owner TEXT)")
    grid.archiver("copy", "SELECT * FROM load", kind="latest")
    producer = open_declared_producer(grid)
    for rows in ([(1, "private"), (2, "private"), (3, "public")], [(2, "public")]):
        producer.insert("load", rows)
        flush_table(servlet)
        servlet.run_jobs()
    producer.insert("load", [(4, "private")])
    grid.execute("DELETE FROM load WHERE owner = 'private'")
    assert list_files_with_text(servlet.data, "private")
    for seconds in (60, 60, 3600, 60, 23 * 3600, 60, 60, 900, 60):
        servlet.clock.advance(seconds)
        servlet.run_jobs()
    assert list_files_with_text(servlet.data, "private") == []
    assert sorted(grid.latest("SELECT job, owner FROM load")) == [(2, "public"), (3, "public")]


def test_consumer_reads_across_the_record_that_follows_a_delete(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, consumer = open_declared_producer(grid), grid.continuous("SELECT v FROM load", name="reader")
    publish_values(producer, 1, 2)
    grid.execute("DELETE FROM load WHERE v = 1")
    servlet.clock.advance(3601)
    servlet.run_jobs("trim", "trim", "trim")
    assert get_log_range(grid) == (0, 4)
    publish_values(producer, 3)
    assert drain_values(consumer) == [2, 3]


@pytest.mark.parametrize(
    ("condition", "deleted_count", "expected"),
    [("a = 1", 1, [(None, 2)]), ("b = 2", 1, [(1, None)]), ("a = 1 AND b = 2", 0, [(1, 2)]), ("series > ''", 2, [])],
)
def test_history_and_latest_agree_after_delete_of_some_lines(grid, condition, deleted_count, expected):
    grid.execute("CREATE TABLE lines (series TEXT PRIMARY KEY, a INTEGER, b INTEGER) WITH (merge_fields = true)")
    try:
        time, producer = get_time_ago(1), open_declared_producer(grid, "lines")
        for values in ((1, None), (None, 2)):
            producer.insert("lines", [("s", *values, time)], columns=["series", "a", "b", "RgmaTimestamp"])
        assert grid.execute(f"DELETE FROM lines WHERE {condition}")[0][0] == deleted_count
        assert list(grid.latest("SELECT a, b FROM lines")) == expected
        assert list(grid.history("SELECT max(a), max(b) FROM lines GROUP BY series")) == expected
    finally:
        grid.execute("DROP TABLE lines")


@pytest.mark.parametrize("is_flushed", [False, True])
def test_deleted_future_tuple_does_not_block_its_key(start_embedded, monkeypatch, is_flushed):
    monkeypatch.setattr(transaction, "MAX_CACHED_BYTES", 0)
    servlet = start_embedded()
    producer = open_declared_producer(grid := connect_with_load_table(servlet))
    producer.insert("load", [("a", 1, get_time_ago(-540))], columns=COLUMNS_WITH_TIMESTAMP)
    for step in (lambda: grid.execute("DELETE FROM load WHERE v = 1"), lambda: publish_values(producer, 2)):
        if is_flushed:
            flush_table(servlet)
        step()
    assert query_latest_values(grid) == {"a": 2}


def test_retention_unlinks_expired_segments_and_rewrites_mostly_expired_ones(start_embedded):
    servlet = start_embedded()
    producer = open_declared_producer(grid := connect_with_load_table(servlet))
    for ages in ([500, 400], [300, 200, 0], [200, 0, 0]):
        producer.insert("load", [("a", age, get_time_ago(age)) for age in ages], columns=COLUMNS_WITH_TIMESTAMP)
        flush_table(servlet)
    grid.execute("ALTER TABLE load SET (history_retention = '100s')")
    servlet.run_jobs("retention", "flush")
    assert (list_row_counts(servlet), len(list_segment_files(servlet))) == ([3, 3], 2)
    grid.execute("ALTER TABLE load SET (history_retention = NULL)")
    assert query_history_values(grid) == [0, 0, 0]
    servlet.run_jobs("compaction")
    assert list_row_counts(servlet) == [1, 3]
    compact_when_idle(servlet)
    assert list_row_counts(servlet) == [3]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("step_seconds", "expected"), [(3500, [1, 2]), (3600, [])])
def test_clock_step_removes_data_only_after_an_hour(start_embedded, restarts, step_seconds, expected):
    servlet = start_embedded(segment_size=1)
    grid = connect_with_load_table(servlet)
    grid.execute("ALTER TABLE load SET (history_retention = '7d', latest_retention = '7d')")
    cleanup = "RgmaTimestamp < now() - INTERVAL 7 DAY"
    publish_values(open_declared_producer(grid, declaring={"cleanup": cleanup, "cleanup_interval": 60}), 1, 2)
    flush_table(servlet)
    servlet.run_jobs()
    servlet.clock.step_wall_clock(30 * SECONDS_PER_DAY)
    if restarts:
        servlet.restart()
    servlet.run_jobs()
    servlet.clock.advance(step_seconds)
    servlet.run_jobs()
    servlet.clock.step_wall_clock(-30 * SECONDS_PER_DAY)
    assert query_history_values(grid) == expected
    assert list(query_latest_values(grid).values()) == expected[1:]
    assert (get_log_range(grid)[0] == 0) == bool(expected)
