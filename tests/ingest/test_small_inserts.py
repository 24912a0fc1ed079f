"""Small inserts and agents' lines that the event loop commits in groups."""

import asyncio
import json
import select
import socket
import threading
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPResponse
from unittest.mock import patch

import pytest

from rgma_servlet.http import batch_server, workers
from rgma_servlet.ingest import group_commit
from rgma_servlet.ingest.agents import small_writes
from rgma_servlet.store import applier
from rgma_servlet.store.log_writer import LogWriter
from tests.harness.disks import block_sync, record_syncs
from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_error,
    get_log_range,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import wait_until
from tests.http.calls import HttpResponse, call_api

TUPLES_PATH = "/v1/tables/load/tuples"


@pytest.fixture
def servlet(start_embedded, monkeypatch):
    monkeypatch.setattr(batch_server, "_PROBE_INTERVAL", 1)  # Otherwise the first of a burst may be committed alone.
    return start_embedded()


def encode_request(servlet, target, content, token=None, key=None):
    body = content.encode() if isinstance(content, str) else json.dumps(content).encode()
    key_header = f"Idempotency-Key: {key}\r\n" if key else ""
    head = f"POST {target} HTTP/1.1\r\nAuthorization: Bearer {token or servlet.token}\r\n{key_header}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def read_response(connection):
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        return HttpResponse(response.status, response.headers, response.read())


@contextmanager
def open_connections(servlet, count):
    """Yield `count` connections that the servlet has accepted."""
    with ExitStack() as exit_stack:
        address = "127.0.0.1", servlet.port
        connections = [exit_stack.enter_context(socket.create_connection(address, 30)) for _ in range(count)]
        for connection in connections:
            connection.sendall(b"GET /ping HTTP/1.1\r\n\r\n")
            assert read_response(connection).status == 204
        yield connections


def send_together(servlet, requests):
    """Send `requests` while the event loop is paused, so that it receives them in one iteration."""
    is_paused, is_sent = threading.Event(), threading.Event()
    with open_connections(servlet, len(requests)) as connections:
        servlet.loop.call_soon_threadsafe(lambda: (is_paused.set(), is_sent.wait()))
        is_paused.wait()
        for connection, request in zip(connections, requests, strict=True):
            connection.sendall(request)
        is_sent.set()
        return list(map(read_response, connections))


def write_lines(servlet, body):
    return call_api(servlet, "POST", "/write?precision=s", body.encode()).status


def test_concurrent_inserts_share_one_record_and_one_sync_and_keep_their_producers(servlet):
    grid = connect_with_load_table(servlet)
    producers, consumer = [open_declared_producer(grid) for _ in range(5)], grid.continuous(SELECT_ALL)
    for producer in producers:
        publish_values(producer, -1)
    requests = [
        encode_request(servlet, f"/v1/producers/{producer.id}/tables/load/tuples", [["a", index]] * (index + 1))
        for index, producer in enumerate(producers)
    ]
    with record_syncs() as synced_files:
        responses = send_together(servlet, requests)
    assert [response.json["stored"] for response in responses] == [1, 2, 3, 4, 5]
    assert (len(synced_files), get_log_range(grid)) == (1, (0, 6))
    expected = [(index, producer.id, index + 1) for index, producer in enumerate(producers)]
    sql = "SELECT v, RgmaProducer, count(DISTINCT RgmaTupleId) FROM load WHERE v >= 0 GROUP BY 1, 2 ORDER BY 1"
    assert list(grid.history(sql)) == expected
    assert sorted(drain_values(consumer)) == query_history_values(grid)


