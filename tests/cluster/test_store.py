"""The store of a clustered servlet. Every restart in these tests deletes the data directory."""

import os
import shutil
from contextlib import ExitStack, closing

import pytest

from rgma_servlet.cluster import node, store_replication
from rgma_servlet.cluster.database import SiteDatabase
from rgma_servlet.cluster.node import Cluster, Standby
from rgma_servlet.cluster.store_replication import PostgresStoreReplicator
from rgma_servlet.common.settings import Settings
from rgma_servlet.store import builder, compaction, segment_store
from tests.cluster.test_migration import run_move
from tests.harness.clusters import flush_store
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    connect_with_load_table,
    expect_temporary_error,
    get_log_range,
    open_declared_producer,
    publish_values,
    query_history_values,
    query_latest_values,
    run_trim_jobs,
)
from tests.harness.servlets import EmbeddedServlet
from tests.maintenance.commands import run_command
from tests.store.segments import get_stored_table, list_row_counts


class Site:
    """An embedded servlet with the table `load`, and access to its database."""

    def __init__(self, servlet, postgres):
        self.servlet, self._postgres = servlet, postgres
        self.grid = connect_with_load_table(servlet, retry_for=0)
        self.producer = open_declared_producer(self.grid)
        self.segment_directory = servlet.data / "store" / "segments"

    def flush_values(self, *values):
        """Write each value to its own segment, and trim it from the log."""
        for value in values:
            publish_values(self.producer, value)
            flush_store(self.servlet)
            run_trim_jobs(self.servlet)

    def select_column(self, select_sql):
        url = self.servlet.settings["database"]
        ((schema,),) = self._postgres.execute(url, "SELECT nspname FROM pg_namespace WHERE nspname LIKE 'rgma_site%'")
        return [value for (value,) in self._postgres.execute(url, select_sql.replace("FROM ", f"FROM {schema}."))]

    def list_stored_names(self):
        return set(self.select_column("SELECT name FROM store_files"))

    def list_committed_names(self):
        with self.servlet.servlet.storage.store.pin_records() as records:
            return {name for record in records.values() for name in record.list_file_names()}

    def restart_servlet(self):
        self.servlet.restart()
        self.grid = self.servlet.connect(retry_for=0)


@pytest.fixture
def site(start_clustered, postgres, monkeypatch):
    monkeypatch.setattr(compaction, "_IDLE_SECONDS", 0)
    return Site(start_clustered(**NO_REPLAY_SETTINGS), postgres)


def fail_commit(monkeypatch, takes_effect):
    """Make the next commit of a record report a failure."""
    write_record = PostgresStoreReplicator.write_record

    def write_and_fail(*arguments):
        monkeypatch.setattr(PostgresStoreReplicator, "write_record", write_record)
        if takes_effect:
            write_record(*arguments)
        raise OSError("the reply was lost")

    monkeypatch.setattr(PostgresStoreReplicator, "write_record", write_and_fail)
    return expect_temporary_error(None, "the reply was lost")


def test_file_of_several_chunks_survives_directory_loss(site, monkeypatch):
    monkeypatch.setattr(store_replication, "_CHUNK_BYTES", 100)
    site.flush_values(1, 2)
    assert max(site.select_column("SELECT part FROM store_files")) > 10
    site.restart_servlet()
    assert (query_history_values(site.grid), query_latest_values(site.grid)) == ([1, 2], {"a": 2})


def test_compaction_removes_its_inputs_from_the_database(site):
    site.flush_values(1, 2, 3)
    input_names = {name for name in site.list_stored_names() if "history" in name}
    site.servlet.run_jobs("compaction")
    assert len(input_names) >= 3
    assert input_names.isdisjoint(site.list_stored_names())
    assert site.list_stored_names() == site.list_committed_names()
    site.restart_servlet()
    assert query_history_values(site.grid) == [1, 2, 3]


