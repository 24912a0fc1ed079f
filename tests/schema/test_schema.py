"""CREATE, ALTER, DROP, SHOW and DESCRIBE, and valid column names."""

from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import rgma
from rgma_schemas import standard_tables
from rgma_servlet.catalog import Catalog, models
from rgma_servlet.common.clock import Clock
from tests.http.calls import call_api


def get_table_listing(grid, table):
    return [tuple(row[1:4]) for row in grid.execute("SHOW TABLES") if row.name == table]


def test_describe_returns_declared_definition(grid, create_table):
    table = create_table("Site varchar(8), n INT NOT NULL, v DOUBLE PRECISION NULL, PRIMARY KEY (N, site)")
    assert list(grid.execute(f"describe {table.upper()};")) == [
        ("Site", "VARCHAR(8)", True, True),
        ("n", "INT", True, True),
        ("v", "DOUBLE", False, False),
        ("RgmaTimestamp", "TIMESTAMP", False, False),
    ]
    assert get_table_listing(grid, table) == [("n, Site", None, None)]
    assert grid.describe(table)["key"] == ["n", "Site"]
    sql = f"SELECT SITE, {table.upper()}.V, rgmatimestamp FROM {table}"
    for run_query in (grid.history, grid.latest, grid.continuous):
        assert run_query(sql).columns == ["Site", "v", "RgmaTimestamp"]


def test_retention_can_be_set_and_cleared(grid):
    grid.execute("CREATE TABLE retained (a INT PRIMARY KEY) WITH (latest_retention = 90)")
    grid.execute("ALTER TABLE retained SET (history_retention = '7d')")
    assert get_table_listing(grid, "retained") == [("a", "7d", "90s")]
    grid.execute("ALTER TABLE retained SET (history_retention = NULL, LATEST_RETENTION = 10m)")
    assert get_table_listing(grid, "retained") == [("a", None, "10m")]
    grid.execute("DROP TABLE retained")
    assert get_table_listing(grid, "retained") == []


def test_invalid_ddl_leaves_schema_unchanged(grid, create_table):
    table = create_table()
    original_description = grid.describe(table)
    for sql, message in [
        (f"CREATE TABLE {table.upper()} (a INT)", "exists already"),
        ("CREATE TABLE bad ()", "expected the name of a column"),
        ("CREATE TABLE bad (a BLOB)", "expected a type"),
        ("CREATE TABLE bad (a VARCHAR(0))", "expected a length"),
        ("CREATE TABLE bad (a INT, A INT)", "already has this column"),
        ("CREATE TABLE bad (a INT DEFAULT 1)", "found `DEFAULT`"),
        ("CREATE TABLE bad (RgmaTimestamp TIMESTAMP)", "reserved"),
        ("CREATE TABLE bad (a INT PRIMARY KEY, b INT PRIMARY KEY)", "one primary key"),
        ("CREATE TABLE bad (a INT, PRIMARY KEY (b))", "no column b"),
        ("CREATE TABLE bad (a INT, PRIMARY KEY (a, RgmaTimestamp))", "only declared columns"),
        ("CREATE TABLE bad (a INT); DROP TABLE bad", "the end of the statement"),
        (f"CREATE TABLE bad ({', '.join(f'c{n} INT' for n in range(1001))})", "max_columns"),
        ('CREATE TABLE "../bad" (a INT)', "a table's name"),
        ("CREATE TABLE RgmaCustom (a INT)", "reserved for built-in tables"),
        ("DROP TABLE RgmaProducers", "reserved for built-in tables"),
        ("INSERT INTO RgmaProducers VALUES (1)", "reserved for built-in tables"),
        ("DROP TABLE bad", "no table bad"),
        (f"ALTER TABLE {table} ADD V INT", "already has this column"),
        (f"ALTER TABLE {table} ADD a INT NOT NULL", "cannot be a key or NOT NULL"),
        (f"ALTER TABLE {table} DROP COLUMN v", "ADD COLUMN or SET"),
        (f"ALTER TABLE {table} SET (history_retention = 0)", "more than 0"),
        (f"ALTER TABLE {table} SET (history_retention = 'soon')", "such as 90s"),
        (f"DELETE FROM {table}", "expected WHERE"),
        (f"UPDATE {table} SET a = 1", "The other statements are"),
    ]:
        with pytest.raises(rgma.PermanentError, match=message):
            grid.execute(sql)
    grid.execute(f"CREATE TABLE IF NOT EXISTS {table} (other INT)")
    grid.execute(f"ALTER TABLE {table} ADD COLUMN IF NOT EXISTS v INT")
    grid.execute("DROP TABLE IF EXISTS bad")
    assert grid.describe(table) == original_description


