"""A log stored as a directory of segment files. Only the newest is written; the others are complete and synced."""

import contextlib
import os
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma.log import format, lineage
from rgma.log.format import SEGMENT_HEADER_SIZE, LogCorruptionError, Record, SegmentHeader
from rgma.log.interface import create_gap_error
from rgma.log.lineage import Lineage
from rgma.log.trimming import TrimGuard


@dataclass
class _Segment:
    path: Path
    first: int
    # The total size in bytes of the earlier segments, including those trimmed since the log was opened.
    start: int
    size: int
    # The offset of each record, followed by the end offset of the last. Loaded lazily.
    offsets: array[int] | None = None
    # Set before its file is unlinked, to distinguish a trim from a lost file.
    is_trimmed: bool = False


class SegmentLog:
    """A `Log` on the local disk."""

    def __init__(self, directory: Path, segment_bytes: int, owner: str = "the servlet", min_end: int = 0) -> None:
        """Open or create the log in `directory`. `owner` names it in error messages.

        Records before `min_end` are known to have been synced. If one is missing or corrupt, `LogCorruptionError` is
        raised and no file is modified.
        """
        self._owner = owner
        self._directory = directory
        self._segment_bytes = segment_bytes
        self._sync_lock = threading.Lock()  # Acquired before _lock. Held during a sync, while appends continue.
        self._trim_guard = TrimGuard()
        self._lock = threading.RLock()  # Guards everything below.
        self._segments: list[_Segment] = []
        self._descriptor = -1
        # Whether the newest segment may contain bytes after its last record.
        self._has_trailing_bytes = False
        self.end = 0
        self._recover_segments(min_end)
        self.synced = self.end

    @property
    def id(self) -> int:
        return self.lineage.log_id

    @property
    def first(self) -> int:
        return self._segments[0].first

    @property
    def size(self) -> int:
        oldest, newest = self._segments[0], self._segments[-1]  # No lock, which a large append holds for long.
        return newest.start + newest.size - oldest.start

    @property
    def is_sync_slow(self) -> bool:
        return False

    def append(self, payload: bytes, expected_number: int) -> None:
        self.extend([payload], expected_number)

    def extend(self, payloads: Sequence[bytes], expected_number: int) -> None:
        with self._lock:
            self._check_number(expected_number)
            segment, epoch, synced = self._segments[-1], self.lineage.epochs[-1].id, self.synced
            buffers, ends, offset = [], [], segment.size
            for number, payload in enumerate(payloads, expected_number):
                buffers += format.encode_record(offset, number, epoch, synced, payload)
                offset += len(payload) + format.RECORD_OVERHEAD
                ends.append(offset)
            try:
                if self._has_trailing_bytes:
                    self._truncate_trailing_bytes()
                self._has_trailing_bytes = True
                # A single record may be large, so it is not copied.
                self._write_records(buffers if len(payloads) == 1 else [b"".join(buffers)], segment.size)
                self._has_trailing_bytes = False
            except OSError as error:
                raise self._handle_write_error(error) from error
            segment.size = offset
            self._get_offsets(segment).extend(ends)
            self.end += len(payloads)

    def try_commit(self, payload: bytes, expected_number: int) -> bool:
        return False

    def sync(self) -> None:
        """Make all records durable. On failure, discard the unsynced records and raise `TemporaryError`."""
        with self._sync_lock:
            self._sync_through(self.end)
            if self._segments[-1].size >= self._segment_bytes:
                # The records are already durable. A failure here is reported by the next append or sync.
                with contextlib.suppress(TemporaryError):
                    self._roll_segment()

    def start_sync(self) -> Callable[[], None]:
        return self.sync

    def roll(self) -> None:
        with self._sync_lock:
            self._roll_segment()

    def read(self, start: int, max_bytes: int, stop: int | None = None) -> list[Record]:
        with self._lock:
            stop = self.synced if stop is None else min(stop, self.synced)
            if start >= stop:
                return []
            segment = self._find_segment(start)
        try:
            with open(segment.path, "rb", buffering=0) as file:
                offsets = self._get_offsets(segment)
                start_index = start - segment.first
                if start_index >= len(offsets) - 1:
                    raise LogCorruptionError.from_location(segment.path, offsets[-1], f"record {start} cannot be found")
                stop_index = min(stop - segment.first, len(offsets) - 1)
                stop_index = bisect_left(offsets, offsets[start_index] + max_bytes, start_index + 1, stop_index)
                data = os.pread(file.fileno(), offsets[stop_index] - offsets[start_index], offsets[start_index])
        except FileNotFoundError:
            if segment.is_trimmed:
                raise create_gap_error(start) from None
            raise LogCorruptionError.from_location(segment.path, 0, "the segment is missing") from None
        records: list[Record] = []
        for number, offset in enumerate(offsets[start_index:stop_index], start):
            if decoded := format.decode_record(data, offset - offsets[start_index], number):
                if records and decoded[0].epoch != records[0].epoch:
                    break
                records.append(decoded[0])
            elif records:
                break  # The records before the corruption are valid.
            else:
                raise LogCorruptionError.from_location(segment.path, offset, f"record {number} fails its checksum")
        return records

    def get_boundaries(self) -> list[tuple[int, int]]:
        with self._lock:
            total = self._segments[-1].start + self._segments[-1].size
            return [(segment.first, total - segment.start) for segment in self._segments]

    def trim(self, keep_from: int) -> None:
        def remove_segments() -> None:
            while len(self._segments) > 1 and self._segments[1].first <= keep_from:
                # One at a time and oldest first, so that neither a crash nor a failure leaves a gap.
                self._segments[0].is_trimmed = True
                self._segments[0].path.unlink(missing_ok=True)
                files.sync_path(self._directory)
                with self._lock:
                    del self._segments[0]

        self._trim_guard.run_unless_suspended(remove_segments)

    def suspend_trimming(self) -> contextlib.AbstractContextManager[None]:
        return self._trim_guard.suspend_trimming()

    def get_synced_sizes(self) -> dict[Path, int]:
        """Return the synced size in bytes of each of the log's files. Those bytes never change."""
        with self._lock:
            newest = self._segments[-1]
            sizes = {segment.path: segment.size for segment in self._segments}
            sizes[newest.path] = self._get_offsets(newest)[self.synced - newest.first]
        return sizes | {(path := self._directory / lineage.FILE_NAME): path.stat().st_size}

    def close(self) -> None:
        with self._sync_lock, self._lock:
            if self._descriptor >= 0:
                os.close(self._descriptor)
                self._descriptor = -1

    def _check_number(self, expected_number: int) -> None:
        if expected_number != self.end:
            raise TemporaryError(ErrorCode.DISK_ERROR, "a preceding write to the log failed")

    def _write_records(self, buffers: list[bytes], offset: int) -> None:
        files.write_buffers(self._descriptor, buffers, offset)

    def _sync_file(self) -> None:
        files.sync_file(self._descriptor)

    def _sync_through(self, end: int) -> None:
        if end == self.synced:
            return
        try:
            self._sync_file()
        except OSError as error:
            with self._lock:
                raise self._discard_unsynced(error) from error
        self.synced = end

    def _discard_unsynced(self, error: OSError) -> TemporaryError:
        # The kernel reports a failed page write once and then marks the page clean, so a second sync proves nothing.
        segment = self._segments[-1]
        offsets = self._get_offsets(segment)
        del offsets[self.synced - segment.first + 1 :]
        segment.size, self.end, self._has_trailing_bytes = offsets[-1], self.synced, True
        return self._handle_write_error(error)

    def _handle_write_error(self, error: OSError) -> TemporaryError:
        with contextlib.suppress(OSError):
            self._truncate_trailing_bytes()
        return self._create_write_error(error)

    def _create_write_error(self, error: OSError) -> TemporaryError:
        return TemporaryError(ErrorCode.DISK_ERROR, f"{self._owner} cannot write its log: {error.strerror}")

    def _truncate_trailing_bytes(self) -> None:
        if self._has_trailing_bytes:
            os.ftruncate(self._descriptor, self._segments[-1].size)
            self._has_trailing_bytes = False

    def _roll_segment(self) -> None:
        with self._lock:
            if self.end == self._segments[-1].first:
                return
            try:
                self._truncate_trailing_bytes()
                self._sync_file()
            except OSError as error:
                raise self._discard_unsynced(error) from error
            self.synced = self.end
            try:
                self._start_segment()
            except OSError as error:
                raise self._handle_write_error(error) from error

    def _start_segment(self) -> None:
        path = format.get_segment_path(self._directory, self.end)
        try:
            files.write_atomically(path, format.encode_segment_header(SegmentHeader(self.id, self.end)))
            descriptor = os.open(path, os.O_WRONLY)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = descriptor
        self._add_segment(path, SEGMENT_HEADER_SIZE).offsets = array("q", [SEGMENT_HEADER_SIZE])

    def _add_segment(self, path: Path, size: int) -> _Segment:
        start = self._segments[-1].start + self._segments[-1].size if self._segments else 0
        self._segments.append(_Segment(path, int(path.stem), start, size))
        return self._segments[-1]

    def _recover_segments(self, min_end: int) -> None:
        paths, empty_paths = format.list_segment_paths(self._directory)
        if not paths and min_end:
            raise LogCorruptionError.from_location(self._directory, 0, "every segment is missing")
        if not paths:
            files.create_directory(self._directory)
            self.lineage = Lineage.create()
            self.lineage.save(self._directory)
            self._start_segment()
            return
        for path in paths:
            segment = self._add_segment(path, path.stat().st_size)
        data = segment.path.read_bytes()
        self.end = format.decode_segment_header(segment.path, data).first
        self.lineage = Lineage.load(self._directory)
        segment.offsets = offsets = array("q", [SEGMENT_HEADER_SIZE])
        while decoded := format.decode_record(data, offsets[-1], self.end):
            offsets.append(offsets[-1] + decoded[1])
            self.end += 1
        segment.size = offsets[-1]
        # A roll syncs all earlier records, so its segment's name proves that they were synced. So does an epoch.
        was_synced = max([self.lineage.epochs[-1].first, *(int(path.stem) for path in empty_paths)]) > self.end
        if was_synced or (segment.size < len(data) and not format.is_torn(data, segment.size, self.end)):
            raise LogCorruptionError.from_location(segment.path, segment.size, f"record {self.end} fails its checksum")
        if self.end < min_end:
            raise LogCorruptionError.from_location(
                segment.path, segment.size, f"records {self.end} to {min_end - 1} are missing"
            )
        for path in [*empty_paths, *self._directory.glob("*.draft")]:
            path.unlink()
        self._descriptor = os.open(segment.path, os.O_WRONLY)
        os.ftruncate(self._descriptor, segment.size)
        # A killed process may leave records only in the page cache, and they are about to be served. If their sync had
        # failed, the kernel has marked the pages clean, so they are written again.
        if len(offsets) > 1 and (last_header := format.decode_header(data, offsets[-2])):
            unsynced_offset = offsets[max(last_header.synced - segment.first, 0)]
            with open(self._descriptor, "wb", closefd=False) as file:
                file.seek(unsynced_offset)
                file.write(data[unsynced_offset : segment.size])
        files.sync_file(self._descriptor)
        files.sync_path(self._directory)

    def _find_segment(self, number: int) -> _Segment:
        if number < self.first:
            raise create_gap_error(number)
        return self._segments[bisect_right(self._segments, number, key=lambda segment: segment.first) - 1]

    def _get_offsets(self, segment: _Segment) -> array[int]:
        if segment.offsets is None:
            offsets = array("q", [SEGMENT_HEADER_SIZE])
            with open(segment.path, "rb") as file:
                format.decode_segment_header(segment.path, file.read(SEGMENT_HEADER_SIZE))
                while head := format.decode_header(file.read(format.HEADER_SIZE)):
                    offsets.append(file.seek(offsets[-1] + head.size))
            segment.offsets = offsets
        return segment.offsets
