"""Relations: immutable sets of rows, each stored as segments and an in-memory tail.

A table has the relation `history`, and if it has a key, also `latest` and `late`. In a relation with a row key, a row
supersedes the row with the same row key in any earlier segment.
"""

from collections.abc import Mapping
from copy import replace
from functools import cached_property
from typing import NamedTuple, Self

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.engine.connections import SQL_TYPES
from rgma_servlet.model.tables import TIMESTAMP, Table
from rgma_servlet.store import batches, layout
from rgma_servlet.store.layout import HISTORY, LATE, LATEST, REMOVED

# The field ids of the system columns are their positions here, from 1. A table's columns follow in order of creation.
_SYSTEM_TYPES = frozendict({TIMESTAMP.name: "TIMESTAMPTZ", **layout.BOOKKEEPING, REMOVED: "TIMESTAMPTZ"})
_FIRST_COLUMN_ID = 101
_ARROW_TYPES = frozendict(TIMESTAMPTZ=TIMESTAMP.arrow_type, BIGINT=pa.int64(), UBIGINT=pa.uint64())
_MAX_BOUND_LENGTH = 256


class RelationSchema:
    """The columns and the row order of one of a table's relations."""

    def __init__(self, table: Table, kind: str) -> None:
        self.table = table
        self.kind = kind
        self.key = () if kind == LATE else table.key
        self.row_key: tuple[str, ...] | None = None
        if kind == LATEST:
            self.row_key = table.key
        elif kind == HISTORY and table.is_revised:
            self.row_key = (*table.key, TIMESTAMP.name)
        self.sort_columns = self.key if self.row_key is None else self.row_key

    @cached_property
    def sql_types(self) -> Mapping[str, str]:
        return {column.name: SQL_TYPES[column.kind] for column in self.table.columns} | dict(_SYSTEM_TYPES)

    @cached_property
    def encoded_names(self) -> frozenset[str]:
        """The text columns that are dictionary-encoded in memory, because they repeat in each tuple of a key."""
        names = self.table.tag_columns.union(self.table.key)
        return frozenset(column.name for column in self.table.columns if column.kind == "text" and column.name in names)

    @cached_property
    def fields(self) -> Mapping[str, pa.Field]:
        """The Arrow field of each column, with its Parquet field id."""
        columns = [
            (column_id, column.name, column.arrow_type)
            for column_id, column in enumerate(self.table.columns, _FIRST_COLUMN_ID)
        ]
        columns += [
            (column_id, name, _ARROW_TYPES[sql_type])
            for column_id, (name, sql_type) in enumerate(_SYSTEM_TYPES.items(), 1)
        ]
        return {
            name: pa.field(
                name,
                batches.ENCODED_TEXT if name in self.encoded_names else arrow_type,
                metadata={"PARQUET:field_id": str(column_id)},
            )
            for column_id, name, arrow_type in columns
        }

    def concat_batches(self, parts: list[pa.RecordBatch]) -> pa.RecordBatch:
        return batches.concat_batches(
            parts, self.encoded_names, self.table.key[0] if self.table.has_series_key else None
        )

    def join_batches(self, parts: list[pa.RecordBatch]) -> pa.RecordBatch:
        """As `concat_batches`, for `parts` that are already its results."""
        return parts[0] if len(parts) == 1 else self.concat_batches(parts)


class Bounds(msgspec.Struct, frozen=True):
    """Inclusive bounds of the timestamps of some rows, and of their first key column if that is text or an integer."""

    min_time: int
    max_time: int
    key_range: tuple[str | int, str | int] | None

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, schema: RelationSchema) -> Self:
        return cls(*get_extremes(batch[TIMESTAMP.name]), _get_key_range(batch, schema))

    def union(self, other: Bounds) -> Bounds:
        keys = (*self.key_range, *other.key_range) if self.key_range and other.key_range else None
        return Bounds(
            min(self.min_time, other.min_time), max(self.max_time, other.max_time), keys and (min(keys), max(keys))
        )

    def overlaps_keys(self, key_range: tuple[str | int, str | int] | None) -> bool:
        if not (self.key_range and key_range):
            return True
        return self.key_range[0] <= key_range[1] and key_range[0] <= self.key_range[1]  # type: ignore[operator]

    def overlaps_times(self, since: int | None, until: int | None) -> bool:
        return (since is None or since <= self.max_time) and (until is None or self.min_time < until)


