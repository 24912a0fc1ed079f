"""Validates an entire file into a staging file before sending any row, so an invalid file stores nothing."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128

import rgma
from rgma.error_codes import ErrorCode
from rgma_cli.loader.checkpoints import CompletedLoadMarker, LoadCheckpoint
from rgma_cli.loader.formats import InputFile
from rgma_cli.loader.matching import ColumnMatcher
from rgma_cli.loader.progress import ProgressBar
from rgma_cli.loader.rejects import RejectFile
from rgma_cli.loader.source import LineError
from rgma_cli.messages import format_count, print_message
from rgma_servlet.model.tables import TIMESTAMP
from rgma_servlet.validation.values import MAX_TIMESTAMP_MICROS

# Extra columns of a staged row: its line number and, with --skip-bad-rows, its original text.
_LINE_COLUMN, _TEXT_COLUMN = "RgmaLine", "RgmaText"
_MAX_LISTED_LINES = 20


class _ValidationSummary(NamedTuple):
    row_count: int
    # The row with the latest timestamp, if any has one.
    newest_row: pa.RecordBatch | None
    # The hash of all rows, or None unless every row has a timestamp.
    digest: str | None


class BulkLoader:
    """Loads one file into a table. With `create_statement`, the table is created after the file is validated."""

    def __init__(
        self,
        producer: rgma.Producer,
        matcher: ColumnMatcher,
        create_statement: str | None,
        reject_file: RejectFile | None,
    ) -> None:
        self._producer = producer
        self._matcher = matcher
        self._table = matcher.table.name
        self._create_statement = create_statement
        self._reject_file = reject_file
        # For each validated batch, the header that its rows have in the file.
        self._headers: list[str] = []
        self._skipped_lines: defaultdict[str, list[int]] = defaultdict(list)

    def run(self, file: InputFile, get_table_id: Callable[[], str], allow_duplicate: bool) -> int:
        """Load `file`, and return the number of rows stored.

        `get_table_id` returns a globally unique id, and is called once the table exists. Unless `allow_duplicate` is
        true, a repeat of a completed load of timestamped rows raises `PermanentError`.
        """
        with tempfile.TemporaryFile() as staging_file, closing(ProgressBar()) as progress:
            try:
                if not self._create_statement:  # Declare first, so that a missing privilege fails early.
                    self._producer.declare_table(self._table)
                summary = self._validate_and_stage(staging_file, file, progress)
                if self._create_statement:
                    self._producer.declare_table(self._table, create=self._create_statement)
                    print_message(self._create_statement)
                if summary.newest_row and not self._reject_file:
                    self._check_future_timestamp(summary.newest_row)
                completed_marker = CompletedLoadMarker(f"{get_table_id()}-{summary.digest}") if summary.digest else None
                if completed_marker and not allow_duplicate:
                    completed_marker.reject_duplicate()
            except rgma.RGMAError as error:
                error.add_note("nothing was stored")
                raise
            self._report_skipped_lines()
            staging_file.seek(0)
            stored_count = self._send_batches(iter(pa.ipc.open_stream(staging_file)), summary.row_count, progress)
            if completed_marker and stored_count:
                completed_marker.save()
            return stored_count

    def _validate_and_stage(
        self, staging_file: IO[bytes], file: InputFile, progress: ProgressBar
    ) -> _ValidationSummary:
        row_count, newest_row, max_timestamp, reject_file = 0, None, None, self._reject_file
        digest, null_timestamp_count = xxh3_128(), 0
        schema = pa.schema([*self._matcher.table.schema, (_LINE_COLUMN, pa.int64()), (_TEXT_COLUMN, pa.string())])
        with pa.ipc.new_stream(staging_file, schema) as writer:
            for chunk in file.read_chunks(self._matcher.is_known):
                vector, lines, errors = self._matcher.build_vector(chunk, skip_invalid=bool(reject_file))
                for line, description in chunk.skipped_lines:
                    self._skipped_lines[description].append(line)
                texts = pa.nulls(len(vector), pa.string())
                if reject_file:
                    texts_by_line = dict(zip(chunk.lines.to_pylist(), chunk.get_row_texts(), strict=True))
                    texts_by_line |= chunk.get_unparsed_texts()
                    row_texts = [texts_by_line[line].encode(errors="backslashreplace") for line in lines.to_pylist()]
                    texts = pa.array(row_texts, pa.string())
                    for error in errors:
                        reject_file.add_row(error, texts_by_line[error.line], chunk.header)
                if len(vector):
                    self._headers.append(chunk.header)
                    batch = pa.RecordBatch.from_arrays([*vector.columns, lines, texts], schema=schema)
                    writer.write_batch(batch)
                    timestamps = vector[TIMESTAMP.name].view(pa.int64())
                    if not (null_timestamp_count := null_timestamp_count + timestamps.null_count):
                        digest.update(memoryview(vector.serialize()))
                    micros = pc.max(timestamps).as_py()
                    if micros is not None and (max_timestamp is None or micros > max_timestamp):
                        max_timestamp, newest_row = micros, batch.take([pc.index(timestamps, micros).as_py()])
                row_count += len(vector)
                progress.update("Checking", row_count, file.fraction_read)
        if row_count:
            self._matcher.check_renames_were_used()
        return _ValidationSummary(
            row_count, newest_row, digest.hexdigest() if row_count and not null_timestamp_count else None
        )

    def _report_skipped_lines(self) -> None:
        for description, lines in self._skipped_lines.items():
            listing = ", ".join(f"line {line}" for line in lines[:_MAX_LISTED_LINES])
            remainder = f" and {len(lines) - _MAX_LISTED_LINES:,} more" if len(lines) > _MAX_LISTED_LINES else ""
            print_message(f"skipped {description} on {listing}{remainder}")

    def _check_future_timestamp(self, newest_row: pa.RecordBatch) -> None:
        """Have the servlet check whether `newest_row` is too far ahead of its clock, without storing the row.

        The row is sent with a copy dated in the year 9999. The servlet always rejects that vector, and the error
        identifies the first invalid row.
        """
        probe_rows = newest_row.drop_columns([_LINE_COLUMN, _TEXT_COLUMN]).take([0, 0])
        timestamps = pa.array([probe_rows[TIMESTAMP.name][0].value, MAX_TIMESTAMP_MICROS], TIMESTAMP.arrow_type)
        try:
            self._producer.insert(
                self._table, probe_rows.set_column(probe_rows.num_columns - 1, TIMESTAMP.name, timestamps)
            )
        except rgma.PermanentError as error:
            if error.row is None:
                raise
            if error.row == 0:
                raise LineError(newest_row[_LINE_COLUMN][0].as_py(), error.reason, error.column) from None

    def _send_batches(self, batches: Iterator[pa.RecordBatch], row_count: int, progress: ProgressBar) -> int:
        checkpoint, stored_count, sent_count, in_doubt_count = None, 0, 0, 0

        def format_outcome() -> str:
            in_doubt_text = f", and the next {in_doubt_count:,} may be" if in_doubt_count else ""
            resume_hint = "; repeat the command to store the rest" if checkpoint and checkpoint.is_saved else ""
            return (
                f"the first {sent_count:,} of {format_count(row_count, 'row')} were stored{in_doubt_text}{resume_hint}"
            )

        try:
            for batch_index, batch in enumerate(batches):
                vector, in_doubt_count = batch.drop_columns([_LINE_COLUMN, _TEXT_COLUMN]), len(batch)
                if checkpoint is None:
                    checkpoint = LoadCheckpoint(
                        xxh3_128(self._table.encode() + vector.serialize().to_pybytes()).hexdigest()
                    )
                    if checkpoint.is_resumed:
                        print_message("resuming an earlier load of these rows; none is stored twice")
                key = f"{checkpoint.key}/{batch_index}"
                stored_count += len(batch) - self._insert_batch(batch, vector, key, self._headers[batch_index])
                sent_count, in_doubt_count = sent_count + len(batch), 0
                progress.update("Sending", sent_count, sent_count / row_count)
        except rgma.RGMAError as error:
            in_doubt_count = 0 if isinstance(error, rgma.PermanentError) else in_doubt_count
            error.add_note(format_outcome())
            raise
        except BaseException:
            progress.close()
            print_message(f"stopped; {format_outcome()}")
            raise
        if checkpoint:
            checkpoint.delete()
        return stored_count

    def _insert_batch(self, batch: pa.RecordBatch, vector: pa.RecordBatch, key: str, header: str) -> int:
        """Insert `vector` with the idempotency key `key`, and return the number of rows that the servlet rejected."""
        lines, reject_file = batch[_LINE_COLUMN], self._reject_file
        try:
            rejections = self._producer.insert(
                self._table, vector, key=key, on_error="skip" if reject_file else "raise"
            )
        except rgma.PermanentError as error:
            if error.code == ErrorCode.KEY_CONFLICT:
                reason = f"the rows from here to line {lines[-1]} differ from those that the earlier load stored"
                raise LineError(lines[0].as_py(), f"{reason}; load the rest from a separate file") from None
            if error.row is None:
                raise
            raise LineError(lines[error.row].as_py(), error.reason, error.column) from None
        for rejection in rejections:
            assert reject_file is not None
            line_error = LineError(lines[rejection.row].as_py(), rejection.reason, rejection.column)
            reject_file.add_row(line_error, batch[_TEXT_COLUMN][rejection.row].as_py(), header)
        return len(rejections)
