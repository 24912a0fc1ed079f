from contextlib import closing

import duckdb
import pytest


@pytest.fixture(scope="module")
def module_grid(shared_servlet):
    with shared_servlet.connect(retry_for=5) as connection:
        yield connection


@pytest.fixture(scope="module")
def reference_database():
    """A plain DuckDB connection, which defines the expected semantics."""
    with closing(duckdb.connect(config={"threads": 1})) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        yield connection


@pytest.fixture(scope="module")
def create_mirrored_table(module_grid, reference_database):
    """Create a table with the same rows in the servlet and the reference database. Each row ends with its timestamp."""
    tables = []

    def create(table, columns, rows):
        module_grid.execute(f"CREATE TABLE {table} ({columns})")
        tables.append(table)
        names = [row.name for row in module_grid.execute(f"DESCRIBE {table}")]
        with module_grid.producer() as producer:
            producer.declare_table(table)
            producer.insert(table, rows, columns=names)
        duckdb_columns = columns.replace(" PRIMARY KEY", "").replace("TIMESTAMP", "TIMESTAMPTZ")
        reference_database.execute(f"CREATE TABLE {table} ({duckdb_columns}, RgmaTimestamp TIMESTAMPTZ)")
        reference_database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})", rows)

    yield create
    for table in tables:
        module_grid.execute(f"DROP TABLE {table}")
