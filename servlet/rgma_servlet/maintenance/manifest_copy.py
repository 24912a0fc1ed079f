"""Writes a complete manifest in one transaction."""

from collections.abc import Mapping
from pathlib import Path

import sqlalchemy as sa

from rgma.error_codes import ErrorCode
from rgma.errors import TemporaryError
from rgma_servlet.store import manifest


def write_manifest(path: Path, records: Mapping[int, manifest.TableRecord]) -> None:
    """Create the SQLite file `path`, with `records` by table id."""
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), poolclass=sa.NullPool)
    try:
        with engine.begin() as connection:
            manifest.create_tables(connection, path)
            for table_id, record in records.items():
                manifest.write_record(connection, table_id, record, None)
    except sa.exc.DatabaseError as error:
        raise TemporaryError(ErrorCode.DISK_ERROR, f"the servlet cannot write {path}: {error.orig}") from error
