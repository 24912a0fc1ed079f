"""A servlet's logs on the local disk: the journal, and table logs, which sync through the commit log."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from rgma import files
from rgma.errors import TemporaryError
from rgma.log import LogCorruptionError, Record, SegmentLog, repair
from rgma.log.format import RECORD_OVERHEAD, SegmentHeader, encode_record
from rgma_servlet.wal.commit_format import SegmentWrite
from rgma_servlet.wal.commit_log import Commit, CommitLog
from rgma_servlet.wal.drafts import SegmentDraft

# Above either limit, a sync of the table's own file is cheaper than writing the records twice.
_MAX_SMALL_RECORD_BYTES = 32 << 10
_MAX_COMMIT_BYTES = 1 << 20
# A larger record, or one that fills half a segment, is written as a draft.
_MAX_INLINE_RECORD_BYTES = 8 << 20
# In a log's directory, from a read that found corruption until a verification of the whole log succeeds.
_CORRUPTION_MARKER = "corrupt"


class VerifiedLog(SegmentLog):
    """Opening reads only the newest segment, so corruption found by a later read is recorded for the next start."""

    def __init__(self, directory: Path, segment_size: int, min_end: int) -> None:
        self.corruption_marker = directory / _CORRUPTION_MARKER
        if self.corruption_marker.exists():
            for corruption in repair.scan_log(directory).corruptions:
                raise LogCorruptionError.from_location(corruption.path, corruption.offset, corruption.detail)
            self.corruption_marker.unlink()
        super().__init__(directory, segment_size, min_end=min_end)

    def read(self, start: int, max_bytes: int, stop: int | None = None) -> list[Record]:
        try:
            return super().read(start, max_bytes, stop)
        except LogCorruptionError:
            with suppress(OSError):  # Without the marker, the next read of that record finds the corruption again.
                files.write_atomically(self.corruption_marker, b"")
            raise


class CommittedLog(VerifiedLog):
    """A table's log. `start_sync` copies small records to the commit log, and leaves this log's file to `flush`."""

    def __init__(self, directory: Path, segment_size: int, min_end: int, commit_log: CommitLog) -> None:
        super().__init__(directory, segment_size, min_end)
        self._table_id = int(directory.name)
        self._commit_log = commit_log
        # Within this distance of the segment's end, the next small records may cause a roll.
        self._roll_margin_bytes = segment_size // 512 + RECORD_OVERHEAD
        # The offset and buffers of each write since the file's last sync, from which a failed sync is repeated.
        self._unflushed: list[tuple[int, list[bytes]]] = []
        # The same for the writes that may not be durable anywhere.
        self._uncommitted: list[tuple[int, list[bytes]]] = []
        # They differ from a failure until the next sync of the file. The commit log cannot be used meanwhile, since
        # its replay would not repeat the truncation of discarded records.
        self._failure_count = self._flushed_failure_count = 0
        # From the renaming of a draft until the next sync of the file.
        self._is_directory_unsynced = False

    @property
    def is_sync_slow(self) -> bool:
        return self._needs_file_sync(self._roll_margin_bytes)

    def try_commit(self, payload: bytes, expected_number: int) -> bool:
        with self._lock:
            segment = self._segments[-1]
            offset = segment.size
            if (
                not expected_number == self.end == self.synced
                or len(payload) > _MAX_SMALL_RECORD_BYTES
                or offset + len(payload) + self._roll_margin_bytes >= self._segment_bytes
                or self._failure_count != self._flushed_failure_count
                or self._has_trailing_bytes
            ):
                return False
            lineage = self.lineage
            data = b"".join(encode_record(offset, expected_number, lineage.epochs[-1].id, expected_number, payload))
            self._has_trailing_bytes = True
            try:
                files.write_buffers(self._descriptor, buffers := [data], offset)
                self._unflushed.append((offset, buffers))
                write = SegmentWrite(self._table_id, lineage.log_id, segment.first, offset, data)
                self._commit_log.commit_write(self, write)
            except OSError as error:
                raise self._handle_write_error(error) from error
            self._has_trailing_bytes = False
            segment.size = end_offset = offset + len(data)
            self._get_offsets(segment).append(end_offset)
            self.end = self.synced = expected_number + 1
        return True

    def write_draft(self, prefix_size: int, body: bytes | memoryview) -> SegmentDraft | None:
        """Write the end of a payload for `append_draft`, without any lock. Return None if `extend` is better for it."""
        if len(body) <= min(max(self._segment_bytes // 2, _MAX_SMALL_RECORD_BYTES), _MAX_INLINE_RECORD_BYTES):
            return None
        try:
            return SegmentDraft(self._directory, prefix_size, body)
        except OSError as error:
            raise self._create_write_error(error) from error

    def append_draft(self, draft: SegmentDraft, prefix: bytes, expected_number: int) -> None:
        """As `append`, for the payload that starts with `prefix`. It rolls, so no sync may have been started."""
        with self._sync_lock, self._lock:
            self._check_number(expected_number)
            self._roll_segment()  # The draft replaces an empty segment, so a crash leaves a valid log either way.
            segment = self._segments[-1]
            try:
                self._commit_log.erase_failed_frame()
                size = draft.complete(SegmentHeader(self.id, self.end), self.lineage.epochs[-1].id, prefix)
                descriptor = draft.replace_file(segment.path)
            except OSError as error:
                raise self._create_write_error(error) from error
            self._is_directory_unsynced, self._has_trailing_bytes = True, False
            os.close(self._descriptor)
            self._descriptor, segment.size = descriptor, size
            self._get_offsets(segment).append(size)
            self.end += 1

    def start_sync(self) -> Callable[[], None]:
        with self._lock:
            if self.end == self.synced or self._needs_file_sync(margin_bytes=0):
                return self.sync
            table_id, log_id, segment = self._table_id, self.lineage.log_id, self._segments[-1].first
            writes = [
                SegmentWrite(table_id, log_id, segment, offset, b"".join(buffers))
                for offset, buffers in self._uncommitted
            ]
            self._uncommitted = []
            return partial(self._finish_commit, self._commit_log.enqueue_commit(self, writes), self.end)

    def flush(self) -> None:
        """Sync the file for a checkpoint, while appends and commits continue. Raises `OSError`."""
        with self._sync_lock:
            if self._unflushed:
                self._sync_file()

    def close(self) -> None:
        with suppress(OSError):  # The commit log is then retained.
            self.flush()
        super().close()

    def _needs_file_sync(self, margin_bytes: int) -> bool:
        size, uncommitted = self._segments[-1].size, self._uncommitted[:1]  # A copy, since no lock may be held.
        uncommitted_bytes = size - uncommitted[0][0] if uncommitted else 0
        return (
            uncommitted_bytes > _MAX_SMALL_RECORD_BYTES * (self.end - self.synced)
            or uncommitted_bytes > _MAX_COMMIT_BYTES
            or size + margin_bytes >= self._segment_bytes
            or self._failure_count != self._flushed_failure_count
            or self._is_directory_unsynced
        )

    def _finish_commit(self, commit: Commit, end: int) -> None:
        self._commit_log.wait_for_commit(commit)
        if commit.error:
            with self._lock:
                raise self._discard_unsynced(commit.error) from commit.error
        self.synced = end

    def _write_records(self, buffers: list[bytes], offset: int) -> None:
        if self._failure_count != self._flushed_failure_count:
            self._commit_log.erase_failed_frame()
        files.write_buffers(self._descriptor, buffers, offset)
        self._unflushed.append(write := (offset, buffers))
        self._uncommitted.append(write)

    def _sync_file(self) -> None:
        with self._lock:
            failure_count, writes = self._failure_count, self._unflushed.copy()
            if failure_count != self._flushed_failure_count:
                self._truncate_trailing_bytes()
                # A failed sync marks the pages clean, so the next would not write them.
                for offset, buffers in writes:
                    files.write_buffers(self._descriptor, buffers, offset)
        try:
            super()._sync_file()
            if self._is_directory_unsynced:
                files.sync_path(self._directory)
                self._is_directory_unsynced = False
        except OSError:
            with self._lock:
                self._failure_count += 1
            raise
        with self._lock:
            # After a concurrent failure, the list may have other writes, which the next sync covers.
            if failure_count == self._failure_count:
                del self._unflushed[: len(writes)]
                self._flushed_failure_count = failure_count

    def _sync_through(self, end: int) -> None:
        super()._sync_through(end)
        with self._lock:
            segment = self._segments[-1]
            synced_size = self._get_offsets(segment)[end - segment.first]
            self._uncommitted = [write for write in self._uncommitted if write[0] >= synced_size]

    def _start_segment(self) -> None:
        self._uncommitted = []  # A roll has synced them.
        super()._start_segment()

    def _handle_write_error(self, error: OSError) -> TemporaryError:
        self._failure_count += 1
        for writes in (self._unflushed, self._uncommitted):
            while writes and writes[-1][0] >= self._segments[-1].size:
                writes.pop()
        return super()._handle_write_error(error)
