"""Limits the size of the temporary files that queries write, so that they never fill the disk of the logs."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import duckdb

from rgma_servlet.engine import connections

DEFAULT_MAX_SPILL_SIZE = 8 << 30


def get_disk_quota(directory: Path, used_size: int) -> int:
    """Return the quota in bytes for files that now use `used_size`: half of the space that is free without them."""
    return (shutil.disk_usage(directory).free + used_size) // 2


class SpillLimit:
    """Keeps DuckDB's limit on its temporary files within `max_spill_size` and the disk's quota."""

    def __init__(self, directory: Path, max_spill_size: int) -> None:
        shutil.rmtree(directory, ignore_errors=True)  # Left by a crash.
        self.directory = directory
        self._max_spill_size = max_spill_size
        self._applied: tuple[connections.Connection | None, int] = None, 0

    def update(self, database: connections.Connection) -> None:
        used_size = self._get_used_size()
        limit = min(self._max_spill_size, get_disk_quota(self.directory.parent, used_size))
        limit = max(limit, used_size)  # DuckDB rejects a limit below its current usage.
        applied_database, applied_limit = self._applied
        if database is not applied_database or abs(limit - applied_limit) > applied_limit // 16:
            # This fails if DuckDB has since spilled more, or is being reopened. The next update retries.
            with suppress(duckdb.Error), database.cursor() as connection:
                connection.execute(f"SET GLOBAL {connections.SPILL_SETTING} = '{limit}B'")
                self._applied = database, limit

    def _get_used_size(self) -> int:
        used_size = 0
        with suppress(FileNotFoundError), os.scandir(self.directory) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    used_size += entry.stat().st_size
        return used_size
