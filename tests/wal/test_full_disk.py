"""Behaviour while the disk is full, and recovery when space is available again."""

import resource
from contextlib import contextmanager

import pytest

from rgma import files
from tests.harness.disks import raise_io_error, simulate_full_disk
from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    drain_values,
    expect_temporary_error,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
    query_latest_values,
)
from tests.harness.servlets import wait_until
from tests.harness.traffic import Traffic

needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="prlimit requires Linux")


@contextmanager
def limit_file_size(servlet, size):
    """Make the servlet's writes beyond offset `size` fail in every file, with RLIMIT_FSIZE."""
    original_limits = resource.prlimit(servlet.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(servlet.process.pid, resource.RLIMIT_FSIZE, (size, original_limits[1]))
    try:
        yield
    finally:
        resource.prlimit(servlet.process.pid, resource.RLIMIT_FSIZE, original_limits)


def get_failing_jobs(grid):
    return {job["name"] for job in grid.status()["jobs"] if job["error"]}


def test_insert_fails_temporarily_and_retry_stores_it_once(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet, retry_for=0)
    producer = open_declared_producer(grid)
    publish_values(producer, 1)
    with simulate_full_disk(servlet.data / "logs"), expect_temporary_error("disk_error", "No space left") as caught:
        publish_values(producer, 2)
    for _ in range(2):
        producer.insert("load", [("a", 2)], key=caught.value.key)
    publish_values(producer, 3)
    servlet.restart()
    assert query_history_values(grid) == [1, 2, 3]


def test_full_journal_fails_commits_but_not_inserts(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet, retry_for=0)
    producer = open_declared_producer(grid)
    unnamed_consumer = grid.continuous(SELECT_ALL)
    named_consumer = grid.continuous(SELECT_ALL, name="c")
    with simulate_full_disk(servlet.data / "journal"):
        for value in (1, 2):
            publish_values(producer, value)
            assert drain_values(unnamed_consumer) == drain_values(named_consumer) == [value]
        with expect_temporary_error("disk_error"):
            named_consumer.commit()
    named_consumer.commit()
    servlet.restart()
    publish_values(producer, 3)
    assert drain_values(grid.continuous(SELECT_ALL, name="c")) == [3]


def test_failed_roll_keeps_appending_to_current_segment(start_embedded, monkeypatch):
    servlet = start_embedded(segment_size=1)
    grid = connect_with_load_table(servlet, retry_for=0)
    producer = open_declared_producer(grid)
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomically", raise_io_error)
        publish_values(producer, 1, 2)
    publish_values(producer, 3, 4)
    servlet.restart()
    assert query_history_values(grid) == [1, 2, 3, 4]


@needs_prlimit
def test_recovery_from_file_size_limit_on_all_files(start_process):
    servlet = start_process()
    grid = connect_with_load_table(servlet, retry_for=0)
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL, name="c")
    publish_values(producer, 1)
    with limit_file_size(servlet, 100):
        with expect_temporary_error("disk_error") as caught:
            publish_values(producer, 2)
        with expect_temporary_error("disk_error"):
            grid.producer()
        with expect_temporary_error("disk_error"):
            grid.execute("CREATE TABLE other (v DOUBLE)")
        wait_until(lambda: "journal" in get_failing_jobs(grid))
    producer.insert("load", [("a", 2)], key=caught.value.key)
    grid.execute("CREATE TABLE other (v DOUBLE)")
    assert query_history_values(grid) == [1, 2]
    wait_until(lambda: not get_failing_jobs(grid))
    servlet.restart()
    assert query_history_values(grid) == [row.v for row in pop_exactly(consumer, 2)] == [1, 2]


@needs_prlimit
def test_file_size_limit_on_store_and_deduplication_index_does_not_block_inserts(start_process):
    servlet = start_process(segment_size=1)
    grid = connect_with_load_table(servlet, retry_for=0)
    producer = open_declared_producer(grid)
    producer.insert("load", [("a", 1)], key="first")
    assert query_latest_values(grid) == {"a": 1}
    with limit_file_size(servlet, 2000):
        producer.insert("load", [("a", 2)], key="second")
        assert query_latest_values(grid) == {"a": 2}
        wait_until(lambda: "receipts" in get_failing_jobs(grid))
        producer.insert("load", [("a", 2)], key="second")
    assert (query_history_values(grid), query_latest_values(grid)) == ([1, 2], {"a": 2})
    wait_until(lambda: "receipts" not in get_failing_jobs(grid))
    servlet.restart()
    producer.insert("load", [("a", 2)], key="second")
    assert query_history_values(grid) == [1, 2]


@needs_prlimit
def test_recovery_from_file_size_limit_on_segment_and_result_file(start_process):
    servlet = start_process(segment_size=100_000, store_memory="128MiB")
    grid = connect_with_load_table(servlet, retry_for=0)
    producer, row_count = open_declared_producer(grid), 0
    with limit_file_size(servlet, 1 << 20), expect_temporary_error("disk_error"):
        for _ in range(10):
            for _ in range(10):
                producer.insert("load", [(f"wn{value}", value**0.5) for value in range(row_count, row_count + 20_000)])
                row_count += 20_000
            grid.latest("SELECT count(*) FROM load")
    assert list(grid.history("SELECT count(*), count(DISTINCT v) FROM load")) == [(row_count, row_count)]
    with limit_file_size(servlet, 1 << 20), expect_temporary_error("disk_error"):
        grid.history(SELECT_ALL)
    assert list((servlet.data / "answers").iterdir()) == []
    assert len(grid.latest(SELECT_ALL)) == row_count


@needs_prlimit
@pytest.mark.usefixtures("fast_retries")
def test_traffic_survives_file_size_limits(start_process):
    servlet = start_process(segment_size=4096, max_log_size=16384)
    grid = servlet.connect()
    with Traffic(servlet) as traffic:
        for size in (100, 3000):
            traffic.wait_for_progress()
            wait_until(lambda: "receipts" not in get_failing_jobs(grid))
            with limit_file_size(servlet, size):
                wait_until(lambda: get_failing_jobs(grid) & {"journal", "receipts"}, 60)
        traffic.wait_for_progress()
