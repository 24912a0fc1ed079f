import duckdb
import pytest

from rgma_servlet.republishers.uptime_intervals import UptimeIntervals
from tests.harness.load import SECONDS_PER_DAY, SELECT_ALL, expect_error
from tests.republishers.scenario import SUMS_SQL

HIGH_LOAD_SQL = f"{SELECT_ALL} WHERE v > 4"


def query_events(watch, grid):
    watch.flush()
    order = "RgmaTimestamp, split_part(RgmaTupleId, '-', 2)::INTEGER, host"
    return [tuple(row) for row in grid.history(f"SELECT host, event, v FROM {watch.name} ORDER BY {order}")]


def query_alarms(grid, name="hot"):
    return dict(list(grid.latest(f"SELECT host, event FROM {name}")))


def test_enter_and_leave_events_track_latest_tuples(scenario, grid):
    scenario.insert_tuples(("a", 9.0, 0), ("b", 9.0, 0), ("b", 1.0, 1))
    watch = grid.watch("hot", HIGH_LOAD_SQL)
    scenario.insert_tuples(("a", 8.0, 10), ("b", 7.0, 0))  # a still matches; b's tuple is older than its latest.
    assert query_events(watch, grid) == [("a", "enter", 9)]
    scenario.insert_tuples(("a", None, 11))
    scenario.insert_tuples(("b", 5.0, 11), producer="stream")
    assert query_events(watch, grid)[1:] == [("a", "leave", None), ("b", "enter", 5)]
    assert query_alarms(grid) == {"b": "enter"}


def test_key_enters_only_after_matching_for_hold_time(scenario, grid):
    watch = grid.watch("hot", HIGH_LOAD_SQL, hold=1000)
    scenario.insert_tuples(("a", 9.0, 0), ("b", 9.0, 0))
    scenario.advance_clock(600)
    scenario.insert_tuples(("a", 8.0, 1), ("b", 1.0, 1), ("b", 7.0, 2))
    assert query_events(watch, grid) == []
    scenario.servlet.restart()
    scenario.advance_clock(600)
    assert query_events(watch, grid) == [("a", "enter", 8)]
    scenario.advance_clock(600)
    scenario.insert_tuples(("b", 1.0, 3))  # The watch processes the enter and the leave in one step.
    assert query_events(watch, grid)[1:] == [("b", "enter", 7), ("b", "leave", 1)]


@pytest.mark.usefixtures("cache_size")
def test_enter_event_reports_stored_tuple_if_next_one_does_not_match(scenario, grid):
    watch = grid.watch("hot", HIGH_LOAD_SQL, hold=1000)
    for time, v in enumerate((9.0, 8.0)):
        scenario.insert_tuples(("a", v, time))
        assert query_events(watch, grid) == []
    scenario.advance_clock(1000)
    scenario.insert_tuples(("a", 1.0, 2))
    assert query_events(watch, grid) == [("a", "enter", 8), ("a", "leave", 1)]


def test_key_leaves_when_shortened_retention_expires_its_tuple(scenario, grid):
    watch = grid.watch("hot", HIGH_LOAD_SQL)
    scenario.insert_tuples(("a", 9.0, 0))
    assert query_events(watch, grid) == [("a", "enter", 9)]
    grid.execute("ALTER TABLE load SET (latest_retention = '1h')")
    assert query_events(watch, grid)[1:] == [("a", "leave", 9)]


def test_idle_key_becomes_stale_once_until_next_tuple(scenario, grid):
    watch = grid.watch("hot", f"{HIGH_LOAD_SQL} AND host <> 'other'", stale_after=1000)
    scenario.insert_tuples(("a", 9.0, 0), ("b", 1.0, 0), ("other", 1.0, 0))
    for _ in range(2):
        scenario.advance_clock(1000)
        assert query_events(watch, grid) == [("a", "enter", 9), ("a", "stale", 9), ("b", "stale", 1)]
        scenario.servlet.restart()
    assert query_alarms(grid) == {"a": "stale", "b": "stale"}
    scenario.insert_tuples(("a", 8.0, 1), ("b", 2.0, 1))
    assert query_events(watch, grid)[3:] == [("a", "enter", 8), ("b", "leave", 2)]


def test_servlet_downtime_makes_no_key_stale(scenario, grid):
    watch = grid.watch("hot", HIGH_LOAD_SQL, stale_after=1000)
    scenario.insert_tuples(("a", 1.0, 0))
    watch.flush()
    scenario.servlet.stop()
    scenario.advance_clock(SECONDS_PER_DAY)
    scenario.servlet.start()
    assert query_events(watch, grid) == []


def test_idle_time_accumulates_across_restarts(scenario, grid):
    watch = grid.watch("hot", HIGH_LOAD_SQL, stale_after=1000)
    scenario.insert_tuples(("idle", 1.0, 0))
    for restart_index in range(3):
        scenario.insert_tuples(("active", 1.0, restart_index))
        scenario.advance_clock(400)
        assert query_events(watch, grid) == ([("idle", "stale", 1)] if restart_index == 2 else [])
        scenario.servlet.stop()
        scenario.advance_clock(SECONDS_PER_DAY)
        scenario.servlet.start()
    scenario.advance_clock(500)
    assert query_events(watch, grid) == [("idle", "stale", 1)]


