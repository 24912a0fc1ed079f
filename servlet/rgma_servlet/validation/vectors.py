"""Validates a vector: maps values to columns, fills in timestamps, and rejects or skips invalid rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rgma import durations
from rgma.codec import wire
from rgma.codec.request_body import transpose_rows
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, format_value
from rgma_servlet.common.clock import to_microseconds
from rgma_servlet.common.remote_calls import Pinned
from rgma_servlet.common.request_memory import BYTES_PER_VALUE, reserve_table_memory
from rgma_servlet.model.tables import TIMESTAMP, Table
from rgma_servlet.validation.columns import RowErrors, convert_column
from rgma_servlet.validation.rows import RowConverter, resolve_columns

type Values = list[Any] | pa.Array

# NULLs can occupy no bytes in a request, so the request size alone does not bound the vector size.
_MAX_VALUES = 1 << 27
_MAX_SMALL_BATCH_ROWS = 24


class ColumnPayload(msgspec.Struct, frozen=True):
    """Columnar input: sequences of equal length. If `names` is None, they are in the table's column order."""

    names: Sequence[Any] | None
    values: Sequence[Values]
    # Set for spooled inserts: the time at which the client inserted each row.
    call_times: pa.Array | None = None


class RowPayload(msgspec.Struct, frozen=True):
    """Row-oriented input: dicts, or tuples in the order of `names` or else of the table's columns."""

    names: Sequence[Any] | None
    rows: Sequence[Any]
    call_times: pa.Array | None = None


type Payload = ColumnPayload | RowPayload | Pinned[ColumnPayload | RowPayload]


@dataclass(frozen=True)
class ValidationRules:
    """Validation options. Timestamps are epoch microseconds, and `max_clock_skew` is in seconds."""

    now: int
    max_clock_skew: float
    # Replaces missing timestamps. If None, they are errors.
    default_timestamp: int | None
    skip_bad_rows: bool = False
    # Each predicate adds an error for every row that violates it.
    predicates: Sequence[Callable[[pa.RecordBatch, RowErrors], None]] = ()

    @property
    def max_timestamp(self) -> int:
        return self.now + to_microseconds(self.max_clock_skew)


class ValidationResult(NamedTuple):
    batch: pa.RecordBatch
    rejected: list[PermanentError]


def validate_vector(payload: Payload, table: Table, rules: ValidationRules) -> ValidationResult:
    """Convert `payload` to a batch with the schema of `table`.

    Raises the `PermanentError` of the first invalid row. With `rules.skip_bad_rows`, omits invalid rows and returns
    their errors instead.
    """
    if isinstance(payload, Pinned):  # The predicates may need DuckDB, so they stay in this process.
        batch, row_errors = payload.apply_function(_convert_vector, table, replace(rules, predicates=()))
    else:
        batch, row_errors = _convert_vector(payload, table, rules)
    for predicate in rules.predicates if len(batch) else ():
        predicate(batch, row_errors)
    if not row_errors.by_row:
        return ValidationResult(batch, [])
    if not rules.skip_bad_rows:
        raise row_errors.by_row[min(row_errors.by_row)]
    invalid_rows = sorted(row_errors.by_row)
    valid_mask = pc.invert(pc.is_in(pa.arange(0, len(batch)), pa.array(invalid_rows, pa.int64())))
    return ValidationResult(batch.filter(valid_mask), [row_errors.by_row[row] for row in invalid_rows])


def _convert_vector(
    payload: ColumnPayload | RowPayload, table: Table, rules: ValidationRules
) -> tuple[pa.RecordBatch, RowErrors]:
    """Return a batch of all the rows, including the invalid ones, and their errors."""
    row_errors = RowErrors(rules.skip_bad_rows)
    _check_size(payload, table)
    row_count, values_by_column = _group_by_column(payload, table, row_errors)
    batch = None
    if (
        row_count <= _MAX_SMALL_BATCH_ROWS
        and values_by_column
        and payload.call_times is None
        and all(type(values) is list for values in values_by_column.values())
    ):
        names, values = list(values_by_column), zip(*values_by_column.values(), strict=True)
        rows = RowConverter(table).convert_rows(names, values, rules.default_timestamp, rules.max_timestamp)
        batch = None if rows is None else table.build_batch(rows)
    if batch is None:
        arrays = [
            convert_column(
                values_by_column[column.name] if column.name in values_by_column else pa.nulls(row_count),
                column,
                row_errors,
            )
            for column in table.columns
        ]
        timestamps = values_by_column.get(TIMESTAMP.name)
        arrays.append(_convert_timestamps(timestamps, row_count, payload.call_times, rules, row_errors))
        batch = pa.RecordBatch.from_arrays(arrays, schema=table.schema)
    return batch, row_errors


