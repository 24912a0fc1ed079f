import pytest


@pytest.fixture
def create_table_and_producer(grid, create_table):
    """Create a table and a producer that has declared it. The factory returns (producer, table)."""

    def create(columns="host TEXT PRIMARY KEY, v DOUBLE", predicate=None, **options):
        table, producer = create_table(columns), grid.producer(**options)
        producer.declare_table(table, predicate)
        return producer, table

    return create
