"""The fault harness's patches take effect, and fail if their target has been renamed."""

from contextlib import closing

import pytest

from rgma_servlet.store import compaction, log_writer
from tests.faults import patches
from tests.harness.servlets import EmbeddedServlet, wait_until


@pytest.fixture
def idle_servlet(tmp_path):
    """A servlet whose jobs have not started."""
    with closing(EmbeddedServlet(tmp_path / "data")) as server:
        yield server.servlet


def test_patches_of_existing_names_take_effect(monkeypatch, idle_servlet):
    patches.shorten_maintenance_periods(monkeypatch, 0.01, ["submissions"])  # Its own period is an hour.
    patches.disable_safeguards(monkeypatch, patches.SAFEGUARDS)
    (job,) = (job for job in idle_servlet.jobs if job.name == "submissions")

    idle_servlet.start_jobs()

    first_success = wait_until(lambda: job.last_success)
    wait_until(lambda: job.last_success > first_success)


def test_missing_constant_raises(monkeypatch):
    monkeypatch.delattr(compaction, "_MIN_SEGMENT_BYTES")
    with pytest.raises(AttributeError, match="has no attribute"):
        patches.shorten_maintenance_periods(monkeypatch, 0.1, [])


def test_missing_safeguard_method_raises(monkeypatch):
    monkeypatch.delattr(log_writer.LogWriter, "_run_sync")
    with pytest.raises(AttributeError, match="has no attribute"):
        patches.disable_safeguards(monkeypatch, ["sync"])


def test_missing_job_raises(monkeypatch, idle_servlet):
    patches.shorten_maintenance_periods(monkeypatch, 0.1, ["no-such-job"])
    with pytest.raises(KeyError, match="no-such-job"):
        idle_servlet.start_jobs()