def test_a_burst_is_committed_in_batches_of_bounded_size(servlet, monkeypatch):
    grid = connect_with_load_table(servlet)
    requests = [encode_request(servlet, TUPLES_PATH, [["a", value]]) for value in range(13)]
    send_together(servlet, requests[:1])
    monkeypatch.setattr(batch_server, "_MAX_BATCH_BYTES", 3 * batch_server._BYTES_PER_REQUEST)
    serve_batch, batch_sizes = batch_server.BatchServer._serve_batch, []

    def serve_and_count(server):
        queued_count = len(server._queue)
        serve_batch(server)
        batch_sizes.append(queued_count - len(server._queue))

    monkeypatch.setattr(batch_server.BatchServer, "_serve_batch", serve_and_count)
    assert [response.status for response in send_together(servlet, requests[1:])] == [200] * 12
    servlet.run_on_loop(asyncio.sleep(0))  # The last batch is counted after its responses.
    assert (max(batch_sizes), sum(batch_sizes)) == (3, 12)
    assert sorted(query_history_values(grid)) == list(range(13))


def test_a_bad_request_fails_alone(servlet):
    grid = connect_with_load_table(servlet)
    grid.execute("GRANT INSERT ON load TO PUBLIC WHERE host LIKE 'wn%'")
    token = grid.create_token("user")["token"]
    send_together(servlet, [encode_request(servlet, TUPLES_PATH, [["wn0", 0]], token, key="used")])
    contents_by_key = {
        "1": [["wn1", 1]],
        "bad_value": [["wn2", "text"]],
        "forbidden": [["wn3", 3], ["ce", 3]],
        "used": [["wn4", 4]],
        "bad_request": "[[",
        "5": [["wn5", 5]],
    }
    requests = [encode_request(servlet, TUPLES_PATH, rows, token, key) for key, rows in contents_by_key.items()]
    outcomes = [response.json.get("stored") or response.error["code"] for response in send_together(servlet, requests)]
    assert outcomes == [1, "bad_value", "forbidden", "key_conflict", "bad_request", 1]
    assert query_history_values(grid) == [0, 1, 5]


@pytest.mark.parametrize("jobs", [("journal",), ("receipts",)], ids=["from the log", "from the index"])
def test_retries_of_a_joined_record_are_stored_once_after_a_restart(servlet, jobs):
    grid = connect_with_load_table(servlet)
    for value in (-2, -1):  # The first changes the catalog, and the second caches the plan.
        call_api(servlet, "POST", TUPLES_PATH, [["a", value]])
    requests = [encode_request(servlet, TUPLES_PATH, [["a", value]], key=f"key{value}") for value in (0, 1, 1, 2)]
    assert {response.status for response in send_together(servlet, requests)} == {200}
    assert get_log_range(grid) == (0, 3)
    servlet.run_jobs(*jobs)
    servlet.restart()
    assert {response.status for response in send_together(servlet, requests)} == {200}
    assert query_history_values(grid) == [-2, -1, 0, 1, 2]


def test_inserts_of_different_producer_kinds_are_not_joined(servlet):
    grid = connect_with_load_table(servlet)
    producers = {kind: open_declared_producer(grid, kind=kind) for kind in ("history", "latest")}
    for producer in producers.values():
        publish_values(producer, 0, host="first")
    paths = {kind: f"/v1/producers/{producer.id}/tables/load/tuples" for kind, producer in producers.items()}
    send_together(servlet, [encode_request(servlet, path, [[kind, 1]]) for kind, path in paths.items()])
    assert list(grid.history("SELECT host FROM load WHERE v = 1")) == [("history",)]
    assert list(grid.latest("SELECT host FROM load WHERE v = 1")) == [("latest",)]


