"""After a DELETE, a roll-up equals the aggregates of history, archivers included."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from rgma import TemporaryError
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.wal.records import Cleanup
from tests.harness.load import SECONDS_PER_DAY, SELECT_ALL, expect_temporary_error, query_history_values, run_trim_jobs
from tests.republishers.scenario import HOUR, SUMS_SQL, build_sums_sql

ARCHIVERS = {"unfiltered": SELECT_ALL, "filtered": f"{SELECT_ALL} WHERE v > 0"}


@pytest.fixture
def scenario(no_replay_scenario):
    no_replay_scenario.grid.execute("ALTER TABLE load SET (history_retention = '7d')")
    return no_replay_scenario


def expire_tuples(scenario):
    """Expire the table's tuples, so that only archivers have them."""
    for rollup in scenario.grid.rollups():
        scenario.grid.rollup(rollup["name"]).flush()
    scenario.advance_clock(8 * SECONDS_PER_DAY)
    scenario.step_runners()
    scenario.servlet.run_jobs("apply", "retention")
    run_trim_jobs(scenario.servlet)


def create_archived_rollup(scenario, archiver_sql=SELECT_ALL):
    scenario.grid.archiver("keep", archiver_sql)
    rollup = scenario.grid.rollup("sums", SUMS_SQL, period=60)
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 1), ("a", 4.0, 2))
    scenario.insert_tuples(("b", 8.0, 60))
    expire_tuples(scenario)
    return rollup


def patch_delete_write(monkeypatch, before=None, after=None):
    """Run the callbacks around the write of the next DELETE's log record."""
    write = LogWriter.write

    def write_with_callbacks(writer, log, content, *arguments, **options):
        callbacks = [before, after] if isinstance(content, Cleanup) else [None, None]
        if callbacks[0]:
            before()
        write(writer, log, content, *arguments, **options)
        if callbacks[1]:
            after()

    monkeypatch.setattr(LogWriter, "write", write_with_callbacks)


@pytest.mark.parametrize("archiver", ARCHIVERS)
def test_paused_rollup_applies_deletes_after_resume(scenario, grid, archiver):
    rollup = create_archived_rollup(scenario, ARCHIVERS[archiver])
    scenario.insert_tuples(("a", 16.0, 3))
    scenario.step_runners()
    rollup.pause()
    scenario.insert_tuples(("a", 32.0, 4), ("a", 2.0, 5))
    for value in (2, 4):
        grid.execute("DELETE FROM load WHERE v = ?", [value])
    assert scenario.query_windows("sums") == {("a", 0): (7, 3), ("b", 60): (8, 1)}
    scenario.servlet.restart()
    rollup.resume()
    rollup.flush()
    assert scenario.query_windows("sums") == {("a", 0): (49, 3), ("b", 60): (8, 1)}
    assert rollup.restate(scenario.to_datetime(0), scenario.to_datetime(HOUR)) == (2, [])


def test_delete_gives_no_warning_when_an_archiver_has_every_tuple(scenario, grid):
    create_archived_rollup(scenario)
    assert grid.execute("DELETE FROM load WHERE v = 2").warnings == []
    assert scenario.query_windows("sums")["a", 0] == (5, 2)


@pytest.mark.parametrize("archiver", ARCHIVERS)
def test_crash_after_delete_record_loses_no_correction(scenario, grid, monkeypatch, archiver):
    rollup = create_archived_rollup(scenario, ARCHIVERS[archiver])

    def raise_error():
        raise TemporaryError("disk_error", "injected failure")

    patch_delete_write(monkeypatch, after=raise_error)
    with expect_temporary_error("disk_error"):
        grid.execute("DELETE FROM load WHERE v = 2")
    scenario.servlet.restart()
    rollup.flush()
    assert scenario.query_windows("sums")["a", 0] == (5, 2)


@pytest.mark.parametrize("kind", ["full", "resilient"])
def test_insert_that_races_delete_is_not_counted(scenario, grid, monkeypatch, kind):
    rollup = create_archived_rollup(scenario)
    producer = scenario.create_producer(kind)
    runner = scenario.servlet.servlet.republishers.supervisor.find_by_name("rollup", "sums")

    def insert_and_step():
        scenario.insert_tuples(("a", 2.0, 5), ("c", 2.0, 600), producer=producer)
        # As the background thread would, if the DELETE does not hold the lock.
        with ThreadPoolExecutor() as threads:
            threads.submit(step_if_unlocked).result()

    def step_if_unlocked():
        if runner.lock.acquire(blocking=False):
            runner.catch_up()
            runner.lock.release()

    patch_delete_write(monkeypatch, before=insert_and_step)
    grid.execute("DELETE FROM load WHERE v = 2")
    rollup.flush()
    assert query_history_values(grid) == [1, 4, 8]
    assert scenario.query_windows("sums") == {("a", 0): (5, 2), ("b", 60): (8, 1)}


def test_correction_waits_for_paused_archiver(scenario, grid):
    rollup, archiver = create_archived_rollup(scenario), grid.archiver("keep")
    archiver.pause()
    scenario.insert_tuples(("a", 16.0, 3), ("c", 2.0, 600), ("c", 32.0, 601), producer="resilient")
    rollup.flush()
    assert any("not restated" in text for text in grid.execute("DELETE FROM load WHERE v = 2").warnings)
    scenario.servlet.restart()
    archiver.resume()
    rollup.flush()
    assert scenario.query_windows("sums") == {("a", 0): (21, 3), ("b", 60): (8, 1), ("c", 600): (32, 1)}


