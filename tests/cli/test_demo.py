import os
import re
import signal

import pytest

from tests.harness.servlets import wait_until


@pytest.fixture
def start_demo(start_command, start_screen, tmp_path):
    """Return a function that starts the demo. Teardown checks its exit code, and that no file or process remains."""
    processes = []

    def start_subprocess(*flags, on_screen=False):
        options = {"env": {"TMPDIR": str(tmp_path), "RGMA_DATA": str(tmp_path / "local"), "TERM": "xterm"}}
        if on_screen:
            processes.append((screen := start_screen("demo", *flags, cwd=tmp_path, **options)).process)
            return screen
        processes.append(start_command("demo", *flags, cwd=tmp_path, start_new_session=True, **options))
        return processes[0]

    yield start_subprocess
    assert processes[0].wait(30) == 0
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(ProcessLookupError):
        os.killpg(processes[0].pid, 0)


def test_piped_demo_prints_plain_text_and_exits(start_demo):
    output, errors = start_demo("--seconds", 1).communicate()
    assert errors == ""
    assert "\x1b" not in output
    assert re.search(r"RAL +80 hosts", output)
    assert re.search(r"CERN +120 hosts", output)
    assert "Queried at CERN: CERN is up, NIKHEF is up, RAL is up" in output
    assert re.search(r"^http://127.0.0.1:\d+/#token=[\w.-]+$", output, re.MULTILINE)
    assert "rgma serve" in output


def test_terminal_demo_shows_expired_producer_then_failed_site(start_demo):
    screen = start_demo("--seconds", 2, on_screen=True)
    screen.wait_for_text("NIKHEF sends no heartbeats", timeout=120)  # Three servlets must start first.
    screen.wait_for_text("rgma serve")
    assert re.search(rb"NIKHEF sends no heartbeats.*NIKHEF is down.*rgma serve", screen.received, re.DOTALL)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_demo_during_startup(start_demo, tmp_path, stop_signal):
    process = start_demo()
    wait_until(lambda: list(tmp_path.glob("*/CERN.log")))
    (os.killpg if stop_signal == signal.SIGINT else os.kill)(process.pid, stop_signal)
    output, errors = process.communicate()
    assert "rgma serve" in output
    assert errors == ""
