"""Invalid input is rejected with its row and column, and nothing is stored."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

import rgma
from tests.validation.encodings import UNTYPED_INSERTERS

COLUMNS = "host TEXT PRIMARY KEY, n INTEGER, v DOUBLE, b BOOLEAN, s VARCHAR(3), d DATE, t TIME, ts TIMESTAMP"
# Cases that every input format can express: column, valid value, invalid value, expected reason.
INVALID_VALUE_CASES = [
    ("v", 1.0, "high", "'high' is not a number"),
    ("v", 1.0, "1.5", "is not a number"),
    ("v", 1.0, True, "is not a number"),
    ("v", 1.0, 2**53 + 1, "would be rounded"),
    ("n", 1, 2**63, "does not fit in 64 bits"),
    ("n", 1, 1.5, "1.5 is not an integer"),
    ("n", 1, True, "True is not an integer"),
    ("n", 1, 2.0**53, "is not an integer"),
    ("b", True, 1, "is not true or false"),
    ("s", "abc", "abcdef", "longer than VARCHAR(3)"),
    ("s", "abc", 1, "is not text"),
    ("s", "abc", "a\0", "NUL"),
    ("d", "2024-02-29", "2024-02-30", "must be in range 1..29"),
    ("d", "2024-02-29", "2024-02-29 10:00", "is not an ISO 8601 date"),
    ("t", "00:00", "24:00:00", "would be stored as 00:00"),
    ("t", "10:00", "10:00+01:00", "without a zone"),
    ("t", "10:00", "10:00:00.0000001", "finer than a microsecond"),
    ("ts", "2024-02-29T10:00:00Z", "2024-02-29T10:00:00.0000001Z", "finer than a microsecond"),
    ("ts", "2024-02-29", "1701011200", "epoch seconds as a number"),
    ("ts", 1701011200, 1701011200000, "outside the years 1 to 9999"),
    ("ts", 1701011200.5, 1e300, "outside the years 1 to 9999"),
    ("RgmaTimestamp", "2024-02-29", "2099-01-01", "ahead of the servlet's clock"),
    ("RgmaTimestamp", 1701011200, 1701011200000, "epoch seconds"),
]


def capture_error(insert, *arguments, **options):
    with pytest.raises(rgma.PermanentError) as exc_info:
        insert(*arguments, **options)
    return exc_info.value


def test_invalid_value_in_large_vector_is_rejected(create_table_and_producer):
    producer, table = create_table_and_producer(COLUMNS)
    for column, valid_value, invalid_value, expected_reason in INVALID_VALUE_CASES:
        rows = [("before", valid_value)] * 200 + [("bad", invalid_value)]
        error = capture_error(producer.insert, table, rows, columns=["host", column])
        assert (error.row, error.column) == (200, column) and expected_reason in error.reason


@pytest.mark.parametrize("input_format", UNTYPED_INSERTERS)
def test_invalid_value_is_rejected_or_skipped(shared_servlet, grid, create_table_and_producer, input_format):
    producer, table = create_table_and_producer(COLUMNS)
    for column, valid_value, invalid_value, expected_reason in INVALID_VALUE_CASES:
        rows = [("before", valid_value), ("bad", invalid_value), ("after", valid_value)]
        arguments = shared_servlet, producer, table, ["host", column], rows
        error = capture_error(UNTYPED_INSERTERS[input_format], *arguments)
        assert (error.row, error.column) == (1, column)
        assert str(error).startswith(f"row 1, column {column}: ") and expected_reason in error.reason
        (skipped,) = UNTYPED_INSERTERS[input_format](*arguments, on_error="skip")
        assert (skipped.row, skipped.column, skipped.code) == (1, column, error.code)
    assert list(grid.history(f"SELECT host FROM {table}")) == [("before",), ("after",)] * len(INVALID_VALUE_CASES)


@pytest.mark.parametrize("kind", ["full", "history", "latest", "resilient", "stream"])
def test_every_kind_checks_types_even_without_tuple_checking(grid, create_table_and_producer, kind):
    producer, table = create_table_and_producer(COLUMNS, kind=kind, tuple_checking=False)
    with grid.continuous(f"SELECT host FROM {table}") as consumer:
        for column, valid_value, invalid_value, expected_reason in INVALID_VALUE_CASES:
            rows = [("a", valid_value), ("b", invalid_value)]
            assert expected_reason in capture_error(producer.insert, table, rows, columns=["host", column]).reason
        assert capture_error(producer.insert, table, [{"host": "a", "missing": 1}]).column == "missing"
        assert capture_error(producer.insert_sql, f"INSERT INTO {table} (host) VALUES ('a') etc").code == "bad_sql"
        producer.insert(table, [{"host": "next"}])
        assert consumer.pop(timeout=10) == [("next",)]


def test_unconvertible_python_values_are_rejected(grid, create_table_and_producer):
    producer, table = create_table_and_producer(COLUMNS)
    for column, invalid_value in [
        *[("v", value) for value in (float("nan"), float("-inf"), 10**400, 1j, timedelta(1), [1.0], pd.NA)],
        *[("v", Decimal(text)) for text in ("NaN", "sNaN", "1e999", "0.1234567890123456789012")],
        *[("n", value) for value in (-(2**63) - 1, 10**5000, Decimal("1.5"), Decimal("1e999999"), object())],
        *[("s", value) for value in (b"abc", "\ud800", {"a": 1}, date.min, pd.Timestamp(0, tz=UTC))],
        *[("ts", value) for value in (datetime(2024, 1, 1), date.max, pd.NaT, pd.Timestamp(1, tz=UTC), True)],
        ("ts", float("nan")),
        ("d", datetime.now(UTC)),
        ("t", time(1, tzinfo=UTC)),
    ]:
        for rows in ([("a", invalid_value)], [("a", None), ("b", invalid_value)]):
            error = capture_error(producer.insert, table, rows, columns=["host", column])
            assert (error.code, error.row, error.column) == ("bad_value", len(rows) - 1, column)
            assert len(str(error).encode()) < 200
    assert not grid.history(f"SELECT * FROM {table}")


def test_arrow_values_are_not_cast_silently(grid, create_table_and_producer):
    producer, table = create_table_and_producer(COLUMNS)
    for column, values in [
        ("n", pa.array([1.0, 1.5])),
        ("n", pa.array([1, 2**63], pa.uint64())),
        ("n", pa.array([None, True])),
        ("n", pa.array([None, "1"])),
        ("v", pa.array([1, 2**53 + 1])),
        ("v", pa.array([1.0, float("nan")])),
        ("v", pa.array([None, [1.0]])),
        ("s", pa.array([None, b"a"])),
        ("s", pa.array(["a", "abcd"]).dictionary_encode()),
        ("d", pa.array([0, 2**31 - 1], pa.date32())),
        ("d", pa.array([None, 0], pa.timestamp("s", "UTC"))),
        ("t", pa.array([1000, 1001], pa.time64("ns"))),
        ("ts", pa.array([1000, 1001], pa.timestamp("ns", "UTC"))),
        ("ts", pa.array([None, 0], pa.timestamp("us"))),
        ("ts", pa.array([0, 2**62], pa.timestamp("us", "UTC"))),
        ("RgmaTimestamp", pa.array([0, 2**62], pa.timestamp("us", "UTC"))),
    ]:
        error = capture_error(producer.insert, table, pa.table({"host": ["a", "b"], column: values}))
        assert (error.code, error.row, error.column) == ("bad_value", 1, column), values
    assert not grid.history(f"SELECT * FROM {table}")


def test_object_data_frame_is_validated_per_value(create_table_and_producer):
    producer, table = create_table_and_producer()
    for invalid_value in ("high", True):
        frame = pd.DataFrame({"host": ["a", "b", "c"], "v": [1.0, invalid_value, 3.0]})
        (skipped,) = producer.insert(table, frame, on_error="skip")
        assert (skipped.row, skipped.column, skipped.values) == (1, "v", ("b", invalid_value))


def test_malformed_rows_are_rejected(grid, create_table_and_producer):
    producer, table = create_table_and_producer()
    invalid_cases = [
        (("a",), "bad_row", None),
        (("a", 1.0, 2.0), "bad_row", None),
        ((), "bad_row", None),
        ("ab", "bad_row", None),
        (None, "bad_row", None),
        ((None, 1.0), "missing_value", "host"),
        ({"v": 1.0}, "missing_value", "host"),
        ({"host": "a", "hots": 1}, "unknown_column", "hots"),
        ({"host": "a", "HOST": "b"}, "bad_row", "host"),
        ({"host": "a", "RgmaInsertTime": 0}, "bad_row", "RgmaInsertTime"),
    ]
    for row, code, column in invalid_cases:
        for rows in ([row], [("good", 1.0), row, ("later", "bad")]):
            error = capture_error(producer.insert, table, rows)
            assert (error.code, error.row, error.column) == (code, rows.index(row), column)
    skipped = producer.insert(table, [*(row for row, _, _ in invalid_cases), ("good", 1.0)], on_error="skip")
    assert [(rejected_row.values, rejected_row.code, rejected_row.column) for rejected_row in skipped] == invalid_cases
    assert list(grid.history(f"SELECT host FROM {table}")) == [("good",)]


def test_error_reports_first_invalid_row_regardless_of_column(create_table_and_producer):
    producer, table = create_table_and_producer("a INT, b INT")
    error = capture_error(producer.insert, table, [(1, 1), (1, "x"), ("x", 1)])
    assert (error.row, error.column) == (1, "b")


def test_invalid_insert_arguments_are_rejected(create_table_and_producer):
    producer, table = create_table_and_producer()
    for rows in ({"host": "a"}, "a", None, 1, pd.Series([1]), pa.chunked_array([[1]])):
        assert capture_error(producer.insert, table, rows).code == "bad_request"
    assert capture_error(producer.insert, table, [("a",)], columns="host").code == "bad_request"
    assert capture_error(producer.insert, table, pa.table({"a": [1]}), columns=["host", "v"]).code == "bad_request"
    assert capture_error(producer.insert, table, [("a", 1)], on_error="ignore").code == "bad_request"
    assert capture_error(producer.insert, table, pa.table({"host": pa.nulls(1 << 27)})).code == "too_large"


def test_empty_vectors_are_accepted(grid, create_table_and_producer):
    producer, table = create_table_and_producer(predicate="v > 0")
    for rows in ([], iter(()), pa.table({"host": pa.array([], pa.string())}), pd.DataFrame(columns=["host", "v"])):
        assert producer.insert(table, rows) == []
    assert producer.insert_sql([]) == []
    assert len(producer.insert(table, [(None, 1.0)], on_error="skip")) == 1
    result = grid.history(f"SELECT * FROM {table}")
    assert (list(result), result.to_arrow().column_names) == ([], ["host", "v", "RgmaTimestamp"])


def test_sql_rows_are_numbered_across_statements_and_tables(grid, create_table_and_producer, create_table):
    (producer, first_table), second_table = create_table_and_producer(), create_table()
    producer.declare_table(second_table)
    statements = [
        f"insert into {first_table} values ('a', -1e1), ('b', +.5); -- two",
        f"INSERT /* one */ INTO \"{second_table}\" (V, \"host\") VALUES (1, 'c'), ('x', 'd')",
        f"INSERT INTO {first_table} VALUES ('e', 1 + 1)",
        f"INSERT INTO {first_table} VALUES ('f', NULL)",
    ]
    error = capture_error(producer.insert_sql, statements[:2])
    assert (error.row, error.column) == (3, "v")
    skipped = producer.insert_sql(statements, on_error="skip")
    assert [(rejected_row.row, rejected_row.code) for rejected_row in skipped] == [(3, "bad_value"), (4, "bad_sql")]
    assert list(grid.history(f"SELECT host, v FROM {first_table}")) == [("a", -10), ("b", 0.5), ("f", None)]
    assert list(grid.history(f"SELECT host, v FROM {second_table}")) == [("c", 1)]


@pytest.mark.parametrize("tuple_checking", [True, False])
def test_tuple_checking_enforces_declared_predicate(grid, create_table_and_producer, tuple_checking):
    producer, table = create_table_and_producer(predicate="v > 0", tuple_checking=tuple_checking)
    skipped = producer.insert(table, [("a", 1.0), ("b", -1.0), ("c", None)], on_error="skip")
    assert [(rejected_row.row, rejected_row.column, rejected_row.code) for rejected_row in skipped] == [
        (n, "v", "outside_predicate") for n in (1, 2)
    ] * tuple_checking
    assert len(grid.history(f"SELECT * FROM {table}")) == (1 if tuple_checking else 3)


def test_predicate_evaluation_error_rejects_only_failing_rows(grid, create_table_and_producer):
    producer, table = create_table_and_producer("n INTEGER", predicate="n * n > 1")
    rows = [(2,), (1,), (2**62,), (3,), (2**61,)]
    assert capture_error(producer.insert, table, rows).row == 1
    assert capture_error(producer.insert, table, rows[2:]).code == "evaluation_failed"
    assert [rejected_row.row for rejected_row in producer.insert(table, rows, on_error="skip")] == [1, 2, 4]
    assert list(grid.history(f"SELECT n FROM {table}")) == [(2,), (3,)]


def test_conversion_error_takes_precedence_over_predicate(create_table_and_producer):
    producer, table = create_table_and_producer("ts TIMESTAMP", predicate="ts < '2030-01-01'")
    assert capture_error(producer.insert, table, [(1701011200000,)]).code == "bad_value"
