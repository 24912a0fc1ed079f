"""The relations that a database user sees, and their ownership."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.model.tables import Column
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.archive.postgres import PostgresStore
from tests.store.archive import LOAD, NOON


def catch_open_error(archive_table):
    with pytest.raises(PermanentError) as caught:
        archive_table.open(LOAD)
    return caught.value


def test_history_is_an_ordinary_table(create_postgres_archive, psql):
    create_postgres_archive().add_rows(("a", 0.5), RgmaHolder=2**64 - 1)
    select = """SELECT host, v * 2, "RgmaTimestamp" = '2026-03-10 12:00Z', to_hex("RgmaHolder") FROM keep"""
    assert psql(select) == [("a", 1, True, "f" * 16)]


def test_latest_view_hides_tombstones_and_gains_added_columns(create_postgres_archive, psql):
    archive = create_postgres_archive("latest")
    archive.add_rows(("a", 1), ("b", 2))
    archive.remove_rows("v = 1")
    psql("CREATE VIEW user_view AS SELECT host FROM keep")
    archive.archive_table.open(replace(LOAD, columns=(*LOAD.columns, Column("jobs", "INTEGER"))))
    assert psql("SELECT host, v, jobs FROM keep JOIN user_view USING (host)") == [("b", 2, None)]


@pytest.mark.parametrize("table_kind", ["history", "latest"])
def test_table_names_are_escaped_and_long_names_stay_distinct(create_postgres_archive, table_kind):
    names = ["x" * 70 + "1", "x" * 70 + "2", 'it\'s "100%" :a; --', "Keep", "keep"]
    archives = [create_postgres_archive(table_kind, name=name) for name in names]
    for index, archive in enumerate(archives):
        archive.add_rows(("a", index))
    assert [archive.read_rows("v") for archive in archives] == [[(index,)] for index in range(len(names))]


def test_scan_filter_is_pushed_down(create_postgres_archive):
    archive = create_postgres_archive()
    archive.add_rows(("a", 1), ("a", 2, NOON - 1), ("a", 3, NOON + 1), ("b", 4))
    assert archive.read_rows(scan_filter=ScanFilter(NOON, NOON + 1, {"host": ["a"]}, [])) == [("a", None)]
    assert archive.read_rows(scan_filter=ScanFilter(text_values={"host": []})) == []


def test_foreign_table_is_not_modified(postgres_store, psql):
    psql("CREATE TABLE user_table AS SELECT 1 AS n")
    postgres_store.create_archive_table(1, "keep", "history").open(LOAD)
    for name in ("user_table", "keep", "rgma_2_latest"):
        archive_table = postgres_store.create_archive_table(2, name, "latest")
        assert catch_open_error(archive_table).code == "name_conflict"
        archive_table.drop_storage()
    assert psql("TABLE user_table") == [(1,)]
    assert psql("SELECT name FROM rgma_holdings") == [("keep",)]


def test_dropped_archive_table_preserves_rows(create_postgres_archive, postgres_store, psql):
    archive = create_postgres_archive()
    archive.add_rows(("a", 1))
    archive.archive_table.drop_storage()
    assert catch_open_error(postgres_store.create_archive_table(1, "keep", "history")).code == "name_conflict"
    psql("ALTER TABLE keep RENAME TO renamed")
    create_postgres_archive().add_rows(("b", 2))
    assert psql("SELECT host FROM renamed UNION ALL SELECT host FROM keep") == [("a",), ("b",)]


def test_a_second_writer_is_fenced(postgres_store):
    first, second = (postgres_store.create_archive_table(1, "keep", "history") for _ in range(2))
    first.open(LOAD)
    second.open(LOAD)
    with second.begin_transaction(LOAD, {"next": 1}):
        pass
    with pytest.raises(PermanentError, match="another servlet"), first.begin_transaction(LOAD, {"next": 2}):
        pass
    assert second.open(LOAD) == {"next": 1}


def test_writer_suspended_mid_transaction_does_not_block_takeover(postgres_store):
    first, second = (postgres_store.create_archive_table(1, "keep", "history") for _ in range(2))
    first.open(LOAD)
    with pytest.raises(TemporaryError), first.begin_transaction(LOAD, {"next": 1}):
        state = second.open(LOAD)
    assert state is second.open(LOAD) is None


def test_newer_format_is_rejected(create_postgres_archive, psql):
    archive = create_postgres_archive()
    psql("UPDATE rgma_holdings SET format = format + 1")
    assert catch_open_error(archive.archive_table).code == "newer_format"


def test_non_utf8_database_is_rejected(postgres, scratch_connection):
    url = postgres.create_database("TEMPLATE template0 ENCODING 'LATIN1'")
    with closing(PostgresStore("warehouse", url, scratch_connection)) as store:
        assert "UTF8" in catch_open_error(store.create_archive_table(1, "keep", "history")).message


@pytest.mark.parametrize("url", ["secret", "sqlite:///secret", "postgresql://me:secret@127.0.0.1:port/db"])
def test_invalid_url_is_not_disclosed(scratch_connection, url):
    error = catch_open_error(
        PostgresStore("warehouse", url, scratch_connection).create_archive_table(1, "keep", "history")
    )
    advice = "check the names of its parameters, and percent-encode any /, @ or % in its password"
    assert error.message == f"the url of store warehouse is not a valid postgresql:// URL; {advice}"


def test_driver_is_imported_lazily():
    script = """
import sys
from rgma_servlet.store.archive.postgres import PostgresStore
PostgresStore("warehouse", "postgresql://127.0.0.1/db", None).close()
assert "psycopg" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