def test_delete_removes_each_file_with_the_tuple_from_the_database(site):
    site.producer.insert("load", [("a", 1), ("secret", 2)])
    flush_store(site.servlet)
    old_names = site.list_stored_names()
    site.grid.execute("DELETE FROM load WHERE v = 2")
    site.servlet.run_jobs("apply", "compaction", "compaction")
    assert old_names
    assert old_names.isdisjoint(site.list_stored_names())
    site.restart_servlet()
    assert (query_history_values(site.grid), query_latest_values(site.grid)) == ([1], {"a": 1})


def test_stream_of_a_quiet_table_is_trimmed_past_a_delete(start_clustered, postgres):
    site = Site(start_clustered(replay_window=60), postgres)
    publish_values(site.producer, 1, 2)
    site.grid.execute("DELETE FROM load WHERE v = 1")
    _, end = get_log_range(site.grid)
    for _ in range(3):  # The log rolls, gets an empty record, and is trimmed.
        site.servlet.clock.advance(61)
        run_trim_jobs(site.servlet)
    site.restart_servlet()
    assert (get_log_range(site.grid), query_history_values(site.grid)) == ((end, end + 1), [2])


def test_drop_table_removes_its_files_and_record(site):
    site.flush_values(1)
    names = site.list_stored_names()
    site.grid.execute("DROP TABLE load")
    site.servlet.run_jobs("flush")
    assert names.isdisjoint({*site.list_stored_names(), *site.select_column("SELECT name FROM store_segments")})


@pytest.mark.parametrize("takes_effect", [True, False])
@pytest.mark.parametrize("has_later_commit", [True, False])
@pytest.mark.parametrize("operation", ["flush", "compaction"])
def test_in_doubt_commit_neither_loses_tuples_nor_leaks_files(
    site, monkeypatch, operation, has_later_commit, takes_effect
):
    site.flush_values(1, 2)
    publish_values(site.producer, 3)
    with fail_commit(monkeypatch, takes_effect):
        flush_store(site.servlet) if operation == "flush" else site.servlet.servlet.storage.compactor.compact_tables()
    site.servlet.servlet.storage.store.segment_files.remove_obsolete_files()
    if has_later_commit:
        site.flush_values(4)
        site.servlet.run_jobs("flush")
        assert site.list_stored_names() == site.list_committed_names()
    site.restart_servlet()
    assert site.list_stored_names() == site.list_committed_names()
    assert query_history_values(site.grid) == [1, 2, 3, 4][: 3 + has_later_commit]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_active_servlet_downloads_a_damaged_file_again(site, damage):
    site.flush_values(1, 2)
    site.restart_servlet()
    for path in site.segment_directory.iterdir():
        damage(path)
    assert (query_history_values(site.grid), query_latest_values(site.grid)) == ([1, 2], {"a": 2})
    shutil.rmtree(site.segment_directory)
    assert query_history_values(site.grid) == [1, 2]


def test_file_that_the_database_has_lost_is_reported(site):
    site.flush_values(1, 2)
    site.select_column("DELETE FROM store_files WHERE name LIKE '%history%' RETURNING part")
    site.restart_servlet()
    with expect_temporary_error("disk_error", "is missing"):
        query_history_values(site.grid)


