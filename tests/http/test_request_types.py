"""Request validation, and the JSON encoding of responses."""

import pytest

from rgma.errors import PermanentError
from rgma_servlet import api_types
from tests.http.calls import call_api

QUERY = {"type": "latest", "sql": "SELECT 1"}


@pytest.mark.parametrize(
    ("request_type", "content", "expected_fragments"),
    [
        (api_types.QueryRequest, [], ["the request must be an object"]),
        (api_types.QueryRequest, QUERY | {"sql": None}, ["needs the field sql"]),
        (api_types.QueryRequest, QUERY | {"sinse": None}, ["no field sinse; did you mean since?"]),
        (
            api_types.QueryRequest,
            QUERY | {"type": "newest"},
            ["type cannot be 'newest'", "continuous, history, latest"],
        ),
        (api_types.QueryRequest, QUERY | {"type": "\ud800"}, ["type cannot be", "continuous, history, latest"]),
        (api_types.QueryRequest, QUERY | {"sql": "\0"}, ["sql must be Unicode text without NUL"]),
        (api_types.QueryRequest, QUERY | {"snapshot": 1}, ["snapshot cannot be 1", "`bool`"]),
        (api_types.QueryRequest, QUERY | {"producers": []}, ["producers cannot be", "length >= 1"]),
        (api_types.QueryRequest, QUERY | {"producers": ["a\n"]}, ["each of producers must be 1 to 255 printable"]),
        (api_types.PopRequest, {"max_count": 0}, ["max_count cannot be 0", ">= 1"]),
        (api_types.PopRequest, {"max_count": True}, ["max_count cannot be True", "got `bool`"]),
        (api_types.CreateTokenRequest, {"name": "a b"}, ["name cannot be 'a b'", "[A-Za-z0-9_"]),
        (
            api_types.CreateTokenRequest,
            {"name": "a", "roles": ["root"]},
            ["roles cannot be", "'root'", "admin, creator"],
        ),
        (
            api_types.OpenProducerRequest,
            {"declarations": {"t": {"cleanup_interval": 0}}},
            ["cleanup_interval must be more"],
        ),
    ],
)
def test_error_names_field_and_cause(request_type, content, expected_fragments):
    with pytest.raises(PermanentError) as caught:
        api_types.parse_request(request_type, content)
    assert caught.value.code == "bad_request"
    assert [fragment for fragment in expected_fragments if fragment not in caught.value.reason] == []


def test_null_field_takes_default():
    request = api_types.parse_request(
        api_types.OpenProducerRequest, {"kind": None, "replace": None, "termination_interval": "2m"}
    )
    assert request == api_types.OpenProducerRequest(termination_interval=120.0)


def test_sql_texts_include_declarations():
    content = {"name": "n", "declarations": {"t": {"predicate": "a = 1", "cleanup": "b = 2", "store": "s"}}}
    request = api_types.parse_request(api_types.OpenProducerRequest, content)
    assert list(api_types.iterate_sql_texts(request)) == ["a = 1", "b = 2"]


def test_openapi_describes_request_fields(shared_servlet):
    operation = call_api(shared_servlet, "GET", "/v1/openapi.json").json["paths"]["/v1/rollups/{name}"]["put"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    assert (schema["required"], schema["additionalProperties"]) == (["sql", "period"], False)
    assert schema["properties"]["sql"] == {"type": "string", "description": "SQL."}
    assert schema["properties"]["period"]["type"] == ["number", "string"]
    assert schema["properties"]["max_elements"] == {
        "anyOf": [{"type": "integer", "minimum": 1, "maximum": 10**6}, {"type": "null"}],
        "default": None,
    }


@pytest.mark.parametrize(
    ("expression", "expected_json"),
    [
        ("INTERVAL 90 SECOND", b"90.0"),
        ("[INTERVAL 1 DAY, NULL]", b"[86400.0,null]"),
        ("TIME '01:02:03.04'", b'"01:02:03.040000"'),
        ("[TIMESTAMP '2026-01-02 03:04:05.06']", b'["2026-01-02T03:04:05.060000Z"]'),
        ("18446744073709551617", b"18446744073709551617"),
        ("'-inf'::DOUBLE", b'"-Infinity"'),
    ],
)
def test_response_encodes_value_as_documented(shared_servlet, expression, expected_json):
    response = call_api(shared_servlet, "POST", "/v1/sql", {"sql": f"SELECT {expression} AS v"})
    assert b'"rows":[{"v":%s}]' % expected_json in response.body
