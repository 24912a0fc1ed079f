"""Opens sandboxed DuckDB connections, and converts DuckDB's errors and types to R-GMA's."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from rgma.codec.arrow import TYPES, get_type_name
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError, TemporaryError
from rgma_servlet.common.resources import get_thread_count
from rgma_servlet.validation.columns import MICROS_PER_DAY, find_out_of_range_times

Connection = duckdb.DuckDBPyConnection

SPILL_SETTING = "max_temp_directory_size"
SQL_TYPES = {
    "integer": "BIGINT",
    "double": "DOUBLE",
    "boolean": "BOOLEAN",
    "text": "VARCHAR",
    "date": "DATE",
    "time": "TIME",
    "timestamp": "TIMESTAMPTZ",
}
# Only the first label is matched, because the rest of a message may quote arbitrary tuple data.
_ERROR_PATTERN = re.compile(r"(?:.* pending query result\nError: )?(?:([A-Za-z ]{1,30}) Error: )?(.*)")


def connect(
    database: str = ":memory:", *, memory: int | None = None, allowed_directory: Path | None = None, **settings: str
) -> Connection:
    """Open an in-memory database. See `build_config` and `restrict_connection`. `settings` are passed to DuckDB."""
    assert database.startswith(":memory:")
    connection = duckdb.connect(database, config=build_config(memory) | settings)
    restrict_connection(connection, allowed_directory)
    return connection


def build_config(memory: int | None) -> dict[str, Any]:
    """Return DuckDB's initial settings. `memory` is the memory limit in bytes, which also bounds the thread count."""
    disabled_settings = ("autoinstall_known_extensions", "autoload_known_extensions", "python_enable_replacements")
    limits = {} if memory is None else {"memory_limit": f"{memory}B", "threads": str(get_thread_count(memory))}
    return dict.fromkeys(disabled_settings, "false") | limits


def restrict_connection(connection: Connection, allowed_directory: Path | None = None) -> None:
    """Lock the configuration, with the time zone UTC and with access to no files but those in `allowed_directory`."""
    connection.execute("SET GLOBAL TimeZone = 'UTC'")
    if allowed_directory:
        connection.execute("SET allowed_directories = ?", [[f"{allowed_directory}/"]])
        connection.execute("SET GLOBAL parquet_metadata_cache = true")
    connection.execute("SET enable_external_access = false")
    connection.execute(f"SET allowed_configs = ['{SPILL_SETTING}']")
    connection.execute("SET lock_configuration = true")


@contextmanager
def convert_errors() -> Iterator[None]:
    """Re-raise DuckDB, Arrow and OS errors as `RGMAError`."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        raise _convert_error(error) from error


@contextmanager
def register_incoming(connection: Connection, tuples: pa.Table | pa.RecordBatch) -> Iterator[None]:
    """Register `tuples` as the relation `incoming` for the duration of the block."""
    connection.register("incoming", tuples)
    yield
    connection.unregister("incoming")


def _convert_error(error: Exception) -> RGMAError:
    # An error raised while Arrow reads the rows loses its class but keeps its message.
    label, message = _ERROR_PATTERN.match(str(error)).groups("")  # type: ignore[union-attr]
    if getattr(error, "errno", None) or label.endswith(("IO", "FATAL", "TransactionContext", "Connection")):
        return TemporaryError(ErrorCode.DISK_ERROR, f"the servlet cannot use its store: {message}")
    if label.endswith("Out of Memory") and message.startswith("failed to offload"):
        reason = "the query spills more than max_spill_size or half of the free disk space; sort or join fewer rows"
        return PermanentError(ErrorCode.TOO_LARGE, reason)
    if message.startswith("Arrow Appender: The maximum"):
        reason = "the result has over 2 GiB in one batch; select fewer or shorter values"
        return PermanentError(ErrorCode.TOO_LARGE, reason)
    if label.endswith("Out of Memory"):
        return PermanentError(ErrorCode.TOO_LARGE, "the query needs more memory than the setting store_memory allows")
    if label.upper().endswith("INTERRUPT"):
        return TemporaryError(ErrorCode.STOPPING, "the servlet stopped the query")
    if label == "Catalog" and message.startswith("Table with name"):
        reason = "the query's table has been dropped, or its WITH refers to itself"
        return PermanentError(ErrorCode.UNKNOWN_TABLE, reason)
    code = ErrorCode.BAD_SQL if label.endswith(("Binder", "Parser", "Catalog")) else ErrorCode.EVALUATION_FAILED
    return PermanentError(code, message.partition(" Use TRY(")[0].strip()[:1000])


def to_result_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Cast `batch` to the types that the wire formats support, and make its column names unique."""
    names: dict[str, None] = {}
    duplicate_counts = Counter[str]()
    for name in batch.schema.names:
        unique_name = name
        while unique_name in names:
            duplicate_counts[name] += 1
            unique_name = f"{name}_{duplicate_counts[name]}"
        names[unique_name] = None
    return pa.RecordBatch.from_arrays([_cast_to_wire_type(array) for array in batch.columns], names=list(names))


def _cast_to_wire_type(array: pa.Array) -> pa.Array:
    source_type = array.type
    if pa.types.is_list(source_type):
        return pa.ListArray.from_arrays(array.offsets, _cast_to_wire_type(array.values), mask=array.is_null())
    if pa.types.is_integer(source_type):
        return array.cast(pa.int64())
    if pa.types.is_floating(source_type):
        return array.cast(pa.float64())
    if pa.types.is_decimal(source_type):
        # Only a cast through text yields the nearest double.
        return array.cast(pa.string()).cast(pa.float64()) if source_type.scale else array.cast(TYPES["hugeint"])
    if pa.types.is_interval(source_type):
        return _convert_intervals(array)
    if pa.types.is_timestamp(source_type) or pa.types.is_date(source_type):
        array = array.cast(TYPES["timestamp" if pa.types.is_timestamp(source_type) else "date"])
        if find_out_of_range_times(array, get_type_name(array.type)).true_count:
            raise PermanentError(ErrorCode.EVALUATION_FAILED, "the result contains a time outside the years 1 to 9999")
        return array
    if pa.types.is_nested(source_type):
        raise PermanentError(ErrorCode.UNSUPPORTED_SQL, "a result column cannot hold several values in parentheses")
    return array if source_type in TYPES.values() else array.cast(pa.string())


def _convert_intervals(intervals: pa.Array) -> pa.Array:
    """Convert intervals to durations. A month is 30 days, as in DuckDB's interval comparisons."""
    micros = [
        None
        if interval is None
        else (30 * interval.months + interval.days) * MICROS_PER_DAY + interval.nanoseconds // 1000
        for interval in intervals.to_pylist()
    ]
    try:
        return pa.array(micros, TYPES["interval"])
    except OverflowError:
        raise PermanentError(ErrorCode.EVALUATION_FAILED, "the result has an interval of over 290,000 years") from None


def to_single_batch(table: pa.Table) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([column.combine_chunks() for column in table.columns], schema=table.schema)
