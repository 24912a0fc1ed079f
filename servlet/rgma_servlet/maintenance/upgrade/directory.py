"""Upgrades a data directory. It can be interrupted at any point, and the next call finishes it.

1. The new store is written and synced beside the old one, as a draft.
2. The old store's file is atomically replaced by a marker, which release 0.1.0 rejects. This is the commit point.
3. The draft is renamed, and the old store's other files are removed.
"""

import logging
import shutil
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import reduce
from operator import xor
from pathlib import Path

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, TemporaryError
from rgma.log import CORRUPTION_ADVICE
from rgma_servlet.catalog import Catalog
from rgma_servlet.common.clock import Clock
from rgma_servlet.engine import connections
from rgma_servlet.maintenance import paths
from rgma_servlet.maintenance.upgrade.conversion import OldStoreReader, convert_store, read_progress
from rgma_servlet.maintenance.upgrade.database import DatabaseReader, open_database
from rgma_servlet.maintenance.upgrade.dump import DumpReader
from rgma_servlet.store.progress import Progress

log = logging.getLogger(__name__)

DATABASE_FILE, DUMP_DIRECTORY = "store.duckdb", "store.dump"
_DRAFT_DIRECTORY = f"{paths.STORE_DIRECTORY}.draft"
_SPILL_DIRECTORY = f"{DATABASE_FILE}.tmp"
_SIDECAR_FILES = [DATABASE_FILE + suffix for suffix in (".metadata", ".wal", ".wal.checkpoint", ".wal.recovery")]


def _build_marker() -> bytes:
    """Return a DuckDB file header with an unknown version. Without a file, release 0.1.0 would start an empty store."""
    header = struct.pack("<4sQ", b"DUCK", 1 << 30).ljust(1024, b"\0")
    header = (header + b"\nThis file only stops R-GMA 0.1.0 from starting here.\n").ljust(4088, b"\0")
    words = (word * 0xBF58476D1CE4E5B9 % 2**64 for (word,) in struct.iter_unpack("<Q", header))
    return struct.pack("<Q", reduce(xor, words, 5381)) + header


_MARKER = _build_marker()


def is_upgrade_pending(directory: Path) -> bool:
    return _has_old_store(directory) or (directory / _DRAFT_DIRECTORY).exists()


def upgrade_directory(directory: Path, memory_limit: int, report_progress: Callable[[str], None] = log.info) -> None:
    """Upgrade the store in the locked data `directory`, if it is old. After an error, release 0.1.0 can still serve it.

    `memory_limit` is DuckDB's, in bytes. Raises `TemporaryError` (`disk_error`) if the disk lacks space, and
    `PermanentError` (`data_damaged`) if the old store is corrupt.
    """
    with connections.convert_errors():
        if _has_old_store(directory):
            _reject_two_stores(directory)
            old_paths = [directory / name for name in (DATABASE_FILE, *_SIDECAR_FILES)]
            with (
                _prepare_draft(directory, old_paths, report_progress),
                open_database(directory / DATABASE_FILE, memory_limit) as connection,
            ):
                _write_draft(directory, DatabaseReader(connection), report_progress)
        elif not (directory / DATABASE_FILE).exists():  # Without the marker, a draft may be incomplete.
            shutil.rmtree(directory / _DRAFT_DIRECTORY, ignore_errors=True)
        _commit_draft(directory)


def upgrade_restored_directory(directory: Path, report_progress: Callable[[str], None]) -> None:
    """Upgrade the old store's dump, if the backup that was extracted into `directory` has one."""
    with connections.convert_errors():
        if (dump_directory := directory / DUMP_DIRECTORY).exists():
            with _prepare_draft(directory, dump_directory.iterdir(), report_progress):
                _write_draft(directory, DumpReader(dump_directory), report_progress)
            shutil.rmtree(dump_directory)
        _commit_draft(directory)


def verify_old_store(directory: Path, memory_limit: int) -> dict[int, Progress]:
    """Read every value of a store that `is_upgrade_pending`, without changing it. Return the tables' progress.

    Raises `PermanentError` (`data_damaged`) if it is corrupt, needs crash recovery, or is partly upgraded.
    """
    if not _has_old_store(directory):
        raise PermanentError(ErrorCode.DATA_DAMAGED, f"the upgrade of {directory} was interrupted; a start resumes it")
    _reject_two_stores(directory)
    with open_database(directory / DATABASE_FILE, memory_limit, is_read_only=True) as connection:
        reader = DatabaseReader(connection)
        for table_name in reader.table_names:
            for _ in reader.read_batches(table_name):
                pass
        return read_progress(reader)


def _has_old_store(directory: Path) -> bool:
    try:
        with (directory / DATABASE_FILE).open("rb") as file:
            return file.read(len(_MARKER) + 1) != _MARKER
    except FileNotFoundError:
        return False


def _reject_two_stores(directory: Path) -> None:
    if (store_directory := directory / paths.STORE_DIRECTORY).exists():
        reason = f"{directory / DATABASE_FILE} and {store_directory} are two stores; move the obsolete one elsewhere"
        raise PermanentError(ErrorCode.DATA_DAMAGED, reason)


@contextmanager
def _prepare_draft(
    directory: Path, old_paths: Iterable[Path], report_progress: Callable[[str], None]
) -> Iterator[None]:
    """Check that the disk has space for a copy of `old_paths`. If the block fails, remove the draft."""
    shutil.rmtree(draft_directory := directory / _DRAFT_DIRECTORY, ignore_errors=True)
    size = sum(path.stat().st_size for path in old_paths if path.exists())
    if (free_size := shutil.disk_usage(directory).free) < size:
        reason = f"upgrading the store needs {size:,} bytes in {directory}, which has {free_size:,} free"
        raise TemporaryError(ErrorCode.DISK_ERROR, reason)
    report_progress(f"upgrading the store of release 0.1.0, which has {size:,} bytes")
    start_time = time.monotonic()
    try:
        yield
    except BaseException:
        shutil.rmtree(draft_directory, ignore_errors=True)
        raise
    report_progress(f"upgraded the store in {time.monotonic() - start_time:.1f} s")


def _write_draft(directory: Path, reader: OldStoreReader, report_progress: Callable[[str], None]) -> None:
    if not (catalog_path := directory / paths.CATALOG).exists():
        raise PermanentError(ErrorCode.DATA_DAMAGED, f"{catalog_path} is missing; {CORRUPTION_ADVICE}")
    with closing(Catalog(catalog_path, Clock())) as catalog:
        convert_store(reader, catalog.read_tables(), directory / _DRAFT_DIRECTORY, report_progress)
    files.sync_path(directory)


def _commit_draft(directory: Path) -> None:
    """Install the marker, also in a new directory, and then the complete draft, if there is one."""
    draft_directory = directory / _DRAFT_DIRECTORY
    if not (directory / DATABASE_FILE).exists() or _has_old_store(directory):
        files.write_atomically(directory / DATABASE_FILE, _MARKER)
    if draft_directory.exists():
        for name in _SIDECAR_FILES:
            (directory / name).unlink(missing_ok=True)
        shutil.rmtree(directory / _SPILL_DIRECTORY, ignore_errors=True)
        draft_directory.rename(directory / paths.STORE_DIRECTORY)
        files.sync_path(directory)