@pytest.mark.parametrize("arrival_run", [0, 7, 150])
def test_crash_loop_delays_stale_event_by_bounded_time(arrival_run):
    """The servlet is up for 10 of every 100 microseconds."""
    saved_intervals, start_time = [], 0
    while True:
        uptime = UptimeIntervals(start_time, 1000, saved_intervals)
        saved_intervals = uptime.list_intervals(start_time + 10)
        if start_time >= (arrival_run + 95) * 100:
            ((stale_time,),) = duckdb.sql(f"SELECT {uptime.build_stale_time_sql(str(arrival_run * 100))}").fetchall()
            if stale_time <= start_time + 10:
                break
        start_time += 100
    assert 100 <= start_time // 100 + 1 - arrival_run <= 115
    assert len(saved_intervals) <= 17


def test_a_key_leaves_when_its_tuple_expires_or_is_cleaned_up(scenario, grid):
    watch = grid.watch("hot", HIGH_LOAD_SQL)
    producer = scenario.create_producer(cleanup="v = 9", latest_retention=SECONDS_PER_DAY)
    scenario.insert_tuples(("a", 9.0, 0), ("b", 8.0, 0), producer=producer)
    producer.clean("load")
    watch.flush()
    assert query_alarms(grid) == {"b": "enter"}
    scenario.advance_clock(SECONDS_PER_DAY)
    assert query_events(watch, grid)[2:] == [("a", "leave", 9), ("b", "leave", 8)]


def test_new_watch_loads_tombstones(scenario, grid):
    scenario.insert_tuples(("a", 1.0, 10))
    grid.execute("DELETE FROM load WHERE true")
    watch = grid.watch("hot", HIGH_LOAD_SQL)
    scenario.insert_tuples(("a", 9.0, 0))
    assert query_events(watch, grid) == []


@pytest.mark.parametrize("is_written", [False, True])
def test_event_is_published_exactly_once_after_crash(scenario, grid, is_written):
    watch = grid.watch("hot", HIGH_LOAD_SQL)
    scenario.insert_tuples(("a", 9.0, 0))
    scenario.crash_during_publish(watch, is_written)
    assert query_events(watch, grid) == [("a", "enter", 9)]


def test_watch_supports_rollup_source_and_added_columns(scenario, grid):
    grid.rollup("sums", SUMS_SQL, period=60)
    rollup_watch, watch = grid.watch("busy", "SELECT * FROM sums WHERE v > 4"), grid.watch("hot", HIGH_LOAD_SQL)
    scenario.insert_tuples(("a", 3.0, 0))
    scenario.step_runners()
    grid.execute("ALTER TABLE load ADD COLUMN note TEXT")
    scenario.insert_tuples(("a", 5.0, 1))
    assert (query_events(rollup_watch, grid), query_events(watch, grid)) == ([("a", "enter", 8)], [("a", "enter", 5)])
    scenario.insert_tuples(("a", 1.0, 60))
    assert query_events(rollup_watch, grid)[1:] == [("a", "leave", 1)]


@pytest.mark.usefixtures("cache_size")
def test_watch_tracks_null_group_of_rollup(scenario, grid):
    grid.rollup("sums", "SELECT nullif(host, 'a') AS host, sum(v) AS v FROM load GROUP BY 1", period=60)
    watch = grid.watch("busy", "SELECT * FROM sums WHERE v > 4")
    for v in (5.0, 1.0, -3.0):
        scenario.insert_tuples(("a", v, 0))
        watch.flush()
    assert query_events(watch, grid) == [(None, "enter", 5), (None, "leave", 3)]


def test_latest_archiver_of_watch_has_only_active_alarms(scenario, grid):
    watch = grid.watch("hot", HIGH_LOAD_SQL)
    scenario.insert_tuples(("a", 9.0, 0), ("b", 9.0, 0), ("a", 1.0, 1))
    watch.flush()
    grid.archiver("newest", "SELECT * FROM hot", kind="latest").flush()
    grid.execute("ALTER TABLE hot SET (latest_retention = '1d')")
    assert query_alarms(grid) == {"b": "enter"}


def test_invalid_definition_is_rejected(grid):
    grid.execute("CREATE TABLE notes (event TEXT)")
    grid.execute("CREATE VIEW keyless AS SELECT v FROM load")
    for name, sql, code in (
        ("hot", "SELECT * FROM notes", "no_primary_key"),
        ("hot", "SELECT * FROM keyless", "no_primary_key"),
        ("hot", "SELECT v + 1 FROM load", "unsupported_sql"),
        ("notes", HIGH_LOAD_SQL, "table_exists"),
        ("RgmaHot", HIGH_LOAD_SQL, "reserved_name"),
    ):
        with expect_error(code):
            grid.watch(name, sql)
