"""The Python tests of a simple condition agree with DuckDB."""

from contextlib import closing
from itertools import product

import pytest

from rgma_servlet.model.tables import Column, Table
from rgma_servlet.sql.selection import SelectionCompiler

TABLE = Table("t", (Column("Host", "TEXT"), Column("n", "BIGINT"), Column("v", "DOUBLE"), Column("d", "DATE")), (), 4)
HOSTS = ["a", "A", "a ", "b", "1", "é", None]
INTEGERS = [-(2**63), -2, -1, 0, 1, 2, 2**63 - 1, None]
DOUBLES = [-1e300, -1.0, -0.0, 0.9999999999999999, 1.0, 1.0000000000000002, None]
ROWS = [(*values, None, 0) for values in product(HOSTS, INTEGERS, DOUBLES)]
COMPARISONS = [" ".join(terms) for terms in product("nv", ["=", "<>", "<", "<=", ">", ">="], ["-1", "0", "1"])]


@pytest.fixture(scope="module")
def compiler():
    with closing(SelectionCompiler(64 << 20)) as compiler:
        yield compiler


@pytest.mark.parametrize(
    "text", ["host = 'a'", "'é' = HOST", "n > 0 AND (host IN ('a', '1') AND ((v < 1) AND n < 2))", *COMPARISONS]
)
def test_value_tests_select_the_same_rows_as_duckdb(compiler, text):
    tests = compiler.compile_predicate(text, TABLE).value_tests
    batch = TABLE.build_batch(ROWS)
    with compiler.scratch_connection.cursor() as connection:
        connection.register("t", batch)
        expected = [is_true for (is_true,) in connection.sql(f"SELECT ({text}) IS TRUE FROM t").fetchall()]
    columns = {name.lower(): values for name, values in batch.to_pydict().items()}
    results = [[value is not None and test(value) for value in columns[name.lower()]] for name, test in tests]
    assert list(map(all, zip(*results, strict=True))) == expected


@pytest.mark.parametrize(
    "text",
    [
        "host NOT IN ('a')",
        "host IN ('a', NULL)",
        "host = 'a' OR n = 1",
        "host = 'a' AND n = v",
        "n = '1'",
        "n > 0 AND (host = 'a' AND v > 0.1)",
        "v > 0.1",
        "v = 9007199254740993",
        "d = '2027-01-01'",
    ],
)
def test_other_conditions_have_no_value_tests(compiler, text):
    assert compiler.compile_predicate(text, TABLE).value_tests is None
