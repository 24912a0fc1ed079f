import json
import signal

import pytest


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_serve_prints_url_and_stops_cleanly(start_command, tmp_path, stop_signal):
    (config := tmp_path / "site.toml").write_text('name = "RAL"\nport = 1')
    process = start_command("serve", "--data", data := tmp_path / "data", "--port", 0, "--config", config)
    startup_line = process.stdout.readline()
    url = json.loads((data / "servlet.json").read_text())["url"]
    assert startup_line == f"Servlet RAL is ready at {url}, with its data in {data}\n"
    process.send_signal(stop_signal)
    assert process.wait(30) == 0
    assert "Traceback" not in process.stderr.read()


def test_serve_rejects_directory_or_port_in_use(start_command, shared_servlet, tmp_path):
    processes_by_error = {
        "another servlet is running": start_command("serve", "--data", shared_servlet.data, "--port", 0),
        "Address already in use": start_command("serve", "--data", tmp_path / "data", "--port", shared_servlet.port),
    }
    for cause, process in processes_by_error.items():
        (message,) = process.communicate()[1].splitlines()
        assert (process.returncode, message[:6]) == (1, "rgma: ")
        assert cause in message


def test_serve_prints_rgma_data_hint_for_non_default_directory(start_screen, tmp_path):
    screen = start_screen("serve", "--data", tmp_path / "data", "--port", 0, env={"RGMA_TOKEN": ""}, width=300)
    screen.wait_for_text(f"export RGMA_DATA={tmp_path}/data")
