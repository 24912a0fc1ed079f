"""Benchmark a site backed by JetStream and PostgreSQL. Each benchmark starts its own cluster on this machine."""

import argparse
from collections.abc import Callable

from benchmarks.cluster import inserts, takeover
from benchmarks.cluster.site import ClusteredServlet, get_nats_settings
from benchmarks.processes import find_program
from tests.harness.nats import get_version

BENCHMARKS: dict[str, Callable[[ClusteredServlet, int | None, int], None]] = {
    "inserts-1000": lambda site, tuples, runs: inserts.compare_throughput(site, 1000, tuples or 1_000_000, runs),
    "inserts-10000": lambda site, tuples, runs: inserts.compare_throughput(site, 10_000, tuples or 1_000_000, runs),
    "costs-100": lambda site, tuples, _: inserts.measure_resource_usage(site, 100, tuples or 500_000),
    "costs-1000": lambda site, tuples, _: inserts.measure_resource_usage(site, 1000, tuples or 5_000_000),
    "costs-10000": lambda site, tuples, _: inserts.measure_resource_usage(site, 10_000, tuples or 5_000_000),
    "takeover": lambda site, tuples, runs: takeover.measure_failover(site, tuples or 2_000_000, runs, is_cold=False),
    "cold-start": lambda site, tuples, runs: takeover.measure_failover(site, tuples or 2_000_000, runs, is_cold=True),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS), help="default: all")
    parser.add_argument("--tuples", type=int, help="tuples inserted per run, or stored before a takeover")
    parser.add_argument("--runs", type=int, default=3, help="runs per median (default: %(default)s)")
    options = parser.parse_args()
    if options.runs < 1 or (options.tuples or 0) < 0:
        parser.error("--runs and --tuples must be 1 or more")
    if not (find_program("nats-server") and find_program("initdb")):
        parser.error("NATS and PostgreSQL are required (on Debian: apt-get install nats-server postgresql)")
    print(f"NATS {'.'.join(map(str, get_version()))}, with {get_nats_settings() or 'its default settings'}.\n")
    for benchmark_name in options.parts:
        with ClusteredServlet.run_temporary() as site:
            BENCHMARKS[benchmark_name](site, options.tuples, options.runs)
        print(flush=True)


if __name__ == "__main__":
    main()
