"""Background jobs that block or raise."""

import json
import threading
from contextlib import closing
from urllib.request import urlopen

import pytest

from rgma_servlet.common.clock import Clock
from rgma_servlet.common.jobs import ScheduledJob, WorkerJob
from rgma_servlet.common.scheduler import Scheduler
from tests.harness.disks import simulate_full_disk
from tests.harness.servlets import wait_until


@pytest.fixture(params=["scheduled", "worker"])
def create_job(request):
    """A factory of jobs with a period of 10 ms."""
    if request.param == "worker":
        yield lambda name, task: WorkerJob(name, task, 0.01, Clock(), None)
        return
    with closing(Scheduler(Clock())) as scheduler:
        scheduler.start()
        yield lambda name, task: ScheduledJob(name, task, 0.01, Clock(), scheduler)


def test_job_runs_again_after_error_and_blocked_job_delays_no_other(create_job):
    runs, unblock_event = [], threading.Event()

    def fail_once():
        runs.append(None)
        if len(runs) == 1:
            raise ValueError("the first run fails")

    blocked_job, failing_job = jobs = [create_job("blocked", unblock_event.wait), create_job("failing", fail_once)]
    for job in jobs:
        job.start()
    try:
        wait_until(lambda: len(runs) > 2)
        assert (failing_job.error, bool(failing_job.last_success), blocked_job.last_success) == (None, True, None)
        unblock_event.set()
        first_success = wait_until(lambda: blocked_job.last_success)
        wait_until(lambda: blocked_job.last_success > first_success)
    finally:
        unblock_event.set()
        for job in jobs:
            job.stop()


def test_worker_job_ignores_its_event_during_min_delay():
    runs, wakeup_event = [], threading.Event()
    job = WorkerJob("delayed", lambda: (runs.append(None), wakeup_event.set()), 0.01, Clock(), wakeup_event, 3600)
    job.start()
    wait_until(lambda: job.last_success)
    job.stop()
    assert len(runs) == 1


def test_health_shows_a_failing_job_and_its_last_success(start_embedded):
    servlet = start_embedded()
    servlet.connect().producer()
    (job,) = (job for job in servlet.servlet.jobs if job.name == "journal")

    def run_and_get_health():
        job.run()
        with urlopen(f"{servlet.url}/health") as response:
            report = json.load(response)
        (entry,) = (entry for entry in report["jobs"] if entry["name"] == "journal")
        return report["status"], entry["failing"], entry["last_success"]

    status, is_failing, last_success = run_and_get_health()
    assert (status, is_failing) == ("ok", False)
    with simulate_full_disk(servlet.data / "journal"):
        assert run_and_get_health() == ("degraded", True, last_success)
    assert run_and_get_health()[:2] == ("ok", False)
