"""Inserted values are returned unchanged."""

import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from types import MappingProxyType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.http.calls import call_api
from tests.validation.encodings import INSERTERS, are_identical, assert_query_result, to_json_value

COLUMNS = "id INTEGER PRIMARY KEY, n BIGINT, v REAL, b BOOLEAN, s VARCHAR(20), d DATE, t TIME, ts TIMESTAMP"
NAMES = ["id", "n", "v", "b", "s", "d", "t", "ts"]
NOON = datetime(2024, 2, 29, 12, 0, 0, 1, UTC)
EDGE_CASES = [
    (None, None, None, None, None, None, None),
    (2**63 - 1, 1.7976931348623157e308, True, "", date.max, time.max, datetime.max.replace(tzinfo=UTC)),
    (-(2**63), 5e-324, False, "NULL", date.min, time.min, datetime.min.replace(tzinfo=UTC)),
    (2**53 + 1, -0.0, True, "it's C:\\tmp\\", date(1969, 12, 31), time(1, 2, 3, 4), NOON),
    (0, 0.0, None, "Zürich 東京 🙂", date(2024, 2, 29), None, datetime(1969, 12, 31, 23, 59, 59, 999999, UTC)),
    (-1, 0.1, False, ' a\n"b";\t-- ? ', None, time(12), NOON),
]


def build_edge_case_rows(row_count):
    return [(index, *EDGE_CASES[index % len(EDGE_CASES)]) for index in range(row_count)]


@pytest.mark.parametrize("row_count", [len(EDGE_CASES), 200], ids=["small batch", "dictionary encoded"])
@pytest.mark.parametrize("input_format", INSERTERS)
def test_values_round_trip_in_every_format(shared_servlet, grid, create_table_and_producer, input_format, row_count):
    producer, table = create_table_and_producer(COLUMNS)
    sql, rows = f"SELECT {', '.join(NAMES)} FROM {table}", build_edge_case_rows(row_count)
    with grid.continuous(sql) as consumer:
        start_cursor = consumer.cursor
        assert INSERTERS[input_format](shared_servlet, producer, table, NAMES, rows) == []
        frame = call_api(shared_servlet, "POST", f"/v1/consumers/{consumer.id}/pop", {"cursor": start_cursor})
        assert are_identical([row.values() for row in frame.rows], [map(to_json_value, row) for row in rows])
        assert are_identical(consumer.pop(timeout=10), rows)
    for query_type in ("history", "latest"):
        assert_query_result(shared_servlet, grid, query_type, f"{sql} ORDER BY id", rows)


@pytest.mark.parametrize("kind", ["full", "history", "latest", "resilient", "stream"])
def test_single_row_inserts_round_trip_for_every_producer_kind(grid, create_table_and_producer, kind):
    producer, table = create_table_and_producer(COLUMNS, kind=kind)
    sql, rows = f"SELECT {', '.join(NAMES)} FROM {table}", build_edge_case_rows(len(EDGE_CASES))
    with grid.continuous(sql) as consumer:
        for row in rows:
            producer.insert(table, [row])
        assert are_identical([next(consumer) for _ in rows], rows)
    assert are_identical(grid.history(f"{sql} ORDER BY id"), rows if kind in ("full", "history") else [])
    assert are_identical(grid.latest(f"{sql} ORDER BY id"), rows if kind in ("full", "latest") else [])


def test_inserted_params_match_same_query_params(grid, create_table):
    table = create_table(COLUMNS)
    match_condition = " AND ".join(f"{name} IS NOT DISTINCT FROM ?" for name in NAMES)
    for row in build_edge_case_rows(len(EDGE_CASES)):
        assert list(grid.execute(f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)) == [(1,)]
        result = grid.history(f"SELECT {', '.join(NAMES)} FROM {table} WHERE {match_condition}", row)
        assert are_identical(result, [row])


def test_filter_preserves_values_of_sliced_batch(grid, create_table_and_producer):
    producer, table = create_table_and_producer(COLUMNS)
    rows = build_edge_case_rows(300)
    with grid.continuous(f"SELECT {', '.join(NAMES)} FROM {table} WHERE id >= 7") as consumer:
        producer.insert(table, pa.Table.from_pylist([dict(zip(NAMES, row, strict=True)) for row in rows]).slice(3))
        assert are_identical(consumer.pop(timeout=10), rows[7:])


