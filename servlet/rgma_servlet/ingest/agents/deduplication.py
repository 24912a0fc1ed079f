"""Removes the lines that change nothing in their point from a vector, and orders points that share a microsecond."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import replace
from functools import reduce
from operator import attrgetter

import pyarrow as pa
import pyarrow.compute as pc

from rgma.errors import PermanentError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.ingest.agents.point_changes import PointLine, StoredLine, Values, select_changes
from rgma_servlet.ingest.agents.point_index import BUCKET_BITS, PointIndex, TableMarks
from rgma_servlet.ingest.agents.points import Points, build_mask
from rgma_servlet.ingest.agents.stored_points import StoredPointReader
from rgma_servlet.ingest.inserts import PreparedInsert
from rgma_servlet.model.agent_keys import TAG
from rgma_servlet.model.tables import SERIES, TIMESTAMP, Table
from rgma_servlet.schema.authorization import Authorizer
from rgma_servlet.wal.table_log import TableLog

# Of tuples with one timestamp, latest takes the last. So a point that arrives after a newer one of its microsecond is
# stored a microsecond early, and this is added to its `Vector.nanoseconds`.
_LATE_NANOSECONDS = 1000


class LineDeduplicator:
    def __init__(self, index: PointIndex, reader: StoredPointReader, authorizer: Authorizer) -> None:
        self._index = index
        self._reader = reader
        self._authorizer = authorizer

    @contextmanager
    def lock_tables(self, logs: Iterable[TableLog]) -> Iterator[None]:
        """Call `drop_duplicates` and write its result in this block, so that a concurrent copy finds it stored."""
        with ExitStack() as exit_stack:
            for log in sorted(set(logs), key=attrgetter("table.id")):
                exit_stack.enter_context(self._index.get_table_marks(log).write_lock)
            yield

    def drop_duplicates(self, principal: Principal, points: Points, insert: PreparedInsert) -> PreparedInsert:
        """Return `insert`, whose rows are `points`, with only the lines that have no timestamp or change a point."""
        if not insert.vector or points.times.null_count == len(points.times):
            return insert
        log, batch = insert.log, insert.validated.batch
        nanoseconds = points.nanoseconds or pa.repeat(pa.scalar(0, pa.uint16()), len(batch))
        is_covered, may_repeat = self._raise_marks(log, points, nanoseconds)
        if is_covered.true_count or may_repeat:
            key_names, value_names = _split_columns(log.table, batch)
            groups = _group_rows(batch, points.times, nanoseconds, is_covered, key_names, value_names)
            stored_lines = self._read_stored_lines(principal, insert, groups, key_names, value_names)
            is_stored = pc.is_in(groups["RgmaPoint"], pa.array(stored_lines, pa.int64()))
            if len(groups := groups.filter(pc.or_(groups["RgmaOverlaps"], is_stored))):
                merges_fields = log.table.merge_fields
                batch, nanoseconds = _apply_changes(
                    batch, nanoseconds, groups, stored_lines, value_names, merges_fields
                )
        packed_nanoseconds = array("H", nanoseconds.to_pylist()).tobytes() if pc.max(nanoseconds).as_py() else b""
        vector = replace(insert.vector, row_count=len(batch), nanoseconds=packed_nanoseconds)
        return insert._replace(validated=insert.validated._replace(batch=batch), vector=vector if len(batch) else None)

    def _raise_marks(self, log: TableLog, points: Points, nanoseconds: pa.Array) -> tuple[pa.Array, bool]:
        """Return a mask that includes the lines whose points may be stored, and whether any two may share a point."""
        table, times = self._index.get_table_marks(log), points.times.view(pa.int64())
        series = points.series.dictionary_encode()
        offsets = pc.add(pc.multiply(pc.bit_wise_and(times, (1 << BUCKET_BITS) - 1), 1000), nanoseconds)
        lines = pa.table({"bucket": pc.shift_right(times, BUCKET_BITS), "series": series.indices, "offset": offsets})
        timed_lines = lines.drop_null() if times.null_count else lines
        ranges = timed_lines.group_by(["bucket", "series"], use_threads=False).aggregate(
            [("offset", "min"), ("offset", "max")]
        )
        buckets, series_indices, first_offsets, last_offsets = ranges.to_pydict().values()
        self._load_buckets(log, table, set(buckets))
        hashes = map(hash, map(series.dictionary.to_pylist().__getitem__, series_indices))
        is_covered = self._index.raise_marks(table, zip(buckets, hashes, first_offsets, last_offsets, strict=True))
        # It wraps around, and a collision can only cause a needless comparison.
        point_codes = pc.add(pc.multiply(times, len(series.dictionary)), series.indices)
        may_repeat = len(ranges) < len(timed_lines) and pc.count_distinct(point_codes).as_py() < len(timed_lines)
        if not any(is_covered):
            return pa.repeat(False, len(lines)), may_repeat
        covered_ranges = ranges.filter(pa.array(is_covered))
        masks = (pc.is_in(lines[name], covered_ranges[name]) for name in ("bucket", "series"))
        return pc.and_(*masks).combine_chunks(), may_repeat

    def _load_buckets(self, log: TableLog, table: TableMarks, numbers: set[int]) -> None:
        if table.stored_numbers is None:
            table.stored_numbers = self._reader.find_stored_buckets(log)
        for number in table.select_buckets_to_load(numbers):
            self._index.wait_for_pending_writes(table)
            self._index.load_bucket(table, number, self._reader.read_last_times(log, number))

    def _read_stored_lines(
        self,
        principal: Principal,
        insert: PreparedInsert,
        groups: pa.Table,
        key_names: list[str],
        value_names: list[str],
    ) -> dict[int, list[StoredLine]]:
        """Return the stored lines of the `groups` that the marks cover, by RgmaPoint."""
        keys = groups.filter(groups["RgmaIsCovered"]).select([*key_names, TIMESTAMP.name, "RgmaPoint"])
        if not len(keys):
            return {}
        assert insert.vector
        log, producer_id = insert.log, insert.vector.producer_id
        # A negative RgmaPoint finds the tuples that may have been stored a microsecond early.
        earlier_times = pc.subtract(keys[TIMESTAMP.name], pa.scalar(1, pa.duration("us")))
        earlier_keys = [*keys.columns[:-2], earlier_times, pc.bit_wise_not(keys["RgmaPoint"])]
        self._index.wait_for_pending_writes(self._index.get_table_marks(log))
        tuples = self._reader.read_tuples(
            log, pa.concat_tables([keys, pa.table(earlier_keys, keys.schema)]), value_names
        )
        can_read_all = self._can_read_all(principal, log.table)
        stored_lines: dict[int, list[StoredLine]] = {}
        for point, writer_id, nanoseconds, values in zip(
            tuples["RgmaPoint"].to_pylist(),
            tuples["RgmaHolder"].to_pylist(),
            self._reader.read_nanoseconds(log, tuples),
            _list_values(tuples, value_names),
            strict=True,
        ):
            if nanoseconds is not None and nanoseconds >= _LATE_NANOSECONDS:
                point, nanoseconds = ~point, nanoseconds - _LATE_NANOSECONDS
            if point >= 0:
                # Otherwise a publisher could test guesses at a hidden value, by whether its line is stored.
                is_visible = can_read_all or writer_id == producer_id
                stored_lines.setdefault(point, []).append(StoredLine(nanoseconds, values if is_visible else None))
        return stored_lines

    def _can_read_all(self, principal: Principal, table: Table) -> bool:
        try:
            return not self._authorizer.authorize_select(principal, table.name).table.row_rule
        except PermanentError:
            return False


def _split_columns(table: Table, batch: pa.RecordBatch) -> tuple[list[str], list[str]]:
    """Return the names of the columns that identify a series, and of those that its lines are compared by."""
    tag_names = {key.column for key in table.agent_keys if key.role == TAG}
    identifying_names = {
        name.lower() for name in (SERIES.name, *table.key, *(() if table.has_series_key else tag_names))
    }
    key_names = [name for name in batch.schema.names if name.lower() in identifying_names]
    excluded_names = {TIMESTAMP.name, *key_names, *table.tag_columns}
    other_names = [name for name in batch.schema.names if name not in excluded_names]
    return key_names, [name for name in other_names if batch[name].null_count < len(batch) or not table.merge_fields]


def _group_rows(
    batch: pa.RecordBatch,
    times: pa.Array,
    nanoseconds: pa.Array,
    is_covered: pa.Array,
    key_names: list[str],
    value_names: list[str],
) -> pa.Table:
    """Group the rows that have a time by series and microsecond.

    RgmaPoint numbers the groups, and RgmaRows lists their rows. RgmaOverlaps is false if each of those certainly adds
    fields to one point.
    """
    columns = {name: batch[name] for name in (*key_names, *value_names)} | {
        TIMESTAMP.name: times,
        "RgmaRows": pa.arange(0, len(batch)),
        "RgmaNanoseconds": nanoseconds,
        "RgmaIsCovered": is_covered,
    }
    group_names = [*key_names, TIMESTAMP.name]
    aggregations = [("RgmaRows", "list"), ("RgmaIsCovered", "any"), ("RgmaNanoseconds", "count_distinct")]
    aggregations += [(name, "count") for name in value_names]
    grouped = (
        pa.table(columns).filter(times.is_valid()).group_by(group_names, use_threads=False).aggregate(aggregations)
    )
    rows, is_group_covered, *counts = grouped.columns[len(group_names) :]
    if not value_names:
        counts.append(pc.list_value_length(rows))
    overlaps = reduce(pc.or_, (pc.greater(count, 1) for count in counts))
    return pa.table(
        [*grouped.columns[: len(group_names)], pa.arange(0, len(grouped)), rows, is_group_covered, overlaps],
        [*group_names, "RgmaPoint", "RgmaRows", "RgmaIsCovered", "RgmaOverlaps"],
    )


def _apply_changes(
    batch: pa.RecordBatch,
    nanoseconds: pa.Array,
    groups: pa.Table,
    stored_lines: dict[int, list[StoredLine]],
    value_names: list[str],
    merges_fields: bool,
) -> tuple[pa.RecordBatch, pa.Array]:
    """Return `batch` and `nanoseconds`, with the rows of each of `groups` replaced by those of `select_changes`."""
    group_rows = pc.list_flatten(groups["RgmaRows"]).combine_chunks()
    values = _list_values(batch.take(group_rows), value_names)
    lines = map(PointLine, nanoseconds.take(group_rows).to_pylist(), values, group_rows.to_pylist(), strict=True)
    source_rows: list[int | None] = list(range(len(batch)))
    late_rows = []
    for point, rows in zip(groups["RgmaPoint"].to_pylist(), groups["RgmaRows"].to_pylist(), strict=True):
        changes = select_changes(stored_lines.get(point, ()), [next(lines) for _ in rows], merges_fields)
        for row in rows:
            line, is_late = next(changes, (None, False))
            source_rows[row] = line and line.row
            if line and is_late:
                late_rows.append(line.row)
    if late_rows:
        is_late = build_mask(len(batch), late_rows)
        times = batch[TIMESTAMP.name]
        times = pc.if_else(is_late, pc.subtract(times, pa.scalar(1, pa.duration("us"))), times)
        batch = batch.set_column(batch.schema.get_field_index(TIMESTAMP.name), TIMESTAMP.name, times)
        nanoseconds = pc.if_else(is_late, pc.add(nanoseconds, _LATE_NANOSECONDS), nanoseconds)
    indices = pa.array(source_rows, pa.int64()).drop_null()
    return batch.take(indices), nanoseconds.take(indices)


def _list_values(tuples: pa.Table | pa.RecordBatch, names: Sequence[str]) -> list[Values]:
    """Return each tuple's values in the columns `names`. The cost is that of the values which are not NULL."""
    all_values: list[Values] = [{} for _ in range(len(tuples))]
    for name in names:
        column = tuples[name]
        rows = pc.indices_nonzero(column.is_valid()).to_pylist()
        for row, value in zip(rows, column.drop_null().to_pylist(), strict=True):
            all_values[row][name] = value
    return all_values
