"""Stream replay rate through a second servlet, compared with reading directly from the origin servlet."""

from functools import partial
from itertools import chain

from benchmarks.dataset import generate_rows
from benchmarks.grid.reporting import measure_interleaved, print_heading, print_row
from benchmarks.grid.sites import DataLoader, Site, run_grid, to_arrow_vectors
from benchmarks.measurements import Throughput
from benchmarks.result_checks import check_count, check_sequence


def _replay_and_count(site: Site, count: int) -> None:
    check_count(sum(map(len, site.replay(count))), count)


def report_replay_rate(count: int, repeats: int) -> None:
    """Print replay rates. A standalone servlet is timed too, because a slow direct stream would inflate the ratio."""
    title = f"Replay of {count:,} tuples, medians of {repeats}. Target: at least 0.5 of the direct rate."
    print_heading(title, "Read", "Tuples a second", "Of the direct rate")
    vectors = to_arrow_vectors(rows := generate_rows(count))
    with Site.run_temporary() as standalone, run_grid(2) as (origin, remote):
        for site in (standalone, origin):
            DataLoader([site], vectors).load_until(count)
        routes = {"directly": origin, "through a second servlet": remote, "from a servlet in no grid": standalone}
        for site in routes.values():
            check_sequence(chain.from_iterable(site.replay(count)), rows)
        del rows  # Keep full collections from scanning the rows during the timed runs.
        durations = measure_interleaved([partial(_replay_and_count, site, count) for site in routes.values()], repeats)
    for route, seconds in zip(routes, durations, strict=True):
        print_row(route, round(Throughput(count, seconds).rate), durations[0] / seconds)
