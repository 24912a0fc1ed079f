"""Republishers in a servlet process that runs its own background jobs and is killed."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    SECONDS_PER_DAY,
    SELECT_ALL,
    connect_with_load_table,
    get_time_ago,
    open_declared_producer,
    query_history_values,
)
from tests.harness.servlets import wait_until
from tests.republishers.scenario import SUMS_SQL, build_sums_sql


def test_one_tuple_is_readable_after_the_idle_flush(start_process):
    grid = connect_with_load_table(start_process())
    grid.rollup("sums", SUMS_SQL, period=SECONDS_PER_DAY, idle_flush=0.05)
    grid.execute("INSERT INTO load VALUES ('a', 1.5)")
    assert wait_until(lambda: query_history_values(grid, "sums")) == [1.5]


def test_kills_cause_no_loss_or_duplicates(start_process, fast_retries):
    servlet = start_process(segment_size=4096, replay_size=1)
    grid = connect_with_load_table(servlet, retry_for=100)
    grid.archiver("keep", SELECT_ALL)
    grid.rollup("seconds", SUMS_SQL, period=0.1, idle_flush=0.01)
    days = grid.rollup("days", build_sums_sql("seconds"), period=SECONDS_PER_DAY, idle_flush=0.01)
    watch = grid.watch("hot", f"{SELECT_ALL} WHERE v % 2 = 0")
    producer, stop_event = open_declared_producer(grid, kind="resilient"), threading.Event()

    def insert_until_stopped():
        for count in itertools.count():
            if stop_event.wait(0.01):
                return count
            producer.insert("load", [("a", count)])
        return None

    def query_rollup_count():
        return next(iter(grid.history("SELECT coalesce(sum(n), 0) FROM days")))[0]

    with ThreadPoolExecutor() as executor:
        insert_future = executor.submit(insert_until_stopped)
        try:
            for _ in range(2):
                wait_until(lambda before=query_rollup_count(): query_rollup_count() > before)  # noqa: B008
                servlet.restart()
        finally:
            stop_event.set()
    count = insert_future.result()
    days.flush()
    watch.flush()
    assert query_history_values(grid) == query_history_values(grid, "hot") == list(range(count))
    for table in ("seconds", "days"):
        assert list(grid.history(f"SELECT sum(v), sum(n) FROM {table}")) == [(sum(range(count)), count)]


def test_rollups_equal_history_after_deletes_with_racing_inserts_and_kills(start_process, fast_retries):
    servlet, generator, stop_event = start_process(), random.Random(1), threading.Event()
    grid = connect_with_load_table(servlet, retry_for=100)
    grid.execute("ALTER TABLE load SET (history_retention = '7d')")
    grid.archiver("keep", SELECT_ALL)
    grid.rollup("minutes", SUMS_SQL, period=60, idle_flush=0.01, history_retention=20 * SECONDS_PER_DAY)
    days = grid.rollup("days", build_sums_sql("minutes"), period=SECONDS_PER_DAY, idle_flush=0.01)
    producers = [open_declared_producer(grid, kind=kind) for kind in ("full", "resilient")]

    def insert_tuples():
        while not stop_event.wait(0.01):
            rows = [
                ("a", value, get_time_ago(generator.choice([10, 30]) * SECONDS_PER_DAY + generator.randrange(600)))
                for value in (1, 2)
            ]
            generator.choice(producers).insert("load", rows, columns=COLUMNS_WITH_TIMESTAMP)

    def delete_tuples():
        wait_until(lambda: 2 in query_history_values(grid))
        for _ in range(2):
            grid.execute("DELETE FROM load WHERE v = 2")

    with ThreadPoolExecutor() as executor:
        insert_future = executor.submit(insert_tuples)
        try:
            delete_future = executor.submit(delete_tuples)
            wait_until(lambda: "admin deleted" in servlet.output)
            servlet.restart()
            delete_future.result()
        finally:
            stop_event.set()
    insert_future.result()
    days.flush()
    expected = grid.history("SELECT RgmaTimestamp::DATE, sum(v), count(*) FROM load GROUP BY 1 ORDER BY 1")
    assert list(grid.history("SELECT RgmaTimestamp::DATE, v, n FROM days ORDER BY 1")) == list(expected)
