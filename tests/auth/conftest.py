import pytest


@pytest.fixture
def connect_as(shared_servlet, grid):
    def connect(name, **claims):
        return shared_servlet.connect(token=grid.create_token(name, **claims)["token"], retry_for=5)

    return connect


@pytest.fixture
def jobs_table(grid, create_table):
    """A table in which Alice has two jobs at RAL and Bob has one at CERN. Only Alice's notes are numeric."""
    table = create_table("id TEXT PRIMARY KEY, owner TEXT, site TEXT, note TEXT")
    rows = "('1', 'alice', 'RAL', '10'), ('2', 'bob', 'CERN', 'secret'), ('3', 'alice', 'RAL', '30')"
    grid.execute(f"INSERT INTO {table} VALUES {rows}")
    return table
