"""Golden tests of the keys in HTTP requests and responses."""

import json
import urllib.error
from contextlib import closing
from unittest.mock import ANY

import msgpack
import pytest

from tests.formats.write_fixture import send_request
from tests.harness.servlets import EmbeddedServlet

_POP_KEYS = "cursor holder wait max_count reached"
REQUEST_KEYS = {
    "put /producers/{producer}": (
        "kind name termination_interval auto_timestamp tuple_checking replace store seed declarations"
    ),
    "patch /producers/{producer}": "state termination_interval",
    "put /producers/{producer}/tables/{table}": (
        "predicate create cleanup cleanup_interval history_retention latest_retention store mark"
    ),
    "post /sql": "sql params key first_frame_only",
    "post /query": "type sql params since until cursor snapshot first_frame_only producers allow_partial",
    "post /consumers": "sql params name holder cursor since snapshot termination_interval max_lag producers replace",
    "delete /consumers": "name",
    "post /consumers/{consumer}/pop": _POP_KEYS,
    "post /consumers/{consumer}/sources": _POP_KEYS,
    "post /consumers/{consumer}/commit": "cursor holder",
    "post /consumers/{consumer}/heartbeat": "holder",
    "post /consumers/{consumer}/close": "holder",
    "post /tokens": "name groups roles expires_in",
    "post /access/confirm": "sites_only",
    "put /archivers/{name}": "sql kind query interval store retention cleanup cleanup_interval replace",
    "patch /archivers/{name}": "paused",
    "put /rollups/{name}": "sql period max_elements idle_flush history_retention store replace",
    "post /rollups/{name}/restate": "start end",
    "patch /rollups/{name}": "paused",
    "put /watches/{name}": "sql hold stale_after replace",
    "patch /watches/{name}": "paused",
    "patch /sites/{site}": "retired",
}
REPUBLISHER_KEYS = (
    "name sort sql owner source options site state lag lag_records lost_records last_error sources warnings"
)


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    with closing(EmbeddedServlet(tmp_path_factory.mktemp("http") / "data", name="RAL")) as servlet:
        connection = servlet.connect()
        connection.execute("CREATE TABLE t (k TEXT PRIMARY KEY, v DOUBLE)")
        yield connection


@pytest.fixture
def request_json(connection):
    return lambda method, path, body=None: json.loads(send_request(connection, f"/v1{path}", body, method))


def assert_keys(body, expected_keys):
    assert body.keys() == set(expected_keys.split())


def test_request_keys(request_json):
    request_keys = {}
    for path, operations in request_json("GET", "/openapi.json")["paths"].items():
        for method, operation in operations.items():
            match operation:
                case {"requestBody": {"content": {"application/json": {"schema": {"properties": properties}}}}}:
                    request_keys[f"{method} {path.removeprefix('/v1')}"] = " ".join(properties)
    assert request_keys == REQUEST_KEYS


def test_table_description(request_json):
    assert request_json("GET", "/tables/t") == {
        "name": "t",
        "columns": [
            {"name": "k", "type": "TEXT", "length": None, "required": True},
            {"name": "v", "type": "DOUBLE", "length": None, "required": False},
        ],
        "key": ["k"],
        "first_width": 2,
        "history_retention": None,
        "latest_retention": None,
        "merge_fields": False,
        "id": ANY,
        "owner": "admin",
        "made_by": None,
    }


def test_producer_consumer_and_query(request_json, connection):
    producer = request_json("PUT", "/producers/0123456789abcdef", {"declarations": {"t": {"predicate": "v > 0"}}})
    assert_keys(producer, "id seed name termination_interval kind auto_timestamp tuple_checking store declarations")
    assert_keys(producer["declarations"]["t"], "predicate history_retention latest_retention store mark")
    consumer = request_json("POST", "/consumers", {"sql": "SELECT k FROM t"})
    assert_keys(consumer, "columns rows id holder termination_interval cursor")

    outcome = request_json("POST", "/tables/t/tuples?on_error=skip", [{"k": "a", "v": 1}, {"k": "b", "v": "x"}])
    rejection = {"code": "bad_value", "message": ANY, "reason": ANY, "row": 1, "column": "v", "temporary": False}
    assert outcome == {"stored": 1, "rejected": [rejection]}

    pop_path, pop_request = f"/consumers/{consumer['id']}/pop", {"holder": consumer["holder"]}
    assert request_json("POST", pop_path, pop_request) == {"rows": [{"k": "a"}], "cursor": ANY, "more": False}
    packed_frame = msgpack.unpackb(
        send_request(connection, f"/v1{pop_path}", pop_request, Accept="application/msgpack")
    )
    assert_keys(packed_frame, "columns count packed places cursor more")
    assert request_json("POST", "/query", {"type": "latest", "sql": "SELECT k FROM t"}) == {
        "columns": [{"name": "k", "type": "text"}],
        "rows": [{"k": "a"}],
        "total": 1,
        "warnings": [],
        "end": True,
    }

    status, instance_keys = request_json("GET", "/status"), "id name state owner servlet terminationInterval silence"
    assert_keys(status["producers"][0], f"{instance_keys} kind tables declarations")
    assert_keys(status["consumers"][0], f"{instance_keys} tableName query lag lag_records stands_in_for")


@pytest.mark.parametrize(
    ("path", "definition", "additional_keys"),
    [
        ("/archivers/a", {"sql": "SELECT * FROM t"}, "set_aside"),
        ("/rollups/r", {"sql": "SELECT sum(v) AS s FROM t", "period": 60}, "dropped_tuples"),
        ("/watches/w", {"sql": "SELECT v FROM t WHERE v > 1"}, ""),
    ],
)
def test_republisher_status(request_json, path, definition, additional_keys):
    assert_keys(request_json("PUT", path, definition), f"{REPUBLISHER_KEYS} {additional_keys}")


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_keys"),
    [
        ("POST", "/tokens", {"name": "alice"}, "id name groups roles created expires revoked token"),
        ("POST", "/submissions?mapping=rteval", b"<a/>", "id name mapping size submitted owner state reason rows"),
        ("GET", "/caller", None, "name groups roles"),
    ],
)
def test_response_keys(request_json, method, path, body, expected_keys):
    assert_keys(request_json(method, path, body), expected_keys)


def test_site_list(request_json):
    (site,) = request_json("GET", "/sites")["sites"]
    assert_keys(site, "name id url registry state silence producers")


def test_error_body(request_json):
    with pytest.raises(urllib.error.HTTPError) as raised:
        request_json("POST", "/tables/t/tuples", [{"v": 1}])
    with raised.value as response:
        error = {"code": "missing_value", "message": ANY, "reason": ANY, "row": 0, "column": "k", "temporary": False}
        assert (response.status, json.load(response)) == (400, {"error": error})
