"""An audit log of acknowledged and delivered tuples, and the check that the two agree.

A tuple is (host, v). Each host belongs to one publisher, whose `v` and timestamp increase together.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


class Violation(NamedTuple):
    # lost, duplicated, reordered or spurious; or failed, if a client or the servlet could not continue.
    kind: str
    location: str
    detail: str

    def __str__(self):
        return f"{self.kind} in {self.location}: {self.detail}"


@dataclass
class Vector:
    publisher: str
    kind: str
    tuples: list
    # If False, the outcome is unknown: the vector may be missing or late, but never partly stored.
    is_acknowledged: bool = False
    site: str = ""
    # Whether the same request also wrote the tuples to the table `mirror`.
    is_mirrored: bool = False


@dataclass
class Stream:
    matches: Callable = lambda _: True
    delivered: list = field(default_factory=list)
    # Delivered and then rolled back. They must be delivered again.
    rolled_back: set = field(default_factory=set)


@dataclass
class ArchiveContents:
    """An archiver's predicate, and the tuples that it stored."""

    matches: Callable = lambda _: False
    rows: list = field(default_factory=list)


@dataclass
class AuditLog:
    vectors: list = field(default_factory=list)
    streams: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    latest: list = field(default_factory=list)
    mirror: list = field(default_factory=list)
    archive: ArchiveContents = field(default_factory=ArchiveContents)
    # A roll-up's count and sum of `v` by host, if there is a roll-up.
    sums: dict | None = None
    # Violations detected during the run.
    recorded_violations: list = field(default_factory=list)

    def find_violations(self):
        observed = {*self.history, *self.latest}.union(
            *({*stream.delivered, *stream.rolled_back} for stream in self.streams.values())
        )
        stored = [vector for vector in self.vectors if vector.is_acknowledged or not observed.isdisjoint(vector.tuples)]

        def get_stored_tuples(*kinds):
            return [row for vector in stored if not kinds or vector.kind in kinds for row in vector.tuples]

        newest = dict(sorted(get_stored_tuples("full", "latest"))).items()
        archived = list(filter(self.archive.matches, get_stored_tuples()))
        mirrored = [row for vector in stored if vector.is_mirrored for row in vector.tuples]
        violations = [
            *self.recorded_violations,
            *compare_tuples("history", self.history, get_stored_tuples("full", "history") + archived),
            *compare_tuples("the archiver", self.archive.rows, archived),
            *([] if self.sums is None else _compare_sums(self.sums, get_stored_tuples())),
            *compare_tuples("mirror", self.mirror, mirrored),
            *compare_tuples("latest", self.latest, newest),
        ]
        for name, stream in self.streams.items():
            violations += compare_tuples(name, stream.delivered, filter(stream.matches, get_stored_tuples()))
            reordered = self._find_out_of_order(stream) or self._find_order_mismatches(stream)
            violations += _create_violations("reordered", name, reordered)
        return violations

    def _find_out_of_order(self, stream):
        """Return the tuples that were delivered after a later tuple of the same publisher."""
        publishers = {
            row: vector.publisher for vector in self.vectors if vector.is_acknowledged for row in vector.tuples
        }
        max_values, out_of_order = {}, []
        for row in dict.fromkeys(stream.delivered):
            if publisher := publishers.get(row):
                if row[1] < max_values.get(publisher, -1):
                    out_of_order.append(row)
                else:
                    max_values[publisher] = row[1]
        return out_of_order

    def _find_order_mismatches(self, stream):
        """Return the tuples whose order differs from the first stream's. Each site has one log, and so one order."""
        sites = {row: vector.site for vector in self.vectors for row in vector.tuples}
        first_stream = next(iter(self.streams.values()))
        common = set(first_stream.delivered) & set(stream.delivered)
        orders = (
            [row for row in dict.fromkeys(source.delivered) if row in common] for source in (stream, first_stream)
        )
        actual_order, expected_order = (sorted(order, key=lambda row: sites.get(row, "")) for order in orders)
        return [row for row, expected in zip(actual_order, expected_order, strict=True) if row != expected]


def compare_tuples(location, actual, expected):
    counts, expected = Counter(actual), set(expected)
    return [
        *_create_violations("lost", location, sorted(expected - counts.keys())),
        *_create_violations("duplicated", location, [row for row, count in counts.items() if count > 1]),
        *_create_violations("spurious", location, [row for row in counts if row not in expected]),
    ]


def _compare_sums(actual, tuples):
    expected, hosts_by_kind = {}, {"lost": [], "duplicated": [], "spurious": []}
    for host, v in tuples:
        count, total = expected.get(host, (0, 0))
        expected[host] = count + 1, total + v
    for host in sorted(actual.keys() | expected.keys()):
        actual_sums, expected_sums = actual.get(host, (0, 0)), expected.get(host, (0, 0))
        if actual_sums != expected_sums:
            actual_count, expected_count = actual_sums[0], expected_sums[0]
            if actual_count < expected_count:
                kind = "lost"
            elif actual_count > expected_count > 0:
                kind = "duplicated"
            else:
                kind = "spurious"
            hosts_by_kind[kind].append((host, *actual_sums))
    return [
        violation
        for kind, hosts in hosts_by_kind.items()
        for violation in _create_violations(kind, "the roll-up", hosts)
    ]


def _create_violations(kind, location, tuples):
    return [Violation(kind, location, f"{len(tuples)}, first {tuples[0]}")] if tuples else []
