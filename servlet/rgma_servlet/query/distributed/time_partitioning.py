"""Partitions one site's history among data sources by timestamp, so that no tuple is missed and few are read twice."""

from collections.abc import Sequence
from typing import NamedTuple

from rgma_servlet.model.republishers import RepublisherDefinition


class DataSource(NamedTuple):
    """The origin site's store, or an archiver.

    It has all of the origin's tuples from `complete_since` on, and none before `oldest_timestamp`.
    """

    site: str
    archiver: RepublisherDefinition | None
    # The origin's log epochs, which identify its tuples in an archive table.
    epochs: list[int] | None
    complete_since: int
    oldest_timestamp: int


class TimePartition(NamedTuple):
    """Timestamps in [since, until) to read from `source`."""

    source: DataSource
    since: int
    until: int
    # True if other sources are read for the same range, so that duplicates must be removed.
    needs_merge: bool


def partition_time_range(sources: Sequence[DataSource], since: int, until: int) -> list[TimePartition]:
    """Assign the timestamps in [since, until) to `sources`.

    The source with the earliest `complete_since` alone serves the range from then on. The first such source wins a tie.
    """
    if not sources:
        return []
    best_source = min(sources, key=lambda source: max(source.complete_since, since))
    complete_since = max(min(best_source.complete_since, until), since)
    partitions = [TimePartition(best_source, complete_since, until, False)]
    # Before `complete_since`, each source may have tuples that the others lack.
    if older_sources := sorted(
        (source for source in sources if source.oldest_timestamp < complete_since),
        key=lambda source: source.oldest_timestamp,
    ):
        single_source_until = max(older_sources[1].oldest_timestamp, since) if older_sources[1:] else complete_since
        partitions.append(TimePartition(older_sources[0], since, single_source_until, False))
        partitions += [TimePartition(source, single_source_until, complete_since, True) for source in older_sources]
    return [partition for partition in partitions if partition.since < partition.until]
