"""Entry point of `python -m benchmarks.grid`."""

import argparse

from benchmarks import grid
from benchmarks.grid import grouping, planning, replay

_BENCHMARKS = ("group-by", "bytes", "replay", "planning")


def _parse_positive_integer(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {number}")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.grid", description=grid.__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("--parts", nargs="+", choices=_BENCHMARKS, default=_BENCHMARKS, help="benchmarks to run")
    add_argument(
        "--tuples",
        type=_parse_positive_integer,
        nargs="+",
        default=[2_000_000, 20_000_000],
        help="tuple counts for GROUP BY",
    )
    add_argument(
        "--repeats", type=_parse_positive_integer, default=15, help="timed runs of each GROUP BY and each plan"
    )
    add_argument("--replayed", type=_parse_positive_integer, default=500_000, help="tuples in the stream")
    add_argument("--replays", type=_parse_positive_integer, default=5, help="timed runs of each stream")
    add_argument(
        "--producers",
        type=_parse_positive_integer,
        nargs="+",
        default=[1_000, 25_000, 100_000],
        help="counts for planning",
    )
    add_argument("--sites", type=_parse_positive_integer, default=200, help="simulated sites, for planning")
    options = parser.parse_args()
    tuple_counts = sorted(set(options.tuples))
    if "group-by" in options.parts:
        grouping.report_latency(tuple_counts, options.repeats)
    if "bytes" in options.parts:
        grouping.report_transferred_bytes([max(tuple_counts[0] // 4, 1), tuple_counts[0]])
    if "replay" in options.parts:
        replay.report_replay_rate(options.replayed, options.replays)
    if "planning" in options.parts:
        planning.report_planning_time(sorted(set(options.producers)), options.sites, options.repeats)


if __name__ == "__main__":
    main()
