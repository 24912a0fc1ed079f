"""A clustered site that each release wrote is taken over from an empty data directory, and can be used further.

The tests share the servlet, so each changes only tables that no other test reads.
"""

import json
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from tests.formats.archives import ShiftedClockServlet, extract_archive, find_archives, rewind_wall_clock, sort_rows
from tests.formats.dumps import load_streams
from tests.formats.write_fixture import REPORT, insert_row, pop_rows, send_request
from tests.formats.write_server_fixture import LONG_TEXT
from tests.harness.load import expect_error
from tests.harness.servlets import wait_until

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=find_archives("cluster"), ids=lambda path: path.name)
def site(request, tmp_path_factory, nats, postgres):
    directory = extract_archive(request.param, tmp_path_factory.mktemp("released"))
    client_state = json.loads((directory / "client.json").read_text())
    database_url = postgres.create_database()
    postgres.execute(database_url, (directory / "database.sql").read_text())
    changes_sql = "SELECT DISTINCT is_snapshot FROM rgma_site_ral_ff7180d8.changes ORDER BY 1"
    assert postgres.execute(database_url, changes_sql) == [(False,), (True,)]
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
        stack.enter_context(load_streams(nats.urls, (directory / "streams.json").read_text()))
        settings = {"name": "RAL", "log": nats.url, "database": database_url, "takeover_after": 5}
        servlet = ShiftedClockServlet(directory / "RAL", rewind_wall_clock(monkeypatch), **settings)
        stack.enter_context(closing(servlet))
        wait_until(servlet.is_healthy, 60)
        grid = servlet.connect(token=client_state["tokens"]["admin"], retry_for=60)
        yield SimpleNamespace(servlet=servlet, grid=grid, **client_state)


def test_table_with_its_producer_consumer_and_rollup(site):
    grid, sql = site.grid, "SELECT host, v, rack FROM load"
    assert sort_rows(grid.history(sql)) == [("wn1", 1, None), ("wn1", 4, "r4"), ("wn2", 2, None)]
    assert sort_rows(grid.latest(sql)) == [("wn1", 4, "r4"), ("wn2", 2, None)]
    totals_sql = "SELECT host, total FROM hourly WHERE host <> 'deleted'"
    assert sort_rows(grid.latest(totals_sql)) == [("wn1", 5), ("wn2", 2)]

    producer = grid.producer(name="sensor")
    insert_row(producer, "load", 4, key="row-4", host="wn1", v=4, rack="r4")  # A retry.
    with expect_error("key_conflict"):  # This key is from before the snapshot.
        insert_row(producer, "load", 2, key="row-2", host="wn2", v=99)
    insert_row(producer, "load", 5, key="row-5", host="wn2", v=5)
    assert sort_rows(grid.history("SELECT v FROM load")) == [(1,), (2,), (4,), (5,)]
    with grid.continuous("SELECT v FROM load", name="billing") as consumer:
        assert pop_rows(consumer, 2) == [(4,), (5,)]
    grid.rollup("hourly").flush()
    assert sort_rows(grid.latest(totals_sql)) == [("wn1", 5), ("wn2", 7)]


def test_archiver_cursor_and_record_that_spans_messages(site):
    grid, sql = site.grid, "SELECT note FROM notes ORDER BY RgmaTimestamp"
    send_request(grid, "/v1/sql", {"sql": "CREATE TABLE notes (note TEXT)", "key": "create-notes"})  # A retry.
    assert [row.note for row in grid.history(sql)] == ["short", LONG_TEXT]
    insert_row(grid.producer("resilient", name="writer"), "notes", 3, note="new")
    grid.archiver("all_notes").flush()
    assert [row.note for row in grid.history(sql)] == ["short", LONG_TEXT, "new"]
    with grid.continuous("SELECT note FROM notes", cursor=site.cursor) as consumer:
        assert [row.note for row in pop_rows(consumer, 2)] == [LONG_TEXT, "new"]


def test_tokens_and_grant(site):
    assert site.servlet.token == site.tokens["admin"]
    alice_grid = site.servlet.connect(token=site.tokens["alice"])
    assert sort_rows(alice_grid.history("SELECT host, v FROM load")) == [("wn1", 1), ("wn1", 4)]
    with expect_error("unauthorized"):
        site.servlet.connect(token=site.tokens["revoked"]).caller()


def test_submissions(site):
    assert [(entry["name"], entry["state"]) for entry in site.grid.submissions()] == [("done", "done")]
    site.grid.submit(REPORT.format(18).encode()).wait(60)
    assert sort_rows(site.grid.history("SELECT duration FROM hwlatdetect_samples")) == [(17,), (18,)]


def test_old_and_new_tuples_and_keys_survive_another_takeover(site):
    def insert_with_keys():
        for number in (1, 2):
            send_request(site.grid, "/v1/tables/unapplied/tuples", [{"n": number}], Idempotency_Key=f"row-{number}")
        assert sort_rows(site.grid.history("SELECT n FROM unapplied")) == [(1,), (2,)]

    assert sort_rows(site.grid.history("SELECT n FROM unapplied")) == [(1,)]
    insert_with_keys()
    site.servlet.data = site.servlet.data.with_name("empty")
    site.servlet.restart()
    wait_until(site.servlet.is_healthy, 60)
    assert sort_rows(site.grid.history("SELECT n FROM unapplied")) == [(1,), (2,)]
    insert_with_keys()
