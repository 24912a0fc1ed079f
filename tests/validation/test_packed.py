"""Packed columns that are validated as bytes are read from the log as the batch that full validation gives."""

import math
import struct
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rgma.codec import wire
from rgma.codec.request_body import encode_rows
from rgma_servlet.http.decoding import decode_tuples
from rgma_servlet.model.tables import Column, Table
from rgma_servlet.validation.packed import try_decode_packed, try_validate_packed
from rgma_servlet.validation.vectors import ValidationRules, validate_vector
from rgma_servlet.wal import packed_bodies
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.spans import flatten_batch
from tests.validation.encodings import are_identical, arrow_to_rows

NOW = 1_700_000_000_000_000
RULES = ValidationRules(NOW, 600, NOW)
PAST_TIMES = st.datetimes(datetime(1970, 1, 1), datetime(2020, 1, 1), timezones=st.just(UTC))
VALID_VALUES = {
    Column("n", "INTEGER", is_required=True): st.integers(-(2**63), 2**63 - 1),
    Column("v", "DOUBLE"): st.floats(-1e15, 1e15),
    Column("b", "BOOLEAN"): st.booleans(),
    Column("s", "VARCHAR", 3): st.text("aé😀\n", max_size=3),
    Column("t", "TEXT"): st.text("aé", max_size=9),
    Column("ts", "TIMESTAMP"): PAST_TIMES,
}
TABLE = Table("t", tuple(VALID_VALUES), (), len(VALID_VALUES))
VALUES_BY_NAME = {column.name: values for column, values in VALID_VALUES.items()} | {"RgmaTimestamp": PAST_TIMES}
EDGE_VALUES = [
    *(None, True, 1, 2**53 + 1, 2**63, 1.0, -0.0, 1e308, math.inf, -math.inf, math.nan, b"a", [1], {}),
    *("", "abcd", "😀" * 4, "a\0", "\ud800", datetime(2020, 1, 1)),
    *map(wire.from_micros, (-1, RULES.max_timestamp, RULES.max_timestamp + 1)),
]


def validate_body(body, table=TABLE, default_timestamp=NOW):
    return (vector := try_decode_packed(body)) and try_validate_packed(
        vector, table, default_timestamp, RULES.max_timestamp
    )


def assert_same_as_full_validation(bodies):
    records = [
        (
            Vector(1, tuples.row_count, len(TABLE.columns), True, True),
            memoryview(packed_bodies.encode_body(tuples, TABLE)),
        )
        for tuples in map(validate_body, bodies)
    ]
    actual = pa.Table.from_batches(
        flatten_batch(batch, TABLE) for batch in packed_bodies.decode_batches(records, TABLE)
    )
    actual.validate(full=True)
    expected = pa.Table.from_batches(
        validate_vector(decode_tuples(wire.MSGPACK, body), TABLE, RULES).batch for body in bodies
    )
    assert actual.schema == expected.schema
    assert are_identical(arrow_to_rows(actual), arrow_to_rows(expected))


@st.composite
def generate_valid_body(draw):
    names = ["n", *draw(st.lists(st.sampled_from(list(VALUES_BY_NAME)[1:]), unique=True))]
    nullable_names = draw(st.sets(st.sampled_from("vbst")))
    row = st.tuples(*(VALUES_BY_NAME[name] | (st.none() if name in nullable_names else st.nothing()) for name in names))
    return encode_rows(draw(st.lists(row, min_size=1, max_size=9)), names)[0].data


@settings(max_examples=100)
@given(st.lists(generate_valid_body(), min_size=1, max_size=3))
def test_valid_vectors_are_accepted_and_joined(bodies):
    assert_same_as_full_validation([*bodies, *bodies[::-1]])


@pytest.mark.parametrize("name", VALUES_BY_NAME)
def test_an_accepted_edge_value_has_its_usual_result(name):
    accepted_count = 0
    for value in EDGE_VALUES:
        for neighbour in (value, None, 1, 0.5, "a", wire.EPOCH):
            body = encode_rows([{"n": 1, name: neighbour}, {"n": 1, name: value}], None)[0].data
            if validate_body(body):
                assert_same_as_full_validation([body])
                accepted_count += 1
    assert accepted_count


