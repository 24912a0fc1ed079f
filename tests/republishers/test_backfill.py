"""A new archiver backfills from the log the tuples that no store has."""

import pytest

from tests.harness.load import SECONDS_PER_DAY, SELECT_ALL, query_history_values, query_latest_values, run_trim_jobs

UNSTORED_KINDS = {"history": ["resilient", "stream", "latest"], "latest": ["resilient", "stream", "history"]}


@pytest.mark.parametrize("kind", UNSTORED_KINDS["history"])
def test_history_archiver_backfills_each_logged_tuple_once(scenario, grid, kind):
    scenario.insert_tuples(("a", 1.0, 0), ("b", 2.0, 1), producer=kind)
    scenario.insert_tuples(("c", 3.0, 2))
    grid.archiver("low", f"{SELECT_ALL} WHERE v < 2")
    assert query_history_values(grid) == [1, 3]
    grid.archiver("keep", SELECT_ALL)
    grid.archiver("low").drop()
    scenario.insert_tuples(("a", 4.0, 3), producer=kind)
    assert (query_history_values(grid), grid.history(SELECT_ALL).warnings) == ([1, 2, 3, 4], [])


@pytest.mark.parametrize("kind", UNSTORED_KINDS["latest"])
def test_latest_archiver_backfills_newest_logged_tuples(scenario, grid, kind):
    scenario.insert_tuples(("a", 1.0, 0), ("b", 2.0, 5))
    scenario.insert_tuples(("a", 3.0, 1), ("b", 4.0, 1), ("c", 5.0, 1), ("c", 6.0, 1), producer=kind)
    grid.archiver("keep", SELECT_ALL, kind="latest")
    assert (query_latest_values(grid), grid.latest(SELECT_ALL).warnings) == ({"a": 3, "b": 2, "c": 6}, [])


def test_deleted_tuples_are_not_backfilled(scenario, grid):
    scenario.insert_tuples(("a", 1.0, 0), ("a", 9.0, 1), ("b", 2.0, 1), producer="resilient")
    grid.execute("DELETE FROM load WHERE v = 9")
    grid.execute("ALTER TABLE load ADD COLUMN note TEXT")
    for kind in ("history", "latest"):
        grid.archiver(kind, SELECT_ALL, kind=kind)
    assert (query_history_values(grid), query_latest_values(grid)) == ([1, 2], {"b": 2})


def test_row_rule_of_creator_applies(scenario, grid):
    grid.execute("GRANT SELECT ON load TO alice WHERE host = 'a'")
    scenario.insert_tuples(("a", 1.0, 0), ("b", 2.0, 0), producer="resilient")
    scenario.connect_as("alice", "creator").archiver("keep", SELECT_ALL)
    assert query_history_values(grid) == [1]


@pytest.mark.parametrize("kind", ["history", "latest"])
def test_warning_persists_for_trimmed_tuples(no_replay_scenario, kind):
    scenario, grid = no_replay_scenario, no_replay_scenario.grid
    for host, value in (("a", 1.0), ("b", 2.0)):
        scenario.insert_tuples((host, value, scenario.now), producer="resilient")
    run_trim_jobs(scenario.servlet)
    grid.archiver("keep", SELECT_ALL, kind=kind, retention=SECONDS_PER_DAY)
    scenario.servlet.restart()
    result = getattr(grid, kind)(SELECT_ALL)
    assert [row.v for row in result] == [2]
    (warning,) = result.warnings
    assert warning.startswith("archiver keep lacks")
    assert f"keeps no {kind} tuples" in warning
    scenario.advance_clock(2 * SECONDS_PER_DAY)
    assert getattr(grid, kind)(SELECT_ALL).warnings == []


def test_no_warning_if_trimmed_tuples_are_stored_or_archived(no_replay_scenario):
    scenario, grid = no_replay_scenario, no_replay_scenario.grid
    scenario.insert_tuples(("a", 1.0, 0))
    scenario.insert_tuples(("a", 2.0, 0), producer="resilient")
    run_trim_jobs(scenario.servlet)
    first_archiver = grid.archiver("first", SELECT_ALL)
    scenario.insert_tuples(("a", 3.0, 0), producer="resilient")
    first_archiver.flush()
    run_trim_jobs(scenario.servlet)
    grid.archiver("second", SELECT_ALL)
    first_archiver.drop()
    assert (query_history_values(grid), grid.history(SELECT_ALL).warnings) == ([1, 2, 3], [])
