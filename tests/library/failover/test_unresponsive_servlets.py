"""A client fails over from an unresponsive servlet only after another has taken over."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import EmbeddedServlet, wait_until
from tests.wal.test_deduplication import run_in_child

pytestmark = pytest.mark.usefixtures("fast_stall_detection")

# Shorter than every response timeout, so only the watchdog can cause the failover.
FAILOVER_TIMEOUT_SECONDS = 14


def test_blocked_read_write_and_stream_fail_over_from_paused_servlet(start_process, start_proxy, standby, tmp_path):
    paused, second = start_process(), start_proxy(standby)
    grid = connect_with_load_table(paused, url=[paused.url, second.url], retry_for=0)
    small_producer, large_producer, consumer = (
        open_declared_producer(grid),
        open_declared_producer(grid),
        grid.continuous(SELECT_ALL, name="all"),
    )
    publish_values(small_producer, 0)
    # Larger than the kernel's socket buffers.
    rows = [(f"{number:01000}", 2) for number in range(12_000)]
    with ThreadPoolExecutor() as pool, paused.suspend():
        calls = [pool.submit(publish_values, small_producer, 1), pool.submit(large_producer.insert, "load", rows)]
        stream = pool.submit(pop_exactly, consumer, 2 + len(rows))
        wait_until(lambda: standby.requests)
        with closing(EmbeddedServlet(shutil.copytree(paused.data, tmp_path / "copy"))) as successor:
            second.port = successor.port
            for call in calls:
                call.result(FAILOVER_TIMEOUT_SECONDS)
            assert (
                sorted(row.v for row in stream.result(FAILOVER_TIMEOUT_SECONDS))
                == query_history_values(grid)
                == [0, 1, *[2] * len(rows)]
            )


def test_stalled_result_download_resumes_after_failover(failover_pair, create_table):
    table, grid = create_table(), failover_pair.connect(retry_for=0)
    open_declared_producer(grid, table).insert(table, [(f"{number:0200}", number) for number in range(100_000)])
    rows = iter(grid.history(f"SELECT host, v FROM {table} ORDER BY v"))
    first_values = [next(rows).v for _ in range(30_000)]
    failover_pair.first.responses_enabled.clear()
    failover_pair.route_to_active(failover_pair.second)
    with ThreadPoolExecutor() as pool:
        assert first_values + pool.submit(lambda: [row.v for row in rows]).result(FAILOVER_TIMEOUT_SECONDS) == list(
            range(100_000)
        )
    assert grid.endpoint().url == failover_pair.second.url


def test_unresponsive_url_does_not_block_new_client(failover_pair, standby):
    failover_pair.first.responses_enabled.clear()
    with ThreadPoolExecutor() as pool:
        endpoint_future = pool.submit(failover_pair.connect(retry_for=0).endpoint)
        wait_until(lambda: standby.requests)
        failover_pair.route_to_active(failover_pair.second)
        assert endpoint_future.result().url == failover_pair.second.url


@pytest.mark.parametrize("second", ["a standby", "the same servlet", "another site"])
def test_slow_response_from_active_servlet_is_not_interrupted(failover_pair, load_table, start_embedded, second):
    if second != "a standby":
        failover_pair.second.port = start_embedded().port if second == "another site" else failover_pair.first.port
    grid = failover_pair.connect()
    consumer = grid.continuous(load_table.sql)
    failover_pair.first.requests, failover_pair.second.requests = bytearray(), bytearray()
    with ThreadPoolExecutor() as pool:
        pop_future = pool.submit(consumer.pop, timeout=20)
        wait_until(lambda: failover_pair.second.requests.count(b"GET /health") >= 3)
        load_table.publish_values(1)
        assert [row.v for row in pop_future.result()] == [1]
    assert failover_pair.first.requests.count(b"/pop ") == 1
    assert grid.endpoint().url == failover_pair.first.url


def test_forked_child_detects_unresponsive_servlet(failover_pair, create_table):
    table, grid = create_table(), failover_pair.connect()
    producer = open_declared_producer(grid, table)
    failover_pair.first.responses_enabled.clear()
    failover_pair.route_to_active(failover_pair.second)
    assert run_in_child(lambda: publish_values(producer, 1, table=table)) == 0
    assert query_history_values(grid, table) == [1]
