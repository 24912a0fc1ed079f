"""The `Log` protocol, which is independent of the storage backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from rgma.error_codes import ErrorCode
from rgma.errors import GapError
from rgma.log.format import Record
from rgma.log.lineage import Lineage


class Log(Protocol):
    """Records numbered from 0. An appended record is durable and readable only after `sync`."""

    lineage: Lineage
    # One past the number of the last record, and of the last durable record.
    end: int
    synced: int

    @property
    def id(self) -> int: ...

    @property
    def first(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def is_sync_slow(self) -> bool:
        """Whether the next sync may take much longer than that of a small record."""

    def append(self, payload: bytes, expected_number: int) -> None:
        """Append record `expected_number`. Raises if that is not `end`, as after a failed sync."""

    def extend(self, payloads: Sequence[bytes], expected_number: int) -> None:
        """As `append`, for consecutive records. It appends all of them or none."""

    def try_commit(self, payload: bytes, expected_number: int) -> bool:
        """As `append` and `sync`, if the log can do that faster in one step. Otherwise return False, with no effect."""

    def sync(self) -> None:
        """Make all records durable. After a failure, those before `end` are still pending, and the rest are lost."""

    def start_sync(self) -> Callable[[], None]:
        """Begin a `sync`, and return the function that completes it. Syncs that have begun share their cost.

        No other sync or roll of this log may run until that function has returned.
        """

    def roll(self) -> None:
        """Start a new segment, so that all existing records can be trimmed."""

    def read(self, start: int, max_bytes: int, stop: int | None = None) -> list[Record]:
        """Return durable records in [`start`, `stop`), all from one segment and epoch.

        `max_bytes` is a soft limit: at least one record is returned if there is one.
        """

    def get_boundaries(self) -> list[tuple[int, int]]:
        """Return the trim points, oldest first: a record number, and the bytes from that record to the end."""

    def trim(self, keep_from: int) -> None:
        """Remove the segments that end before record `keep_from`."""

    def suspend_trimming(self) -> AbstractContextManager[None]:
        """Return a context manager within which `trim` returns immediately and removes nothing."""

    def close(self) -> None: ...


def create_gap_error(number: int) -> GapError:
    return GapError(ErrorCode.GAP, f"record {number} is no longer in the log; read its tuples with a history query")
