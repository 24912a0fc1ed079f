import http.client
import json

import pytest

from tests.harness import sockets
from tests.harness.load import (
    SECONDS_PER_DAY,
    SELECT_ALL,
    drain_values,
    expect_error,
    query_history_values,
    query_latest_values,
    run_trim_jobs,
)
from tests.republishers.scenario import HOUR, SUMS_SQL, build_sums_sql


def delete_tuples(grid, where, params=None):
    result = grid.execute(f"DELETE FROM load WHERE {where}", params)
    return next(iter(result)).deleted, result.warnings


def replay_log(grid):
    with grid.continuous(SELECT_ALL, since=SECONDS_PER_DAY) as consumer:
        return drain_values(consumer)


def test_delete_affects_history_latest_and_replay_but_not_later_tuples(scenario, grid):
    scenario.insert_tuples(("a", 1.0, 0), ("a", 9.0, 1), ("b", None, 1))
    scenario.insert_tuples(("c", 9.0, 1), producer="latest")
    assert replay_log(grid) == [1, 9, None, 9]
    assert delete_tuples(grid, "v > ?", [5]) == (2, [])
    scenario.insert_tuples(("d", 9.0, 2))
    for _ in range(2):
        assert (query_history_values(grid), replay_log(grid)) == ([1, 9, None], [1, None, 9])
        assert query_latest_values(grid) == {"b": None, "d": 9}
        scenario.servlet.restart()


@pytest.mark.parametrize(
    "where",
    [
        "RgmaProducer = '{id}'",
        "RgmaTupleId LIKE '%-1-0'",
        "RgmaTimestamp > now() - INTERVAL 1 HOUR",
        "TRY_CAST(host AS INT) = 7",
        "host::INT = 7 AND v = 2",
        "(host <> 'a' AND host::INT = 7) OR v > 5",
        "CASE WHEN host <> 'a' THEN host::INT = 7 END",
    ],
)
def test_delete_supports_metadata_and_cast_conditions(scenario, grid, where):
    scenario.insert_tuples(("a", 1.0, 0))
    scenario.insert_tuples(("7", 2.0, scenario.now), producer=(bad_producer := scenario.create_producer()))
    assert delete_tuples(grid, where.format(id=bad_producer.id))[0] == 1
    assert query_history_values(grid) == replay_log(grid) == [1]


@pytest.mark.parametrize("where", ["host::INTEGER > 5 OR v = 2", "v = 2 OR host::INTEGER > 5", "host::INTEGER > 5"])
@pytest.mark.parametrize("location", ["history", "latest", "archiver", "log"])
def test_condition_that_fails_on_a_tuple_deletes_nothing(no_replay_scenario, location, where):
    scenario, grid = no_replay_scenario, no_replay_scenario.grid
    if location == "archiver":
        grid.archiver("keep", SELECT_ALL)
    scenario.insert_tuples(("n/a", 2.0, 0), producer=location if location in ("history", "latest") else "resilient")
    scenario.insert_tuples(("7", 1.0, 0))
    if location != "log":
        scenario.step_runners()
        run_trim_jobs(scenario.servlet)
    original_rows = query_history_values(grid), query_latest_values(grid)
    with expect_error("evaluation_failed", "nothing was deleted.*'n/a'"):
        delete_tuples(grid, where)
    assert (query_history_values(grid), query_latest_values(grid)) == original_rows
    delete_tuples(grid, "v = 2")
    assert delete_tuples(grid, where)[0] == 1


def test_condition_is_not_evaluated_on_tuples_that_a_row_rule_hides(scenario, grid):
    grid.execute("GRANT SELECT ON load TO alice WHERE v < 5")
    grid.execute("GRANT DELETE ON load TO alice")
    scenario.insert_tuples(("7", 1.0, 0), ("secret", 9.0, 0))
    scenario.insert_tuples(("secret", 8.0, 0), producer="resilient")
    assert delete_tuples(scenario.connect_as("alice"), "host::INTEGER > 5 OR v > 5")[0] == 1
    assert query_history_values(grid) == [9]


def test_delete_removes_all_tuples(scenario, grid):
    scenario.insert_tuples(("a", 1.0, 0), ("b", 2.0, 0))
    assert delete_tuples(grid, "true")[0] == 2
    assert (query_history_values(grid), query_latest_values(grid), replay_log(grid)) == ([], {}, [])


@pytest.mark.parametrize("is_paused", [False, True])
def test_delete_applies_to_archivers(scenario, grid, is_paused):
    archivers = [grid.archiver(kind, SELECT_ALL, kind=kind) for kind in ("history", "latest")]
    scenario.insert_tuples(("a", 1.0, 0), ("a", 9.0, 1), ("b", 2.0, 1), producer="stream")
    scenario.step_runners()
    for archiver in archivers * is_paused:
        archiver.pause()
    count, warnings = delete_tuples(grid, "v = 9")
    assert (count, len(warnings)) == (1, 2 * is_paused)
    scenario.servlet.restart()
    assert (query_history_values(grid), query_latest_values(grid)) == ([1, 2], {"b": 2})
    scenario.insert_tuples(("c", 9.0, 2), producer="stream")
    for archiver in archivers:
        archiver.resume()
    assert (query_history_values(grid), query_latest_values(grid)) == ([1, 2, 9], {"b": 2, "c": 9})


