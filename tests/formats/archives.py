"""The archives in `fixtures`, and a servlet that runs at the date at which they were written."""

import tarfile
from datetime import timedelta
from pathlib import Path

from tests.formats.write_fixture import START_TIME, compute_clock_offset, shift_wall_clock
from tests.harness.servlets import ServletProcess

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")


def find_archives(prefix):
    paths = sorted(FIXTURE_DIRECTORY.glob(f"{prefix}-*.tar.xz"))
    assert paths, f"{FIXTURE_DIRECTORY} has no {prefix} archive"
    return paths


def extract_archive(path, directory):
    with tarfile.open(path) as archive:
        archive.extractall(directory, filter="data")
    return directory


def sort_rows(rows):
    return sorted(map(tuple, rows))


def rewind_wall_clock(monkeypatch):
    """Set this process's clock to ten minutes after `START_TIME`, and return its offset in nanoseconds.

    No token, retention or idempotency key in an archive has expired then, whatever today's date is.
    """
    offset_ns = compute_clock_offset(START_TIME + timedelta(minutes=10))
    shift_wall_clock(offset_ns, monkeypatch.setattr)
    return offset_ns


class ShiftedClockServlet(ServletProcess):
    """A servlet process whose wall clock is `offset_ns` from the real time."""

    def __init__(self, data, offset_ns, **settings):
        self.patch = shift_wall_clock, offset_ns
        super().__init__(data, **settings)
