"""Late tuples for roll-up windows that are past the roll-up's history_retention."""

import pytest

from tests.harness.load import SECONDS_PER_DAY, drain_values
from tests.republishers.scenario import HOUR, SUMS_SQL, build_sums_sql

SELECT_REVISIONS = "SELECT * FROM sums"


@pytest.fixture
def rollup(scenario, grid):
    """Window 0 of host a sums to 1000, and window 60 is its newest."""
    rollup = grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY)
    scenario.insert_tuples(("a", 1000.0, 0), ("a", 5.0, 60))
    rollup.flush()
    return rollup


def insert_and_pop(scenario, rollup, *tuples, producer="full"):
    """Return the sums of the revisions that `tuples` cause."""
    with scenario.grid.continuous(SELECT_REVISIONS) as consumer:
        scenario.insert_tuples(*tuples, producer=producer)
        rollup.flush()
        return sorted(drain_values(consumer))


@pytest.mark.parametrize("is_purged", [False, True])
def test_expired_window_gets_no_revision_and_status_counts_tuples(scenario, rollup, is_purged):
    scenario.advance_clock(SECONDS_PER_DAY)
    if is_purged:
        scenario.servlet.run_jobs("apply", "retention")
    assert insert_and_pop(scenario, rollup, ("a", 1.0, 1)) == []
    assert rollup.status()["dropped_tuples"] == 1
    scenario.servlet.restart()
    assert insert_and_pop(scenario, rollup, ("a", 1.0, 2), ("a", 1.0, 3), ("a", 7.0, scenario.now)) == [7]
    assert rollup.status()["dropped_tuples"] == 3


def test_newest_window_and_new_windows_are_revised_after_expiry(scenario, rollup):
    scenario.advance_clock(SECONDS_PER_DAY)
    assert insert_and_pop(scenario, rollup, ("a", 1.0, 61), ("a", 2.0, 120), ("b", 3.0, 0)) == [2, 3, 6]
    assert rollup.status()["dropped_tuples"] == 0


def test_longer_retention_does_not_reopen_purged_window(scenario, grid, rollup):
    scenario.advance_clock(SECONDS_PER_DAY)
    scenario.servlet.run_jobs("apply", "retention")
    grid.rollup("sums", SUMS_SQL, period=60, replace=True)
    assert insert_and_pop(scenario, rollup, ("a", 1.0, 1)) == []
    assert scenario.query_windows("sums") == {}


@pytest.mark.parametrize(
    "statement", ["ALTER TABLE sums SET (latest_retention = '1d')", "DELETE FROM load WHERE v = 5"]
)
def test_expired_window_gets_no_revision_when_latest_has_no_row(scenario, grid, rollup, statement):
    grid.execute(statement)
    for _ in range(2):
        scenario.advance_clock(8 * SECONDS_PER_DAY)
        scenario.servlet.run_jobs("apply", "retention")
    assert insert_and_pop(scenario, rollup, ("a", 1.0, 1)) == []


def test_higher_rollup_counts_tuple_that_lower_rollup_dropped(scenario, grid, rollup):
    hours = grid.rollup("hours", build_sums_sql("sums"), period=HOUR)
    archiver = grid.archiver("newest", SELECT_REVISIONS, kind="latest")
    scenario.advance_clock(SECONDS_PER_DAY)
    with grid.continuous(f"{SELECT_REVISIONS} WHERE host = 'a'") as consumer:
        for tuples in ([("a", 1.0, 1)], [("a", 2.0, 2), ("a", 4.0, 61)], [("a", 8.0, 3)]):
            scenario.insert_tuples(*tuples)
            rollup.flush()
        assert drain_values(consumer) == [9]
    scenario.servlet.restart()
    hours.flush()
    archiver.flush()
    assert scenario.query_windows("hours") == {("a", 0): (1020, 6)}
    assert scenario.query_windows("sums", "latest") == {("a", 60): (9, 2)}


def test_window_is_revised_from_an_archiver_unless_its_copy_may_be_stale(scenario, grid):
    rollup = grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY)
    archiver = grid.archiver("keep", SELECT_REVISIONS)
    scenario.insert_tuples(("a", 100.0, 0), ("a", 5.0, 120))
    archiver.flush()
    grid.archiver("snapshot", SELECT_REVISIONS, query="history")
    scenario.insert_tuples(("a", 900.0, 0))
    archiver.flush()
    scenario.advance_clock(SECONDS_PER_DAY)
    assert insert_and_pop(scenario, rollup, ("a", 1.0, 1), ("a", 2.0, 60)) == [2, 1001]
    archiver.drop()
    assert insert_and_pop(scenario, rollup, ("a", 1.0, 1)) == []


def test_window_in_a_paused_archiver_is_revised_after_the_resume(scenario, grid, rollup):
    archiver = grid.archiver("keep", SELECT_REVISIONS)
    archiver.pause()
    scenario.advance_clock(SECONDS_PER_DAY)
    for value in (1.0, 2.0):
        assert insert_and_pop(scenario, rollup, ("a", value, 1)) == []
    scenario.servlet.restart()
    archiver.resume()
    rollup.flush()
    assert scenario.query_windows("sums") == {("a", 0): (1003, 3), ("a", 60): (5, 1)}
    assert rollup.status()["dropped_tuples"] == 0


def test_restate_publishes_no_partial_sum_for_expired_window(scenario, grid, rollup):
    grid.execute("ALTER TABLE load SET (history_retention = '1d')")
    scenario.advance_clock(SECONDS_PER_DAY)
    scenario.insert_tuples(("a", 1.0, 1), producer=scenario.create_producer(history_retention=7 * SECONDS_PER_DAY))
    rollup.flush()
    with grid.continuous(SELECT_REVISIONS) as consumer:
        window_count, warnings = rollup.restate(scenario.to_datetime(0), scenario.to_datetime(60))
        assert (window_count, len(warnings), drain_values(consumer)) == (0, 1, [])


def test_delete_removes_expired_window_from_latest(scenario, grid, rollup):
    scenario.advance_clock(SECONDS_PER_DAY)
    grid.execute("DELETE FROM load WHERE v = 5")
    assert scenario.query_windows("sums", "latest") == {}
