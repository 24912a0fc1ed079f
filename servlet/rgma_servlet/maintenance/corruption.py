"""Distinguishes corruption of the catalog or the deduplication index from transient I/O errors."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError, RGMAError
from rgma.log import CORRUPTION_ADVICE
from rgma_servlet.maintenance import paths


def get_corruption_message(error: BaseException) -> str | None:
    """Return the message of an SQLite error that reports file corruption, or None for any other error."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return str(error).partition("\n")[0] if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) else None


@contextmanager
def convert_corruption_errors(directory: Path) -> Iterator[None]:
    """Convert a corruption error, which no retry can fix, to a `PermanentError` that names the file."""
    try:
        yield
    except (RGMAError, sqlite3.Error) as error:
        if isinstance(error, PermanentError) and error.code == ErrorCode.DATA_DAMAGED:
            raise
        file_name, cause = paths.DEDUPLICATION_INDEX, error.__cause__ or error
        while isinstance(cause, RGMAError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, sa.exc.DBAPIError) and cause.orig:
            file_name, cause = paths.CATALOG, cause.orig
        if message := get_corruption_message(cause):
            reason = f"{directory / file_name} is corrupt: {message}. The file was not modified; {CORRUPTION_ADVICE}"
            raise PermanentError(ErrorCode.DATA_DAMAGED, reason) from error
        raise
