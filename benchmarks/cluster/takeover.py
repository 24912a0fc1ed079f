"""Failover time under load: from SIGKILL of the active servlet to the next acknowledged insert."""

import shutil
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.cluster.site import ClusteredServlet
from benchmarks.dataset import generate_rows
from benchmarks.processes import wait_until

_VECTOR_SIZE = 1000
_VECTORS_PER_SECOND = 50
_WARMUP_SECONDS = 2.0


def measure_failover(site: ClusteredServlet, tuple_count: int, run_count: int, is_cold: bool) -> None:
    """Print the median failover time.

    With `is_cold`, kill the standby too and start one servlet on an empty directory.
    """
    preload_rows, stored_count = generate_rows(10_000), 0
    while stored_count < tuple_count:
        site.insert(preload_rows)
        stored_count += len(preload_rows)
    durations = []
    for _ in range(run_count):
        seconds, inserted_count = _run_failover(site, is_cold)
        durations.append(seconds)
        site.finish_inserts(stored_count := stored_count + inserted_count)
    title = "Cold start on an empty directory" if is_cold else "Takeover by the standby"
    print(f"{title}, with {tuple_count:,} tuples stored and {_VECTOR_SIZE * _VECTORS_PER_SECOND:,} more a second:")
    print(
        f"median {statistics.median(durations):.2f} s, "
        f"of {', '.join(f'{duration:.2f}' for duration in durations)}; the target is 10."
    )


def _run_failover(site: ClusteredServlet, is_cold: bool) -> tuple[float, int]:
    """Return the failover time in seconds and the number of tuples inserted during the run."""
    vector, ack_times, stop_event = generate_rows(_VECTOR_SIZE), [], threading.Event()

    def publish_vectors() -> None:
        while not stop_event.wait(-time.monotonic() % (1 / _VECTORS_PER_SECOND)):
            site.insert(vector)
            ack_times.append(time.monotonic())

    active = site.site.wait_for_active()
    killed_servlets = [active, *(servlet for servlet in site.site.servlets if is_cold and servlet is not active)]
    with ThreadPoolExecutor() as pool:
        publisher_future = pool.submit(publish_vectors)
        try:
            time.sleep(_WARMUP_SECONDS)
            kill_time = time.monotonic()
            for servlet in killed_servlets:
                servlet.stop()
                shutil.rmtree(servlet.data)
            if is_cold:
                killed_servlets.pop().start()
            min_ack_time = kill_time + 1  # Ignore a response that was in flight at the kill.
            wait_until(lambda: publisher_future.done() or ack_times[-1] > min_ack_time, "the takeover")
        finally:
            stop_event.set()
        publisher_future.result()
    killed_servlets.pop().start()
    first_ack_time = next(ack_time for ack_time in ack_times if ack_time > min_ack_time)
    return first_ack_time - kill_time, len(ack_times) * _VECTOR_SIZE
