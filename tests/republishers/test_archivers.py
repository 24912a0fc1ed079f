import pytest

from rgma.log.lineage import Lineage
from rgma_servlet.query.sources import SourceResolver
from rgma_servlet.query.store_queries import StoreQueries
from rgma_servlet.sql.query_compiler import OneTimeQuery
from rgma_servlet.store.archive.embedded import EmbeddedArchiveTable
from rgma_servlet.store.segment_store import Store
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SECONDS_PER_DAY,
    SELECT_ALL,
    expect_error,
    expect_temporary_error,
    get_log_range,
    query_history_values,
    query_latest_values,
    run_trim_jobs,
)
from tests.republishers.scenario import HOUR, Scenario

SELECT_IDENTITIES = "SELECT *, RgmaInsertTime, RgmaProducer, RgmaTupleId FROM load ORDER BY v"


def expire_stored_tuples(grid):
    """Shorten the table's retention, so that only archivers have its tuples."""
    grid.execute("ALTER TABLE load SET (history_retention = '1s', latest_retention = '1s')")


def test_archiver_copies_retained_history_and_preserves_identities(scenario, grid):
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 0), ("it's Zürich 東京", None, 5))
    grid.archiver("keep", SELECT_ALL)
    scenario.insert_tuples(("b", 3.0, 1))
    before = list(grid.history(SELECT_IDENTITIES))
    expire_stored_tuples(grid)
    scenario.servlet.run_jobs("retention")
    assert len(before) == 4
    assert list(grid.history(SELECT_IDENTITIES)) == before


def test_overlapping_archivers_return_no_duplicates(scenario, grid):
    scenario.insert_tuples(("a", 1.0, 0), ("a", 1.0, 0))
    grid.archiver("low", f"{SELECT_ALL} WHERE v < 3")
    scenario.insert_tuples(("a", 2.0, 1), producer="stream")
    grid.archiver("keep", SELECT_ALL)
    grid.archiver("duplicate", SELECT_ALL)
    scenario.insert_tuples(("a", 3.0, 2), producer="resilient")
    scenario.insert_tuples(("a", 4.0, 0))
    assert query_history_values(grid) == [1, 1, 2, 3, 4]
    grid.archiver("low").drop()  # The later archivers have copied its tuples.
    scenario.servlet.restart()
    assert query_history_values(grid) == [1, 1, 2, 3, 4]
    assert grid.history(SELECT_ALL).warnings == []


def test_query_archiver_copies_once_or_at_interval(scenario, grid):
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 1))
    once = grid.archiver("once", SELECT_ALL, query="history")
    periodic = grid.archiver("periodic", SELECT_ALL, query="latest", interval=600)
    for values in ([], [3.0, 4.0], [], [5.0]):
        scenario.insert_tuples(*(("a", v, v) for v in values))
        scenario.advance_clock(601)
        once.flush()
        periodic.flush()
    scenario.insert_tuples(("a", 6.0, 6))
    expire_stored_tuples(grid)
    assert query_history_values(grid) == [1, 2, 4, 5]
    once.drop()
    assert query_history_values(grid) == [2, 4, 5]


def count_samples(scenario, archiver, seconds):
    """Insert a newer tuple, advance the clock, and return the number of tuples that the archiver has copied."""
    scenario.insert_tuples(("a", 1.0, scenario.now), producer="latest")
    scenario.advance_clock(seconds)
    archiver.flush()
    return len(query_history_values(scenario.grid))


def test_interval_continues_across_restart_and_late_copy_happens(scenario, grid):
    archiver = grid.archiver("samples", SELECT_ALL, query="latest", interval=600)
    assert count_samples(scenario, archiver, 400) == 0
    scenario.servlet.restart()
    assert [count_samples(scenario, archiver, seconds) for seconds in (100, 100, 5000, 500)] == [0, 1, 2, 2]


