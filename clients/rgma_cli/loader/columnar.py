"""Reads Parquet files, whose columns are already typed."""

from collections.abc import Iterator
from functools import partial
from typing import IO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rgma import PermanentError
from rgma.error_codes import ErrorCode
from rgma_cli.loader.source import Chunk, FormatOptions
from rgma_cli.parquet_batches import read_batches

_CHUNK_BYTES = 2 << 20


def read_parquet(file: IO[bytes], options: FormatOptions) -> Iterator[Chunk]:
    try:
        parquet, first_row_number = pq.ParquetFile(file), 1
        # pandas stores an unnamed index as a column.
        names = [name for name in parquet.schema_arrow.names if not name.startswith("__index_level_")]
        yield _build_chunk(
            pa.RecordBatch.from_pylist([], parquet.schema_arrow).select(names), first_row_number, options
        )
        for batch in read_batches(file, parquet, names, _CHUNK_BYTES):
            yield _build_chunk(batch, first_row_number, options)
            first_row_number += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise PermanentError(ErrorCode.BAD_FILE, f"the file is not valid Parquet: {error}") from None


def _build_chunk(batch: pa.RecordBatch, first_row_number: int, options: FormatOptions) -> Chunk:
    batch = pa.RecordBatch.from_arrays(list(map(_truncate_nanoseconds, batch.columns)), batch.schema.names)
    columns = [_normalize_column(column, options) for column in batch.columns]
    row_numbers = pa.arange(first_row_number, first_row_number + len(batch))
    return Chunk(batch.schema.names, columns, row_numbers, partial(_format_rows, batch), header_line=1, is_typed=True)


def _truncate_nanoseconds(column: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(column.type) and column.type.unit == "ns":
        return column.cast(pa.timestamp("us", column.type.tz), safe=False)
    return column.cast(pa.time64("us"), safe=False) if column.type == pa.time64("ns") else column


def _normalize_column(column: pa.Array, options: FormatOptions) -> pa.Array:
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if pa.types.is_timestamp(column.type) and column.type.tz is None:
        try:
            return pc.assume_timezone(column, str(options.timezone or "UTC"))
        except pa.ArrowInvalid as error:
            raise PermanentError(
                ErrorCode.BAD_FILE, f"--timezone {options.timezone} cannot be applied: {error}"
            ) from None
    return column.cast(pa.string()) if column.type in (pa.large_string(), pa.string_view()) else column


def _format_rows(batch: pa.RecordBatch) -> list[str]:
    return [msgspec.json.encode(row, enc_hook=str).decode() + "\n" for row in batch.to_pylist()]
