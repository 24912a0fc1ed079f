"""A proxy consumer pins a site's log for exactly as long as its parent consumer needs it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import rgma
from tests.grid.conftest import GridTable
from tests.harness.grids import Sites
from tests.harness.load import NO_REPLAY_SETTINGS, drain_values, expect_error, get_log_range, pop_exactly
from tests.harness.servlets import wait_until
from tests.maintenance.commands import create_backup, restore_and_restart


@pytest.fixture(scope="module")
def two_sites(tmp_path_factory):
    with closing(Sites(tmp_path_factory.mktemp("pair"), "RAL", "CERN", **NO_REPLAY_SETTINGS)) as sites:
        yield sites


@pytest.fixture
def table(two_sites):
    """A table that is published at CERN and consumed at RAL."""
    grid_table = GridTable(two_sites)
    grid_table.publish_values("CERN", 0)
    return grid_table


def get_proxy_states(table):
    """Return the state of each of the table's proxy consumers at CERN, by name."""
    consumers = table.sites.get_connection("CERN").status()["consumers"]
    return {consumer["name"]: consumer["state"] for consumer in consumers if table.name in (consumer["name"] or "")}


def open_consumer(table, where="true", suffix="", **options):
    return table.sites.get_connection("RAL").continuous(
        f"{table.select_all} WHERE {where}", name=table.name + suffix, **options
    )


def publish_until_trimmed(table):
    for value in (1, 2, 3):
        table.publish_values("CERN", value)
    wait_until(lambda: get_log_range(table.sites.get_connection("CERN"), table.name)[0] == 3)


def test_proxy_is_removed_if_consumer_was_dropped_while_site_was_down(table, two_sites):
    open_consumer(table).close()
    open_consumer(table, suffix="_retained").close()
    two_sites["CERN"].stop()
    two_sites.get_connection("RAL").drop_consumer(table.name)
    two_sites["RAL"].restart()
    two_sites["CERN"].start()
    wait_until(lambda: [*get_proxy_states(table)] == [f"RAL/{table.name}_retained"])


def test_dropping_consumer_preserves_proxy_of_successor_with_same_name(table, two_sites):
    open_consumer(table, suffix="_later").close()
    for _ in range(3):
        two_sites.get_connection("RAL").drop_consumer(table.name)
        open_consumer(table).close()
    two_sites.get_connection("RAL").drop_consumer(f"{table.name}_later")
    wait_until(lambda: f"RAL/{table.name}_later" not in get_proxy_states(table))
    assert [*get_proxy_states(table)] == [f"RAL/{table.name}"]


def test_proxy_is_removed_when_query_no_longer_matches_site(table):
    open_consumer(table).close()
    open_consumer(table, "site = 'RAL'", replace=True).close()
    publish_until_trimmed(table)
    assert not get_proxy_states(table)


def test_commit_is_forwarded_after_restart(table, two_sites):
    with open_consumer(table) as consumer:
        for value in (1, 2, 3):
            table.publish_values("CERN", value)
        assert len(pop_exactly(consumer, 3)) == 3
        two_sites["CERN"].stop()
        consumer.commit()
    two_sites["RAL"].restart()
    two_sites["CERN"].start()
    wait_until(lambda: get_log_range(two_sites.get_connection("CERN"), table.name)[0] == 3)


def test_abandoned_long_polls_do_not_accumulate(table, two_sites):
    with open_consumer(table) as consumer:
        for _ in range(20):
            assert consumer.pop(timeout=0.05) == consumer.pop(timeout=0) == []
        assert two_sites.get_connection("CERN").status()["open_streams"] < 5


def test_newer_session_takes_over_consumer(table):
    older_session = open_consumer(table)
    table.publish_values("CERN", 1, 2)
    assert [row.v for row in pop_exactly(older_session, 1)] == [1]
    older_session.commit()
    pop_exactly(older_session, 1)
    with ThreadPoolExecutor() as pool:
        pop_future = pool.submit(older_session.pop)
        with open_consumer(table) as newer_session:
            with expect_error("taken_over"):
                pop_future.result()
            assert drain_values(newer_session) == [2]


def test_tuples_that_never_match_are_trimmed(table, two_sites):
    with open_consumer(table, "host = 'rare'") as consumer:
        for value in (1, 2, 3):
            table.publish_values("CERN", value)
        wait_until(
            lambda: consumer.pop(timeout=0.1) or get_log_range(two_sites.get_connection("CERN"), table.name)[0] == 3
        )
    table.publish_values("CERN", 4, host="rare")
    with open_consumer(table, "host = 'rare'") as consumer:
        assert drain_values(consumer) == [4]


@pytest.mark.parametrize("limit", ["max_lag", "termination_interval"])
def test_consumer_pins_remote_log_only_within_its_limits(table, limit):
    open_consumer(table, **{limit: 1}).close()
    publish_until_trimmed(table)
    with pytest.raises(rgma.GapError, match="at site CERN"):
        open_consumer(table).pop()


def test_dropping_table_ends_stream_and_removes_proxy(table, two_sites):
    with open_consumer(table) as consumer:
        assert consumer.pop(timeout=0.1) == []
        two_sites.get_connection("CERN").execute(f"DROP TABLE {table.name}")
        with expect_error("unknown_table"):
            consumer.pop()
    wait_until(lambda: not get_proxy_states(table))


def test_restored_site_causes_gap_error_and_republishers_resume_at_divergence(start_sites, tmp_path):
    sites = start_sites("RAL", "CERN")
    table = GridTable(sites)
    archiver, consumer = sites.get_connection("RAL").archiver("archive", table.select_all), open_consumer(table)
    table.publish_values("CERN", 1)
    create_backup(sites["CERN"], tmp_path / "backup")
    table.publish_values("CERN", 2)
    archiver.flush()
    assert [row.v for row in pop_exactly(consumer, 2)] == [1, 2]
    consumer.commit()
    restore_and_restart(sites["CERN"], tmp_path / "backup")
    table.publish_values("CERN", 3)
    with pytest.raises(rgma.GapError, match=r"at site CERN.*restored") as exc_info:
        consumer.pop()
    assert drain_values(open_consumer(table, cursor=exc_info.value.cursor)) == [3]
    assert table.get_history_values() == [1, 2, 3]
