"""Republishers and producers whose store is PostgreSQL."""

from contextlib import closing

import pytest

from rgma import TemporaryError
from rgma_servlet.store.archive.postgres.table import PostgresArchiveTable
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SECONDS_PER_DAY,
    SELECT_ALL,
    expect_error,
    query_history_values,
    query_latest_values,
    run_trim_jobs,
)
from tests.harness.servlets import EmbeddedServlet
from tests.republishers.scenario import HOUR, SUMS_SQL

STORE = "warehouse"


@pytest.fixture(scope="module")
def url(postgres):
    return postgres.create_database()


@pytest.fixture(scope="module")
def republisher_servlet(tmp_path_factory, url):
    data = tmp_path_factory.mktemp("warehouse") / "data"
    with closing(EmbeddedServlet(data, stores=f"{STORE}={url}", **NO_REPLAY_SETTINGS)) as servlet:
        yield servlet


@pytest.fixture(autouse=True)
def psql(postgres, url):
    yield lambda sql: postgres.execute(url, sql)
    postgres.start()
    postgres.execute(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")


@pytest.fixture
def scan_filters(monkeypatch):
    """The `ScanFilter` of each read from the store."""
    recorded_filters, original_prepare = [], PostgresArchiveTable.prepare_relation

    def record_filter(archive_table, table, connection, scan_filter):
        recorded_filters.append(scan_filter)
        return original_prepare(archive_table, table, connection, scan_filter)

    monkeypatch.setattr(PostgresArchiveTable, original_prepare.__name__, record_filter)
    return recorded_filters


def test_archiver_writes_ordinary_table_that_survives_drop(scenario, grid, psql):
    scenario.insert_tuples(("a", 1.0, 0))
    archiver = grid.archiver("keep", SELECT_ALL, store=STORE)
    grid.execute("ALTER TABLE load ADD COLUMN note TEXT")
    scenario.insert_tuples(("a", 2.0, 1), ("b", 9.0, 1), producer="stream")
    grid.execute("DELETE FROM load WHERE v = 9")
    assert query_history_values(grid) == [1, 2]
    with expect_error("name_conflict", "no other definition"):
        grid.archiver("keep", f"{SELECT_ALL} WHERE v > 1", store=STORE, replace=True)
    archiver.drop()
    assert psql("SELECT host, v, note FROM keep ORDER BY v") == [("a", 1, None), ("a", 2, None)]
    with expect_error("name_conflict", "already has"):
        grid.archiver("keep", SELECT_ALL, store=STORE)
    assert grid.archivers() == []


def test_rollup_store_gets_initial_windows_past_history_retention(scenario, grid, psql):
    scenario.insert_tuples(("a", 1000.0, -2 * SECONDS_PER_DAY), ("a", 5.0, 0))
    grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY, store=STORE)
    scenario.insert_tuples(("a", 1.0, -2 * SECONDS_PER_DAY))
    grid.archiver("sums").flush()
    assert psql("SELECT v, n FROM sums ORDER BY v") == [(5, 1), (1001, 2)]


def test_rollup_replaces_and_queries_rows_in_postgres(scenario, grid, psql):
    grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY)
    scenario.insert_tuples(("a", 1.0, 0), producer="resilient")
    grid.rollup("sums").flush()
    grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY, store=STORE, replace=True)
    for v in (2.0, 4.0):
        scenario.insert_tuples(("a", v, 0), producer="resilient")
        grid.archiver("sums").flush()
        scenario.advance_clock(SECONDS_PER_DAY)
    assert psql("SELECT host, v, n FROM sums") == [("a", 7, 3)]
    assert scenario.query_windows("sums") == {("a", 0): (7, 3)}
    grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY, replace=True)
    assert grid.archivers() == []


def test_producer_store_applies_producer_retention_and_cleanup(scenario, grid, psql):
    producer = scenario.create_producer(store=STORE, cleanup="v = 2", history_retention=SECONDS_PER_DAY)
    scenario.insert_tuples(("a", 1.0, 0), ("b", 2.0, 0), ("c", 3.0, HOUR * 12 - SECONDS_PER_DAY), producer=producer)
    scenario.insert_tuples(("d", 4.0, 0))
    assert (query_history_values(grid), query_latest_values(grid)) == ([1, 2, 3, 4], {"a": 1, "b": 2, "c": 3, "d": 4})
    assert producer.clean("load") == 1
    scenario.step_runners()
    assert psql("SELECT v FROM load ORDER BY v") == psql("SELECT v FROM load_latest ORDER BY v") == [(1,), (3,)]
    scenario.advance_clock(HOUR * 12)
    assert query_history_values(grid) == [1, 4]
    with expect_error("in_use"):
        grid.archiver("load").drop()


