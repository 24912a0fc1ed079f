"""Reads the stored tuples that an agent's lines are compared with."""

import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import pyarrow as pa
import pyarrow.compute as pc

from rgma.errors import GapError
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.engine.connections import Connection
from rgma_servlet.ingest.agents.point_index import BUCKET_BITS
from rgma_servlet.model.tables import SERIES, TIMESTAMP
from rgma_servlet.query.delete_filter import DeleteFilter
from rgma_servlet.query.sources import PURGE_MARGIN_MICROS, SourceResolver
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import HISTORY, format_timestamp
from rgma_servlet.store.segment_store import Store
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS
from rgma_servlet.wal.records import Vector
from rgma_servlet.wal.spans import Span
from rgma_servlet.wal.table_log import TableLog

# How far back the log is searched for tuples that history may no longer retain.
_RECENT_MICROS, _RECENT_BYTES = to_microseconds(1200), 32 << 20
_READ_BYTES = 1 << 20
_PROVENANCE_COLUMNS = ("RgmaHolder", "RgmaEpoch", "RgmaRecord", "RgmaRow")


class _RecordRange(NamedTuple):
    start: int
    stop: int
    # The numbers of the buckets of its tuples' timestamps.
    buckets: frozenset[int]


class StoredPointReader:
    """Calls for one table must not be concurrent. They see every tuple that was appended before, and is durable."""

    def __init__(
        self, source_resolver: SourceResolver, applier: Applier, store: Store, delete_filter: DeleteFilter, clock: Clock
    ) -> None:
        self._source_resolver = source_resolver
        self._applier = applier
        self._store = store
        self._delete_filter = delete_filter
        self._clock = clock
        self._recent_ranges: WeakKeyDictionary[TableLog, list[_RecordRange]] = WeakKeyDictionary()

    def find_stored_buckets(self, log: TableLog) -> range:
        """Return a range that has the bucket numbers of all the table's tuples. It reads no segment."""
        self._applier.catch_up(log)
        runs = self._store.get_table(log.table.id).state.get_relation(HISTORY).list_runs()
        times = [time for run in runs for time in (run.bounds.min_time, run.bounds.max_time)]
        if (complete_since := self._source_resolver.get_complete_since(log)) > MIN_TIMESTAMP_MICROS:
            times += MIN_TIMESTAMP_MICROS, complete_since
        return range(min(times) >> BUCKET_BITS, (max(times) >> BUCKET_BITS) + 1) if times else range(0)

    def read_last_times(self, log: TableLog, bucket: int) -> Iterator[tuple[str | None, int]]:
        """Return each series' last timestamp in `bucket`. The series is None if the table does not store it."""
        names = [column.name for column in log.table.columns if column.name.lower() == SERIES.name]
        series = f"{SERIES.name}::VARCHAR" if names else "NULL::VARCHAR"
        scan_filter = ScanFilter(bucket << BUCKET_BITS, bucket + 1 << BUCKET_BITS)
        with self._open_scan(log, names, scan_filter, {bucket}) as (connection, tuples):
            sql = f"SELECT {series}, epoch_us(max({TIMESTAMP.name})) FROM ({tuples}) GROUP BY 1"
            batches = connection.sql(sql).to_arrow_table().to_batches(1 << 14)
        return chain.from_iterable(zip(*batch.to_pydict().values(), strict=True) for batch in batches)

    def read_tuples(self, log: TableLog, keys: pa.Table, column_names: Sequence[str]) -> pa.Table:
        """Return, in order of insertion, the tuples that equal a row of `keys` in the table's columns that it has.

        `keys` must have RgmaTimestamp, and RgmaPoint, which is returned with `column_names` and the provenance columns.
        """
        key_names = [name for name in keys.column_names if name not in (TIMESTAMP.name, "RgmaPoint")]
        times = keys[TIMESTAMP.name].cast(pa.int64())
        text_values = {name.lower(): pc.unique(keys[name]).to_pylist() for name in key_names if _is_text(keys[name])}
        scan_filter = ScanFilter(pc.min(times).as_py(), pc.max(times).as_py() + 1, text_values)
        conditions = [
            f"tuples.{name} IS NOT DISTINCT FROM keys.{name}"
            for name in map(quote_identifier, [*key_names, TIMESTAMP.name])
        ]
        columns = [f"tuples.{name}" for name in map(quote_identifier, [*column_names, *_PROVENANCE_COLUMNS])]
        scanned_names = list(dict.fromkeys([*key_names, *column_names]))
        with self._open_scan(log, scanned_names, scan_filter, _collect_buckets(times)) as (connection, tuples):
            connection.register(keys_name := f"keys_{secrets.token_hex(8)}", keys)
            # Imported tuples have the record numbers of another log.
            local_epochs = list(map(int, log.segments.lineage.epoch_ids))
            sql = (
                f"SELECT DISTINCT RgmaPoint, {', '.join(columns)} FROM ({tuples}) AS tuples JOIN {keys_name} AS keys "
                f"ON {' AND '.join(conditions)} ORDER BY RgmaEpoch IN {local_epochs}, RgmaRecord, RgmaRow"
            )
            return connection.sql(sql).to_arrow_table()

    def read_nanoseconds(self, log: TableLog, tuples: pa.Table) -> list[int | None]:
        """Return `Vector.nanoseconds` for each of `tuples`, or None if the log does not have it."""
        epochs, records, rows = (tuples[name].to_pylist() for name in ("RgmaEpoch", "RgmaRecord", "RgmaRow"))
        by_record = {key: _read_record_nanoseconds(log, *key) for key in set(zip(epochs, records, strict=True))}
        return [
            None
            if (data := by_record[epoch, record]) is None
            else int.from_bytes(data[2 * row : 2 * row + 2], "little")
            for epoch, record, row in zip(epochs, records, rows, strict=True)
        ]

    @contextmanager
    def _open_scan(
        self, log: TableLog, column_names: Sequence[str], scan_filter: ScanFilter, buckets: Collection[int]
    ) -> Iterator[tuple[Connection, str]]:
        """Yield a connection and a SELECT that has at least the tuples in `scan_filter` and `buckets`, some twice."""
        assert scan_filter.since is not None and scan_filter.until is not None
        since, until = format_timestamp(scan_filter.since), format_timestamp(scan_filter.until)
        names = [*column_names, TIMESTAMP.name, *_PROVENANCE_COLUMNS]
        scan_filter = scan_filter._replace(columns={name.lower() for name in column_names})
        scan = self._source_resolver.prepare_scan(log, HISTORY, scan_filter, archivers=())
        first_complete_bucket = self._source_resolver.get_complete_since(log, PURGE_MARGIN_MICROS) >> BUCKET_BITS
        expired_buckets = {bucket for bucket in buckets if bucket <= first_complete_bucket}
        recent_tuples = list(self._read_recent_tuples(log, names, expired_buckets)) if expired_buckets else []
        with self._store.open_session() as connection:
            select = f"SELECT {', '.join(map(quote_identifier, names))} FROM ({scan.build_select(connection)})"
            if recent_tuples:
                connection.register(name := f"recent_{secrets.token_hex(8)}", pa.concat_tables(recent_tuples))
                select += f" UNION ALL FROM {name}"
            yield connection, f"FROM ({select}) WHERE {TIMESTAMP.name} >= {since} AND {TIMESTAMP.name} < {until}"

    def _read_recent_tuples(self, log: TableLog, names: Sequence[str], buckets: set[int]) -> Iterator[pa.Table]:
        """Yield the columns `names` of the log's recent tuples in `buckets`, and of some others."""
        table = log.table
        for start, stop, range_buckets in self._update_recent_ranges(log):
            if not range_buckets.isdisjoint(buckets):
                span = Span(log.read(start, _RECENT_BYTES, stop), table)
                columns = dict(zip(span.tuples.schema.names, span.tuples.columns, strict=True))
                tuples = pa.table(columns | span.provenance_columns).select(names)
                is_retained = self._delete_filter.get_retained_mask(log, span)
                yield tuples if is_retained is None else tuples.filter(is_retained)

    def _update_recent_ranges(self, log: TableLog) -> list[_RecordRange]:
        """Each record is decoded once for this, so that a backfill of expired points does not rescan the log."""
        large_suffixes = [record for record, size in log.segments.get_boundaries() if size >= _RECENT_BYTES]
        first = max([log.find_first_record_at(self._clock.now() - _RECENT_MICROS), *large_suffixes])
        ranges = [
            record_range._replace(start=max(record_range.start, first))
            for record_range in self._recent_ranges.get(log, ())
            if record_range.stop > first
        ]
        start = ranges[-1].stop if ranges else first
        while entries := log.read(start, _READ_BYTES):
            if span := Span(entries, log.table):
                buckets = _collect_buckets(span.tuples[TIMESTAMP.name].cast(pa.int64()))
                ranges.append(_RecordRange(start, start + len(entries), buckets))
            start += len(entries)
        self._recent_ranges[log] = ranges
        return ranges


def _is_text(values: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(values.type)) and not values.null_count


def _collect_buckets(times: pa.Array | pa.ChunkedArray) -> frozenset[int]:
    return frozenset(pc.unique(pc.shift_right(times, BUCKET_BITS)).to_pylist())


def _read_record_nanoseconds(log: TableLog, epoch: int, record: int) -> bytes | None:
    with suppress(GapError):
        for entry in log.read(record, 1):
            if entry.epoch == epoch and isinstance(entry.content, Vector):
                return entry.content.nanoseconds
    return None