def test_changed_interval_counts_from_last_copy(scenario, grid):
    archiver = grid.archiver("samples", SELECT_ALL, query="latest", interval=HOUR)
    assert count_samples(scenario, archiver, 400) == 0
    grid.archiver("samples", SELECT_ALL, query="latest", interval=600, replace=True)
    assert [count_samples(scenario, archiver, seconds) for seconds in (100, 100)] == [0, 1]


def test_restart_after_backward_wall_clock_step_does_not_stall_interval(no_replay_scenario):
    scenario = no_replay_scenario
    archiver = scenario.grid.archiver("samples", SELECT_ALL, query="latest", interval=600)
    scenario.servlet.clock.step_wall_clock(-SECONDS_PER_DAY)
    scenario.servlet.restart()
    assert count_samples(scenario, archiver, 600) == 1


def test_stream_archiver_stores_no_tuples(scenario, grid):
    stream_archiver = grid.archiver("streaming", SELECT_ALL, kind="stream")
    scenario.insert_tuples(("a", 1.0, 0), producer="stream")
    stream_archiver.flush()
    assert (query_history_values(grid), stream_archiver.status()["lag_records"]) == ([], 0)


@pytest.mark.parametrize("first_kind", ["full", "stream"])
@pytest.mark.parametrize("second_kind", ["full", "stream"])
def test_filtered_latest_archiver_returns_no_superseded_tuple(scenario, grid, first_kind, second_kind):
    grid.archiver("high", f"{SELECT_ALL} WHERE v > 5", kind="latest")
    scenario.insert_tuples(("a", 9.0, 0), ("b", 7.0, 0), producer=first_kind)
    assert query_latest_values(grid) == {"a": 9, "b": 7}
    scenario.insert_tuples(("a", 1.0, 1), producer=second_kind)
    assert [row.host for row in grid.latest(f"{SELECT_ALL} WHERE v > 5")] == ["b"]


def test_new_latest_archiver_does_not_restore_deleted_key(scenario, grid):
    scenario.insert_tuples(("a", 9.0, 0), ("a", 1.0, 1), ("b", 2.0, 1))
    grid.execute("DELETE FROM load WHERE v = 1")
    scenario.advance_clock(6 * SECONDS_PER_DAY)
    grid.archiver("now", SELECT_ALL, kind="latest").flush()
    scenario.insert_tuples(("c", 3.0, 1), producer="stream")
    assert query_latest_values(grid) == {"b": 2, "c": 3}
    scenario.advance_clock(2 * SECONDS_PER_DAY)
    scenario.servlet.run_jobs("retention")
    scenario.step_runners()
    assert query_latest_values(grid) == {"b": 2, "c": 3}


def test_archiver_has_independent_retention_and_cleanup(scenario, grid):
    producer = scenario.create_producer(cleanup="v > 0", history_retention=SECONDS_PER_DAY)
    archiver = grid.archiver("keep", SELECT_ALL, retention=4 * SECONDS_PER_DAY, cleanup="v = 2", cleanup_interval=HOUR)
    scenario.insert_tuples(("a", 1.0, 0), ("a", 2.0, 0), ("a", 3.0, -2 * SECONDS_PER_DAY), producer=producer)
    assert producer.clean("load") == 2
    assert query_history_values(grid) == [1, 2, 3]
    scenario.advance_clock(HOUR)
    assert query_history_values(grid) == [1, 3]
    archiver.pause()
    scenario.advance_clock(2 * SECONDS_PER_DAY)
    assert query_history_values(grid) == [1]


