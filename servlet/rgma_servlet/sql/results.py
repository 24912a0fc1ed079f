"""Reads the result of a user's SELECT from DuckDB in batches of bounded size.

DuckDB copies a result in chunks of 2,048 rows, outside its memory limit, so a join that repeats one long text can take
gigabytes before Python sees a row. The SELECT is therefore wrapped in one that measures the rows, and that yields NULLs
and a flag in place of those that are too large. A flag aborts the read, and the SELECT runs again with a higher limit.
"""

import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, suppress

import duckdb
import pyarrow as pa
from sqlglot import exp

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma_servlet.engine import connections
from rgma_servlet.model.tables import METADATA, Table

type BatchConsumer[T] = Callable[[Iterator[pa.RecordBatch]], T]

_CHUNK_ROWS = 2048
_WIDE_BATCH_ROWS = 64
# Arrow's offsets have 32 bits.
_MAX_CHUNK_BYTES = 1 << 30
# Any query may use this much for one batch or chunk. Only one query at a time may exceed it.
_SHARED_MAX_BYTES = 32 << 20
_EXCLUSIVE_TIMEOUT_SECONDS = 10.0
_exclusive_lock = threading.Lock()
_VARIABLE_WIDTH_TYPES = ("varchar", "blob", "list", "array", "struct", "map", "union")


class _OversizedRowsError(Exception):
    """A row exceeded the size limit of the current attempt."""


def find_stored_columns(outputs: Iterable[tuple[str, exp.Expr]], table: Table) -> frozenset[str]:
    """Return the lowercase names of the `outputs` that copy a column of `table`, counting each column once.

    `outputs` are the (name, expression) pairs of a single-table SELECT.
    """
    unused_columns = {column.name.lower() for column in (*table.published_columns, *METADATA)}
    stored_names, other_names = set(), set()
    for name, expression in outputs:
        if isinstance(expression, exp.Column) and expression.name.lower() in unused_columns:
            unused_columns.remove(expression.name.lower())
            stored_names.add(name.lower())
        else:
            other_names.add(name.lower())
    return frozenset(stored_names - other_names)


def read_result[T](
    connection: connections.Connection,
    sql: str,
    stored_columns: Container[str],
    max_chunk_size: int,
    consume: BatchConsumer[T],
) -> T:
    """Run `sql` and return `consume(batches)`. There is at least one batch.

    `consume` may be interrupted by an exception and called again from the first row, so it must undo partial work. A
    result whose variable-width columns are all `stored_columns` is not measured, because its chunks were scanned within
    the memory limit. Raises `PermanentError` (`too_large`) if a chunk exceeds `max_chunk_size` bytes.
    """
    relation = connection.sql(sql)
    names = relation.columns
    size_sql_by_index = {
        index: _build_size_sql(f"c{index}", column_type)
        for index, column_type in enumerate(relation.types)
        if column_type.id in _VARIABLE_WIDTH_TYPES
    }
    if all(names[index].lower() in stored_columns for index in size_sql_by_index):
        with closing(relation.to_arrow_reader(_CHUNK_ROWS)) as reader:
            return consume(_iterate_batches(reader))
    aliases = ", ".join(f"c{index}" for index in range(len(names)))
    row_size_sql = _build_sum_sql(list(size_sql_by_index.values()))
    sized_rows_sql = f"SELECT *, {row_size_sql} AS row_size FROM ({sql}) AS result({aliases})"
    outputs = ", ".join(
        f"CASE WHEN is_oversized THEN NULL ELSE c{index} END" if index in size_sql_by_index else f"c{index}"
        for index in range(len(names))
    )

    def read_guarded(source: str, condition: str, batch_rows: int) -> T:
        flagged_sql = f"SELECT *, {condition} AS is_oversized FROM ({source})"
        guarded_relation = connection.sql(f"SELECT {outputs}, is_oversized FROM ({flagged_sql})")
        with closing(guarded_relation.to_arrow_reader(batch_rows)) as reader:
            return consume(_remove_flag(batch, names) for batch in _iterate_batches(reader))

    def read_wide_rows(max_size: int) -> T:
        """Limit the size of each chunk with window functions, which stream in result order but on a single thread."""
        totals_sql = f"SELECT *, sum(row_size) OVER (ROWS UNBOUNDED PRECEDING) AS total_size FROM ({sized_rows_sql})"
        condition = f"total_size - lag(total_size, {_CHUNK_ROWS}, 0) OVER () > {max_size}"
        return read_guarded(totals_sql, condition, _WIDE_BATCH_ROWS)

    max_chunk_size = min(max_chunk_size, _MAX_CHUNK_BYTES)
    with suppress(_OversizedRowsError):
        return read_guarded(sized_rows_sql, f"row_size > {_SHARED_MAX_BYTES // _CHUNK_ROWS}", _CHUNK_ROWS)
    with suppress(_OversizedRowsError):
        return read_wide_rows(min(max_chunk_size, _SHARED_MAX_BYTES))
    if max_chunk_size > _SHARED_MAX_BYTES:
        if not _exclusive_lock.acquire(timeout=_EXCLUSIVE_TIMEOUT_SECONDS):
            raise TemporaryError(ErrorCode.BUSY, "another query with very large rows is being evaluated")
        try:
            with suppress(_OversizedRowsError):
                return read_wide_rows(max_chunk_size)
        finally:
            _exclusive_lock.release()
    raise PermanentError(
        ErrorCode.TOO_LARGE,
        f"the result has over {max_chunk_size:,} bytes within {_CHUNK_ROWS:,} consecutive rows, which store_memory "
        "does not allow; select fewer or shorter values, as with LIMIT or left(text, 1000)",
    )


def _build_size_sql(column: str, column_type: duckdb.sqltypes.DuckDBPyType) -> str:
    return f"coalesce(strlen({column if column_type.id == 'varchar' else f'CAST({column} AS VARCHAR)'}), 0)"


def _build_sum_sql(terms: list[str]) -> str:
    """Sum `terms` as a balanced tree, because DuckDB limits expression depth."""
    middle = len(terms) // 2
    return f"({_build_sum_sql(terms[:middle])} + {_build_sum_sql(terms[middle:])})" if middle else terms[0]


def _iterate_batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """Yield the non-empty batches, or for an empty result one empty batch that carries the schema."""
    is_empty = True
    for batch in filter(len, reader):
        is_empty = False
        yield batch
    if is_empty:
        yield connections.to_single_batch(reader.schema.empty_table())


def _remove_flag(batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    *columns, is_oversized = batch.columns
    if is_oversized.true_count:
        raise _OversizedRowsError
    return pa.RecordBatch.from_arrays(columns, names=names)
