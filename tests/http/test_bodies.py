"""A malformed request gets a 4xx response and stores nothing."""

import json
import random
import socket
import struct

import msgpack
import pyarrow as pa
import pytest

from rgma.codec import arrow, wire
from tests.http.calls import call_api

INVALID_VALUES = [
    *(None, True, -1, 0, 2**64 - 1, 10**5000, 1e308, float("nan"), "", "x" * 300, "\0", "\ud800", b"\xff"),
    *([], [None], [[{}]], {}, {"a": {"b": 1}}, {1: 2}),
]


def assert_rejected(response, context=None):
    assert 400 <= response.status < 500, (context, response)
    assert response.error["temporary"] is False and 0 < len(response.error["message"]) < 600


@pytest.fixture
def tuples_path(grid, create_table):
    """The insert path of a new table. Teardown asserts that the table is still empty."""
    table = create_table("host TEXT PRIMARY KEY, v DOUBLE, t TIME")
    yield f"/v1/tables/{table}/tuples"
    assert list(grid.history(f"SELECT * FROM {table}")) == []


def test_undecodable_bodies_are_rejected(shared_servlet, tuples_path):
    text_bodies = [
        b"{",
        b"[1,]",
        b"\xff\xfe",
        b"host=a",
        b"null",
        b"7",
        b'"a"',
        b"[NaN]",
        b'["\\ud800"]',
        b"[" * 100_000,
    ]
    msgpack_bodies = [
        b"\xc1",
        b"\x92\x01",
        b"\x80\x80",
        b"\xa1\xff",
        b"\x81\x90\x01",
        b"\xdd\xff\xff\xff\xff",
        b"\x91" * 5000,
    ]
    msgpack_bodies += [
        msgpack.packb([msgpack.ExtType(code, b"\xffx"[start:])]) for code in range(9) for start in (0, 1)
    ]
    msgpack_bodies += [msgpack.packb([msgpack.Timestamp(2**62)])]
    for target in (tuples_path, "/v1/sql", "/v1/query", "/v1/consumers"):
        for content_type, bodies in [(None, text_bodies), (wire.MSGPACK, msgpack_bodies), (wire.ARROW, text_bodies)]:
            for body in [b"", *bodies]:
                assert_rejected(call_api(shared_servlet, "POST", target, body, Content_Type=content_type), body[:50])


def test_deeply_nested_json_is_rejected(shared_servlet, tuples_path):
    nested_array = "[" * 1000 + "]" * 1000
    for target, body in [
        (tuples_path, f'[{{"host": {nested_array}}}]'),
        (tuples_path, f'{{"columns": [{nested_array}], "rows": [[1]]}}'),
        ("/v1/sql", f'{{"sql": "SELECT ?", "params": {nested_array}}}'),
        ("/v1/query", f'{{"type": "latest", "sql": "SELECT 1", "since": {nested_array}}}'),
    ]:
        assert_rejected(call_api(shared_servlet, "POST", target, body.encode()), body[:30])


def test_invalid_field_values_cause_no_server_error(shared_servlet, grid, create_table):
    table = create_table()
    sql, producer = f"SELECT * FROM {table}", grid.producer()
    producer.declare_table(table)
    consumer = grid.continuous(sql)
    required_values = {"sql": sql, "type": "latest", "cursor": consumer.cursor, "name": "none", "statements": []}
    required_values |= {"period": 10, "paused": False, "start": 60, "end": 0, "retired": False}
    path_parameters = {"producer": producer.id, "table": table, "consumer": consumer.id, "name": f"{table}_republisher"}
    path_parameters["site"] = grid.sites()[0]["id"]
    document = call_api(shared_servlet, "GET", "/v1/openapi.json").json
    for target, methods in document["paths"].items():
        for method, operation in methods.items():
            if "application/json" not in operation.get("requestBody", {}).get("content", ()):
                continue
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            base_fields = {name: required_values[name] for name in schema.get("required", [])}
            for name in [*schema.get("properties", ["columns", "rows", "packed", "statements"]), "\ud800"]:
                # None would close the consumer, which later routes need.
                for value in INVALID_VALUES if not target.endswith("close") else INVALID_VALUES[1:]:
                    body = wire.pack(base_fields | {name: value})
                    path = target.format(**path_parameters)
                    response = call_api(shared_servlet, method.upper(), path, body, Content_Type=wire.MSGPACK)
                    if response.status != 200:
                        assert_rejected(response, (target, name))
    grid.watch(path_parameters["name"]).drop()


