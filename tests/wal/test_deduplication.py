"""Insert idempotency: a vector is stored once, however often it is sent."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rgma.runtime.threads import ThreadRuntime
from rgma.transport import client
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SECONDS_PER_DAY,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    expect_temporary_error,
    get_log_range,
    get_time_ago,
    open_declared_producer,
    publish_values,
    query_history_values,
    run_trim_jobs,
)
from tests.harness.servlets import wait_until


def insert_with_lost_response(proxy, producer, value):
    """Insert `value`, drop the response, and return the key of the resulting error."""
    proxy.disconnect_after(0)
    with expect_temporary_error("unreachable") as caught:
        publish_values(producer, value)
    return caught.value.key


@pytest.mark.usefixtures("fast_retries")
@pytest.mark.parametrize("kind", ["full", "stream"])
def test_client_retries_after_lost_or_truncated_responses(shared_servlet, create_table, start_proxy, kind):
    proxy, table = start_proxy(shared_servlet), create_table()
    grid = shared_servlet.connect(proxy.url)
    producer, consumer = open_declared_producer(grid, table, kind=kind), grid.continuous(f"SELECT v FROM {table}")
    proxy.disconnect_after(0, *range(0, 110, 2))
    publish_values(producer, 1, 1, 2, table=table)
    assert proxy.pending_disconnects == 0
    assert drain_values(consumer) == [1, 1, 2]


def test_key_deduplicates_across_restart_and_producers(start_process, start_proxy):
    servlet = start_process()
    proxy = start_proxy(servlet)
    first_producer = open_declared_producer(connect_with_load_table(servlet, url=proxy.url, retry_for=0))
    key = insert_with_lost_response(proxy, first_producer, 1)
    servlet.restart()
    grid = servlet.connect()
    producer = open_declared_producer(grid)
    producer.insert("load", [("a", 1)], key=key)
    with expect_error("key_conflict"):
        producer.insert("load", [("a", 2)], key=key)
    assert query_history_values(grid) == [1]


def test_keys_persist_for_seven_days_after_log_trim(start_embedded, start_proxy):
    servlet = start_embedded(**NO_REPLAY_SETTINGS)
    proxy = start_proxy(servlet)
    grid = connect_with_load_table(servlet, url=proxy.url, retry_for=0)
    producer = open_declared_producer(grid)
    publish_values(producer, 1)
    key = insert_with_lost_response(proxy, producer, 2)
    producer.insert("load", [("a", 3)], key="explicit")
    publish_values(producer, 4, 5)
    run_trim_jobs(servlet)
    assert get_log_range(grid) == (4, 5)
    servlet.clock.advance(6.9 * SECONDS_PER_DAY)
    servlet.run_jobs()
    servlet.restart()

    producer.insert("load", [("a", 2)], key=key)
    producer.insert("load", [("a", 3)], key="explicit")
    with expect_error("key_conflict"):
        producer.insert("load", [("a", 6)], key="explicit")
    assert query_history_values(grid) == [1, 2, 3, 4, 5]

    servlet.clock.advance(0.2 * SECONDS_PER_DAY)
    servlet.run_jobs("keys")
    producer.insert("load", [("a", 6)], key="explicit")
    assert query_history_values(grid) == [1, 2, 3, 4, 5, 6]


def test_undelivered_insert_is_stored_by_key_after_later_inserts(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet, retry_for=0)
    producer = open_declared_producer(grid)
    publish_values(producer, 1)
    servlet.stop()
    with expect_temporary_error("unreachable") as caught:
        publish_values(producer, 2)
    failure_time = get_time_ago(0)
    servlet.start()
    publish_values(producer, 3)
    for _ in range(2):
        servlet.run_jobs("receipts")
        producer.insert("load", [("a", 2)], key=caught.value.key)
    assert query_history_values(grid) == [1, 2, 3]
    assert [row.v for row in grid.history(f"{SELECT_ALL} ORDER BY v", until=failure_time)] == [1, 2]


def test_concurrent_inserts_with_same_key_are_stored_once(grid, create_table):
    table = create_table()
    with ThreadPoolExecutor(6) as pool:
        producers = list(pool.map(lambda _: open_declared_producer(grid, table), range(6)))
        list(pool.map(lambda producer: [producer.insert(table, [("a", v)], key=f"k{v}") for v in range(20)], producers))
    assert query_history_values(grid, table) == list(range(20))


def test_request_to_closed_servlet_gets_temporary_error(start_embedded):
    servlet = start_embedded()
    producer = open_declared_producer(connect_with_load_table(servlet, retry_for=0))
    servlet.servlet.close()
    with expect_temporary_error("stopping"):
        publish_values(producer, 1)


def test_one_minute_outage_takes_bounded_retries_and_preserves_order(start_embedded, monkeypatch):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL)
    delays = []

    async def record_delay(_runtime, seconds):
        delays.append(seconds)
        if sum(delays) > 60:
            servlet.start()

    publish_values(producer, 1)
    servlet.stop()
    monkeypatch.setattr(ThreadRuntime, "sleep", record_delay)
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: sum(delays)))
    publish_values(producer, 2, 3, 4)
    assert 10 < len(delays) < 50
    assert drain_values(consumer) == [1, 2, 3, 4]


def run_in_child(function):
    """Call `function` in a forked child, and return its wait status."""
    if (pid := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1]


def test_inserts_of_forked_children_are_not_deduplicated_against_parent(grid, create_table):
    table = create_table()
    producer = open_declared_producer(grid, table)
    publish_values(producer, 1, table=table)
    for _ in range(2):
        assert run_in_child(lambda: publish_values(producer, 1, table=table)) == 0
    publish_values(producer, 1, table=table)
    assert query_history_values(grid, table) == [1] * 4


def test_fork_during_insert_and_heartbeat_does_not_deadlock(shared_servlet, grid, create_table, monkeypatch):
    table, parent_pid, blocked_calls, released = create_table(), os.getpid(), [], threading.Event()
    producer = open_declared_producer(shared_servlet.connect(), table, termination_interval=0.3)
    send = client.Transport.send

    def send_blocking_in_parent(*arguments):
        if os.getpid() == parent_pid:
            blocked_calls.append(None)
            released.wait()
        return send(*arguments)

    def publish_in_child():
        publish_values(producer, 2, table=table)
        assert "rgma-heartbeats" in [thread.name for thread in threading.enumerate()]
        producer.close()

    monkeypatch.setattr(client.Transport, "send", send_blocking_in_parent)
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(publish_values, producer, 1, table=table)
            wait_until(lambda: len(blocked_calls) >= 2)
            assert run_in_child(publish_in_child) == 0
        finally:
            released.set()
    producer.close()
    assert query_history_values(grid, table) == [1, 2]


def test_token_revoked_after_lost_response_leaves_outcome_unknown(start_embedded, start_proxy, monkeypatch):
    servlet = start_embedded()
    admin, proxy = connect_with_load_table(servlet), start_proxy(servlet)
    admin.execute("GRANT INSERT ON load TO agent")
    producer = open_declared_producer(servlet.connect(proxy.url, token=admin.create_token("agent")["token"]))

    def revoke_while_backing_off():
        admin.revoke_token("agent")
        yield 0

    proxy.disconnect_after(0)
    monkeypatch.setattr("rgma.transport.client.generate_backoff_delays", revoke_while_backing_off)
    with expect_temporary_error("unauthorized", "may have been stored") as caught:
        producer.insert("load", [("a", 1)])
    renewed_producer = open_declared_producer(servlet.connect(token=admin.create_token("agent")["token"]))
    renewed_producer.insert("load", [("a", 1)], key=caught.value.key)
    assert query_history_values(admin) == [1]
