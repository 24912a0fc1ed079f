"""JSON is parsed losslessly or rejected."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rgma_servlet.common import strict_json
from tests.http.calls import call_api

TEXTS = st.text('a0":, \\', max_size=3)
LARGE_INTEGERS = st.sampled_from([2**63, 2**64, -(2**63), 10**30]).flatmap(
    lambda boundary: st.integers(boundary - 1, boundary + 1)
)
WHITESPACE = st.sampled_from(["", " ", "\n", "\t", "\r"])


def build_object_strategy(values):
    members = st.tuples(TEXTS.map(json.dumps), WHITESPACE, st.just(":"), WHITESPACE, values).map("".join)
    return st.lists(members, max_size=3).map(lambda pairs: f"{{{','.join(pairs)}}}")


DOCUMENTS = st.recursive(
    (TEXTS | LARGE_INTEGERS | st.floats(allow_nan=False, allow_infinity=False)).map(json.dumps),
    lambda children: (
        build_object_strategy(children) | st.lists(children, max_size=3).map(lambda items: f"[{','.join(items)}]")
    ),
    max_leaves=6,
)


def parse_or_get_error(parse, text):
    try:
        return repr(parse(text))
    except strict_json.DuplicateKeyError as error:
        return str(error)


@given(DOCUMENTS)
def test_fast_parser_matches_strict_parser(text):
    expected = parse_or_get_error(strict_json.decode_with_key_check, text)
    assert parse_or_get_error(strict_json.decode_json, text.encode()) == expected


def test_typical_rows_are_parsed_only_once():
    rows = [{"at": "2026-03-31T14:30:00Z", "note": "a, b: c", "v": 0.00012345678901234567, "ns": 1774967400 * 10**9}]
    assert strict_json.has_unique_keys(json.dumps(rows).encode(), rows)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ('{"host": "a", "v": 1, "v": 2}', "the key 'v' twice"),
        ('{"host": "a", "v": 18446744073709551617}', "would be rounded"),
        ('{"host": "a", "v":-9223372036854775809}', "would be rounded"),
    ],
)
def test_lossy_json_is_rejected_over_http(shared_servlet, grid, create_table, row, reason):
    table = create_table()
    reply = call_api(shared_servlet, "POST", f"/v1/tables/{table}/tuples", f"[{row}]".encode())
    assert reason in reply.json["error"]["message"]
    assert list(grid.history(f"SELECT * FROM {table}")) == []


def test_a_long_integer_in_params_is_not_rounded(shared_servlet):
    body = b'{"sql": "SELECT (? - 18446744073709551616)::INTEGER AS n", "params": [18446744073709551617]}'
    assert call_api(shared_servlet, "POST", "/v1/sql", body).json["rows"] == [{"n": 1}]
