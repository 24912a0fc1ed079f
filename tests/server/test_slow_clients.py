"""Slow or stalled clients do not block other clients."""

import gzip
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPResponse

import pytest

from rgma_servlet.http.uploads import MAX_SMALL_BODY_BYTES
from tests.harness.load import connect_with_load_table, expect_error, open_declared_producer, publish_values
from tests.harness.servlets import ServletProcess, wait_until
from tests.http.calls import call_api

TUPLES_PATH = "/v1/tables/load/tuples"
MEGABYTE_ROWS = [("x" * 1000, 1.0)] * 1000


@pytest.fixture(scope="module")
def servlet(tmp_path_factory):
    limits = {"max_request_size": "4MiB", "max_in_flight_size": "8MiB"}
    with closing(ServletProcess(tmp_path_factory.mktemp("slow") / "data", **limits)) as process:
        connect_with_load_table(process).execute("GRANT ALL ON load TO PUBLIC")
        yield process


@pytest.fixture
def start_stalled_requests():
    """Yield a function that starts requests which declare `size` bytes and send only `sent_size`."""
    with ExitStack() as exit_stack:

        def start_requests(servlet, token, count, size=1000, sent_size=1):
            headers = (
                f"POST {TUPLES_PATH} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: {size}\r\n"
            )
            connections = [socket.create_connection(("127.0.0.1", servlet.port), 60) for _ in range(count)]
            for connection in connections:
                exit_stack.enter_context(connection).sendall(f"{headers}\r\n{'[':{sent_size}}".encode())
            return connections

        yield start_requests


def list_answered(connections):
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLIN)
    descriptors = {descriptor for descriptor, _ in poll.poll(0)}
    return [connection for connection in connections if connection.fileno() in descriptors]


def read_error(connection):
    with closing(HTTPResponse(connection)) as response:
        response.begin()
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        return json.load(response)["error"]


def create_token(servlet, name):
    return servlet.connect().create_token(name)["token"]


def test_stalled_unauthenticated_requests_are_rejected_before_their_bodies(servlet, start_stalled_requests):
    connections = start_stalled_requests(servlet, "wrong", 300)
    wait_until(lambda: list_answered(connections) == connections)
    publish_values(open_declared_producer(servlet.connect(retry_for=0)), 1)
    with expect_error("unauthorized"):
        servlet.connect(token="wrong").execute("x" * (20 << 20))


def test_four_tokens_that_stall_every_upload_slot_block_nobody(start_process, start_stalled_requests):
    servlet = start_process(max_uploads=64)
    producer = open_declared_producer(connect_with_load_table(servlet))
    tokens = [create_token(servlet, f"stalled{number}") for number in range(4)]
    connections = [connection for token in tokens for connection in start_stalled_requests(servlet, token, 17)]
    wait_until(lambda: len(list_answered(connections)) == 4)
    assert all("max_uploads" in read_error(connection)["message"] for connection in list_answered(connections))
    (upload,) = start_stalled_requests(servlet, servlet.token, 1, len(body := b'[["wn1", 1]]'))
    publish_values(open_declared_producer(servlet.connect(retry_for=0)), 1)
    assert producer.insert("load", MEGABYTE_ROWS) == []
    start_stalled_requests(servlet, tokens[0], 64)
    assert read_error(connections[16])["code"] == "busy"
    upload.sendall(body[1:])
    assert upload.recv(100).startswith(b"HTTP/1.1 200")


def test_stalled_body_and_idle_connection_time_out(start_process, start_stalled_requests):
    servlet = start_process(request_timeout="0.3s")
    (upload,) = start_stalled_requests(servlet, servlet.token, 1)
    with socket.create_connection(("127.0.0.1", servlet.port), 60) as idle_connection:
        idle_connection.sendall(b"GET /ping HTTP/1.1\r\nHost:")
        assert idle_connection.recv(100) == b""
    assert read_error(upload)["code"] == "request_timeout"
    assert upload.recv(100) == b""


def test_body_that_arrives_byte_by_byte_times_out(start_process, start_stalled_requests):
    servlet = start_process(request_timeout="0.5s")
    (upload,) = start_stalled_requests(servlet, servlet.token, 1, 100_000)
    wait_until(lambda: list_answered([upload]) or not upload.send(b" "))
    assert read_error(upload)["code"] == "request_timeout"


def test_stalled_large_bodies_lose_their_memory_to_other_requests(servlet, start_stalled_requests):
    tokens = [create_token(servlet, f"large{number}") for number in range(4)]
    stalled_size = MAX_SMALL_BODY_BYTES + 1
    connections = [start_stalled_requests(servlet, token, 1, 3 << 20, stalled_size)[0] for token in tokens]
    publish_values(open_declared_producer(servlet.connect(token=tokens[0], retry_for=0)), 1)
    compressed_body = gzip.compress(json.dumps(MEGABYTE_ROWS).encode())
    assert call_api(servlet, "POST", TUPLES_PATH, compressed_body, Content_Encoding="gzip").status == 200
    assert "max_in_flight_size" in read_error(wait_until(lambda: list_answered(connections))[0])["message"]


def test_concurrent_large_vectors_are_all_stored(servlet):
    grid = servlet.connect()
    grid.execute("CREATE TABLE wide (s TEXT, v DOUBLE)")
    with ThreadPoolExecutor(24) as pool:
        list(pool.map(lambda _: open_declared_producer(grid, "wide").insert("wide", MEGABYTE_ROWS), range(24)))
    assert list(grid.history("SELECT count(*) FROM wide")) == [(24_000,)]
