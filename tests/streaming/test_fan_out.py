"""Streams that wait on one table together with many others."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.harness.load import expect_error, pop_exactly
from tests.harness.servlets import wait_until
from tests.harness.sockets import open_raw_stream

HOSTS = [f"wn{number}" for number in range(12)]


@pytest.fixture
def wait_for_streams(shared_servlet, grid, load_table):
    """Open 20 idle streams, and yield a function that waits until `extra_count` more are open."""

    def count_open_streams():
        return grid.status()["open_streams"]

    with ExitStack() as exit_stack:
        for _ in range(20):
            exit_stack.enter_context(open_raw_stream(shared_servlet, f"{load_table.sql} WHERE host = 'never'"))
        yield lambda extra_count: wait_until(lambda: count_open_streams() >= 20 + extra_count)


def test_each_consumer_receives_matching_tuples_once_in_order(load_table, wait_for_streams):
    conditions = {f"host = '{host}'": lambda row, host=host: row[0] == host for host in HOSTS} | {
        "true": lambda row: True,
        "(true)": lambda row: True,
        "HOST IN ('wn1', 'wn2') AND v > 100": lambda row: row[0] in ("wn1", "wn2") and row[1] > 100,
        "host NOT IN ('wn1')": lambda row: row[0] != "wn1",
        "host = 'wn1' OR v < 5": lambda row: row[0] == "wn1" or row[1] < 5,
        "v = '7.0'": lambda row: row[1] == 7,
    }
    rows = [(HOSTS[value * value % 23 % 12] if value < 288 else HOSTS[value % 12], value) for value in range(300)]
    expected_rows = {where: list(filter(predicate, rows)) for where, predicate in conditions.items()}
    consumers = {where: load_table.open_consumer(where) for where in conditions}
    with ThreadPoolExecutor(len(consumers)) as pool:
        futures = {where: pool.submit(pop_exactly, consumers[where], len(expected_rows[where])) for where in consumers}
        wait_for_streams(1)
        for start in range(0, len(rows), 2):
            load_table.insert(rows[start : start + 2])
        assert {where: [row[:2] for row in future.result()] for where, future in futures.items()} == expected_rows
    assert [consumer.pop(timeout=0) for consumer in consumers.values()] == [[]] * len(consumers)


def test_lagging_consumer_receives_matching_tuple(load_table, wait_for_streams):
    consumer = load_table.open_consumer("host = 'rare'")
    for _ in range(12):
        load_table.insert([("x" * 1100, 0)] * 1000)
    load_table.publish_values(1, host="rare")
    assert [row.v for row in pop_exactly(consumer, 1)] == [1]


def test_cursor_advances_past_non_matching_tuples(load_table, wait_for_streams):
    consumer = load_table.open_consumer("host = 'rare'")
    load_table.publish_values(1, 2, 3)
    assert consumer.pop(timeout=0.2) == []
    assert consumer.cursor == load_table.open_consumer().cursor


def test_waiting_consumer_is_notified_of_takeover_or_dropped_table(grid, load_table, wait_for_streams):
    for code, trigger in [
        ("taken_over", lambda: load_table.open_consumer("host = 'a'", named=True)),
        ("unknown_table", lambda: grid.execute(f"DROP TABLE {load_table.name}")),
    ]:
        consumer = load_table.open_consumer("host = 'a'", named=True)
        with ThreadPoolExecutor() as pool, expect_error(code):
            pop_future = pool.submit(consumer.pop, timeout=60)
            wait_for_streams(1)
            trigger()
            pop_future.result()
