"""The harvest checkpoint, stored in SQLite.

A vector is saved as pending, with the next floor, before it is sent, and is committed afterwards. After a crash it is
resent with the same idempotency key, so it is neither lost nor duplicated.
"""

import secrets
import sqlite3
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

import rgma
from rgma import files
from rgma.codec import arrow
from rgma.error_codes import ErrorCode

FORMAT_VERSION = 1
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS harvest (subject TEXT, floor INTEGER, next_floor INTEGER, key TEXT, vector BLOB);
    CREATE TABLE IF NOT EXISTS seen (first INTEGER, last INTEGER, marks BLOB);
    PRAGMA user_version = {FORMAT_VERSION};
"""
RECORD_HASH_BYTES = 16


class SeenHashes:
    """The record hashes of earlier passes, for one pass that visits positions in increasing order."""

    def __init__(self, hash_ranges: list[tuple[int, int, bytes]]) -> None:
        self.until = max((end for _, end, _ in hash_ranges), default=None)
        self._remaining_ranges = deque(hash_ranges)
        self._hash_counts: Counter[bytes] = Counter()
        self._hashes_end: int | None = None

    def get_unmatched(self, start: int, end: int) -> Counter[bytes]:
        """Return the counts of the hashes that may belong to records in [`start`, `end`).

        The caller decrements the count of each hash that it matches.
        """
        if self._hashes_end is None or start >= self._hashes_end:
            self._hash_counts, self._hashes_end = Counter(), start
        while self._remaining_ranges and self._remaining_ranges[0][0] < end:
            _, range_end, record_hashes = self._remaining_ranges.popleft()
            self._hash_counts.update(
                record_hashes[offset : offset + RECORD_HASH_BYTES]
                for offset in range(0, len(record_hashes), RECORD_HASH_BYTES)
            )
            self._hashes_end = max(self._hashes_end, range_end)
        return self._hash_counts


class CheckpointStore:
    """The checkpoint file of one harvest, locked exclusively while open.

    A position is a time in microseconds, or an id. A record hash identifies one record.
    """

    def __init__(self, path: Path, harvest_id: str) -> None:
        files.create_directory(path.absolute().parent)
        path.touch(0o600)
        self._database = database = sqlite3.connect(path, timeout=0)
        try:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise rgma.PermanentError(ErrorCode.NEWER_FORMAT, f"{path} was written by a newer R-GMA ({version})")
            database.executescript(_SCHEMA)
            with database:
                database.execute(
                    "INSERT INTO harvest (subject) SELECT ? WHERE NOT EXISTS (SELECT 1 FROM harvest)", [harvest_id]
                )
        except sqlite3.DatabaseError as error:
            is_in_use = error.sqlite_errorname == "SQLITE_BUSY"
            reason = f"another harvest is using {path}" if is_in_use else f"{path} is not a checkpoint: {error}"
            raise rgma.PermanentError(ErrorCode.IN_USE if is_in_use else ErrorCode.BAD_FILE, reason) from None
        (stored_harvest_id,) = database.execute("SELECT subject FROM harvest").fetchone()
        if stored_harvest_id != harvest_id:
            raise rgma.PermanentError(ErrorCode.BAD_FILE, f"{path} is the checkpoint of another source or table")

    @property
    def floor(self) -> int | None:
        """The low watermark: all records before this position are stored, and their hashes are deleted."""
        floor: int | None = self._database.execute("SELECT floor FROM harvest").fetchone()[0]
        return floor

    def load_seen_hashes(self) -> SeenHashes:
        return SeenHashes(self._database.execute("SELECT first, last, marks FROM seen ORDER BY first").fetchall())

    def save_range(
        self,
        start: int,
        end: int,
        record_hashes: Iterable[bytes],
        vector: pa.RecordBatch | None,
        look_back: int,
        counts_duplicates: bool,
    ) -> None:
        """Save the hashes of the new records in [`start`, `end`), and save `vector`, which contains them, as pending.

        `counts_duplicates` is true if records have no id, so that equal records are distinguished only by counting.
        """
        packed_hashes, next_floor = b"".join(record_hashes), end - look_back
        if counts_duplicates:  # The hashes of records that are not reread would match new, equal records.
            next_floor = self._align_to_range_start(
                min(start, next_floor) if packed_hashes and look_back else next_floor
            )
        next_floor = max(start if self.floor is None else self.floor, next_floor)
        pending_values = [secrets.token_hex(16), arrow.to_ipc(pa.table(vector))] if vector else [None, None]
        with self._database as database:
            database.execute("UPDATE harvest SET next_floor = ?, key = ?, vector = ?", [next_floor, *pending_values])
            if packed_hashes:
                database.execute("INSERT INTO seen VALUES (?, ?, ?)", [start, end, packed_hashes])
            if not vector:
                self._advance_floor()

    def get_pending(self) -> tuple[str, pa.Table] | None:
        """Return the idempotency key and rows of the uncommitted vector, if there is one."""
        key, vector = self._database.execute("SELECT key, vector FROM harvest").fetchone()
        return (key, arrow.from_ipc(vector)) if key else None

    def commit_pending(self) -> None:
        """Clear the pending vector after the servlet has stored it, and advance the floor."""
        with self._database:
            self._advance_floor()

    def rollback_pending(self) -> None:
        """Discard a rejected pending vector and its hashes, so that the next pass reads those records again."""
        with self._database as database:
            database.execute("UPDATE harvest SET key = NULL, vector = NULL")
            database.execute("DELETE FROM seen WHERE rowid = (SELECT max(rowid) FROM seen)")

    def close(self) -> None:
        self._database.close()

    def _align_to_range_start(self, position: int) -> int:
        """Return the greatest position up to `position` that is not strictly inside a saved range."""
        for start, end in self._database.execute("SELECT first, last FROM seen ORDER BY first DESC"):
            if start < position < end:
                position = start
        return position

    def _advance_floor(self) -> None:
        self._database.execute("UPDATE harvest SET floor = next_floor, key = NULL, vector = NULL")
        self._database.execute("DELETE FROM seen WHERE last <= (SELECT floor FROM harvest)")
