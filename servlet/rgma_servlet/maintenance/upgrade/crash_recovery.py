"""Opens a DuckDB file that release 0.1.0 was writing at a crash or a power failure, as that release would."""

import logging
import re
import zlib
from pathlib import Path
from typing import Any

import duckdb

from rgma import files
from rgma.codec import wire

log = logging.getLogger(__name__)

_TORN_WAL_PATTERN = re.compile(r"Corrupt WAL file: entry at byte position (\d+) computed checksum")


def recover_database(path: Path, config: dict[str, Any]) -> duckdb.DuckDBPyConnection:
    """Return a connection to the last complete commit of the database at `path`."""
    _restore_metadata_blocks(path)
    try:
        return duckdb.connect(path, config=config)
    except duckdb.Error as error:
        if not (torn_entry := _TORN_WAL_PATTERN.search(str(error))):
            raise
    _truncate_wal(Path(f"{path}.wal"), int(torn_entry[1]))
    return duckdb.connect(path, config=config)


def _restore_metadata_blocks(path: Path) -> None:
    """Restore the blocks that an incomplete checkpoint has overwritten in place.

    `PATH.metadata` has MessagePack (version, the file's headers, blocks by offset), followed by its CRC-32. The headers
    change when a checkpoint completes.
    """
    if not (path.exists() and (copy_path := Path(f"{path}.metadata")).exists()):
        return
    saved = copy_path.read_bytes()
    if zlib.crc32(content := saved[:-4]).to_bytes(4, "little") != saved[-4:]:
        return  # If the copy was needed, DuckDB's own checksums fail.
    _, headers, blocks = wire.unpack(content)
    with path.open("r+b") as file:
        if file.read(len(headers)) == headers:
            for offset, block in blocks:
                file.seek(offset)
                file.write(block)
    files.sync_path(path)


def _truncate_wal(wal_path: Path, offset: int) -> None:
    """DuckDB accepts a missing end, but not a missing sector before the end. The logs have the later commits."""
    files.write_atomically(copy_path := Path(f"{wal_path}.torn"), wal_path.read_bytes())
    with wal_path.open("r+b") as file:
        file.truncate(offset)
    log.warning("%s was truncated at offset %d, where it is unreadable; %s is a copy", wal_path, offset, copy_path)
