"""HTTP/1.1 as clients speak it on a raw socket."""

import json
import socket
from http.client import HTTPResponse

import pytest


class _SharedReader:
    """Lets consecutive `HTTPResponse`s read from one buffer."""

    def __init__(self, connection):
        self._file = connection.makefile("rb")

    def makefile(self, _mode):
        return self

    def close(self):
        """Keep the buffer open for the next response."""

    def __getattr__(self, name):
        return getattr(self._file, name)


class RawClient:
    def __init__(self, servlet, connection):
        self._token, self._connection, self._reader = servlet.token, connection, _SharedReader(connection)
        self.send, self.shutdown = connection.sendall, connection.shutdown

    def encode_head(self, request_line, *headers):
        return "\r\n".join([request_line, "Host: a", f"Authorization: Bearer {self._token}", *headers, "\r\n"]).encode()

    def encode_post(self, target, content, *headers, version="1.1"):
        body = json.dumps(content).encode()
        return self.encode_head(f"POST {target} HTTP/{version}", f"Content-Length: {len(body)}", *headers) + body

    def read_line(self):
        return self._reader.readline()

    def read_response(self, method="POST"):
        response = HTTPResponse(self._reader, method=method)
        response.begin()
        return response.status, response.headers, response.read()

    def is_closed(self):
        return self._reader.read(1) == b""


@pytest.fixture
def client(shared_servlet):
    with socket.create_connection(("127.0.0.1", shared_servlet.port), 30) as connection:
        yield RawClient(shared_servlet, connection)


@pytest.fixture
def table(create_table):
    return create_table("n INTEGER")


def select_numbers(grid, table):
    return [number for (number,) in grid.history(f"SELECT n FROM {table} ORDER BY RgmaInsertTime, n")]


def test_pipelined_requests_are_answered_in_order(client, grid, table):
    contents = [[[number]] * (number + 1) if number % 3 else [["text"]] for number in range(60)]
    client.send(b"".join(client.encode_post(f"/v1/tables/{table}/tuples", content) for content in contents))
    outcomes = [json.loads(client.read_response()[2]).get("stored") for _ in contents]
    assert outcomes == [number + 1 if number % 3 else None for number in range(60)]
    assert select_numbers(grid, table) == [number for number in range(60) if number % 3 for _ in range(number + 1)]


def test_request_may_arrive_byte_by_byte(client, grid, table):
    for byte in client.encode_post(f"/v1/tables/{table}/tuples?on_error=skip", [[7]]):
        client.send(bytes([byte]))
    assert client.read_response()[0] == 200
    assert select_numbers(grid, table) == [7]


def test_a_repeated_head_is_framed_like_a_new_one(client, grid, table):
    first, second, third, fourth, fifth = (client.encode_post(f"/v1/tables/{table}/tuples", [[n]]) for n in range(5))
    for data in first, second, third + fourth[:2], fourth[2:] + fifth[:-1], fifth[-1:]:
        client.send(data)
        assert client.read_response()[0] == 200
    assert select_numbers(grid, table) == [0, 1, 2, 3, 4]


def test_a_known_request_within_a_body_is_not_served(client, grid, table):
    insert = client.encode_post(f"/v1/tables/{table}/tuples", [[1]])
    client.send(insert)
    assert client.read_response()[0] == 200
    client.send(client.encode_head("POST /v1/unknown HTTP/1.1", f"Content-Length: {len(insert)}"))
    assert client.read_response()[0] == 404
    client.send(insert)
    client.send(client.encode_head("GET /ping HTTP/1.1"))
    assert client.read_response()[0] == 204
    assert select_numbers(grid, table) == [1]


@pytest.mark.parametrize("row_count", [1, 5000])
def test_a_client_that_has_shut_down_its_sending_side_is_answered(client, grid, table, row_count):
    client.send(client.encode_post(f"/v1/tables/{table}/tuples", [[1]] * row_count) * 2)
    client.shutdown(socket.SHUT_WR)
    assert [json.loads(client.read_response()[2])["stored"] for _ in range(2)] == [row_count] * 2
    assert client.is_closed()


