"""Removal of tuples by clean-up predicates and by retention."""

import shutil

import pytest

from tests.harness.disks import simulate_full_disk
from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    SECONDS_PER_DAY,
    connect_with_load_table,
    expect_error,
    get_log_range,
    get_time_ago,
    open_declared_producer,
    publish_values,
    query_history_values,
    query_latest_values,
)
from tests.harness.servlets import wait_until

HOURLY_CLEANUP = {"cleanup": "RgmaTimestamp < now() - INTERVAL 1 HOUR", "cleanup_interval": 1000}


@pytest.fixture
def servlet(start_embedded):
    return start_embedded()


@pytest.fixture
def grid(servlet):
    return connect_with_load_table(servlet)


def get_history_after(servlet, grid, seconds):
    servlet.clock.advance(seconds)
    servlet.run_jobs()
    return query_history_values(grid)


def test_no_tuple_is_removed_by_default(servlet, grid):
    with open_declared_producer(grid) as producer:
        publish_values(producer, 1, 2)
    assert (get_history_after(servlet, grid, 1000 * SECONDS_PER_DAY), query_latest_values(grid)) == ([1, 2], {"a": 2})


def test_requested_cleanup_removes_only_its_producers_tuples(servlet, grid):
    cleanup_producer = open_declared_producer(grid, declaring={"cleanup": "v < 5"})
    other_producer = open_declared_producer(grid)
    cleanup_producer.insert("load", [("a", 1), ("b", 7)])
    other_producer.insert("load", [("c", 2)])
    assert [cleanup_producer.clean("load") for _ in range(2)] == [1, 0]
    publish_values(cleanup_producer, 3, host="d")
    servlet.restart()
    assert (query_history_values(grid), query_latest_values(grid)) == ([2, 3, 7], {"b": 7, "c": 2, "d": 3})
    assert get_log_range(grid) == (0, 4)
    with expect_error("no_cleanup"):
        other_producer.clean("load")


def test_replayed_cleanup_uses_its_original_time(servlet, grid):
    producer = open_declared_producer(grid, declaring=HOURLY_CLEANUP)
    producer.insert("load", [("a", 1, get_time_ago(4000)), ("b", 2, get_time_ago(0))], columns=COLUMNS_WITH_TIMESTAMP)
    producer.clean("load")
    servlet.stop()
    shutil.rmtree(servlet.data / "store")
    servlet.clock.advance(SECONDS_PER_DAY)
    servlet.start()
    assert query_history_values(grid) == [2]


def test_periodic_cleanup_continues_after_producer_closes_until_cancelled(servlet, grid):
    with open_declared_producer(grid, declaring=HOURLY_CLEANUP) as producer:
        publish_values(producer, 2, host="b")
        producer.insert("load", [("a", 1, get_time_ago(4000))], columns=COLUMNS_WITH_TIMESTAMP)
    assert get_history_after(servlet, grid, 600) == [1, 2]
    servlet.restart()
    assert get_history_after(servlet, grid, 600) == [2]
    servlet.clock.advance(30 * SECONDS_PER_DAY)
    servlet.run_jobs("expiry")
    assert grid.status()["producers"] == []
    assert get_history_after(servlet, grid, 0) == []

    with open_declared_producer(grid, declaring=HOURLY_CLEANUP) as producer:
        publish_values(producer, 3)
    grid.cancel_cleanup(producer.id, "load")
    assert get_history_after(servlet, grid, SECONDS_PER_DAY) == [3]


def test_failed_cleanup_is_retried_before_next_interval(servlet, grid):
    open_declared_producer(grid, declaring=HOURLY_CLEANUP).insert(
        "load", [("a", 1, get_time_ago(4000))], columns=COLUMNS_WITH_TIMESTAMP
    )
    servlet.clock.advance(1001)
    with simulate_full_disk(servlet.data / "logs"), pytest.raises(AssertionError, match="No space"):
        servlet.run_jobs("cleanup")
    assert get_history_after(servlet, grid, 0) == []


def test_declaring_a_rule_again_keeps_its_schedule(servlet, grid):
    producer = open_declared_producer(grid, declaring={"cleanup": "v = 1", "cleanup_interval": 1000})
    publish_values(producer, 1, 2)
    assert get_history_after(servlet, grid, 600) == [1, 2]
    producer.declare_table("load", cleanup="v = 2", cleanup_interval=1000)
    assert get_history_after(servlet, grid, 600) == [1]


def test_cancelling_a_rule_does_not_stop_another_with_the_same_predicate(servlet, grid):
    producers = [open_declared_producer(grid, declaring={"cleanup": "v > 0"}) for _ in range(2)]
    for value, producer in enumerate(producers, 1):
        publish_values(producer, value)
    grid.cancel_cleanup(producers[0].id, "load")
    assert get_history_after(servlet, grid, 60) == [1]


def test_running_servlet_cleans_up_at_the_interval(servlet, grid):
    servlet.servlet.start_jobs()
    producer = open_declared_producer(grid, declaring={"cleanup": "v = 1", "cleanup_interval": 0.001})
    for expected in ([2], [2, 2]):
        publish_values(producer, 1, 2)
        wait_until(lambda expected=expected: query_history_values(grid) == expected)


def test_tuple_is_retained_if_cleanup_predicate_fails(grid):
    producer = open_declared_producer(grid, declaring={"cleanup": "CAST(host AS INTEGER) > 0"})
    producer.insert("load", [("1", 1), ("wn2", 2)])
    assert (producer.clean("load"), query_history_values(grid)) == (1, [2])


@pytest.mark.parametrize("runs_purge", [False, True])
@pytest.mark.parametrize("retention_scope", ["table", "producer"])
def test_retention_starts_at_timestamp_and_applies_before_purge(servlet, grid, retention_scope, runs_purge):
    retention = {"history_retention": 3000, "latest_retention": 1000}
    producer = open_declared_producer(grid, declaring=retention if retention_scope == "producer" else {})
    producer.insert("load", [("a", 1, get_time_ago(900)), ("a", 2, get_time_ago(500))], columns=COLUMNS_WITH_TIMESTAMP)
    if retention_scope == "table":
        grid.execute("ALTER TABLE load SET (history_retention = '50m', latest_retention = '1000s')")
    for seconds, expected in ((0, ([1, 2], {"a": 2})), (501, ([1, 2], {})), (1600, ([2], {})), (400, ([], {}))):
        servlet.clock.advance(seconds)
        if runs_purge:
            servlet.run_jobs("apply", "retention")
        assert (query_history_values(grid), query_latest_values(grid)) == expected


@pytest.mark.parametrize("runs_purge", [False, True])
def test_an_expired_tuple_does_not_expose_another_producers_older_one(servlet, grid, runs_purge):
    default_producer = open_declared_producer(grid)
    short_retention_producer = open_declared_producer(grid, declaring={"latest_retention": 100})
    publish_values(short_retention_producer, 2)
    servlet.clock.advance(101)
    if runs_purge:
        servlet.run_jobs("apply", "retention")
    default_producer.insert(
        "load", [("a", 1, get_time_ago(60)), ("b", 3, get_time_ago(60))], columns=COLUMNS_WITH_TIMESTAMP
    )
    assert query_latest_values(grid) == {"b": 3}


def test_producer_retention_overrides_table_retention(servlet, grid):
    grid.execute("ALTER TABLE load SET (history_retention = '1h')")
    publish_values(open_declared_producer(grid), 1)
    publish_values(open_declared_producer(grid, declaring={"history_retention": "1d"}), 2)
    assert get_history_after(servlet, grid, 7200) == [2]