@pytest.mark.parametrize("row_count", [1, 2, 1000])
def test_a_long_text_is_found_in_any_row(row_count):
    def is_accepted(texts):
        return bool(validate_body(encode_rows([(1, text) for text in texts], ["n", "s"])[0].data))

    texts = ["ééé"] * row_count
    assert is_accepted(texts)
    for index in {0, row_count // 2, row_count - 1}:
        assert not is_accepted([*texts[:index], "abcd", *texts[index + 1 :]])


@pytest.mark.parametrize("max_length", [15, 16, 17, 32, 64, 127, 128])
def test_length_limit_holds_at_any_offset(max_length):
    table = Table("t", (Column("s", "VARCHAR", max_length),), (), 1)
    for offset in range(66):
        for suffix in ([], [""] * 70):
            for length in (max_length // 3, max_length, max_length + 1):
                rows = [(text,) for text in (*[""] * offset, "a" * length, *suffix)]
                assert bool(validate_body(encode_rows(rows, None)[0].data, table)) == (length <= max_length)


@pytest.mark.parametrize("span", [0, 255, 256, 2**16, 2**32 - 1, 2**32, 2**64 - 1])
def test_numbers_of_any_range_survive_narrowing(span):
    for low in (-(2**63), -(span // 2) - 1, 2**63 - 1 - span):
        rows = [(low, -1.5, wire.from_micros(-1)), (low + span, -1.5, wire.from_micros(span % 2**40))] * 2048
        assert_same_as_full_validation([encode_rows(rows, ["n", "v", "RgmaTimestamp"])[0].data])


@pytest.mark.parametrize("last_value", [0.25, -0.0, 0.001, 0.1 + 0.2, 1e15, -1e300, 5e-324, 2.0**63 / 100])
@pytest.mark.parametrize("first_value", [0.0, -12.75, 1 / 3, 2.0**52])
def test_decimals_keep_their_bits(first_value, last_value):
    values = [first_value, *(number / 100 for number in range(4096)), last_value]
    assert_same_as_full_validation([encode_rows([(1, value) for value in values], ["n", "v"])[0].data])


def test_decimals_take_few_bytes():
    tuples = validate_body(encode_rows([(1, number / 100) for number in range(5000)], ["n", "v"])[0].data)
    assert len(packed_bodies.encode_body(tuples, TABLE)) < 3.1 * 5000


def test_repeated_texts_keep_their_order_and_numbers():
    texts_by_round = [["a", "b", "a"], ["c"], ["a", "b", "a"], ["a", "b", "a"], ["c"], ["b", "a", "a"]]
    vectors = [[(number, text) for text in texts] for number, texts in enumerate(texts_by_round)]
    assert_same_as_full_validation([encode_rows(rows, ["n", "t"])[0].data for rows in vectors])


TWO_INTEGERS = {"type": "integer", "data": struct.pack("<2q", 1, 2)}


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("t", {"type": "text", "data": b"a"}),
        ("t", {"type": "text", "data": b"a\0b\0"}),
        ("t", {"type": "text", "data": b"a\0\xff"}),
        ("t", {"type": "text", "data": b"a\0\xed\xa0\x80"}),
        ("t", {"type": "text", "data": b"a\0b", "nulls": bytes(8)}),
        ("t", {"type": "text", "data": b"a\0b", "picks": bytes(8)}),
        ("t", ["a"]),
        ("v", {"type": "double", "data": bytes(17)}),
        ("v", {"type": "double", "data": bytes(24)}),
        ("v", {"type": "double"}),
        ("v", 1.5),
        ("b", {"type": "boolean", "data": bytes(16)}),
        ("ts", {"type": "timestamp", "data": struct.pack("<2q", 0, 2**62)}),
        ("ts", {"type": "timestamp", "data": struct.pack("<2q", -(2**62), 0)}),
        ("N", TWO_INTEGERS),
        ("unknown", TWO_INTEGERS),
        ("RgmaInsertTime", {"type": "timestamp", "data": bytes(16)}),
    ],
)
def test_a_malformed_or_unusual_column_needs_full_validation(name, column):
    assert validate_body(wire.pack({"columns": ["n"], "packed": [TWO_INTEGERS]}))
    assert not validate_body(wire.pack({"columns": ["n", name], "packed": [TWO_INTEGERS, column]}))


@pytest.mark.parametrize("default_timestamp", [None, RULES.max_timestamp + 1])
def test_a_missing_or_future_default_timestamp_needs_full_validation(default_timestamp):
    assert not validate_body(encode_rows([(1,)], ["n"])[0].data, default_timestamp=default_timestamp)


def test_text_columns_alone_must_have_the_same_length():
    table = Table("t", (Column("a", "TEXT"), Column("b", "TEXT")), (), 2)
    two_texts, three_texts = ({"type": "text", "data": data} for data in (b"\0", b"\0\0"))
    assert validate_body(wire.pack({"packed": [two_texts, two_texts]}), table).row_count == 2
    assert not validate_body(wire.pack({"packed": [two_texts, three_texts]}), table)
