"""Fault injection into several sites: crashes, and failures of the links between them. The first is the registry."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.faults.runner import CRASH_MODES, BaseFaultRunner
from tests.harness.grid_traffic import GridTraffic


class GridFaultRunner(BaseFaultRunner):
    def __init__(self, work_directory, seed, disabled_safeguards=(), site_count=3):
        self._site_names = [f"site{number}" for number in range(site_count)]
        super().__init__(work_directory, seed, disabled_safeguards)

    def run(self, crash_count):
        link_faults = self._cycle_shuffled([self._drop_connections, self._drop_responses, self._disable_link])
        crash_targets = self._cycle_shuffled(self._machines)
        crash_modes = self._cycle_shuffled(CRASH_MODES)
        links = self._cycle_shuffled(self._links)
        for _ in range(crash_count):
            next(link_faults)(next(links))
            self.traffic.wait_for_vectors(self._rng.randint(10, 60))
            if self._rng.random() < 0.5:  # Otherwise the link stays down during the crash.
                self._enable_links()
            self._crash_machine(next(crash_targets), *next(crash_modes))
            self._enable_links()
            self.traffic.wait_for_progress(self._rng.randint(5, 40))
            if self._rng.random() < 0.3:  # A log is trimmed only after all its readers have advanced.
                self.traffic.wait_for_all_sites()

    def _crash_machine(self, machine, crash_mode, at_system_call):
        if at_system_call:
            machine.kill_at_system_call()
        machine.stop(crash_mode)
        self.counts["crashes of the registry" if machine is self._machines[0] else "crashes of other sites"] += 1
        self.traffic.wait_for_vectors(self._rng.randint(1, 30))
        if self._rng.random() < 0.1:
            machine.crash_in_recovery(crash_mode)
        machine.start()

    def _drop_connections(self, link):
        self.counts["connections dropped"] += link.disconnect_all()
        self._truncate_responses(link, "responses truncated", [self._rng.randint(1, 600) for _ in range(3)])

    def _drop_responses(self, link):
        self._truncate_responses(link, "responses dropped", [0] * 3)

    def _truncate_responses(self, link, counter_name, byte_limits):
        link.disconnect_after(*byte_limits)
        self.traffic.wait_until(lambda: not link.pending_disconnects)
        self.counts[counter_name] += len(byte_limits)

    def _disable_link(self, link):
        link.is_down = True
        self.counts.update({"connections dropped": link.disconnect_all(), "links disabled": 1})

    def _enable_links(self):
        for link in self._links:
            link.is_down = False

    def _start_system(self, work_directory, seed, disabled_safeguards):
        machines = {name: self._create_machine(work_directory / name) for name in self._site_names}
        public_proxies = {name: machine.create_proxy() for name, machine in machines.items()}
        registry, token_file = self._machines[0], work_directory / "site.token"
        self._links = [registry.create_proxy(), *public_proxies.values()]

        def boot_site(name, **settings):
            machines[name].boot_servlet(disabled_safeguards, name=name, public_url=public_proxies[name].url, **settings)

        boot_site(self._site_names[0])
        token_file.write_text(registry.servlet.connect().create_token("sites", roles=["site"])["token"])
        boot_member_site = partial(boot_site, registry=self._links[0].url, token_file=token_file)
        with ThreadPoolExecutor() as pool:
            list(pool.map(boot_member_site, self._site_names[1:]))
        client_urls = {name: machine.create_proxy().url for name, machine in machines.items()}
        return GridTraffic(registry.servlet, client_urls, seed)
