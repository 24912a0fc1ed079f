"""The state of a clustered servlet outside its logs. Every restart in these tests deletes the data directory."""

import shutil
from contextlib import closing

import pytest

from rgma_servlet.cluster.database import SiteDatabase
from rgma_servlet.common.postgresql import execute_sql
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SELECT_ALL,
    connect_with_load_table,
    expect_error,
    expect_temporary_error,
    get_log_range,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
    query_latest_values,
    run_trim_jobs,
)
from tests.harness.servlets import EmbeddedServlet
from tests.ingest.test_submissions import EXPECTED_ROW_COUNTS, REPORT, count_rows
from tests.maintenance import commands


def test_history_and_deduplication_survive_trim_and_directory_loss(start_clustered):
    servlet = start_clustered(**NO_REPLAY_SETTINGS)
    producer = open_declared_producer(grid := connect_with_load_table(servlet))
    producer.insert("load", [("b", 0)], key="first")
    publish_values(producer, 1, 2, 3)
    grid.execute("DELETE FROM load WHERE v = 2")
    grid.execute("ALTER TABLE load ADD COLUMN note TEXT")
    producer.insert("load", [("c", 4, "Zürich 東京")])
    run_trim_jobs(servlet)
    assert get_log_range(grid)[0] > 3
    servlet.restart()
    servlet.run_jobs("keys")  # Loads the filter of series.
    producer.insert("load", [("b", 0)], key="first")
    with expect_error("key_conflict"):
        producer.insert("load", [("b", 9)], key="first")
    assert (query_history_values(grid), query_latest_values(grid)) == ([0, 1, 3, 4], {"a": 3, "b": 0, "c": 4})
    assert list(grid.history("SELECT note FROM load WHERE v = 4")) == [("Zürich 東京",)]


def test_takeover_aborts_transaction_of_suspended_servlet(database):
    with closing(SiteDatabase(database, "RAL")) as old_database, closing(SiteDatabase(database, "ral")) as new_database:
        old_database.ensure_site()
        old_database.fence_earlier_terms(1)
        with expect_temporary_error("store_unreachable"), old_database.open_write_transaction() as session:
            execute_sql(session, "INSERT INTO positions VALUES (1, 1)")
            new_database.fence_earlier_terms(2)
        with expect_temporary_error("standby"), old_database.open_write_transaction():
            pass
        with expect_temporary_error("standby"):
            old_database.fence_earlier_terms(1)
        with new_database.open_write_transaction() as session:
            assert execute_sql(session, "SELECT * FROM positions").all() == []


@pytest.mark.parametrize(
    "statement_prefix", ["SELECT pg_advisory_xact_lock(-", "UPDATE site", "SELECT pg_advisory_xact_lock("]
)
def test_servlet_suspended_during_takeover_does_not_block_another(database, monkeypatch, statement_prefix):
    with closing(SiteDatabase(database, "RAL")) as old_database, closing(SiteDatabase(database, "RAL")) as new_database:
        old_database.ensure_site()

        def run_then_pause(session, statement):
            result = execute_sql(session, statement)
            if statement.startswith(statement_prefix) and ("(-" in statement) == ("(-" in statement_prefix):
                monkeypatch.undo()
                new_database.ensure_site()
                new_database.fence_earlier_terms(2)
            return result

        monkeypatch.setattr("rgma_servlet.cluster.database._IDLE_TRANSACTION_TIMEOUT", "500ms")
        for module in ("cluster.database", "common.postgresql"):
            monkeypatch.setattr(f"rgma_servlet.{module}.execute_sql", run_then_pause)
        with expect_temporary_error(code=None):
            old_database.ensure_site()
            old_database.fence_earlier_terms(1)
        assert new_database.read_site().term == 2


def test_queued_report_is_stored_after_failover(start_clustered, tmp_path):
    servlet = start_clustered()
    (file := tmp_path / "summary.xml").write_bytes(REPORT)
    submission = (grid := servlet.connect()).submit(file)
    servlet.restart()
    servlet.run_jobs("reports-1")
    servlet.restart()
    assert (submission.wait()["state"], count_rows(grid)) == ("done", EXPECTED_ROW_COUNTS)
    assert [path.suffix for path in (servlet.data / "submissions").iterdir()] == [".json"]


def test_watch_alarm_state_survives_failover(start_clustered):
    servlet = start_clustered(**NO_REPLAY_SETTINGS)
    producer = open_declared_producer(grid := connect_with_load_table(servlet))
    watch = grid.watch("high_load", f"{SELECT_ALL} WHERE v > 4")
    for value in (5, 6, 1):
        publish_values(producer, value)
        watch.flush()
        run_trim_jobs(servlet)
        servlet.restart()
    events = grid.history("SELECT event, v FROM high_load ORDER BY RgmaTimestamp")
    assert list(events) == [("enter", 5), ("leave", 1)]


def test_consumer_resumes_within_snapshot_after_failover(start_clustered):
    servlet = start_clustered()
    producer = open_declared_producer(grid := connect_with_load_table(servlet))
    producer.insert("load", [(f"h{number}", number) for number in range(100)])
    with grid.continuous(SELECT_ALL, name="dashboard", snapshot=True) as consumer:
        received = pop_exactly(consumer, 40)
        consumer.commit()
    servlet.restart()
    publish_values(producer, 100)
    received += pop_exactly(grid.continuous(SELECT_ALL, name="dashboard", snapshot=True), 61)
    assert sorted(row.v for row in received) == list(range(101))


def test_drop_table_deletes_its_stream(start_clustered, nats):
    grid, existing_streams = (servlet := start_clustered()).connect(), nats.get_streams().keys()
    connect_with_load_table(servlet)
    (stream,) = nats.get_streams().keys() - existing_streams
    grid.execute("DROP TABLE load")
    assert stream not in nats.get_streams()
    servlet.restart()
    assert query_history_values(connect_with_load_table(servlet)) == []


def test_revoking_admin_token_by_id_creates_replacement(start_clustered):
    old_grid = (servlet := start_clustered()).connect()
    with expect_error("bad_request", "by its id"):
        old_grid.revoke_token("admin")
    old_grid.revoke_token(old_grid.tokens()[0]["id"])
    servlet.restart()
    assert servlet.connect().status()
    with expect_error("unauthorized"):
        old_grid.status()


def test_cluster_backup_restores_into_data_directory(start_clustered, tmp_path):
    servlet = start_clustered(**NO_REPLAY_SETTINGS)
    producer = open_declared_producer(grid := connect_with_load_table(servlet))
    producer.insert("load", [("b", 0)], key="first")
    publish_values(producer, 1, 2)
    run_trim_jobs(servlet)
    publish_values(producer, 3)
    commands.create_backup(servlet, tmp_path / "backup")
    commands.run_command("restore", tmp_path / "backup", "--data", tmp_path / "restored")
    assert "is sound" in commands.run_command("check", "--data", tmp_path / "restored")
    with closing(EmbeddedServlet(tmp_path / "restored", registry="self")) as restored:
        open_declared_producer(grid := restored.connect(token=servlet.token)).insert("load", [("b", 0)], key="first")
        assert query_history_values(grid) == [0, 1, 2, 3]


@pytest.mark.parametrize("command", [["serve"], ["check"], ["check", "--repair"]])
def test_working_copy_is_rejected_as_data_directory(start_clustered, tmp_path, command):
    shutil.copytree(start_clustered().data, tmp_path / "copy")
    output = commands.run_command(*command, "--data", tmp_path / "copy", exit_code=1)
    assert "only a working copy" in output
