"""A servlet that sends itself SIGKILL at a chosen call within a step."""

import os
import signal
import threading
from pathlib import Path

from rgma import files
from rgma.log import SegmentLog
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.store import apply_records
from rgma_servlet.store.segment_store import Store
from rgma_servlet.wal.deduplication import DeduplicationIndex
from tests.harness.servlets import ServletProcess

_STEPS = {
    "snapshot": (SessionTracker, "write_snapshot"),
    "roll": (SegmentLog, "_roll_segment"),
    "trim": (SegmentLog, "trim"),
    "store": (Store, "apply_entries"),
    "receipts": (DeduplicationIndex, "save_records"),
}
_CRASH_POINTS = {"sync_file": files, "sync_path": files, "_add_tuples": apply_records}


class CrashingServlet(ServletProcess):
    def __init__(self, data, **settings):
        self._command_file = data.with_suffix(".command")
        self.patch = install_crash_hooks, self._command_file
        super().__init__(data, **settings)

    def crash_in_step(self, step, call, skip_count):
        """Kill the servlet in `step` at `call` (or at "return"), after `skip_count` such calls have completed."""
        files.write_atomically(self._command_file, f"{step} {call} {skip_count}".encode())
        assert self.process.wait(60) == -signal.SIGKILL, self.output
        self._command_file.unlink()


def install_crash_hooks(path):
    """Patch the servlet's process so that it executes the crash command in the file `path`."""
    command_file = Path(path)
    thread_state = threading.local()

    def read_pending_calls(step):
        words = command_file.read_text().split() if command_file.exists() else [None]
        return [words[1]] * (int(words[2]) + 1) if words[0] == step else None

    def count_call(call):
        if call in (remaining_calls := getattr(thread_state, "calls", [])):
            remaining_calls.pop()
            if not remaining_calls:
                os.kill(os.getpid(), signal.SIGKILL)

    def wrap_call(call, function):
        def run_call(*arguments):
            count_call(call)
            return function(*arguments)

        return run_call

    def wrap_step(step, function):
        def run_step(*arguments):
            if not (calls := read_pending_calls(step)):
                return function(*arguments)
            thread_state.calls = calls
            function(*arguments)
            count_call("return")
            del thread_state.calls  # This run of the step did not reach the crash point.
            return None

        return run_step

    for call, owner in _CRASH_POINTS.items():
        setattr(owner, call, wrap_call(call, getattr(owner, call)))
    for step, (owner, name) in _STEPS.items():
        setattr(owner, name, wrap_step(step, getattr(owner, name)))
    run_maintenance = SessionTracker.run_maintenance

    def snapshot_or_run_maintenance(tracker):
        return tracker.write_snapshot() if read_pending_calls("snapshot") else run_maintenance(tracker)

    SessionTracker.run_maintenance = snapshot_or_run_maintenance
