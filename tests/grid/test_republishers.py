"""Archivers, roll-ups and watches read from all sites, and queries read archivers instead of origin sites."""

from datetime import UTC, datetime

from rgma_servlet.query.distributed.mediator import Mediator
from tests.grid.conftest import SITE_NAMES, GridTable
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SECONDS_PER_DAY,
    expect_temporary_error,
    get_log_range,
    get_time_ago,
    open_declared_producer,
    pop_exactly,
)
from tests.harness.servlets import EmbeddedServlet, wait_until

WINDOW_START = datetime(2026, 1, 1, tzinfo=UTC)


def test_archiver_serves_expired_tuples_without_duplicates(create_grid_table, sites):
    table = create_grid_table()
    for number, site in enumerate(SITE_NAMES):
        table.publish_values(site, number, timestamp=get_time_ago(3 * SECONDS_PER_DAY))
    sites.get_connection("DESY").archiver(f"{table.name}_all", table.select_all)
    sites.get_connection("CERN").archiver(f"{table.name}_big", f"{table.select_all} WHERE v > 0")
    for number, site in enumerate(SITE_NAMES):
        table.publish_values(site, 10 + number, timestamp=get_time_ago(2 * SECONDS_PER_DAY))
        table.publish_values(site, 20 + number)
    all_values = [0, 1, 2, 10, 11, 12, 20, 21, 22]
    count_sql = f"SELECT count(*) FROM {table.name}"
    assert table.get_chosen_sources(count_sql) == sorted(SITE_NAMES)
    assert table.get_chosen_sources(site="DESY") == ["DESY", f"{table.name}_all"]
    assert table.get_history_values("DESY") == all_values

    sites.get_connection("RAL").execute(f"ALTER TABLE {table.name} SET (history_retention = '1d')")
    for site in SITE_NAMES:
        assert table.get_history_values(site) == all_values
        assert list(sites.get_connection(site).history(count_sql)) == [(9,)]
    assert table.explain_query(count_sql)["RAL"] == (False, "an archiver is read instead")
    assert table.get_chosen_sources(f"{count_sql} WHERE RgmaTimestamp > now() - INTERVAL 1 HOUR") == sorted(SITE_NAMES)

    assert sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE v % 10 = 1")[0].deleted == 3
    sites.get_connection("RAL").archiver(f"{table.name}_all").drop()
    assert table.get_history_values() == [2, 10, 12, 20, 22]


def test_cleanup_after_planning_does_not_hide_remotely_archived_tuples(start_sites, monkeypatch):
    sites, original_plan = start_sites("RAL", "CERN", kind=EmbeddedServlet), Mediator.create_plan
    table = GridTable(sites)
    producer = open_declared_producer(sites.get_connection("CERN"), table.name, {"cleanup": "v = 1"})
    producer.insert(table.name, [("CERN", "a", 1), ("CERN", "b", 2)])
    sites.get_connection("RAL").archiver("archive", table.select_all)

    def plan_then_clean(*arguments):
        plan = original_plan(*arguments)
        monkeypatch.undo()
        assert producer.clean(table.name) == 1
        return plan

    monkeypatch.setattr(Mediator, "create_plan", plan_then_clean)
    assert list(sites["RAL"].connect().history(f"SELECT count(*) FROM {table.name}")) == [(2,)]


def test_latest_archiver_serves_keys_expired_at_origin(create_grid_table, sites):
    table = create_grid_table(key="host")
    table.publish_values("RAL", 1, timestamp=get_time_ago(300))
    sites.get_connection("DESY").archiver(f"{table.name}_now", table.select_all, kind="latest")
    table.publish_values("CERN", 2, timestamp=get_time_ago(200))
    table.publish_values("CERN", 3, host="b")
    sites.get_connection("RAL").execute(f"ALTER TABLE {table.name} SET (latest_retention = '1m')")
    assert table.get_latest_values() == [2, 3]


def test_in_a_latest_archiver_the_later_insert_wins_a_tie_between_sites(create_grid_table, sites):
    table, shared_timestamp = create_grid_table(key="host"), get_time_ago(5)
    archiver = sites.get_connection("RAL").archiver(table.name, table.select_all, kind="latest")
    archiver.pause()
    for value, site in enumerate(["CERN", "RAL"]):
        row = {"site": site, "host": "a", "v": value, "RgmaTimestamp": shared_timestamp}
        open_declared_producer(sites.get_connection(site), table.name, kind="resilient").insert(table.name, [row])
    archiver.resume()
    assert table.get_latest_values() == [1]


def test_a_periodic_archiver_copies_each_sites_tuples_once(create_grid_table, sites):
    table = create_grid_table()
    table.publish_values("CERN", 1, timestamp=get_time_ago(2 * SECONDS_PER_DAY))
    archiver = sites.get_connection("RAL").archiver(
        f"{table.name}_copy", table.select_all, query="history", interval=0.001
    )
    table.publish_values("CERN", 2, timestamp=get_time_ago(2 * SECONDS_PER_DAY))
    table.publish_values("DESY", 3, timestamp=get_time_ago(2 * SECONDS_PER_DAY))
    archiver.flush()
    archiver.flush()
    sites.get_connection("RAL").execute(f"ALTER TABLE {table.name} SET (history_retention = '1d')")
    assert table.get_history_values("DESY") == [1, 2, 3]


