"""Compares incoming tuples with the existing rows of latest, in DuckDB, for the rows that are not in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from rgma_servlet.engine.connections import Connection, register_incoming, to_single_batch
from rgma_servlet.model.tables import Table
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.store import layout, rows
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import LATEST
from rgma_servlet.store.relations import Bounds, Relation, RelationSchema
from rgma_servlet.store.scans import RelationScanner

_COMPARED_COLUMNS = ("RgmaTimestamp", "RgmaEpoch", "RgmaInsertTime")


def find_first_competing_segment(schema: RelationSchema, relation: Relation, bounds: Bounds) -> int | None:
    """Return the index of the first segment that may have a key within `bounds`, at a timestamp that is not older.

    In a roll-up's table the timestamp must be newer, because a revision always replaces the row of its own window.
    """
    min_time = bounds.min_time + schema.table.is_revised
    for index, segment in enumerate(relation.visible_segments):
        if segment.bounds.max_time >= min_time and segment.bounds.overlaps_keys(bounds.key_range):
            return index
    return None


def compare_with_segments(
    connection: Connection, scanner: RelationScanner, schema: RelationSchema, relation: Relation, tuples: pa.RecordBatch
) -> list[pa.RecordBatch]:
    """Return the existing rows with which `tuples` must be merged, and then the `tuples` that no existing row beats.

    `tuples` must have one row for each key.
    """
    table, bounds = schema.table, Bounds.from_batch(tuples, schema)
    first_index = find_first_competing_segment(schema, relation, bounds) or 0
    # A later run with older timestamps matters too, because a tombstone may be dated earlier than its tuple.
    runs = {
        index: run
        for index, run in enumerate(relation.list_runs())
        if index >= first_index and run.bounds.overlaps_keys(bounds.key_range)
    }
    same_key, names = layout.build_same_row_condition(table, LATEST), [*table.key, *_COMPARED_COLUMNS]
    with _register_incoming(connection, schema, tuples, names):
        if not _may_be_late(connection, scanner.select_runs(list(runs.values()), names), table, bounds):
            return [tuples]
        outcomes = connection.sql(f"""
            SELECT RgmaOrder,
                arg_max(NOT {layout.build_no_older_condition()}, RgmaRun) AS RgmaIsLate,
                arg_max(incoming.RgmaTimestamp = existing.RgmaTimestamp, RgmaRun) AS RgmaIsTie
            FROM ({scanner.select_numbered_runs(runs, names)}) AS existing JOIN incoming ON {same_key}
            GROUP BY RgmaOrder HAVING RgmaIsLate OR RgmaIsTie
        """).to_arrow_table()
        tied_rows = []
        if table.merge_fields and pc.any(outcomes["RgmaIsTie"]).as_py():
            existing_sql = scanner.select_relation(relation, ScanFilter(bounds.min_time, bounds.max_time + 1))
            sql = f"FROM {existing_sql} AS existing SEMI JOIN incoming ON {layout.build_same_point_condition(table)}"
            tied_rows = [schema.concat_batches(connection.sql(sql).to_arrow_table().to_batches())]
    late_rows = outcomes["RgmaOrder"].filter(outcomes["RgmaIsLate"]).combine_chunks()
    return [*tied_rows, tuples.filter(pc.invert(pc.is_in(pa.arange(0, len(tuples)), late_rows)))]


def _may_be_late(connection: Connection, existing_sql: str, table: Table, bounds: Bounds) -> bool:
    """Return False if every row of `incoming` is newer than its key's. A join of hashes takes far less memory."""
    columns = f"hash({', '.join(map(quote_identifier, table.key)) or 1}) AS RgmaHash, RgmaTimestamp"
    return bool(
        connection.sql(f"""
            SELECT 1 FROM (SELECT {columns} FROM ({existing_sql})) AS existing
            JOIN (SELECT {columns} FROM incoming) AS incoming USING (RgmaHash)
            WHERE existing.RgmaTimestamp >= incoming.RgmaTimestamp
                AND existing.RgmaTimestamp >= {layout.format_timestamp(bounds.min_time)}
            LIMIT 1
        """).fetchall()
    )


def find_late_tuples(
    connection: Connection, schema: RelationSchema, latest_sql: str, tuples: pa.RecordBatch
) -> pa.RecordBatch:
    """Return the timestamp, record and row of each of `tuples` that does not become its key's latest."""
    table = schema.table
    key = [quote_identifier(name) for name in table.key]
    names = [*table.key, "RgmaTimestamp", "RgmaRecord", "RgmaRow", "RgmaInsertTime", "RgmaExpires"]
    with _register_incoming(connection, schema, tuples, names):
        late_tuples = connection.sql(f"""
            SELECT incoming.RgmaTimestamp, incoming.RgmaRecord, incoming.RgmaRow FROM (
                SELECT *, {layout.build_expired_condition(table, LATEST, "RgmaInsertTime")} AS RgmaIsExpired,
                    max(RgmaTimestamp) OVER (PARTITION BY {", ".join(key) or "1"} ORDER BY RgmaOrder) AS RgmaNewest
                FROM incoming
            ) AS incoming LEFT JOIN {latest_sql} AS existing ON {layout.build_same_row_condition(table, LATEST)}
            WHERE RgmaIsExpired OR incoming.RgmaTimestamp < greatest(RgmaNewest, existing.RgmaTimestamp)
        """).to_arrow_table()
    return to_single_batch(late_tuples)


@contextmanager
def _register_incoming(
    connection: Connection, schema: RelationSchema, tuples: pa.RecordBatch, names: list[str]
) -> Iterator[None]:
    """Register the columns `names` of `tuples` as the relation `incoming`, with the row numbers in RgmaOrder."""
    missing_columns = {
        name: pa.nulls(len(tuples), schema.fields[name].type) for name in set(names).difference(tuples.schema.names)
    }
    columns = rows.set_columns(tuples, missing_columns | {"RgmaOrder": pa.arange(0, len(tuples))})
    with register_incoming(connection, columns.select([*names, "RgmaOrder"])):
        yield