def test_error_names_misspelled_or_missing_field(shared_servlet):
    response = call_api(shared_servlet, "POST", "/v1/sql", {"sql": "SELECT 1", "parms": []})
    assert "did you mean params?" in response.error["message"]
    assert "needs the field type" in call_api(shared_servlet, "POST", "/v1/query", {"sql": "SELECT 1"}).error["message"]


def test_invalid_headers_are_rejected(shared_servlet, tuples_path):
    for headers in ({"Rgma_Time": "-1"}, {"Rgma_Time": "9" * 18}, {"Rgma_Sequence": "x"}, {"Content_Encoding": "gzip"}):
        assert_rejected(call_api(shared_servlet, "POST", tuples_path, [{"host": "a"}], **headers), headers)


def test_invalid_packed_columns_are_rejected(shared_servlet, tuples_path):
    int64_bytes = struct.pack("<q", 1)
    for name, column in [
        *(("v", invalid_value) for invalid_value in INVALID_VALUES if invalid_value != [None]),
        *(("v", {"type": "double", "data": invalid_value}) for invalid_value in INVALID_VALUES),
        *(
            ("v", {"type": invalid_value, "data": int64_bytes})
            for invalid_value in [*INVALID_VALUES, "interval", "boolean", "date"]
        ),
        ("v", {"type": "double", "data": int64_bytes + b"\0"}),
        ("v", {"type": "double", "data": int64_bytes * 2}),
        ("v", {"type": "double", "data": int64_bytes, "nulls": b"\0"}),
        ("v", {"type": "double", "data": int64_bytes, "picks": b"\0\0\0\0"}),
        ("v", {"type": "text", "data": b"\xff"}),
        ("v", {"type": "timestamp", "data": struct.pack("<q", 2**62)}),
        ("t", {"type": "time", "data": struct.pack("<q", -1)}),
    ]:
        body = wire.pack({"columns": ["host", name], "packed": [["a"], column]})
        assert_rejected(call_api(shared_servlet, "POST", tuples_path, body, Content_Type=wire.MSGPACK))


def test_truncated_or_corrupted_arrow_is_rejected(shared_servlet, tuples_path):
    # No row has a key, so nothing is stored even if the corrupted stream is still valid.
    body = arrow.to_ipc(pa.table({"v": [1.0, None], "t": ["10:00", "x"]}))
    generator = random.Random(5)
    for _ in range(300):
        corrupted_body = bytearray(body)
        corrupted_body[generator.randrange(len(body))] = generator.randrange(256)
        response = call_api(shared_servlet, "POST", tuples_path, bytes(corrupted_body), Content_Type=wire.ARROW)
        assert response.status < 500, response
    complete_body = arrow.to_ipc(pa.table({"host": ["a"]}))
    for size in range(0, len(complete_body), 8):
        assert_rejected(call_api(shared_servlet, "POST", tuples_path, complete_body[:size], Content_Type=wire.ARROW))


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("content_type", ["application/json", wire.MSGPACK, wire.ARROW])
def test_truncated_body_is_rejected(shared_servlet, tuples_path, content_type, is_chunked):
    rows = [{"host": "a"}, {"host": "b"}]
    binary_bodies = {wire.MSGPACK: wire.pack(rows), wire.ARROW: arrow.to_ipc(pa.Table.from_pylist(rows))}
    body = binary_bodies.get(content_type, json.dumps(rows).encode())
    request_head = f"POST {tuples_path} HTTP/1.1\r\nHost: servlet\r\nAuthorization: Bearer {shared_servlet.token}\r\n"
    request_head += f"Content-Type: {content_type}\r\n"
    request_head += (
        f"Transfer-Encoding: chunked\r\n\r\n{len(body):x}\r\n" if is_chunked else f"Content-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", shared_servlet.port), timeout=30) as connection:
        connection.sendall(request_head.encode() + body[:-8])
        connection.shutdown(socket.SHUT_WR)
        assert b"200 OK" not in connection.makefile("rb").read()


def test_content_type_is_parsed_leniently(shared_servlet, create_table):
    target = f"/v1/tables/{create_table()}/tuples"
    for body, content_type in [
        (b'\xef\xbb\xbf[["a", 1]]', "text/plain"),
        (wire.pack([["a", 1]]), "Application/MsgPack; charset=binary"),
        (iter([b'[["a"', b", 1]]"]), None),
    ]:
        assert call_api(shared_servlet, "POST", target, body, Content_Type=content_type).json["stored"] == 1