@pytest.mark.parametrize("is_paused", [False, True])
def test_delete_restates_rollups_and_clears_alarms(scenario, grid, is_paused):
    minutes = grid.rollup("minutes", SUMS_SQL, period=60)
    hours = grid.rollup("hours", build_sums_sql("minutes"), period=HOUR)
    grid.watch("hot", f"{SELECT_ALL} WHERE v > 4")
    scenario.insert_tuples(("a", 1.0, 0), ("a", 9.0, 1), ("b", 9.0, 60))
    hours.flush()
    if is_paused:
        minutes.pause()
    scenario.insert_tuples(("a", 9.0, 120))
    assert delete_tuples(grid, "v = 9")[0] == 3
    if is_paused:
        minutes.resume()
        hours.flush()
    assert (
        scenario.query_windows("minutes")
        == scenario.query_windows("hours")
        == scenario.query_windows("hours", "latest")
        == {("a", 0): (1, 1)}
    )
    assert list(grid.latest("SELECT * FROM hot")) == []


def test_delete_restates_only_windows_with_complete_history(scenario, grid):
    grid.rollup("minutes", SUMS_SQL, period=60)
    scenario.insert_tuples(("a", 1.0, 0), ("a", 9.0, 1), ("a", 9.0, 60))
    scenario.insert_tuples(("a", 2.0, 61), producer="resilient")
    _, (window_warning, unstored_warning) = delete_tuples(grid, "v = 9")
    assert f"at {scenario.to_datetime(60).isoformat()} was not restated" in window_warning
    assert scenario.query_windows("minutes") == {("a", 0): (1, 1), ("a", 60): (11, 2)}
    assert grid.rollups()[0]["warnings"] == [window_warning]
    assert delete_tuples(grid, "v = 2") == (0, [unstored_warning])
    assert delete_tuples(grid, "RgmaTimestamp >= ?", [scenario.to_datetime(62)]) == (0, [])


def test_retried_delete_removes_no_later_tuple(scenario, grid):
    def send_delete(sql="DELETE FROM load WHERE v = 9"):
        request = {"sql": sql, "key": "once"}
        with (
            sockets.send_raw_post(scenario.servlet, "/v1/sql", request) as connection,
            http.client.HTTPResponse(connection) as response,
        ):
            response.begin()
            return json.load(response)

    scenario.insert_tuples(("a", 9.0, 0))
    assert send_delete()["rows"] == [{"deleted": 1}]
    scenario.insert_tuples(("a", 9.0, 1))
    scenario.servlet.restart()
    assert send_delete()["rows"] == [{"deleted": 0}]
    assert "key_conflict" in str(send_delete("DELETE FROM load WHERE true"))
    assert query_history_values(grid) == [9]


@pytest.mark.parametrize(
    ("sql", "code"),
    [
        ("DELETE FROM load WHERE w = 1", "unknown_column"),
        ("DELETE FROM load WHERE v IN (SELECT 1)", "unsupported_sql"),
        ("DELETE FROM RgmaProducers WHERE true", "reserved_name"),
    ],
)
def test_invalid_delete_is_rejected(grid, sql, code):
    with expect_error(code):
        grid.execute(sql)


def test_status_reports_cleanup_that_fails_on_a_tuple(scenario, grid):
    predicate = "host::INTEGER > 5"
    producers = [scenario.create_producer(cleanup=predicate, cleanup_interval=HOUR) for _ in range(2)]
    archiver = grid.archiver("keep", SELECT_ALL, cleanup=predicate, cleanup_interval=HOUR)
    scenario.insert_tuples(("7", 1.0, 0), ("n/a", 2.0, 0), producer=producers[0])
    scenario.insert_tuples(("8", 3.0, 0), producer=producers[1])

    def run_cleanups():
        scenario.advance_clock(HOUR)
        scenario.servlet.run_jobs("cleanup")
        archiver.flush()
        errors = {rule["producer"]: rule["error"] for rule in grid.status()["cleanups"]}
        return [errors[producer.id] for producer in producers], archiver.status()["warnings"]

    (error, other_error), (warning,) = run_cleanups()
    ((value, tuple_id),) = grid.history("SELECT v, RgmaTupleId FROM load")
    assert (value, tuple_id in error, other_error, tuple_id in warning) == (2, True, None, True)
    delete_tuples(grid, "v = 2")
    assert run_cleanups() == ([None, None], [])
