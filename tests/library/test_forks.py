"""A forked child must not affect its parent's consumers, producers, spools or connections."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from rgma.runtime.threads import run_blocking
from rgma.transport.pool import Address, ConnectionPool
from rgma.transport.tls import TlsConnector
from tests.harness.load import (
    drain_values,
    expect_error,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
)
from tests.wal.test_deduplication import run_in_child

EXIT_IN_CHILD_SCRIPT = """
import os, sys, rgma
url, token, table = sys.argv[1:]
with rgma.connect(url, token=token) as grid, grid.continuous(f"SELECT v FROM {table}") as consumer:
    with grid.producer() as producer:
        producer.declare_table(table)
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(*(entry["state"] for entry in grid.status()["producers"] if entry["id"] == producer.id))
        producer.insert(table, [("a", 1)])
        print(consumer.pop()[0].v)
"""
FORK_AND_EXIT_SCRIPT = """
import os, sys, rgma
producer = rgma.connect(sys.argv[1], token=sys.argv[2]).producer(spool=sys.argv[3])
if os.fork() == 0:
    print("started", flush=True)
    sys.stdin.read()
os._exit(0)
"""


@contextmanager
def run_idle_child():
    read_end, write_end = os.pipe()
    if (pid := os.fork()) == 0:
        os.close(write_end)
        os.read(read_end, 1)
        os._exit(0)
    try:
        yield
    finally:
        os.close(read_end)
        os.close(write_end)
        os.waitpid(pid, 0)


def test_child_exits_through_the_with_blocks_of_its_parent(shared_servlet, load_table):
    command = [sys.executable, "-c", EXIT_IN_CHILD_SCRIPT, shared_servlet.url, shared_servlet.token, load_table.name]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.stdout.split() == ["live", "1.0"], process.stderr


def test_child_does_not_commit_for_a_named_consumer(load_table, monkeypatch):
    monkeypatch.setattr("rgma.consumer._COMMIT_INTERVAL_SECONDS", 3600)
    with load_table.open_consumer(named=True) as consumer:
        load_table.insert([("a", 1), ("a", 2), ("a", 3)])
        assert [next(consumer).v, next(consumer).v] == [1, 2]
        assert run_in_child(consumer.close) == 0
        with load_table.open_consumer(named=True) as successor:
            assert drain_values(successor) == [1, 2, 3]


def test_child_does_not_read_the_response_that_its_parent_prefetched(load_table, monkeypatch):
    row_count = 3000
    monkeypatch.setattr("rgma.consumer._RESPONSE_MARGIN_SECONDS", 3600)
    with load_table.open_consumer() as consumer:
        for start in range(0, row_count, 500):
            load_table.insert([(f"{index:05000}", index) for index in range(start, start + 500)])
        consumer.pop(1)
        assert consumer._wrapped._prefetch

        def read_in_child():
            assert consumer._wrapped._prefetch is None
            assert [row.v for row in pop_exactly(consumer, row_count - 1)] == list(range(1, row_count))

        assert run_in_child(read_in_child) == 0
        assert [row.v for row in pop_exactly(consumer, row_count - 1)] == list(range(1, row_count))


def test_child_does_not_read_the_result_stream_of_its_parent(load_table, grid):
    row_count = 6000
    load_table.insert([(f"{index:05000}", index) for index in range(row_count)])
    batches = grid.history(f"{load_table.sql} ORDER BY v").to_arrow_batches()
    offset = len(next(batches)) + len(next(batches))
    assert offset < row_count

    def read_remaining_rows():
        assert [value for batch in batches for value in batch["v"].to_pylist()] == list(range(offset, row_count))

    assert run_in_child(read_remaining_rows) == 0
    read_remaining_rows()


def test_child_does_not_shut_down_a_request_of_its_parent(shared_servlet, start_proxy):
    proxy, connection_pool = start_proxy(shared_servlet), ConnectionPool(TlsConnector(None))
    proxy.responses_enabled.clear()
    exchange = run_blocking(connection_pool.send(Address(proxy.url), "GET", "/health", None, {}, 60))
    assert run_in_child(connection_pool.abort) == 0
    proxy.responses_enabled.set()
    with exchange:
        assert run_blocking(exchange.read_head()).status == 200


def test_spool_reopens_while_a_child_runs(load_table, grid, tmp_path):
    producer = open_declared_producer(grid, load_table.name, spool=tmp_path)
    with run_idle_child():
        producer.close()
        with grid.producer(spool=tmp_path) as successor:
            publish_values(successor, 1, table=load_table.name)
            successor.flush()
    assert query_history_values(grid, load_table.name) == [1]


def test_spool_reopens_after_a_crash_while_a_child_runs(shared_servlet, grid, tmp_path):
    command = [sys.executable, "-c", FORK_AND_EXIT_SCRIPT, shared_servlet.url, shared_servlet.token, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        process.wait()
        with grid.producer(spool=tmp_path) as producer:
            assert producer.flush() == []


@pytest.mark.parametrize("child_closes", [False, True])
def test_spool_stays_locked_after_a_child_exits(grid, tmp_path, child_closes):
    with grid.producer(spool=tmp_path) as producer:
        assert run_in_child(lambda: child_closes and producer.close()) == 0
        with expect_error("spool_in_use"):
            grid.producer(spool=tmp_path)
