"""The programs in examples/, run as their README describes."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import pytest

from rgma_schemas import standard_tables
from tests.harness.programs import require_program

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def start_example(shared_servlet, grid):
    for statement in standard_tables().values():
        grid.execute(statement)
    with ExitStack() as exit_stack:

        def start_program(name, *arguments, token=shared_servlet.token, url=shared_servlet.url):
            process = subprocess.Popen(
                [*([sys.executable] if name.endswith(".py") else []), EXAMPLES / name, *map(str, arguments)],
                env=os.environ | {"RGMA_URL": url, "RGMA_TOKEN": token},
                text=True,
                start_new_session=True,
                **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            )
            exit_stack.enter_context(process)
            exit_stack.callback(process.kill)
            return process

        yield start_program
    for table in ("HostLoad", "JobStatus"):
        grid.execute(f"DELETE FROM {table} WHERE true")


@pytest.fixture
def start_wrapped_job(start_example):
    require_program("curl", "curl")
    return lambda *arguments, **options: start_example("job_wrapper.sh", *arguments, **options)


def get_job_states(grid, job_id):
    return list(grid.history("SELECT state, exitCode FROM JobStatus WHERE jobId = ? ORDER BY RgmaTimestamp", [job_id]))


def test_publish_load_inserts_host_load(start_example, grid):
    process = start_example("publish_load.py", "King's", "--every", 0.01, "--count", 3)
    assert (process.communicate(), process.returncode) == (("", ""), 0)
    rows = grid.history("SELECT host, cores, load1 >= 0 FROM HostLoad WHERE site = ?", ["King's"])
    assert list(rows) == [(socket.gethostname(), os.cpu_count(), True)] * 3


def test_alarm_prints_once_per_state_change(start_example, grid):
    def publish_load(load_average):
        grid.execute("INSERT INTO HostLoad (site, host, load1, cores) VALUES ('RAL', ?, ?, 4)", ["wn1\n", load_average])

    publish_load(9)
    alarm = start_example("load_alarm.py", "--limit", 2)
    assert alarm.stdout.readline() == "ALARM 'wn1\\n' at 'RAL': load 9.0\n"
    for load_average in (10, None, 7, 6, 11):
        publish_load(load_average)
    assert alarm.stdout.readline() == "clear 'wn1\\n' at 'RAL': load 7.0\n"
    assert alarm.stdout.readline() == "ALARM 'wn1\\n' at 'RAL': load 11.0\n"


def test_history_frame_prints_hourly_means(start_example, grid):
    readings = [(12, 10, 1.0), (12, 50, 2.0), (13, 5, 4.25)]
    for hour, minute, load_average in readings:
        insert = "INSERT INTO HostLoad (site, host, load1, RgmaTimestamp) VALUES ('RAL', 'wn1', ?, ?)"
        grid.execute(insert, [load_average, datetime(2024, 3, 1, hour, minute, tzinfo=UTC)])
    output, errors = start_example("history_frame.py", "--since", "2024-03-01").communicate()
    assert errors == ""
    assert [line.split()[1:] for line in output.splitlines()[-2:]] == [
        ["12:00:00+00:00", "1.50"],
        ["13:00:00+00:00", "4.25"],
    ]


@pytest.mark.parametrize(("exit_code", "state"), [(0, "Done"), (3, "Failed")])
def test_wrapper_preserves_standard_streams_and_exit_code(start_wrapped_job, grid, exit_code, state):
    job_id = f'17[{exit_code}] "é" \\n $HOME'
    process = start_wrapped_job(job_id, "sh", "-c", f"cat; exit {exit_code}")
    assert (process.communicate("input"), process.returncode) == (("input", ""), exit_code)
    assert get_job_states(grid, job_id) == [("Running", None), (state, exit_code)]


def test_wrapper_reports_cancelled_job(start_wrapped_job, grid):
    process = start_wrapped_job("18", "sh", "-c", "echo begun; exec cat")
    assert process.stdout.readline() == "begun\n"
    os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(30) == 143
    assert get_job_states(grid, "18") == [("Running", None), ("Cancelled", 143)]


def test_wrapper_tries_each_url_until_one_succeeds(start_wrapped_job, shared_servlet, grid):
    process = start_wrapped_job(
        "20", "true", url=f"{shared_servlet.url}/elsewhere, {shared_servlet.url}/,{shared_servlet.url}/never"
    )
    assert process.communicate()[1].count("curl:") == 2
    assert get_job_states(grid, "20") == [("Running", None), ("Done", 0)]


def test_job_runs_when_its_state_is_rejected(start_wrapped_job):
    process = start_wrapped_job("19", "echo", "ran", token="wrong")
    output, errors = process.communicate()
    assert (output, process.returncode) == ("ran\n", 0)
    assert "could not publish the state Done" in errors
