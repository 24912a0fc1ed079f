"""Consumers with snapshot=True, which receive the latest result and then each change to it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rgma
from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    get_time_ago,
    open_declared_producer,
    pop_exactly,
    publish_values,
)


def test_each_change_is_in_the_snapshot_or_the_stream_once(load_table):
    stop_event = threading.Event()

    def publish_until_stopped():
        value = 0
        while not stop_event.is_set():
            load_table.publish_values(value := value + 1)
        return value

    load_table.publish_values(0)
    with ThreadPoolExecutor() as pool:
        publisher_future = pool.submit(publish_until_stopped)
        try:
            consumers = [load_table.open_consumer(snapshot=True) for _ in range(10)]
        finally:
            stop_event.set()
    for consumer in consumers:
        values = drain_values(consumer)
        assert values == list(range(int(values[0]), publisher_future.result() + 1))


def test_stream_delivers_only_tuples_that_become_latest(load_table):
    old, middle, new = get_time_ago(30), get_time_ago(20), get_time_ago(10)
    load_table.insert([("a", 1, middle)], columns=COLUMNS_WITH_TIMESTAMP)
    consumer = load_table.open_consumer(snapshot=True)
    load_table.insert([("a", 2, old), ("a", 3, middle), ("b", 4, new), ("b", 5, old)], columns=COLUMNS_WITH_TIMESTAMP)
    publish_values(open_declared_producer(load_table.grid, load_table.name, kind="history"), 6, table=load_table.name)
    load_table.insert([("b", 7, middle), ("a", 8, new)], columns=COLUMNS_WITH_TIMESTAMP)
    cursors = [(consumer.pop(1), consumer.cursor)[1] for _ in range(2)]
    assert drain_values(consumer) == [4, 8]
    assert drain_values(load_table.open_consumer(cursor=cursors[0])) == [3, 4, 8]
    assert drain_values(load_table.open_consumer(cursor=cursors[1], snapshot=True)) == [4, 8]


def test_where_applies_to_the_latest_tuple(load_table):
    load_table.publish_values(9, 1)
    load_table.publish_values(7, host="b")
    consumer = load_table.open_consumer("v > 5", snapshot=True)
    load_table.publish_values(2, 8)
    assert drain_values(consumer) == [7, 8]


def test_snapshot_rejects_keyless_table_plain_cursor_and_since(load_table, create_table):
    with expect_error("no_primary_key"):
        load_table.grid.continuous(f"SELECT * FROM {create_table('v DOUBLE')}", snapshot=True)
    with expect_error("bad_cursor"):
        load_table.open_consumer(snapshot=True, cursor=load_table.open_consumer().cursor)
    with expect_error("bad_request"):
        load_table.open_consumer(snapshot=True, since=60)


def test_named_consumer_resumes_within_snapshot_after_restart(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid)
    producer.insert("load", [(f"wn{value}", value) for value in range(40_000)])
    with grid.continuous(SELECT_ALL, name="c", snapshot=True) as consumer:
        values = [row.v for row in pop_exactly(consumer, 20_001)]
        consumer.commit()
    producer.insert(
        "load", [("wn0", -1, get_time_ago(0)), ("wn1", -2, get_time_ago(1000))], columns=COLUMNS_WITH_TIMESTAMP
    )
    servlet.restart()
    servlet.clock.advance(3600)
    servlet.run_jobs()

    *remaining_values, change = drain_values(grid.continuous(SELECT_ALL, name="c", snapshot=True))
    assert (sorted(values + remaining_values), change) == (list(range(40_000)), -1)


def test_unused_snapshot_expires_and_its_cursor_raises_gap_error(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    open_declared_producer(grid).insert("load", [("a", 1), ("b", 2)])
    with grid.continuous(SELECT_ALL, snapshot=True) as consumer:
        consumer.pop(1)
    servlet.clock.advance(601)
    servlet.run_jobs("answers")
    with pytest.raises(rgma.GapError, match="snapshot"):
        grid.continuous(SELECT_ALL, cursor=consumer.cursor).pop()
