"""DELETE and new archivers, with tuples, archivers and roll-ups at different sites."""

from datetime import UTC, datetime

import pytest

from tests.grid.conftest import GridTable
from tests.harness.load import NO_REPLAY_SETTINGS, expect_error, open_declared_producer, run_trim_jobs
from tests.harness.servlets import EmbeddedServlet

OLD_TIME = datetime(2026, 1, 1, tzinfo=UTC)


def insert_resilient(sites, table, site, *rows):
    """Insert each (host, v) as one vector."""
    producer = open_declared_producer(sites.get_connection(site), table.name, kind="resilient")
    for host, value in rows:
        producer.insert(table.name, [{"site": site, "host": host, "v": value, "RgmaTimestamp": OLD_TIME}])


def create_rollup(sites, table, site):
    return sites.get_connection(site).rollup(f"{table.name}_sums", f"SELECT sum(v) AS v FROM {table.name}", period=60)


def get_sums(sites, rollup):
    rollup.flush()
    return [row.v for row in sites.get_connection("RAL").history(f"SELECT v FROM {rollup.name}")]


@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.parametrize(
    ("archiver_site", "rollup_site"), [("DESY", "RAL"), ("DESY", "CERN"), ("CERN", "RAL"), ("RAL", "RAL")]
)
def test_rollup_is_corrected_from_archiver_at_any_site(create_grid_table, sites, archiver_site, rollup_site, is_paused):
    table = create_grid_table(options="WITH (history_retention = '7d')")
    table.publish_values("CERN", 0, timestamp=OLD_TIME)
    sites.get_connection(archiver_site).archiver(f"{table.name}_archive", table.select_all)
    rollup = create_rollup(sites, table, rollup_site)
    insert_resilient(sites, table, "CERN", ("a", 1), ("a", 2))
    assert get_sums(sites, rollup) == [3]
    if is_paused:
        rollup.pause()
    result = sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE v = 2")
    assert (list(result), len(result.warnings)) == ([(1,)], is_paused)
    rollup.resume()
    assert get_sums(sites, rollup) == [1]
    assert rollup.restate(OLD_TIME) == (1, [])


def test_archiver_created_after_rollup_on_empty_logs_is_complete(create_grid_table, sites):
    table = create_grid_table(options="WITH (history_retention = '7d')")
    table.get_producer("CERN")
    rollup = create_rollup(sites, table, "RAL")
    sites.get_connection("DESY").archiver(f"{table.name}_archive", table.select_all)
    table.publish_values("CERN", 1, 2, timestamp=OLD_TIME)
    assert get_sums(sites, rollup) == [3]
    assert sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE v = 2").warnings == []
    assert get_sums(sites, rollup) == [1]


@pytest.mark.parametrize("is_retired", [False, True])
def test_delete_removes_tuples_stored_only_by_remote_archiver(start_sites, is_retired):
    sites = start_sites("RAL", "CERN", kind=EmbeddedServlet, **NO_REPLAY_SETTINGS)
    sites.join_site("DESY")
    table = GridTable(sites)
    archiver = sites.get_connection("DESY").archiver("archive", table.select_all)
    rollup = create_rollup(sites, table, "RAL")
    insert_resilient(sites, table, "CERN", ("1", 1), ("n/a", 2), ("7", 4))
    for republisher in (archiver, rollup) * 2:
        republisher.flush()
    run_trim_jobs(sites["CERN"])
    if is_retired:
        sites.get_connection("RAL").retire_site("CERN")
    with expect_error("evaluation_failed", "n/a"):
        sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE host::INTEGER > 5")
    assert sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE v = 2").warnings == []
    assert (table.get_history_values(), get_sums(sites, rollup)) == ([1, 4], [5])


def test_condition_that_fails_at_one_site_deletes_at_none(create_grid_table, sites):
    table = create_grid_table()
    table.publish_values("RAL", 1, host="7")
    table.publish_values("CERN", 2, host="n/a")
    table.publish_values("DESY", 3, host="8")
    with expect_error("evaluation_failed", "n/a"):
        sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE host::INTEGER > 5 OR v = 2")
    assert table.get_history_values() == [1, 2, 3]


def test_new_archiver_backfills_from_remote_logs(create_grid_table, sites):
    table = create_grid_table()
    insert_resilient(sites, table, "CERN", ("a", 1), ("b", 9))
    insert_resilient(sites, table, "RAL", ("a", 2))
    table.publish_values("CERN", 3, host="c")
    sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE v = 9")
    for kind in ("history", "latest"):
        sites.get_connection("DESY").archiver(f"{table.name}_{kind}", table.select_all, kind=kind)
    assert table.get_history_values() == table.get_latest_values() == [1, 2, 3]
    assert sites.get_connection("RAL").history(table.select_all).warnings == []


def test_gap_warning_persists_for_tuples_trimmed_at_remote_site(start_sites):
    sites = start_sites("RAL", "CERN", kind=EmbeddedServlet, **NO_REPLAY_SETTINGS)
    table = GridTable(sites)
    insert_resilient(sites, table, "CERN", ("a", 1), ("a", 2))
    run_trim_jobs(sites["CERN"])
    sites.get_connection("RAL").archiver("archive", table.select_all)
    for site in sites:
        result = sites.get_connection(site).history(table.select_all)
        assert [row.v for row in result] == [2]
        assert any("archiver archive lacks" in warning for warning in result.warnings)
