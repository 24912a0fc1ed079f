"""Roll-ups that spill their open windows, and publish them in several records."""

import pytest

from rgma_servlet.republishers import sorted_runs
from tests.harness.load import SECONDS_PER_DAY, expect_error, get_log_range, run_trim_jobs
from tests.republishers.scenario import HOUR, SUMS_SQL, Scenario, build_sums_sql

pytestmark = pytest.mark.usefixtures("low_spill_threshold")

HOSTS = "abcdefghijkl"
# A flush of one state for each host has this many staged records, and as many with revisions.
BATCH_COUNT = 3


def create_levels(grid):
    return grid.rollup("minutes", SUMS_SQL, period=60), grid.rollup("hours", build_sums_sql("minutes"), period=HOUR)


def insert_round(scenario, v=1.0, time=0, **options):
    scenario.insert_tuples(*((host, v, time) for host in reversed(HOSTS)), **options)


def build_windows(total, count):
    return {(host, 0): (total, count) for host in HOSTS}


def advance_to_second(scenario, second):
    """Advance the clock to the next time that is `second` past a minute."""
    scenario.advance_clock((second - scenario.now) % 60)


def test_each_row_gets_one_revision_and_the_oldest_come_first(scenario, grid):
    advance_to_second(scenario, 1)
    rollup = grid.rollup("sums", SUMS_SQL, period=600, idle_flush=SECONDS_PER_DAY)
    with grid.continuous("SELECT * FROM sums") as consumer:
        for time in (600, 0, 1200) * 2:
            insert_round(scenario, time=time)
            scenario.step_runners()
        assert scenario.query_windows("sums") == {}
        rollup.flush()
        revisions = [row for rows in iter(lambda: list(consumer.pop(timeout=0)), []) for row in rows]
    assert [(row.RgmaTimestamp, row.n) for row in revisions] == [
        (scenario.to_datetime(time), 2) for time in (0, 600, 1200) for _ in HOSTS
    ]
    assert scenario.query_windows("sums", "latest") == {(host, 1200): (2, 2) for host in HOSTS}


@pytest.mark.parametrize(("period", "end_second"), [(20, 20), (SECONDS_PER_DAY, 60)])
def test_spilled_windows_are_written_when_the_period_or_minute_ends(scenario, grid, period, end_second):
    grid.rollup("sums", SUMS_SQL, period=period, idle_flush=SECONDS_PER_DAY)
    for second, expected_count in ((10, 0), (end_second - 5, 0), (end_second + 1, 3 * len(HOSTS))):
        advance_to_second(scenario, second)
        insert_round(scenario)
        scenario.step_runners()
        assert sum(count for _, count in scenario.query_windows("sums").values()) == expected_count


@pytest.mark.parametrize("is_large", [False, True])
def test_only_a_large_rollup_waits_for_the_open_windows_of_a_lower_one(scenario, grid, is_large):
    advance_to_second(scenario, 1)
    minutes, _ = create_levels(grid)
    scenario.insert_tuples(*((host, 1.0, 0) for host in (HOSTS if is_large else "a")))
    minutes.flush()
    for _ in range(2):
        scenario.insert_tuples(("a", 1.0, 0))
        scenario.step_runners()
        scenario.advance_clock(2)
    assert scenario.query_windows("hours") == ({} if is_large else {("a", 0): (1, 1)})
    for _ in range(2):
        scenario.step_runners()
        scenario.advance_clock(2)
    assert scenario.query_windows("hours")["a", 0] == (3, 3)


@pytest.mark.parametrize(("settings", "max_run_count"), [({"max_spill_size": 1}, 64), ({}, 1)])
def test_windows_are_written_when_no_more_can_be_spilled(start_embedded, monkeypatch, settings, max_run_count):
    monkeypatch.setattr(sorted_runs, "_MAX_RUN_COUNT", max_run_count)
    scenario = Scenario(start_embedded(**settings))
    scenario.grid.rollup("sums", SUMS_SQL, period=HOUR, idle_flush=SECONDS_PER_DAY)
    insert_round(scenario)
    scenario.step_runners()
    assert scenario.query_windows("sums") == build_windows(1, 1)


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("successful_count", range(2 * BATCH_COUNT))
def test_crash_at_each_record_counts_every_tuple_once(scenario, grid, successful_count, is_written):
    minutes, hours = create_levels(grid)
    insert_round(scenario, 1.0)
    hours.flush()
    insert_round(scenario, 2.0)
    scenario.crash_during_publish(minutes, is_written, successful_count)
    insert_round(scenario, 4.0)
    hours.flush()
    assert scenario.query_windows("minutes") == scenario.query_windows("hours") == build_windows(7, 3)


@pytest.mark.parametrize("successful_count", [1, BATCH_COUNT + 1])
@pytest.mark.parametrize("is_paused", [False, True])
def test_delete_corrects_an_interrupted_flush(scenario, grid, successful_count, is_paused):
    minutes, hours = create_levels(grid)
    insert_round(scenario, 1.0)
    insert_round(scenario, 2.0)
    scenario.fail_publish(minutes, False, successful_count)
    if is_paused:
        minutes.pause()
    grid.execute("DELETE FROM load WHERE v = 2")
    minutes.resume()
    hours.flush()
    assert scenario.query_windows("minutes") == scenario.query_windows("hours") == build_windows(1, 1)


