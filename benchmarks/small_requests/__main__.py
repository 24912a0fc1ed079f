"""Benchmark small inserts against InfluxDB, delivery to many streams, and the latency of inserts under other load."""

import argparse
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase

from benchmarks.processes import configure_for_many_clients, find_program
from benchmarks.report import describe_machine
from benchmarks.small_requests.delivery import STREAM_TYPES, measure_fan_out, measure_scale
from benchmarks.small_requests.inserts import INSERT_WORKLOADS
from benchmarks.small_requests.interference import BACKGROUND_LOADS, measure_interference
from benchmarks.small_requests.report import SYSTEM_TITLES, TableRow, format_comparison, format_tables
from benchmarks.systems import NotInstalledError, load_system

WORKLOAD_NAMES = [
    *INSERT_WORKLOADS,
    *(f"fan-out/{name}" for name in STREAM_TYPES),
    *(f"scale/{name}" for name in STREAM_TYPES),
    *(f"interference/{name}" for name in BACKGROUND_LOADS),
]


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def match_workloads(pattern: str) -> list[str]:
    if names := [name for name in WORKLOAD_NAMES if fnmatchcase(name, pattern)]:
        return names
    raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(WORKLOAD_NAMES)}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.small_requests", description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        type=match_workloads,
        default=[WORKLOAD_NAMES],
        metavar="GLOB",
        help=f"default: all of {', '.join(WORKLOAD_NAMES)}",
    )
    parser.add_argument(
        "--systems", nargs="+", choices=SYSTEM_TITLES, default=list(SYSTEM_TITLES), help="for inserts; default: both"
    )
    parser.add_argument("--connections", nargs="+", type=parse_positive_integer, help="default: each workload's own")
    parser.add_argument("--seconds", type=parse_positive_integer, help="default: 10; 60 if sustained; 50 for scale")
    parser.add_argument("--runs", type=parse_positive_integer, default=1, help="default: %(default)s")
    parser.add_argument("--streams", type=parse_positive_integer, help="default: 500 for fan-out; 10,000 for scale")
    parser.add_argument("--producers", type=parse_positive_integer, default=10_000, help="for scale; default: 10,000")
    options = parser.parse_args()
    options.workloads = [name for name in WORKLOAD_NAMES if any(name in names for names in options.workloads)]
    options.systems = [name for name in SYSTEM_TITLES if name in options.systems]
    if INSERT_WORKLOADS.keys() & options.workloads:
        if find_program("wrk") is None:
            parser.error("wrk not found; apt install wrk")
        try:
            for name in options.systems:
                load_system(name)
        except NotInstalledError as error:
            parser.error(str(error))
    return options


def run_workload(name: str, options: argparse.Namespace) -> Iterator[TableRow]:
    match name.split("/"):
        case ["fan-out", stream_type]:
            yield {"Workload": name} | measure_fan_out(STREAM_TYPES[stream_type], options.streams or 500)
        case ["scale", stream_type]:
            sizes = options.streams or 10_000, options.producers, options.seconds or 50
            yield {"Workload": name} | measure_scale(STREAM_TYPES[stream_type], *sizes)
        case ["interference", load]:
            yield {"Workload": name} | measure_interference(BACKGROUND_LOADS[load], options.seconds or 10)
        case _:
            workload = INSERT_WORKLOADS[name]
            for count in options.connections or workload.connection_counts:
                yield format_comparison(name, count, workload.measure_systems(options.systems, count, options.seconds))


def main() -> None:
    options = parse_options()
    configure_for_many_clients()
    for run_number in range(1, options.runs + 1):
        rows = []
        for name in options.workloads:
            for row in run_workload(name, options):
                print(*row.values(), sep=" | ", file=sys.stderr)
                rows.append(row)
        print(f"Run {run_number} of {options.runs}\n\n{format_tables(rows)}\n", flush=True)
    print(describe_machine())


if __name__ == "__main__":
    main()
