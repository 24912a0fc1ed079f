"""Fault runners: they inject faults into servlets under traffic, and collect the violations."""

import itertools
import random
from collections import Counter
from contextlib import ExitStack, closing
from unittest.mock import patch

from tests.faults import patches
from tests.faults.machine import Machine, ServletFailedError
from tests.faults.model_workload import ModelWorkload
from tests.harness.audit_log import Violation
from tests.harness.traffic import Traffic, TrafficHaltedError

# Each is a kind of crash, and whether the shim kills the servlet just before one of its file operations.
CRASH_MODES = list(itertools.product(("SIGKILL", "power loss", "torn power loss"), (True, False)))


class BaseFaultRunner:
    """A subclass implements `_start_system`, which starts its machines and returns their traffic."""

    def __init__(self, work_directory, seed, disabled_safeguards=()):
        self.counts = Counter()
        self.violations = []
        self._rng = random.Random(seed)
        self._machines = []
        self._work_directory = work_directory
        with ExitStack() as self._exit_stack:
            fast_retries = patch("rgma.transport.client.generate_backoff_delays", lambda: itertools.repeat(0.03))
            self._exit_stack.enter_context(fast_retries)
            self.traffic = self._start_system(work_directory, seed, disabled_safeguards)
            self._exit_stack.callback(self.traffic.close)
            self._model_workload = ModelWorkload(self.traffic.grid, self.traffic.audit_log, self.counts)
            self.traffic.add_workload("the model's workload", self._model_workload.run_operation)
            self._exit_stack = self._exit_stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, _exception_type, failure, _traceback):
        """Crash every servlet once more, verify the results, and set `violations`."""
        with self._exit_stack:
            try:
                if failure is None:
                    self._verify_results()
            except (TrafficHaltedError, ServletFailedError) as error:
                failure = error
            if isinstance(failure, ServletFailedError):
                self.traffic.audit_log.recorded_violations.append(Violation("failed", "a servlet", str(failure)))
            if is_halted := isinstance(failure, TrafficHaltedError | ServletFailedError):
                self.violations = list(self.traffic.audit_log.recorded_violations)
        self.counts.update(patches.list_events(self._work_directory))
        return is_halted

    def _verify_results(self):
        self.traffic.stop_publishing()
        self._restart_all()
        self._model_workload.compare_with_model()
        self.traffic.collect_results()
        self.violations = self.traffic.audit_log.find_violations()

    def _restart_all(self):
        for machine in self._machines:
            machine.stop("power loss")
            machine.start()

    def _create_machine(self, work_directory):
        self._machines.append(self._exit_stack.enter_context(closing(Machine(work_directory, self._rng, self.counts))))
        return self._machines[-1]

    def _cycle_shuffled(self, choices):
        """Yield `choices` in repeated random permutations, so that even a short run includes each one."""
        while True:
            yield from self._rng.sample(choices, len(choices))


class SingleServletFaultRunner(BaseFaultRunner):
    """Injects faults into one servlet, whose clients connect through a proxy."""

    def run(self, crash_count):
        faults = self._cycle_shuffled(
            [self.drop_connections, self.drop_responses, self.fill_disk, self._machine.fail_syncs]
        )
        crash_modes = self._cycle_shuffled(CRASH_MODES)
        for index in range(crash_count):
            if index % 4 == 3:  # Its first request after a start queries the store, so it could starve.
                self.traffic.wait_for_publisher("agent")
            next(faults)()
            if self._rng.random() < 0.7:  # Otherwise the crash occurs while the fault is still active.
                self._machine.clear_faults()
                self.traffic.wait_for_progress(self._rng.randint(1, 20))
            crash_mode, at_system_call = next(crash_modes)
            if at_system_call:
                self._machine.kill_at_system_call()
            self.crash_and_restart(crash_mode, crash_during_recovery=self._rng.random() < 0.1)
            self.traffic.wait_for_progress(self._rng.randint(1, 10))

    def drop_connections(self):
        self.counts["connections dropped"] += self._proxy.disconnect_all()
        self._truncate_responses("responses truncated", [self._rng.randint(1, 600) for _ in range(3)])

    def drop_responses(self, response_count=5):
        self._truncate_responses("responses dropped", [0] * response_count)

    def fill_disk(self):
        control = self._machine.control
        target_count = control.rejected_writes + self._rng.randint(1, 40)
        control.free_bytes = self._rng.randrange(8192)
        self.counts["full disks"] += 1
        self.traffic.wait_until(lambda: control.rejected_writes >= target_count or self._machine.has_exited)

    def crash_and_restart(self, crash_mode, crash_during_recovery=False):
        """With `crash_during_recovery`, the first restart is interrupted by another crash."""
        self._machine.stop(crash_mode)
        if crash_during_recovery:
            self._machine.crash_in_recovery(crash_mode)
        self._machine.start()

    def _start_system(self, work_directory, seed, disabled_safeguards):
        self._machine = self._create_machine(work_directory)
        self._machine.boot_servlet(disabled_safeguards)
        self._proxy = self._machine.create_proxy()
        return Traffic(self._machine.servlet, self._proxy.url, seed, abandon_inserts=True, span_tables=True)

    def _truncate_responses(self, counter_name, byte_limits):
        self._proxy.disconnect_after(*byte_limits)
        self.traffic.wait_until(lambda: not self._proxy.pending_disconnects or self._machine.has_exited)
        self.counts[counter_name] += len(byte_limits)
