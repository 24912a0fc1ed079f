"""/health fails if and only if the servlet cannot accept inserts."""

import resource

import pytest

from rgma import files
from rgma.errors import TemporaryError
from rgma_servlet.store import apply_records
from tests.harness.disks import intercept_calls, raise_io_error, simulate_full_disk
from tests.harness.load import (
    connect_with_load_table,
    expect_temporary_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import wait_until
from tests.http.calls import call_api

HEALTHY = (200, [])


def get_health(servlet):
    response = call_api(servlet, "GET", "/health", Authorization=None)
    assert b"load" not in response.body and str(servlet.data).encode() not in response.body
    assert (response.json["status"] == "failing") == (response.status == 503)
    return response.status, response.json["obstacles"]


def run_job(servlet, name):
    (job,) = (job for job in servlet.servlet.jobs if job.name == name)
    job.run()


def test_idle_process_detects_full_disk_and_recovery(start_process):
    servlet = start_process()
    producer = open_declared_producer(connect_with_load_table(servlet))
    assert get_health(servlet) == HEALTHY
    original_limits = resource.prlimit(servlet.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(servlet.process.pid, resource.RLIMIT_FSIZE, (10_000, original_limits[1]))
    wait_until(lambda: "disk" in get_health(servlet)[1])
    resource.prlimit(servlet.process.pid, resource.RLIMIT_FSIZE, original_limits)
    wait_until(lambda: get_health(servlet) == HEALTHY)
    publish_values(producer, 1)
    assert query_history_values(servlet.connect()) == [1]


@pytest.fixture
def servlet(start_embedded):
    return start_embedded()


def test_failed_or_blocked_fsync_fails_health(servlet):
    with intercept_calls(files, "sync_file", servlet.data, raise_io_error):
        run_job(servlet, "disk")
    assert get_health(servlet) == (503, ["disk"])
    run_job(servlet, "disk")
    assert get_health(servlet) == HEALTHY

    health_during_sync = []

    def simulate_blocked_sync(*_):
        servlet.clock.advance(31)
        health_during_sync.append(get_health(servlet))

    with intercept_calls(files, "sync_file", servlet.data, simulate_blocked_sync):
        run_job(servlet, "disk")
    assert (health_during_sync, get_health(servlet)) == ([(503, ["disk"])], HEALTHY)


def test_log_write_failure_fails_health_until_successful_insert_or_timeout(servlet, monkeypatch):
    monkeypatch.setattr("rgma_servlet.monitoring.health._INSERT_FAILURE_WINDOW_SECONDS", 300)
    producer = open_declared_producer(connect_with_load_table(servlet, retry_for=0))
    for recover in (lambda: publish_values(producer, 2), lambda: servlet.clock.advance(301)):
        with simulate_full_disk(servlet.data / "logs"), expect_temporary_error("disk_error"):
            publish_values(producer, 1)
        run_job(servlet, "disk")
        assert get_health(servlet) == (503, ["disk"])
        recover()
        assert get_health(servlet) == HEALTHY


def test_store_write_failure_and_shutdown_fail_health(servlet, monkeypatch):
    def raise_store_error(*_):
        raise TemporaryError("store_error", "cannot write load")

    publish_values(open_declared_producer(connect_with_load_table(servlet)), 1)
    with monkeypatch.context() as patch:
        patch.setattr(apply_records, "_add_tuples", raise_store_error)
        run_job(servlet, "apply")
    assert get_health(servlet) == (503, ["store"])
    run_job(servlet, "apply")
    assert get_health(servlet) == HEALTHY
    servlet.servlet.stop_serving()
    assert get_health(servlet) == (503, ["stopping"])