def test_add_column_works_with_open_producers_and_consumers(grid, create_table):
    table = create_table()
    select_all = f"SELECT * FROM {table}"
    with grid.producer() as producer, grid.continuous(select_all) as old_consumer:
        producer.declare_table(table, "v > 0")
        producer.insert(table, [("a", 1.0)])
        assert grid.history(select_all).columns == ["host", "v", "RgmaTimestamp"]
        producer.insert(table, [("b", 2.0)])
        grid.execute(f"ALTER TABLE {table} ADD COLUMN note TEXT")
        producer.insert(table, [("c", 3.0), ("d", 4.0, "new")])
        assert [next(old_consumer)[:-1] for _ in range(4)] == [("a", 1), ("b", 2), ("c", 3), ("d", 4)]
    expected = [("a", 1, None), ("b", 2, None), ("c", 3, None), ("d", 4, "new")]
    with grid.continuous(select_all, since=60) as new_consumer:
        for rows in (new_consumer.pop(timeout=10), grid.history(select_all), grid.latest(select_all)):
            assert sorted(row[:-1] for row in rows) == expected


def test_recreated_table_is_empty(grid, create_table):
    table = create_table()
    grid.execute(f"INSERT INTO {table} VALUES ('a', 1)")
    assert len(grid.execute(f"SELECT * FROM {table}")) == 1
    grid.execute(f"DROP TABLE {table}")
    with pytest.raises(rgma.PermanentError, match=f"no table {table}"):
        grid.execute(f"SELECT * FROM {table}")
    grid.execute(f"CREATE TABLE {table} (n INT)")
    assert list(grid.execute(f"SELECT * FROM {table}")) == []
    grid.execute(f"INSERT INTO {table} VALUES (7)")
    assert [row.n for row in grid.execute(f"SELECT * FROM {table}")] == [7]


def test_declare_table_creates_missing_table(grid):
    create_sql = "CREATE TABLE auto_created (host TEXT PRIMARY KEY, v DOUBLE)"
    with grid.producer() as producer:
        producer.declare_table("auto_created", create=create_sql)
        grid.execute("ALTER TABLE auto_created ADD note TEXT")
        producer.declare_table("AUTO_CREATED", create=create_sql)
        assert producer.insert("auto_created", [("a", 1.0)]) == []
        with pytest.raises(rgma.PermanentError, match="exists with other columns"):
            producer.declare_table("auto_created", create=create_sql.replace("DOUBLE", "INT"))
        with pytest.raises(rgma.PermanentError, match="CREATE TABLE statement for other"):
            producer.declare_table("other", create=create_sql)
    grid.execute("DROP TABLE auto_created")


