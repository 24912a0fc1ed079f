"""Clients that insert one row per call through the Python and C libraries."""

import multiprocessing
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from multiprocessing.synchronize import Barrier
from pathlib import Path

from benchmarks.dataset import HOST_COUNT
from benchmarks.processes import TIMEOUT_SECONDS
from benchmarks.small_requests.load import Client, ClientResult, compute_p99
from benchmarks.small_requests.messages import build_line_write, get_rows
from benchmarks.systems.base import HttpSystem
from benchmarks.systems.servlet import Servlet

_C_CLIENT_DIRECTORY = Path(__file__).parents[2] / "clients" / "c"

# Set in each forked publisher. Neither can be pickled as an argument.
_system: HttpSystem
_start_barrier: Barrier


def create_python_client(system: HttpSystem, connection_count: int) -> Client:
    return partial(_run_python_publishers, system, connection_count)


def _run_python_publishers(system: HttpSystem, process_count: int, seconds: int) -> ClientResult:
    context = multiprocessing.get_context("fork")
    get_rows()  # Cached, so that the publishers inherit the rows.
    with ProcessPoolExecutor(
        process_count, context, _connect_publisher, (system, context.Barrier(process_count))
    ) as pool:
        results = list(pool.map(partial(_publish_rows, process_count, seconds), range(process_count)))
    start_times, end_times, latency_lists = zip(*results, strict=True)
    latencies = [latency for latency_list in latency_lists for latency in latency_list]
    return ClientResult(len(latencies), min(start_times), max(end_times), compute_p99(latencies))


def _connect_publisher(system: HttpSystem, start_barrier: Barrier) -> None:
    global _system, _start_barrier
    _system, _start_barrier = system, start_barrier
    system.connect_publisher()


def _publish_rows(process_count: int, seconds: int, process_index: int) -> tuple[float, float, list[float]]:
    """Return the start time, the end time and the latencies."""
    # Publishers have disjoint hosts, so that their timestamps cannot collide within a series.
    rows = cycle([row for index, row in enumerate(get_rows()) if index % HOST_COUNT % process_count == process_index])
    latencies = []
    _start_barrier.wait(TIMEOUT_SECONDS)
    start_time = time.time()
    while (call_time := time.time()) < start_time + seconds:
        _system.insert([next(rows)])
        latencies.append(time.time() - call_time)
    return start_time, call_time, latencies


def create_c_client(system: HttpSystem, connection_count: int) -> Client:
    program = _build_c_program(system.directory / "build")
    rows_text = "".join(f"{' '.join(map(str, row))}\n" for row in get_rows())
    if isinstance(system, Servlet):
        url, token_arguments = system.url, [system.token]
    else:
        url, token_arguments = system.url + build_line_write(system, "").target, []

    def run_program(seconds: int) -> ClientResult:
        command = [str(program), url, str(connection_count), str(seconds), *token_arguments]
        output = subprocess.run(command, input=rows_text, stdout=subprocess.PIPE, text=True, check=True).stdout
        start_time, *latencies, end_time = map(float, output.split())
        return ClientResult(len(latencies), start_time, end_time, compute_p99(latencies))

    return run_program


def _build_c_program(directory: Path) -> Path:
    program, source = directory / "insert", Path(__file__).with_name("insert.c")
    link_options = [f"-L{directory}", f"-Wl,-rpath,{directory}", "-lrgma", "-lcurl", "-pthread"]
    commands: list[list[str | Path]] = [
        ["cmake", "-S", _C_CLIENT_DIRECTORY, "-B", directory],
        ["cmake", "--build", directory],
        ["cc", "-O2", "-Wall", f"-I{_C_CLIENT_DIRECTORY / 'include'}", source, "-o", program, *link_options],
    ]
    for command in commands:
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return program
