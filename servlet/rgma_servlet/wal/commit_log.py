"""The commit log: one preallocated file whose sync makes small writes to any number of table logs durable."""

import errno
import os
import secrets
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from rgma import files
from rgma.log import LogCorruptionError
from rgma.log.format import SECTOR_BYTES
from rgma_servlet.wal import commit_format, commit_recovery
from rgma_servlet.wal.commit_format import SegmentWrite

# A new file is preallocated with four times the bytes that its predecessor used, within these limits.
_MIN_FILE_BYTES = 64 << 10
_MAX_FILE_BYTES = 8 << 20
# Linux caches a large write in large folios, in which every later write and sync is slower.
_ZERO_CHUNK = bytes(16 << 10)
_INTERRUPTED_ERROR = OSError(errno.EINTR, "the commit was interrupted")


class Flushable(Protocol):
    def flush(self) -> None:
        """Make the committed writes durable in the table's own file. Raises `OSError`."""


class Commit(msgspec.Struct):
    log: Flushable
    writes: list[SegmentWrite]
    is_done: bool = False
    error: OSError | None = None


@dataclass(slots=True)
class _File:
    generation: int
    path: Path
    descriptor: int
    salt: int
    # The preallocated size. The file grows beyond it, with slower syncs, so no commit waits for a checkpoint.
    capacity: int
    end: int = SECTOR_BYTES
    is_checkpoint_requested: bool = False


class CommitLog:
    """Thread-safe. It has one file, which the first commit creates, and a second during a checkpoint."""

    def __init__(self, directory: Path) -> None:
        """Replay and remove any commit log in `directory`. Raises `LogCorruptionError`, with no file modified."""
        scan = commit_recovery.scan_commit_log(directory)
        for corruption in scan.corruptions:
            raise LogCorruptionError.from_location(corruption.path, corruption.offset, corruption.detail)
        commit_recovery.replay_writes(scan.redo)
        commit_recovery.remove_files([*scan.paths, *directory.glob("*.draft")])
        self._directory = directory
        # Set when a checkpoint is due.
        self.wakeup_event = threading.Event()
        self._queue: deque[Commit] = deque()
        self._checkpoint_lock = threading.Lock()  # Acquired before _lock. Guards the next two attributes.
        # The previous file, and the logs that must be flushed before it is removed.
        self._retired_paths: list[Path] = []
        self._retired_logs: set[Flushable] = set()
        self._lock = threading.Lock()  # Guards everything below. The thread that holds it syncs for the whole queue.
        self._file: _File | None = None
        self._dirty_logs: set[Flushable] = set()
        self._has_failed_frame = False

    def commit_write(self, log: Flushable, write: SegmentWrite) -> None:
        """Write and sync `write` alone. Raises `OSError`."""
        with self._lock:
            self._dirty_logs.add(log)
            self._write_frame([write])

    def enqueue_commit(self, log: Flushable, writes: list[SegmentWrite]) -> Commit:
        self._queue.append(commit := Commit(log, writes))
        return commit

    def wait_for_commit(self, commit: Commit) -> None:
        """Write and sync all enqueued commits, unless another thread has covered `commit`. Sets `commit.error`."""
        if commit.is_done:
            return
        with self._lock:
            if commit.is_done:
                return
            commits, writes = [], []
            while self._queue:
                commits.append(queued := self._queue.popleft())
                writes += queued.writes
            error: OSError | None = _INTERRUPTED_ERROR
            try:
                self._write_frame(writes)
                error = None
            except OSError as write_error:
                error = write_error
            finally:
                for queued in commits:
                    self._dirty_logs.add(queued.log)
                    queued.error, queued.is_done = error, True

    def erase_failed_frame(self) -> None:
        """Call before reusing the offsets of a failed commit, whose frame may be on disk and would be replayed."""
        if self._has_failed_frame:
            with self._lock:
                self._erase_failed_frame()

    def run_checkpoint(self) -> None:
        """Start a new file, flush the logs that the old one covers, and remove it. Commits continue meanwhile."""
        with self._checkpoint_lock:
            try:
                self._remove_retired_file()  # Left by a failed checkpoint.
                if self._file and self._file.end > SECTOR_BYTES:
                    self._replace_file(self._create_file(4 * self._file.end))
                    self._remove_retired_file()
            except OSError:
                self.wakeup_event.set()
                raise

    def forget_log(self, log: Flushable) -> None:
        """Exclude the log of a dropped table from checkpoints."""
        with self._checkpoint_lock, self._lock:
            self._retired_logs.discard(log)
            self._dirty_logs.discard(log)

    def close(self) -> None:
        """Flush all logs and remove the files. After a disk error, they remain for the next start to replay."""
        with self._checkpoint_lock, suppress(OSError):
            self._replace_file(None)
            self._remove_retired_file()

    def _write_frame(self, writes: list[SegmentWrite]) -> None:
        file = self._file = self._file or self._create_file(_MIN_FILE_BYTES)
        if self._has_failed_frame:
            self._erase_failed_frame()
        frame = commit_format.encode_frame(file.salt, writes)
        try:
            files.write_buffers(file.descriptor, [frame], file.end)
            files.sync_file(file.descriptor)
        except OSError:
            self._has_failed_frame = True
            with suppress(OSError):
                self._erase_failed_frame()
            raise
        file.end += len(frame)
        if 4 * file.end > 3 * file.capacity and not file.is_checkpoint_requested:
            file.is_checkpoint_requested = True
            self.wakeup_event.set()

    def _erase_failed_frame(self) -> None:
        if self._file and self._has_failed_frame:
            # Unlike a write of zeros, a truncation cannot be torn. The next checkpoint restores the preallocation.
            os.ftruncate(self._file.descriptor, self._file.end)
            files.sync_file(self._file.descriptor)
            self._file.capacity, self._has_failed_frame = self._file.end, False

    def _create_file(self, size: int) -> _File:
        generation = self._file.generation + 1 if self._file else 0
        path = commit_recovery.get_commit_log_path(self._directory, generation)
        salt, capacity = secrets.randbits(64), min(max(size, _MIN_FILE_BYTES), _MAX_FILE_BYTES)
        files.write_atomically(path, commit_format.encode_file_header(salt))
        descriptor = os.open(path, os.O_WRONLY)
        try:
            # Zeros are written, because the first write to a block from fallocate would still need a metadata sync.
            for offset in range(SECTOR_BYTES, capacity, len(_ZERO_CHUNK)):
                files.write_buffers(descriptor, [_ZERO_CHUNK], offset)
            files.sync_file(descriptor)
        except OSError:
            os.close(descriptor)
            path.unlink()
            raise
        return _File(generation, path, descriptor, salt, capacity)

    def _replace_file(self, new_file: _File | None) -> None:
        with self._lock:
            unused_file = new_file
            try:
                self._erase_failed_frame()  # Only the newest file may end with a torn frame.
                unused_file, self._file = self._file, new_file
            finally:
                if unused_file:
                    os.close(unused_file.descriptor)
            self._retired_paths += [unused_file.path] if unused_file else []
            self._retired_logs |= self._dirty_logs
            self._dirty_logs.clear()

    def _remove_retired_file(self) -> None:
        for log in list(self._retired_logs):
            log.flush()
            self._retired_logs.remove(log)
        commit_recovery.remove_files(self._retired_paths)
        self._retired_paths = []