def test_store_is_read_only_when_needed_with_filter_pushdown(scenario, grid, scan_filters):
    grid.archiver("keep", SELECT_ALL, store=STORE)
    scenario.insert_tuples(("a", 1.0, -2 * SECONDS_PER_DAY), ("b", 2.0, -2 * SECONDS_PER_DAY), ("a", 3.0, 0))
    assert (query_history_values(grid), scan_filters) == ([1, 2, 3], [])
    grid.execute("ALTER TABLE load SET (history_retention = '1d')")
    assert len(list(grid.history(SELECT_ALL, since=HOUR * 4))) == 1
    assert len(list(grid.history(f"{SELECT_ALL} WHERE RgmaTimestamp >= ?", [scenario.to_datetime(0)]))) == 1
    assert scan_filters == []
    bounds = [scenario.to_datetime(-3 * SECONDS_PER_DAY), scenario.to_datetime(-2 * SECONDS_PER_DAY)]
    assert list(grid.history("SELECT v FROM load WHERE host = 'a' AND RgmaTimestamp BETWEEN ? AND ?", bounds)) == [(1,)]
    (scan_filter,) = scan_filters
    assert [scan_filter.since, scan_filter.until - 1] == [int(bound.timestamp()) * 10**6 for bound in bounds]
    assert scan_filter.text_values == {"host": {"a"}}


def test_latest_query_does_not_push_down_non_key_conditions(scenario, grid):
    grid.execute("ALTER TABLE load ADD COLUMN state TEXT")
    grid.archiver("newest", SELECT_ALL, kind="latest", store=STORE)
    for kind, state, time in (("full", "up", 0), ("stream", "down", 10)):
        scenario.create_producer(kind).insert(
            "load", [{"host": "a", "state": state, "RgmaTimestamp": scenario.to_datetime(time)}]
        )
    assert list(grid.latest(f"{SELECT_ALL} WHERE state = 'up'")) == []
    assert list(grid.latest(SELECT_ALL, until=scenario.to_datetime(5))) == []
    assert [row.state for row in grid.latest(SELECT_ALL)] == ["down"]


def test_outage_blocks_no_producer_and_loses_no_tuple(scenario, grid, psql, postgres):
    archiver, other_archiver = (grid.archiver(name, SELECT_ALL, store=STORE) for name in ("keep", "other"))
    for v in range(6):
        scenario.insert_tuples(("a", float(v), v), producer="resilient")
        scenario.step_runners()
        run_trim_jobs(scenario.servlet)
        if v == 1:
            postgres.stop()
        if v == 3:
            scenario.servlet.restart()
    other_archiver.drop()
    status = archiver.status()
    assert (status["state"], status["set_aside"]) == ("failing", 0)
    assert "secret" not in status["last_error"]
    assert list(grid.history(SELECT_ALL, since=HOUR)) == []
    with pytest.raises(TemporaryError, match="archiver keep holds tuples that the query needs"):
        query_history_values(grid)
    postgres.start()
    assert query_history_values(grid) == [0, 1, 2, 3, 4, 5]
    assert psql("SELECT count(*) FROM keep") == [(6,)]


def test_rejected_row_is_dead_lettered_and_can_be_retried(scenario, grid, psql):
    archiver = grid.archiver("keep", SELECT_ALL, store=STORE)
    psql("ALTER TABLE keep ADD CONSTRAINT not_two CHECK (v <> 2)")
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 0), ("a", 3.0, 0), producer="stream")
    assert query_history_values(grid) == [1, 3]
    assert grid.history(SELECT_ALL).warnings == ["archiver keep lacks tuples that its store rejected"]
    (row,) = archiver.set_aside()
    assert (row["values"]["v"], "not_two" in row["reason"], archiver.retry()) == (2, True, 0)
    psql("ALTER TABLE keep DROP CONSTRAINT not_two")
    assert (archiver.retry(), archiver.status()["set_aside"], query_history_values(grid)) == (1, 0, [1, 2, 3])
