"""A servlet on a simulated disk that can lose power, and the proxies in front of it."""

import re
import signal
import time
from contextlib import ExitStack, closing

from tests.faults import patches
from tests.faults.disk import DiskModel
from tests.faults.shim import UNLIMITED, Shim
from tests.harness.forking import ForkedServlet
from tests.harness.proxy import Proxy

# The path substrings that a fault can apply to. The empty one matches every file.
TARGET_PATHS = (b"", b"/logs/", b"/commits-", b".log", b"/journal", b".parquet", b"/manifest", b"/receipts.sqlite")
_SETTINGS = {"segment_size": 16384, "replay_size": 1}
# How long to wait for the servlet to access the target of a fault.
_FAULT_TIMEOUT_SECONDS = 0.5
# SQLite memory-maps the first and rebuilds it at each start. The harness itself removes the second.
_UNTRACED_SUFFIXES = ("-shm", "servlet.json")
# The servlet runs despite these, and its clients would retry until their timeout.
_CORRUPTION_PATTERN = re.compile(r"^.*(is quarantined|has a wrong checksum|parquet is missing).*", re.MULTILINE)


class ServletFailedError(Exception):
    """The servlet exited unexpectedly, or did not start."""


class Machine:
    def __init__(self, work_directory, rng, counts):
        work_directory.mkdir(exist_ok=True)
        self._rng, self._counts = rng, counts
        self._data_directory = work_directory.resolve() / "data"
        self._disk, self._shim = DiskModel(self._data_directory), Shim(work_directory, self._data_directory)
        self.control = self._shim.control
        self.servlet = None
        self._proxies, self._exit_stack = [], ExitStack()

    def create_proxy(self):
        """Return a new proxy to the servlet. Its URL is stable across restarts."""
        self._proxies.append(self._exit_stack.enter_context(closing(Proxy(self.servlet and self.servlet.port))))
        return self._proxies[-1]

    def boot_servlet(self, disabled_safeguards=(), **settings):
        patch = patches.apply, *disabled_safeguards
        servlet = ForkedServlet(self._data_directory, patch, self._shim.environment, **_SETTINGS | settings)
        self.servlet = self._exit_stack.enter_context(closing(servlet))
        self._set_proxy_port(servlet.port)

    def close(self):
        self._counts["writes rejected"] += self.control.rejected_writes
        self._counts["syncs failed"] += self.control.failed_syncs
        self._exit_stack.close()

    @property
    def has_exited(self):
        return self.servlet.process.poll() is not None

    def kill_at_system_call(self):
        self._schedule_kill(self._rng.choice(TARGET_PATHS), 25)
        _wait_for_fault(lambda: self.control.was_killed)

    def fail_syncs(self):
        self.control.target = self._rng.choice(TARGET_PATHS)
        self.control.syncs_to_fail = self._rng.randint(1, 3)
        _wait_for_fault(lambda: self.control.syncs_to_fail <= 0)

    def clear_faults(self):
        self.control.free_bytes, self.control.syncs_to_fail = UNLIMITED, 0

    def stop(self, crash_mode):
        """Kill the servlet, and leave in its data directory what would survive `crash_mode`."""
        self._set_proxy_port(None)
        self.servlet.stop()
        self.servlet.port = 0  # Another process may take the old port before the restart.
        if self.servlet.process.poll() != -signal.SIGKILL:
            self._raise_failure("the servlet exited unexpectedly")
        calls = self._shim.drain_calls()
        self._disk.replay_calls(calls)
        self._count_operations(calls)
        # No call was in progress, so any difference from the model is a change that the shim missed.
        if self.control.was_killed:
            differing_paths = self._disk.find_differences()
            untraced_paths = [path for path in differing_paths if not path.name.endswith(_UNTRACED_SUFFIXES)]
            assert not untraced_paths, f"changes that the shim did not trace: {untraced_paths}"
        if crash_mode != "SIGKILL":
            self._disk.lose_power(self._rng if crash_mode == "torn power loss" else None)
        self._disk.write_to_disk()
        self._counts[crash_mode] += 1
        self.control.was_killed = self.control.calls_until_kill = 0
        self.clear_faults()

    def crash_in_recovery(self, crash_mode):
        self._schedule_kill(b"", 40)
        self._counts["crashes during recovery"] += not self.servlet.try_to_start()
        self.stop(crash_mode)

    def start(self):
        if not self.servlet.try_to_start():
            self._raise_failure("the servlet did not start")
        if corruption := _CORRUPTION_PATTERN.search(self.servlet.output):
            raise ServletFailedError(corruption[0])
        self._set_proxy_port(self.servlet.port)

    def _set_proxy_port(self, port):
        for proxy in self._proxies:
            proxy.port = port

    def _count_operations(self, calls):
        for call in (call for call in calls if call.kind in "cru"):
            match call.kind, call.path.parent.name, call.path.suffix:
                case "r", "journal", _:
                    self._counts["journal rolls"] += 1
                case "u", "logs", "":
                    self._counts["commit log checkpoints"] += 1
                case "r" | "u", name, ".draft" | ".log" if name.isdecimal():
                    self._counts["log rolls" if call.kind == "r" else "log trims"] += 1
                case "c" | "u", _, ".parquet":
                    self._counts["segments created" if call.kind == "c" else "segments removed"] += 1

    def _schedule_kill(self, target, max_calls):
        self.control.target = target
        self.control.calls_until_kill = self._rng.randint(1, max_calls)

    def _raise_failure(self, reason):
        last_line = self.servlet.output.strip().rpartition("\n")[2]
        raise ServletFailedError(f"{reason}: {last_line}")


def _wait_for_fault(has_occurred):
    """Return after `_FAULT_TIMEOUT_SECONDS` at the latest, because the servlet need not access the fault's target."""
    deadline = time.monotonic() + _FAULT_TIMEOUT_SECONDS
    while not has_occurred() and time.monotonic() < deadline:
        time.sleep(0.002)
