"""What waiting streams cost, and what ends their wait."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import requests

from rgma_servlet.sql.selection import SelectionCompiler
from rgma_servlet.streaming.scan import LogScanner
from tests.harness.load import SELECT_ALL, connect_with_load_table, open_declared_producer, pop_exactly, publish_values
from tests.harness.servlets import wait_until
from tests.harness.sockets import open_raw_stream, read_until, send_raw_post


@pytest.fixture
def servlet(start_embedded):
    return start_embedded()


@pytest.fixture
def grid(servlet):
    return connect_with_load_table(servlet)


@pytest.fixture
def exit_stack(servlet):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def scanned_queries(monkeypatch):
    """The SQL of every scan of the log."""
    texts, scan_next = [], LogScanner.scan_next

    def record_scan(scanner, log, request, end_record):
        texts.append(request.query.text)
        return scan_next(scanner, log, request, end_record)

    monkeypatch.setattr(LogScanner, "scan_next", record_scan)
    return texts


def send_pop(servlet, sql):
    """Open a consumer, and return a socket on which its long poll is pending."""
    headers = {"Authorization": f"Bearer {servlet.token}"}
    consumer = requests.post(f"{servlet.url}/v1/consumers", json={"sql": sql}, headers=headers, timeout=60).json()
    return send_raw_post(servlet, f"/v1/consumers/{consumer['id']}/pop", {"wait": 30})


def wait_for_open_streams(grid, expected_count):
    wait_until(lambda: grid.status()["open_streams"] == expected_count, 15)


@pytest.mark.parametrize("open_stream", [open_raw_stream, send_pop])
def test_waiting_streams_occupy_no_thread_and_are_freed_on_disconnect(servlet, grid, exit_stack, open_stream):
    producer, thread_count = open_declared_producer(grid), threading.active_count()
    hosts = [f"wn{number}." for number in range(150)]
    connections = [exit_stack.enter_context(open_stream(servlet, f"{SELECT_ALL} WHERE host = '{h}'")) for h in hosts]
    wait_for_open_streams(grid, len(hosts))
    assert threading.active_count() < thread_count + 20
    producer.insert("load", [(host, 1) for host in hosts[:100]])
    for host, connection in zip(hosts[:100], connections, strict=False):
        assert read_until(connection, host.encode()).count(b'"wn') == 1
    exit_stack.close()
    wait_for_open_streams(grid, 0)


def test_streams_with_same_query_share_scans(servlet, grid, exit_stack, scanned_queries):
    producer = open_declared_producer(grid)
    connections = [exit_stack.enter_context(send_pop(servlet, SELECT_ALL)) for _ in range(40)]
    wait_for_open_streams(grid, 40)
    publish_values(producer, 1, host="shared")
    for connection in connections:
        read_until(connection, b"shared")
    assert len(scanned_queries) == 1


def test_equality_filter_is_not_evaluated_for_other_tuples(servlet, grid, exit_stack, scanned_queries):
    producer = open_declared_producer(grid)
    _, connection = (exit_stack.enter_context(send_pop(servlet, f"{SELECT_ALL} WHERE host = '{h}'")) for h in "ab")
    wait_for_open_streams(grid, 2)
    producer.insert("load", [("c", 1), ("b", 2), ("d", 3)])
    read_until(connection, b'"host":"b"')
    assert ["'b'" in text for text in scanned_queries] == [True]


def test_blocked_scan_does_not_delay_later_scans(grid, monkeypatch):
    is_blocked, may_continue, scan_next = threading.Event(), threading.Event(), LogScanner.scan_next

    def block_filtered_scan(scanner, log, request, end_record):
        if request.query.condition:
            is_blocked.set()
            may_continue.wait(60)
        return scan_next(scanner, log, request, end_record)

    monkeypatch.setattr(LogScanner, "scan_next", block_filtered_scan)
    slow_consumer, fast_consumer = grid.continuous(f"{SELECT_ALL} WHERE v > 0"), grid.continuous(SELECT_ALL)
    publish_values(open_declared_producer(grid), 1)
    with ThreadPoolExecutor() as pool:
        slow_pop = pool.submit(slow_consumer.pop)
        assert is_blocked.wait(15)
        assert [row.v for row in pop_exactly(fast_consumer, 1)] == [1]
        assert not slow_pop.done()
        may_continue.set()
        assert [row.v for row in slow_pop.result()] == [1]


def test_rows_scanned_before_a_revocation_are_not_delivered(servlet, grid, monkeypatch):
    scan_next = LogScanner.scan_next

    def revoke_during_scan(*arguments):
        monkeypatch.setattr(LogScanner, "scan_next", scan_next)
        grid.execute("REVOKE SELECT ON load FROM reader")
        return scan_next(*arguments)

    grid.execute("GRANT SELECT ON load TO reader")
    grid.execute("GRANT SELECT ON load TO PUBLIC WHERE v > 1")
    consumer = servlet.connect(token=grid.create_token("reader")["token"]).continuous(SELECT_ALL)
    open_declared_producer(grid).insert("load", [("a", 1), ("b", 2)])
    monkeypatch.setattr(LogScanner, "scan_next", revoke_during_scan)
    assert [row.v for row in consumer.pop(timeout=15)] == [2]


def test_opening_a_consumer_compiles_its_query_once(grid, monkeypatch):
    compiled_sqls, compile_query = [], SelectionCompiler.compile_continuous_query

    def record_compilation(compiler, sql, *arguments):
        compiled_sqls.append(sql)
        return compile_query(compiler, sql, *arguments)

    monkeypatch.setattr(SelectionCompiler, "compile_continuous_query", record_compilation)
    consumer = grid.continuous(f"{SELECT_ALL} WHERE v > ?", [1])
    publish_values(open_declared_producer(grid), 1, 2)
    assert [row.v for row in consumer.pop(timeout=15)] == [2]
    assert len(compiled_sqls) == 1


def test_waiting_sites_occupy_no_thread(servlet, grid, exit_stack):
    thread_count, replica = threading.active_count(), servlet.servlet.replica
    content = {"version": replica.version, "wait": 10, "heartbeat": None}
    connections = []
    for number in range(1, 101):
        connections.append(exit_stack.enter_context(send_raw_post(servlet, "/v1/registry/updates", content)))
        wait_until(lambda expected_count=number: len(replica._waiters) == expected_count)
    assert threading.active_count() < thread_count + 20
    grid.execute("CREATE TABLE announced (v INTEGER)")
    for connection in connections:
        read_until(connection, b"announced")
