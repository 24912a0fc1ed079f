import statistics

import pytest

from tests.harness.load import SECONDS_PER_DAY, SELECT_ALL, expect_error, query_history_values, run_trim_jobs
from tests.republishers.scenario import HOUR, SUMS_SQL, build_sums_sql


@pytest.fixture
def rollup_levels(grid):
    return grid.rollup("minutes", SUMS_SQL, period=60), grid.rollup("hours", build_sums_sql("minutes"), period=HOUR)


def pop_revisions(consumer):
    return [(row.v, row.n) for row in consumer.pop(timeout=0)]


def test_late_tuple_is_merged_into_its_window_at_every_level(scenario, grid, rollup_levels):
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 59.999999), ("a", 8.0, 1800))
    rollup_levels[1].flush()
    scenario.insert_tuples(("a", 4.0, 20))
    rollup_levels[1].flush()
    assert scenario.query_windows("minutes") == {("a", 0): (7, 3), ("a", 1800): (8, 1)}
    assert scenario.query_windows("minutes", "latest") == {("a", 1800): (8, 1)}
    assert scenario.query_windows("hours") == {("a", 0): (15, 4)}


@pytest.mark.parametrize("is_written", [False, True])
def test_crash_during_commit_counts_no_tuple_twice(scenario, rollup_levels, is_written):
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 1))
    scenario.crash_during_publish(rollup_levels[0], is_written)
    scenario.insert_tuples(("a", 3.0, 2))
    rollup_levels[1].flush()
    assert scenario.query_windows("minutes") == scenario.query_windows("hours") == {("a", 0): (6, 3)}


def test_new_rollup_loads_history_and_archivers(scenario, grid):
    grid.archiver("keep", SELECT_ALL)
    scenario.insert_tuples(("a", 1.0, 0))
    scenario.insert_tuples(("a", 2.0, 1), producer="stream")
    grid.rollup("minutes", SUMS_SQL, period=60)
    hours = grid.rollup("hours", build_sums_sql("minutes"), period=HOUR)
    scenario.insert_tuples(("a", 4.0, 2))
    hours.flush()
    assert scenario.query_windows("minutes") == scenario.query_windows("hours") == {("a", 0): (7, 3)}


def test_window_is_flushed_when_idle_and_once_per_period(scenario, grid):
    grid.rollup("sums", SUMS_SQL, period=HOUR, idle_flush=1000)
    scenario.insert_tuples(("a", 1.0, 0))
    scenario.step_runners()
    assert scenario.query_windows("sums") == {}
    scenario.advance_clock(1000)
    scenario.step_runners()
    assert scenario.query_windows("sums") == {("a", 0): (1, 1)}
    for expected in (1, 1, 1, 1, 6):
        scenario.insert_tuples(("a", 1.0, 0))
        scenario.step_runners()
        assert scenario.query_windows("sums") == {("a", 0): (expected, expected)}
        scenario.advance_clock(900)


def test_open_windows_are_bounded_and_the_oldest_are_written_first(scenario, grid):
    rollup = grid.rollup("sums", SUMS_SQL, period=600, idle_flush=SECONDS_PER_DAY, max_elements=3)
    with grid.continuous("SELECT * FROM sums") as consumer:
        for _ in range(2):
            scenario.insert_tuples(*(("a", float(v), v * 600) for v in (4, 1, 3, 0, 2)))
            scenario.step_runners()
        assert pop_revisions(consumer) == [(v * n, n) for n in (1, 2) for v in range(5)]
    assert rollup.restate(scenario.to_datetime(0), scenario.to_datetime(HOUR)) == (5, [])
    assert scenario.query_windows("sums") == {("a", v * 600): (v * 2, 2) for v in range(5)}


def test_overflow_while_merging_with_stored_window_gives_null(scenario, grid):
    rollup = grid.rollup("sums", "SELECT sum(v) s, stddev(v) d, max(v) hi, count(v) n FROM load", period=60)
    for v in (1e308, 1.5e308, None, -1e308):
        scenario.insert_tuples(("a", v, 0))
        rollup.flush()
    assert list(grid.history("SELECT s, d, hi, n FROM sums")) == [(None, None, 1.5e308, 3)]


