"""Log retention: what pins a table's log, and for how long."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import rgma
from tests.harness.load import (
    COLUMNS,
    NO_REPLAY_SETTINGS,
    SECONDS_PER_DAY,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_temporary_error,
    get_log_range,
    open_declared_producer,
    publish_values,
    query_history_values,
    run_trim_jobs,
)
from tests.harness.servlets import wait_until

NO_MATCH_SQL = f"{SELECT_ALL} WHERE host = 'never'"


@pytest.fixture
def servlet(start_embedded):
    return start_embedded(**NO_REPLAY_SETTINGS)


@pytest.fixture
def grid(servlet):
    return connect_with_load_table(servlet)


def advance_and_trim(servlet, grid, seconds=0):
    """Advance the clock by `seconds`, run expiry and trimming, and return the log's first record number."""
    servlet.clock.advance(seconds)
    servlet.run_jobs("expiry")
    run_trim_jobs(servlet)
    return get_log_range(grid)[0]


def test_log_is_retained_until_applied_to_store_and_deduplication_index(servlet, grid):
    publish_values(open_declared_producer(grid), 0, 1, 2)
    for job, first_record in (("trim", 0), ("apply", 0), ("receipts", 2)):
        servlet.run_jobs(job, "trim")
        assert get_log_range(grid) == (first_record, 3)
    assert query_history_values(grid) == [0, 1, 2]


def test_replay_window_is_limited_by_age_and_size(start_embedded):
    servlet = start_embedded(segment_size=1, replay_size=30_000)
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid)
    publish_values(producer, 0, 1, 2)
    assert advance_and_trim(servlet, grid, 0.99 * SECONDS_PER_DAY) == 0
    assert advance_and_trim(servlet, grid, 0.02 * SECONDS_PER_DAY) == 2
    publish_values(producer, *range(5), host="x" * 10_000)
    assert advance_and_trim(servlet, grid) == 5


def test_named_consumer_pins_log_from_its_commit(servlet, grid):
    consumer = grid.continuous(SELECT_ALL, name="c")
    publish_values(open_declared_producer(grid), *range(5))
    consumer.pop(2)
    consumer.commit()
    assert drain_values(consumer) == [2, 3, 4]
    assert advance_and_trim(servlet, grid) == 2
    grid.drop_consumer("c")
    assert advance_and_trim(servlet, grid) == 4


@pytest.mark.parametrize(("name", "interval"), [(None, 600), ("c", 7 * SECONDS_PER_DAY)])
def test_idle_consumer_pins_log_for_termination_interval_then_gets_gap_error(servlet, grid, name, interval):
    consumer = (idle_connection := servlet.connect()).continuous(SELECT_ALL, name=name)
    idle_connection.close()
    publish_values(open_declared_producer(grid), 0, 1, 2)
    assert advance_and_trim(servlet, grid, interval - 100) == 0
    assert advance_and_trim(servlet, grid, 101) == 2
    for read_rows in (
        consumer.pop,
        lambda: grid.continuous(SELECT_ALL, name=name, cursor=None if name else consumer.cursor),
    ):
        with pytest.raises(rgma.GapError, match="2 vectors were trimmed"):
            read_rows()


def test_expired_named_consumer_retains_position(start_embedded):
    servlet = start_embedded(segment_size=1, replay_window="100d")
    grid = connect_with_load_table(servlet)
    grid.continuous(SELECT_ALL, name="c").close()
    publish_values(open_declared_producer(grid), 0, 1)
    advance_and_trim(servlet, grid, 30 * SECONDS_PER_DAY)
    servlet.restart()
    assert [row.state for row in grid.latest("SELECT state FROM RgmaConsumers")] == ["expired"]
    assert drain_values(grid.continuous(SELECT_ALL, name="c")) == [0, 1]


def test_max_lag_limits_log_retention(servlet, grid):
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL, name="c", max_lag=1000)
    publish_values(producer, 0, 1)
    assert advance_and_trim(servlet, grid, 600) == 0
    publish_values(producer, 2, 3)
    assert advance_and_trim(servlet, grid, 600) == 2
    with pytest.raises(rgma.GapError):
        consumer.pop()


@pytest.mark.parametrize("name", [None, "c"])
def test_waiting_query_without_matches_releases_log(servlet, grid, name):
    producer, consumer = open_declared_producer(grid), grid.continuous(NO_MATCH_SQL, name=name)
    start_cursor = consumer.cursor
    with ThreadPoolExecutor() as pool:
        pop_future = pool.submit(consumer.pop)
        try:
            publish_values(producer, *range(5))
            wait_until(lambda: advance_and_trim(servlet, grid) == 4, 15)
        finally:
            publish_values(producer, 5, host="never")
    assert [row.v for row in pop_future.result()] == [5]
    if name:
        servlet.restart()
        assert drain_values(grid.continuous(NO_MATCH_SQL, name=name, cursor=start_cursor)) == [5]


def test_an_empty_pop_advances_the_cursor(servlet, grid):
    consumer = grid.continuous(NO_MATCH_SQL)
    publish_values(open_declared_producer(grid), 0, 1, 2)
    assert drain_values(consumer) == []
    assert advance_and_trim(servlet, grid) == 2
    assert drain_values(grid.continuous(SELECT_ALL, cursor=consumer.cursor)) == []


def test_consumer_receives_tuples_removed_by_cleanup(servlet, grid):
    producer, consumer = open_declared_producer(grid, declaring={"cleanup": "v < 5"}), grid.continuous(SELECT_ALL)
    publish_values(producer, 1, 2, 7)
    assert producer.clean("load") == 2
    publish_values(producer, 8)
    run_trim_jobs(servlet)
    assert (query_history_values(grid), drain_values(consumer)) == ([7, 8], [1, 2, 7, 8])


def test_log_full_error_names_stalled_consumer_and_affects_only_its_table(start_embedded):
    servlet = start_embedded(segment_size=1, max_log_size=50_000)
    grid = connect_with_load_table(servlet, retry_for=0)
    grid.execute(f"CREATE TABLE other ({COLUMNS})")
    producer = open_declared_producer(grid)
    stalled_consumer, active_consumer = grid.continuous(SELECT_ALL, name="slow"), grid.continuous(SELECT_ALL)
    host = "x" * 10_000
    publish_values(producer, *range(5), host=host)
    with expect_temporary_error("log_full", "held by slow|, slow") as exc_info:
        publish_values(producer, 5, host=host)
    assert drain_values(active_consumer) == [0, 1, 2, 3, 4]
    publish_values(open_declared_producer(grid, "other"), *range(10), table="other", host=host)

    assert drain_values(stalled_consumer) == [0, 1, 2, 3, 4]
    stalled_consumer.commit()
    producer.insert("load", [(host, 5)], key=exc_info.value.key)
    assert drain_values(stalled_consumer) == drain_values(active_consumer) == [5]
    assert query_history_values(grid) == list(range(6))


def test_position_past_skipped_records_survives_kill_once_they_are_trimmed(start_process):
    servlet = start_process(**NO_REPLAY_SETTINGS)
    grid = connect_with_load_table(servlet)
    producer, consumer = open_declared_producer(grid), grid.continuous(NO_MATCH_SQL, name="c")
    publish_values(producer, 0, 1, 2)
    assert drain_values(consumer) == []
    wait_until(lambda: get_log_range(grid)[0] == 2, 60)
    servlet.restart()
    publish_values(producer, 3, host="never")
    assert drain_values(grid.continuous(NO_MATCH_SQL, name="c")) == [3]