def test_a_rollup_counts_every_site_and_is_queried_and_managed_at_any(create_grid_table, sites):
    table = create_grid_table()
    name = f"{table.name}_1m"
    table.publish_values("RAL", 1, timestamp=WINDOW_START)
    table.publish_values("DESY", 2, timestamp=WINDOW_START)
    sites.get_connection("CERN").rollup(
        name, f"SELECT host, sum(v) AS total, count(*) AS n FROM {table.name} GROUP BY host", period=60
    )
    hourly_rollup = sites.get_connection("RAL").rollup(
        f"{name}_1h", f"SELECT sum(total) AS total FROM {name}", period=3600
    )
    table.publish_values("CERN", 4, timestamp=WINDOW_START)
    table.publish_values("DESY", 8, timestamp=WINDOW_START)
    hourly_rollup.flush()

    def get_totals():
        return [
            list(sites.get_connection("DESY").history(f"SELECT total FROM {table_name}"))
            for table_name in (name, f"{name}_1h")
        ]

    assert get_totals() == [[(15,)], [(15,)]]
    assert {rollup["site"] for rollup in sites.get_connection("DESY").rollups()} == {"CERN"}
    assert sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE v IN (1, 8)").warnings == []
    assert get_totals() == [[(6,)], [(6,)]]
    assert sites.get_connection("DESY").rollup(name).restate(WINDOW_START).windows == 1
    assert get_totals() == [[(6,)], [(6,)]]


def test_watch_tracks_key_that_moves_between_sites(create_grid_table, sites):
    table = create_grid_table(key="host")
    table.publish_values("CERN", 9)
    sites.get_connection("RAL").watch(name := f"{table.name}_high", f"{table.select_all} WHERE v > 4")
    with sites.get_connection("DESY").continuous(f"SELECT event, v FROM {name}", since="1h") as events:
        assert pop_exactly(events, 1) == [("enter", 9)]
        table.publish_values("DESY", 1)
        assert pop_exactly(events, 1) == [("leave", 1)]


def test_republisher_reads_only_rows_visible_to_its_owner(create_grid_table, sites):
    table, admin = create_grid_table(), sites.get_connection("RAL")
    admin.execute(f"GRANT SELECT ON {table.name} TO ann WHERE host = 'mine'")
    ann = sites.connect_as("DESY", admin.create_token("ann", roles=["creator"])["token"])
    table.publish_values("CERN", 1, host="mine", timestamp=WINDOW_START)
    table.publish_values("CERN", 2, host="other", timestamp=WINDOW_START)
    rollup = ann.rollup(name := f"{table.name}_sum", f"SELECT sum(v) AS total FROM {table.name}", period=60)
    table.publish_values("CERN", 4, host="mine", timestamp=WINDOW_START)
    table.publish_values("RAL", 8, host="other", timestamp=WINDOW_START)
    rollup.flush()
    assert list(ann.history(f"SELECT total FROM {name}")) == [(5,)]


def test_archiver_survives_crashes_and_serves_tuples_of_unreachable_site(start_sites):
    sites = start_sites(**NO_REPLAY_SETTINGS)
    table = GridTable(sites)
    archiver = sites.get_connection("DESY").archiver("archive", table.select_all)
    sites["DESY"].stop()
    producer = open_declared_producer(sites.get_connection("CERN"), table.name, kind="resilient")
    for value in range(4):
        producer.insert(table.name, [("CERN", "a", value)])
    with expect_temporary_error("site_unreachable", "archiver archive may hold tuples.*site DESY"):
        table.get_history_values()
    assert [status["state"] for status in sites.get_connection("RAL").archivers()] == ["unreachable"]
    sites["CERN"].restart()
    sites["DESY"].start()
    assert table.get_history_values() == [0, 1, 2, 3]
    wait_until(lambda: get_log_range(sites.get_connection("CERN"), table.name)[0] == 3)

    sites["CERN"].stop()
    with expect_temporary_error("site_unreachable", "site CERN"):
        table.get_history_values()
    with expect_temporary_error("site_unreachable", "site CERN"):
        archiver.flush()
    assert [(source["site"], source["reachable"]) for source in archiver.status()["sources"]] == [("CERN", False)]
    assert table.get_history_values(allow_partial=True) == [0, 1, 2, 3]
    sites.get_connection("RAL").retire_site("CERN")
    assert table.get_history_values() == [0, 1, 2, 3]
    assert sites.get_connection("RAL").execute(f"DELETE FROM {table.name} WHERE v = 3")[0].deleted == 1
    assert table.get_history_values() == [0, 1, 2]
