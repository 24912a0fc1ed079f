"""Offline verification of a log, which continues past corruption, and repair of its corrupt segments."""

import io
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rgma import files
from rgma.log import format, lineage
from rgma.log.format import SEGMENT_HEADER_SIZE, LogCorruptionError, Record, SegmentHeader
from rgma.log.lineage import Epoch, Lineage

# Returns the payload that replaces a lost record, given its number and the next intact record.
PlaceholderFactory = Callable[[int, Record | None], bytes]
# By segment path: the (offset, data) writes that are durable elsewhere, and that the file may lack after a crash.
Redo = Mapping[Path, Sequence[tuple[int, bytes]]]


class Corruption(NamedTuple):
    path: Path
    offset: int
    detail: str
    lost_records: range = range(0)
    # True at the end of the log if the number of lost records is unknown. `lost_records` is then a lower bound.
    is_open_ended: bool = False

    def __str__(self) -> str:
        return f"{self.path} is corrupt at offset {self.offset}: {self.detail}"


@dataclass
class LogScan:
    """The result of `scan_log`."""

    directory: Path
    lineage: Lineage
    first: int
    # One past the number of the last record, intact or lost.
    end: int
    corruptions: list[Corruption] = field(default_factory=list)

    @property
    def trusted_end(self) -> int:
        """The record number from which positions in the original log are unreliable."""
        return min(
            (corruption.lost_records.start for corruption in self.corruptions if corruption.is_open_ended),
            default=self.end,
        )

    def require_end(self, end: int, evidence: str) -> None:
        """Record that `evidence` shows the log reached `end`. Any missing records before it are reported as lost."""
        if end <= self.end:
            return
        start, self.end = self.trusted_end, end
        if existing := next((corruption for corruption in self.corruptions if corruption.is_open_ended), None):
            self.corruptions[self.corruptions.index(existing)] = existing._replace(lost_records=range(start, end))
        else:
            path = _list_segments(self.directory)[0][-1]
            detail = f"the log ends before record {start}, but {evidence} at {end}"
            self.corruptions.append(
                Corruption(path, path.stat().st_size, detail, range(start, end), is_open_ended=True)
            )


def format_record_range(lost_records: range) -> str:
    return f"record {lost_records[0]}" if len(lost_records) == 1 else f"records {lost_records[0]} to {lost_records[-1]}"


def scan_log(
    directory: Path, visit: Callable[[Record], None] = lambda _: None, start: int = 0, redo: Redo | None = None
) -> LogScan:
    """Verify every record, and call `visit` with each intact one. A log with no segments resumes at `start`.

    Segments are read as if `redo` had been written to them.
    """
    redo = redo or {}
    paths, synced_end = _list_segments(directory, redo)
    corruptions: list[Corruption] = []
    try:
        log_lineage = Lineage.load(directory)
    except LogCorruptionError as error:
        log_lineage = Lineage(next(filter(None, map(read_log_id, paths)), Lineage.create().log_id), ())
        corruptions.append(Corruption(directory / lineage.FILE_NAME, 0, error.detail))
    first = end = intact_end = int(paths[0].stem) if paths else start
    observed_epochs: list[Epoch] = []
    for path, stop in zip(paths, [*(int(path.stem) for path in paths[1:]), None], strict=False):
        for item in _scan_segment(path, log_lineage.log_id, stop, synced_end, redo.get(path, ())):
            if isinstance(item, Corruption):
                corruptions.append(item)
                end = max(end, item.lost_records.stop)
                continue
            if not observed_epochs or observed_epochs[-1].id != item.epoch:
                observed_epochs.append(Epoch(item.epoch, intact_end if observed_epochs else 0))
            end = intact_end = item.number + 1
            visit(item)
    if not paths:
        end += 1
        corruptions.append(
            Corruption(
                format.get_segment_path(directory, first), 0, "every segment is missing", range(first, end), True
            )
        )
    if not log_lineage.epochs:
        log_lineage = log_lineage._replace(epochs=tuple(observed_epochs)).start_epoch(intact_end)
    scan = LogScan(directory, log_lineage, first, end, corruptions)
    if paths:
        scan.require_end(log_lineage.epochs[-1].first, "its newest epoch starts")
    return scan


