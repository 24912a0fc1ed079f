"""Fault injection into two servlets of one site, three NATS servers and PostgreSQL, singly and in combination."""

import shutil
import signal
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

from tests.faults import patches
from tests.faults.machine import ServletFailedError
from tests.faults.runner import BaseFaultRunner
from tests.harness.clusters import ClusteredSite
from tests.harness.grid_traffic import RepublisherTraffic
from tests.harness.load import get_log_range
from tests.harness.nats import Nats
from tests.harness.postgres import Postgres, find_bin_directory
from tests.harness.servlets import ServletProcess, wait_until

_MAX_MESSAGE_BYTES = 4096
# Imports run on one thread, which gets a small share of a busy machine.
_START_TIMEOUT_SECONDS = 180
_SETTINGS = {"segment_size": 16384, "replay_size": 1}
# A substring of the JetStream stream name for each kind of stream.
_STREAM_NAME_PARTS = {"table log": "_log_logs_", "journal": "_log_journal", "lease": "_lease"}
# The Raft groups whose leader can be killed.
_RAFT_GROUPS = (*_STREAM_NAME_PARTS, "metadata")


class _ClusterTraffic(RepublisherTraffic):
    _max_pause_seconds = 0.15

    def _list_urls(self, site, _url):
        return [servlet.url for servlet in site.servlets]

    def _choose_vector_size(self, rng):
        """Occasionally return a size that spans several messages: a tuple takes more than 16 bytes."""
        if rng.random() < 0.015:
            return _MAX_MESSAGE_BYTES // 16 + rng.randrange(100)
        return super()._choose_vector_size(rng)

    def flush_rollup(self):
        """Flush the roll-up, which otherwise retains the log."""
        self._rollup.flush()


class _Fault:
    """Three callbacks: `inject` causes the fault, `restore_service` lets the site serve, `recover` undoes the rest."""

    def __init__(self, inject, restore_service=lambda: None, recover=lambda: None):
        self.inject, self.restore_service, self.recover = inject, restore_service, recover


