"""Rows that exceed PostgreSQL's limit of 8,160 bytes, in the staging table and the dead-letter table.

A packed row has NULL in the user's columns, and their values as one JSON object of strings in the column `PACKED`,
which PostgreSQL stores out of line. A row that is not packed has NULL in `PACKED`.
"""

from collections.abc import Sequence

import msgspec
import pyarrow as pa

from rgma_servlet.model.tables import Column
from rgma_servlet.store.archive.postgres.layout import (
    PACKED,
    Layout,
    fit_identifier,
    format_column_definitions,
    quote_identifier,
    quote_literal,
)

# Key columns stay unpacked for the index on them. This many always fit: PostgreSQL shrinks each value to 24 bytes.
_MAX_UNPACKED_KEY_COLUMNS = 128
_ROWS_PER_CHUNK = 256


def pack_tuples(layout: Layout, tuples: pa.Table) -> pa.Table:
    names = [column.name for column in _select_packed_columns(layout, layout.input_columns)]
    strings = pa.table({fit_identifier(name): tuples[name].cast(pa.string()) for name in names})
    chunks = [
        pa.array(map(msgspec.json.encode, batch.to_pylist()), pa.string())
        for batch in strings.to_batches(_ROWS_PER_CHUNK)
    ]
    return tuples.drop_columns(names).append_column(PACKED.name, pa.chunked_array(chunks))


def build_unpacking_query(layout: Layout, relation: str, columns: Sequence[Column]) -> str:
    """Return a subquery of `columns`, `tableoid` and `ctid` of `relation`, whether its rows are packed or not."""
    packed_columns = _select_packed_columns(layout, columns)
    expressions = {column: f"stored.{quote_identifier(column.name)}" for column in columns}
    source = f"{relation} AS stored"
    if packed_columns:
        packed_definitions = format_column_definitions(packed_columns)
        source += f", json_to_record(stored.{quote_identifier(PACKED.name)}::json) AS packed ({packed_definitions})"
    for column in packed_columns:
        name = quote_identifier(column.name)
        expressions[column] = f"coalesce({expressions[column]}, packed.{name}) AS {name}"
    return f"(SELECT {', '.join([*expressions.values(), 'stored.tableoid', 'stored.ctid'])} FROM {source})"


def build_removal_assignments(layout: Layout, relation: str, time: int) -> str:
    """Return the tombstone assignments. For the dead-letter table, they also remove non-key values from `PACKED`."""
    if relation != layout.dead_letter_table:
        return layout.build_tombstone_assignments(time)
    names = (
        quote_literal(fit_identifier(column.name))
        for column in layout.table.columns
        if column.name not in layout.table.key
    )
    packed = quote_identifier(PACKED.name)
    return (
        f"{layout.build_tombstone_assignments(time)}, "
        f"{packed} = ({packed}::jsonb - ARRAY[{', '.join(names)}]::text[])::text"
    )


def _select_packed_columns(layout: Layout, columns: Sequence[Column]) -> list[Column]:
    names = {column.name for column in layout.table.columns}.difference(layout.table.key[:_MAX_UNPACKED_KEY_COLUMNS])
    return [column for column in columns if column.name in names]
