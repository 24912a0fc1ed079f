"""Servlets for tests: a process that can be killed, or one embedded in the test with an adjustable clock."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress

import uvloop

import rgma
from rgma_servlet.application import Servlet
from rgma_servlet.common.clock import Clock, to_microseconds
from rgma_servlet.common.settings import Settings
from rgma_servlet.http.app import Application
from rgma_servlet.server.http_server import HttpServer
from tests.harness.forkserver import ForkedProcess

RGMA_COMMAND = [sys.executable, "-m", "rgma_cli"]


def wait_until(condition, timeout=30):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was not true within {timeout} s"
        time.sleep(0.01)
    return value


class _RestartableServlet:
    """A servlet that restarts on the same port, so that its clients can reconnect."""

    def __init__(self, data, **settings):
        self.data = data
        self.settings = settings
        self.port = 0
        self._grids = []
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def token(self):
        return (self.data / "admin.token").read_text().strip()

    def connect(self, url=None, **options):
        self._grids.append(rgma.connect(url or self.url, **{"token": self.token} | options))
        return self._grids[-1]

    def is_healthy(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=1):
            return True
        return False

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        for grid in self._grids:
            grid.close()
        self.stop()


class ServletProcess(_RestartableServlet):
    """An `rgma serve` process. `stop` sends SIGKILL."""

    command = RGMA_COMMAND
    # Whether to use the fork server. Tests enable it; a measurement of start-up time must not.
    is_forked = False
    patch = None

    @property
    def output(self):
        return self.data.with_suffix(".out").read_text()

    def start(self):
        address_file = self.data / "servlet.json"
        address_file.unlink(missing_ok=True)
        settings = {f"RGMA_{name.upper()}": str(value) for name, value in self.settings.items()}
        arguments = [*self.command, "serve", "--data", str(self.data), "--port", str(self.port)]
        with self.data.with_suffix(".out").open("a") as output:
            if self.is_forked and self.command == RGMA_COMMAND:
                self.process = ForkedProcess(arguments, os.environ | settings, output.name, self.patch)
            else:
                self.process = subprocess.Popen(arguments, env=os.environ | settings, stdout=output, stderr=output)
        wait_until(lambda: address_file.exists() or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.output
        self.port = int(json.loads(address_file.read_text())["url"].rpartition(":")[2])

    def stop(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def suspend(self):
        """Suspend the process with SIGSTOP for the duration of the block."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class AdjustableClock(Clock):
    """The real clocks plus offsets that a test controls."""

    def __init__(self):
        self._wall_offset = self._elapsed_offset = 0.0

    def now(self):
        return super().now() + to_microseconds(self._wall_offset + self._elapsed_offset)

    def monotonic(self):
        return super().monotonic() + self._elapsed_offset

    def advance(self, seconds):
        self._elapsed_offset += seconds

    def step_wall_clock(self, seconds):
        self._wall_offset += seconds


class EmbeddedServlet(_RestartableServlet):
    """A servlet in the test's process. Its jobs run only through `run_jobs`, and its code can be patched."""

    def __init__(self, data, **settings):
        self.clock = AdjustableClock()
        super().__init__(data, **settings)

    def start(self):
        settings = Settings.load(None, {"data": self.data, **self.settings})
        self.servlet = Servlet(settings, self.clock, self._create_storage(settings))
        self.app = Application(self.servlet)
        self._server = HttpServer(self.app, settings.request_timeout)
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self.servlet.grid.membership.announce_url(self.url)
        self.loop = uvloop.new_event_loop()
        self._loop_thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._loop_thread.start()
        self.run_on_loop(self._server.start(listener))

    def stop(self):
        if self.servlet:
            self.servlet.stop_serving()
            self.run_on_loop(self._stop_server())
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._loop_thread.join()
            self.loop.close()
            self.app.close()
            self.servlet.close()
            self.servlet = None

    def run_on_loop(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    async def _stop_server(self):
        await self._server.stop(0.2)
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1)

    def run_jobs(self, *names):
        """Run the named jobs, or all jobs, and assert that none fails."""
        jobs = {job.name: job for job in self.servlet.jobs}
        for name in names or jobs:
            jobs[name].run()
            assert jobs[name].error is None, jobs[name].error

    def _create_storage(self, settings):
        return None