def test_paused_archiver_reports_lag_and_catches_up_after_resume(scenario, grid):
    archiver = grid.archiver("keep", SELECT_ALL)
    scenario.insert_tuples(("a", 1.0, 0), producer="stream")
    archiver.flush()
    archiver.pause()
    scenario.insert_tuples(("a", 2.0, 0), producer="resilient")
    scenario.servlet.restart()
    scenario.advance_clock(100)
    scenario.step_runners()
    (status,) = grid.archivers()
    assert (status["state"], status["lag_records"], status["last_error"]) == ("paused", 1, None)
    assert status["lag"] >= 100
    assert query_history_values(grid) == [1]
    assert "archiver keep is paused" in grid.history(SELECT_ALL).warnings[-1]
    with expect_error("paused"):
        archiver.flush()
    archiver.resume()
    assert query_history_values(grid) == [1, 2]


def test_archiver_can_be_reopened_replaced_and_dropped(scenario, grid):
    grid.archiver("keep", SELECT_ALL)
    scenario.insert_tuples(("a", 1.0, 0), producer="stream")
    grid.archiver("KEEP", "select * from LOAD")
    with expect_error("name_conflict", "retention"):
        grid.archiver("keep", SELECT_ALL, retention=SECONDS_PER_DAY)
    grid.archiver("keep", SELECT_ALL, retention=SECONDS_PER_DAY, replace=True)
    assert query_history_values(grid) == [1]
    archiver = grid.archiver("keep", f"{SELECT_ALL} WHERE v > 2", replace=True)
    scenario.insert_tuples(("a", 2.0, 0), ("a", 3.0, 0), producer="stream")
    assert query_history_values(grid) == [3]
    archiver.drop()
    archiver.drop()
    assert (query_history_values(grid), grid.archivers()) == ([], [])
    with expect_error("unknown_follower"):
        archiver.status()


@pytest.mark.parametrize(
    ("sql", "options", "code"),
    [
        ("SELECT host FROM load", {}, "unsupported_sql"),
        ("SELECT *, v FROM load", {}, "unsupported_sql"),
        (f"{SELECT_ALL} WHERE RgmaProducer = 'x'", {}, "unsupported_sql"),
        ("SELECT * FROM nothing", {}, "unknown_table"),
        (SELECT_ALL, {"interval": 5}, "bad_request"),
        (SELECT_ALL, {"kind": "full"}, "bad_request"),
        (SELECT_ALL, {"cleanup": "w > 1"}, "unknown_column"),
        (SELECT_ALL, {"store": "postgresql"}, "unknown_store"),
    ],
)
def test_invalid_definition_is_rejected(grid, sql, options, code):
    with expect_error(code):
        grid.archiver("keep", sql, **options)
    assert grid.archivers() == []


def test_source_table_can_be_altered_and_dropped(scenario, grid):
    grid.archiver("keep", SELECT_ALL)
    paused = grid.archiver("paused", SELECT_ALL, kind="latest")
    scenario.insert_tuples(("a", 1.0, 0), producer="stream")
    scenario.step_runners()
    paused.pause()
    grid.execute("ALTER TABLE load ADD COLUMN note TEXT")
    scenario.create_producer("stream").insert("load", [("b", 2.0, "new")])
    assert list(grid.history("SELECT v, note FROM load ORDER BY v")) == [(1, None), (2, "new")]
    assert list(grid.latest("SELECT v, note FROM load")) == [(1, None)]
    grid.execute("DROP TABLE load")
    assert (grid.archivers(), query_history_values(Scenario(scenario.servlet).grid)) == ([], [])


@pytest.mark.parametrize("republisher_type", ["archiver", "rollup", "watch"])
def test_paused_republisher_retains_log_across_restart(no_replay_scenario, republisher_type):
    scenario, grid = no_replay_scenario, no_replay_scenario.grid
    rollup_options = {"sql": "SELECT count(*) FROM load", "period": 10}
    options = rollup_options if republisher_type == "rollup" else {"sql": SELECT_ALL}
    republisher = getattr(grid, republisher_type)("lagging", **options)
    for v in range(6):
        scenario.insert_tuples((f"h{v}", float(v), 0), producer="resilient")
        if v == 2:
            republisher.flush()
            republisher.pause()
            run_trim_jobs(scenario.servlet)
    scenario.servlet.restart()
    run_trim_jobs(scenario.servlet)
    assert get_log_range(grid) == (2, 6)
    scenario.step_runners()
    run_trim_jobs(scenario.servlet)
    assert get_log_range(grid) == (3, 6)
    republisher.resume()
    republisher.flush()
    counts = {"archiver": "count(*) FROM load", "rollup": "count FROM lagging", "watch": "count(*) FROM lagging"}
    assert list(grid.history(f"SELECT {counts[republisher_type]}")) == [(6,)]


