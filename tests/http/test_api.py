"""Requests generated from the OpenAPI document, mixing real ids with invalid values, cause no server error or hang."""

import json
import logging
from contextlib import suppress
from datetime import UTC
from urllib.parse import quote, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from rgma.codec import wire
from tests.harness.load import (
    COLUMNS,
    SELECT_ALL,
    connect_with_load_table,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.http.calls import call_api

SHARD_COUNT = 3
MAX_EXAMPLES = 40
QUERIES = [
    SELECT_ALL,
    f"{SELECT_ALL} WHERE v > ?",
    "SELECT :a, 1 / v FROM load",
    "INSERT INTO load VALUES ('a', ?)",
    "SHOW GRANTS",
]
REPUBLISHERS = {
    "archivers": ("archiver", SELECT_ALL, {}),
    "rollups": ("rollup", "SELECT sum(v) AS total FROM load", {"period": 10}),
    "watches": ("watch", SELECT_ALL, {}),
}
THIRD_PARTY_BODIES = {
    "text/plain": b'cpu,host=a v=1,s="x" 1',
    "application/x-www-form-urlencoded": b"q=CREATE DATABASE x",
    "application/x-protobuf": b"\n\x14\n\x0e\n\x08__name__\x12\x02up\x12\x02\x10\x01",
    "application/octet-stream": b"<rteval/>",
}
SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=8))
BOUNDARY_VALUES = st.sampled_from([0, -1, 2**63, 2**64, 1e-300, 1e18, 1e308, "", "\0", "\ud800", "1e999", "9999-12-31"])
# Only msgpack can encode these.
MSGPACK_ONLY_VALUES = st.one_of(
    st.binary(max_size=4), st.dates(), st.datetimes(timezones=st.just(UTC)), st.timedeltas(), st.decimals()
)
ARBITRARY_VALUES = st.recursive(
    SCALARS | BOUNDARY_VALUES | MSGPACK_ONLY_VALUES,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.sampled_from(["a", "host", "v"]), children),
    max_leaves=4,
)


def recreate_republisher(grid, path):
    """Recreate the republisher for `path`, which an earlier operation may have paused or dropped. Return its values."""
    kind = path.removeprefix("/v1/").partition("/")[0]
    if kind not in REPUBLISHERS:
        return {}
    method, sql, options = REPUBLISHERS[kind]
    getattr(grid, method)(kind).drop()
    getattr(grid, method)(kind, sql, **options)
    time_fields = {"period": [10], "start": [60], "end": [0], "paused": [False]}
    return time_fields | {"name": [kind], "sql": [sql], "replace": [True]}


def create_valid_values(servlet, grid):
    """Return values that pass initial validation, keyed by field or parameter name."""
    producer = open_declared_producer(grid, declaring={"cleanup": "v < 0"})
    publish_values(producer, 1, 2)
    # The short termination interval bounds a pop's wait. No job runs, so the consumer never expires.
    consumer_request = {"sql": SELECT_ALL, "since": 60, "termination_interval": 0.02}
    consumer = call_api(servlet, "POST", "/v1/consumers", consumer_request).json
    large_query = {"sql": "SELECT * FROM big", "first_frame_only": True}
    last_frame = call_api(servlet, "POST", "/v1/sql", large_query).frames[-1]
    grid.create_token("ann")
    failed_submission = grid.submit(b"invalid")
    servlet.servlet.ingest.submission_service._queue.change_state(
        failed_submission.id, "queued", state="failed", reason=None
    )
    durations = dict.fromkeys(("termination_interval", "cleanup_interval", "max_lag", "expires_in"), ("1h", 1e-9, 1e9))
    return durations | {
        "table": ["load", "RgmaProducers"],
        "producer": [producer.id, "0123456789abcdef"],
        "consumer": [consumer["id"]],
        "holder": [consumer["holder"]],
        "answer": [last_frame["answer"]],
        "name": ["ann"],
        "submission": [failed_submission.id],
        "site": [grid.sites()[0]["id"]],
        "retired": [False],
        "producers": [[producer.id]],
        "sql": QUERIES,
        "params": [[1], {"a": "x"}],
        "create": [f"CREATE TABLE load ({COLUMNS})"],
        "statements": [["INSERT INTO load VALUES ('a', 1)"]],
        "declarations": [{"load": {"predicate": "v > 0"}}],
        "columns": [["host", "v"]],
        "rows": [[["a", 1]], [{"host": "a", "v": 1}]],
        **dict.fromkeys(("cursor", "reached"), (consumer["cursor"],)),
        **dict.fromkeys(("predicate", "cleanup"), ("v > 0",)),
        **dict.fromkeys(("since", "until"), (60, "2024-01-01")),
    }