def test_standby_follows_the_manifest_from_any_working_copy_state(site, tmp_path, monkeypatch):
    monkeypatch.setattr(node, "_STORE_REFRESH_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(node, "_FILE_REFRESH_INTERVAL_SECONDS", 0)
    segment_directory = (directory := tmp_path / "standby") / "store" / "segments"

    def check_refresh():
        standby.refresh_working_copy()
        expected = {name: (site.segment_directory / name).read_bytes() for name in site.list_committed_names()}
        assert expected
        assert {path.name: path.read_bytes() for path in segment_directory.iterdir()} == expected

    with ExitStack() as exit_stack:
        cluster = Cluster(Settings.load(None, site.servlet.settings | {"data": directory}), exit_stack)
        standby = Standby(cluster, cluster.database.ensure_site(), exit_stack)
        for value in (1, 2):
            site.flush_values(value)
            check_refresh()
        site.servlet.run_jobs("compaction")
        (segment_directory / "other.parquet").touch()
        check_refresh()
        shutil.rmtree(directory)
        check_refresh()
        assert {"clustered", "catalog.sqlite"} <= set(os.listdir(directory))


def test_deposed_servlet_neither_commits_nor_removes_files(site):
    site.flush_values(1, 2)
    names, store = site.list_stored_names(), site.servlet.servlet.storage.store
    publish_values(site.producer, 3)
    with closing(SiteDatabase(site.servlet.settings["database"], "RAL")) as database:
        database.fence_earlier_terms(database.read_site().term + 1)
    store.segment_files.discard_files(names)
    for write in (lambda: flush_store(site.servlet), store.segment_files.remove_obsolete_files):
        with expect_temporary_error("standby"):
            write()
    assert site.list_stored_names() == names


def test_inserts_and_queries_continue_while_the_database_is_down(site, postgres):
    site.flush_values(1)
    postgres.stop()
    try:
        publish_values(site.producer, 2)
        with expect_temporary_error("store_unreachable"):
            flush_store(site.servlet)
        assert (query_history_values(site.grid), query_latest_values(site.grid)) == ([1, 2], {"a": 2})
    finally:
        postgres.start()
    site.flush_values(3)
    site.restart_servlet()
    assert query_history_values(site.grid) == [1, 2, 3]


def test_tail_and_local_files_stop_growing_while_the_database_is_down(start_clustered, postgres, monkeypatch):
    monkeypatch.setattr(segment_store, "_MAX_FLUSH_BYTES", 1000)
    site, sizes = Site(start_clustered(), postgres), set()
    publish_values(site.producer, 0)  # A producer's first insert needs the database.
    jobs = {job.name: job for job in site.servlet.servlet.jobs}
    postgres.stop()
    try:
        for _ in range(4):
            site.producer.insert("load", [("a", value) for value in range(1000)])
            jobs["apply"].run()
            jobs["flush"].run()
            sizes.add(get_stored_table(site.servlet).memory_size)
        assert (len(sizes), os.listdir(site.segment_directory)) == (1, [])
    finally:
        postgres.start()
    assert len(query_history_values(site.grid)) == 4001


def test_many_small_records_are_flushed_to_bound_a_takeover(start_clustered, postgres, monkeypatch):
    monkeypatch.setattr(builder, "_MAX_CLUSTER_REPLAY_RECORDS", 3)
    site = Site(start_clustered(), postgres)
    for values, expected_row_counts in (([1, 2], []), ([3], [3])):
        publish_values(site.producer, *values)
        site.servlet.run_jobs("apply", "flush")
        assert list_row_counts(site.servlet) == expected_row_counts


def test_takeover_has_the_retention_time_of_its_predecessor(site):
    site.servlet.run_jobs("retention-time")
    saved_time = (site.servlet.data / "store" / "time").read_text()
    site.restart_servlet()
    assert (site.servlet.data / "store" / "time").read_text() == saved_time


def test_move_copies_no_corrupt_segment(tmp_path, cluster_settings):
    def corrupt_segments():
        contents = {path: path.read_bytes() for path in directory.glob("store/segments/*")}
        for path, content in contents.items():
            path.write_bytes(content[::-1])
        assert contents

    with closing(EmbeddedServlet(directory := tmp_path / "data", name="RAL")) as servlet:
        publish_values(open_declared_producer(connect_with_load_table(servlet)), 1)
        flush_store(servlet)
    corrupt_segments()
    assert "has a wrong checksum" in run_move("--in", directory, cluster_settings, exit_code=1)
    corrupt_segments()  # Restores them.
    run_move("--in", directory, cluster_settings)
    corrupt_segments()
    run_move("--out", directory, cluster_settings)
    assert "is sound" in run_command("check", "--data", directory)
