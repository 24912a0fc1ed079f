"""The fast ways to pack a vector give exactly the bytes of the plain one, by which a servlet recognizes a repeat."""

import random
import struct
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from http import HTTPStatus
from zoneinfo import ZoneInfo

import pytest

from rgma.codec import wire
from rgma.codec.packed_columns import pack_column
from rgma.codec.request_body import encode_rows, rows_to_content
from rgma.insert_ids import InsertId, encode_insert

START_TIME = datetime(2026, 10, 24, tzinfo=UTC)
ROW_COUNT = 9000
COLUMN_NAMES = ["host", "note", "load", "jobs", "seen", "is_up"]


def generate_times(count, step, seed=1):
    rng = random.Random(seed)
    return [START_TIME + step * rng.randrange(timedelta(days=2) // step) for _ in range(count)]


def generate_rows():
    times = generate_times(ROW_COUNT, wire.MICROSECOND)
    return [(f"wn{index}é", "", index / 3, -index, time, index % 2 == 0) for index, time in enumerate(times)]


def assert_packed_exactly(times):
    expected = struct.pack(f"<{len(times)}q", *map(wire.to_micros, times))
    assert pack_column(times) == {"type": "timestamp", "data": expected}


@pytest.mark.parametrize("count", [1, 127, 128, 513, 20_000])
@pytest.mark.parametrize("step", [wire.MICROSECOND, timedelta(milliseconds=250), timedelta(seconds=1)])
def test_timestamps_of_any_precision(count, step):
    assert_packed_exactly(generate_times(count, step))


@pytest.mark.parametrize("zone", [ZoneInfo("Europe/Zurich"), timezone(-timedelta(hours=3, microseconds=7))])
def test_timestamps_in_a_zone_including_a_repeated_hour(zone):
    assert_packed_exactly([time.astimezone(zone) for time in generate_times(2000, wire.MICROSECOND)])


@pytest.mark.parametrize(
    "micros",
    [-1, 0, 0xD6FF * 10**6, 2**32 * 10**6, 2**34 * 10**6 - 1, 2**34 * 10**6, -62_135_596_800 * 10**6],
)
@pytest.mark.parametrize("step", [wire.MICROSECOND, timedelta(seconds=1)])
def test_timestamps_at_the_limits_of_each_msgpack_encoding(micros, step):
    # Four long encodings and five short ones have the total size of nine others.
    assert_packed_exactly([wire.from_micros(micros)] * 4 + [START_TIME] * 5 + generate_times(200, step))


@pytest.mark.parametrize("count", [300, 70_000])
@pytest.mark.parametrize("number", [1, 1.0])
def test_a_value_of_another_type_prevents_packing(number, count):
    assert pack_column([number] * count, is_stable=False) == pack_column([number] * count) != [number] * count
    other_number = 1.0 if type(number) is int else 1
    for value in (other_number, True, None, 2**70, Decimal(1), "12345678", "\ud800", [1.0], object()):
        values = [number] * count + [value]
        assert pack_column(values, is_stable=False) is values


def test_an_enum_is_packed_only_without_a_callers_key():
    rows = [(1,)] * 300 + [(HTTPStatus.OK,)]
    assert wire.unpack(encode_insert(rows, None, "mine")[0].data)["packed"] == [[1] * 300 + [200]]
    body, _ = encode_insert(rows, None, None)
    assert wire.unpack(body.data)["packed"] == [pack_column([1] * 300 + [200])]
    assert encode_insert(rows, None, InsertId("series", 0, 0).to_key(body))[0] == body


@pytest.mark.parametrize("size", [0, 15, 16, 255, 256, 65_535, 65_536])
def test_headers_are_those_of_msgpack(size):
    assert wire.pack_array_header(size) + bytes(size) == wire.pack([0] * size)
    assert wire.pack_binary_header(size) + bytes(size) == wire.pack(bytes(size))


def test_naive_timestamp_is_left_for_the_servlet_to_reject():
    times = [*generate_times(300, wire.MICROSECOND), datetime(2026, 1, 1)]
    assert pack_column(times) == times


@pytest.mark.parametrize("row_type", [tuple, list, lambda row: dict(zip(COLUMN_NAMES, row, strict=False))])
@pytest.mark.parametrize("row_index", [0, ROW_COUNT - 1])
@pytest.mark.parametrize(
    "changed_row",
    [
        ("a" * 500, "", 1.0, 1, START_TIME, True),
        (None, None, None, None, None, None),
        ("a\0", "\ud800", 1, 2**63, datetime(2026, 1, 1), 1),
        ("a", "", 1.0),
        (),
    ],
)
def test_blocks_give_the_same_body(row_type, row_index, changed_row):
    rows = generate_rows()
    rows[row_index] = changed_row
    rows = list(map(row_type, rows))
    expected = wire.pack(rows_to_content(rows, COLUMN_NAMES))
    assert encode_rows(rows, COLUMN_NAMES)[0].data == expected
    assert encode_rows(rows, COLUMN_NAMES, is_stable=False)[0].data == expected


@pytest.mark.parametrize(
    "rows",
    [
        [(1,)] * 16_384 + [(1.5,)] * 100,
        [(1,)] * 16_384 + [[1]] * 100,
        [{"a": 1, "b": 2}] * 8192 + [{"b": 3, "a": 4}] * 100,
        [{"a": 1, "b": 2}] * 8192 + [{"a": 1, "c": 2}] * 100,
        [("", "a" * 2000)] * 200,
    ],
)
def test_blocks_that_differ_give_the_same_body(rows):
    assert encode_rows(rows, None)[0].data == wire.pack(rows_to_content(rows, None))
