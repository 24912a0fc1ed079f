"""A republisher that is created while a site is down starts with the reachable sites, where that is correct."""

import pytest

from tests.grid.conftest import GridTable
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SECONDS_PER_DAY,
    expect_temporary_error,
    get_time_ago,
    open_declared_producer,
)
from tests.harness.servlets import EmbeddedServlet, wait_until


@pytest.fixture
def embedded_sites(start_sites):
    sites = start_sites("RAL", kind=EmbeddedServlet, **NO_REPLAY_SETTINGS)
    for name in ("CERN", "DESY"):  # One at a time: Alembic cannot run two migrations in one process at once.
        sites.join_site(name)
    return sites


def run_republishers(servlet):
    for runner in servlet.servlet.republishers.supervisor.runners.values():
        runner.run_step()


def get_events(servlet):
    run_republishers(servlet)
    return sorted(map(tuple, servlet.connect().history("SELECT host, event, v FROM high")))


@pytest.mark.parametrize("key", ["site, host", "host"])
def test_a_watch_starts_without_a_site_and_adds_its_keys_after_recovery(embedded_sites, key):
    table, owner_site = GridTable(embedded_sites, key=key), embedded_sites["RAL"]
    table.publish_values("RAL", 5, host="ral")
    table.publish_values("DESY", 6, host="desy")
    table.publish_values("CERN", 7, host="cern")
    table.publish_values("CERN", 9, 1, host="recovered")
    embedded_sites["CERN"].run_jobs("apply", "receipts", "trim")
    embedded_sites["CERN"].stop()
    watch = embedded_sites.get_connection("RAL").watch("high", f"{table.select_all} WHERE v > 4")
    expected = [("desy", "enter", 6), ("ral", "enter", 5)]
    assert get_events(owner_site) == expected
    status = watch.status()
    assert (status["state"], status["last_error"][:27]) == ("failing", "site CERN cannot be reached")
    with expect_temporary_error("site_unreachable", "site CERN"):
        watch.flush()

    owner_site.restart()
    table.publish_values("DESY", 1, host="desy")
    expected = sorted([*expected, ("desy", "leave", 1)])
    wait_until(lambda: get_events(owner_site) == expected)

    embedded_sites["CERN"].start()
    table.publish_values("CERN", 8, 2, host="spike")
    expected = sorted([*expected, ("cern", "enter", 7), ("spike", "enter", 8), ("spike", "leave", 2)])
    wait_until(lambda: get_events(owner_site) == expected)
    assert watch.status()["state"] == "running"
    owner_site.restart()
    watch.flush()
    assert get_events(owner_site) == expected


def test_recovered_site_neither_clears_stale_alarm_nor_waits_for_another_site(embedded_sites):
    table, owner_site = GridTable(embedded_sites, key="host"), embedded_sites["RAL"]
    table.publish_values("RAL", 1, host="silent")
    table.publish_values("DESY", 5, host="moved", timestamp=get_time_ago(60))
    table.publish_values("CERN", 2, host="moved")
    embedded_sites["CERN"].stop()
    embedded_sites.get_connection("RAL").watch("high", f"{table.select_all} WHERE v > 4", stale_after=100)
    owner_site.clock.advance(100)
    expected = [("moved", "enter", 5), ("moved", "stale", 5), ("silent", "stale", 1)]
    assert get_events(owner_site) == expected
    embedded_sites["DESY"].stop()
    embedded_sites["CERN"].start()

    def has_newer_tuple():
        owner_site.clock.advance(1)
        return ("moved", "leave", 2) in get_events(owner_site)

    wait_until(has_newer_tuple)
    assert [event for event in get_events(owner_site) if event[0] == "silent"] == [("silent", "stale", 1)]


def test_watch_adds_keys_stored_only_by_unreachable_archiver_after_recovery(embedded_sites):
    table, owner_site = GridTable(embedded_sites), embedded_sites["RAL"]
    table.publish_values("DESY", 5, host="stored")
    archiver = embedded_sites.get_connection("CERN").archiver("archive", table.select_all, kind="latest")
    open_declared_producer(embedded_sites.get_connection("DESY"), table.name, kind="resilient").insert(
        table.name, [("DESY", "archived", 6)]
    )
    archiver.flush()
    embedded_sites["CERN"].stop()
    watch = embedded_sites.get_connection("RAL").watch("high", f"{table.select_all} WHERE v > 4")
    assert get_events(owner_site) == [("stored", "enter", 5)]
    assert "site CERN" in watch.status()["last_error"]
    embedded_sites["CERN"].start()
    watch.flush()
    assert get_events(owner_site) == [("archived", "enter", 6), ("stored", "enter", 5)]


