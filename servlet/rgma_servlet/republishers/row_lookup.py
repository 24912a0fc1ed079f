"""Looks up a batch of row keys in a relation of the store.

A scan of the relation would first exclude its superseded rows, which hashes most of its keys. A lookup hashes only the
keys that it searches for, and then takes the last version of each.
"""

from collections.abc import Sequence

import pyarrow as pa

from rgma_servlet.engine.connections import Connection, register_incoming, to_single_batch
from rgma_servlet.sql.parsing import quote_identifier
from rgma_servlet.store import layout, ranks, scans
from rgma_servlet.store.relations import Chunk, Relation, RelationSchema
from rgma_servlet.store.scans import RelationScanner

# The column with the index of a row in the batch of keys.
KEY_INDEX = "RgmaKeyIndex"


def find_rows(
    connection: Connection,
    scanner: RelationScanner,
    schema: RelationSchema,
    relation: Relation,
    keys: pa.RecordBatch,
    names: Sequence[str],
) -> pa.RecordBatch | None:
    """Return the columns `names` of the current row, or tombstone, for each of `keys`. They are NULL if it has none.

    `keys` has the key columns and RgmaTimestamp. The result is None if no row is found.
    """
    keys_run = Chunk.from_batch(keys, schema)
    if not (runs := [run for run in relation.list_runs() if scans.may_share_row_keys(schema, run, keys_run)]):
        return None
    rows_sql = scanner.select_numbered_runs(dict(enumerate(runs)), list({*names, *(schema.row_key or ())}))
    columns = ", ".join(f"existing.{quote_identifier(name)}" for name in names)
    with register_incoming(connection, add_key_indices(keys)):
        versions = connection.sql(f"""
            SELECT {KEY_INDEX}, RgmaRun, {columns}
            FROM ({rows_sql}) AS existing JOIN incoming ON {layout.build_same_row_condition(schema.table, schema.kind)}
        """).to_arrow_table()
    return align_rows(versions.sort_by("RgmaRun"), len(keys)).select(names) if len(versions) else None


def add_key_indices(keys: pa.RecordBatch) -> pa.RecordBatch:
    return keys.append_column(KEY_INDEX, pa.arange(0, len(keys)))


def align_rows(rows: pa.Table, key_count: int) -> pa.RecordBatch:
    """Return, for each key index below `key_count`, the last of `rows` that has it, or a row of NULLs."""
    batch = to_single_batch(rows)
    return batch.take(ranks.find_last_rows(batch[KEY_INDEX], key_count))
