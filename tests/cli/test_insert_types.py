"""The column types of --create, and the units of timestamps."""

import json
from datetime import UTC, datetime, time

import pyarrow as pa
import pytest

from rgma_cli.loader import source
from tests.cli.test_insert import encode_parquet

EXPECTED_TIME = datetime(2026, 3, 4, 10, 15, tzinfo=UTC)
EXPECTED_PRECISE_TIME = EXPECTED_TIME.replace(microsecond=123456)


def format_column(cells):
    return "v\tn\n" + "".join(f"{cell}\t1\n" for cell in cells)


@pytest.mark.parametrize(
    ("cells", "sql_type", "expected"),
    [
        (["9", "1.5E7", "80"], "DOUBLE", [9, 1.5e7, 80]),
        ([".5", "5.", "+1.5", "1e3"], "DOUBLE", [0.5, 5, 1.5, 1000]),
        (["+5", "-3"], "BIGINT", [5, -3]),
        (["9223372036854775807", "1"], "BIGINT", [2**63 - 1, 1]),
        (["1000000000000000", "0.5"], "DOUBLE", [1e15, 0.5]),
        (["9:30:00", "10:15:00.123456789"], "TIME", [time(9, 30), time(10, 15, 0, 123456)]),
        (["007", "1", "2"], "TEXT", ["007", "1", "2"]),
        (["a1f", "1e5", "bc0", "n/a"], "TEXT", ["a1f", "1e5", "bc0", "n/a"]),
        (["192.168.100.101"], "TEXT", ["192.168.100.101"]),
    ],
)
def test_create_infers_the_type(loader, cells, sql_type, expected):
    result = loader.load_file(format_column(cells))
    assert (result.types, [row.v for row in result.rows]) == (f"v:{sql_type} n:BIGINT", expected)


@pytest.mark.parametrize(
    ("cells", "line"),
    [
        (["9", "about 12", "80"], 3),
        (["MB", "9", "80"], 2),
        (["9.5", "1,234.5"], 3),
        (["1 234", "2 345"], 2),
        (["9", "18446744073709551617"], 3),
        (["2026-03-04", "never", "2026-03-05"], 3),
        (["4 Mar 2026 10:15", "n/a"], 3),
        (["true", "false", "unknown"], 4),
    ],
)
def test_an_outlier_is_reported_and_does_not_make_the_column_text(loader, cells, line):
    message = loader.get_error(format_column(cells))
    assert f"line {line}, column v: " in message
    assert cells[line - 2] in message
    assert "--type v=TEXT" in message
    assert [row.v for row in loader.load_file(format_column(cells), "--type", "v=TEXT").rows] == cells


def test_type_inference_uses_later_blocks(loader, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_SIZE", 16)
    assert "line 2, column v: 'pending'" in loader.get_error(format_column(["pending"] * 5 + ["12"] * 20))


@pytest.mark.parametrize(
    "content",
    [
        "v,n\n",
        "v,n\n,1\n",
        '"v","n"\n"","1"\n',
        '{"v": null, "n": 1}\n',
        encode_parquet(v=[None], n=[1]),
    ],
    ids=["header", "empty", "quoted", "jsonl", "parquet"],
)
def test_create_requires_the_type_of_a_column_without_values(loader, content):
    assert "--type v=TYPE" in loader.get_error(content)
    assert loader.load_file(content, "--type", "V=double", "--type", "n=INTEGER").types == "v:DOUBLE n:INTEGER"


def test_create_requires_type_for_numbers_mixed_with_timestamps(loader):
    assert "--type v=TYPE" in loader.get_error(format_column(["2026-03-04T10:15:00Z", "5", "2026-03-05T10:15:00Z"]))


def test_type_flag(loader, run_command):
    flags = "--rename", "a=host", "--type", "host=varchar(8)", "--set", "cores=8", "--set", "region=NA"
    assert loader.load_file("a\n1\n", *flags)[:2] == ("cores:BIGINT region:TEXT host:VARCHAR(8)", [(8, "NA", "1")])
    assert "--type names b" in loader.get_error("a\n1\n", "--type", "b=TEXT")
    assert "COLUMN=TYPE" in run_command("insert", "t", "-", "--create", "--type", "a=TEXT, b TEXT", code=2).stderr


@pytest.mark.parametrize("marker", ["n/a", "unknown"])
@pytest.mark.parametrize(("value", "sql_type"), [(12.5, "DOUBLE"), (True, "BOOLEAN")])
def test_a_json_string_among_typed_values_is_reported(loader, marker, value, sql_type):
    content = "\n".join(json.dumps({"load": load}) for load in (marker, marker, value))
    message = loader.get_error(content)
    assert f"line 1, column load: '{marker}'" in message
    assert f"--null '{marker}'" in message
    assert loader.load_file(content, "--null", marker)[:2] == (f"load:{sql_type}", [(None,), (None,), (value,)])


def test_a_quoted_null_marker_is_null_unless_the_column_is_text(loader):
    rows = loader.load_file('"a","v"\n"NA","NA"\n"x","2"\n', "--null", "NA").rows
    assert rows == [("NA", None), ("x", 2)]


TIMESTAMPS = {
    "1772619300": EXPECTED_TIME,
    "1772619300000": EXPECTED_TIME,
    "1772619300123.456": EXPECTED_PRECISE_TIME,
    "1772619300123456": EXPECTED_PRECISE_TIME,
    "1772619300000000000": EXPECTED_TIME,
    "1772619300123456789": EXPECTED_PRECISE_TIME,
    "1772619300.123456789": EXPECTED_PRECISE_TIME,
    "2026-03-04T10:15:00.123456789Z": EXPECTED_PRECISE_TIME,
    "2026-03-04 10:15:00.1234569": EXPECTED_PRECISE_TIME,
    "946684800000": datetime(2000, 1, 1, tzinfo=UTC),
    "253402300799": datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),
}


@pytest.mark.parametrize("cells", [*([cell] for cell in TIMESTAMPS), list(TIMESTAMPS), list(TIMESTAMPS)[:2]], ids=str)
def test_timestamp_units_in_cells(loader, cells):
    rows = loader.load_file(format_column([*cells, ""]), schema="v TIMESTAMP, n BIGINT").rows
    assert [row.v for row in rows] == [*map(TIMESTAMPS.get, cells), None]


@pytest.mark.parametrize(
    "content",
    [
        '{"v": 1772619300123456789}',
        '{"v": 1772619300123.456}',
        '[{"v": "2026-03-04T10:15:00.123456789Z"}, {"v": 1772619300123456}]',
        encode_parquet(v=[1772619300123456789]),
        encode_parquet(v=[1772619300123456.0]),
        encode_parquet(v=pa.array([1772619300123456789], pa.timestamp("ns"))),
    ],
    ids=["json-integer", "json-float", "json-mixed", "parquet-integer", "parquet-float", "parquet-timestamp"],
)
def test_timestamp_units_in_typed_formats(loader, content):
    assert set(loader.load_file(content, schema="v TIMESTAMP").rows) == {(EXPECTED_PRECISE_TIME,)}
