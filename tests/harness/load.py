"""The test table `load`, and helpers that insert into it, query it and expect errors."""

import time
from datetime import UTC, datetime, timedelta

import pytest

import rgma

COLUMNS = "host TEXT PRIMARY KEY, v DOUBLE"
SELECT_ALL = "SELECT * FROM load"
COLUMNS_WITH_TIMESTAMP = ["host", "v", "RgmaTimestamp"]
# With these settings each vector has its own segment, and only consumers retain the log.
NO_REPLAY_SETTINGS = {"segment_size": 1, "replay_size": 1}
SECONDS_PER_DAY = 86400


def connect_with_load_table(servlet, **options):
    """Connect to `servlet`, create the table `load` if it is missing, and return the connection."""
    grid = servlet.connect(**options)
    grid.execute(f"CREATE TABLE IF NOT EXISTS load ({COLUMNS})")
    return grid


def open_declared_producer(grid, table="load", declaring=None, **options):
    """Open a producer with `options`, and declare `table` with the keyword arguments in `declaring`."""
    producer = grid.producer(**options)
    producer.declare_table(table, **declaring or {})
    return producer


def publish_values(producer, *values, table="load", host="a"):
    """Insert each value as a separate vector."""
    for value in values:
        producer.insert(table, [(host, value)])


def query_history_values(grid, table="load"):
    """Return the values of `v` in history, sorted."""
    return [row.v for row in grid.history(f"SELECT v FROM {table} ORDER BY v")]


def query_latest_values(grid, table="load"):
    """Return the latest `v` by host."""
    return dict(list(grid.latest(f"SELECT host, v FROM {table}")))


def drain_values(consumer):
    """Pop the rows that are available now, and return their values of `v`."""
    values = []
    while rows := consumer.pop(100_000, timeout=0):
        values += [row.v for row in rows]
    return values


def pop_exactly(consumer, count):
    """Pop exactly `count` rows, waiting up to 60 seconds."""
    rows, deadline = [], time.monotonic() + 60
    while len(rows) < count:
        assert time.monotonic() < deadline, f"only {len(rows)} of {count} rows arrived"
        rows += consumer.pop(count - len(rows), timeout=1)
    return rows


def get_log_range(grid, table="load"):
    """Return the number of the log's first record, and one past that of its last."""
    (table_status,) = (entry for entry in grid.status()["tables"] if entry["name"] == table)
    return table_status["log_first"], table_status["log_end"]


def run_trim_jobs(servlet):
    servlet.run_jobs("apply", "receipts", "trim")


def get_time_ago(seconds):
    return datetime.now(UTC) - timedelta(seconds=seconds)


def expect_error(code, match=None, kind=rgma.PermanentError):
    """Expect an exception of class `kind` with `code` (any, if None), whose message matches `match`."""
    return pytest.raises(kind, match=match, check=lambda error: code in (None, error.code))


def expect_temporary_error(code, match=None):
    return expect_error(code, match, rgma.TemporaryError)


class LoadTable:
    def __init__(self, grid, name):
        self.grid, self.name, self.sql = grid, name, f"SELECT * FROM {name}"
        self.producer = open_declared_producer(grid, name)

    def publish_values(self, *values, host="a"):
        publish_values(self.producer, *values, table=self.name, host=host)

    def insert(self, rows, **options):
        self.producer.insert(self.name, rows, **options)

    def open_consumer(self, where="true", named=False, **options):
        return self.grid.continuous(f"{self.sql} WHERE {where}", name=self.name if named else None, **options)
