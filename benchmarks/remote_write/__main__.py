"""Benchmark Prometheus remote write against VictoriaMetrics, with series like a node exporter's."""

import argparse
import sys

from benchmarks.measurements import MIB
from benchmarks.remote_write.bodies import Load, build_bodies
from benchmarks.remote_write.receivers import RECEIVERS, Result, measure_receiver
from benchmarks.report import describe_machine
from benchmarks.small_requests.__main__ import parse_positive_integer
from benchmarks.small_requests.report import TableRow, format_tables
from benchmarks.systems import NotInstalledError, load_system


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.remote_write", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--series", type=parse_positive_integer, default=20_000, help="the series in each scrape")
    parser.add_argument("--scrapes", type=parse_positive_integer, default=250, help="the samples of each series")
    parser.add_argument("--samples-per-request", type=parse_positive_integer, default=2000, help="max_samples_per_send")
    parser.add_argument("--shards", type=parse_positive_integer, default=4, help="the connections")
    parser.add_argument("--churn", type=float, default=0.0, help="the fraction of targets replaced at each scrape")
    parser.add_argument("--runs", type=parse_positive_integer, default=1, help="the systems alternate")
    parser.add_argument("--systems", nargs="+", choices=RECEIVERS, default=list(RECEIVERS), help="the receivers")
    options = parser.parse_args()
    try:
        for name in options.systems:
            load_system(name)
    except NotInstalledError as error:
        parser.error(str(error))
    return options


def format_result(name: str, result: Result, sample_count: int) -> TableRow:
    return {
        "System": name,
        "Samples/s": f"{sample_count / result.seconds:,.0f}",
        "CPU per sample, µs": f"{result.cpu_seconds / sample_count * 1e6:.2f}",
        "Log bytes per sample": f"{result.log_bytes / sample_count:.1f}" if result.log_bytes else "",
        "Store bytes per sample": f"{result.store_bytes / sample_count:.2f}",
        "Peak RSS, MiB": f"{result.peak_rss_bytes / MIB:,.0f}",
    }


def main() -> None:
    options = parse_options()
    load = Load(options.series, options.scrapes, options.samples_per_request, options.shards, options.churn)
    bodies, rows = build_bodies(load), []
    for _ in range(options.runs):
        for name in options.systems:
            rows.append(format_result(name, measure_receiver(name, bodies, load), load.sample_count))
            print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    print(f"{load}\n\n{format_tables(rows)}\n\n{describe_machine()}")


if __name__ == "__main__":
    main()
