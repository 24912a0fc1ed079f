"""A transaction on one table of the store. It builds a new `TableState`, which the store installs at its end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import pyarrow as pa

from rgma_servlet.engine.connections import Connection
from rgma_servlet.store import batches, latest, merging, rows, table_state
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import HISTORY, LATEST
from rgma_servlet.store.relations import Bounds, Chunk, Relation, RelationSchema, Segment
from rgma_servlet.store.scans import RelationScanner
from rgma_servlet.store.segment_files import SegmentFiles
from rgma_servlet.store.table_state import MAX_CACHED_BYTES, TableState

# A chunk has a fixed cost in each query, so rows are appended to the last one until it has this size.
_MIN_CHUNK_BYTES = 512 << 10
# A durable transaction writes all of a complete tail, however few rows it changes, so it caches at most this many.
_MAX_REWRITTEN_ROWS = 8192

type Tuples = pa.Table | pa.RecordBatch


class Transaction:
    """Tuples have the stored form, in which a missing column is NULL. `flush_size` bounds the tails, in bytes."""

    def __init__(
        self,
        state: TableState,
        schemas: Mapping[str, RelationSchema],
        segment_files: SegmentFiles,
        open_connection: Callable[[], Connection],
        flush_size: int,
    ) -> None:
        self.state = state
        self.schemas = schemas
        self.segment_files = segment_files
        self._open_connection = open_connection
        self._flush_size = flush_size
        # A tail keeps growing until its flush starts.
        self._max_tail_size = 2 * flush_size
        self.progress = state.progress
        self.created_segments: list[Segment] = []
        # Set if the segments then reflect more than the committed log position, so that the tails must be flushed too.
        self.is_durable = False
        self.has_removed_tail_rows = False

    @cached_property
    def connection(self) -> Connection:
        return self._open_connection()

    def get_relation(self, kind: str) -> Relation:
        """Return the relation `kind`, without pending tuples."""
        self._resolve_pending(kind)
        return self.state.get_relation(kind)

    def set_relation(self, kind: str, relation: Relation) -> None:
        self.state = self.state.replace_relation(kind, relation)

    def create_scanner(self, kind: str) -> RelationScanner:
        return RelationScanner(self.connection, self.segment_files, self.schemas[kind])

    def prepare_relation(self, kind: str, scan_filter: ScanFilter | None = None) -> str:
        """Return the SQL, for `connection`, of the rows that the relation `kind` has now."""
        return self.create_scanner(kind).select_relation(self.get_relation(kind), scan_filter or ScanFilter())

    def add_tuples(self, kind: str, tuples: Tuples) -> None:
        """Add `tuples`, which are in insertion order. See `ArchiveTransaction.add_tuples`."""
        for batch in self._normalize(kind, tuples):
            self.add_batch(kind, batch)

    def add_batch(self, kind: str, batch: pa.RecordBatch) -> None:
        """As `add_tuples`, for a non-empty batch from `RelationSchema.concat_batches`."""
        schema, relation = self.schemas[kind], self.state.get_relation(kind)
        if schema.row_key is not None:
            pending = relation.pending
            if pending and _is_small(pending[-1], batch):
                pending, batch = pending[:-1], schema.concat_batches([pending[-1], batch])
            self.set_relation(kind, relation._replace(pending=(*pending, batch)))
        else:
            tail = relation.tail
            if tail and tail[-1].size < _MIN_CHUNK_BYTES and _is_small(tail[-1].batch, batch):
                tail, batch = tail[:-1], schema.concat_batches([tail[-1].batch, batch])
            self.set_relation(kind, relation._replace(tail=(*tail, Chunk.from_batch(batch, schema))))
        if self.is_durable and self.state.get_memory_size() > self._flush_size:
            self.flush_tails()

    def replace_rows(self, kind: str, tuples: Tuples) -> None:
        """In a relation with a row key, replace the rows with those of `tuples`, regardless of their timestamps."""
        self._resolve_pending(kind)
        row_key = self.schemas[kind].row_key or ()
        for batch in self._normalize(kind, tuples):
            self._prepare_tail(kind, batch)
            self._merge_into_tail(kind, [batch], lambda merged: rows.keep_last_rows(merged, row_key))

    def set_tail(self, kind: str, parts: Iterable[pa.RecordBatch]) -> None:
        tail = tuple(Chunk.from_batch(batch, self.schemas[kind]) for batch in parts if len(batch))
        self.set_relation(kind, self.state.get_relation(kind)._replace(tail=tail, is_tail_flushed=False))

    def rewrite_segment(self, kind: str, segment: Segment) -> Segment | None:
        """Return a copy of `segment` without its removed rows, or None if that has no rows."""
        merged = merging.merge_segments(self.connection, self.segment_files, self.schemas[kind], [segment])
        self.created_segments += filter(None, [merged])
        self.is_durable = True
        return merged

    def flush_tails(self) -> None:
        for kind in list(self.state.relations):
            self._resolve_pending(kind)
            self._flush_tail(kind)

    def _flush_tail(self, kind: str) -> None:
        schema, relation = self.schemas[kind], self.state.get_relation(kind)
        if table_state.has_unflushed_tail(relation):
            segments = table_state.write_tail(self.segment_files, schema, relation, self._max_tail_size)
            self.created_segments += segments
            self.set_relation(kind, table_state.replace_tail(relation, relation, segments, schema))
            self.is_durable = True

    def _normalize(self, kind: str, tuples: Tuples) -> Iterable[pa.RecordBatch]:
        parts = tuples.to_batches() if isinstance(tuples, pa.Table) else [tuples]
        return map(self.schemas[kind].concat_batches, batches.group_by_size(filter(len, parts), self._flush_size))

    def _join_shared_pending(self) -> None:
        """In a roll-up's table, concatenate the pending tuples once for both relations, whose tails then share them."""
        relations = {kind: self.state.get_relation(kind) for kind in (HISTORY, LATEST)}
        pending = relations[HISTORY].pending
        if len(pending) > 1 and list(map(id, pending)) == list(map(id, relations[LATEST].pending)):
            groups = batches.group_by_size(pending, self._max_tail_size)
            pending = tuple(map(self.schemas[HISTORY].join_batches, groups))
            for kind, relation in relations.items():
                self.set_relation(kind, relation._replace(pending=pending))

    def _resolve_pending(self, kind: str) -> None:
        self._join_shared_pending()
        schema, relation = self.schemas[kind], self.state.get_relation(kind)
        if not relation.pending:
            return
        self.set_relation(kind, relation._replace(pending=()))

        def keep_newest(batch: pa.RecordBatch) -> pa.RecordBatch:
            if kind == LATEST:
                return rows.keep_latest_rows(batch, schema.table)
            return rows.keep_last_rows(batch, schema.row_key or ())

        for group in batches.group_by_size(_reduce_separately(relation.pending, keep_newest), self._max_tail_size):
            batch = schema.join_batches(group)
            # A small batch is cheaper to reduce together with the tail.
            if has_unique_keys := batches.get_size(batch) > _MIN_CHUNK_BYTES:
                batch = keep_newest(batch)
            self._prepare_tail(kind, batch)
            if self._has_competing_segment(kind, batch):
                parts = self._compare_with_segments(kind, batch if has_unique_keys else keep_newest(batch))
            else:
                parts = [batch]
            if has_unique_keys and len(parts) == 1 and not self.state.get_relation(kind).tail:
                self.set_tail(kind, parts)
            else:
                self._merge_into_tail(kind, parts, keep_newest)

    def _has_competing_segment(self, kind: str, batch: pa.RecordBatch) -> bool:
        schema, relation = self.schemas[kind], self.state.get_relation(kind)
        if kind != LATEST or not relation.visible_segments:
            return False
        return latest.find_first_competing_segment(schema, relation, Bounds.from_batch(batch, schema)) is not None

    def _compare_with_segments(self, kind: str, batch: pa.RecordBatch) -> list[pa.RecordBatch]:
        scanner, relation = self.create_scanner(kind), self.state.get_relation(kind)
        return latest.compare_with_segments(self.connection, scanner, self.schemas[kind], relation, batch)

    def _prepare_tail(self, kind: str, batch: pa.RecordBatch) -> None:
        """Before `batch` joins the tail: flush the tail if it would be too large, or complete it if it can be small."""
        schema, relation = self.schemas[kind], self.state.get_relation(kind)
        parts = [chunk.batch for chunk in relation.tail]
        may_cache = not self.is_durable or sum(item.row_count for item in relation.segments) <= _MAX_REWRITTEN_ROWS
        is_full = len(list(batches.group_by_size([*parts, batch], self._max_tail_size))) > 1
        if is_full or (relation.is_tail_complete and not may_cache):
            self._flush_tail(kind)
            self.set_relation(kind, Relation(self.state.get_relation(kind).segments))
        elif may_cache and not relation.is_tail_complete and _can_cache(relation.segments, [*parts, batch]):
            stored_parts = [
                part
                for segment in relation.segments
                for part in merging.read_live_batches(
                    self.connection, self.segment_files, schema, segment, segment.row_count
                )
            ]
            if parts := stored_parts + parts:
                self.set_tail(kind, [rows.keep_last_rows(schema.concat_batches(parts), schema.row_key or ())])
            self.set_relation(kind, self.state.get_relation(kind)._replace(is_tail_complete=True))

    def _merge_into_tail(
        self, kind: str, parts: list[pa.RecordBatch], keep_newest: Callable[[pa.RecordBatch], pa.RecordBatch]
    ) -> None:
        if parts := list(filter(len, parts)):
            parts = [chunk.batch for chunk in self.state.get_relation(kind).tail] + parts
            self.set_tail(kind, [keep_newest(self.schemas[kind].join_batches(parts))])


def _reduce_separately(
    parts: Sequence[pa.RecordBatch], keep_newest: Callable[[pa.RecordBatch], pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Reduce each of several `parts` as long as that removes most rows, which then need not be concatenated."""
    is_effective = len(parts) > 1
    for part in parts:
        if is_effective and batches.get_size(part) > _MIN_CHUNK_BYTES:
            yield (reduced := keep_newest(part))
            is_effective = 2 * len(reduced) <= len(part)
        else:
            yield part


def _is_small(*parts: pa.RecordBatch) -> bool:
    return len(list(batches.group_by_size(parts, _MIN_CHUNK_BYTES))) == 1


def _can_cache(segments: tuple[Segment, ...], parts: list[pa.RecordBatch]) -> bool:
    """Return whether `segments` and `parts` together are small, even with a NULL for each missing value."""
    if not segments:
        return True
    if sum(segment.decoded_size for segment in segments) > MAX_CACHED_BYTES:
        return False
    names = set().union(*(segment.column_names for segment in segments), *(part.schema.names for part in parts))
    return (sum(segment.row_count for segment in segments) + sum(map(len, parts))) * len(names) <= MAX_CACHED_BYTES // 4