def test_every_change_applies_to_the_next_insert(servlet):
    grid = connect_with_load_table(servlet)
    grid.execute("GRANT INSERT ON load TO PUBLIC")
    producer = open_declared_producer(servlet.connect(token=grid.create_token("user")["token"], retry_for=0))

    def expect_rejection(code):
        with expect_error(code):
            publish_values(producer, -1)

    publish_values(producer, 0)
    producer.declare_table("load", predicate="host = 'b'")
    publish_values(producer, 1, host="b")
    expect_rejection("outside_predicate")
    producer.declare_table("load")
    grid.execute("ALTER TABLE load ADD COLUMN rack TEXT")
    producer.insert("load", [("a", 2, "r1")])
    grid.execute("REVOKE INSERT ON load FROM PUBLIC")
    expect_rejection("forbidden")
    grid.execute("GRANT INSERT ON load TO PUBLIC WHERE host = 'a'")
    publish_values(producer, 3)
    grid.execute("REVOKE INSERT ON load FROM PUBLIC")
    grid.execute("GRANT INSERT ON load TO PUBLIC WHERE host = 'b'")
    publish_values(producer, 4, host="b")
    expect_rejection("forbidden")
    assert list(grid.history("SELECT v, rack FROM load ORDER BY v")) == [
        (value, "r1" if value == 2 else None) for value in range(5)
    ]
    grid.revoke_token("user")
    expect_rejection("unauthorized")


def test_a_predicate_that_needs_duckdb_is_checked(servlet):
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid, declaring={"predicate": "regexp_matches(host, '^wn[0-9]+$')"})
    publish_values(producer, 1, 2, host="wn1")
    with expect_error("outside_predicate"):
        publish_values(producer, 3, host="ce1")
    assert query_history_values(grid) == [1, 2]


@pytest.mark.parametrize("predicate", ["host IN ('a', 'b') AND v >= 1", "host = 'a' AND v <> 0"])
def test_a_simple_predicate_rejects_other_values_and_null(servlet, predicate):
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid, declaring={"predicate": predicate})
    publish_values(producer, 1, 2, host="a")
    for value, host in (0, "a"), (None, "a"), (3, "c"):
        with expect_error("outside_predicate"):
            publish_values(producer, value, host=host)
    assert query_history_values(grid) == [1, 2]


@pytest.mark.parametrize("line_limits", [(0, 10), (10, 0)], ids=["vectorised first", "vectorised second"])
def test_an_agents_retry_is_recognised_by_the_other_parser(servlet, line_limits):
    grid = servlet.connect()
    assert write_lines(servlet, "a\\ b,host=h v=0 1\nc'é v=0 1") == 204
    for max_lines in line_limits:
        with patch.object(small_writes, "_MAX_LINES_PER_MEASUREMENT", max_lines):
            assert write_lines(servlet, "a\\ b,host=h v=1 2\nc'é v=1 2") == 204
        servlet.clock.advance(1)
    assert query_history_values(grid, "a_b") == query_history_values(grid, "c_é") == [0, 1]


def test_a_large_flush_is_converted_on_the_event_loop(servlet):
    def build_flush(timestamp):
        return "\n".join(f"m{number % 2},host=h{number} v={number} {timestamp}" for number in range(900))

    assert write_lines(servlet, build_flush(1)) == 204
    with patch.object(servlet.servlet.ingest.agent_writer, "write_points", side_effect=AssertionError):
        assert write_lines(servlet, build_flush(2)) == 204
    assert query_history_values(servlet.connect(), "m1") == sorted(2 * list(range(1, 900, 2)))


def test_an_agent_request_for_many_tables_takes_one_sync(servlet):
    def build_flush(timestamp):
        return "\n".join(f"m{number} v={timestamp} {timestamp}" for number in range(70))

    assert write_lines(servlet, build_flush(1)) == 204
    with record_syncs() as synced_files:
        assert write_lines(servlet, build_flush(2)) == 204
    assert len(synced_files) == 1
    assert query_history_values(servlet.connect(), "m69") == [1, 2]


