"""PostgreSQL through pgbouncer in transaction mode, and through libpq's URL forms."""

import socket
from contextlib import closing

import pytest
from click.testing import CliRunner

from rgma_cli.main import root_group
from rgma_servlet.catalog.postgres import PostgresCatalog
from rgma_servlet.cluster.database import SiteDatabase
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.postgresql import Database, execute_sql
from tests.harness.daemons import PgBouncer
from tests.harness.load import (
    connect_with_load_table,
    expect_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import wait_until

PUBLIC_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"


@pytest.fixture
def direct_url(postgres):
    return postgres.create_database()


@pytest.fixture
def pooled_url(postgres, direct_url):
    with closing(PgBouncer(postgres)) as pooler:
        yield pooler.get_url(direct_url)


@pytest.fixture
def persistent_pooled_url(postgres, direct_url):
    """A pooler whose server sessions keep their state from one client's transaction to the next."""
    with closing(PgBouncer(postgres, discards_state=False)) as pooler:
        yield pooler.get_url(direct_url)


@pytest.fixture
def multi_host_url(direct_url):
    """A URL with two hosts, of which the first does not listen."""
    with socket.socket() as reservation:
        reservation.bind(("127.0.0.1", 0))
        yield direct_url.replace("@", f"@127.0.0.1:{reservation.getsockname()[1]},")


def test_registries_share_one_catalog_through_a_pooler(start_process, postgres, direct_url, pooled_url):
    first, second = (start_process(name=name, database=pooled_url) for name in ("RAL", "CERN"))
    publish_values(open_declared_producer(connect_with_load_table(first)), 1)
    second_grid = second.connect()
    wait_until(lambda: [table["name"] for table in second_grid.status()["tables"] if table["name"] == "load"])
    assert query_history_values(second_grid) == [1]
    assert postgres.execute(direct_url, PUBLIC_TABLES) == []
    assert first.output.count("LISTEN") == 1


def test_site_database_keeps_its_schema_through_a_pooler(postgres, direct_url, pooled_url):
    with closing(SiteDatabase(pooled_url, "RAL")) as database:
        database.ensure_site()
        database.fence_earlier_terms(1)
        with database.open_write_transaction() as session:
            assert execute_sql(session, "SHOW synchronous_commit").scalar() == "on"
            execute_sql(session, "INSERT INTO positions VALUES (1, 2)")
        with database.open_read_transaction() as session:
            assert execute_sql(session, "SELECT * FROM positions").all() == [(1, 2)]
    assert postgres.execute(direct_url, PUBLIC_TABLES) == []


@pytest.mark.parametrize("kind", ["history", "latest"])
def test_store_keeps_exact_values_through_a_pooler(start_process, postgres, direct_url, pooled_url, kind):
    postgres.execute(direct_url, f"ALTER DATABASE {direct_url.rpartition('/')[2]} SET extra_float_digits = -3")
    grid = connect_with_load_table(start_process(stores=f"warehouse={pooled_url}"))
    archiver = grid.archiver("keep", "SELECT * FROM load", store="warehouse", kind=kind)
    postgres.execute(direct_url, f"ALTER TABLE {'keep' if kind == 'history' else 'rgma_1_latest'} ADD CHECK (v > 1)")
    publish_values(open_declared_producer(grid), 0.1 + 0.2)
    archiver.flush()
    assert [row["values"]["v"] for row in archiver.set_aside()] == [0.1 + 0.2]


def test_no_session_state_reaches_other_clients_of_a_pooler(postgres, persistent_pooled_url):
    state = """
        SELECT current_setting('search_path'), current_setting('lock_timeout'), array(SELECT pg_listening_channels())
    """
    expected = postgres.execute(persistent_pooled_url, state)
    with closing(PostgresCatalog(persistent_pooled_url, Clock())) as catalog:
        catalog.fetch_updates(catalog.fetch_updates(0).version, wait=0.01)
        assert postgres.execute(persistent_pooled_url, state) == expected


def test_staging_table_of_another_client_is_not_reused(start_process, postgres, direct_url, persistent_pooled_url):
    for column_type, value in (("DOUBLE", 1.5), ("TEXT", "high")):
        postgres.execute(direct_url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        servlet = start_process(stores=f"warehouse={persistent_pooled_url}")
        grid = servlet.connect()
        grid.execute(f"CREATE TABLE load (host TEXT PRIMARY KEY, v {column_type})")
        archiver = grid.archiver("keep", "SELECT * FROM load", store="warehouse", kind="latest")
        publish_values(open_declared_producer(grid), value)
        archiver.flush()
        assert postgres.execute(direct_url, "SELECT v FROM keep") == [(value,)]
        servlet.stop()


@pytest.mark.parametrize("url_fixture", ["pooled_url", "multi_host_url"])
def test_harvest_reads_a_database(
    request, shared_servlet, load_table, grid, postgres, direct_url, tmp_path, url_fixture
):
    postgres.execute(direct_url, "CREATE TABLE jobs AS SELECT id, 'a' AS host, id AS v FROM generate_series(1, 20) id")
    arguments = ["harvest", load_table.name, request.getfixturevalue(url_fixture), "--from-table=jobs", "--ignore=id"]
    environment = {"RGMA_URL": shared_servlet.url, "RGMA_TOKEN": shared_servlet.token, "XDG_STATE_HOME": str(tmp_path)}
    result = CliRunner().invoke(root_group, [*arguments, "--page-size=1"], env=environment)
    assert result.exit_code == 0, result.stderr
    assert query_history_values(grid, load_table.name) == list(range(1, 21))


def test_servlet_accepts_several_hosts(start_process, postgres, direct_url, multi_host_url):
    grid = connect_with_load_table(
        start_process(name="RAL", database=multi_host_url, stores=f"warehouse={multi_host_url}")
    )
    archiver = grid.archiver("keep", "SELECT * FROM load", store="warehouse")
    publish_values(open_declared_producer(grid), 1)
    archiver.flush()
    assert postgres.execute(direct_url, "SELECT v FROM keep") == [(1,)]


def test_several_hosts_default_to_a_writable_server(postgres, multi_host_url):
    for suffix, expected in (("", "read-write"), ("?target_session_attrs=primary", "primary")):
        with (
            closing(Database("the database", multi_host_url + suffix)) as database,
            database.begin_transaction() as session,
        ):
            assert session.connection.driver_connection.info.get_parameters()["target_session_attrs"] == expected


@pytest.mark.parametrize("url", ["postgresql://u:secret@[::1/db", "postgresql://u:secret@127.0.0.1:1/db?typo=1"])
def test_invalid_url_is_reported_without_its_password(url):
    with expect_error("bad_setting") as caught, Database("the database", url).begin_transaction():
        pass
    assert "secret" not in str(caught.value)