def _check_size(payload: ColumnPayload | RowPayload, table: Table) -> None:
    row_count = len(payload.rows) if isinstance(payload, RowPayload) else max(map(len, payload.values), default=0)
    if row_count > (max_rows := _MAX_VALUES // len(table.published_columns)):
        reason = f"a vector for {table.name} may have at most {max_rows:,} rows, not {row_count:,}"
        raise PermanentError(ErrorCode.TOO_LARGE, reason)
    if row_count > _MAX_SMALL_BATCH_ROWS:  # Omitted columns are filled with NULLs.
        reserve_table_memory(table.name, row_count * len(table.published_columns) * BYTES_PER_VALUE)


def _group_by_column(
    payload: ColumnPayload | RowPayload, table: Table, row_errors: RowErrors
) -> tuple[int, dict[str, Values]]:
    """Return the row count and the values by column name."""
    if isinstance(payload, RowPayload):
        if not (transposed := transpose_rows(payload.rows)):
            return len(payload.rows), _group_mixed_rows_by_column(payload, table, row_errors)
        payload = ColumnPayload(transposed[0] or payload.names, transposed[1])
    row_count = len(payload.values[0]) if payload.values else 0
    try:
        columns = resolve_columns(payload.names, len(payload.values), table)
    except PermanentError as error:
        if not row_count:
            raise
        for row in range(row_count if row_errors.skip_bad_rows else 1):
            row_errors.add_error(row, error.column, error.reason, error.code)
        return row_count, {}
    return row_count, {column.name: values for column, values in zip(columns, payload.values, strict=True)}


def _group_mixed_rows_by_column(payload: RowPayload, table: Table, row_errors: RowErrors) -> dict[str, Values]:
    values_by_column: dict[str, Values] = {}
    targets_by_shape: dict[object, list[Values]] = {}
    for index, row in enumerate(payload.rows):
        if not isinstance(row, dict | list | tuple):
            row_errors.add_error(index, None, f"a row is a tuple or a dict, not {format_value(row)}", ErrorCode.BAD_ROW)
            continue
        names, values = (tuple(row), row.values()) if isinstance(row, dict) else (None, row)
        shape = len(row) if names is None else names
        if shape not in targets_by_shape:
            try:
                columns = resolve_columns(payload.names if names is None else names, len(row), table)
            except PermanentError as error:
                row_errors.add_error(index, error.column, error.reason, error.code)
                if row_errors.skip_bad_rows:
                    continue
                break
            for column in columns:
                if column.name not in values_by_column:
                    values_by_column[column.name] = [None] * len(payload.rows)
            targets_by_shape[shape] = [values_by_column[column.name] for column in columns]
        for column_values, value in zip(targets_by_shape[shape], values, strict=True):
            column_values[index] = value
    return values_by_column


def _convert_timestamps(
    values: Values | None, row_count: int, call_times: pa.Array | None, rules: ValidationRules, row_errors: RowErrors
) -> pa.Array:
    max_timestamp = rules.max_timestamp
    default = pa.scalar(rules.default_timestamp, TIMESTAMP.arrow_type)
    if call_times is not None and rules.default_timestamp is not None:
        if len(call_times) != row_count:
            reason = f"the field `called` has {len(call_times):,} timestamps for {row_count:,} rows"
            raise PermanentError(ErrorCode.BAD_REQUEST, reason)
        default = convert_column(call_times, TIMESTAMP, row_errors)
    elif values is None and rules.default_timestamp is not None and rules.default_timestamp <= max_timestamp:
        return pa.repeat(default, row_count)
    array = convert_column(pa.nulls(row_count) if values is None else values, TIMESTAMP, row_errors)
    if array.null_count:
        array = array.fill_null(default)
        reason = "a timestamp is required, because this producer has auto_timestamp off"
        row_errors.add_errors_where(array.is_null(), TIMESTAMP.name, lambda _: reason, ErrorCode.MISSING_VALUE)

    def describe_future_timestamp(row: int) -> str:
        timestamp, max_skew = array.slice(row, 1).cast(pa.string())[0], durations.format_duration(rules.max_clock_skew)
        return (
            f"{timestamp} is more than {max_skew} (max_clock_skew) "
            f"ahead of the servlet's clock ({wire.from_micros(rules.now):%F %T}Z); check the publisher's clock"
        )

    future_mask = pc.greater(array.view(pa.int64()), max_timestamp)
    row_errors.add_errors_where(future_mask, TIMESTAMP.name, describe_future_timestamp, ErrorCode.FUTURE_TIMESTAMP)
    return array