class ClusterFaultRunner(BaseFaultRunner):
    def run(self, crash_count):
        """Each round injects a fault into one, two or all three of PostgreSQL, NATS and the servlets."""
        postgres_faults = [partial(self.restart_postgres, mode) for mode in ("fast", "immediate")]
        nats_faults = [partial(self.kill_leader, raft_group) for raft_group in _RAFT_GROUPS]
        servlet_faults = [self.destroy_active, self.pause_active] * 2 + [self.destroy_both, self.pause_until_takeover]
        fault_cycles = list(map(self._cycle_shuffled, (postgres_faults, nats_faults, servlet_faults)))
        # The indices in `fault_cycles` of each round's faults.
        rounds = self._cycle_shuffled([(0,), (1,), (2,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
        while crash_count > 0:
            faults = [next(fault_cycles[index])() for index in next(rounds)]
            self.run_round(*faults)
            crash_count -= len(faults)

    def run_round(self, *faults):
        """Inject `faults` in random order, and recover in the given order: list the servlets' dependencies first."""
        self.counts["rounds with overlapping faults"] += len(faults) > 1
        for fault in self._rng.sample(faults, len(faults)):
            fault.inject()
            # The next fault then occurs at a random stage of an election or a takeover.
            time.sleep(self._rng.choice([0, 1, 4]) * self._rng.random() * (len(faults) > 1))
        for fault in faults:
            fault.restore_service()
        self._wait_for_traffic()
        for fault in faults:
            fault.recover()
        self.traffic.flush_rollup()
        self._wait_for_traffic()

    def restart_postgres(self, mode):
        def stop_postgres():
            self._postgres.stop(mode)
            self._record_fault(f"PostgreSQL restarts: {mode}")
            time.sleep(self._rng.random())

        return _Fault(stop_postgres, self._postgres.start)

    def kill_leader(self, raft_group):
        leader, *_ = self._wait_until(lambda: self._find_leaders(raft_group))

        def kill_server():
            self._nats.kill(leader)
            self._record_fault(f"NATS leaders killed: {raft_group}")

        return _Fault(kill_server, recover=self._nats.start)

    def destroy_active(self):
        active, _ = self._get_active_and_standby()
        destroy = partial(self._destroy_servlets, "active servlets lost with their data directory", active)
        return _Fault(destroy, recover=active.start)

    def destroy_active_while_jetstream_hangs(self):
        """No insert may be acknowledged while JetStream hangs."""
        destruction = self.destroy_active()

        def destroy_during_hang():
            with self._nats.suspend():
                self.traffic.wait_for_vectors(20)
                destruction.inject()
            self._record_fault("hangs of all NATS servers")

        return _Fault(destroy_during_hang, recover=destruction.recover)

    def destroy_both(self):
        active, standby = self._get_active_and_standby()
        destroy = partial(self._destroy_servlets, "both servlets lost", active, standby)
        return _Fault(destroy, restore_service=active.start, recover=standby.start)

    def pause_active(self):
        active, _ = self._get_active_and_standby()
        suspend = partial(self._suspend_servlet, "pauses that end after a takeover", active)
        return _Fault(suspend, recover=partial(self._resume_servlet, active))

    def pause_until_takeover(self):
        """The paused servlet resumes while the standby is still fencing it."""
        active, standby = self._get_active_and_standby()
        takeover_count = standby.output.count("taking over")

        def resume_during_takeover():
            self._wait_until(lambda: standby.output.count("taking over") > takeover_count or standby.is_healthy())
            self._resume_servlet(active)

        suspend = partial(self._suspend_servlet, "pauses that end during a takeover", active)
        return _Fault(suspend, restore_service=resume_during_takeover)

    def _start_system(self, work_directory, seed, disabled_safeguards):
        enter_context = self._exit_stack.enter_context
        self._timeline = enter_context((work_directory / "faults.out").open("w"))
        self._nats = enter_context(closing(Nats(f"max_payload: {_MAX_MESSAGE_BYTES}", output=work_directory)))
        self._postgres = enter_context(closing(Postgres(find_bin_directory())))

        class PatchedServlet(ServletProcess):
            """After it loses the lease, it restarts as an unpatched `rgma serve`."""

            is_forked, patch = True, (patches.apply_in_cluster, *disabled_safeguards)

        self._site = ClusteredSite(work_directory, self._nats.url, self._postgres.url, PatchedServlet, **_SETTINGS)
        self._exit_stack.callback(self._site.close)
        for _ in range(2):
            self._site.add_servlet()
        self._grid = self._site.connect()
        return _ClusterTraffic(self._site, seed=seed, abandon_inserts=True, span_tables=True)

    def _restart_all(self):
        self._destroy_servlets("both servlets lost", *self._site.servlets)
        self._site.servlets[0].start()
        first, end = get_log_range(self._grid)
        self.counts.update({"records written": end, "records trimmed": first})
        self.counts["takeovers"] = sum(servlet.output.count("is the active one") for servlet in self._site.servlets)
        self.counts["multi-message vectors"] = sum(len(vector.tuples) > 20 for vector in self.traffic.audit_log.vectors)

    def _get_active_and_standby(self):
        servlets = self._site.servlets
        active = self._wait_until(lambda: next((servlet for servlet in servlets if servlet.is_healthy()), None))
        return active, next(servlet for servlet in servlets if servlet is not active)

    def _find_leaders(self, raft_group):
        """Return the leaders for `raft_group`, with that of the busiest stream first."""
        if raft_group in _STREAM_NAME_PARTS:
            name_part = _STREAM_NAME_PARTS[raft_group]
            streams = [stream for name, stream in self._nats.get_streams().items() if name_part in name]
            return [stream["leader"] for stream in sorted(streams, key=lambda stream: -stream["state"]["last_seq"])]
        return [] if (leader := self._nats.find_meta_leader()) is None else [leader]

    def _destroy_servlets(self, counter_name, *servlets):
        self._check_alive()
        for servlet in servlets:
            servlet.stop()
            shutil.rmtree(servlet.data)
        self._record_fault(counter_name)

    def _suspend_servlet(self, counter_name, servlet):
        servlet.process.send_signal(signal.SIGSTOP)
        self._record_fault(counter_name)

    def _resume_servlet(self, servlet):
        """Send SIGCONT, and wait until the servlet has restarted itself."""
        start_count = servlet.output.count(" at http")
        servlet.process.send_signal(signal.SIGCONT)
        wait_until(
            lambda: self._check_alive() or servlet.output.count(" at http") > start_count, _START_TIMEOUT_SECONDS
        )

    def _record_fault(self, counter_name):
        self.counts[counter_name] += 1
        print(datetime.now(UTC).time(), counter_name, file=self._timeline, flush=True)

    def _wait_for_traffic(self):
        vectors = self.traffic.audit_log.vectors
        vector_count, required_count = len(vectors), self._rng.randint(10, 60)
        self._wait_until(lambda: sum(vector.is_acknowledged for vector in vectors[vector_count:]) >= required_count)
        self.traffic.wait_for_progress()

    def _wait_until(self, condition):
        return self.traffic.wait_until(lambda: self._check_alive() or condition())

    def _check_alive(self):
        for servlet in self._site.servlets:
            if servlet.process.poll() not in (None, -signal.SIGKILL):
                last_line = servlet.output.strip().rpartition("\n")[2]
                raise ServletFailedError(f"the servlet exited unexpectedly: {last_line}")
