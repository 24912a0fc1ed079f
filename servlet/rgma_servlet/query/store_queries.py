"""Plans a query that reads one table, and only from the store: without DuckDB, from summaries, or as a scan."""

import secrets
from collections.abc import Iterable
from copy import replace

import pyarrow as pa

from rgma_servlet.common.clock import to_microseconds
from rgma_servlet.engine.connections import SQL_TYPES, Connection, convert_errors
from rgma_servlet.model.tables import TIMESTAMP, Table
from rgma_servlet.query.sources import StoreScan
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.sql.query_compiler import OneTimeQuery, TableSource
from rgma_servlet.sql.summary_query import ROW_COUNT, SummaryQuery
from rgma_servlet.sql.top_n import TopN
from rgma_servlet.store import layout, scans
from rgma_servlet.store.arrow_scans import ArrowScanner
from rgma_servlet.store.relations import Relation, RelationSchema, Segment
from rgma_servlet.store.segment_metadata import SegmentMetadata, ValueRange
from rgma_servlet.store.segment_store import Store

# A scan filter's bounds are inclusive even if the query's are strict, and the query reads the clock again later.
_BOUND_MARGIN_MICROS = to_microseconds(60)
# The segments beyond this are scanned, which needs no memory outside DuckDB's limit.
_MAX_SUMMARY_BYTES = 64 << 20


class StoreQueries:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._segment_metadata = SegmentMetadata(store.segment_files)
        self._arrow_scanner = ArrowScanner(store.segment_files, self._segment_metadata)

    def select_rows(self, query: OneTimeQuery, scan: StoreScan) -> list[pa.RecordBatch] | None:
        """Return the result of `query`, in at least one batch, or None if it needs DuckDB."""
        if query.simple_select is None:
            return None
        with convert_errors(), self._store.track_pins(session := object()):
            relation = scan.pin_relation(session)
            return self._arrow_scanner.select_rows(
                scan.schema, relation, query.simple_select, scan.scan_filter, scan.now, scan.retention_cutoff
            )

    def build_sql(
        self, connection: Connection, query: OneTimeQuery, scan: StoreScan, since: int | None, until: int | None
    ) -> str:
        """Return the SQL of `query` on the tuples with `since <= RgmaTimestamp < until`, with summaries if possible."""
        relation, (source,) = scan.pin_relation(connection), query.sources.values()

        def select_tuples(scanned_relation: Relation, *conditions: str) -> str:
            # Planning takes time for each column and condition of each subquery, so those without effect are omitted.
            live_conditions = _build_live_conditions(scan, scanned_relation)
            names = _list_scanned_columns(scan, source, live_conditions)
            scanner = scans.RelationScanner(connection, self._store.segment_files, scan.schema)
            relation_sql = scanner.select_relation(scanned_relation, scan.scan_filter, names)
            visible_source = source._replace(table=_omit_unused_columns(source.table, scan))
            return layout.select_visible(
                visible_source, relation_sql, since, until, [*live_conditions.values(), *conditions]
            )

        if query.top_n and (threshold_condition := self.build_threshold_condition(query.top_n, scan, relation)):
            return query.build_sql(lambda _: select_tuples(relation, threshold_condition))
        summary_query = query.summary_query
        if not summary_query or not (summarized := self.read_summaries(summary_query, scan, relation)):
            return query.build_sql(lambda _: select_tuples(relation))
        summary_rows, remainder = summarized
        connection.register(name := f"summaries_{secrets.token_hex(8)}", summary_rows)
        rows_sql = f"FROM {name}"
        if remainder.list_runs():
            columns = [*map(quote_identifier, summary_query.dimensions), TIMESTAMP.name, "1"]
            columns += [state.format_tuple_value() for state in summary_query.states.values()]
            rows_sql += f" UNION ALL SELECT {', '.join(columns)} FROM ({select_tuples(remainder)})"
        return query.build_sql(lambda _: rows_sql, summary_query.body)

    def build_threshold_condition(self, top_n: TopN, scan: StoreScan, relation: Relation) -> str | None:
        """Return a condition that the first rows satisfy, and by which DuckDB skips row groups, if one is known.

        DuckDB derives such a condition too, but only from the rows that it has read so far.
        """
        if scan.schema.row_key is not None:  # A segment's rows may be superseded.
            return None
        value_ranges = [
            value_range
            for segment in relation.visible_segments
            if _is_fully_selected(segment, scan)
            for value_range in self._segment_metadata.get_value_ranges(segment, top_n.column.name)
        ]
        if (threshold := _find_threshold(value_ranges, top_n)) is None:
            return None
        literal = f"CAST('{threshold!r}' AS {SQL_TYPES[top_n.column.kind]})"
        if top_n.column.kind == "timestamp":
            literal = layout.format_timestamp(int(threshold))
        return f"{quote_identifier(top_n.column.name)} {'>=' if top_n.is_descending else '<='} {literal}"

    def read_summaries(
        self, query: SummaryQuery, scan: StoreScan, relation: Relation
    ) -> tuple[pa.Table, Relation] | None:
        """Return the summary rows that `query` can use, if any, and the part of `relation` that they do not cover."""
        parts, scanned_segments, size = [], [], 0
        for segment in relation.visible_segments:
            if not scans.may_match(scan.schema, segment, scan.scan_filter):
                continue
            is_usable = size < _MAX_SUMMARY_BYTES and segment.summary_range and _is_fully_selected(segment, scan)
            if is_usable and (part := self._read_summary(segment, query, scan.schema)):
                parts.append(part)
                size += part.nbytes
            else:
                scanned_segments.append(segment)
        return (pa.Table.from_batches(parts), relation._replace(segments=tuple(scanned_segments))) if parts else None

    def _read_summary(self, segment: Segment, query: SummaryQuery, schema: RelationSchema) -> pa.RecordBatch | None:
        """Return the summary rows with the columns that `query` reads, or None if the summary lacks one."""
        summary = self._segment_metadata.get_summary(segment, [*query.dimensions, *query.states])
        columns = dict(zip(summary.schema.names, summary.columns, strict=True))
        source_names = {name: name for name in query.dimensions}
        source_names |= {name: state.column for name, state in query.states.items()}
        for name in source_names.keys() - columns.keys():
            if source_names[name] in segment.column_names:
                return None
            is_count = name in query.states and query.states[name].function == "count"
            arrow_type = pa.int64() if is_count else schema.table.get_column(source_names[name]).arrow_type
            columns[name] = pa.nulls(len(summary), arrow_type)
        # The time bounds hold for each timestamp of the segment, so any one of them can stand for all.
        columns[TIMESTAMP.name] = pa.repeat(pa.scalar(segment.bounds.max_time, TIMESTAMP.arrow_type), len(summary))
        names = [*query.dimensions, TIMESTAMP.name, ROW_COUNT, *query.states]
        return pa.RecordBatch.from_arrays([columns[name] for name in names], names)


