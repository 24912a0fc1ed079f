"""Checks an SQLite file on a copy, because SQLite creates sidecar files and may roll back when it opens one."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.maintenance import corruption, paths


def check_database(path: Path, copy_path: Path) -> list[str]:
    """Copy the database at `path` to `copy_path`, and return its errors."""
    if not path.exists() or not path.stat().st_size:
        return [f"{path} is missing or empty"]
    for file_path in paths.list_database_files(path):
        shutil.copyfile(file_path, f"{copy_path}{file_path.name.removeprefix(path.name)}")
    try:
        with closing(sqlite3.connect(copy_path)) as connection:
            messages = [" ".join(line.split()) for (line,) in connection.execute("PRAGMA integrity_check(3)")]
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if isinstance(error, sqlite3.Error) and not corruption.get_corruption_message(error):
            raise PermanentError(ErrorCode.DISK_ERROR, f"cannot check {path}: {error}") from None
        messages = [str(error)]
    return [f"{path} is corrupt: {line}" for line in messages if line != "ok"]


@contextmanager
def report_original_path(copy_path: Path, directory: Path) -> Iterator[None]:
    """In the block's error, name the original of `copy_path`, which is in `directory`."""
    try:
        yield
    except PermanentError as error:
        raise PermanentError(error.code, error.reason.replace(str(copy_path.parent), str(directory))) from None
