"""Applies log records to the store in large batches, in the background or on the thread that needs them."""

import math
import threading
from collections import Counter
from collections.abc import Iterable

from rgma_servlet.store.flushing import Flusher
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.records import LogEntry, Vector, scale_for_store
from rgma_servlet.wal.table_log import TableLog

# The cost of applying records is measured in decoded bytes, plus this overhead for each insert.
_INSERT_OVERHEAD_BYTES = 1 << 10
_APPLY_THRESHOLD_BYTES = 8 << 20
# Each batch of an agent's table decodes all of its series, so its threshold is this many times higher.
_SERIES_THRESHOLD_FACTOR = 4
_MAX_BATCH_BYTES = 24 << 20
_MAX_BACKLOG_BYTES = 80 << 20
_MIN_EXPANSION_FACTOR = 0.6
_READ_BYTES = 1 << 20
_MAX_TABLES_PER_ROUND = 16


class Applier:
    """Tracks each table's backlog of unapplied log records, and applies it to the store."""

    def __init__(self, store: Store, flusher: Flusher) -> None:
        self._store = store
        self._flusher = flusher
        # By table id. It is used only for pacing, so a lost update is harmless.
        self._backlog: Counter[int] = Counter()
        # By table id: the size of the largest write since the backlog was last empty.
        self._max_write_sizes: Counter[int] = Counter()
        # By table id: the size of the last large batch in the tail, relative to its cost. Distinct series raise it.
        self._expansion_factors: dict[int, float] = {}
        self._rounds_behind: Counter[TableLog] = Counter()
        self.wakeup_event = threading.Event()

    def has_backpressure(self, log: TableLog, size: int = 0) -> bool:
        """Return whether `apply_backpressure` would apply records on the calling thread, for `size` bytes.

        One large write can exceed the limit. Smaller ones get a higher limit, so that they do not pay for it.
        """
        if (excess := self._backlog[log.table.id] - _MAX_BACKLOG_BYTES) <= 0:
            return False
        return excess > 2 * (self._max_write_sizes[log.table.id] - size)

    def apply_backpressure(self, log: TableLog, size: int) -> None:
        """Before `size` bytes are appended to `log`: apply records on the calling thread while it is too far behind."""
        if self.has_backpressure(log, size):
            with self._store.get_table(log.table.id).lock:
                while self.has_backpressure(log, size):  # Another thread may have reduced it.
                    self.apply_full_batch(log)

    def add_backlog(self, log: TableLog, size: int, insert_count: int) -> None:
        """Record that `insert_count` inserts with `size` bytes in total are about to be appended to `log`."""
        table_id = log.table.id
        if size > self._max_write_sizes[table_id]:
            self._max_write_sizes[table_id] = size
        self._backlog[table_id] = backlog = self._backlog[table_id] + size + insert_count * _INSERT_OVERHEAD_BYTES
        if backlog > _APPLY_THRESHOLD_BYTES and self._has_full_batch(log):
            self.wakeup_event.set()

    def apply_full_batch(self, log: TableLog) -> None:
        """Apply one batch if the backlog exceeds the threshold. Only one, so that other tables are not starved."""
        if self._has_full_batch(log):
            log.sync()
            self._apply_batch(log)
        if self._has_full_batch(log):
            self.wakeup_event.set()

    def select_overdue_logs(self, logs: Iterable[TableLog]) -> list[TableLog]:
        """Return the logs to apply in this round: those that have waited for the most rounds.

        A batch has a fixed cost, so the number of tables per round is limited.
        """
        lagging_logs = [log for log in logs if self._store.get_position(log.table.id) < log.appended_end]
        self._rounds_behind = Counter({log: self._rounds_behind[log] + 1 for log in lagging_logs})
        selected_logs = [log for log, _ in self._rounds_behind.most_common(_MAX_TABLES_PER_ROUND)]
        for log in selected_logs:
            del self._rounds_behind[log]
        return selected_logs

    def catch_up(self, log: TableLog) -> None:
        """Apply every tuple that was acknowledged before this call."""
        log.sync()
        target_record = log.end
        while self._store.get_position(log.table.id) < target_record:
            self._apply_batch(log, target_record)

    def _has_full_batch(self, log: TableLog) -> bool:
        factor = _SERIES_THRESHOLD_FACTOR if log.table.has_series_key else 1
        return self._backlog[log.table.id] > factor * _APPLY_THRESHOLD_BYTES

    def _apply_batch(self, log: TableLog, target_record: float = math.inf) -> None:
        table_id, stored_table = log.table.id, self._store.get_table(log.table.id)
        with stored_table.lock:
            self._flusher.apply_backpressure(stored_table)
            if (start_record := self._store.get_position(table_id)) >= target_record:
                return  # Another thread has applied them.
            max_cost = int(_MAX_BATCH_BYTES / self._expansion_factors.get(table_id, 1))
            entries, cost = read_batch(log, start_record, max_cost, is_for_store=True)
            if entries:
                previous_size = stored_table.memory_size
                self._store.apply_entries(log.table, entries)
                added_size = stored_table.memory_size - previous_size
                if cost > max_cost // 2:
                    self._expansion_factors[table_id] = max(added_size / cost, _MIN_EXPANSION_FACTOR)
                self._flusher.record_growth(stored_table, added_size)
            # The backlog also counts retries and rejected appends, so it is reset at the end of the log.
            if start_record + len(entries) == log.end:
                self._backlog[table_id] = self._max_write_sizes[table_id] = 0
            else:
                self._backlog[table_id] = max(self._backlog[table_id] - cost, 0)


def read_batch(
    log: TableLog, start_record: int, max_cost: int, *, is_for_store: bool = False
) -> tuple[list[LogEntry], int]:
    """Return the records from `start_record` on, until their cost in bytes reaches `max_cost`, and that cost.

    Unless `is_for_store`, the cost is that of their `Span.tuples`.
    """
    entries: list[LogEntry] = []
    cost = 0
    while cost < max_cost and (next_entries := log.read(start_record + len(entries), _READ_BYTES)):
        entries += next_entries
        cost += sum(_estimate_cost(entry, len(log.table.columns), is_for_store) for entry in next_entries)
    return entries, cost


def _estimate_cost(entry: LogEntry, column_count: int, is_for_store: bool) -> int:
    insert_count = len(entry.content.parts) if isinstance(entry.content, Vector) else 0
    size = entry.get_decoded_size(column_count)
    return (scale_for_store(entry.content, size) if is_for_store else size) + (
        insert_count or 1
    ) * _INSERT_OVERHEAD_BYTES
