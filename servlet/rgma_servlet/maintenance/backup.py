"""Streams an online backup of a running servlet."""

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path

from rgma.codec import wire
from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.common.clock import Clock
from rgma_servlet.maintenance import backup_format, paths
from rgma_servlet.maintenance.snapshot import SnapshotSource, capture_file
from rgma_servlet.wal.log_manager import CapturedFile

# Each backup occupies a thread, and prevents the removal of the files that it has captured.
_MAX_CONCURRENT_BACKUPS = 2
_KEEPALIVE_INTERVAL_SECONDS = 1.0


class BackupService:
    """Streams backups of the data directory while the servlet keeps serving."""

    def __init__(self, directory: Path, snapshot_source: SnapshotSource, clock: Clock) -> None:
        self._directory = directory
        self._snapshot_source = snapshot_source
        self._clock = clock
        self._backup_slots = threading.Semaphore(_MAX_CONCURRENT_BACKUPS)
        shutil.rmtree(directory / paths.SCRATCH, ignore_errors=True)

    def stream_backup(self) -> Generator[bytes]:
        """Yield the backup's bytes. An empty chunk is a keep-alive.

        Raises `TemporaryError` (`busy`) at the limit of concurrent backups.
        """
        if not self._backup_slots.acquire(blocking=False):
            raise TemporaryError(ErrorCode.BUSY, f"limit of {_MAX_CONCURRENT_BACKUPS} concurrent backups reached")
        with ExitStack() as resources:
            resources.callback(self._backup_slots.release)
            scratch_root = self._directory / paths.SCRATCH
            scratch_root.mkdir(mode=0o700, exist_ok=True)
            scratch_directory = Path(resources.enter_context(tempfile.TemporaryDirectory(dir=scratch_root)))
            start_time = wire.from_micros(self._clock.now())
            yield from _generate_keepalives(self._snapshot_source.flush_tables())
            members = self._snapshot_source.capture_snapshot(self._directory, scratch_directory, resources)
            scratch_files = filter(Path.is_file, scratch_directory.rglob("*"))
            members += [capture_file(scratch_directory, path, resources) for path in scratch_files]
            encoder = backup_format.BackupEncoder()
            yield encoder.encode_header({"began": start_time.isoformat()})
            for member in members:
                yield from _encode_member(encoder, member)
            yield encoder.encode_block(backup_format.END)


def _generate_keepalives(steps: Iterator[None]) -> Iterator[bytes]:
    next_time = time.monotonic() + _KEEPALIVE_INTERVAL_SECONDS
    for _ in steps:
        if time.monotonic() > next_time:
            next_time = time.monotonic() + _KEEPALIVE_INTERVAL_SECONDS
            yield b""


def _encode_member(encoder: backup_format.BackupEncoder, member: CapturedFile) -> Iterator[bytes]:
    yield encoder.encode_block(backup_format.FILE, os.fsencode(member.name))
    for chunk in member.chunks:
        for offset in range(0, len(chunk), backup_format.MAX_PAYLOAD_BYTES):
            yield encoder.encode_block(backup_format.DATA, chunk[offset : offset + backup_format.MAX_PAYLOAD_BYTES])
