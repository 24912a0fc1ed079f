"""Builds the SQL with which DuckDB reads a relation: its segments as Parquet files, and its tail as Arrow."""

import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.engine.connections import Connection
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.store import layout
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import LATEST, REMOVED
from rgma_servlet.store.relations import Chunk, Relation, RelationSchema, Segment
from rgma_servlet.store.segment_files import SegmentFiles

type Run = Segment | Chunk
# The permitted values of text columns, by declared name.
type TextValues = Mapping[str, Collection[str]]

# Filtering a chunk copies its rows, so it must remove most of them.
_MIN_SELECTIVITY = 8


class RelationScanner:
    """Its SQL is valid on `connection`, while the segments are pinned."""

    def __init__(self, connection: Connection, segment_files: SegmentFiles, schema: RelationSchema) -> None:
        self._connection = connection
        self._segment_files = segment_files
        self._schema = schema

    def select_relation(self, relation: Relation, scan_filter: ScanFilter, outputs: list[str] | None = None) -> str:
        """Return a parenthesized SELECT of the current rows. Only latest includes tombstones.

        It has the columns `outputs`, which include RgmaTimestamp, or by default the table's and the system columns.
        """
        schema, runs = self._schema, relation.list_runs()
        scanned_runs = {index: run for index, run in enumerate(runs) if may_match(schema, run, scan_filter)}
        scanned_runs = _filter_chunks(schema, scanned_runs, scan_filter)
        outputs = outputs or list(schema.sql_types)
        names = self._list_required_columns(scanned_runs.values(), scan_filter, outputs)
        if not scanned_runs:
            rows_sql = "SELECT 1 WHERE false"
        elif schema.row_key is None:
            rows_sql = self.select_runs(list(scanned_runs.values()), names)
        else:
            rows_sql = self._select_current_rows(runs, scanned_runs, names)
        condition = f" WHERE {REMOVED} IS NULL" if schema.kind != LATEST and REMOVED in names else ""
        if names == outputs and not condition:  # Each subquery adds to the time that DuckDB takes to plan.
            return f"({rows_sql})"
        return f"(SELECT {_format_columns(schema, outputs, set(names))} FROM ({rows_sql}){condition})"

    def select_runs(self, runs: Sequence[Run], names: Sequence[str]) -> str:
        """Return the SELECT of the columns `names` of `runs`, including superseded rows."""
        segments = [run for run in runs if isinstance(run, Segment)]
        selects = [
            self._select_segments(list(group), names, conditions)
            for conditions, group in groupby(segments, Segment.list_removal_conditions)
        ]
        if chunks := [run.batch for run in runs if isinstance(run, Chunk)]:
            selects.append(f"FROM {_register_batches(self._connection, self._schema, chunks, names)}")
        return " UNION ALL ".join(selects)

    def select_all_columns(self, segment: Segment) -> str:
        return self.select_runs([segment], list(self._schema.sql_types))

    def select_numbered_runs(self, runs: dict[int, Run], names: Sequence[str]) -> str:
        """As `select_runs`, with each run's key in `runs` as the column RgmaRun."""
        return " UNION ALL ".join(
            f"SELECT *, {index} AS RgmaRun FROM ({self.select_runs([run], names)})" for index, run in runs.items()
        )

    def _list_required_columns(self, runs: Iterable[Run], scan_filter: ScanFilter, outputs: list[str]) -> list[str]:
        present_names = {name for run in runs for name in get_column_names(run)}.intersection([*outputs, REMOVED])
        if present_names and self._schema.row_key is not None:
            present_names.update(self._schema.key)
        if (requested := scan_filter.columns) is not None:
            user_names = {column.name for column in self._schema.table.columns}.difference(self._schema.key)
            present_names -= {name for name in user_names if name.lower() not in requested}
        return [name for name in self._schema.sql_types if name in present_names]

    def _select_segments(self, segments: list[Segment], names: Sequence[str], conditions: list[str]) -> str:
        # DuckDB would treat a plain string as a glob pattern.
        paths = ", ".join(
            "{filename: '" + str(self._segment_files.verify_segment(segment)).replace("'", "''") + "'}"
            for segment in segments
        )
        column_sets = {segment.column_names for segment in segments}
        source = f"read_parquet([{paths}], hive_partitioning = false, union_by_name = {len(column_sets) > 1})"
        present_names = set().union(*column_sets)
        if conditions:
            source = f"(SELECT {_format_columns(self._schema, self._schema.sql_types, present_names)} FROM {source})"
            source += f" WHERE {_join_conditions(conditions)} IS NOT TRUE"
        return f"SELECT {_format_columns(self._schema, names, present_names)} FROM {source}"

    def _select_current_rows(self, runs: list[Run], scanned_runs: dict[int, Run], names: list[str]) -> str:
        """Return the SELECT of the rows of `scanned_runs` whose row key is in no later one of `runs`."""
        final_runs, older_runs, newer_runs = [], {}, dict[int, Run]()
        for index, run in scanned_runs.items():
            overlapping_runs = {
                later_index: later_run
                for later_index, later_run in enumerate(runs[index + 1 :], index + 1)
                if may_share_row_keys(self._schema, run, later_run)
            }
            if overlapping_runs:
                older_runs[index] = run
                newer_runs |= overlapping_runs
            else:
                final_runs.append(run)
        selects = [self.select_runs(final_runs, names)] if final_runs else []
        if older_runs:
            same_key = layout.build_same_row_condition(self._schema.table, self._schema.kind)
            newer_sql = self.select_numbered_runs(newer_runs, [*self._schema.key, "RgmaTimestamp"])
            selects.insert(
                0,
                f"SELECT * EXCLUDE RgmaRun FROM ({self.select_numbered_runs(older_runs, names)}) AS existing "
                f"ANTI JOIN ({newer_sql}) AS incoming ON {same_key} AND incoming.RgmaRun > existing.RgmaRun",
            )
        return " UNION ALL ".join(selects)


