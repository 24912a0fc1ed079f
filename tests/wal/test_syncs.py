"""What is synced before a response or a delivery, and the effects of a failed sync."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rgma import files
from rgma_servlet.store.log_writer import LogWriter
from rgma_servlet.wal.commit_recovery import scan_commit_log
from tests.harness.disks import block_sync, intercept_calls, raise_io_error
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_temporary_error,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
    run_trim_jobs,
)
from tests.harness.servlets import wait_until


@pytest.mark.parametrize("kind", ["full", "history", "latest", "resilient", "stream"])
def test_no_delivery_before_sync_and_only_stream_producer_is_acknowledged(start_embedded, monkeypatch, kind):
    monkeypatch.setattr(LogWriter, "is_sync_fast", False)  # A blocked sync on the event loop would also block the pop.
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, consumer = open_declared_producer(grid, kind=kind), grid.continuous(SELECT_ALL)
    with ThreadPoolExecutor() as pool:
        with block_sync(servlet.data / "logs") as sync_started:
            insert = pool.submit(publish_values, producer, 1)
            if kind == "stream":
                insert.result()
                pool.submit(servlet.run_jobs, "sync")
            assert sync_started.wait(30)
            assert consumer.pop(timeout=0.2) == []
            assert insert.done() == (kind == "stream")
        insert.result()
    assert [row.v for row in pop_exactly(consumer, 1)] == [1]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reads write-only descriptors through /proc")
def test_segments_and_directory_entries_are_synced_before_response(start_embedded, monkeypatch):
    # What would survive a power failure: by inode, a file's content or a directory's entries at its last sync.
    durable_state = {}

    def wrap_sync(sync):
        def sync_and_record(descriptor):
            status = os.fstat(descriptor)
            path = Path(f"/proc/self/fd/{descriptor}")
            content = set(os.listdir(descriptor)) if os.path.isdir(descriptor) else path.read_bytes()
            sync(descriptor)
            durable_state[status.st_ino] = content

        return sync_and_record

    def assert_durable():
        commit_log = scan_commit_log(servlet.data / "logs")
        for path in (*servlet.data.rglob("*.log"), *commit_log.paths):
            content = durable_state[path.stat().st_ino]
            for offset, data in commit_log.redo.get(path, ()):
                content = content[:offset] + data + content[offset + len(data) :]
            assert content == path.read_bytes(), path
            while path != servlet.data.parent:
                assert path.name in durable_state[path.parent.stat().st_ino], path
                path = path.parent

    monkeypatch.setattr(os, "fsync", wrap_sync(os.fsync))
    monkeypatch.setattr(files, "sync_file", wrap_sync(files.sync_file))
    servlet = start_embedded(segment_size=1500)
    grid = connect_with_load_table(servlet)
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL, name="c")
    assert_durable()
    for value in range(8):
        publish_values(producer, value)
        assert_durable()
        consumer.pop()
        consumer.commit()
        assert_durable()


def test_failed_sync_fails_every_insert_in_group_commit(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet, retry_for=0)
    consumer, producers = grid.continuous(SELECT_ALL), [open_declared_producer(grid) for _ in range(4)]
    publish_values(producers[0], -1)
    segments = servlet.servlet.tables.schema.find_by_name("load")[0].segments
    host = "a" * 20_000  # Such a vector is written by its own thread, so it is appended during another's sync.
    with ThreadPoolExecutor(4) as pool, block_sync(servlet.data / "logs", should_fail=True) as sync_started:
        inserts = [pool.submit(publish_values, producer, value, host=host) for value, producer in enumerate(producers)]
        wait_until(lambda: sync_started.is_set() and segments.end == 5)
    errors = [insert.exception() for insert in inserts]
    assert [error.code for error in errors] == ["disk_error"] * 4
    assert query_history_values(grid) == drain_values(consumer) == [-1]

    for value, error in enumerate(errors):
        producers[value].insert("load", [(host, value)], key=error.key)
    servlet.restart()
    assert query_history_values(grid) == [-1, 0, 1, 2, 3]
    assert drain_values(consumer) == [0, 1, 2, 3]


def test_command_is_rolled_back_when_its_sync_fails(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect(retry_for=0)
    with (
        intercept_calls(files, "sync_file", servlet.data / "journal", raise_io_error),
        expect_temporary_error("disk_error"),
    ):
        grid.producer(name="rolled_back")
    grid.producer(name="saved")
    servlet.restart()
    assert [producer["name"] for producer in grid.status()["producers"]] == ["saved"]


def test_position_lost_by_failed_sync_is_rewritten_before_trim(start_embedded):
    servlet = start_embedded(**NO_REPLAY_SETTINGS)
    grid = connect_with_load_table(servlet, retry_for=0)
    producer, consumer = open_declared_producer(grid), grid.continuous(f"{SELECT_ALL} WHERE v > 10", name="c")
    publish_values(producer, 1, 2, 3)
    assert drain_values(consumer) == []
    with (
        intercept_calls(files, "sync_file", servlet.data / "journal", raise_io_error),
        expect_temporary_error("disk_error"),
    ):
        grid.producer()
    run_trim_jobs(servlet)
    servlet.restart()
    publish_values(producer, 11)
    assert drain_values(grid.continuous(f"{SELECT_ALL} WHERE v > 10", name="c")) == [11]
