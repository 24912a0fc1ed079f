"""Copies rows from files that are not part of a relation into it, in bounded memory."""

from collections.abc import Collection, Iterator

import pyarrow as pa

from rgma_servlet.engine.connections import Connection
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.store import layout, segment_writer
from rgma_servlet.store.archive.interface import ScanFilter
from rgma_servlet.store.layout import HISTORY
from rgma_servlet.store.relations import Segment
from rgma_servlet.store.scans import RelationScanner
from rgma_servlet.store.segment_store import Store
from rgma_servlet.store.transaction import Transaction


def copy_missing_rows(store: Store, transaction: Transaction, segment: Segment, condition: str) -> int:
    """Add to history the rows of `segment` that satisfy `condition` and that it lacks. Return their number."""
    schema, bounds, row_count = transaction.schemas[HISTORY], segment.bounds, 0
    with store.open_session() as connection:  # A write may run a query on the transaction's connection.
        scanner = RelationScanner(connection, store.segment_files, schema)
        scan_filter = ScanFilter(bounds.min_time, bounds.max_time + 1, columns=())
        rows_sql = f"""
            FROM (FROM ({scanner.select_all_columns(segment)}) WHERE {condition}) AS incoming
            ANTI JOIN {scanner.select_relation(transaction.get_relation(HISTORY), scan_filter)} AS existing
            ON {layout.build_same_row_condition(schema.table, HISTORY)}
        """
        for batch in read_batches(connection, rows_sql, [segment]):
            transaction.add_tuples(HISTORY, batch)
            row_count += len(batch)
    return row_count


def read_batches(connection: Connection, rows_sql: str, segments: Collection[Segment]) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `rows_sql`, which come from `segments`, with only the columns that those have."""
    names = dict.fromkeys(name for segment in segments for name in segment.column_names)
    length = min(segment_writer.get_row_group_length(segment.row_count, segment.decoded_size) for segment in segments)
    select_sql = f"SELECT {', '.join(map(quote_identifier, names))} FROM ({rows_sql})"
    yield from connection.sql(select_sql).to_arrow_reader(length)
