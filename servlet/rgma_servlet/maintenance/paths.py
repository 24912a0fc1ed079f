"""File names and layout of a data directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from rgma import local
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.auth.restore_lock import STATE_FILE
from rgma_servlet.auth.tokens import KEY_FILE
from rgma_servlet.store.segment_store import MANIFEST_FILE, SEGMENT_DIRECTORY
from rgma_servlet.wal import log_manager

CATALOG, DEDUPLICATION_INDEX, STORE_DIRECTORY = "catalog.sqlite", "receipts.sqlite", "store"
MANIFEST, SEGMENTS = Path(STORE_DIRECTORY, MANIFEST_FILE), Path(STORE_DIRECTORY, SEGMENT_DIRECTORY)
JOURNAL, LOGS, LOCK = log_manager.JOURNAL_LOG_NAME, log_manager.TABLE_LOGS_DIRECTORY, "lock"
RESULTS, SUBMISSIONS = "answers", "submissions"
SCRATCH, CORRUPT_FILES = "scratch", "damaged"
# Exists while a restore is in progress.
RESTORE_MARKER = "restoring"
# The marker exists if the site's data is in a cluster. `MIGRATED_FILES` has the local files from before the migration.
CLUSTER_MARKER, MIGRATED_FILES = "clustered", "moved"

SQLITE_SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")
_TRANSIENT_NAMES = {LOCK, local.ADDRESS_FILE, SCRATCH, CORRUPT_FILES, RESULTS, CLUSTER_MARKER, MIGRATED_FILES}
_TRANSIENT_SUFFIXES = (".draft", *(f".sqlite{suffix}" for suffix in SQLITE_SIDECAR_SUFFIXES))


def list_durable_files(directory: Path) -> Iterator[Path]:
    """Yield every file except the store's and the transient ones, so a new kind of file is included by default."""
    for parent, subdirectories, file_names in os.walk(directory):
        if parent == str(directory):
            for entries in (subdirectories, file_names):
                entries[:] = [name for name in entries if name not in _TRANSIENT_NAMES and not _is_store_name(name)]
        paths = (Path(parent, name) for name in file_names if not name.endswith(_TRANSIENT_SUFFIXES))
        # Reverse order yields a report before its submission's status, which is set to done before the report is
        # deleted.
        yield from sorted(filter(Path.is_file, paths), reverse=True)


def reject_working_copy(directory: Path) -> None:
    """Raise `PermanentError` if `directory` is only the working copy of a cluster."""
    if (directory / CLUSTER_MARKER).exists():
        reason = (
            f"the site's data is in a cluster, and {directory} holds only a working copy; "
            "serve it with --log and --database, or migrate it with `rgma move --out`"
        )
        raise PermanentError(ErrorCode.BAD_SETTING, reason)


def list_replicated_files(directory: Path) -> Iterator[Path]:
    """Yield the files that a `FileReplicator` replicates."""
    patterns = CATALOG, KEY_FILE, STATE_FILE, local.TOKEN_FILE, f"{RESULTS}/*", f"{SUBMISSIONS}/*"
    return (path for pattern in patterns for path in directory.glob(pattern))


def list_database_files(path: Path) -> list[Path]:
    """Return the existing files of the SQLite database at `path`: its sidecar files, then the main file."""
    file_paths = (path.with_name(path.name + suffix) for suffix in (*SQLITE_SIDECAR_SUFFIXES, ""))
    return list(filter(Path.exists, file_paths))


def _is_store_name(name: str) -> bool:
    return name.partition(".")[0] == STORE_DIRECTORY
