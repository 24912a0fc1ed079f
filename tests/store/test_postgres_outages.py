"""Failures that no row causes are retried, without loss or duplicates."""

import socket
from contextlib import closing

import psycopg
import pytest

from rgma.errors import TemporaryError
from rgma_servlet.store.archive.postgres import PostgresStore
from tests.harness.proxy import Proxy
from tests.store.archive import LOAD, ArchiveDriver
from tests.store.test_postgres_dead_letters import TRIGGER

DROP_TRIGGER_AND_CONSTRAINT = "DROP TRIGGER reject ON keep; ALTER TABLE keep DROP CONSTRAINT not_one"


def catch_temporary_error(function, *arguments):
    with pytest.raises(TemporaryError) as caught:
        function(*arguments)
    return caught.value


def test_archive_recovers_after_server_stops_mid_transaction(postgres, create_postgres_archive):
    archive = create_postgres_archive()
    archive.add_rows(("a", 1))

    def stop_server_mid_transaction():
        with archive.archive_table.begin_transaction(LOAD, {"next": 2}) as transaction:
            transaction.add_tuples(archive.build_tuples(("b", 2)))
            postgres.stop()
            transaction.add_tuples(archive.build_tuples(("c", 3)))

    try:
        errors = [
            catch_temporary_error(stop_server_mid_transaction),
            catch_temporary_error(archive.archive_table.open, LOAD),
            catch_temporary_error(archive.read_rows),
        ]
    finally:
        postgres.start()
    assert {(error.code, error.message) for error in errors} == {
        ("store_unreachable", "store warehouse cannot be reached")
    }
    assert archive.archive_table.open(LOAD) == {}
    archive.add_rows(("b", 2), ("c", 3))
    assert (archive.read_rows("v"), archive.list_dead_letters()) == ([(1,), (2,), (3,)], [])


def test_dead_idle_connections_are_replaced_transparently(create_postgres_archive, psql):
    archive = create_postgres_archive()
    psql("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = 'rgma'")
    archive.add_rows(("a", 1))
    assert archive.read_rows() == [("a", 1)]


@pytest.fixture
def proxied_archive(postgres, database, scratch_connection):
    with closing(Proxy(postgres.port)) as proxy:
        url = database.replace(f"127.0.0.1:{postgres.port}", proxy.url.removeprefix("http://"))
        with closing(PostgresStore("warehouse", url, scratch_connection)) as store:
            archive_table = store.create_archive_table(1, "keep", "history")
            yield proxy, ArchiveDriver(archive_table, LOAD, "history", scratch_connection.cursor)


def test_reopening_resolves_in_doubt_commit(proxied_archive, monkeypatch):
    (proxy, archive), commit = proxied_archive, psycopg.Connection.commit
    with monkeypatch.context() as patch:
        patch.setattr(psycopg.Connection, "commit", lambda self: proxy.disconnect_after(0) or commit(self))
        assert catch_temporary_error(archive.add_rows, ("a", 1)).code == "store_unreachable"
    assert "must be opened again" in catch_temporary_error(archive.add_rows, ("a", 1)).message
    assert archive.archive_table.open(LOAD) == {}
    assert archive.read_rows() == [("a", 1)]


def test_truncated_read_raises_error(proxied_archive):
    proxy, archive = proxied_archive
    archive.add_rows(*[("a", index) for index in range(2000)])
    proxy.disconnect_after(20_000)
    assert catch_temporary_error(archive.read_rows).code == "store_unreachable"
    assert len(archive.read_rows()) == 2000


def test_database_restored_to_earlier_state_is_detected(create_postgres_archive, psql):
    archive = create_postgres_archive()
    archive.add_rows(("a", 1))
    psql("UPDATE rgma_holdings SET revision = 0, state = NULL; TRUNCATE keep")
    assert "must be opened again" in catch_temporary_error(archive.add_rows, ("b", 2)).message
    assert archive.archive_table.open(LOAD) is None


@pytest.mark.parametrize(
    ("fault", "repair"),
    [
        (TRIGGER.format("disk_full"), "DROP TRIGGER reject ON keep"),
        (
            TRIGGER.format("disk_full") + "; ALTER TABLE keep ADD CONSTRAINT not_one CHECK (v <> 1)",
            DROP_TRIGGER_AND_CONSTRAINT,
        ),
        (TRIGGER.format("insufficient_privilege"), "DROP TRIGGER reject ON keep"),
        ("ALTER TABLE keep RENAME TO renamed", "ALTER TABLE renamed RENAME TO keep"),
        ("ALTER TABLE keep RENAME v TO w", "ALTER TABLE keep RENAME w TO v"),
    ],
    ids=["full disk", "full disk during bisection", "privilege", "table", "column"],
)
def test_non_data_errors_create_no_dead_letters(create_postgres_archive, psql, fault, repair):
    archive = create_postgres_archive()
    psql(fault)
    assert catch_temporary_error(archive.add_rows, ("a", 1), ("b", 101)).code == "store_error"
    psql(repair)
    archive.add_rows(("a", 1), ("b", 101))
    assert (archive.read_rows(), archive.list_dead_letters()) == ([("a", 1), ("b", 101)], [])


def test_unresponsive_server_times_out(scratch_connection):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        url = f"postgresql://me:secret@127.0.0.1:{unresponsive_server.getsockname()[1]}/db?connect_timeout=2"
        archive_table = PostgresStore("warehouse", url, scratch_connection).create_archive_table(1, "keep", "history")
        error = catch_temporary_error(archive_table.open, LOAD)
    assert error.message == "store warehouse cannot be reached: the connection timed out"
