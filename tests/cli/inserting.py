"""Runs `rgma insert` on a dedicated table."""

from typing import NamedTuple

TABLE = "insertedFile"


class LoadResult(NamedTuple):
    types: str
    rows: list[tuple]
    stderr: str


class FileLoader:
    """With `schema`, the table exists before the load. Otherwise the load has --create."""

    def __init__(self, run_command, write_file, grid):
        self._run_command, self._write_file, self._grid = run_command, write_file, grid

    def load_file(self, content, *flags, schema=None):
        stderr = self._run_insert(content, flags, schema, code=0)
        types = " ".join(f"{row.name}:{row.type}" for row in self._grid.execute(f"DESCRIBE {TABLE}")[:-1])
        return LoadResult(types, list(self._grid.history(f"SELECT * EXCLUDE RgmaTimestamp FROM {TABLE}")), stderr)

    def get_error(self, content, *flags, schema=None):
        stderr = self._run_insert(content, flags, schema, code=1)
        if schema:
            assert list(self._grid.history(f"FROM {TABLE}")) == []
        else:
            assert TABLE not in [row.name for row in self._grid.execute("SHOW TABLES")]
        return stderr

    def drop_table(self):
        self._grid.execute(f"DROP TABLE IF EXISTS {TABLE}")

    def _run_insert(self, content, flags, schema, code):
        self.drop_table()
        if schema:
            self._grid.execute(f"CREATE TABLE {TABLE} ({schema})")
        flags = flags if schema else ("--create", *flags)
        return self._run_command("insert", TABLE, self._write_file(content), *flags, code=code).stderr
