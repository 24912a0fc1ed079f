"""SIGKILL under traffic. `Traffic` checks that no tuple is lost, duplicated or reordered."""

import pytest

from tests.harness.traffic import Traffic

pytestmark = pytest.mark.usefixtures("fast_retries")

# Small enough that rolls, store commits and trims are frequent.
SMALL_LOG_SETTINGS = {"segment_size": 4096, "max_log_size": 16384}
# For each step, the calls before which to crash: the function's name, and the number of calls to skip.
CRASH_POINTS = {
    # The new segment is a temporary file; it is renamed; the snapshot is written; one old segment is removed.
    "snapshot": [("sync_file", 1), ("sync_path", 0), ("sync_file", 2), ("sync_path", 1)],
    "roll": [("sync_file", 1), ("sync_path", 0)],
    "trim": [("sync_path", 0)],
    # History is written but not latest; both are committed.
    "store": [("_add_tuples", 1), ("return", 0)],
    "receipts": [("return", 0)],
}


def test_traffic_survives_sigkill_at_each_crash_point_and_at_arbitrary_times(start_crashing):
    servlet = start_crashing(**SMALL_LOG_SETTINGS)
    with Traffic(servlet) as traffic:
        for step, points in CRASH_POINTS.items():
            for call, skip_count in points:
                traffic.wait_for_progress()
                servlet.crash_in_step(step, call, skip_count)
                servlet.start()
        for _ in range(2):
            for _ in range(10):
                traffic.wait_for_progress()
            servlet.restart()
        traffic.wait_for_progress()
    assert "Traceback" not in servlet.output
