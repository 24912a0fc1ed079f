"""A short fault-injection run passes, and fails when a safeguard is disabled."""

import re

import pytest

from tests.faults import shim
from tests.faults.__main__ import main
from tests.faults.cluster_runner import ClusterFaultRunner
from tests.faults.grid_runner import GridFaultRunner
from tests.faults.runner import SingleServletFaultRunner
from tests.harness import nats

needs_shim = pytest.mark.skipif(not shim.IS_AVAILABLE, reason="needs Linux and a C compiler")
STORE_COUNTERS = {"flushes", "compactions", "purges of expired tuples", "late tuples", "DELETE statements"}
STORE_COUNTERS |= {"columns added", "comparisons with the model"}


@needs_shim
def test_single_servlet_run_has_no_violations(capsys):
    exit_code, report = main(["--crashes", "12", "--seed", "1"]), capsys.readouterr().out
    assert exit_code == 0, report
    nonzero_counters = re.findall(r"^ *[1-9][\d,]*  (.*)", report, re.MULTILINE)
    expected_counters = {"SIGKILL", "power loss", "torn power loss", "responses dropped", "writes rejected"}
    expected_counters |= {"commit log checkpoints", "tuples in the second table", "segments removed", *STORE_COUNTERS}
    assert expected_counters <= set(nonzero_counters)


@needs_shim
def test_grid_run_has_no_violations(tmp_path):
    with GridFaultRunner(tmp_path, 1) as runner:
        runner.run(3)
    assert runner.violations == []
    assert {"crashes of the registry", "links disabled", "responses dropped", "log trims"} <= (+runner.counts).keys()
    assert {"flushes", "compactions", "late tuples"} <= (+runner.counts).keys()


@needs_shim
def test_disabling_sync_loses_tuples(tmp_path):
    with SingleServletFaultRunner(tmp_path, 1, disabled_safeguards=["sync"]) as runner:
        for _ in range(6):  # Repeated, because a background job may sync just before any one crash.
            runner.traffic.wait_for_progress()
            runner.crash_and_restart("power loss")
    assert "lost" in {violation.kind for violation in runner.violations}


@needs_shim
def test_disabling_checkpoint_syncs_is_detected(tmp_path):
    with SingleServletFaultRunner(tmp_path, 1, disabled_safeguards=["checkpoint-sync"]) as runner:
        for _ in range(6):
            runner.traffic.wait_for_progress(100)
            runner.crash_and_restart("power loss")
    # The servlet notices the loss, and quarantines the table, if a later record or a reader's position shows it.
    assert {violation.kind for violation in runner.violations} & {"lost", "failed"}


@needs_shim
@pytest.mark.parametrize(
    ("safeguard", "expected_detail"), [("segment-sync", "has a wrong checksum"), ("flush-before-trim", "holds records")]
)
def test_disabling_a_safeguard_of_the_store_is_detected(tmp_path, safeguard, expected_detail):
    with SingleServletFaultRunner(tmp_path, 1, disabled_safeguards=[safeguard]) as runner:
        for _ in range(30):  # The first violation ends the loop.
            runner.traffic.wait_for_progress(100)
            runner.crash_and_restart("power loss")
    assert expected_detail in " ".join(map(str, runner.violations))


@needs_shim
def test_disabling_retry_detection_duplicates_tuples(tmp_path):
    with SingleServletFaultRunner(tmp_path, 1, disabled_safeguards=["retry-detection"]) as runner:
        runner.drop_responses(100)
    assert {violation.kind for violation in runner.violations} == {"duplicated"}


@pytest.mark.usefixtures("postgres")  # Skips the test if PostgreSQL is not installed.
def test_cluster_run_has_no_violations(tmp_path):
    nats.require_nats_server()
    with ClusterFaultRunner(tmp_path, 1) as runner:
        runner.run_round(runner.restart_postgres("immediate"), runner.pause_active())
        runner.run_round(runner.kill_leader("table log"))
        runner.run_round(runner.destroy_active())
    assert runner.violations == []
    assert {"multi-message vectors", "records trimmed", *STORE_COUNTERS} <= (+runner.counts).keys()


@pytest.mark.usefixtures("postgres")
def test_disabling_sync_in_cluster_loses_tuples(tmp_path):
    nats.require_nats_server()
    with ClusterFaultRunner(tmp_path, 1, disabled_safeguards=["sync"]) as runner:
        runner.run_round(runner.destroy_active_while_jetstream_hangs())
    assert "lost" in {violation.kind for violation in runner.violations}
