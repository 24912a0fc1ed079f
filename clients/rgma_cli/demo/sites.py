"""Simulated sites. Each has a real producer at its own servlet."""

import math
import random
import time

import rgma

# The number of worker nodes at each site. The first site is the registry.
SITES = {"RAL": 80, "CERN": 120, "NIKHEF": 40}
_CORES = 16
_GIB = 1 << 30


class SimulatedSite:
    def __init__(self, name: str, grid: rgma.Grid, termination_interval: float) -> None:
        self.name = name
        self.is_hung = False
        self._grid = grid
        self._hosts = [f"wn{number:03}" for number in range(1, SITES[name] + 1)]
        self._random = random.Random(name)
        self._phase = self._random.uniform(0, math.tau)
        self._job_count = 0
        self._producer = grid.producer(name=name, termination_interval=termination_interval)
        for table in ("HostLoad", "JobStatus"):
            self._producer.declare_table(table, predicate=f"site = '{name}'")

    def publish_history(self, seconds: int) -> None:
        now = time.time()
        self._producer.insert(
            "HostLoad",
            [row for age_seconds in range(seconds, 0, -1) for row in self._generate_loads(now - age_seconds)],
        )

    def publish_tick(self) -> None:
        if not self.is_hung:
            self._producer.insert("HostLoad", self._generate_loads(time.time()))
            self._producer.insert("JobStatus", self._generate_job_updates())

    def stop_heartbeats(self) -> None:
        """Simulate a hung sensor: stop heartbeats without closing the producer at the servlet."""
        self.is_hung = True
        self._grid.close()

    def _generate_loads(self, timestamp: float) -> list[dict[str, object]]:
        mean_load = 7.5 + 5 * math.sin(timestamp / 4 + self._phase)
        loads = [max(self._random.gauss(mean_load, 0.8), 0) for _ in self._hosts]
        if self._random.random() < 0.2:
            loads[self._random.randrange(len(loads))] = _CORES + self._random.uniform(1, 20)
        common_columns = {"site": self.name, "cores": _CORES, "memoryTotal": 64 * _GIB, "RgmaTimestamp": timestamp}
        return [
            common_columns | {"host": host, "load1": round(load, 1)}
            for host, load in zip(self._hosts, loads, strict=True)
        ]

    def _generate_job_updates(self) -> list[dict[str, object]]:
        """Return one tick's state changes. Each job is queued, runs 2 ticks later, and ends 3 ticks after that."""
        self._job_count += 1
        final_state = "Failed" if self._random.random() < 0.15 else "Done"
        states = {self._job_count: "Queued", self._job_count - 2: "Running", self._job_count - 5: final_state}
        return [
            {"jobId": f"{self.name}-{number}", "site": self.name, "state": state}
            for number, state in states.items()
            if number > 0
        ]
