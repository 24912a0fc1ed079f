"""Test scenario: the table `load` on a servlet whose clock and background jobs the test controls."""

from datetime import timedelta
from itertools import count

from rgma import TemporaryError
from rgma.codec import wire
from tests.harness.load import (
    COLUMNS_WITH_TIMESTAMP,
    connect_with_load_table,
    expect_temporary_error,
    open_declared_producer,
)

HOUR = 3600
SUMS_SQL = "SELECT host, sum(v) AS v, count(*) AS n FROM load GROUP BY host"


def build_sums_sql(lower_rollup):
    return f"SELECT host, sum(v) AS v, sum(n) AS n FROM {lower_rollup} GROUP BY host"


class Scenario:
    """Times are in seconds from `start`, an hour boundary two to three hours before the test began."""

    def __init__(self, servlet):
        self.servlet = servlet
        self.grid = connect_with_load_table(servlet, retry_for=0)
        self.start = self._get_current_time().replace(minute=0, second=0, microsecond=0) - timedelta(hours=2)
        self._producers = {}

    def to_datetime(self, seconds):
        return self.start + timedelta(seconds=seconds)

    @property
    def now(self):
        return (self._get_current_time() - self.start).total_seconds()

    def advance_clock(self, seconds):
        self.servlet.clock.advance(seconds)

    def create_producer(self, kind="full", store=None, **declare_options):
        return open_declared_producer(self.grid, declaring=declare_options, kind=kind, store=store)

    def insert_tuples(self, *tuples, producer="full"):
        """Insert one vector of (host, v, time). `producer` is a producer, or the kind of a shared one."""
        if isinstance(producer, str):
            if producer not in self._producers:
                self._producers[producer] = self.create_producer(producer)
            producer = self._producers[producer]
        rows = [(host, v, self.to_datetime(time)) for host, v, time in tuples]
        producer.insert("load", rows, columns=COLUMNS_WITH_TIMESTAMP)

    def query_windows(self, table, query="history"):
        """Return (sum, count) by (host, window start)."""
        rows = list(getattr(self.grid, query)(f"SELECT * FROM {table}"))
        windows = {(row.host, (row.RgmaTimestamp - self.start).total_seconds()): (row.v, row.n) for row in rows}
        assert len(windows) == len(rows)
        return windows

    def step_runners(self):
        """Run one background step of each republisher."""
        for runner in self.servlet.servlet.republishers.supervisor.runners.values():
            runner.run_step()

    def fail_publish(self, republisher, is_written, successful_count=0):
        """Flush `republisher`, and fail its write after `successful_count` others. With `is_written`, it is stored."""
        writer, write_indices = self.servlet.servlet.storage.log_writer, count()

        def failing_write(*arguments, write=writer.write, **options):
            if next(write_indices) < successful_count:
                return write(*arguments, **options)
            if is_written:
                write(*arguments, **options)
            raise TemporaryError("disk_error", "no disk")

        writer.write = failing_write
        with expect_temporary_error("disk_error"):
            republisher.flush()
        del writer.write
        status = republisher.status()
        assert (status["state"], status["last_error"]) == ("failing", "no disk")

    def crash_during_publish(self, republisher, is_written, successful_count=0):
        self.fail_publish(republisher, is_written, successful_count)
        self.servlet.restart()

    def connect_as(self, name, *roles):
        return self.servlet.connect(token=self.grid.create_token(name, roles=roles)["token"], retry_for=0)

    def drop_tables(self):
        """Drop derived tables before their sources."""
        for log in sorted(self.servlet.servlet.tables.schema.list_logs(), key=lambda table_log: -table_log.table.id):
            if log.table.owner:
                self.grid.execute(f"DROP TABLE {log.table.name}")
        self.grid.close()

    def _get_current_time(self):
        return wire.from_micros(self.servlet.clock.now())
