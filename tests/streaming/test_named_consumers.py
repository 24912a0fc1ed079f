"""Named consumers: commits, takeover and redefinition."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rgma.runtime.threads import run_blocking
from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    open_declared_producer,
    publish_values,
)
from tests.harness.servlets import wait_until


def get_consumer_states(grid, table):
    return [row.state for row in grid.latest("SELECT state FROM RgmaConsumers WHERE tableName = ?", [table])]


def test_named_consumer_resumes_from_last_commit(load_table):
    with load_table.open_consumer(named=True) as consumer:
        load_table.insert([("a", value) for value in range(5)])
        consumer.pop(2)
        consumer.commit()
        consumer.pop(2)
    assert get_consumer_states(load_table.grid, load_table.name) == ["disconnected"]
    load_table.publish_values(5)
    assert drain_values(load_table.open_consumer(named=True, since=0)) == [2, 3, 4, 5]


def test_context_exit_removes_unnamed_consumer(load_table):
    with load_table.open_consumer() as consumer:
        assert get_consumer_states(load_table.grid, load_table.name) == ["live"]
    assert get_consumer_states(load_table.grid, load_table.name) == ["removed"]
    assert list(consumer) == []
    with expect_error("consumer_closed"):
        consumer.pop()


def test_iteration_commits_row_only_when_next_is_requested(load_table):
    load_table.open_consumer(named=True).close()
    load_table.insert([("a", value) for value in range(4)])
    for failing_value in range(4):
        with pytest.raises(ZeroDivisionError), load_table.open_consumer(named=True) as consumer:
            for row in consumer:
                1 / (row.v - failing_value)
        assert drain_values(load_table.open_consumer(named=True)) == list(range(failing_value, 4))


@pytest.mark.usefixtures("fast_retries")
def test_waiting_iterator_commits_processed_rows_after_outage(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL, name="c")
    publish_values(producer, 1)
    assert next(consumer).v == 1
    servlet.stop()
    with ThreadPoolExecutor() as pool:
        next_future = pool.submit(next, consumer)
        servlet.start()
        try:
            wait_until(lambda: grid.status()["consumers"][0]["lag_records"] == 0)
        finally:
            publish_values(producer, 2)
    assert next_future.result().v == 2


def test_a_stored_cursor_overrides_the_commit(load_table):
    consumer = load_table.open_consumer(named=True)
    load_table.publish_values(1, 2, 3)
    consumer.pop(1)
    stored_cursor = consumer.cursor
    drain_values(consumer)
    consumer.commit()
    assert drain_values(load_table.open_consumer(named=True, cursor=stored_cursor)) == [2, 3]


@pytest.mark.parametrize("error_code", ["taken_over", "unknown_consumer"])
def test_waiting_pop_fails_on_takeover_or_drop(start_embedded, error_code):
    grid = connect_with_load_table(start_embedded())
    older_session = grid.continuous(SELECT_ALL, name="c")
    with ThreadPoolExecutor() as pool:
        pop_future = pool.submit(older_session.pop)
        wait_until(lambda: grid.status()["open_streams"])
        if error_code == "unknown_consumer":
            grid.drop_consumer("c")
        else:
            grid.continuous(SELECT_ALL, name="c")
        assert pop_future.exception(15).code == error_code
    with expect_error(error_code):
        older_session.commit()


def test_superseded_session_cannot_close_or_advance_consumer(load_table):
    older_session = load_table.open_consumer(named=True)
    load_table.publish_values(1, 2)
    next(older_session), next(older_session)
    newer_session = load_table.open_consumer(named=True)
    older_session.close()
    assert get_consumer_states(load_table.grid, load_table.name) == ["live"]
    assert drain_values(newer_session)[-1] == 2


def test_delayed_heartbeat_does_not_reopen_closed_consumer(load_table):
    consumer = load_table.open_consumer(named=True)
    consumer.close()
    with expect_error("consumer_closed"):
        run_blocking(consumer._wrapped._send_heartbeat())
    assert get_consumer_states(load_table.grid, load_table.name) == ["disconnected"]


def test_redefinition_requires_replace(load_table):
    load_table.open_consumer("v > 0", named=True)
    load_table.publish_values(1)
    for definition in ({"where": "v > 1"}, {"where": "v > 0", "snapshot": True}):
        with expect_error("name_conflict", "replace=True"):
            load_table.open_consumer(named=True, **definition)
    assert drain_values(load_table.open_consumer("V>0", named=True, replace=True)) == [1]
    replaced = load_table.open_consumer("v < 5", named=True, replace=True)
    load_table.publish_values(2, 7)
    assert drain_values(replaced) == [2]


def test_dropped_consumer_reopens_at_log_end(load_table):
    load_table.open_consumer(named=True)
    load_table.publish_values(1)
    for _ in range(2):
        load_table.grid.drop_consumer(load_table.name)
    assert drain_values(load_table.open_consumer(named=True)) == []


@pytest.mark.usefixtures("fast_retries")
@pytest.mark.parametrize("name", [None, "lost response"])
def test_open_retry_after_lost_response_creates_one_consumer(shared_servlet, load_table, start_proxy, name):
    proxy = start_proxy(shared_servlet)
    proxy.disconnect_after(0)
    consumer = shared_servlet.connect(proxy.url).continuous(load_table.sql, name=name)
    load_table.publish_values(1)
    assert (drain_values(consumer), get_consumer_states(load_table.grid, load_table.name)) == ([1], ["live"])
