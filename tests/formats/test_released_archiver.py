"""Archivers resume on the PostgreSQL tables that each release wrote, without loss or duplicates.

The tests share the servlet, so each changes only tables that no other test reads.
"""

from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.formats.archives import ShiftedClockServlet, extract_archive, find_archives, rewind_wall_clock, sort_rows
from tests.formats.write_fixture import get_timestamp, insert_row

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=find_archives("archiver"), ids=lambda path: path.name)
def site(request, tmp_path_factory, postgres):
    directory = extract_archive(request.param, tmp_path_factory.mktemp("released"))
    database_url = postgres.create_database()
    postgres.execute(database_url, (directory / "database.sql").read_text())

    def execute_sql(sql):
        return sort_rows(postgres.execute(database_url, sql) or ())

    # The last tuple of each table is only in its log.
    assert execute_sql("SELECT v FROM load_history") == [(1,), (2,)]
    assert execute_sql("SELECT n FROM events") == [(1,)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        settings = {"name": "RAL", "stores": f"pg={database_url}"}
        with closing(ShiftedClockServlet(directory / "RAL", rewind_wall_clock(monkeypatch), **settings)) as servlet:
            yield SimpleNamespace(grid=servlet.connect(retry_for=30), execute_sql=execute_sql)


def test_history_latest_rollup_and_dead_letters(site):
    grid, execute_sql = site.grid, site.execute_sql
    archivers = [grid.archiver("load_history"), grid.archiver("load_latest")]

    def assert_archived(history_rows, latest_rows):
        for archiver in archivers:
            archiver.flush()
        assert execute_sql("SELECT host, v FROM load_history") == history_rows
        assert execute_sql("SELECT host, v FROM load_latest") == latest_rows
        assert sort_rows(grid.history("SELECT host, v FROM load")) == history_rows
        assert sort_rows(grid.latest("SELECT host, v FROM load")) == latest_rows

    assert_archived([("wn1", 1), ("wn1", 2), ("wn2", 5)], [("wn1", 2), ("wn2", 5)])

    producer = grid.producer("resilient", name="sensor")
    insert_row(producer, "load", 6, host="wn1", v=6)
    insert_row(producer, "load", 0, host="deleted", v=0)  # Older than its key's tombstone, so it is not the latest.
    insert_row(producer, "load", 7, host="wn3", v=700)
    history_rows = [("deleted", 0), ("wn1", 1), ("wn1", 2), ("wn1", 6), ("wn2", 5)]
    latest_rows = [("wn1", 6), ("wn2", 5)]
    assert_archived(history_rows, latest_rows)

    for archiver, relation in zip(archivers, ("load_history", "rgma_2_latest"), strict=True):
        dead_letters = archiver.set_aside()
        assert [row["values"]["v"] for row in dead_letters] == [400, 700]
        assert dead_letters[0]["values"] == {"host": "rejected", "v": 400, "RgmaTimestamp": get_timestamp(4)}
        assert 'check constraint "low"' in dead_letters[0]["reason"]
        execute_sql(f"ALTER TABLE {relation} DROP CONSTRAINT low")
        assert [archiver.retry(), archiver.retry()] == [2, 0]
    retried_rows = [("rejected", 400), ("wn3", 700)]
    assert_archived(sorted(history_rows + retried_rows), sorted(latest_rows + retried_rows))

    grid.rollup("hourly").flush()
    grid.archiver("hourly").flush()
    totals = execute_sql("SELECT host, total FROM hourly WHERE host <> 'deleted'")
    assert totals == [("rejected", 400), ("wn1", 9), ("wn2", 5), ("wn3", 700)]


def test_producer_with_a_store_and_an_added_column(site):
    assert sort_rows(site.grid.history("SELECT n FROM events")) == [(1,), (2,)]
    site.grid.execute("ALTER TABLE events ADD COLUMN note TEXT")
    insert_row(site.grid.producer(name="storing", store="pg"), "events", 3, n=3, note="new")
    site.grid.archiver("events").flush()
    assert site.execute_sql("SELECT n, note FROM events") == [(1, None), (2, None), (3, "new")]


def test_new_archiver_is_added_beside_the_released_ones(site):
    site.grid.execute("CREATE TABLE added (n INTEGER)")
    site.grid.execute("INSERT INTO added VALUES (1)")
    site.grid.archiver("added_history", "SELECT * FROM added", store="pg").flush()
    assert site.execute_sql("SELECT n FROM added_history") == [(1,)]
    numbers = site.execute_sql("SELECT number, name FROM rgma_holdings")
    assert numbers == list(enumerate(["load_history", "load_latest", "hourly", "events", "added_history"], 1))