@pytest.mark.parametrize("row_count", [1, 3000], ids=["group commit", "thread pool"])
def test_overload_is_rejected_and_the_accepted_inserts_are_stored(servlet, row_count, monkeypatch):
    grid = connect_with_load_table(servlet)
    call_api(servlet, "POST", TUPLES_PATH, [["a", -1]])
    monkeypatch.setattr(LogWriter, "is_sync_fast", False)
    monkeypatch.setattr(group_commit, "_MAX_QUEUED_BYTES", 50_000)
    monkeypatch.setattr(workers, "_MAX_QUEUED_BYTES", 200_000)
    with open_connections(servlet, 40) as connections:
        with block_sync(servlet.data / "logs"):
            for value, connection in enumerate(connections):
                connection.sendall(encode_request(servlet, TUPLES_PATH, [["a", value]] * row_count))
            wait_until(lambda: select.select(connections, [], [], 0)[0])
            assert call_api(servlet, "GET", "/v1/caller").status == 200
        responses = list(map(read_response, connections))
    rejections = [response for response in responses if response.status != 200]
    assert {(response.status, response.headers["Retry-After"], response.error["code"]) for response in rejections} == {
        (503, "1", "busy")
    }
    accepted_values = [value for value, response in enumerate(responses) if response.status == 200]
    assert accepted_values and sorted(set(query_history_values(grid))) == [-1, *accepted_values]


@pytest.mark.parametrize("events", ["", "flush", "flush wait", "restart", "flush restart wait", "wait restart flush"])
def test_an_agents_retry_is_stored_once_within_ten_minutes(servlet, events):
    assert [write_lines(servlet, "m v=0 1"), write_lines(servlet, "m v=1 2")] == [204, 204]
    for event in events.split():
        if event == "flush":
            servlet.run_jobs("receipts")
        elif event == "wait":
            servlet.clock.advance(599.9)
        else:
            servlet.restart()
    requests = [encode_request(servlet, "/write?precision=s", body) for body in ("m v=1 2", "m v=2 3", "m v=2 3")]
    assert [response.status for response in send_together(servlet, requests)] == [204] * 3
    assert query_history_values(servlet.connect(), "m") == [0, 1, 2]


def test_an_agents_bad_request_fails_alone(servlet):
    grid = servlet.connect()
    assert write_lines(servlet, "m,site=RAL v=0 1") == 204
    grid.execute("GRANT INSERT ON m TO PUBLIC WHERE site = 'RAL'")
    token = grid.create_token("agent")["token"]
    bodies = ["m,site=RAL v=1 2", "m,site=CERN v=2 2", "m,site=RAL v=", "m,site=RAL v=3 3\nm,site=RAL v=t 4"]
    requests = [encode_request(servlet, "/write?precision=s", body, token) for body in bodies]
    assert [response.status for response in send_together(servlet, requests)] == [204, 403, 400, 400]
    assert query_history_values(grid, "m") == [0, 1, 3]


def test_both_spellings_of_a_measurement_are_stored(servlet):
    for timestamp in (1, 2, 3):
        assert write_lines(servlet, f"a=b,h=1 v=1 {timestamp}\na\\=b,h=2 v=2 {timestamp}") == 204
    assert query_history_values(servlet.connect(), "a_b") == [1, 1, 1, 2, 2, 2]


def test_a_backlog_is_never_applied_on_the_event_loop(servlet, monkeypatch):
    grid, store, thread_names = connect_with_load_table(servlet), servlet.servlet.storage.store, set()
    monkeypatch.setattr(applier, "_APPLY_THRESHOLD_BYTES", 5000)
    monkeypatch.setattr(applier, "_MAX_BACKLOG_BYTES", 20_000)
    apply_entries = store.apply_entries

    def record_thread(*arguments):
        thread_names.add(threading.current_thread().name)
        apply_entries(*arguments)

    with patch.object(store, "apply_entries", record_thread):
        for value in range(60):
            assert call_api(servlet, "POST", TUPLES_PATH, [["a" * 50, value]] * 30).status == 200
    assert thread_names == {"delayed-commit_0"}
    assert len(query_history_values(grid)) == 1800
