"""DuckDB's thread count and memory limit are derived from the machine's or the cgroup's resources."""

import os

import duckdb
import pyarrow as pa
import pytest

from rgma_servlet.common.settings import GIB, MIB, Settings
from rgma_servlet.engine import connections
from tests.harness.load import open_declared_producer


@pytest.fixture
def simulate_machine(monkeypatch, tmp_path):
    def set_resources(core_count, memory_size, cgroups="", cgroup_files=None):
        connect, sysconf = duckdb.connect, os.sysconf
        page_count = memory_size // sysconf("SC_PAGE_SIZE")
        monkeypatch.setattr(os, "process_cpu_count", lambda: core_count)
        monkeypatch.setattr(os, "sysconf", lambda name: page_count if name == "SC_PHYS_PAGES" else sysconf(name))
        monkeypatch.setattr(
            duckdb, "connect", lambda path, config: connect(path, config={"threads": core_count} | config)
        )
        for name, text in {"cgroups": cgroups, **(cgroup_files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if text else "")
        monkeypatch.setattr("rgma_servlet.common.resources._PROCESS_CGROUPS", tmp_path / "cgroups")
        monkeypatch.setattr("rgma_servlet.common.resources._CGROUP_MOUNT", tmp_path)

    return set_resources


V2_SERVICE = {
    "system.slice/cpu.max": "350000 100000",
    "system.slice/memory.max": "max",
    "system.slice/rgma.service/cpu.max": "max 100000",
    "system.slice/rgma.service/memory.max": 16 * GIB,
}
V1_CONTAINER = {
    "cpu/cpu.cfs_quota_us": 800000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 2 * GIB,
}
V1_UNLIMITED = {
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 2**63 - 4096,
}


@pytest.mark.parametrize(
    ("machine", "expected_memory", "expected_thread_count"),
    [
        ((1, 4 * GIB), 384 * MIB, 1),
        ((2, 24 * GIB), 384 * MIB, 2),
        ((64, 256 * GIB), 12 * GIB, 64),
        ((128, 8 * GIB), 2 * GIB, 16),
        ((64, 256 * GIB, "0::/system.slice/rgma.service", V2_SERVICE), 768 * MIB, 4),
        ((64, 256 * GIB, "0::/", {"memory.max": "max", "memory.high": GIB}), 256 * MIB, 2),
        ((64, 256 * GIB, "0::/", {"memory.max": 400 * MIB}), 128 * MIB, 1),
        ((64, 256 * GIB, "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a", V1_CONTAINER), 512 * MIB, 4),
        ((8, 32 * GIB, "4:memory:/\n2:cpu,cpuacct:/", V1_UNLIMITED), 1536 * MIB, 8),
    ],
)
def test_defaults_scale_with_machine_resources(simulate_machine, machine, expected_memory, expected_thread_count):
    simulate_machine(*machine)
    store_memory = Settings.load(None, {}).store_memory
    with connections.connect(":memory:", memory=store_memory) as connection:
        ((thread_count,),) = connection.sql("SELECT current_setting('threads')").fetchall()
    assert (store_memory, thread_count) == (expected_memory, expected_thread_count)


def test_a_window_query_works_with_many_cores_and_little_memory(simulate_machine, start_embedded):
    simulate_machine(128, 256 * GIB)
    grid = start_embedded(store_memory="128MiB").connect(retry_for=0)
    grid.execute("CREATE TABLE numbers (n INTEGER)")
    open_declared_producer(grid, "numbers").insert("numbers", pa.table({"n": pa.arange(0, 3_000_000)}))
    steps = "SELECT n - lag(n) OVER (PARTITION BY 'worker-node-' || n % 2000 ORDER BY n) AS step FROM numbers"
    assert list(grid.history(f"SELECT min(step), count(step) FROM ({steps})")) == [(2000, 2_998_000)]
