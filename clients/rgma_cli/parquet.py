"""Exports and imports a table's history as Parquet, with the metadata columns that identify each tuple."""

import os
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import rgma
from rgma import files
from rgma.error_codes import ErrorCode
from rgma_cli.messages import print_message
from rgma_cli.parquet_batches import read_batches
from rgma_servlet.model.tables import METADATA

_BATCH_BYTES = 16 << 20


def export_table(grid: rgma.Grid, table: str, path: Path, since: str | None, until: str | None) -> int:
    """Write the history of `table` to the new file `path`, and return the tuple count.

    The file appears only when it is complete and synced, because the caller may delete the tuples next.
    """
    if path.exists():
        raise rgma.PermanentError(ErrorCode.BAD_FILE, f"{path} already exists; an export never overwrites a file")
    columns = ", ".join(["*", *(column.name for column in METADATA)])
    result = grid.history(f'SELECT {columns} FROM "{grid.describe(table)["name"]}"', since=since, until=until)
    for warning in result.warnings:
        print_message(f"warning: {warning}")
    batches = result.to_arrow_batches() if len(result) else iter([result.to_arrow()])
    first_batch = next(batches)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.") as temporary_file:
        with pq.ParquetWriter(
            temporary_file.name, first_batch.schema, compression="zstd", write_page_checksum=True
        ) as writer:
            for batch in chain([first_batch], batches):
                writer.write_table(batch)
        files.sync_path(Path(temporary_file.name))
        os.link(temporary_file.name, path)
    files.sync_path(path.absolute().parent)
    return len(result)


def import_rows(grid: rgma.Grid, table: str, path: Path, keep_for: float | None) -> tuple[int, int]:
    """Import an exported file, retained for `keep_for` seconds. Return the counts of added tuples and of all tuples."""
    added_count = sent_count = 0
    try:
        with path.open("rb") as stream, pq.ParquetFile(stream) as file:
            for batch in _merge_batches(read_batches(stream, file, file.schema_arrow.names, _BATCH_BYTES // 4)):
                added_count += grid.import_tuples(table, batch, keep_for=keep_for)
                sent_count += len(batch)
    except rgma.RGMAError as error:
        error.row = None if error.row is None else error.row + sent_count
        error.add_note(f"the first {sent_count:,} tuples were imported; the import can be repeated")
        raise
    except pa.ArrowException as error:
        raise rgma.PermanentError(ErrorCode.BAD_FILE, f"{path} is not a valid Parquet file: {error}") from None
    return added_count, sent_count


def _merge_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Merge batches into large requests, because the servlet runs one duplicate lookup per request."""
    pending: list[pa.RecordBatch] = []
    for batch in batches:
        pending.append(batch)
        if sum(pending_batch.nbytes for pending_batch in pending) >= _BATCH_BYTES:
            yield pa.Table.from_batches(pending)
            pending = []
    if pending:
        yield pa.Table.from_batches(pending)
