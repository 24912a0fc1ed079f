"""One harvest pass: reads a source from the look-back window of the previous pass to its current end."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
from xxhash import xxh3_128_digest

import rgma
from rgma.codec.request_body import transpose_rows
from rgma.error_codes import ErrorCode
from rgma_cli.harvester.checkpoints import CheckpointStore
from rgma_cli.harvester.record_json import encode_json
from rgma_cli.loader.json_objects import transpose_sparse
from rgma_cli.loader.matching import ColumnMatcher
from rgma_cli.loader.progress import ProgressBar
from rgma_cli.loader.source import Chunk, LineError
from rgma_cli.messages import print_message

Record = dict[str, Any]
_TARGET_VECTOR_ROWS = 20_000


class RecordRange(NamedTuple):
    """All records of a source in the positions [`start`, `end`)."""

    start: int
    end: int
    records: list[Record]
    # The fraction of the pass that is complete after this range, if known.
    progress_fraction: float | None = None
    ends_vector: bool = False


class RecordSource(Protocol):
    """An external log whose records are ordered by an integer position: a time in microseconds, or an id."""

    @property
    def look_back(self) -> int:
        """The size of the range that is reread for late records, in position units."""

    @property
    def id_field(self) -> str | None:
        """The field that identifies a record. If None, all fields together identify it."""

    def read_ranges(self, start_position: int | None, seen_until: int | None) -> Iterator[RecordRange]:
        """Yield contiguous ranges in order, from `start_position` or, if that is None, from the configured start.

        No record at or after `seen_until` has been stored by an earlier pass.
        """


class Harvester:
    """Copies the new records of a source to a table, with a checkpoint for each vector."""

    def __init__(
        self,
        source: RecordSource,
        checkpoint_store: CheckpointStore,
        producer: rgma.Producer,
        create_matcher: Callable[[], ColumnMatcher],
        skip_invalid: bool,
    ) -> None:
        self._source = source
        self._checkpoint_store = checkpoint_store
        self._producer = producer
        self._create_matcher = create_matcher
        self._skip_invalid = skip_invalid

    def run(self, progress: ProgressBar) -> int:
        """Run one pass, and return the number of records stored."""
        checkpoint_store, matcher = self._checkpoint_store, self._create_matcher()
        stored_count = self._send_pending(matcher.table.name)
        source, seen_hashes = self._source, checkpoint_store.load_seen_hashes()
        for record_range in _merge_ranges(source.read_ranges(checkpoint_store.floor, seen_hashes.until)):
            seen_counts = seen_hashes.get_unmatched(record_range.start, record_range.end)
            new_records, record_hashes = self._filter_new_records(record_range, seen_counts)
            vector = self._build_vector(matcher, new_records) if new_records else None
            checkpoint_store.save_range(
                record_range.start,
                record_range.end,
                record_hashes,
                vector,
                source.look_back,
                counts_duplicates=not source.id_field,
            )
            stored_count += self._send_pending(matcher.table.name)
            progress.update("Harvesting", stored_count, record_range.progress_fraction)
        return stored_count

    def _filter_new_records(
        self, record_range: RecordRange, seen_counts: Counter[bytes]
    ) -> tuple[list[Record], list[bytes]]:
        """Return the records of `record_range` that are not in `seen_counts`, and their hashes.

        Updates `seen_counts`.
        """
        id_field = self._source.id_field
        new_records, record_hashes = [], []
        for record in record_range.records:
            if (identity := record.get(id_field) if id_field else record) is None:
                raise rgma.PermanentError(ErrorCode.BAD_RECORD, f"a record has no {id_field}: {_format_record(record)}")
            record_hash = xxh3_128_digest(encode_json(identity, sort_keys=True))
            if not seen_counts.get(record_hash):
                new_records.append(record)
                record_hashes.append(record_hash)
                seen_counts[record_hash] = bool(id_field)
            elif not id_field:  # Records without ids may be legitimate duplicates.
                seen_counts[record_hash] -= 1
        return new_records, record_hashes

    def _build_vector(self, matcher: ColumnMatcher, records: list[Record]) -> pa.RecordBatch | None:
        names, columns = transpose_rows(records) or transpose_sparse(records)
        try:
            chunk = Chunk(names or [], list(map(_convert_column, columns)), pa.arange(1, len(records) + 1), list)
            vector, _, skipped = matcher.build_vector(chunk, skip_invalid=True)
        except LineError as error:
            raise rgma.PermanentError(
                ErrorCode.BAD_RECORD, f"{_format_record(records[error.line - 1])}: {error.description}"
            ) from None
        for line_error in skipped:
            self._reject_record(f"{_format_record(records[line_error.line - 1])}: {line_error.description}")
        return vector

    def _send_pending(self, table: str) -> int:
        """Insert the checkpoint's pending vector, if any, and return the number of rows stored."""
        if (pending := self._checkpoint_store.get_pending()) is None:
            return 0
        key, vector = pending
        try:
            rejected = self._producer.insert(table, vector, key=key, on_error="skip" if self._skip_invalid else "raise")
        except rgma.PermanentError as error:
            if error.row is not None:
                self._checkpoint_store.rollback_pending()
                error.add_note(
                    f"the record is {_format_record(vector.slice(error.row, 1).to_pylist()[0])}; see --skip-bad-rows"
                )
            raise
        for rejection in rejected:
            self._reject_record(f"{_format_record(rejection.values)}: {rejection.reason}")
        self._checkpoint_store.commit_pending()
        return len(vector) - len(rejected)

    def _reject_record(self, reason: str) -> None:
        if not self._skip_invalid:
            raise rgma.PermanentError(ErrorCode.BAD_RECORD, f"{reason}; --skip-bad-rows skips invalid records")
        print_message(f"skipped {reason}")


def _merge_ranges(record_ranges: Iterator[RecordRange]) -> Iterator[RecordRange]:
    """Merge ranges into large vectors, because each vector costs three syncs.

    If the source fails, the records already fetched are yielded before the error is raised.
    """
    merged_range: RecordRange | None = None
    try:
        for record_range in record_ranges:
            start, records = (merged_range.start, merged_range.records) if merged_range else (record_range.start, [])
            merged_range = record_range._replace(start=start, records=records + record_range.records)
            if merged_range.ends_vector or len(merged_range.records) >= _TARGET_VECTOR_ROWS:
                complete_range, merged_range = merged_range, None
                yield complete_range
    except rgma.RGMAError:
        yield from filter(None, [merged_range])
        raise
    yield from filter(None, [merged_range])


def _convert_column(values: list[Any]) -> pa.Array | list[Any]:
    """Return strings as an Arrow array, so that they are parsed like file cells. Encode nested values as JSON."""
    value_types = set(map(type, values)) - {type(None)}
    if value_types & {dict, list}:
        return [encode_json(value).decode() if isinstance(value, dict | list) else value for value in values]
    return pa.array(values, pa.string()) if value_types == {str} else values


def _format_record(record: Record) -> str:
    return f"{encode_json(record).decode():.300}"
