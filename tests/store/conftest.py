import itertools
from contextlib import closing
from functools import partial

import pytest

from rgma_servlet.common.clock import Clock
from rgma_servlet.engine import connections
from rgma_servlet.store.archive.embedded import EmbeddedArchiveTable
from rgma_servlet.store.archive.postgres import PostgresStore
from rgma_servlet.store.segment_store import Store
from tests.store.archive import LOAD, ArchiveDriver

_ids = itertools.count(100)


@pytest.fixture(scope="session")
def scratch_connection():
    with connections.connect(":memory:") as connection:
        yield connection


@pytest.fixture(scope="session")
def embedded_store(tmp_path_factory):
    with closing(Store(tmp_path_factory.mktemp("store"), 256 << 20, 60, Clock())) as store:
        yield store


@pytest.fixture(scope="session")
def reused_database(postgres):
    url = postgres.create_database()
    # Non-default settings, since nothing may depend on the defaults.
    for setting in ("TimeZone = 'Asia/Kathmandu'", "DateStyle = 'German'", "extra_float_digits = -3"):
        postgres.execute(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")
    return url


@pytest.fixture
def database(postgres, reused_database):
    """The URL of an empty database. Emptying one is much faster than creating one."""
    postgres.execute(reused_database, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return reused_database


@pytest.fixture
def psql(postgres, database):
    return partial(postgres.execute, database)


@pytest.fixture
def postgres_store(database, scratch_connection):
    with closing(PostgresStore("warehouse", database, scratch_connection)) as store:
        yield store


@pytest.fixture
def create_postgres_archive(postgres_store, scratch_connection):
    """A factory of `ArchiveDriver`s. The internal tables of the first are named rgma_1_*."""

    def create_archive(table_kind="history", table=LOAD, name="keep"):
        archive_table = postgres_store.create_archive_table(next(_ids), name, table_kind)
        return ArchiveDriver(archive_table, table, table_kind, scratch_connection.cursor)

    return create_archive


@pytest.fixture(params=["embedded", "postgres"])
def create_any_archive(request):
    if request.param == "postgres":
        return request.getfixturevalue("create_postgres_archive")
    store = request.getfixturevalue("embedded_store")
    return lambda table_kind="history", table=LOAD: ArchiveDriver(
        EmbeddedArchiveTable(store, next(_ids), table_kind), table, table_kind, store.open_session
    )