def test_every_aggregate_supports_null_groups_and_no_grouping(scenario, grid):
    grid.execute("CREATE TABLE jobs (site TEXT, size INTEGER, name TEXT)")
    aggregates = "count(*) n, count(size) c, sum(size) s, min(name) lo, max(size) hi, avg(size) m, stddev(size) d"
    merged = "count(*) n, sum(c) c, sum(s) s, min(lo) lo, max(hi) hi, avg(m) m, stddev(d) d"
    grid.rollup("sites", f"SELECT site, {aggregates} FROM jobs GROUP BY site", period=SECONDS_PER_DAY * 10**4)
    total_rollup = grid.rollup("totals", f"SELECT {merged} FROM sites", period=SECONDS_PER_DAY * 10**4)
    sizes = [10**9 + 1, 10**9 + 2, 10**9 + 6]
    for values in ((None, sizes[0], "b"), (None, sizes[1], "a"), ("RAL", None, None), ("RAL", sizes[2], "c")):
        grid.execute("INSERT INTO jobs VALUES (?, ?, ?)", values)
        total_rollup.flush()
    for query in (grid.history, grid.latest):
        assert list(query("SELECT site, n, c, lo FROM sites ORDER BY site")) == [("RAL", 2, 1, "c"), (None, 2, 2, "a")]
        (row,) = query("SELECT * FROM totals")
        assert row[:6] == (4, 3, sum(sizes), "a", sizes[2], 10**9 + 3)
        assert row.d == pytest.approx(statistics.stdev(sizes))


def test_overflow_and_cast_errors_do_not_stop_rollup(scenario, grid):
    sql = "SELECT sum(v) s, stddev(v) d, max(v) hi, sum(CAST(host AS INTEGER)) h, min(1 / (v - v)) q FROM load"
    rollup = grid.rollup("extremes", sql, period=60)
    for host in ("7", "a"):
        scenario.insert_tuples((host, 1.7e308, 0), (host, 1.0, 0))
        rollup.flush()
    assert list(grid.history("SELECT s, d, hi, h, q FROM extremes")) == [(None, None, 1.7e308, 14, None)]


def test_resilient_producer_retains_only_aggregates(no_replay_scenario):
    scenario, grid = no_replay_scenario, no_replay_scenario.grid
    rollup = grid.rollup("sums", SUMS_SQL, period=60)
    for v in (1.0, 2.0, 3.0):
        scenario.insert_tuples(("a", v, v), producer="resilient")
        rollup.flush()
        run_trim_jobs(scenario.servlet)
    scenario.servlet.restart()
    assert rollup.restate(scenario.to_datetime(0), scenario.to_datetime(60)).windows == 0
    assert (query_history_values(grid), scenario.query_windows("sums")) == ([], {("a", 0): (6, 3)})


def test_window_with_cleaned_up_tuples_is_not_restated(scenario, grid, rollup_levels):
    producer = scenario.create_producer(cleanup="v = 1")
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 1), ("a", 4.0, 60), producer=producer)
    producer.clean("load")
    windows, (warning,) = rollup_levels[0].restate(scenario.to_datetime(0), scenario.to_datetime(HOUR))
    assert windows == 1
    assert f"at {scenario.to_datetime(0).isoformat()} was not restated: it counts 2 tuples" in warning
    assert scenario.query_windows("minutes") == {("a", 0): (3, 2), ("a", 60): (4, 1)}
    assert scenario.query_windows("hours") == {("a", 0): (7, 3)}


def test_restate_includes_imported_tuples_at_every_level(scenario, grid, rollup_levels):
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 1))
    exported = grid.history("SELECT *, RgmaInsertTime, RgmaProducer, RgmaTupleId FROM load").to_arrow()
    grid.execute("DELETE FROM load WHERE v = 2")
    grid.import_tuples("load", exported)
    assert rollup_levels[0].restate(scenario.to_datetime(30), scenario.to_datetime(31)) == (1, [])
    assert scenario.query_windows("minutes") == scenario.query_windows("hours") == {("a", 0): (3, 2)}


def test_streams_deliver_revisions_and_archivers_replace(scenario, grid):
    rollup = grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY)
    paused_archiver, archiver = (grid.archiver(name, "SELECT * FROM sums") for name in ("stale", "keep"))
    with grid.continuous("SELECT * FROM sums") as consumer:
        scenario.insert_tuples(("a", 1.0, 0))
        paused_archiver.flush()
        paused_archiver.pause()
        scenario.insert_tuples(("a", 2.0, 0))
        archiver.flush()
        scenario.advance_clock(SECONDS_PER_DAY)
        scenario.insert_tuples(("a", 4.0, 0))
        rollup.flush()
        assert pop_revisions(consumer) == [(1, 1), (3, 2), (7, 3)]
    assert scenario.query_windows("sums") == {("a", 0): (7, 3)}


