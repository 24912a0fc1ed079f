"""The audit log detects each kind of violation, with no false positives."""

import pytest

from tests.harness.audit_log import ArchiveContents, AuditLog, Stream, Vector

A0, A1, A2, B0, B1 = ("a", 0), ("a", 1), ("a", 2), ("b", 0), ("b", 1)


def find_violations(stream=(A0, A1, A2), history=(A0, A1, A2), latest=(A2,), rolled_back=(), **extra_streams):
    """Publisher `a` has two acknowledged vectors. The outcome for `b`, a resilient producer, is unknown."""
    vectors = [Vector("a", "full", [A0, A1], True), Vector("a", "full", [A2], True), Vector("b", "resilient", [B0, B1])]
    streams = {"stream": Stream(delivered=list(stream), rolled_back=set(rolled_back)), **extra_streams}
    return [violation[:2] for violation in AuditLog(vectors, streams, history, latest).find_violations()]


@pytest.mark.parametrize(
    ("observations", "expected"),
    [
        ({"stream": [A0, A2]}, ("lost", "stream")),
        ({"stream": [A0, A1]}, ("lost", "stream")),
        ({"history": [A0, A1]}, ("lost", "history")),
        ({"latest": []}, ("lost", "latest")),
        ({"stream": [A0, A1, A2, B0]}, ("lost", "stream")),
        ({"rolled_back": [B0]}, ("lost", "stream")),
        ({"stream": [A0, A1, A0, A1, A2]}, ("duplicated", "stream")),
        ({"history": [A0, A1, A2, A2]}, ("duplicated", "history")),
        ({"latest": [A2, A2]}, ("duplicated", "latest")),
        ({"stream": [A2, A0, A1]}, ("reordered", "stream")),
        ({"stream": [A0, A1, A2, B0, B1], "other": Stream(delivered=[B0, B1, A0, A1, A2])}, ("reordered", "other")),
        ({"stream": [A0, A1, A2, ("a", 3)]}, ("spurious", "stream")),
        ({"stream": [A0, A1, A2, B0, B1], "history": [A0, A1, A2, B0]}, ("spurious", "history")),
        ({"latest": [A1, A2]}, ("spurious", "latest")),
        ({"other": Stream(lambda row: row[1] > 1, [A1, A2])}, ("spurious", "other")),
    ],
)
def test_each_violation_is_detected(observations, expected):
    assert find_violations(**observations) == [expected]


def test_unacknowledged_vector_may_be_present_or_absent():
    assert find_violations() == find_violations(stream=[A0, A1, B0, B1, A2], rolled_back=[B0]) == []


@pytest.mark.parametrize(
    ("archived_rows", "sums", "expected"),
    [
        ([A1], (2, 1), []),
        ([], (1, 0), ["lost", "lost"]),
        ([A1, A1], (3, 2), ["duplicated", "duplicated"]),
        ([A0, A1], (2, 5), ["spurious", "spurious"]),
    ],
)
def test_archiver_and_rollup_violations_are_detected(archived_rows, sums, expected):
    vectors = [Vector("a", "resilient", [A0, A1], True)]
    archive = ArchiveContents(lambda row: row[1] > 0, archived_rows)
    audit_log = AuditLog(vectors, history=[A1], archive=archive, sums={"a": sums})
    assert [violation.kind for violation in audit_log.find_violations()] == expected


def test_streams_may_merge_sites_in_any_order():
    vectors = [Vector("a", "resilient", [A0, A1], True, "RAL"), Vector("b", "resilient", [B0], True, "CERN")]
    streams = {"one": Stream(delivered=[A0, B0, A1]), "other": Stream(delivered=[B0, A0, A1])}
    assert AuditLog(vectors, streams).find_violations() == []
