"""Removes the idempotency records of lost vectors, so that a retry of such a vector is stored."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from rgma.log import Record, repair
from rgma.log.repair import LogScan
from rgma_servlet.wal import records
from rgma_servlet.wal.deduplication import SequenceRange, SqliteDeduplicationIndex


def remove_lost_vectors(
    deduplication_index: SqliteDeduplicationIndex, table_id: int, log: LogScan, lost_records: list[int]
) -> int:
    """Remove the idempotency records of the vectors in `lost_records`, and return how many were removed.

    `lost_records` is the sorted list of the lost log records that have no tuple left in the store.
    """
    if not lost_records:
        return 0
    sequence_ranges = deduplication_index.find_ranges(table_id, lost_records[0], lost_records[-1] + 1)
    series_ids = {sequence_range.series for sequence_range in sequence_ranges}
    # By series id: the record number of each surviving vector, by sequence number.
    records_by_series: defaultdict[bytes, dict[int, int]] = defaultdict(dict)

    def visit_record(record: Record) -> None:
        content = records.decode_entry(record).content
        for series_id, sequence, _ in records.list_idempotency_records(content):
            if series_id in series_ids:
                records_by_series[series_id][sequence] = record.number

    if sequence_ranges:
        repair.scan_log(log.directory, visit_record)
    removed_count = 0
    for sequence_range in sequence_ranges:
        record_by_sequence = {
            sequence: record
            for sequence, record in records_by_series[sequence_range.series].items()
            if sequence_range.first <= sequence <= sequence_range.last
        }
        record_by_sequence |= {
            sequence_range.first: sequence_range.first_record,
            sequence_range.last: sequence_range.last_record,
        }
        lost_sequences = list(_find_lost_sequences(record_by_sequence, log.first, lost_records))
        if lost_sequences:
            lost_sequences.sort(key=lambda sequences: sequences.start)
            remaining_ranges = _split_range(sequence_range, lost_sequences, record_by_sequence)
            deduplication_index.replace_range(table_id, sequence_range, remaining_ranges)
            removed_count += sum(map(len, lost_sequences))
    return removed_count


def _find_lost_sequences(
    record_by_sequence: dict[int, int], first_log_record: int, lost_records: list[int]
) -> Iterator[range]:
    def has_lost_record(start: int, stop: int) -> bool:
        return bisect_left(lost_records, start) < bisect_left(lost_records, stop)

    yield from (
        range(sequence, sequence + 1)
        for sequence, record in record_by_sequence.items()
        if has_lost_record(record, record + 1)
    )
    # An unknown sequence number lies between its neighbours' records. It is lost if one of those between is, unless it
    # may have been trimmed.
    for previous_sequence, next_sequence in pairwise(sorted(record_by_sequence)):
        low, high = sorted((record_by_sequence[previous_sequence], record_by_sequence[next_sequence]))
        if next_sequence > previous_sequence + 1 and low + 1 >= first_log_record and has_lost_record(low + 1, high):
            yield range(previous_sequence + 1, next_sequence)


def _split_range(
    sequence_range: SequenceRange, lost_sequences: list[range], record_by_sequence: dict[int, int]
) -> Iterator[SequenceRange]:
    """Yield the parts of `sequence_range` that are outside `lost_sequences`."""
    starts = [sequence_range.first, *(gap.stop for gap in lost_sequences)]
    stops = [*(gap.start for gap in lost_sequences), sequence_range.last + 1]
    for start, stop in zip(starts, stops, strict=True):
        if start < stop:
            # If a boundary's record is unknown, derive it from the adjacent lost vector, the nearest known one.
            last = stop - 1
            first_record = (
                record_by_sequence[start] if start in record_by_sequence else record_by_sequence[start - 1] + 1
            )
            last_record = record_by_sequence[last] if last in record_by_sequence else record_by_sequence[stop] - 1
            digest = sequence_range.last_digest if stop > sequence_range.last else None
            yield SequenceRange(
                sequence_range.series, start, last, digest, sequence_range.time, first_record, last_record
            )
