"""Runs a temporary grid of servlets, and removes its processes and files afterwards."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import rgma
from rgma import local
from rgma.error_codes import ErrorCode
from rgma_servlet.auth.principal import SITE


def _run_uninterrupted(action: Callable[[], object]) -> None:
    """Run `action` in a worker thread, where no signal can separate a resource's creation from its cleanup."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(action).result()


class DemoServlets:
    def __init__(self, exit_stack: ExitStack) -> None:
        self._exit_stack = exit_stack
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._urls: dict[str, str] = {}

    def start(self, registry: str, member_sites: Sequence[str]) -> None:
        _run_uninterrupted(self._create_directory)
        _run_uninterrupted(lambda: self._start_processes([registry], {}))
        self._token = self._wait_until_ready(registry).token
        with self.connect(registry) as grid:
            token = grid.create_token("sites", roles=[SITE])["token"]
        _run_uninterrupted(
            lambda: self._start_processes(member_sites, {"RGMA_REGISTRY": self._urls[registry], "RGMA_TOKEN": token})
        )
        for name in member_sites:
            self._wait_until_ready(name)

    def connect(self, name: str) -> rgma.Grid:
        return rgma.connect(self._urls[name], token=self._token, retry_for=5)

    def get_url(self, name: str) -> str:
        return self._urls[name]

    def kill_servlet(self, name: str) -> None:
        self._processes[name].kill()
        self._processes[name].wait()

    def _create_directory(self) -> None:
        self._directory = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="rgma-demo-")))

    def _start_processes(self, names: Sequence[str], settings: dict[str, str]) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RGMA_")} | settings
        for name in names:
            flags = ["--name", name, "--data", str(self._directory / name), "--port", "0"]
            # -P prevents imports from the current directory.
            command = [sys.executable, "-P", "-m", "rgma_cli", "serve", *flags]
            with self._get_log_path(name).open("wb") as output:
                self._processes[name] = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
            self._exit_stack.callback(self.kill_servlet, name)

    def _wait_until_ready(self, name: str) -> local.LocalServlet:
        while not (address := local.find_running_servlet(self._directory / name)):
            if self._processes[name].poll() is not None:
                reason = f"the servlet of {name} did not start: {self._get_log_path(name).read_text().strip()}"
                raise rgma.PermanentError(ErrorCode.CANNOT_START, reason)
            time.sleep(0.02)
        self._urls[name] = address.url
        return address

    def _get_log_path(self, name: str) -> Path:
        return self._directory / f"{name}.log"


@contextmanager
def start_temporary_grid(registry: str, *member_sites: str) -> Iterator[DemoServlets]:
    exit_stack = ExitStack()
    try:
        servlets = DemoServlets(exit_stack)
        servlets.start(registry, member_sites)
        yield servlets
    finally:
        _run_uninterrupted(exit_stack.close)
