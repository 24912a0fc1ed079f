"""Recovery time of a servlet after SIGKILL, by history size and by the number of log records not yet applied."""

import argparse
import os
import signal
import statistics
import time
from urllib.parse import urlsplit

import pyarrow as pa

from benchmarks.dataset import COLUMNS, generate_rows, split_into_vectors
from benchmarks.systems.servlet import Servlet

VECTOR_SIZE = 10_000
# Tuples inserted just before the kill, most of which the store has not applied.
BURST_SIZES = (0, 200_000)


class RestartingServlet(Servlet):
    stored_count = 0

    def insert_tuples(self, vectors: list[pa.Table], count: int) -> None:
        for index in range(count // VECTOR_SIZE):
            self.insert(vectors[index % len(vectors)])
            self.stored_count += VECTOR_SIZE

    def restart(self) -> tuple[float, float]:
        """Kill and relaunch the servlet.

        Return the seconds until it is ready, and until a history query counts every tuple.
        """
        os.kill(self.pid, signal.SIGKILL)
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        data_directory, port = self.directory / "data", str(urlsplit(self.url).port)
        address_file = data_directory / "servlet.json"
        address_file.unlink()
        start_time = time.perf_counter()
        self.launch_server(
            "-m", "rgma_cli", "serve", "--data", str(data_directory), "--port", port, is_ready=address_file.exists
        )
        ready_seconds = time.perf_counter() - start_time
        self.finish_inserts(self.stored_count)
        return ready_seconds, time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.restart", description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[0, 2, 20], help="history sizes, in millions")
    parser.add_argument("--runs", type=int, default=3, help="restarts for each median (default: %(default)s)")
    options = parser.parse_args()
    vectors = [
        pa.table(list(zip(*rows, strict=True)), names=COLUMNS)
        for rows in split_into_vectors(generate_rows(1_000_000), VECTOR_SIZE)
    ]
    print("| Tuples stored | Inserted just before the kill | Ready, s | First query answered, s |\n|--:|--:|--:|--:|")
    with RestartingServlet.run_temporary() as servlet:
        for millions in sorted(options.millions):
            servlet.insert_tuples(vectors, millions * 1_000_000 - servlet.stored_count)
            for burst_size in BURST_SIZES:
                servlet.finish_inserts(servlet.stored_count)
                durations = []
                for _ in range(options.runs):
                    servlet.insert_tuples(vectors, burst_size)
                    durations.append(servlet.restart())
                ready_seconds, first_query_seconds = map(statistics.median, zip(*durations, strict=True))
                print(
                    f"| {millions * 1_000_000:,} | {burst_size:,} | {ready_seconds:.2f} | {first_query_seconds:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