@pytest.mark.parametrize("kind", ["history", "latest"])
@pytest.mark.parametrize("query", ["continuous", "history"])
@pytest.mark.parametrize("is_paused", [False, True])
def test_archiver_returns_no_emptied_row(scenario, grid, kind, query, is_paused):
    rollup = grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY)
    grid.execute("ALTER TABLE sums SET (latest_retention = '1d')")
    scenario.insert_tuples(("a", 1.0, 60), ("b", 2.0, 0))
    rollup.flush()
    archiver = grid.archiver("copy", "SELECT * FROM sums", kind=kind, query=query)
    if is_paused:
        archiver.pause()
    grid.execute("DELETE FROM load WHERE host = 'a'")
    scenario.advance_clock(8 * SECONDS_PER_DAY)
    scenario.servlet.run_jobs("apply", "retention")
    assert scenario.query_windows("sums", kind) == {("b", 0): (2, 1)}
    archiver.resume()
    assert scenario.query_windows("sums", kind) == {("b", 0): (2, 1)}


def test_higher_rollup_does_not_need_lower_history(scenario, grid):
    grid.rollup("minutes", SUMS_SQL, period=60, history_retention=HOUR)
    hours = grid.rollup("hours", build_sums_sql("minutes"), period=HOUR)
    for v in (1.0, 2.0):
        scenario.insert_tuples(("a", v, 0))
        hours.flush()
    assert (scenario.query_windows("minutes"), scenario.query_windows("hours")) == ({}, {("a", 0): (3, 2)})
    assert scenario.query_windows("minutes", "latest") == {("a", 0): (3, 2)}
    assert hours.restate(scenario.to_datetime(0), scenario.to_datetime(1)).windows == 0


def test_changing_retention_preserves_windows(scenario, grid):
    rollup = grid.rollup("sums", SUMS_SQL, period=60)
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, -SECONDS_PER_DAY), producer="resilient")
    rollup.flush()
    with expect_error("name_conflict", "history_retention"):
        grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY)
    grid.rollup("sums", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY, replace=True)
    assert scenario.query_windows("sums") == {("a", 0): (1, 1)}


def test_source_table_can_be_altered_but_not_dropped(scenario, grid, rollup_levels):
    scenario.insert_tuples(("a", 1.0, 0))
    rollup_levels[1].flush()
    grid.execute("ALTER TABLE load ADD COLUMN n TEXT")
    scenario.insert_tuples(("a", 2.0, 0))
    rollup_levels[1].flush()
    assert scenario.query_windows("hours") == {("a", 0): (3, 2)}
    for drop in (lambda: grid.execute("DROP TABLE load"), rollup_levels[0].drop):
        with expect_error("in_use"):
            drop()
    rollup_levels[1].drop()
    grid.execute("DROP TABLE minutes")
    assert grid.rollups() == []


def test_rollup_table_is_read_only_and_hides_state_columns(scenario, grid, rollup_levels):
    for sql in ("INSERT INTO minutes VALUES ('a', 1, 1)", "DELETE FROM minutes WHERE true"):
        with expect_error("bad_request", "is a rollup"):
            grid.execute(sql)
    with expect_error("bad_definition"):
        grid.execute("ALTER TABLE minutes ADD COLUMN x TEXT")
    assert [row.name for row in grid.execute("DESCRIBE minutes")] == ["host", "v", "n", "RgmaTimestamp"]
    for access_hidden_column in (
        lambda: grid.history("SELECT RgmaCount FROM minutes"),
        lambda: grid.continuous("SELECT * FROM minutes WHERE RgmaState1s > 0"),
        lambda: grid.execute("CREATE VIEW exposed AS SELECT RgmaCount FROM minutes"),
        lambda: grid.watch("exposed", "SELECT RgmaCount FROM minutes"),
        lambda: grid.rollup("exposed", "SELECT sum(RgmaCount) AS c FROM minutes", period=60),
        lambda: grid.archiver("exposed", "SELECT * FROM minutes", cleanup="RgmaCount = 1"),
    ):
        with expect_error("unknown_column"):
            access_hidden_column()


@pytest.mark.parametrize(
    ("sql", "period"),
    [
        ("SELECT host FROM load GROUP BY host", 60),
        ("SELECT host, sum(v) FROM load", 60),
        ("SELECT sum(v) FROM load GROUP BY host", 60),
        ("SELECT median(v) FROM load", 60),
        ("SELECT count(DISTINCT v) FROM load", 60),
        ("SELECT sum(v) + 1 AS s FROM load", 60),
        ("SELECT sum(v) FILTER (WHERE v > 1) AS s FROM load", 60),
        ("SELECT sum(host) FROM load", 60),
        ("SELECT sum(v) FROM load HAVING sum(v) > 1", 60),
        ("SELECT avg(v) FROM minutes", 60),
        ("SELECT sum(v) FROM minutes WHERE n > 1", 60),
        ("SELECT sum(v) FROM minutes", 90),
    ],
)
def test_unmergeable_query_is_rejected(grid, sql, period):
    grid.rollup("minutes", SUMS_SQL, period=60)
    with expect_error("unsupported_sql" if period == 60 else "bad_request"):
        grid.rollup("bad", sql, period=period)