def test_a_watch_stops_waiting_for_a_site_that_is_retired(embedded_sites):
    table, grid = GridTable(embedded_sites), embedded_sites.get_connection("RAL")
    table.publish_values("CERN", 5)
    grid.archiver("archive", table.select_all, kind="latest")
    embedded_sites["CERN"].stop()
    watch = grid.watch("high", f"{table.select_all} WHERE v > 4")
    grid.retire_site("CERN")
    watch.flush()
    assert (get_events(embedded_sites["RAL"]), watch.status()["state"]) == ([("a", "enter", 5)], "running")


def test_a_new_rollup_waits_for_every_site_and_a_running_one_does_not(embedded_sites):
    table, grid, timestamp = GridTable(embedded_sites), embedded_sites.get_connection("RAL"), get_time_ago(0)
    sql, options = f"SELECT sum(v) AS total FROM {table.name}", {"period": SECONDS_PER_DAY, "idle_flush": 0.001}

    def get_totals(name):
        run_republishers(embedded_sites["RAL"])
        return [row.total for row in grid.history(f"SELECT total FROM {name}")]

    table.publish_values("CERN", 1, timestamp=timestamp)
    table.publish_values("DESY", 2, timestamp=timestamp)
    grid.rollup("running", sql, **options)
    embedded_sites["CERN"].stop()
    new_rollup = grid.rollup("waiting", sql, **options)
    embedded_sites["RAL"].restart()
    table.publish_values("DESY", 4, timestamp=timestamp)
    wait_until(lambda: get_totals("running") == [7])
    assert get_totals("waiting") == []
    assert "site CERN" in new_rollup.status()["last_error"]
    embedded_sites["CERN"].start()
    new_rollup.flush()
    assert get_totals("waiting") == [7]


@pytest.mark.parametrize("options", [{}, {"query": "history", "interval": 0.001}], ids=["continuous", "periodic"])
def test_an_archiver_copies_the_reachable_sites_before_their_tuples_expire(embedded_sites, options):
    table, grid = GridTable(embedded_sites), embedded_sites.get_connection("RAL")
    owner_site = embedded_sites["RAL"]
    for value, site in enumerate(["RAL", "DESY", "CERN"]):
        table.publish_values(site, value, timestamp=get_time_ago(2 * SECONDS_PER_DAY))
    embedded_sites["CERN"].stop()
    archiver = grid.archiver("archive", table.select_all, **options)
    assert "site CERN" in archiver.status()["last_error"]
    grid.execute(f"ALTER TABLE {table.name} SET (history_retention = '1d')")
    for site in ("RAL", "DESY"):
        assert table.get_history_values(site, allow_partial=True) == [0, 1]
        embedded_sites[site].run_jobs("apply", "retention")
    grid.execute(f"ALTER TABLE {table.name} SET (history_retention = '3d')")
    owner_site.restart()
    embedded_sites["CERN"].start()
    table.publish_values("CERN", 3, timestamp=get_time_ago(2 * SECONDS_PER_DAY))
    for _ in range(2):
        archiver.flush()
        owner_site.restart()
    grid.execute(f"ALTER TABLE {table.name} SET (history_retention = '1d')")
    assert table.get_history_values() == [0, 1, 2, 3]
    assert list(grid.history(f"SELECT count(*) FROM {table.name}")) == [(4,)]


@pytest.mark.parametrize("kind", ["history", "latest"])
def test_archiver_backfills_from_log_of_recovered_site(start_sites, kind):
    sites = start_sites("RAL", "CERN", kind=EmbeddedServlet)
    table = GridTable(sites)
    for value, site in enumerate(["RAL", "CERN"]):
        open_declared_producer(sites.get_connection(site), table.name, kind="resilient").insert(
            table.name, [(site, "a", value)]
        )
    sites["CERN"].stop()
    archiver = sites.get_connection("RAL").archiver("archive", table.select_all, kind=kind)
    get_values = getattr(table, f"get_{kind}_values")
    assert get_values(allow_partial=True) == [0]
    sites["CERN"].start()
    archiver.flush()
    assert get_values() == [0, 1]


@pytest.mark.parametrize("is_retired_first", [False, True])
def test_an_archiver_copies_a_retired_sites_tuples_from_an_older_archiver(embedded_sites, is_retired_first):
    table, grid = GridTable(embedded_sites), embedded_sites.get_connection("RAL")
    table.publish_values("RAL", 1)
    table.publish_values("CERN", 2)
    older_archiver = embedded_sites.get_connection("DESY").archiver("older", table.select_all)
    embedded_sites["CERN"].stop()
    if is_retired_first:
        grid.retire_site("CERN")
    archiver = grid.archiver("archive", table.select_all)
    grid.retire_site("CERN")
    archiver.flush()
    assert table.get_history_values() == [1, 2]
    older_archiver.drop()
    assert table.get_history_values() == [1, 2]

    embedded_sites["CERN"].start()
    grid.retire_site("CERN", retired=False)
    table.publish_values("CERN", 3)
    archiver.flush()
    embedded_sites["CERN"].stop()
    grid.retire_site("CERN")
    assert table.get_history_values() == [1, 2, 3]
