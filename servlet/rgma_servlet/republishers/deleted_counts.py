"""The number of tuples that a DELETE removes from each window of a roll-up, as Arrow streams.

A window can be restated if these and the tuples left in history add up to its count. The counts are the body of the
DELETE's log record, and then part of the roll-up's state, so they survive a pause or a crash.
"""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from rgma.codec import arrow, wire
from rgma_servlet.engine.connections import Connection
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.wal.records import LogEntry

_SCHEMA = pa.schema([(TIMESTAMP.name, TIMESTAMP.arrow_type), ("deleted", pa.int64())])
# Limits the record's size. The oldest windows are retained, since newer ones are more likely to be complete anyway.
_MAX_WINDOWS = 100_000


def count_by_window(connection: Connection, tuples_sql: str, window_sql: str) -> bytes | None:
    """Count the rows of the SELECT `tuples_sql` by the expression `window_sql`. Return None if there are none."""
    sql = f"SELECT {window_sql}, count(*) FROM ({tuples_sql}) GROUP BY 1 ORDER BY 1 LIMIT {_MAX_WINDOWS}"
    return _serialize_counts(connection.sql(sql).to_arrow_table())


def encode_record_body(counts_by_rollup_id: Mapping[int, bytes | None]) -> bytes:
    pairs = [(rollup_id, counts) for rollup_id, counts in counts_by_rollup_id.items() if counts]
    return wire.pack(pairs) if pairs else b""


def read_record(entry: LogEntry, rollup_id: int) -> list[bytes]:
    pairs = wire.unpack(bytes(entry.body)) if entry.body else ()
    return [counts for republisher_id, counts in pairs if republisher_id == rollup_id]


def register_counts(connection: Connection, streams: Sequence[bytes]) -> None:
    """Register `streams` on `connection` as the relation `deleted_counts`."""
    connection.register("deleted_counts", pa.concat_tables([_SCHEMA.empty_table(), *map(arrow.from_ipc, streams)]))


def filter_counts(connection: Connection, condition: str) -> list[bytes]:
    """Return the registered counts that satisfy `condition`."""
    stream = _serialize_counts(connection.sql(f"FROM deleted_counts WHERE {condition}").to_arrow_table())
    return [stream] if stream else []


def _serialize_counts(counts: pa.Table) -> bytes | None:
    return arrow.to_ipc(counts.rename_columns(_SCHEMA.names).cast(_SCHEMA), compressed=True) if len(counts) else None
