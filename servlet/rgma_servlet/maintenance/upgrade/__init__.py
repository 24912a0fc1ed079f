"""Upgrades the store of release 0.1.0, a DuckDB database, to segments. No other code knows that store.

It has these tables, where N is the id of a table or of a republisher:

    history_N, latest_N  the published and the bookkeeping columns; latest also has RgmaRemoved
    late_N               RgmaRecord and RgmaRow
    progress, followers  id and state: a table's progress, or a republisher's state, in MessagePack
    format               version, which is 1
"""

from rgma_servlet.maintenance.upgrade.conversion import convert_store
from rgma_servlet.maintenance.upgrade.database import DatabaseReader, open_database
from rgma_servlet.maintenance.upgrade.directory import (
    DATABASE_FILE,
    DUMP_DIRECTORY,
    is_upgrade_pending,
    upgrade_directory,
    upgrade_restored_directory,
    verify_old_store,
)

__all__ = [
    "DATABASE_FILE",
    "DUMP_DIRECTORY",
    "DatabaseReader",
    "convert_store",
    "is_upgrade_pending",
    "open_database",
    "upgrade_directory",
    "upgrade_restored_directory",
    "verify_old_store",
]