class Segment(msgspec.Struct, frozen=True, omit_defaults=True):
    """The manifest's entry for one Parquet file. The field names are stored. Times are in epoch microseconds."""

    name: str
    size: int
    # XXH3, of 64 bits, in hexadecimal.
    checksum: str
    row_count: int
    decoded_size: int
    # A column that is NULL in every row is omitted.
    column_names: tuple[str, ...]
    bounds: Bounds
    is_sorted: bool
    max_record: int
    min_expiry_time: int | None = None
    min_removal_time: int | None = None
    # The offset and the size in bytes of the file's summary, if it has one. See `summaries`.
    summary_range: tuple[int, int] | None = None
    # Until compaction rewrites the file, readers exclude the rows that match one of `delete_conditions`, and those
    # that were expired according to `purge_times`: a time, and the timestamp up to which the retention had passed.
    delete_conditions: tuple[str, ...] = ()
    purge_times: tuple[int, int | None] | None = None
    removed_count: int = 0
    # In latest: the number of DELETEs since the file was written. Its superseded rows may have the removed values.
    erasure_count: int = 0

    def add_delete_condition(self, condition: str) -> Segment:
        return replace(self, delete_conditions=(*self.delete_conditions, condition))

    def add_purge(self, time: int, cutoff: int | None) -> Segment:
        """Return a copy that also excludes the rows that are expired according to these `purge_times`."""
        previous_time, previous_cutoff = self.purge_times or (time, cutoff)
        cutoffs = [value for value in (cutoff, previous_cutoff) if value is not None]
        return replace(self, purge_times=(max(time, previous_time), max(cutoffs, default=None)))

    def list_removal_conditions(self) -> list[str]:
        purge_conditions = [layout.build_purge_condition(*self.purge_times)] if self.purge_times else []
        return [*self.delete_conditions, *purge_conditions]


class Chunk(NamedTuple):
    """A non-empty batch of rows in memory."""

    batch: pa.RecordBatch
    bounds: Bounds
    size: int

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch, schema: RelationSchema) -> Self:
        return cls(batch, Bounds.from_batch(batch, schema), batches.estimate_tail_size(batch))


class Relation(NamedTuple):
    segments: tuple[Segment, ...] = ()
    # The rows that follow the segments. With a row key, it is at most one chunk, in which each row key is unique.
    tail: tuple[Chunk, ...] = ()
    # With a row key: the tuples that have not been compared with the existing rows yet, in insertion order.
    pending: tuple[pa.RecordBatch, ...] = ()
    # With a row key: whether the tail has all the rows. Readers then ignore the segments, and a flush replaces them.
    is_tail_complete: bool = False
    # Whether the tail is complete and equal to the segments, so that it is only a cache.
    is_tail_flushed: bool = False

    @property
    def visible_segments(self) -> tuple[Segment, ...]:
        return () if self.is_tail_complete else self.segments

    @property
    def tail_size(self) -> int:
        return sum(chunk.size for chunk in self.tail)

    def list_runs(self) -> list[Segment | Chunk]:
        """Return the parts that readers scan, oldest first."""
        return [*self.visible_segments, *self.tail]


def get_extremes(values: pa.Array) -> tuple[int, int]:
    """Return the minimum and maximum of 64-bit integers or timestamps that are not all NULL."""
    extremes = pc.min_max(values.view(pa.int64()))
    return extremes[0].as_py(), extremes[1].as_py()


def _get_key_range(batch: pa.RecordBatch, schema: RelationSchema) -> tuple[str | int, str | int] | None:
    if not schema.key or schema.key[0] not in batch.schema.names or (keys := batch[schema.key[0]]).null_count:
        return None
    if keys.type == pa.int64():
        return get_extremes(keys)
    if keys.type != batches.ENCODED_TEXT:
        return None
    low, high = pc.min_max(keys.dictionary).as_py().values()
    return (low, high) if max(len(low), len(high)) <= _MAX_BOUND_LENGTH else None