def test_chunked_body_is_joined_and_its_trailers_are_ignored(client, grid, table):
    head = client.encode_head(f"POST /v1/tables/{table}/tuples HTTP/1.1", "Transfer-Encoding: chunked")
    client.send(head + b"3\r\n[[1\r\n6\r\n],[2]]\r\n0\r\nContent-Encoding: gzip\r\n\r\n")
    client.send(client.encode_post(f"/v1/tables/{table}/tuples", [[3]]))
    assert [client.read_response()[0], client.read_response()[0]] == [200, 200]
    assert select_numbers(grid, table) == [1, 2, 3]


def test_offer_to_upgrade_is_declined_and_the_body_is_read(client, grid, table):
    upgrade_headers = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
    for number in (1, 2):
        client.send(client.encode_post(f"/v1/tables/{table}/tuples", [[number]], *upgrade_headers))
        assert client.read_response()[0] == 200
    assert select_numbers(grid, table) == [1, 2]


def test_url_may_have_unescaped_non_ascii_characters(client):
    client.send(client.encode_head("GET /v1/tables/température?a=é HTTP/1.1"))
    assert "no table température" in json.loads(client.read_response()[2])["error"]["message"]


def test_endless_trailers_close_the_connection(client):
    client.send(b"POST /write HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n")
    assert client.read_response()[0] == 401
    with pytest.raises(ConnectionError):
        for number in range(20_000):
            client.send(b"Name%d: %b\r\n" % (number, b"x" * 1000))


def test_large_file_is_streamed(client):
    client.send(client.encode_head("GET /console/plotly.min.js HTTP/1.1"))
    _, headers, body = client.read_response("GET")
    assert headers["Transfer-Encoding"] == "chunked" and len(body) > 1 << 20


def test_continue_is_sent_only_for_an_acceptable_request(client, table):
    request_line = f"POST /v1/tables/{table}/tuples HTTP/1.1"
    client.send(client.encode_head(request_line, "Content-Length: 5", "Expect: 100-continue"))
    assert [client.read_line(), client.read_line()] == [b"HTTP/1.1 100 Continue\r\n", b"\r\n"]
    client.send(b"[[1]]")
    assert client.read_response()[0] == 200
    client.send(client.encode_head(request_line, f"Content-Length: {1 << 40}", "Expect: 100-continue"))
    assert client.read_line().startswith(b"HTTP/1.1 413")


def test_connection_is_reusable_after_a_rejected_body(client, table):
    client.send(client.encode_post("/v1/nothing", ["x" * (3 << 20)]))
    client.send(client.encode_post(f"/v1/tables/{table}/tuples", [[1]]))
    assert [client.read_response()[0], client.read_response()[0]] == [404, 200]


def test_head_response_has_a_length_and_no_body(client):
    client.send(client.encode_head("HEAD /v1/caller HTTP/1.1") + client.encode_head("GET /v1/caller HTTP/1.1"))
    (_, headers, _), (status, _, body) = client.read_response("HEAD"), client.read_response("GET")
    assert (status, int(headers["Content-Length"])) == (200, len(body))
    assert headers["Date"].endswith("GMT")


@pytest.mark.parametrize(("version", "headers"), [("1.0", ()), ("1.1", ("Connection: close",))])
def test_streamed_response_is_complete_when_the_connection_closes(client, grid, table, version, headers):
    with grid.producer() as producer:
        producer.declare_table(table)
        producer.insert(table, [(number,) for number in range(300_000)])
    query = {"type": "history", "sql": f"SELECT n, n + 1 AS m, RgmaTimestamp FROM {table}"}
    client.send(client.encode_post("/v1/query", query, *headers, version=version))
    frames = list(map(json.loads, client.read_response()[2].splitlines()))
    assert len(frames) > 1 and sum(len(frame["rows"]) for frame in frames) == 300_000
    assert client.is_closed()


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (b"POST /write HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (b"POST /write HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 400),
        (b"GET /ping HTTP/1.1\r\nName: " + b"x" * (128 << 10), 431),
    ],
    ids=["binary", "two lengths", "length and chunks", "connect", "long head"],
)
def test_malformed_request_closes_the_connection(client, data, status):
    client.send(data)
    assert client.read_response()[0] == status
    assert client.is_closed()
