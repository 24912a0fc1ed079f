"""A table's position in its log, and what the store knows about the completeness of its tuples."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rgma_servlet.store.layout import LATEST
from rgma_servlet.validation.values import MIN_TIMESTAMP_MICROS

# The assumed maximum by which a lost tuple's timestamp was ahead of its insert time.
MAX_TIMESTAMP_LEAD_MICROS = 3_600_000_000


class Deletion(NamedTuple):
    """A DELETE, retained while the log has records that precede it."""

    record: int
    condition: str
    # The timestamp range of the tuples that it removed from history.
    since: int | None
    until: int | None


class Progress(NamedTuple):
    """The manifest stores this by field position: never reorder the fields."""

    # The first record that has not been applied.
    next_record: int = 0
    # The record from which late tuples are tracked: that of the table's first snapshot, since only snapshot consumers
    # need them.
    late_tracking_start: int | None = None
    # History has every tuple from this timestamp on, so a query for those needs no archiver.
    complete_since: int = MIN_TIMESTAMP_MICROS
    # Whether latest has every key's tuple.
    is_latest_complete: bool = True
    deletions: tuple[Deletion, ...] = ()
    # The epochs of imported tuples, which bypassed the log.
    imported_epochs: Sequence[int] = ()
    # By table kind: the first record whose tuples were only in the log, which an archiver cannot copy from the store.
    first_unstored_records: Mapping[str, int] = {}

    def merge_completeness(self, other: Progress) -> Progress:
        """Return a copy that is no more complete than `other`."""
        return self._replace(
            complete_since=max(self.complete_since, other.complete_since),
            is_latest_complete=self.is_latest_complete and other.is_latest_complete,
        )

    def mark_incomplete(self, table_kind: str, until: int | None) -> Progress:
        """Return a copy that records the loss of tuples with timestamps before `until`. None means no loss."""
        if until is None:
            return self
        if table_kind == LATEST:
            return self._replace(is_latest_complete=False)
        return self._replace(complete_since=max(self.complete_since, until))
