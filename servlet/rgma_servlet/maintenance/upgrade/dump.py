"""Reads the old store's dump in a backup: `schema.json`, which lists the tables, and an Arrow stream for each."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa


class DumpReader:
    """An `OldStoreReader` for the dump in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.table_names: list[str] = json.loads((directory / "schema.json").read_bytes())["tables"]
        self._paths = {name: directory / f"{index}.arrows" for index, name in enumerate(self.table_names)}
        self.total_work = sum(path.stat().st_size for path in self._paths.values())
        self.completed_work = 0

    def read_batches(self, table_name: str) -> Iterator[pa.RecordBatch]:
        previous_work = self.completed_work
        with pa.OSFile(str(self._paths[table_name])) as file:
            for batch in filter(len, pa.ipc.open_stream(file)):
                self.completed_work = previous_work + file.tell()
                yield batch
