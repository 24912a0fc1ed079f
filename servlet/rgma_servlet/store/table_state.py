"""The state of one table in the store: an immutable value that readers use without a lock."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from copy import replace
from itertools import accumulate
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rgma import files
from rgma_servlet.store import batches, ranks, segment_writer
from rgma_servlet.store.layout import HISTORY, IDENTITY_COLUMNS, LATEST, REMOVED
from rgma_servlet.store.manifest import TableRecord
from rgma_servlet.store.progress import Progress
from rgma_servlet.store.relations import Chunk, Relation, RelationSchema, Segment
from rgma_servlet.store.segment_files import SegmentFiles

# A relation with a row key stays in memory up to this size, so that neither queries nor writes read its segments.
MAX_CACHED_BYTES = 8 << 20
# Fewer rows are encoded faster than history's additional file is synced and compacted.
_MIN_COPIED_ROWS = 50_000
# One tuple may have different values in these in history and in latest.
_KIND_SPECIFIC_COLUMNS = frozenset(("RgmaExpires", REMOVED))


class TableState(NamedTuple):
    progress: Progress
    republisher_state: bytes | None
    # By kind.
    relations: Mapping[str, Relation]

    @classmethod
    def from_record(cls, record: TableRecord) -> TableState:
        relations = {kind: Relation(segments) for kind, segments in record.segments.items()}
        return cls(record.progress, record.republisher_state, relations)

    def to_record(self) -> TableRecord:
        """Return the durable state, without the tails."""
        segments = {kind: relation.segments for kind, relation in self.relations.items() if relation.segments}
        return TableRecord(self.progress, self.republisher_state, segments)

    def get_relation(self, kind: str) -> Relation:
        return self.relations.get(kind) or Relation()

    def replace_relation(self, kind: str, relation: Relation) -> TableState:
        return self._replace(relations={**self.relations, kind: relation})

    def get_memory_size(self) -> int:
        """Return about how many bytes the tails take. Pending tuples usually share their buffers with history's."""
        appended_sizes = [
            sum(map(batches.estimate_tail_size, relation.pending)) + (0 if kind == LATEST else relation.tail_size)
            for kind, relation in self.relations.items()
        ]
        return max(appended_sizes, default=0) + self.get_relation(LATEST).tail_size

    def get_unflushed_size(self) -> int:
        """Return about how many bytes a flush would free."""
        return self.get_memory_size() - sum(item.tail_size for item in self.relations.values() if _is_cacheable(item))


def write_tail(segment_files: SegmentFiles, schema: RelationSchema, relation: Relation, max_size: int) -> list[Segment]:
    """Write the tail of `relation`, as one segment unless its NULLs would make that exceed `max_size` in memory."""
    segments: list[Segment] = []
    try:
        for group in batches.group_by_size((chunk.batch for chunk in relation.tail), max_size):
            segments.append(segment_writer.write_batch(segment_files, schema, schema.join_batches(group)))
    except BaseException:
        segment_files.discard_files(segment.name for segment in segments)
        raise
    return segments


def write_tails(
    segment_files: SegmentFiles, schemas: Mapping[str, RelationSchema], state: TableState, max_size: int
) -> Iterator[tuple[str, list[Segment]]]:
    """Write each unflushed tail as `write_tail` does. Yield a relation's kind and its next segments, once written.

    If few keys repeat, as with job records, latest has most of history's tuples. Those are then encoded only once.
    """
    relations = {kind: relation for kind, relation in state.relations.items() if has_unflushed_tail(relation)}
    if (superseded := _find_superseded_tuples(relations, schemas[HISTORY])) is not None:
        del relations[HISTORY]
        yield HISTORY, write_tail(segment_files, schemas[HISTORY], superseded, max_size)
        segment = segment_writer.write_batch(segment_files, schemas[HISTORY], relations.pop(LATEST).tail[0].batch)
        yield HISTORY, [segment]
        yield LATEST, [_copy_segment(segment_files, segment, schemas[LATEST])]
    for kind, relation in relations.items():
        yield kind, write_tail(segment_files, schemas[kind], relation, max_size)


def _find_superseded_tuples(relations: Mapping[str, Relation], schema: RelationSchema) -> Relation | None:
    """Return history's tail without the tuples of latest's, or None unless those are most of it, and unchanged."""
    history_parts, latest_parts = (
        [chunk.batch for chunk in relations.get(kind, Relation()).tail] for kind in (HISTORY, LATEST)
    )
    if sum(map(len, latest_parts)) < max(sum(map(len, history_parts)) // 2, _MIN_COPIED_ROWS):
        return None
    if schema.row_key is not None:  # A roll-up's tails are one batch if each group has one revision.
        return Relation() if history_parts and history_parts[0] is latest_parts[0] else None
    if any(_KIND_SPECIFIC_COLUMNS.intersection(part.schema.names) for part in history_parts + latest_parts):
        return None
    if (is_latest := ranks.find_subset(history_parts, latest_parts[0], IDENTITY_COLUMNS)) is None:
        return None
    offsets = accumulate(map(len, history_parts), initial=0)
    parts = [
        part.filter(pc.invert(is_latest.slice(offset, len(part))))
        for part, offset in zip(history_parts, offsets, strict=False)
    ]
    parts = list(filter(len, parts))
    # Latest merges the lines of a point. With one line for each key, that can only have replaced NULLs.
    if schema.table.merge_fields and (parts or _count_values(history_parts) != _count_values(latest_parts)):
        return None
    return Relation(tail=tuple(Chunk.from_batch(part, schema) for part in parts))


def _count_values(parts: Iterable[pa.RecordBatch]) -> int:
    return sum(pc.count(array).as_py() for part in parts for array in part.columns)


def _copy_segment(segment_files: SegmentFiles, segment: Segment, schema: RelationSchema) -> Segment:
    """Return a synced copy of `segment` for the relation of `schema`."""
    path = segment_files.create_path(schema)
    try:
        with (segment_files.directory / segment.name).open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        files.sync_path(path)
        files.sync_path(path.parent)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return replace(segment, name=path.name, summary_range=None)


def replace_tail(
    relation: Relation, flushed: Relation, segments: Iterable[Segment], schema: RelationSchema
) -> Relation:
    """Return `relation` with `segments`, which have the tail of its earlier version `flushed`."""
    all_segments = (*(() if flushed.is_tail_complete else relation.segments), *segments)
    if schema.row_key is None:
        flushed_count = sum(len(chunk.batch) for chunk in flushed.tail)
        parts = batches.skip_rows((chunk.batch for chunk in relation.tail), flushed_count)
        return Relation(all_segments, tuple(Chunk.from_batch(batch, schema) for batch in parts))
    if relation.tail is not flushed.tail:  # The newer tail supersedes the rows that were written.
        return relation._replace(segments=all_segments)
    if _is_cacheable(relation):
        return relation._replace(segments=all_segments, is_tail_flushed=True)
    return Relation(all_segments, pending=relation.pending)


def _is_cacheable(relation: Relation) -> bool:
    return relation.is_tail_complete and relation.tail_size <= MAX_CACHED_BYTES


def has_unflushed_tail(relation: Relation) -> bool:
    return not relation.is_tail_flushed and (bool(relation.tail) or relation.is_tail_complete)