def repair_log(scan: LogScan, create_placeholder: PlaceholderFactory, preserve_file: Callable[[Path], None]) -> None:
    """Rewrite the corrupt files of `scan`, after passing each to `preserve_file`. Record numbers do not change.

    Each file is replaced atomically, so the repair can be repeated after a crash.
    """
    files.create_directory(scan.directory)
    for path in {corruption.path for corruption in scan.corruptions if corruption.path.exists()}:
        preserve_file(path)
    repaired_lineage = scan.lineage.start_epoch(scan.trusted_end)
    repaired_lineage.save(scan.directory)
    corrupt_paths = {corruption.path for corruption in scan.corruptions if corruption.path.name != lineage.FILE_NAME}
    paths = sorted({*_list_segments(scan.directory)[0], *corrupt_paths})
    next_intact = None
    # Newest first, because a placeholder depends on the next intact record.
    for path, stop in reversed(list(zip(paths, [*(int(path.stem) for path in paths[1:]), scan.end], strict=False))):
        items = _scan_segment(path, repaired_lineage.log_id, stop, 0) if path.exists() else iter(())
        intact_records = (item for item in items if isinstance(item, Record))
        if path not in corrupt_paths:
            next_intact = next(intact_records, next_intact)
            continue
        intact_by_number, records = {record.number: record for record in intact_records}, []
        for number in reversed(range(int(path.stem), stop)):
            next_intact = intact_by_number.get(number, next_intact)
            payload = None if number in intact_by_number else memoryview(create_placeholder(number, next_intact))
            records.append(
                intact_by_number[number]
                if payload is None
                else Record(number, payload, repaired_lineage.get_epoch_id(number))
            )
        _write_segment(path, repaired_lineage.log_id, records[::-1])


def _write_segment(path: Path, log_id: int, records: list[Record]) -> None:
    data = bytearray(format.encode_segment_header(SegmentHeader(log_id, int(path.stem))))
    for number, payload, epoch in records:
        data += b"".join(format.encode_record(len(data), number, epoch, number, bytes(payload)))
    files.write_atomically(path, bytes(data))


def _list_segments(directory: Path, nonempty_paths: Container[Path] = ()) -> tuple[list[Path], int]:
    """Return the segment paths, and the record number up to which trailing empty segments prove a sync."""
    paths, empty_paths = format.list_segment_paths(directory, nonempty_paths)
    return paths, max((int(path.stem) for path in empty_paths), default=0)


def read_log_id(path: Path) -> int | None:
    """Return the log id in the header of the segment at `path`, or None if that header is corrupt."""
    try:
        with path.open("rb") as file:
            return format.decode_segment_header(path, file.read(SEGMENT_HEADER_SIZE)).log_id
    except LogCorruptionError:
        return None


def _read_segment(path: Path, writes: Sequence[tuple[int, bytes]]) -> bytes:
    file = io.BytesIO(path.read_bytes())
    for offset, data in writes:
        file.seek(offset)
        file.write(data)
    return file.getvalue()


def _scan_segment(
    path: Path, log_id: int, stop: int | None, synced_end: int, writes: Sequence[tuple[int, bytes]] = ()
) -> Iterator[Record | Corruption]:
    """Yield the records and corruptions of one segment. `stop` is the next segment's first record, if any."""
    data, offset, number = _read_segment(path, writes), SEGMENT_HEADER_SIZE, int(path.stem)
    may_be_torn = True
    try:
        if format.decode_segment_header(path, data) != (log_id, number):
            lost_records = range(number, stop or max(synced_end, number + 1))
            yield Corruption(
                path, 0, "the segment belongs to another log, or has been renamed", lost_records, stop is None
            )
            return
    except LogCorruptionError as error:
        may_be_torn = False  # The segment header was synced before any record was written.
        yield Corruption(path, 0, error.detail)
    while number != stop:
        if decoded := format.decode_record(data, offset, number):
            yield decoded[0]
            offset, number = offset + decoded[1], number + 1
            continue
        may_end = stop is None and number >= synced_end
        if may_end and (offset == len(data) or (may_be_torn and format.is_torn(data, offset, number))):
            return
        if not (resume_point := format.find_next_record(data, offset, number, stop)):
            yield _describe_lost_tail(path, data, offset, number, stop or (synced_end if synced_end > number else None))
            return
        lost_records = range(number, resume_point[1])
        yield Corruption(
            path,
            offset,
            f"{format_record_range(lost_records)} cannot be read" if lost_records else "these bytes are not a record",
            lost_records,
        )
        offset, number = resume_point


def _describe_lost_tail(path: Path, data: bytes, offset: int, number: int, stop: int | None) -> Corruption:
    if stop is None and format.is_last_record(data, offset, number):
        stop = number + 1
    if stop is None:
        return Corruption(path, offset, f"nothing can be read from record {number} on", range(number, number + 1), True)
    lost_records = range(number, stop)
    symptom = (
        "cannot be read" if offset < len(data) else "cannot be found: this file is truncated, or the next is missing"
    )
    return Corruption(path, min(offset, len(data)), f"{format_record_range(lost_records)} {symptom}", lost_records)
