"""Times backup, restore and check, and a backup's effect on client latency: `python -m tests.maintenance.measure`."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from benchmarks.dataset import COLUMNS, generate_rows
from tests.harness.load import open_declared_producer, pop_exactly
from tests.harness.servlets import RGMA_COMMAND, ServletProcess

VECTOR_ROWS = 100_000
TABLE_COLUMNS = "site TEXT, host TEXT PRIMARY KEY, load1 DOUBLE, cpu_percent DOUBLE, free_mb BIGINT, jobs BIGINT"


def read_memory_megabytes(process, field="VmRSS"):
    match = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(match[1]) // 1000 if match else 0


def time_command(servlet, *arguments, concurrent_action=lambda: time.sleep(0.02)):
    settings = {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}
    started, peak = time.monotonic(), 0
    with subprocess.Popen([*RGMA_COMMAND, *arguments], env=os.environ | settings, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, read_memory_megabytes(process, "VmHWM"))
            concurrent_action()
    assert process.returncode == 0
    print(f"{arguments[0]}: {time.monotonic() - started:.1f} s, in {peak} MB")


def run_benchmark(servlet, directory, count):
    grid = servlet.connect()
    grid.execute(f"CREATE TABLE load ({TABLE_COLUMNS})")
    producer, rows = open_declared_producer(grid), generate_rows(10 * VECTOR_ROWS)
    tuples = pa.table(list(zip(*rows, strict=True)), COLUMNS)
    for start in range(0, count, VECTOR_ROWS):
        producer.insert("load", tuples.slice(start % len(tuples), VECTOR_ROWS))
    list(grid.history("SELECT count(*) FROM load"))
    consumer, samples, rows = grid.continuous("SELECT * FROM load"), [], rows[:100]

    def measure_round_trip():
        started = time.monotonic()
        producer.insert("load", rows)
        pop_exactly(consumer, len(rows))
        samples.append((1000 * (time.monotonic() - started), read_memory_megabytes(servlet.process)))

    def print_latencies(phase):
        times = sorted(latency for latency, _ in samples)
        percentiles = ", ".join(f"{times[int((len(times) - 1) * quantile)]:.0f}" for quantile in (0.5, 0.99, 1))
        peak_memory = max(memory for _, memory in samples)
        print(f"{phase}: insert to consumer {percentiles} ms (median, 99%, worst); servlet {peak_memory} MB")
        samples.clear()

    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        measure_round_trip()
    print_latencies("before")
    time_command(servlet, "backup", backup_path := directory / "backup", concurrent_action=measure_round_trip)
    print_latencies("during")
    servlet.stop()
    size = sum(path.stat().st_size for path in servlet.data.rglob("*"))
    print(f"the data directory has {size / 1e6:,.0f} MB, and the backup {backup_path.stat().st_size / 1e6:,.0f} MB")
    time_command(servlet, "restore", backup_path, "--data", directory / "restored")
    time_command(servlet, "check", "--data", directory / "restored")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        closing(ServletProcess(Path(scratch_directory, "data"))) as servlet_process,
    ):
        run_benchmark(servlet_process, Path(scratch_directory), int(sys.argv[1]) if sys.argv[1:] else 20_000_000)