def test_standard_tables_and_statement_keys_persist_across_restart(start_embedded):
    servlet = start_embedded()
    grid, tables = servlet.connect(), standard_tables()
    assert set(tables) == {"HostLoad", "JobStatus", "NetworkMeasurement", "ServiceStatus"}
    for sql in [*tables.values()] * 2:
        grid.execute(sql)
    requests = [
        {"sql": "DROP TABLE JobStatus", "key": "drop"},
        {"sql": "CREATE TABLE JobStatus (n INT)", "key": "create"},
        {"sql": "ALTER TABLE JobStatus ADD m INT", "key": "alter"},
        {"sql": "INSERT INTO JobStatus VALUES (1, 2)", "key": "insert"},
    ]
    assert [call_api(servlet, "POST", "/v1/sql", request).status for request in requests] == [200] * 4
    servlet.restart()
    assert [call_api(servlet, "POST", "/v1/sql", request).status for request in requests] == [200] * 4
    assert list(grid.execute("SELECT n, m FROM JobStatus")) == [(1, 2)]
    assert call_api(servlet, "POST", "/v1/sql", {"sql": "DROP TABLE HostLoad", "key": "drop"}).status == 409
    assert all(grid.describe(name)["key"] for name in tables.keys() - {"JobStatus"})


def test_migrations_match_models(tmp_path):
    with closing(Catalog(path := tmp_path / "catalog.sqlite", Clock())):
        engine = sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool)
        with engine.connect() as connection:
            assert compare_metadata(MigrationContext.configure(connection), models.metadata) == []


BARE_NAMES = (
    "index value range mode timestamp user count key time date level interval position rowid left end rank row map"
)
QUOTED_NAMES = [
    '"group"',
    '"order"',
    '"select"',
    '"two words"',
    '"it\'s ""so"""',
    '"a.b"',
    '"?"',
    '"incoming"',
    '"tuples"',
]


@pytest.mark.parametrize("names", [BARE_NAMES.split(), QUOTED_NAMES], ids=["bare", "quoted"])
def test_keywords_are_valid_column_names(grid, create_table, names):
    column_list = ", ".join(names)
    table = create_table(f"{names[0]} INT, PRIMARY KEY ({names[0]}), {names[1]} INT")
    for name in names[2:]:
        grid.execute(f"ALTER TABLE {table} ADD COLUMN {name} INT")
    row = tuple(range(1, len(names) + 1))
    with grid.producer() as producer:
        for name in names:
            producer.declare_table(table, f"{name} > 0", cleanup=f"{name} < 0")
        producer.insert_sql(f"INSERT INTO {table} ({column_list}) VALUES {row}")
        assert producer.clean(table) == 0
    for name, value in zip(names, row, strict=True):
        unquoted_name = name.removeprefix('"').removesuffix('"').replace('""', '"')
        sql = f"SELECT {name}, {name} + 1 AS next FROM {table} WHERE {name} = ? AND {name} IN (0, {name})"
        for result in (grid.latest(sql, [value]), grid.history(f"{sql} GROUP BY {name} ORDER BY {name} DESC", [value])):
            assert (result.columns, list(result)) == ([unquoted_name, "next"], [(value, value + 1)])
        with grid.continuous(sql, [value], since=60) as consumer:
            assert consumer.pop(timeout=10) == [(value, value + 1)]
    with grid.continuous(f"SELECT {column_list} FROM {table}", snapshot=True) as consumer:
        assert consumer.pop(timeout=10) == [row]


def test_keyword_columns_are_row_attributes_and_reserved_words_need_quotes(grid, create_table):
    table = create_table("index INT, count INT, order INT")
    grid.execute(f"INSERT INTO {table} (order, count, index) VALUES (3, 2, 1)")
    (row,) = grid.execute(f"SELECT * FROM {table}")
    assert (row.index, row.count, row.order) == (1, 2, 3)
    with pytest.raises(rgma.PermanentError, match="double quotes"):
        grid.execute(f"SELECT index FROM {table} WHERE where = 3")


def test_non_ascii_names_are_case_insensitive(grid):
    grid.execute('CREATE TABLE "météo.v-1" (Été INT PRIMARY KEY)')
    grid.execute('INSERT INTO "MÉTÉO.V-1" (ÉTÉ) VALUES (1)')
    sql = 'SELECT été FROM "Météo.v-1" WHERE ÉTÉ = 1'
    assert grid.latest(sql)[0].Été == grid.continuous(sql, since=60).pop(timeout=10)[0].Été == 1
    grid.execute('DROP TABLE "météo.v-1"')
