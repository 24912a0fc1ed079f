"""Decides which of the lines for one series and microsecond change something, given the tuples that are stored."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

# The values that are not NULL, by column.
type Values = dict[str, object]


class PointLine(NamedTuple):
    # The remainder of its time after the microsecond.
    nanoseconds: int
    values: Values
    # Its index in the request's vector.
    row: int


class StoredLine(NamedTuple):
    # None if the log no longer has it, or never had.
    nanoseconds: int | None
    # None if the publisher may not read them.
    values: Values | None


def select_changes(
    stored_lines: Sequence[StoredLine], lines: Sequence[PointLine], merges_fields: bool
) -> Iterator[tuple[PointLine, bool]]:
    """Yield the `lines` to store, in order of time, each with whether a newer point is already stored.

    Both sequences are in order of arrival. Lines with different nanoseconds belong to different points.
    """
    lines = sorted(lines, key=attrgetter("nanoseconds"))
    stored_points = _group_stored_lines(stored_lines, lines)
    newest_nanoseconds = max(stored_points, default=0)
    for nanoseconds, point_lines in groupby(lines, attrgetter("nanoseconds")):
        for line in _select_point_changes(stored_points.get(nanoseconds, ()), list(point_lines), merges_fields):
            yield line, nanoseconds < newest_nanoseconds


def _group_stored_lines(
    stored_lines: Sequence[StoredLine], lines: Sequence[PointLine]
) -> dict[int, list[Values | None]]:
    """Group by nanoseconds. If those are unknown, assume the nanoseconds of an equal line, or else of the first."""
    stored_points: dict[int, list[Values | None]] = {}
    unmatched_nanoseconds: dict[frozenset[object], list[int]] = {}
    if lines[0].nanoseconds != lines[-1].nanoseconds:
        for line in reversed(lines):
            unmatched_nanoseconds.setdefault(frozenset(line.values.items()), []).append(line.nanoseconds)
    for nanoseconds, values in stored_lines:
        if nanoseconds is None:
            matches = unmatched_nanoseconds.get(frozenset(values.items())) if values else None
            nanoseconds = matches.pop() if matches else lines[0].nanoseconds
        stored_points.setdefault(nanoseconds, []).append(values)
    return stored_points


def _select_point_changes(
    stored_values: Sequence[Values | None], lines: list[PointLine], merges_fields: bool
) -> Iterator[PointLine]:
    def apply_line(point: Values | None, values: Values | None) -> Values | None:
        return point | values if merges_fields and point and values is not None else values

    point, seen_items = None, set[object]()
    for values in stored_values:
        point = apply_line(point, values)  # After a hidden line, nothing is known about the point.
        seen_items.update(values.items() if values else ())
    # A resent `v=1`, `v=0` changes the point twice, so skip the longest prefix that only revisits its earlier values.
    replayed_point, resent_count = point, 0
    for count, line in enumerate(lines, 1):
        if not seen_items.issuperset(line.values.items()):
            break
        if (replayed_point := apply_line(replayed_point, line.values)) == point:
            resent_count = count
    for line in lines[resent_count:]:
        if (changed_point := apply_line(point, line.values)) != point:
            point = changed_point
            yield line