def may_match(schema: RelationSchema, run: Run, scan_filter: ScanFilter) -> bool:
    if not run.bounds.overlaps_times(scan_filter.since, scan_filter.until):
        return False
    keys = scan_filter.text_values.get(schema.key[0].lower()) if schema.key else None
    return keys is None or any(run.bounds.overlaps_keys((key, key)) for key in keys)


def resolve_text_values(schema: RelationSchema, scan_filter: ScanFilter) -> TextValues:
    text_values = scan_filter.text_values
    columns = schema.table.columns if text_values else ()
    return {column.name: text_values[column.name.lower()] for column in columns if column.name.lower() in text_values}


def match_text_values(batch: pa.RecordBatch, text_values: TextValues) -> pa.Array:
    """Return the mask, without NULLs, of the rows that have one of the permitted values in each column."""
    if not set(batch.schema.names).issuperset(text_values):
        return pa.repeat(False, len(batch))
    return reduce(pc.and_, (_match_texts(batch[name], values) for name, values in text_values.items()))


def filter_batch(batch: pa.RecordBatch, text_values: TextValues, scan_filter: ScanFilter) -> pa.RecordBatch:
    """Return the rows that have `text_values`, and are within the time bounds of `scan_filter`."""
    masks = [match_text_values(batch, text_values)] if text_values else []
    for compare, bound in ((pc.greater_equal, scan_filter.since), (pc.less, scan_filter.until)):
        if bound is not None:
            masks.append(compare(batch[TIMESTAMP.name].view(pa.int64()), pa.scalar(bound, pa.int64())))
    return batch.filter(mask) if masks and (mask := reduce(pc.and_, masks)).false_count else batch


def _match_texts(texts: pa.Array, values: Collection[str]) -> pa.Array:
    value_set = pa.array(list(values), pa.string())
    if not isinstance(texts, pa.DictionaryArray):
        return _match_values(texts, value_set)
    permitted_indices = pc.indices_nonzero(_match_values(texts.dictionary, value_set))
    return _match_values(texts.indices, permitted_indices.cast(texts.indices.type))


