"""Results and streams over interrupted, idle, abandoned and many concurrent connections."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    expect_error,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import wait_until
from tests.harness.sockets import open_raw_stream, read_until, send_raw_post

pytestmark = pytest.mark.usefixtures("fast_retries")

ROW_COUNT = 80_000
# Byte offsets in the status line, the headers and the first frame, and then after several complete frames.
DISCONNECT_OFFSETS = (0, 10, 40, 75, 5000, 700_000, 30, 700_000)


def insert_rows(producer, table, count=ROW_COUNT):
    producer.insert(table, [(f"wn{value}", value) for value in range(count)])


def get_open_stream_count(grid):
    return grid.status()["open_streams"]


@pytest.mark.parametrize("query_type", ["history", "latest", "continuous", "snapshot"])
def test_every_query_type_resumes_with_each_row_once(shared_servlet, load_table, start_proxy, query_type):
    proxy = start_proxy(shared_servlet)
    grid = shared_servlet.connect(proxy.url)
    insert_rows(load_table.producer, load_table.name)
    proxy.disconnect_after(*DISCONNECT_OFFSETS)
    if query_type in ("history", "latest"):
        rows = list(getattr(grid, query_type)(f"{load_table.sql} ORDER BY v"))
    else:
        consumer = grid.continuous(
            load_table.sql, **{"snapshot": True} if query_type == "snapshot" else {"since": "1d"}
        )
        rows = pop_exactly(consumer, ROW_COUNT)
        assert consumer.pop(timeout=0) == []
    assert proxy.pending_disconnects == 0
    values = [row.v for row in rows]
    assert (sorted(values) if query_type == "snapshot" else values) == list(range(ROW_COUNT))


def test_large_result_is_evaluated_once_and_resumes_after_kill(start_process):
    servlet = start_process()
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid)
    insert_rows(producer, "load", 40_000)
    rows = iter(grid.history("SELECT v, ? AS padding FROM load ORDER BY v", ["x" * 1000]))
    values = [next(rows).v for _ in range(10_000)]
    publish_values(producer, -1)
    servlet.restart()
    assert values + [row.v for row in rows] == list(range(40_000))


def test_oversized_or_expired_result_raises(start_embedded):
    servlet = start_embedded(max_answers_size="3MiB")
    grid = connect_with_load_table(servlet)
    insert_rows(open_declared_producer(grid), "load")
    with expect_error("too_large"):
        grid.history("SELECT ? AS padding FROM load", ["x" * 100])
    result = grid.history(SELECT_ALL)
    for _ in range(2):
        servlet.clock.advance(500)
        servlet.run_jobs("answers")
        assert len(list(result)) == ROW_COUNT
    servlet.clock.advance(601)
    servlet.run_jobs("answers")
    with expect_error("unknown_answer"):
        list(result)
    assert list((servlet.data / "answers").iterdir()) == []


def test_result_is_fetched_frame_by_frame_at_reader_limit(start_embedded, monkeypatch):
    monkeypatch.setattr("rgma_servlet.query.result_files.MAX_RESULT_READERS", 0)
    grid = connect_with_load_table(start_embedded())
    insert_rows(open_declared_producer(grid), "load")
    assert query_history_values(grid) == list(range(ROW_COUNT))


def test_a_tuple_wakes_a_stream_that_has_long_been_idle(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL)
    with ThreadPoolExecutor() as pool, open_raw_stream(servlet, SELECT_ALL) as connection:
        pop_future = pool.submit(consumer.pop)
        wait_until(lambda: get_open_stream_count(grid) == 2)
        servlet.clock.advance(90)
        servlet.run_jobs()
        publish_values(producer, 1, host="small")
        read_until(connection, b"small")
        assert [row.v for row in pop_future.result(15)] == [1]


def test_streams_at_max_streams_do_not_block_inserts_and_are_freed_on_disconnect(start_process):
    servlet = start_process(max_streams=300)
    grid = connect_with_load_table(servlet, retry_for=0)
    producer = open_declared_producer(grid)
    with ExitStack() as exit_stack:
        connections = [exit_stack.enter_context(open_raw_stream(servlet, SELECT_ALL)) for _ in range(300)]
        assert get_open_stream_count(grid) == 300
        with send_raw_post(servlet, "/v1/query", {"type": "continuous", "sql": SELECT_ALL}) as excess_connection:
            response_body = read_until(excess_connection, b"}}").partition(b"\r\n\r\n")[2]
        assert json.loads(response_body)["error"].items() >= {"code": "busy", "temporary": True}.items()
        publish_values(producer, 1, 2)
        producer.show_sign_of_life()
        publish_values(producer, 3, host="last")
        for connection in connections:
            read_until(connection, b"last")
    assert query_history_values(grid) == [1, 2, 3]
    wait_until(lambda: get_open_stream_count(grid) == 0, 60)
    assert grid.status()["consumers"] == []
