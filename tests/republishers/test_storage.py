"""What republishers write to the store, and when they remove it for good."""

import pyarrow.parquet as pq
import pytest

from tests.harness.load import SECONDS_PER_DAY, SELECT_ALL
from tests.republishers.scenario import HOUR, SUMS_SQL, Scenario

HIGH_LOAD_SQL = f"{SELECT_ALL} WHERE v > 4"
YEAR = 365 * SECONDS_PER_DAY


def read_stored_values(scenario, republisher_name):
    """Return the values of `v` in the files of a republisher, including those of superseded rows."""
    servlet = scenario.servlet.servlet
    runners = servlet.republishers.supervisor.runners
    (table_id,) = (table_id for table_id, runner in runners.items() if runner.definition.name == republisher_name)
    paths = servlet.storage.store.segment_files.directory.glob(f"{table_id}-*")
    return {row.get("v") for path in paths for row in pq.read_table(path).to_pylist()} - {None}


def test_idle_republishers_write_nothing(scenario, grid):
    republishers = [
        grid.archiver("keep", SELECT_ALL, retention=YEAR),
        grid.archiver("newest", SELECT_ALL, kind="latest", retention=YEAR),
        grid.rollup("sums", SUMS_SQL, period=60),
        grid.watch("hot", HIGH_LOAD_SQL, hold=YEAR),
    ]
    scenario.insert_tuples(("a", 9.0, 0))
    for republisher in republishers:
        republisher.flush()
    servlet = scenario.servlet.servlet

    def get_versions():
        for stored_table in (stored_tables := servlet.storage.store.list_tables()):
            stored_table.flush()
        log_ends = [log.end for log in servlet.tables.schema.list_logs()]
        return log_ends, [stored_table.last_commit_time for stored_table in stored_tables]

    versions = get_versions()
    for _ in range(3):
        scenario.advance_clock(HOUR)
        scenario.step_runners()
    assert get_versions() == versions


@pytest.mark.usefixtures("cache_size")
@pytest.mark.parametrize(("method_name", "options"), [("watch", {}), ("archiver", {"kind": "latest"})])
def test_delete_erases_current_and_superseded_values(scenario, grid, method_name, options):
    republisher = getattr(grid, method_name)("newest", f"{SELECT_ALL} WHERE v > 0", **options)
    for time, vector in enumerate([{"a": 1.0, "b": 2.0}, {"b": 3.0}]):
        scenario.insert_tuples(*((host, v, time) for host, v in vector.items()))
        republisher.flush()
    for deleted_value, expected in ((2, {1, 3}), (1, {3})):
        grid.execute("DELETE FROM load WHERE v = ?", [deleted_value])
        scenario.advance_clock(HOUR)
        scenario.servlet.run_jobs("compaction")
        assert read_stored_values(scenario, "newest") == expected


@pytest.mark.parametrize("kind", ["history", "latest"])
@pytest.mark.parametrize("removal", ["retention", "cleanup"])
@pytest.mark.parametrize("store", [None, "warehouse"])
def test_archiver_removes_tuples_only_after_clock_step_has_lasted(request, start_embedded, store, removal, kind):
    settings = {"stores": f"{store}={request.getfixturevalue('postgres').create_database()}"} if store else {}
    scenario = Scenario(start_embedded(**settings))
    options = {
        "retention": {"retention": SECONDS_PER_DAY},
        "cleanup": {"cleanup": "RgmaTimestamp < now() - INTERVAL 1 DAY", "cleanup_interval": 60},
    }[removal]
    archiver = scenario.grid.archiver("keep", SELECT_ALL, kind=kind, store=store, **options)
    scenario.insert_tuples(("a", 1.0, 0), producer="stream")
    archiver.flush()
    for step_seconds, expected in ((HOUR / 2, [1]), (2 * HOUR, [])):
        scenario.servlet.clock.step_wall_clock(YEAR)
        for _ in range(2):
            scenario.advance_clock(step_seconds / 2)
            archiver.flush()
        scenario.servlet.clock.step_wall_clock(-YEAR)
        assert [row.v for row in getattr(scenario.grid, kind)(SELECT_ALL)] == expected


@pytest.mark.parametrize(("step_hours", "expected"), [(1, []), (2, ["enter"])])
def test_watch_purges_tombstones_only_after_clock_step_has_lasted(start_embedded, step_hours, expected):
    scenario = Scenario(start_embedded())
    watch = scenario.grid.watch("hot", HIGH_LOAD_SQL)
    scenario.insert_tuples(("a", 1.0, 10))
    scenario.grid.execute("DELETE FROM load WHERE true")
    scenario.servlet.clock.step_wall_clock(YEAR)
    for _ in range(step_hours):  # The step is first seen after one hour.
        scenario.advance_clock(HOUR)
        watch.flush()
    scenario.servlet.clock.step_wall_clock(-YEAR)
    scenario.insert_tuples(("a", 9.0, 0))
    watch.flush()
    assert [row.event for row in scenario.grid.history("SELECT event FROM hot")] == expected
