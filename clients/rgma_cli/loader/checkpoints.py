"""Load checkpoints in the user's state directory, which make a repeated load idempotent."""

import os
import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from rgma import PermanentError, files
from rgma.error_codes import ErrorCode

# Equal to the servlet's retention of idempotency keys.
_CHECKPOINT_TTL_SECONDS = 7 * 86400


def get_state_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "rgma")


def _is_recent(path: Path) -> bool:
    return path.exists() and time.time() - path.stat().st_mtime < _CHECKPOINT_TTL_SECONDS


class LoadCheckpoint:
    """The checkpoint of an incomplete load. Its file contains the random prefix of the load's idempotency keys."""

    def __init__(self, load_id: str) -> None:
        self._path = get_state_directory() / f"load-{load_id}"
        self.key, self.is_resumed, self.is_saved = secrets.token_hex(16), False, False
        with suppress(OSError):
            if _is_recent(self._path):
                self.key, self.is_resumed = self._path.read_text(), True
            else:
                files.create_directory(self._path.parent)
                files.write_atomically(self._path, self.key.encode())
            self.is_saved = True

    def delete(self) -> None:
        with suppress(OSError):
            self._path.unlink()


class CompletedLoadMarker:
    """Records a completed load in which every row has a timestamp.

    Rows without timestamps need no marker: loading them again publishes new measurements.
    """

    def __init__(self, load_id: str) -> None:
        self._path = get_state_directory() / "loaded" / load_id

    def reject_duplicate(self) -> None:
        """Raise `PermanentError` (`bad_file`) if this load completed within the checkpoint TTL."""
        with suppress(OSError):
            if _is_recent(self._path):
                load_time = datetime.fromtimestamp(self._path.stat().st_mtime, UTC)
                reason = (
                    f"these rows, with these timestamps, were loaded at {load_time:%F %T}Z; --again stores them again"
                )
                raise PermanentError(ErrorCode.BAD_FILE, reason)

    def save(self) -> None:
        """Create the marker file, and delete expired markers."""
        with suppress(OSError):
            files.create_directory(self._path.parent)
            self._path.touch(0o600)
            for marker_path in self._path.parent.iterdir():
                if not _is_recent(marker_path):
                    marker_path.unlink()
