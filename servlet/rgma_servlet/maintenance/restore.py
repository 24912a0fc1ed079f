"""Restores a data directory from a backup."""

import json
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rgma import files
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma.log import lineage, repair
from rgma_servlet.auth.restore_lock import RestoreState
from rgma_servlet.catalog import Catalog
from rgma_servlet.common.clock import Clock
from rgma_servlet.common.data_directory import DataDirectory
from rgma_servlet.maintenance import backup_format, paths, upgrade

# lost+found exists if the directory is the root of a file system.
_IGNORED_NAMES = {paths.LOCK, "lost+found"}
_RESERVED_NAMES = {*_IGNORED_NAMES, paths.RESTORE_MARKER, upgrade.DATABASE_FILE}


class RestoreResult(NamedTuple):
    backup_time: datetime
    # Corruption that already existed when the backup was taken.
    corruptions: list[repair.Corruption]


def restore_backup(backup_path: Path, directory: Path, report_progress: Callable[[str], None]) -> RestoreResult:
    """Verify the backup, then extract it into `directory`, which must be empty, missing or an unfinished restore.

    On failure, everything that was created is removed.
    """
    _check_empty(directory)
    backup_time = _verify_backup(backup_path)
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    with closing(DataDirectory(directory)):
        _check_empty(directory)
        # Restore in place, since the directory may be a mount point. After a crash, the marker stops a servlet from
        # starting.
        try:
            files.write_atomically(directory / paths.RESTORE_MARKER, b"")
            _clear_directory(directory)
            directory.chmod(0o700)
            _extract_files(backup_path, directory)
            upgrade.upgrade_restored_directory(directory, report_progress)
            with closing(Catalog(directory / paths.CATALOG, Clock())) as catalog:
                catalog.skip_table_ids()
                RestoreState(f"{backup_time:%FT%T}Z", catalog.read_snapshot().version).save(directory)
            corruptions = [
                corruption
                for path in list(directory.rglob(lineage.FILE_NAME))
                for corruption in _start_epoch(path.parent)
            ]
            for path in (*_list_contents(directory), directory):
                files.sync_path(path)
        except BaseException:
            _clear_directory(directory)
            for name in (paths.RESTORE_MARKER, paths.LOCK):
                (directory / name).unlink(missing_ok=True)
            for path in created_directories:
                path.rmdir()
            raise
        (directory / paths.RESTORE_MARKER).unlink()
        files.sync_path(directory)
    return RestoreResult(backup_time, corruptions)


def reject_unfinished_restore(directory: Path) -> None:
    """Raise `PermanentError` (`data_damaged`) if a restore into `directory` was interrupted."""
    if (directory / paths.RESTORE_MARKER).exists():
        reason = f"a restore into {directory} did not finish; run `rgma restore` again"
        raise PermanentError(ErrorCode.DATA_DAMAGED, reason)


def _check_empty(directory: Path) -> None:
    names = {path.name for path in directory.iterdir()} - _IGNORED_NAMES if directory.exists() else set()
    if names and paths.RESTORE_MARKER not in names:
        reason = f"{directory} is not empty; move it, or specify another with --data"
        raise PermanentError(ErrorCode.FOLDER_NOT_EMPTY, reason)


def _verify_backup(backup_path: Path) -> datetime:
    """Verify all checksums and the required members. Return the backup's start time."""
    blocks, names = backup_format.read_blocks(backup_path), set()
    header = next(blocks, None)
    for block in blocks:
        if block.kind == backup_format.FILE:
            names.add(backup_format.parse_member_path(backup_path, block).parts[0])
    if (
        not header
        or header.kind != backup_format.HEADER
        or paths.CATALOG not in names
        or len(names & {paths.STORE_DIRECTORY, upgrade.DUMP_DIRECTORY}) != 1
        or names & _RESERVED_NAMES
    ):
        raise PermanentError(ErrorCode.BAD_BACKUP, f"{backup_path} does not contain a data directory")
    return datetime.fromisoformat(json.loads(header.payload)["began"])


def _extract_files(backup_path: Path, directory: Path) -> None:
    file: BinaryIO | None = None
    with ExitStack() as open_files:
        for block in backup_format.read_blocks(backup_path):
            if block.kind == backup_format.FILE:
                open_files.close()
                path = directory / backup_format.parse_member_path(backup_path, block)
                files.create_directory(path.parent)
                file = open_files.enter_context(files.create_private_file(path))
            elif block.kind == backup_format.DATA and file:
                file.write(block.payload)


def _start_epoch(log_directory: Path) -> list[repair.Corruption]:
    """Start a new epoch, since the original servlet may have issued later positions. Return the log's corruptions."""
    scan_result = repair.scan_log(log_directory)
    scan_result.lineage.start_epoch(scan_result.trusted_end).save(log_directory)
    return scan_result.corruptions


def _list_contents(directory: Path) -> list[Path]:
    """Return all paths under `directory`, children before their parent."""
    top_level_paths = [path for path in directory.iterdir() if path.name not in {*_IGNORED_NAMES, paths.RESTORE_MARKER}]
    nested_paths = [path for parent in top_level_paths if not parent.is_symlink() for path in parent.rglob("*")]
    return sorted([*top_level_paths, *nested_paths], reverse=True)


def _clear_directory(directory: Path) -> None:
    for path in _list_contents(directory):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink()