def _is_fully_selected(segment: Segment, scan: StoreScan) -> bool:
    """Return whether every row of `segment` is retained, and is within the scan's time bounds."""
    since, until, bounds = scan.scan_filter.since, scan.scan_filter.until, segment.bounds
    return (
        not segment.list_removal_conditions()
        and (segment.min_expiry_time is None or scan.now < segment.min_expiry_time)
        and (scan.retention_cutoff is None or scan.retention_cutoff < bounds.min_time)
        and (since is None or since + _BOUND_MARGIN_MICROS < bounds.min_time)
        and (until is None or bounds.max_time + _BOUND_MARGIN_MICROS < until)
    )


def _find_threshold(value_ranges: Iterable[ValueRange], top_n: TopN) -> float | None:
    """Return a value that at least `top_n.row_count` of the values in `value_ranges` equal or precede, if any."""
    bounds = []
    for minimum, maximum, value_count in value_ranges:
        first, last = (maximum, minimum) if top_n.is_descending else (minimum, maximum)
        bounds += [(first, 1), (last, value_count - 1)]
    remaining_count = top_n.row_count
    for value, value_count in sorted(bounds, reverse=top_n.is_descending):
        if (remaining_count := remaining_count - value_count) <= 0:
            return value
    return None


def _build_live_conditions(scan: StoreScan, relation: Relation) -> dict[str, str]:
    """Return the conditions that exclude any expired rows and tombstones, by the system column that they read."""
    runs = [run for run in relation.list_runs() if scans.may_match(scan.schema, run, scan.scan_filter)]
    names, cutoff, conditions = set[str]().union(*map(scans.get_column_names, runs)), scan.retention_cutoff, {}
    if "RgmaExpires" in names or (cutoff is not None and any(run.bounds.min_time <= cutoff for run in runs)):
        conditions["RgmaExpires"] = layout.build_retained_condition(scan.table, scan.schema.kind, scan.now)
    if layout.REMOVED in names:
        conditions[layout.REMOVED] = f"{layout.REMOVED} IS NULL"
    return conditions


def _list_scanned_columns(scan: StoreScan, source: TableSource, system_names: Iterable[str]) -> list[str]:
    """Return the columns from which those of `source` are computed, and `system_names`."""
    names = [column.name for column in _omit_unused_columns(scan.table, scan).published_columns]
    bookkeeping_names = layout.BOOKKEEPING if source.metadata or source.table.row_rule else ()
    return list(dict.fromkeys([*names, *bookkeeping_names, *system_names]))


def _omit_unused_columns(table: Table, scan: StoreScan) -> Table:
    if (names := scan.scan_filter.columns) is None:
        return table
    return replace(table, columns=tuple(column for column in table.columns if column.name.lower() in names))