@pytest.mark.parametrize("options", [{"retention": SECONDS_PER_DAY}, {"cleanup": "v = 1", "cleanup_interval": 1}])
def test_archiver_that_removed_tuples_does_not_permit_restating(scenario, grid, options):
    grid.archiver("keep", SELECT_ALL, **options)
    rollup = grid.rollup("sums", SUMS_SQL, period=60)
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 1))
    expire_tuples(scenario)
    grid.archiver("keep", SELECT_ALL, replace=True)
    grid.archiver("later", SELECT_ALL)
    assert rollup.restate(scenario.to_datetime(0), scenario.to_datetime(60)).windows == 0
    assert scenario.query_windows("sums") == {("a", 0): (3, 2)}


def test_archiver_that_had_a_row_rule_does_not_permit_restating(scenario, grid):
    grid.execute("GRANT SELECT ON load TO alice WHERE host = 'a'")
    scenario.connect_as("alice", "creator").archiver("keep", SELECT_ALL)
    rollup = grid.rollup("sums", SUMS_SQL, period=60)
    scenario.insert_tuples(("a", 1.0, 0), ("b", 2.0, 1))
    expire_tuples(scenario)
    grid.execute("GRANT SELECT ON load TO alice")
    assert rollup.restate(scenario.to_datetime(0), scenario.to_datetime(60)).windows == 0


@pytest.mark.parametrize("paused", [None, "minutes", "tens", "hours"])
@pytest.mark.parametrize(
    ("condition", "expected"), [("v = 2", {("a", 0): (13, 3)}), ("v = 4", {("a", 0): (11, 3)}), ("true", {})]
)
def test_higher_rollup_is_corrected_after_lower_windows_expired(scenario, grid, paused, condition, expected):
    grid.archiver("keep", SELECT_ALL)
    grid.rollup("minutes", SUMS_SQL, period=60, history_retention=SECONDS_PER_DAY)
    grid.rollup("tens", build_sums_sql("minutes"), period=600, history_retention=SECONDS_PER_DAY)
    hours = grid.rollup("hours", build_sums_sql("tens"), period=HOUR)
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 1), ("a", 4.0, 700), ("a", 8.0, 1800))
    expire_tuples(scenario)
    if paused:
        grid.rollup(paused).pause()
    grid.execute(f"DELETE FROM load WHERE {condition}")
    if paused:
        grid.rollup(paused).resume()
        hours.flush()
    assert scenario.query_windows("hours") == expected


@pytest.mark.parametrize("seed", [2, 3])
def test_rollups_equal_history_after_random_operations(scenario, grid, seed):
    generator = random.Random(seed)
    republishers = [
        grid.archiver("keep", SELECT_ALL),
        grid.rollup("minutes", SUMS_SQL, period=60, history_retention=3 * SECONDS_PER_DAY),
        grid.rollup("hours", build_sums_sql("minutes"), period=HOUR),
    ]

    def insert_tuples():
        times = [generator.choice([0, scenario.now]) - generator.randrange(300) for _ in range(6)]
        tuples = [(generator.choice("ab"), float(generator.randrange(5)), time) for time in times]
        scenario.insert_tuples(*tuples, producer=generator.choice(["full", "resilient"]))

    def delete_tuples():
        grid.execute("DELETE FROM load WHERE v = ?", [generator.randrange(5)])

    def toggle_pause():
        republisher = generator.choice(republishers)
        (republisher.resume if republisher.status()["state"] == "paused" else republisher.pause)()

    def advance_clock():
        scenario.advance_clock(4 * SECONDS_PER_DAY)
        scenario.servlet.run_jobs("apply", "retention", "receipts", "trim")

    operations = [insert_tuples, delete_tuples, toggle_pause, advance_clock, scenario.step_runners] * 3
    operations += [insert_tuples, insert_tuples, scenario.step_runners, scenario.servlet.restart]
    for operation in [insert_tuples, *generator.sample(operations, len(operations))]:
        operation()
    for republisher in republishers:
        republisher.resume()
    republishers[-1].flush()
    groups = "host, time_bucket(INTERVAL 1 HOUR, RgmaTimestamp)"
    expected = list(grid.history(f"SELECT {groups}, sum(v), count(*) FROM load GROUP BY 1, 2 ORDER BY 1, 2"))
    assert list(grid.history("SELECT host, RgmaTimestamp, v, n FROM hours ORDER BY 1, 2")) == expected


def test_archiver_state_from_the_first_release_does_not_prove_history_complete(scenario, grid):
    user = scenario.connect_as("reader", "creator")
    grid.execute("GRANT SELECT ON load TO reader WHERE host = 'a'")
    archiver = user.archiver("partial", SELECT_ALL)
    rollup = grid.rollup("sums", SUMS_SQL, period=60)
    scenario.insert_tuples(("a", 1.0, 0), ("b", 100.0, 0), producer="resilient")
    rollup.flush()
    archiver.flush()
    grid.execute("GRANT SELECT ON load TO reader")
    runner = scenario.servlet.servlet.republishers.supervisor.find_by_name("archiver", "partial")
    old_state = {
        key: runner.state[key] for key in runner.state.keys() - {"start_bound", "has_skipped", "trimmed_until"}
    }
    with scenario.servlet.servlet.storage.store.begin_republisher_transaction(runner.id, old_state):
        pass
    scenario.servlet.restart()
    window_count, warnings = rollup.restate(scenario.to_datetime(0), scenario.to_datetime(60))
    assert (window_count, len(warnings)) == (0, 1)
    assert scenario.query_windows("sums") == {("a", 0): (1, 1), ("b", 0): (100, 1)}
