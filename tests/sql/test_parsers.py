"""For any input, a parser returns a result or raises a permanent error."""

import random
import re
from contextlib import closing, suppress

import pytest

from rgma import PermanentError, durations
from rgma_servlet.sql import insert_parser
from rgma_servlet.sql.ddl_parser import parse_ddl
from rgma_servlet.sql.insert_parser import parse_inserts
from rgma_servlet.sql.query_compiler import compile_query
from rgma_servlet.sql.scanner import split_statements
from rgma_servlet.sql.selection import SelectionCompiler
from rgma_servlet.validation.values import ConversionError, convert_timestamp
from rgma_servlet.validation.vectors import RowPayload

TABLE = parse_ddl("CREATE TABLE t (a TEXT PRIMARY KEY, b DOUBLE)").table
STATEMENTS = [
    "CREATE TABLE IF NOT EXISTS t (a VARCHAR(3) NOT NULL, b INT, PRIMARY KEY (a)) WITH (latest_retention = '1h')",
    "ALTER TABLE t ADD COLUMN IF NOT EXISTS c DOUBLE PRECISION;",
    "ALTER TABLE t SET (history_retention = 7d, latest_retention = NULL)",
    "INSERT INTO t (a, \"b\") VALUES ('it''s', -1.5e3), (?, TIMESTAMP '2024-01-01'), (NULL, .5) -- end",
]
QUERIES = [
    "SELECT t.*, b + 1 AS c, CAST(b AS INT), substr(a, 1) FROM t WHERE a IN (?, 'x') AND b NOT BETWEEN 1 AND 2",
    "WITH c AS (SELECT a FROM t) SELECT a, sum(b) OVER (ORDER BY a) FROM c JOIN t USING (a) UNION (SELECT ?, 1)",
    "SELECT CASE WHEN a LIKE ? THEN INTERVAL 1 DAY END, extract(day FROM RgmaTimestamp), trim(a) FROM t",
]
EDGE_CASE_TOKENS = [
    *"'\"(),;.?-*$[]\\\0²٣\ud800",
    "--",
    "/*",
    "1e",
    "1_0",
    "9" * 5000,
    "''",
    '""',
    "AS",
    "NULL",
    "FROM",
]


def generate_mutations(texts, count):
    generator = random.Random(3)
    for _ in range(count):
        words = re.findall(r"\w+|\W", generator.choice(texts))
        for _ in range(generator.randint(1, 3)):
            index = generator.randrange(len(words) + 1)
            words[index : index + generator.randint(0, 3)] = generator.choices(
                words + EDGE_CASE_TOKENS, k=generator.randint(0, 2)
            )
        yield "".join(words[: generator.choice([None, None, generator.randrange(60)])])


def run_all_parsers(text):
    for parse in (
        parse_ddl,
        split_statements,
        durations.to_seconds,
        lambda sql: parse_inserts([sql], [1]),
        lambda sql: parse_inserts([STATEMENTS[-1], sql, sql], [1, 2, 3], skip_bad_rows=True),
    ):
        with suppress(PermanentError):
            parse(text)
    with suppress(ConversionError):
        convert_timestamp(text)


def test_mutated_statements_raise_only_permanent_errors():
    for text in generate_mutations(STATEMENTS, 4000):
        run_all_parsers(text)


def parse_rows_or_error(parse, statements):
    try:
        tables, _ = parse(statements, (), False)
    except PermanentError as error:
        return str(error)
    rows = [(table, payload.apply_function(_to_rows), list(row_numbers)) for table, payload, row_numbers in tables]
    return repr(rows)  # repr distinguishes 1 from 1.0 and True, and 0.0 from -0.0.


def _to_rows(payload):
    if isinstance(payload, RowPayload):
        return payload.rows
    rows = map(list, zip(*payload.values, strict=True))
    return [dict(zip(payload.names, row, strict=True)) if payload.names else row for row in rows]


def test_bulk_insert_parser_matches_general_parser():
    simple_statements = [
        "INSERT INTO t VALUES ('it''s), (', -1.5e3, true), (NULL, -0.0, 0) , ('', 999999999999999999, False) ; ",
        "insert into t(a, \"b\") values(-12, 'Zürich'),(0.1234567890123456789012,null)",
        "INSERT INTO t VALUES (-0, 1e999, 007), (9223372036854775808, 1., +1)",
        "INSERT INTO t VALUES (1E-7)",
    ]
    bulk_parse_count = 0
    for text in generate_mutations(simple_statements, 6000):
        for statements in ([text], [text, text], [simple_statements[0], text], [text, simple_statements[1]]):
            expected = parse_rows_or_error(insert_parser._parse_individually, statements)
            assert parse_rows_or_error(parse_inserts, statements) == expected
            bulk_parse_count += insert_parser._try_parse_bulk(statements) is not None
    assert bulk_parse_count > 500


def test_mutated_queries_raise_only_permanent_errors():
    with closing(SelectionCompiler(64 << 20)) as selection_compiler:
        for text in generate_mutations(QUERIES, 1000):
            params = [["x"] if len(text) % 3 == 0 else "x"] * text.count("?")
            with suppress(PermanentError):
                compile_query(text, params, lambda _: TABLE)
            with suppress(PermanentError):
                selection_compiler.compile_continuous_query(text, params, lambda _: TABLE)
            with suppress(PermanentError):
                selection_compiler.compile_cleanup(text.partition("WHERE")[2].replace("?", "1"), TABLE, 0)


@pytest.mark.parametrize("token", ["1", " ", "'", "'' ", '"', "/*", "-", "1.", ".0", "(", "\n"])
def test_repeated_tokens_parse_in_linear_time(token):
    """A quadratic parser would exceed the test timeout."""
    run_all_parsers(f"1{token * 100_000}!")
    run_all_parsers(f"INSERT INTO t VALUES ({token * 100_000}")


def test_a_long_list_of_columns_takes_linear_time():
    with pytest.raises(PermanentError, match="column c7: this column is given twice"):
        parse_inserts([f"INSERT INTO t ({', '.join(f'c{n}' for n in range(150_000))}, c7) VALUES (1)"])


def test_script_is_split_at_semicolons_outside_quotes_and_comments():
    assert split_statements("a ';' \";\"; /* ; */ ; b -- ;\n;") == ["a ';' \";\"", "b -- ;"]
