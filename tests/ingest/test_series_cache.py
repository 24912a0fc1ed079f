"""Converting lines one by one gives the same rows as the vectorised parser, or declines them."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rgma_servlet.ingest.agents import line_syntax, series_cache
from rgma_servlet.ingest.agents.column_mapping import arrange_points, group_unmapped_rows
from rgma_servlet.ingest.agents.line_protocol import parse_lines
from rgma_servlet.ingest.agents.series_cache import ConvertedLines, SeriesCache
from rgma_servlet.model.agent_keys import FIELD, TAG, AgentKey
from rgma_servlet.model.tables import SERIES, Column, Table
from rgma_servlet.validation.rows import RowConverter
from rgma_servlet.validation.vectors import ValidationRules, validate_vector
from tests.harness.servlets import AdjustableClock
from tests.validation.encodings import are_identical, arrow_to_rows

NOW = 1_800_000_000_000_000
FIELD_COLUMNS = (
    Column("n", "BIGINT"),
    Column("v", "DOUBLE"),
    Column("b", "BOOLEAN"),
    Column("s", "VARCHAR", 6),
    Column("at", "TIMESTAMP"),
    Column("a b", "DOUBLE"),
)
TABLE = Table(
    "m",
    (SERIES, Column("host", "VARCHAR", 6), *FIELD_COLUMNS),
    (SERIES.name,),
    1,
    agent_keys=(
        AgentKey(TAG, "host", "host", False),
        AgentKey(TAG, "Host", "host", False),
        *(AgentKey(FIELD, column.name, column.name, True) for column in FIELD_COLUMNS),
    ),
)
ODD_NUMBERS = st.text("0123456789.-+eEiu_\t", max_size=6) | st.sampled_from(
    ["nan", "inf", "1e999", "-0", "null", str(2**53 + 1), "٣", "1" * 400]
)
INTEGERS = st.builds("{}{}".format, st.integers(-(2**64), 2**64) | st.integers(0, 99), st.sampled_from("iiu"))
FLOATS = st.floats(allow_nan=False).map(repr) | st.integers(0, 2**70).map(str)
BOOLEANS = st.sampled_from(["t", "F", "true", "False", "tRUE"])
TEXTS = st.lists(st.sampled_from(["a", "é", " ", ",", "=", r"\"", r"\\", "\n", "\0", "i", "\t", "\r"]), max_size=7).map(
    lambda characters: f'"{"".join(characters)}"'
)
ANY_VALUE = ODD_NUMBERS | INTEGERS | FLOATS | BOOLEANS | TEXTS
FIELDS = st.one_of(
    st.builds(f"{key}={{}}".format, values | values | ANY_VALUE)
    for key, values in {"n": INTEGERS, "v": FLOATS, "b": BOOLEANS, "s": TEXTS, "at": INTEGERS, r"a\ b": FLOATS}.items()
)
TAGS = st.sampled_from(
    ["", ",host=a", r",host=a\,\ é", ",Host=a", ",host=a,Host=b", ",host=toolong", ",host=", ",host=a,host=b", ",x=1"]
)
TIMESTAMPS = st.one_of(
    st.just(""),
    st.builds(" {}{}".format, st.integers(-9, 2 * 10**9), st.sampled_from(["", "000", "000001", "000000999"])),
    st.sampled_from([" 4999999999", " 5000000000", f" {2**63}", " 1.5", " +1"]),
)
LINES = st.builds("m{} {}{}".format, TAGS, st.lists(FIELDS, min_size=1, max_size=2).map(",".join), TIMESTAMPS)


def convert_line_by_line(cache, converter, body, precision):
    lines = [line.split(b" ") for line in line_syntax.mask_separators(body).split(b"\n")]
    if any(not 2 <= len(line) <= 3 for line in lines):
        return None
    converted = ConvertedLines(rows := [], [], nanoseconds := {})
    if not cache.get_table_series(converter).convert_lines(lines, line_syntax.PRECISIONS[precision], converted):
        return None
    (points,), _ = parse_lines(body, precision, 100)
    expected_nanoseconds = points.nanoseconds.to_pylist() if points.nanoseconds else []
    assert nanoseconds == {row: value for row, value in enumerate(expected_nanoseconds) if value}
    return TABLE.build_batch(rows) if converter.complete_rows(rows, NOW, NOW) is not None else None


def convert_by_column(body, precision):
    (points,), rejections = parse_lines(body, precision, 100)
    assert rejections == group_unmapped_rows(points, TABLE) == []
    columns, errors = arrange_points(points, TABLE)
    assert errors == {}
    return validate_vector(columns, TABLE, ValidationRules(NOW, 0, NOW)).batch


def test_converted_lines_equal_those_of_the_vectorised_parser():
    cache, converter, converted_bodies = SeriesCache(AdjustableClock()), RowConverter(TABLE), []

    @settings(max_examples=1500)
    @given(st.lists(LINES, min_size=1, max_size=2), st.sampled_from(["ns", "s", "ms", "auto"]))
    def compare_parsers(lines, precision):
        body = "\n".join(lines).encode()
        if batch := convert_line_by_line(cache, converter, body, precision):
            assert are_identical(arrow_to_rows(batch), arrow_to_rows(convert_by_column(body, precision)))
            converted_bodies.append(body)

    compare_parsers()
    assert len(converted_bodies) > 100


@pytest.mark.parametrize("text", ["a\t", "a\r", "\t"])
def test_a_string_that_ends_its_line_keeps_trailing_whitespace(text):
    body, cache = f'm s="{text}"\r\n'.encode(), SeriesCache(AdjustableClock())
    assert convert_by_column(body, "ns")["s"].to_pylist() == [text]
    assert convert_line_by_line(cache, RowConverter(TABLE), body.rstrip(), "ns")["s"].to_pylist() == [text]


@pytest.mark.parametrize(
    "fields", ["v=-0", "v=-0,n=-0", "v=1.", "v=5i,n=5", f"n={2**63 - 1}i", "v=1e-5,n=7u", "n=007i"]
)
def test_numbers_that_json_would_read_differently_are_converted_exactly(fields):
    body = f"m {fields}".encode()
    batch = convert_line_by_line(SeriesCache(AdjustableClock()), RowConverter(TABLE), body, "ns")
    assert are_identical(arrow_to_rows(batch), arrow_to_rows(convert_by_column(body, "ns")))


@pytest.mark.parametrize("fields", ["v=\t1", "v=1\r,n=1i", "v=null", "v=1.5i", f"n={2**53 + 1}", f"v={2**53 + 1}i"])
def test_numbers_that_only_json_would_accept_are_declined(fields):
    body = f"m {fields}".encode()
    assert convert_line_by_line(SeriesCache(AdjustableClock()), RowConverter(TABLE), body, "ns") is None


@pytest.mark.parametrize(
    ("max_bytes", "expected_hosts"), [(10_000, ["abc", "", "", ""]), (1, ["abc", "bc", "bc", "ab"])]
)
def test_a_series_is_parsed_once_and_a_full_cache_is_emptied_later(max_bytes, expected_hosts, monkeypatch):
    monkeypatch.setattr(series_cache, "_MAX_CACHED_BYTES", max_bytes)
    cache, converter, parsed_hosts = SeriesCache(clock := AdjustableClock()), RowConverter(TABLE), []
    for _ in expected_hosts:
        with patch.object(line_syntax, "parse_masked_series", wraps=line_syntax.parse_masked_series) as parse:
            batch = convert_line_by_line(cache, converter, b"m,host=a v=1\nm,host=b v=2\nm,host=c v=3", "ns")
        assert batch["host"].to_pylist() == ["a", "b", "c"]
        parsed_hosts.append("".join(chr(call.args[0][-1]) for call in parse.call_args_list))
        clock.advance(400)
    assert parsed_hosts == expected_hosts
