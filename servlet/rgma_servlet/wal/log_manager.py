"""Opens, lists, removes and captures a servlet's logs by name: the journal, and one log for each table."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.log import CORRUPTION_ADVICE, Log, SegmentLog
from rgma_servlet.wal.commit_log import CommitLog
from rgma_servlet.wal.file_logs import CommittedLog, VerifiedLog

JOURNAL_LOG_NAME, TABLE_LOGS_DIRECTORY = "journal", "logs"
_CHUNK_BYTES = 1 << 20


def get_table_log_name(table_id: int) -> str:
    return f"{TABLE_LOGS_DIRECTORY}/{table_id}"


class CapturedFile(NamedTuple):
    """A file's path relative to the data directory, and its content. The file need not exist on disk."""

    name: Path
    chunks: Iterator[bytes]


class LogManager(Protocol):
    """The logs of one storage backend. A name is `JOURNAL_LOG_NAME` or comes from `get_table_log_name`."""

    def open(self, name: str, *, min_end: int = 0) -> Log:
        """Open the log `name`, and create it if necessary. Recovery discards no record before `min_end`."""

    def list_names(self) -> set[str]: ...

    def has_log(self, name: str) -> bool: ...

    def remove_log(self, name: str) -> None: ...

    def capture_files(self, name: str, exit_stack: ExitStack) -> list[CapturedFile]:
        """Return an open log's durable records as the files of a `SegmentLog`.

        They are readable until `exit_stack` closes.
        """


class FileLogManager:
    """Stores each log in a subdirectory of `directory`. A new segment starts after `segment_size` bytes."""

    def __init__(self, directory: Path, segment_size: int) -> None:
        """Replay the commit log, if a crash has left one. Raises `LogCorruptionError` if it is corrupt."""
        self.commit_log = CommitLog(directory / TABLE_LOGS_DIRECTORY)
        self._directory = directory
        self._segment_size = segment_size
        self._open_logs: dict[str, VerifiedLog] = {}

    def open(self, name: str, *, min_end: int = 0) -> SegmentLog:
        arguments = self._directory / name, self._segment_size, min_end
        is_journal = name == JOURNAL_LOG_NAME
        self._open_logs[name] = VerifiedLog(*arguments) if is_journal else CommittedLog(*arguments, self.commit_log)
        return self._open_logs[name]

    def list_names(self) -> set[str]:
        paths = (*self._directory.glob(JOURNAL_LOG_NAME), *self._directory.glob(f"{TABLE_LOGS_DIRECTORY}/[0-9]*"))
        return {str(path.relative_to(self._directory)) for path in paths}

    def has_log(self, name: str) -> bool:
        return (self._directory / name).exists()

    def remove_log(self, name: str) -> None:
        if isinstance(log := self._open_logs.pop(name, None), CommittedLog):
            self.commit_log.forget_log(log)
        shutil.rmtree(self._directory / name)

    def capture_files(self, name: str, exit_stack: ExitStack) -> list[CapturedFile]:
        """Keep the files open in `exit_stack`, so that they stay readable after a trim or a DROP TABLE."""
        if (log := self._open_logs.get(name)) and not log.corruption_marker.exists():
            sizes = log.get_synced_sizes()
        else:  # A quarantined log is copied unchanged, for a repair after the restore.
            sizes = {path: path.stat().st_size for path in (self._directory / name).glob("*")}
        captured_files = []
        for path, size in sizes.items():
            file = exit_stack.enter_context(path.open("rb"))
            captured_files.append(CapturedFile(path.relative_to(self._directory), _read_chunks(file, size)))
        return captured_files


def _read_chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    remaining_bytes = size
    with file:
        while remaining_bytes and (chunk := file.read(min(remaining_bytes, _CHUNK_BYTES))):
            remaining_bytes -= len(chunk)
            yield chunk
    if remaining_bytes:
        reason = f"{file.name} is truncated: it has {size - remaining_bytes:,} of {size:,} bytes; {CORRUPTION_ADVICE}"
        raise PermanentError(ErrorCode.LOG_DAMAGED, reason)
