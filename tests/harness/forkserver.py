"""Runs `rgma` in a process forked from a server with preloaded imports, which saves two seconds per start."""

import multiprocessing
import os
import signal
import subprocess
import sys

PRELOADED_MODULES = (
    "rgma_cli.main",
    "rgma_servlet.server.process",
    "sqlalchemy.dialects.sqlite",
    "pyarrow.dataset",
    "pandas",
)
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [__name__, "pytest", "psycopg", "sqlalchemy.dialects.postgresql.psycopg", *PRELOADED_MODULES]
)


class ForkedProcess:
    """Has a `Popen`-like interface. `patch` is a function that patches the new process, followed by its arguments."""

    def __init__(self, command, environment, output, patch=None):
        self._process = _context.Process(target=_run_command, args=[command, dict(environment), output, patch])
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("rgma", timeout)
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_command(command, environment, output, patch):
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.orig_argv, sys.argv = command, ["rgma", *command[command.index("rgma_cli") + 1 :]]
    if patch:
        patch[0](*patch[1:])
    sys.modules["rgma_cli.main"].main()
