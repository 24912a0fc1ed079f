"""The time by which data is removed for good. It follows a step of the wall clock only once that has lasted an hour."""

import threading
from contextlib import suppress
from pathlib import Path

from rgma import files
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.common.file_replicator import FileReplicator

# A step up to this size is followed at once. It includes the downtime of an ordinary restart.
_MAX_STEP_MICROS = to_microseconds(600)
_CONFIRMATION_MICROS = to_microseconds(3600)
_SAVE_INTERVAL_MICROS = to_microseconds(240)


class RetentionClock:
    """The last trusted time is saved in the file `path`, because a start cannot tell a step from downtime."""

    def __init__(self, path: Path, clock: Clock, file_replicator: FileReplicator) -> None:
        self._path = path
        self._clock = clock
        self._file_replicator = file_replicator
        self._lock = threading.Lock()
        self._saved_time: int | None = None
        with suppress(FileNotFoundError, ValueError):
            self._saved_time = int(path.read_text())
        uptime = to_microseconds(clock.monotonic())
        # The wall-clock time minus the monotonic time: the trusted one, and a greater one with when it was first seen.
        self._offset = (self._saved_time or clock.now()) - uptime
        self._candidate = self._offset, uptime

    def now(self) -> int:
        """Return a time in epoch microseconds that is never after the wall clock's."""
        with self._lock:
            uptime, now = to_microseconds(self._clock.monotonic()), self._clock.now()
            offset = now - uptime
            if abs(offset - self._candidate[0]) > _MAX_STEP_MICROS:
                self._candidate = offset, uptime
            if offset - self._offset <= _MAX_STEP_MICROS or uptime - self._candidate[1] >= _CONFIRMATION_MICROS:
                self._offset = offset
            return uptime + self._offset

    def save_if_due(self) -> None:
        now = self.now()
        if self._saved_time is None or abs(now - self._saved_time) >= _SAVE_INTERVAL_MICROS:
            files.write_atomically(self._path, b"%d\n" % now)
            self._file_replicator.replicate(self._path)
            self._saved_time = now
