"""Reads the old store's DuckDB database, in memory that depends on neither a table's length nor its width."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

import duckdb
import pyarrow as pa

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.engine import connections
from rgma_servlet.engine.connections import Connection
from rgma_servlet.maintenance.upgrade.crash_recovery import recover_database
from rgma_servlet.sql.parsing import quote_identifier

_ROW_GROUP_ROWS = 122_880
_MAX_BATCH_BYTES = 16 << 20
_VALUE_BYTES = 8
# A scan pins a block of 256 KiB for each column.
_MAX_SCAN_COLUMNS = 64
# DuckDB has no exception classes for these errors.
_CORRUPTION_PATTERN = re.compile(
    r".*(Corrupt database file|not a valid DuckDB|Could not read enough bytes|Serialization Error|replaying WAL).*"
)
_CORRUPTION_ADVICE = "run `rgma check --repair` of release 0.1.0, which wrote it, or restore a backup"


@contextmanager
def open_database(path: Path, memory_limit: int, is_read_only: bool = False) -> Iterator[Connection]:
    """Yield a connection to the file `path`. Unless `is_read_only`, create the file or recover it from a crash.

    Raises `PermanentError` (`data_damaged`) if the file is corrupt, also when the block reads it.
    """
    config = connections.build_config(memory_limit) | {"threads": "1"}
    with connections.convert_errors():
        try:
            with (
                duckdb.connect(path, read_only=True, config=config | {"temp_directory": ""})
                if is_read_only
                else recover_database(path, config)
            ) as connection:
                connection.execute("PRAGMA disable_checkpoint_on_shutdown")  # A checkpoint can be torn.
                connections.restrict_connection(connection)
                yield connection
        except duckdb.Error as error:
            if corruption := _CORRUPTION_PATTERN.search(str(error)):
                reason = f"{path} is corrupt: {corruption[0]}; {_CORRUPTION_ADVICE}"
                raise PermanentError(ErrorCode.DATA_DAMAGED, reason) from None
            raise


class DatabaseReader:
    """An `OldStoreReader` for a connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.table_names = [name for (name,) in connection.execute("SHOW TABLES").fetchall()]
        self._row_id_ends = {
            name: connection.execute(f"SELECT ifnull(max(rowid) + 1, 0) FROM {quote_identifier(name)}").fetchall()[0][0]
            for name in self.table_names
        }
        self.total_work = sum(self._row_id_ends.values())
        self.completed_work = 0

    def read_batches(self, table_name: str) -> Iterator[pa.RecordBatch]:
        relation = self._connection.sql(f"FROM {quote_identifier(table_name)}")
        is_text_by_name = {
            name: dtype == "VARCHAR" for name, dtype in zip(relation.columns, relation.types, strict=True)
        }
        end = self._row_id_ends[table_name]
        for start in range(0, end, _ROW_GROUP_ROWS):
            yield from self._read_range(table_name, is_text_by_name, range(start, min(start + _ROW_GROUP_ROWS, end)))

    def _read_range(
        self, table_name: str, is_text_by_name: dict[str, bool], row_ids: range
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows with `row_ids`, without the columns that are entirely NULL."""
        source = f"FROM {quote_identifier(table_name)} WHERE rowid >= {row_ids.start} AND rowid < {row_ids.stop}"
        # The total length of each column's text, or NULL if the column has no value.
        length_sql = {
            name: ("sum(strlen({}))::BIGINT" if is_text else "0 * nullif(count({}), 0)").format(quote_identifier(name))
            for name, is_text in is_text_by_name.items()
        }
        lengths = {name: values[0].as_py() for name, values in self._select_columns(length_sql, source).items()}
        is_text_by_name = {name: is_text for name, is_text in is_text_by_name.items() if lengths[name] is not None}
        size = sum(lengths[name] + len(row_ids) * _VALUE_BYTES for name in is_text_by_name)
        if size > _MAX_BATCH_BYTES and len(row_ids) > 1:
            length = len(row_ids) // (size // _MAX_BATCH_BYTES + 2) or 1
            for offset in range(0, len(row_ids), length):
                yield from self._read_range(table_name, is_text_by_name, row_ids[offset : offset + length])
            return
        self.completed_work += len(row_ids)
        if is_text_by_name:
            yield pa.record_batch(
                self._select_columns({name: quote_identifier(name) for name in is_text_by_name}, source)
            )

    def _select_columns(self, sql_by_name: dict[str, str], source: str) -> dict[str, pa.Array]:
        columns: dict[str, pa.Array] = {}
        for names in batched(sql_by_name, _MAX_SCAN_COLUMNS, strict=False):
            result = self._connection.sql(f"SELECT {', '.join(map(sql_by_name.__getitem__, names))} {source}")
            columns.update(zip(names, connections.to_single_batch(result.to_arrow_table()).columns, strict=True))
        return columns
