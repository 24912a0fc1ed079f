"""Decides when tails are flushed, which bounds their memory and the part of the logs that a restart replays."""

import logging
import math
import threading
from operator import attrgetter

from rgma.errors import RGMAError
from rgma_servlet.common import allocator, resources
from rgma_servlet.common.clock import Clock
from rgma_servlet.store.segment_store import Store
from rgma_servlet.store.stored_table import StoredTable

log = logging.getLogger(__name__)

# As multiples of `Store.flush_size`: the total size of all tails that the background job and that writers enforce.
# Writers also hold one table to the former.
_TARGET_FACTOR, _LIMIT_FACTOR = 2, 3
_MAX_DIRTY_SECONDS = 900.0
# A large tail is slower to query than a segment, so it is flushed once its table is idle.
_IDLE_SECONDS, _MIN_IDLE_BYTES = 3.0, 2 << 20
_MAX_FLUSHES_PER_ROUND = 16
_SHUTDOWN_SECONDS = 3.0
# Up to this multiple of `Store.memory`, a busy process keeps its free memory for the next flush.
_MAX_RESIDENT_FACTOR = 1.9
# A round that flushes several tables takes seconds, so above this multiple each large write releases it too.
_WRITER_RESIDENT_FACTOR, _MIN_LARGE_WRITE_BYTES = 2.2, 1 << 20


class Flusher:
    def __init__(self, store: Store, clock: Clock, max_record_count: int) -> None:
        """A table is also flushed once a restart would replay `max_record_count` of its records."""
        self._max_record_count = max_record_count
        self._store = store
        self._clock = clock
        # An estimate between two rounds, because summing over all tables for each write would be too slow.
        self._total_size = 0
        # The monotonic time at which a tail was last flushed because of its size.
        self.last_full_time = -math.inf
        self.wakeup_event = threading.Event()

    def record_growth(self, stored_table: StoredTable, added_size: int) -> None:
        """Call this after a write. It wakes the background job if a flush is due, and applies backpressure."""
        self._total_size += added_size
        if added_size >= _MIN_LARGE_WRITE_BYTES and self._exceeds_resident_size(_WRITER_RESIDENT_FACTOR):
            allocator.release_free_memory()
        flush_size = self._store.flush_size
        if stored_table.memory_size > flush_size or self._total_size > _TARGET_FACTOR * flush_size:
            self.last_full_time = self._clock.monotonic()
            self.wakeup_event.set()
            self.apply_backpressure(stored_table)

    def apply_backpressure(self, stored_table: StoredTable) -> None:
        """If the background job is too far behind, wait for it or flush the table.

        Call this before a write too, so that the tails stop growing while flushes fail.
        """
        stored_table.yield_to_flush()
        if self._exceeds_limit(stored_table):
            stored_table.wait_for_flush()
            if self._exceeds_limit(stored_table):
                stored_table.release_memory()

    def flush_due_tables(self) -> None:
        """Flush the tails that are large, old or idle. Raises the first error, after trying the other tables."""
        now, flush_size, errors = self._clock.monotonic(), self._store.flush_size, []
        excess_size, optional_count = self._measure_total() - _TARGET_FACTOR * flush_size, 0
        loaded_tables = [table for table in self._store.list_tables() if table.memory_size or table.dirty_time <= now]
        for stored_table in sorted(loaded_tables, key=attrgetter("memory_size"), reverse=True):
            size = stored_table.memory_size
            record_count = stored_table.state.progress.next_record - stored_table.committed.progress.next_record
            try:
                if size > flush_size or record_count >= self._max_record_count:
                    stored_table.flush()
                elif excess_size > 0:
                    stored_table.flush()
                    if stored_table.memory_size > size // 2:
                        stored_table.release_memory()
                elif optional_count < _MAX_FLUSHES_PER_ROUND and _is_overdue(stored_table, now):
                    optional_count += 1
                    stored_table.flush()
                else:
                    continue
            except RGMAError as error:
                errors.append(error)
            excess_size -= size
        self._measure_total()
        self._store.segment_files.remove_obsolete_files()
        is_busy = now - self.last_full_time < _IDLE_SECONDS
        if not is_busy or self._exceeds_resident_size(_MAX_RESIDENT_FACTOR):
            allocator.release_free_memory()
        if errors:
            raise errors[0]

    def flush_for_shutdown(self) -> None:
        """Flush the largest tails for a few seconds. The next start replays the others from the logs."""
        deadline = self._clock.monotonic() + _SHUTDOWN_SECONDS
        try:
            for stored_table in sorted(self._store.list_tables(), key=attrgetter("memory_size"), reverse=True):
                if self._clock.monotonic() < deadline:
                    stored_table.flush()
            self._store.segment_files.remove_obsolete_files()
        except (RGMAError, OSError) as error:
            log.warning("the store was not flushed, so the next start replays the logs: %s", error)

    def _exceeds_limit(self, stored_table: StoredTable) -> bool:
        max_total_size = _LIMIT_FACTOR * self._store.flush_size
        if stored_table.memory_size > _TARGET_FACTOR * self._store.flush_size:
            return True
        return self._total_size > max_total_size and self._measure_total() > max_total_size

    def _exceeds_resident_size(self, factor: float) -> bool:
        return resources.get_resident_size() > factor * self._store.memory

    def _measure_total(self) -> int:
        self._total_size = sum(stored_table.memory_size for stored_table in self._store.list_tables())
        return self._total_size


def _is_overdue(stored_table: StoredTable, now: float) -> bool:
    if now - stored_table.dirty_time >= _MAX_DIRTY_SECONDS:
        return True
    is_idle = now - stored_table.last_write_time >= _IDLE_SECONDS
    return is_idle and stored_table.dirty_time <= now and stored_table.state.get_unflushed_size() >= _MIN_IDLE_BYTES
