"""The seeded dataset that is inserted into every system."""

import random
from collections.abc import Iterable, Iterator
from itertools import batched

TABLE = "host_sample"
COLUMNS = ("site", "host", "load1", "cpu_percent", "free_mb", "jobs")
COLUMN_LIST = ", ".join(COLUMNS)
VALUE_LIST = ", ".join(COLUMNS[2:])
HOST_COUNT = 2_000
SITE_COUNT = 20

Row = tuple[str, str, float, float, int, int]


def generate_rows(count: int, seed: int = 1) -> list[Row]:
    """Generate `count` rows, round-robin over the hosts, so that any HOST_COUNT consecutive rows have distinct keys."""
    rng = random.Random(seed)
    hosts = [_generate_host_samples(host_index, rng) for host_index in range(HOST_COUNT)]
    return [next(hosts[index % HOST_COUNT]) for index in range(count)]


def _generate_host_samples(host_index: int, rng: random.Random) -> Iterator[Row]:
    site = f"site{host_index % SITE_COUNT:02}"
    host = f"wn{host_index:04}.{site}.example.org"
    core_count = rng.choice((8, 16, 32, 64))
    utilization = rng.random()
    while True:
        # A random walk resembles real load. Pure noise or constants would favour one compression method.
        utilization = min(0.98, max(0.02, utilization + rng.uniform(-0.03, 0.03)))
        load1 = round(core_count * utilization * rng.uniform(0.9, 1.2), 2)
        free_mb = int(core_count * 4096 * (1 - 0.9 * utilization))
        yield site, host, load1, round(100 * utilization, 1), free_mb, int(core_count * utilization)


def split_into_vectors[T](rows: Iterable[T], size: int) -> Iterator[list[T]]:
    return map(list, batched(rows, size, strict=False))