def _match_values(values: pa.Array, value_set: pa.Array) -> pa.Array:
    if len(value_set) != 1:
        return pc.is_in(values, value_set) if len(value_set) else pa.repeat(False, len(values))
    mask = pc.equal(values, value_set[0])  # It is several times as fast as a lookup.
    return mask.fill_null(False) if mask.null_count else mask


def _filter_chunks(schema: RelationSchema, runs: dict[int, Run], scan_filter: ScanFilter) -> dict[int, Run]:
    """Apply the text values of `scan_filter` to the chunks of `runs`. DuckDB would decode each row's text for it."""
    if not (text_values := resolve_text_values(schema, scan_filter)):
        return runs
    filtered_runs: dict[int, Run] = {}
    for index, run in runs.items():
        if isinstance(run, Segment):
            filtered_runs[index] = run
        elif (mask := match_text_values(run.batch, text_values)).true_count:
            is_selective = mask.true_count <= len(mask) // _MIN_SELECTIVITY
            filtered_runs[index] = run._replace(batch=run.batch.filter(mask)) if is_selective else run
    return filtered_runs


def may_share_row_keys(schema: RelationSchema, left: Run, right: Run) -> bool:
    is_time_in_row_key = schema.kind != LATEST
    if is_time_in_row_key and not left.bounds.overlaps_times(right.bounds.min_time, right.bounds.max_time + 1):
        return False
    return left.bounds.overlaps_keys(right.bounds.key_range)


def evaluate_conditions(
    connection: Connection, schema: RelationSchema, batch: pa.RecordBatch, conditions: list[str]
) -> pa.Array:
    """Return the mask of the rows of `batch` for which one of the SQL `conditions` is true."""
    connection.register("evaluated", batch)
    try:
        rows_sql = f"SELECT {_format_columns(schema, schema.sql_types, set(batch.schema.names))} FROM evaluated"
        result = connection.sql(f"SELECT {_join_conditions(conditions)} IS TRUE FROM ({rows_sql})").to_arrow_table()
    finally:
        connection.unregister("evaluated")
    return result[0].combine_chunks()


def _join_conditions(conditions: list[str]) -> str:
    return f"({' OR '.join(f'({condition})' for condition in conditions)})"


def get_column_names(run: Run) -> Sequence[str]:
    return run.column_names if isinstance(run, Segment) else run.batch.schema.names


def _format_columns(schema: RelationSchema, names: Iterable[str], present_names: Collection[str]) -> str:
    return ", ".join(
        quote_identifier(name)
        if name in present_names
        else f"NULL::{schema.sql_types[name]} AS {quote_identifier(name)}"
        for name in names
    )


def _register_batches(
    connection: Connection, schema: RelationSchema, parts: list[pa.RecordBatch], names: Sequence[str]
) -> str:
    """Register the columns `names` of `parts` without copying them. Return the name of the relation."""
    arrow_schema = pa.schema([schema.fields[name] for name in names])
    max_length = max(map(len, parts))
    # All missing columns of one type share a buffer, or a sparse table would take as much memory as a dense one.
    nulls: dict[pa.DataType, pa.Array] = {}

    def get_nulls(arrow_type: pa.DataType, length: int) -> pa.Array:
        if arrow_type not in nulls:
            nulls[arrow_type] = pa.nulls(max_length, arrow_type)
        return nulls[arrow_type][:length]

    def conform_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        present_names = set(batch.schema.names)
        if present_names.issuperset(names) and (selected := batch.select(names)).schema == arrow_schema:
            return selected
        # This also casts a column that has become a tag, and so dictionary-encoded, since the batch was added.
        columns = [
            batch[field.name] if field.name in present_names else get_nulls(field.type, len(batch))
            for field in arrow_schema
        ]
        return pa.RecordBatch.from_arrays(columns, schema=arrow_schema)

    connection.register(name := f"tail_{secrets.token_hex(8)}", pa.Table.from_batches(map(conform_batch, parts)))
    return name
