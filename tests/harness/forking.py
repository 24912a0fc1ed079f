"""A servlet forked from a dedicated launcher process, because LD_PRELOAD applies only at process start."""

import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

from tests.harness.forkserver import PRELOADED_MODULES
from tests.harness.servlets import ServletProcess, wait_until


class ForkedServlet(ServletProcess):
    """`patch` is a function that patches the servlet's process, followed by its arguments."""

    def __init__(self, data, patch, environment=None, **settings):
        environment = (environment or {}) | {f"RGMA_{name.upper()}": str(value) for name, value in settings.items()}
        self.process = _Launcher(data.with_suffix(".out"), environment, *patch)
        super().__init__(data, **settings)

    def start(self):
        assert self.try_to_start(), self.output

    def try_to_start(self):
        """Start the servlet. Return False if it exited before it was ready."""
        address_file = self.data / "servlet.json"
        address_file.unlink(missing_ok=True)
        self.process.send_command("start", "serve", "--data", str(self.data), "--port", str(self.port))
        wait_until(lambda: address_file.exists() or self.process.poll() is not None, 60)
        if is_ready := address_file.exists():
            self.port = int(json.loads(address_file.read_text())["url"].rpartition(":")[2])
        return is_ready

    def close(self):
        super().close()
        self.process.close()


class _Launcher:
    """A launcher process with a `Popen`-like interface to its most recent child."""

    def __init__(self, output, environment, patch, *arguments):
        with output.open("a") as output_file:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, patch.__module__, patch.__name__, *map(str, arguments)],
                cwd=Path(__file__).parents[2],
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output_file,
                text=True,
            )
        self._output = output

    def send_command(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, self._output.read_text()
        return json.loads(reply)

    def kill(self):
        self.send_command("kill")

    def poll(self):
        return self.send_command("poll")

    def wait(self, timeout=60):
        wait_until(lambda: self.poll() is not None, timeout)
        return self.poll()

    def close(self):
        self._process.communicate()


def _fork_servlet(arguments):
    if child_pid := os.fork():
        return child_pid
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.argv[1:] = arguments
    try:
        sys.modules["rgma_cli.main"].main()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _run_launcher(module, patch, *arguments):
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    getattr(importlib.import_module(module), patch)(*arguments)
    child_pid = exit_code = None
    try:
        for request, *command_arguments in map(json.loads, sys.stdin):
            if request == "start":
                child_pid, exit_code = _fork_servlet(command_arguments), None
            elif child_pid:
                if request == "kill":
                    os.kill(child_pid, signal.SIGKILL)
                exited_pid, wait_status = os.waitpid(child_pid, 0 if request == "kill" else os.WNOHANG)
                if exited_pid:
                    child_pid, exit_code = None, os.waitstatus_to_exitcode(wait_status)
            print(json.dumps(exit_code), flush=True)
    finally:
        if child_pid:
            os.kill(child_pid, signal.SIGKILL)


if __name__ == "__main__":
    _run_launcher(*sys.argv[1:])