@pytest.mark.parametrize(
    ("sql_type", "input_values", "expected_values"),
    [
        ("DOUBLE", [1, 2.5, 2**60, Decimal("0.1"), np.float32(0.5)], [1.0, 2.5, 2.0**60, 0.1, 0.5]),
        ("INT", [3.0, np.int16(4), Decimal("5.00"), np.uint64(6)], [3, 4, 5, 6]),
        ("BOOLEAN", [np.True_, False], [True, False]),
        ("CHAR(3)", ["a", "東京都", "a  "], ["a", "東京都", "a  "]),
        ("DATE", ["2024-02-29", None], [date(2024, 2, 29), None]),
        ("TIME", ["14:30", time(1)], [time(14, 30), time(1)]),
        ("TIMESTAMP", [pd.Timestamp(NOON), NOON.isoformat()], [NOON, NOON]),
        ("INT", pa.array([255, None], pa.uint8()), [255, None]),
        ("DOUBLE", pa.array([0.5], pa.float32()), [0.5]),
        ("DOUBLE", pa.array([Decimal("1.25")]), [1.25]),
        ("TEXT", pa.array(["a", None, "a"]).dictionary_encode(), ["a", None, "a"]),
        ("TEXT", pa.array(["a"], pa.string_view()), ["a"]),
        ("TEXT", pa.chunked_array([["a"], [], ["b"]], pa.large_string()), ["a", "b"]),
        ("TEXT", pa.nulls(2), [None, None]),
        ("DATE", pa.array([date(2024, 2, 29)], pa.date64()), [date(2024, 2, 29)]),
        ("TIME", pa.array([time(1, 2, 3)], pa.time32("s")), [time(1, 2, 3)]),
        ("TIMESTAMP", pa.array([NOON], pa.timestamp("ns", "Asia/Tokyo")), [NOON]),
    ],
)
def test_equivalent_representations_are_converted(
    grid, create_table_and_producer, sql_type, input_values, expected_values
):
    producer, table = create_table_and_producer(f"x {sql_type}")
    rows = [(value,) for value in input_values] if isinstance(input_values, list) else pa.table({"x": input_values})
    producer.insert(table, rows)
    assert are_identical(grid.history(f"SELECT x FROM {table}"), [(value,) for value in expected_values])


def test_data_frame_nan_is_null_and_index_is_column(grid, create_table_and_producer):
    producer, table = create_table_and_producer("host TEXT, n INTEGER, ts TIMESTAMP")
    frame = pd.DataFrame({"host": ["a", None], "n": [1, None], "ts": [NOON, None]})
    for input_frame in (frame, frame.set_index("host"), frame.astype(object), frame.set_index("host", drop=False)):
        producer.insert(table, input_frame)
    assert are_identical(grid.history(f"SELECT host, n, ts FROM {table}"), [("a", 1, NOON), (None, None, None)] * 4)


def test_insert_accepts_any_row_container(grid, create_table_and_producer):
    producer, table = create_table_and_producer("a DOUBLE, b DOUBLE")
    batch = pa.record_batch({"B": [2.0], "A": [1.0]})
    for rows in (
        (row for row in [[1, 2]]),
        np.array([[1.0, 2.0]]),
        [MappingProxyType({"a": 1, "b": 2})],
        batch,
        pa.RecordBatchReader.from_batches(batch.schema, [batch]),
        grid.execute("SELECT 1, 2"),
    ):
        producer.insert(table, rows)
    assert list(grid.history(f"SELECT a, b FROM {table}")) == [(1, 2)] * 6


def test_computed_values_outside_column_types_round_trip(shared_servlet, grid):
    sql = "SELECT 1 / 0 AS i, sum(n) AS s, INTERVAL 90 MINUTE AS p, list(n) AS l, 'a' || chr(0) AS z, 0.1 AS f"
    sql += " FROM (VALUES (9223372036854775807), (1)) AS t(n)"
    row = (float("inf"), 2**63, timedelta(minutes=90), [2**63 - 1, 1], "a\0", 0.1)
    assert are_identical(grid.execute(sql), [row])
    assert tuple(grid.execute(sql).to_arrow().to_pylist()[0].values()) == row
    (json_row,) = call_api(shared_servlet, "POST", "/v1/sql", {"sql": sql}).rows
    assert tuple(json_row.values()) == ("Infinity", 2**63, 5400.0, *row[3:])
    assert list(grid.execute("SELECT list(s) FROM (SELECT sum(2) AS s)")) == [([2],)]


def test_client_imports_no_heavy_modules_for_tuples(shared_servlet, create_table):
    program = f"""
import sys, rgma
grid = rgma.connect({shared_servlet.url!r}, token=sys.stdin.read())
with grid.producer() as producer, grid.continuous("SELECT * FROM " + sys.argv[1]) as consumer:
    producer.declare_table(sys.argv[1])
    producer.insert(sys.argv[1], [("a", 1.0), {{"host": "b"}}])
    assert len(consumer.pop()) == len(list(grid.latest("SELECT * FROM " + sys.argv[1]))) == 2
print(*{{"pyarrow", "duckdb", "flask", "numpy", "pandas", "sqlglot", "rgma_servlet"}} & set(sys.modules))
"""
    command = [sys.executable, "-c", program, create_table()]
    assert subprocess.check_output(command, input=shared_servlet.token, text=True) == "\n"
