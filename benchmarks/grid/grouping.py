"""GROUP BY over three sites: latency compared with one servlet that stores all tuples, and bytes transferred."""

import os
from contextlib import closing
from functools import partial

from benchmarks.dataset import TABLE
from benchmarks.grid.byte_counter import ByteCountingProxy
from benchmarks.grid.reporting import measure_interleaved, print_heading, print_row
from benchmarks.grid.sites import DataLoader, Site, generate_arrow_vectors, run_grid
from benchmarks.result_checks import ResultRow, check_count, check_rows

_TIMED_KEYS = ("site", "host")
_METERED_KEYS = (*_TIMED_KEYS, "host, jobs")


def _run_group_by(site: Site, key: str) -> list[ResultRow]:
    return list(site.grid.history(f"SELECT {key}, avg(load1), count(*) FROM {TABLE} GROUP BY {key}"))


def report_latency(tuple_counts: list[int], repeats: int) -> None:
    """Time the query at the registry, and at another site, which first refreshes its catalog from the registry."""
    title = f"GROUP BY over three sites, medians of {repeats}. Target: at most 2 times one servlet."
    timing_titles = "One servlet, ms", "At the registry, ms", "Ratio", "At another site, ms", "Ratio"
    print_heading(title, "GROUP BY", "Tuples", "Groups", *timing_titles)
    vectors = generate_arrow_vectors(max(tuple_counts))
    with Site.run_temporary() as standalone, run_grid(3) as sites:
        loaders = DataLoader([standalone], vectors), DataLoader(sites, vectors)
        queried_sites = standalone, *sites[:2]
        for tuple_count in tuple_counts:
            for loader in loaders:
                loader.load_until(tuple_count)
            os.sync()
            for key in _TIMED_KEYS:
                expected = _run_group_by(standalone, key)
                for site in queried_sites[1:]:
                    check_rows(_run_group_by(site, key), expected)
                baseline_seconds, *grid_durations = measure_interleaved(
                    [partial(_run_group_by, site, key) for site in queried_sites], repeats
                )
                cells = [cell for seconds in grid_durations for cell in (seconds * 1000, seconds / baseline_seconds)]
                print_row(key, tuple_count, len(expected), baseline_seconds * 1000, *cells)


def report_transferred_bytes(tuple_counts: list[int]) -> None:
    """Count the bytes between sites. Uses a separate grid, because the proxies would distort the timings."""
    title = "Bytes between the queried site and the two others, both ways. Target: in proportion to the groups."
    print_heading(title, "GROUP BY", "Tuples", "Groups", "Bytes", "Bytes a group")
    with (
        closing(ByteCountingProxy()) as first_proxy,
        closing(ByteCountingProxy()) as second_proxy,
        run_grid(3, [first_proxy, second_proxy]) as sites,
    ):
        loader = DataLoader(sites, generate_arrow_vectors(max(tuple_counts)))
        for tuple_count in tuple_counts:
            loader.load_until(tuple_count)
            for key in _METERED_KEYS:
                bytes_before = first_proxy.byte_count + second_proxy.byte_count
                groups = _run_group_by(sites[0], key)
                transferred_bytes = first_proxy.byte_count + second_proxy.byte_count - bytes_before
                check_count(sum(row[-1] for row in groups), tuple_count)
                print_row(key, tuple_count, len(groups), transferred_bytes, transferred_bytes / len(groups))