def build_value_strategy(schema, openapi_document, valid_values, name=None):
    """Return a strategy biased toward valid values, so that most requests contain at most one error."""
    if "$ref" in schema:
        component = openapi_document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        return build_value_strategy(component, openapi_document, valid_values)
    if "anyOf" in schema and name is None:  # The body of an insert.
        return st.one_of(
            *(build_value_strategy(subschema, openapi_document, valid_values) for subschema in schema["anyOf"]),
            st.sampled_from(valid_values["rows"]),
        )
    if schema.get("properties"):
        fields = {
            field: build_value_strategy(subschema, openapi_document, valid_values, field)
            for field, subschema in schema["properties"].items()
        }
        required_fields = {field: fields.pop(field) for field in schema["required"]}
        schema_strategy = st.fixed_dictionaries(required_fields, optional=fields)
    else:
        schema_strategy = from_schema(schema)
    preferred_strategy = st.sampled_from(valid_values[name]) if name in valid_values else schema_strategy
    weighted_strategies = [preferred_strategy] * 6 + [schema_strategy, ARBITRARY_VALUES]
    return st.sampled_from(weighted_strategies).flatmap(lambda strategy: strategy)


def build_request_strategy(path, operation, openapi_document, valid_values):
    parameters = {
        (parameter["in"], parameter["name"]): build_value_strategy(
            parameter["schema"], openapi_document, valid_values, parameter["name"]
        )
        for parameter in operation.get("parameters", [])
    }
    required = {
        (location, name): parameters.pop((location, name)) for location, name in list(parameters) if location == "path"
    }
    bodies = operation.get("requestBody", {}).get("content", {})
    body = bodies.get("application/json")
    if sample := THIRD_PARTY_BODIES.get(next(iter(bodies), None)):
        mutated_body = st.builds(
            lambda offset, random_bytes: sample[:offset] + random_bytes + sample[offset:],
            st.integers(0, 20),
            st.binary(max_size=3),
        )
        return st.tuples(st.just(path), st.just(sample) | mutated_body, st.just({}))
    return st.builds(
        encode_request,
        st.just(path),
        st.fixed_dictionaries(required, optional=parameters),
        build_value_strategy(body["schema"], openapi_document, valid_values) if body else st.none(),
        st.sampled_from(["application/json", wire.MSGPACK]),
        st.sampled_from(["application/json", wire.MSGPACK, wire.ARROW]),
    )


def encode_request(path, parameters, content, content_type, accept):
    def encode_parameters(expected_location):
        texts = {name: str(value) for (location, name), value in parameters.items() if location == expected_location}
        return {name: quote(text, safe="", errors="surrogatepass") for name, text in texts.items()}

    if isinstance(content, dict) and content.get("type") == "continuous":  # A stream would never end.
        content, accept = content | {"first_frame_only": True}, content_type
    body = None if content is None else wire.pack(content)
    if body and content_type != wire.MSGPACK:
        with suppress(TypeError):
            body = json.dumps(content).encode()
    headers = encode_parameters("header") | {"Content-Type": content_type, "Accept": accept}
    return f"{path.format(**encode_parameters('path'))}?{urlencode(encode_parameters('query'))}", body, headers


def fuzz_operation(servlet, method, strategy, caplog):
    statuses = set()

    @settings(max_examples=MAX_EXAMPLES)
    @given(strategy.filter(lambda request: not request[0].startswith("/v1/tokens/admin?")))
    def check_request(request):
        caplog.clear()
        target, body, headers = request
        response = call_api(servlet, method, target, body, **headers)
        assert response.status < 500, response.body
        assert not caplog.records  # An error after the status line appears only in the log.
        statuses.add(response.status)

    check_request()
    return statuses


@pytest.mark.parametrize("shard", range(SHARD_COUNT))
def test_fuzzed_requests_cause_no_server_error(start_embedded, caplog, shard):
    caplog.set_level(logging.ERROR)
    servlet = start_embedded()
    grid, openapi_document = connect_with_load_table(servlet), call_api(servlet, "GET", "/v1/openapi.json").json
    grid.execute("CREATE TABLE big (text TEXT)")
    open_declared_producer(grid, "big").insert("big", [("x" * 100,)] * 40_000)
    operations = [(path, *item) for path, methods in openapi_document["paths"].items() for item in methods.items()]
    for path, method, operation in operations[shard::SHARD_COUNT]:
        valid_values = create_valid_values(servlet, grid) | recreate_republisher(grid, path)
        strategy = build_request_strategy(path, operation, openapi_document, valid_values)
        # An import accepts only Arrow with an export's columns, so the best possible status here is 400.
        expected_status = 400 if path.endswith("/import") else 204 if "204" in operation["responses"] else 200
        statuses = fuzz_operation(servlet, method.upper(), strategy, caplog)
        assert expected_status in statuses, f"no {method} {path} passed validation"
    assert 2 in query_history_values(grid)
