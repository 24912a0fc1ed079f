"""Streams with an equality filter on a text column, which read indexed ranges of the log."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rgma_servlet.streaming.scan_cache import IndexedRange, RecordRangeCache
from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    open_declared_producer,
    pop_exactly,
)

HOSTS = ["a", "b", "c", "Zürich"]
ROWS = [(HOSTS[value * value % 11 % 4], float(value)) for value in range(120)]


def insert_in_vectors(producer, table, rows=ROWS):
    for start in range(0, len(rows), 7):
        producer.insert(table, rows[start : start + 7])


def get_host_values(*hosts):
    return [value for host, value in ROWS if host in hosts]


@pytest.mark.parametrize("hosts", [["a"], ["Zürich", "b", "nobody"]])
def test_a_cursor_after_any_row_resumes_at_the_next(load_table, hosts):
    where = f"host IN ({', '.join(map(repr, hosts))})"
    consumer, expected = load_table.open_consumer(where), get_host_values(*hosts)
    insert_in_vectors(load_table.producer, load_table.name)
    for count in range(5, len(expected), 5):
        assert [row.v for row in pop_exactly(consumer, 5)] == expected[count - 5 : count]
        with load_table.open_consumer(where, cursor=consumer.cursor) as resumed:
            assert drain_values(resumed) == expected[count:]


def test_index_lookup_returns_same_rows_as_filtering(grid, create_table):
    table = create_table("n INTEGER, host TEXT")
    columns, producer = "n + 1, host, RgmaTupleId, RgmaProducer, RgmaInsertTime", open_declared_producer(grid, table)
    indexed_consumer, filtering_consumer, no_metadata_consumer = (
        grid.continuous(f"SELECT {selected} FROM {table} WHERE {host} = '' AND n % 2 = 0")
        for selected, host in [(columns, "host"), (columns, "lower(host)"), ("n", "host")]
    )
    insert_in_vectors(producer, table, [(n, [None, "", "a"][n % 3]) for n in range(30)])
    grid.execute(f"ALTER TABLE {table} ADD COLUMN extra TEXT")
    producer.insert(table, [(30, "", "new")])
    assert [row.n for row in pop_exactly(no_metadata_consumer, 6)] == [4, 10, 16, 22, 28, 30]
    assert pop_exactly(indexed_consumer, 6) == pop_exactly(filtering_consumer, 6)


def test_delete_applies_to_previously_indexed_range(grid, load_table):
    early_consumer, late_consumer = load_table.open_consumer("host = 'a'"), load_table.open_consumer("host = 'a'")
    insert_in_vectors(load_table.producer, load_table.name)
    assert drain_values(early_consumer) == get_host_values("a")
    grid.execute(f"DELETE FROM {load_table.name} WHERE v < 60")
    assert drain_values(late_consumer) == [value for value in get_host_values("a") if value >= 60]


def test_evaluation_error_is_raised_after_preceding_rows_are_delivered(grid, create_table):
    table = create_table("host TEXT, v INTEGER")
    consumer = grid.continuous(f"SELECT v * 2 AS v FROM {table} WHERE host = 'a'")
    open_declared_producer(grid, table).insert(table, [("a", 1), ("b", 2**62), ("a", 2), ("a", 2**62 + 1), ("a", 3)])
    assert [row.v for row in pop_exactly(consumer, 2)] == [2, 4]
    with expect_error("evaluation_failed", f"v={2**62 + 1}"):
        consumer.pop(timeout=0)


def test_high_fanout_streams_catch_up_when_lag_exceeds_cache(start_embedded, monkeypatch):
    monkeypatch.setattr("rgma_servlet.streaming.scan_cache._MAX_INDEXED_RANGE_BYTES", 1)
    monkeypatch.setattr("rgma_servlet.streaming.scan_cache._MAX_INDEX_CACHE_BYTES", 3000)
    monkeypatch.setattr("rgma_servlet.streaming.scan.MAX_LOOKAHEAD_BYTES", 2000)
    grid = connect_with_load_table(start_embedded())
    consumers = {host: grid.continuous(f"{SELECT_ALL} WHERE host = ?", [host]) for host in HOSTS}
    insert_in_vectors(open_declared_producer(grid), "load")
    with ThreadPoolExecutor() as pool:
        received_values = pool.map(
            lambda host: [row.v for row in pop_exactly(consumers[host], len(get_host_values(host)))], HOSTS
        )
        assert list(received_values) == list(map(get_host_values, HOSTS))
    assert [drain_values(consumer) for consumer in consumers.values()] == [[]] * len(HOSTS)


def test_overlapping_ranges_deliver_no_duplicates(start_embedded, monkeypatch):
    """Ranges overlap when one is evicted during a scan, and a lagging stream reindexes it from an earlier record."""

    def get_overlapping_range(_, log, query, record):
        start = max(record - 2, 0)
        return IndexedRange(start, RecordRangeCache().get_range(log, start, record + 1), "host", ())

    monkeypatch.setattr(RecordRangeCache, "get_indexed_range", get_overlapping_range)
    grid = connect_with_load_table(start_embedded())
    consumer = grid.continuous(f"{SELECT_ALL} WHERE host IN ('a', 'b')")
    insert_in_vectors(open_declared_producer(grid), "load")
    assert drain_values(consumer) == get_host_values("a", "b")
