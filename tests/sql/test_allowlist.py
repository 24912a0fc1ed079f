"""User SQL cannot access files, URLs, settings or internal tables."""

import duckdb
import pytest

import rgma
from rgma_servlet.engine import connections

VALIDATION_ERROR_CODES = {"bad_sql", "unsupported_sql", "unknown_function", "unknown_table", "unknown_column"}
STATEMENTS = """
SELECT * FROM '{file}'
SELECT * FROM "{file}"
SELECT * FROM ('{file}')
SELECT * FROM read_csv('{file}')
SELECT * FROM read_text('{url}/health')
SELECT * FROM '{url}/health'
SELECT * FROM {table}, LATERAL read_text('{file}')
SELECT * FROM {table}, LATERAL lower('{file}')
SELECT * FROM {table} JOIN glob('{file}') ON TRUE
SELECT * FROM query('SELECT 1')
SELECT * FROM query_table('progress')
SELECT * FROM duckdb_settings()
SELECT * FROM duckdb_tables
SELECT * FROM sqlite_master
SELECT * FROM information_schema.tables
SELECT * FROM progress
SELECT * FROM history_{id}
SELECT * FROM main.latest_{id}
SELECT * FROM "{table} (table)"
SELECT * FROM (TABLE history_{id})
SELECT * FROM (DESCRIBE history_{id})
SELECT * FROM (SUMMARIZE history_{id})
SELECT * FROM (SHOW TABLES)
SELECT * FROM (PIVOT history_{id} ON host)
SELECT * FROM progress, (WITH progress AS (SELECT 1) FROM progress)
WITH progress AS (FROM progress) FROM progress
WITH RECURSIVE progress AS (FROM progress UNION ALL SELECT 1, 1, 1, TRUE) FROM progress
WITH a AS (FROM progress), progress AS (SELECT 1) FROM a
WITH deleted AS (DELETE FROM {table} RETURNING *) FROM deleted
SELECT * INTO copied FROM {table}
SELECT 1; DROP TABLE {table}
COPY {table} TO '{file}'
ATTACH '{file}.db'
SET threads = 1
PRAGMA database_list
CALL duckdb_settings()
EXPLAIN ANALYZE SELECT * FROM {table}
"""
EXPRESSIONS = """
current_setting('memory_limit')
"current_setting"('memory_limit')
main.current_setting('memory_limit')
'memory_limit'.current_setting()
getenv('HOME')
getvariable('a')
version()
current_database()
current_catalog
current_schema
RgmaHolder
rowid
COLUMNS('Rgma.*')
#1
(SELECT count(*) FROM progress)
host IN progress
CAST(host AS progress)
list_aggregate([1], 'sum')
"""


@pytest.fixture
def secret_file(tmp_path):
    (path := tmp_path / "secret.csv").write_text("word\nswordfish\n")
    return path


def assert_rejected(operation, *arguments, **options):
    with pytest.raises(rgma.PermanentError) as exc_info:
        operation(*arguments, **options)
    assert exc_info.value.code in VALIDATION_ERROR_CODES, arguments
    assert "swordfish" not in str(exc_info.value) and "disabled by configuration" not in str(exc_info.value)


def test_unsafe_statements_are_rejected(shared_servlet, grid, create_table, secret_file):
    table = create_table()
    script = STATEMENTS.format(file=secret_file, url=shared_servlet.url, table=table, id=grid.describe(table)["id"])
    for sql in script.split("\n"):
        for operation in (grid.execute, grid.latest, grid.continuous):
            assert_rejected(operation, sql)
    assert [path.read_text() for path in secret_file.parent.iterdir()] == ["word\nswordfish\n"]


def test_unsafe_expressions_are_rejected_in_every_context(grid, create_table):
    table = create_table()
    with grid.producer() as producer:
        for expression in EXPRESSIONS.strip().splitlines():
            assert_rejected(grid.history, f"SELECT {expression} FROM {table}")
            assert_rejected(grid.continuous, f"SELECT {expression} FROM {table}")
            assert_rejected(producer.declare_table, table, f"({expression}) IS NULL")
            assert_rejected(producer.declare_table, table, cleanup=f"({expression}) IS NULL")
        for text in ("TRUE) OR (TRUE", f"TRUE; DROP TABLE {table}", "TRUE UNION SELECT 1"):
            assert_rejected(producer.declare_table, table, cleanup=text)


def test_alias_does_not_expose_session_function(grid):
    for name in ("current_schema", "current_catalog", "current_user"):
        assert_rejected(grid.history, f'SELECT "{name}" FROM (SELECT 1 AS a) WHERE EXISTS (SELECT 1 AS "{name}")')


def test_params_and_identifiers_cannot_inject_sql(grid, secret_file):
    for sql in ("SELECT * FROM ?", "SELECT * FROM (?)", "SELECT * FROM (SELECT 1), LATERAL ?"):
        for name in (str(secret_file), "progress"):
            assert_rejected(grid.history, sql, [name])
    text = "\\' || version() || '\" */ --"
    result = grid.execute('SELECT ? AS "a"" FROM progress --" /* */', [text])
    assert (result.columns, list(result)) == (['a" FROM progress --'], [(text,)])


def test_engine_blocks_external_access(secret_file):
    with connections.connect(":memory:") as connection:
        for sql in (f"FROM '{secret_file}'", "SET enable_external_access = true"):
            with pytest.raises(duckdb.Error):
                connection.execute(sql)