def test_staged_records_are_retained_until_they_are_published(no_replay_scenario):
    scenario, grid = no_replay_scenario, no_replay_scenario.grid
    rollup = grid.rollup("sums", SUMS_SQL, period=60)
    insert_round(scenario, producer="resilient")
    scenario.fail_publish(rollup, False, BATCH_COUNT + 1)
    assert 0 < len(scenario.query_windows("sums")) < len(HOSTS)
    run_trim_jobs(scenario.servlet)
    scenario.servlet.restart()
    run_trim_jobs(scenario.servlet)
    rollup.flush()
    assert (scenario.query_windows("sums"), rollup.status()["lost_records"]) == (build_windows(1, 1), 0)
    run_trim_jobs(scenario.servlet)
    assert tuple(get_log_range(grid, "sums")) == (2 * BATCH_COUNT - 1, 2 * BATCH_COUNT)


def test_flush_continues_past_a_lost_staged_record(no_replay_scenario):
    scenario = no_replay_scenario
    rollup = scenario.grid.rollup("sums", SUMS_SQL, period=60)
    insert_round(scenario)
    scenario.fail_publish(rollup, False, BATCH_COUNT + 1)
    scenario.servlet.run_jobs("apply")
    (runner,) = scenario.servlet.servlet.republishers.supervisor.runners.values()
    runner.target.segments.trim(2)
    rollup.flush()
    assert rollup.status()["lost_records"] == 1
    assert scenario.query_windows("sums") == {(host, 0): (1, 1) for host in "abcdijkl"}


def test_flush_larger_than_max_log_size_finishes(start_embedded):
    scenario = Scenario(start_embedded(segment_size=1, replay_size=1, max_log_size=2048))
    rollup = scenario.grid.rollup("sums", SUMS_SQL, period=60)
    for _ in range(2):
        insert_round(scenario)
        rollup.flush()
    assert scenario.query_windows("sums") == build_windows(2, 2)


def test_late_tuples_for_expired_windows_are_dropped_once(scenario, grid):
    rollup = grid.rollup("sums", SUMS_SQL, period=60, history_retention=HOUR)
    for time in (0, 60):
        insert_round(scenario, time=time)
        rollup.flush()
    insert_round(scenario, time=0)
    insert_round(scenario, time=60)
    scenario.crash_during_publish(rollup, True, 2 * BATCH_COUNT + 1)
    rollup.flush()
    assert rollup.status()["dropped_tuples"] == len(HOSTS)
    assert scenario.query_windows("sums", "latest") == {(host, 60): (2, 2) for host in HOSTS}


@pytest.mark.parametrize(
    ("column_type", "values"),
    [
        ("TEXT", ["", "a", "B", "é", "\uffff", "😀"]),
        ("DOUBLE", [-1e300, -0.0, 0.0, 0.5, 2.0]),
        ("INTEGER", [-5, 0, 7, 2**31 - 1]),
        ("BOOLEAN", [False, True]),
        ("DATE", ["0001-01-01", "1969-12-31", "9999-12-31"]),
        ("TIME", ["00:00:00", "12:00:00.000001", "23:59:59"]),
        ("TIMESTAMP", ["1960-01-01T00:00:00Z", "2026-01-01T00:00:00.000001Z"]),
    ],
)
def test_groups_of_every_type_merge_across_runs(scenario, grid, column_type, values):
    advance_to_second(scenario, 1)
    grid.execute(f"CREATE TABLE typed (k {column_type}, part INTEGER)")
    sql = "SELECT k, part, count(*) AS n FROM typed GROUP BY k, part"
    rollup = grid.rollup("counts", sql, period=SECONDS_PER_DAY * 10**4, idle_flush=SECONDS_PER_DAY)
    with grid.producer() as producer:
        producer.declare_table("typed")
        for parts in ((1, None), (None, 2, 1), (3, 2)):
            producer.insert("typed", [(value, part) for value in (None, *values) for part in parts])
            scenario.step_runners()
    rollup.flush()
    expected = list(grid.history(f"{sql} ORDER BY k, part"))
    assert list(grid.history("SELECT k, part, n FROM counts ORDER BY k, part")) == expected


def test_rollup_with_the_former_default_max_elements_opens_without_the_option(grid):
    grid.rollup("sums", SUMS_SQL, period=60, max_elements=200_000)
    assert grid.rollup("sums", SUMS_SQL, period=60).status()["options"]["max_elements"] == 200_000
    assert grid.rollup("sums", SUMS_SQL, period=60, replace=True).status()["options"]["max_elements"] is None
    with expect_error("name_conflict", "max_elements"):
        grid.rollup("sums", SUMS_SQL, period=60, max_elements=1000)