def test_query_warns_about_unreadable_archiver(scenario, grid, monkeypatch):
    grid.archiver("keep", SELECT_ALL)
    scenario.insert_tuples(("a", 1.0, 0), producer="stream")
    monkeypatch.setattr(Lineage, "get_epoch_end", lambda *_: None)
    scenario.servlet.restart()
    assert grid.history(SELECT_ALL).warnings == ["archiver keep has stopped, so some of its tuples may be missing"]
    assert "another copy of the log" in grid.archiver("keep").status()["last_error"]


@pytest.mark.parametrize("is_relation_resolved", [False, True])
def test_query_survives_concurrent_archiver_drop(scenario, grid, monkeypatch, is_relation_resolved):
    archiver, original_prepare = grid.archiver("keep", SELECT_ALL), EmbeddedArchiveTable.prepare_relation
    scenario.insert_tuples(("a", 1.0, 0))
    scenario.insert_tuples(("a", 2.0, 0), producer="stream")

    def drop_during_prepare(*arguments):
        name = is_relation_resolved and original_prepare(*arguments)
        archiver.drop()
        return name or original_prepare(*arguments)

    monkeypatch.setattr(EmbeddedArchiveTable, original_prepare.__name__, drop_during_prepare)
    assert query_history_values(scenario.servlet.connect()) == ([1, 2] if is_relation_resolved else [1])


@pytest.mark.parametrize(("kind", "query"), [("history", query_history_values), ("latest", query_latest_values)])
@pytest.mark.parametrize(
    ("patched_class", "method_name"),
    [(SourceResolver, "prepare_scan"), (Store, "pin_relation"), (OneTimeQuery, "build_sql")],
)
def test_cleanup_racing_with_query_hides_no_archived_tuple(
    scenario, grid, monkeypatch, kind, query, patched_class, method_name
):
    producer, original_method = scenario.create_producer(cleanup="v = 1"), getattr(patched_class, method_name)
    scenario.insert_tuples(("a", 1.0, 0), ("b", 2.0, 0), producer=producer)
    grid.archiver("keep", SELECT_ALL, kind=kind)
    before, cleaned_counts = query(grid), []
    if patched_class is OneTimeQuery:  # A plain selection would be read without SQL.
        monkeypatch.setattr(StoreQueries, "select_rows", lambda *_: None)

    def call_then_clean(*arguments):
        result = original_method(*arguments)
        monkeypatch.undo()
        cleaned_counts.append(producer.clean("load"))
        scenario.servlet.run_jobs("apply")
        return result

    monkeypatch.setattr(patched_class, method_name, call_then_clean)
    assert (query(scenario.servlet.connect()), cleaned_counts) == (before, [1])


def test_log_full_error_names_archiver(start_embedded):
    scenario = Scenario(start_embedded(**NO_REPLAY_SETTINGS, max_log_size=20_000))
    archiver = scenario.grid.archiver("keep", SELECT_ALL)
    archiver.pause()
    inserted_count = 0
    with expect_temporary_error("log_full", "archiver keep"):
        for inserted_count in range(0, 10_000, 100):  # noqa: B007
            scenario.insert_tuples(*[("a", 1.0, 0)] * 100, producer="resilient")
    archiver.resume()
    archiver.flush()
    scenario.insert_tuples(("a", 1.0, 0), producer="resilient")
    assert len(query_history_values(scenario.grid)) == inserted_count + 1
