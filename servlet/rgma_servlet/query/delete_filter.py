"""Filters deleted tuples out of log reads. DELETE does not rewrite the log, so they remain in it."""

import threading
from functools import lru_cache, reduce

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.model.tables import METADATA
from rgma_servlet.sql.selection import Condition, SelectionCompiler
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.progress import Deletion
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.spans import Span
from rgma_servlet.wal.table_log import TableLog


class DeleteFilter:
    def __init__(self, applier: Applier, store: Store, selection_compiler: SelectionCompiler) -> None:
        self._applier = applier
        self._store = store
        self._selection_compiler = selection_compiler
        self._compile_condition_cached = lru_cache(maxsize=1024)(self._compile_condition)
        self._write_locks: dict[int, threading.Lock] = {}

    def get_write_lock(self, log: TableLog) -> threading.Lock:
        """Return the lock that a DELETE holds from its last scan of `log` until its record is written.

        Log reads for other sites take it too, so their roll-ups count no deleted tuple that the scan missed.
        """
        return self._write_locks.setdefault(log.table.id, threading.Lock())

    def is_current(self, log: TableLog) -> bool:
        """Return whether the store has applied every DELETE, so that `get_deletions_from` does not block."""
        return self._store.get_position(log.table.id) >= log.deletions_end

    def get_deletions_from(self, log: TableLog, record: int) -> tuple[Deletion, ...]:
        """Return the deletions at or after `record`. The store records them, so it is caught up first if necessary."""
        if not self.is_current(log):
            self._applier.catch_up(log)
        deletions = self._store.get_progress(log.table.id).deletions
        return deletions and tuple(deletion for deletion in deletions if deletion.record >= record)

    def get_deletion_at(self, log: TableLog, record: int) -> Deletion | None:
        return next((deletion for deletion in self.get_deletions_from(log, record) if deletion.record == record), None)

    def get_retained_mask(self, log: TableLog, span: Span) -> pa.Array | None:
        """Return a mask of the tuples in `span` that no later deletion matches, or None without later deletions."""
        deleted_masks = []
        for deletion in self.get_deletions_from(log, span.record_numbers[0].as_py()):
            condition, batch = self._compile_condition_cached(log, deletion.condition), span.tuples
            for column in METADATA:
                if column.name in condition.column_names:
                    batch = batch.append_column(column.name, span.build_metadata_column(column))
            deleted_masks.append(
                pc.and_(condition.evaluate(batch).fill_null(False), pc.less(span.record_numbers, deletion.record))
            )
        return pc.invert(reduce(pc.or_, deleted_masks)) if deleted_masks else None

    def _compile_condition(self, log: TableLog, condition: str) -> Condition:
        return self._selection_compiler.compile_rule(condition, log.table)
