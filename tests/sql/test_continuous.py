"""Continuous queries, history queries and plain DuckDB return the same rows."""

import random
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rgma
from rgma_servlet.sql import selection
from rgma_servlet.sql.ddl_parser import parse_ddl
from tests.harness.load import expect_error

COLUMNS = "id BIGINT PRIMARY KEY, n BIGINT, m BIGINT, v DOUBLE, s TEXT, b BOOLEAN, d DATE"
NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
VALUES = [
    [None, 0, 1, -1, 7, 2**53 + 1, 2**63 - 1, -(2**63)],
    [None, 0, 1, 2, -3, 7],
    [None, 0.0, -0.0, 0.1, 1.5, -7.0, 2.0**53, 1e308],
    [None, "", "a", "A", "ab", "a%", "a\\b", "a\nb", "é", "東京", "a.b", "7"],
    [None, True, False],
    [None, date(2024, 3, 1), date(2024, 3, 2)],
]
_generator = random.Random(7)
ROWS = [(index, *map(_generator.choice, VALUES), NOON) for index in range(150)]


def build_sql_strategy(pattern, *operands):
    return st.builds(
        pattern.format,
        *(st.sampled_from(operand.split()) if isinstance(operand, str) else operand for operand in operands),
    )


COMPARISON_OPERATORS = "= <> < <= > >="
CONSTANTS = build_sql_strategy("{}", "0 1 -1 2 7 1.5 0.1 1e0 -0.0 9007199254740993 9223372036854775807 NULL")
NUMBERS = st.recursive(
    build_sql_strategy("{}", "n m m v v") | CONSTANTS,
    lambda children: (
        build_sql_strategy("({} {} {})", children, "+ - * / %", children) | build_sql_strategy("-({})", children)
    ),
    max_leaves=3,
)
TEXTS = "'' 'a' 'A' 'ab' 'é' 'a%' '%b' '_' 'a_b' '%' '__' 'a\\b' 'a\\%' 'a.%' '%京' NULL"
OPTIONAL_NOT = st.sampled_from(["", "NOT"])
CONDITIONS = st.recursive(
    st.one_of(
        build_sql_strategy("{} {} {}", NUMBERS, COMPARISON_OPERATORS, NUMBERS),
        build_sql_strategy("{} {} {}", "n m v", COMPARISON_OPERATORS, CONSTANTS),
        build_sql_strategy("{} {} IN ({}, {})", "n m v", OPTIONAL_NOT, CONSTANTS, CONSTANTS),
        build_sql_strategy("{} {} BETWEEN {} AND {}", "n m v", OPTIONAL_NOT, NUMBERS, NUMBERS),
        build_sql_strategy("{} IS {} NULL", NUMBERS | build_sql_strategy("{}", "s b d"), OPTIONAL_NOT),
        build_sql_strategy("s {} {}", COMPARISON_OPERATORS, TEXTS),
        build_sql_strategy("s {} LIKE {}", OPTIONAL_NOT, TEXTS),
        build_sql_strategy("s {} IN ({}, {})", OPTIONAL_NOT, TEXTS, TEXTS),
        build_sql_strategy(
            "{} {} '2024-03-01{}'", "d RgmaTimestamp", COMPARISON_OPERATORS, st.sampled_from(["", " 12:00:00"])
        ),
        build_sql_strategy("b {} {}", "= <> IS", "TRUE FALSE NULL"),
    ),
    lambda children: (
        build_sql_strategy("{} {} {}", children, "AND OR", children)
        | build_sql_strategy("NOT ({})", children)
        | build_sql_strategy("NOT {}", children)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module", autouse=True)
def _edge_cases_table(create_mirrored_table):
    create_mirrored_table("edge_cases", COLUMNS, ROWS)


def run_continuous_query(grid, sql):
    with grid.continuous(sql, since=3600) as consumer:
        return consumer.pop(timeout=0)


def to_exact_reprs(rows):
    return [repr([float(value) if isinstance(value, Decimal) else value for value in row]) for row in rows]


def assert_matches_reference(grid, reference, sql):
    """Compare both query types with DuckDB. Either may raise: the plan decides if a failing subexpression runs."""
    try:
        expected = to_exact_reprs(reference.sql(sql).fetchall())
    except duckdb.OutOfRangeException, duckdb.ConversionException, duckdb.InvalidInputException:
        return
    try:
        assert to_exact_reprs(grid.history(sql)) == expected
        with grid.continuous(sql, since=3600) as consumer:
            rows = consumer.pop(timeout=0) + consumer.pop(timeout=0)
        assert to_exact_reprs(rows) == expected
    except rgma.PermanentError as error:
        assert error.code == "evaluation_failed"


@settings(max_examples=150)
@given(condition=CONDITIONS)
def test_random_conditions_match_duckdb(module_grid, reference_database, condition):
    assert_matches_reference(module_grid, reference_database, f"SELECT id FROM edge_cases WHERE {condition}")


@settings(max_examples=100)
@given(expression=NUMBERS | CONDITIONS)
def test_random_projections_match_duckdb(module_grid, reference_database, expression):
    sql = f"SELECT id, {expression} FROM edge_cases WHERE n BETWEEN -1 AND 9007199254740993"
    assert_matches_reference(module_grid, reference_database, sql)


@pytest.mark.parametrize(
    "condition",
    ["m NOT IN (1, 2)", "NULL NOT IN (1, 2)", "m / m > 4", "0 / 0 > 4", "n > 1.5", "9223372036854775807 > 1.5"],
)
def test_conditions_match_duckdb_where_arrow_semantics_differ(grid, reference_database, condition):
    sql = f"SELECT id FROM edge_cases WHERE {condition}"
    assert run_continuous_query(grid, sql) == list(grid.history(sql)) == reference_database.sql(sql).fetchall()


def test_tuple_excluded_by_one_conjunct_causes_no_error_in_another(grid):
    sql = "SELECT id FROM edge_cases WHERE n BETWEEN n + n AND n AND n = 0"
    assert run_continuous_query(grid, sql) == list(grid.history(sql)) == [(row[0],) for row in ROWS if row[1] == 0]


@pytest.mark.parametrize(
    "select_list", ["e.*", "v + 1, upper(e.S), id AS Key, id, id", "*, rgmatupleid", "1, 'a', (v)"]
)
def test_columns_are_named_as_in_history(grid, select_list):
    sql = f"SELECT {select_list} FROM edge_cases AS e WHERE e.id = 3"
    for start_options in ({"since": 3600}, {"snapshot": True}):
        with grid.continuous(sql, **start_options) as consumer:
            assert (consumer.pop(timeout=10), consumer.columns) == (list(grid.history(sql)), grid.history(sql).columns)


@pytest.mark.parametrize("sql", ["SELECT n FROM {} WHERE n * n > 0", "SELECT n * 2 - n FROM {}"])
def test_evaluation_error_stops_only_that_consumer_at_failing_tuple(grid, create_table, sql):
    table = create_table("n BIGINT")
    with (
        grid.continuous(sql := sql.format(table)) as failing_consumer,
        grid.continuous(f"SELECT n FROM {table}") as other_consumer,
    ):
        grid.execute(f"INSERT INTO {table} VALUES (1), (2), ({2**62}), (4)")
        assert failing_consumer.pop(timeout=10) == [(1,), (2,)]
        with pytest.raises(rgma.PermanentError, match=f"n={2**62}.*Overflow") as exc_info:
            failing_consumer.pop(timeout=10)
        assert len(other_consumer.pop(timeout=10)) == 4
        assert grid.history(f"SELECT RgmaTupleId FROM {table}")[2][0] in str(exc_info.value)
        assert grid.continuous(sql, cursor=exc_info.value.cursor).pop(timeout=10) == [(4,)]
    with pytest.raises(rgma.PermanentError, match="Overflow"):
        grid.history(sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) FROM edge_cases",
        "SELECT s FROM edge_cases GROUP BY s",
        "SELECT DISTINCT s FROM edge_cases",
        "SELECT * FROM edge_cases ORDER BY id",
        "SELECT * FROM edge_cases LIMIT 1",
        "SELECT * FROM edge_cases a, edge_cases b",
        "SELECT * FROM (SELECT * FROM edge_cases)",
        "SELECT id FROM edge_cases UNION SELECT 1",
        "SELECT lag(v) OVER () FROM edge_cases",
        "SELECT unnest([1, 2]) FROM edge_cases",
        "SELECT * FROM edge_cases WHERE id IN (SELECT 1)",
        "SELECT * FROM edge_cases WHERE RgmaTimestamp > now()",
        "SELECT * FROM edge_cases WHERE random() > 0.5",
        "SELECT 1",
    ],
)
def test_non_row_local_queries_are_rejected(grid, sql):
    with pytest.raises(rgma.PermanentError) as exc_info:
        grid.continuous(sql)
    assert exc_info.value.code == "unsupported_sql"


