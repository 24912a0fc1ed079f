"""Late tuples, DELETE, retention and schema changes, whose results are compared with a model during a fault run.

One thread retries each operation until it succeeds, so the model is exact whenever no operation is in progress.
"""

import time

from tests.harness.audit_log import compare_tuples

_HOST_COUNT = 30
_MAX_ADDED_COLUMNS = 4
_RETENTION_SECONDS = 86400


class ModelWorkload:
    """Works on one table at a time, and adds the operations that it has completed to `counts`."""

    def __init__(self, grid, audit_log, counts):
        self._grid, self._audit_log, self._counts = grid, audit_log, counts
        self._producer = grid.producer()
        self._start_time = int(time.time()) - 3600
        self._next_value = 0
        self._pending_operations = []
        self._create_table()

    def run_operation(self, rng):
        """Run the next of a shuffled series of operations, so that even a short run includes each kind."""
        if not self._pending_operations:
            operations = [*[self._insert_tuples] * 8, *[self.compare_with_model] * 2, self._delete_tuples]
            self._pending_operations = rng.sample([*operations, self._change_schema], len(operations) + 1)
        self._pending_operations.pop()(rng)

    def compare_with_model(self, _rng=None):
        sql = f"SELECT {', '.join(self._columns)} FROM {self._table}"
        latest_rows = [row for _, row in self._latest.values() if row]
        for query_type, rows in (("history", self._history), ("latest", latest_rows)):
            expected = [(*row, *[None] * (len(self._columns) - len(row))) for row in rows]
            actual = map(tuple, getattr(self._grid, query_type)(sql))
            self._audit_log.recorded_violations += compare_tuples(f"{query_type} of {self._table}", actual, expected)
        self._counts["comparisons with the model"] += 1

    def _create_table(self):
        self._table, self._columns = f"model_{self._next_value}", ["v", "host"]
        options = f"history_retention = '{_RETENTION_SECONDS}s'"
        self._grid.execute(f"CREATE TABLE {self._table} (v INTEGER, host TEXT PRIMARY KEY) WITH ({options})")
        self._producer.declare_table(self._table)
        self._history = []
        # By host: a timestamp, and a row or None for a tombstone.
        self._latest = {}

    def _insert_tuples(self, rng):
        rows = []
        for value in range(self._next_value, self._next_value + rng.randint(1, 40)):
            row = value, f"h{rng.randrange(_HOST_COUNT)}", *(f"{name}={value}" for name in self._columns[2:])
            delay = rng.choices([0, 1, 2 * _RETENTION_SECONDS], weights=[7, 2, 1])[0]
            rows.append((*row, timestamp := self._start_time + value // 128 - delay))
            if delay < _RETENTION_SECONDS:
                self._history.append(row)
            if timestamp >= self._latest.get(row[1], (0, None))[0]:
                self._latest[row[1]] = timestamp, row
            else:
                self._counts["late tuples"] += 1
        self._next_value += len(rows)
        self._producer.insert(self._table, rows, columns=[*self._columns, "RgmaTimestamp"])

    def _delete_tuples(self, rng):
        """The bound on `v` makes an attempt harmless if it takes effect after its retry."""
        remainder = rng.randrange(5)
        self._grid.execute(f"DELETE FROM {self._table} WHERE v % 5 = ? AND v < ?", [remainder, self._next_value])
        self._history = [row for row in self._history if row[0] % 5 != remainder]
        for host, (timestamp, row) in self._latest.items():
            if row and row[0] % 5 == remainder:
                self._latest[host] = timestamp, None
        self._counts["DELETE statements"] += 1

    def _change_schema(self, _rng):
        if len(self._columns) < 2 + _MAX_ADDED_COLUMNS:
            self._columns.append(f"c{len(self._columns)}")
            self._grid.execute(f"ALTER TABLE {self._table} ADD COLUMN {self._columns[-1]} TEXT")
            self._counts["columns added"] += 1
        else:
            self.compare_with_model()
            self._grid.execute(f"DROP TABLE {self._table}")
            self._create_table()
            self._counts["tables dropped"] += 1
