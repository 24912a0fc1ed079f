"""Finding, starting and stopping server programs."""

import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
TIMEOUT_SECONDS = 60


def find_program(name: str) -> str | None:
    # Debian installs some servers outside a non-root user's PATH.
    directories = [*os.get_exec_path(), "/usr/sbin", *sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True)]
    return shutil.which(name, path=os.pathsep.join(directories))


def configure_for_many_clients() -> None:
    """Raise the file descriptor limit and the GIL switch interval, for a process with about 1,000 client threads."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65536), hard_limit))
    # Each thread waiting for the GIL wakes once per interval; at the default interval this saturates all cores.
    sys.setswitchinterval(0.1)


def find_free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def wait_until(condition: Callable[[], bool], description: str) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {TIMEOUT_SECONDS} s waiting for {description}")
        time.sleep(0.05)


@contextmanager
def run_server(
    command: Sequence[str], directory: Path, is_ready: Callable[[], bool], **popen_options: Any
) -> Iterator[int]:
    """Run `command` for the duration of the `with` block, and yield its process id once `is_ready` returns True."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the server on SIGTERM too.
    log_path = directory / "server.log"
    with log_path.open("wb") as log:
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT, **popen_options
        )
    try:
        wait_until(lambda: server.poll() is not None or is_ready(), f"{command[0]} to start")
        if server.returncode is not None:
            raise ChildProcessError(f"{command[0]} exited with status {server.returncode}")
        yield server.pid
    except Exception as error:
        # The log is about to be deleted with its directory.
        error.add_note(f"End of the server log:\n{log_path.read_text(errors='replace')[-2000:]}")
        raise
    finally:
        _stop_server(server)


def _stop_server(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