def test_common_queries_run_without_duckdb_fallback(monkeypatch):
    table = parse_ddl(f"CREATE TABLE t ({COLUMNS})").table
    tuples = pa.RecordBatch.from_pylist([{"id": 1, "n": 2, "m": 3, "v": 0.5, "s": "a"}], table.schema)
    conditions = {
        "v > 4 AND s = 'RAL' OR NOT b": [],
        "s IN ('a', 'b') AND n NOT IN (1, -2) AND v BETWEEN 0.1 AND 1e3": [],
        "s LIKE 'wn%' OR s NOT LIKE '%.uk' OR s IS NOT NULL OR b = TRUE": [],
        "v / n * 100 >= 90.5 AND n % 2 = 0 AND -v < n - m": [],
        "RgmaTimestamp > '2024-01-01' AND d = DATE '2024-01-01'": [],
        "s = ? AND v > ? AND n <> ? AND RgmaTimestamp < ? AND s IN ?": ["a", 0.5, -1, NOON, ["a", "b"]],
    }
    with closing(selection.SelectionCompiler(64 << 20)) as selection_compiler:
        queries = [
            selection_compiler.compile_continuous_query(
                f"SELECT *, v * 2, n / m FROM t WHERE {condition}", params, lambda _: table
            )
            for condition, params in conditions.items()
        ]
        monkeypatch.delattr(selection, "_run_on_batch")
        for query in queries:
            assert len(query.condition.evaluate(tuples)) == len(query.projection.apply(tuples)) == 1


def test_text_in_double_quotes_gets_a_hint(load_table):
    with expect_error("unknown_column", "text goes in single quotes"):
        load_table.open_consumer('host IN ("wn1", "wn2")')
