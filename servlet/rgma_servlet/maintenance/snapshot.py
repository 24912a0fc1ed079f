"""Captures a crash-consistent snapshot of a running servlet's data directory.

State that derives from a log is captured before that log, and no log is trimmed in between, so each reader's position
lies within its log and the reader catches up at the next start.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from xxhash import xxh3_64

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma.log import CORRUPTION_ADVICE
from rgma_servlet.maintenance import backup_format, paths
from rgma_servlet.maintenance.manifest_copy import write_manifest
from rgma_servlet.republishers.supervisor import RepublisherSupervisor
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store.applier import Applier
from rgma_servlet.store.relations import Segment
from rgma_servlet.store.segment_files import SegmentFiles
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.deduplication import DeduplicationIndex, copy_sqlite
from rgma_servlet.wal.log_manager import JOURNAL_LOG_NAME, CapturedFile, LogManager, get_table_log_name
from rgma_servlet.wal.quarantine import QuarantineError

_SEPARATELY_CAPTURED_PATHS = (paths.DEDUPLICATION_INDEX, paths.JOURNAL, paths.LOGS)


class SnapshotSource:
    """Captures the store, the logs and the other durable files. It blocks only schema changes and watches."""

    def __init__(
        self,
        schema: SchemaManager,
        store: Store,
        tracker: SessionTracker,
        log_manager: LogManager,
        deduplication_index: DeduplicationIndex,
        supervisor: RepublisherSupervisor,
        applier: Applier,
    ) -> None:
        self._schema = schema
        self._store = store
        self._applier = applier
        self._tracker = tracker
        self._log_manager = log_manager
        self._deduplication_index = deduplication_index
        self._supervisor = supervisor

    def flush_tables(self) -> Iterator[None]:
        """Write every acknowledged tuple to segments, which other programs can read. Yield after each table."""
        for log in self._schema.list_logs():
            self._schema.run_for_each_log(self._applier.catch_up, [log])
            yield
        for stored_table in self._store.list_tables():
            stored_table.flush()
            yield

    def capture_snapshot(self, directory: Path, scratch_directory: Path, file_stack: ExitStack) -> list[CapturedFile]:
        """Return the segments, logs and plain files of the data `directory`, which `file_stack` releases.

        SQLite databases are written to `scratch_directory` instead.
        """
        with self._schema.block_changes(), self._supervisor.lock_watches(), ExitStack() as retention_locks:
            logs = self._schema.list_logs()
            retention_locks.enter_context(self._tracker.suspend_trimming())
            for log in logs:
                retention_locks.enter_context(log.segments.suspend_trimming())
            records = file_stack.enter_context(self._store.pin_records())
            self._deduplication_index.copy_to(scratch_directory / paths.DEDUPLICATION_INDEX)
            files = _capture_other_files(directory, scratch_directory, file_stack)
            self._tracker.sync()
            files += self._log_manager.capture_files(JOURNAL_LOG_NAME, file_stack)
            # Newest table first: a roll-up's log must not reflect records that the copy of its source's log lacks.
            for log in sorted(logs, key=lambda table_log: -table_log.table.id):
                with suppress(QuarantineError):
                    log.sync()
                files += self._log_manager.capture_files(get_table_log_name(log.table.id), file_stack)
        (scratch_directory / paths.STORE_DIRECTORY).mkdir()
        write_manifest(scratch_directory / paths.MANIFEST, records)
        return files + [
            CapturedFile(paths.SEGMENTS / segment.name, _read_segment(self._store.segment_files, segment))
            for record in records.values()
            for segment in record.list_segments()
        ]


def capture_file(root: Path, path: Path, file_stack: ExitStack) -> CapturedFile:
    """Open `path` now, so that it stays readable if it is unlinked during the backup. Name it relative to `root`."""
    file = file_stack.enter_context(path.open("rb"))
    return CapturedFile(path.relative_to(root), iter(partial(file.read, backup_format.MAX_PAYLOAD_BYTES), b""))


def _read_segment(segment_files: SegmentFiles, segment: Segment) -> Iterator[bytes]:
    """Raises `PermanentError` (`data_damaged`), at the latest after the last chunk, if the file is corrupt."""
    with suppress(TemporaryError):
        segment_files.verify_segment(segment)  # In a cluster, this downloads a missing or corrupt file again.
    path, checksum = segment_files.directory / segment.name, xxh3_64()
    with suppress(FileNotFoundError), path.open("rb") as file:
        while chunk := file.read(backup_format.MAX_PAYLOAD_BYTES):
            checksum.update(chunk)
            yield chunk
    if checksum.hexdigest() != segment.checksum:
        reason = f"{path} is missing or has a wrong checksum; {CORRUPTION_ADVICE}"
        raise PermanentError(ErrorCode.DATA_DAMAGED, reason)


def _capture_other_files(directory: Path, scratch_directory: Path, file_stack: ExitStack) -> list[CapturedFile]:
    files = []
    for path in paths.list_durable_files(directory):
        if (relative_path := path.relative_to(directory)).parts[0] in _SEPARATELY_CAPTURED_PATHS:
            continue
        if path.suffix == ".sqlite":
            (scratch_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            copy_sqlite(path, scratch_directory / relative_path)
        else:
            with suppress(FileNotFoundError):
                files.append(capture_file(directory, path, file_stack))
    return files
