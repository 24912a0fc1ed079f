"""Starts a grid of real servlets and loads the dataset into it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.dataset import COLUMNS, TABLE, Row, generate_rows
from benchmarks.grid.byte_counter import ByteCountingProxy
from benchmarks.systems.servlet import Servlet

_VECTOR_SIZE = 20_000
# Rows repeat above this count, because generating them is slower than inserting them.
_MAX_DISTINCT_ROWS = 1_000_000


class Site(Servlet):
    """A servlet that has no coverage until its producer declares the table."""

    def start(self) -> None:
        self.start_servlet()
        self.connect(self.settings.get("token", self.token))


@contextmanager
def run_grid(site_count: int, proxies: Sequence[ByteCountingProxy] = ()) -> Iterator[list[Site]]:
    """Run `site_count` servlets; the first is the registry.

    Requests to each other servlet go through `proxies`, if any.
    """
    with ExitStack() as exit_stack:
        sites = [registry := exit_stack.enter_context(Site.run_temporary(name="servlet0"))]
        for index in range(1, site_count):
            settings = {"name": f"servlet{index}", "registry": registry.url, "token": registry.token}
            if proxies:
                settings["public_url"] = proxies[index - 1].url
            sites.append(exit_stack.enter_context(Site.run_temporary(**settings)))
        for proxy, site in zip(proxies, sites[1:], strict=False):
            proxy.port = urlsplit(site.url).port or 0
        yield sites


def to_arrow_vectors(rows: list[Row]) -> list[pa.Table]:
    batches = (rows[start : start + _VECTOR_SIZE] for start in range(0, len(rows), _VECTOR_SIZE))
    return [pa.table(list(zip(*batch, strict=True)), names=COLUMNS) for batch in batches]


def generate_arrow_vectors(max_tuple_count: int) -> list[pa.Table]:
    return to_arrow_vectors(generate_rows(min(max_tuple_count, _MAX_DISTINCT_ROWS)))


class DataLoader:
    """Partitions the dataset by site across `servlets`. The tuples loaded do not depend on the number of servlets."""

    def __init__(self, servlets: Sequence[Site], vectors: list[pa.Table]) -> None:
        self._servlets = servlets
        self._vectors = vectors
        self._vector_count = self._tuple_count = 0
        names = sorted(vectors[0]["site"].unique().to_pylist())
        self._site_names_by_servlet = {
            servlet: site_names
            for index, servlet in enumerate(servlets)
            if (site_names := names[index :: len(servlets)])
        }
        for servlet, site_names in self._site_names_by_servlet.items():
            servlet.producer.declare_table(TABLE, predicate=f"site IN ({', '.join(map(repr, site_names))})")

    def load_until(self, tuple_count: int) -> None:
        while self._tuple_count < tuple_count:
            vector = self._vectors[self._vector_count % len(self._vectors)].slice(0, tuple_count - self._tuple_count)
            for servlet, site_names in self._site_names_by_servlet.items():
                servlet.insert(vector.filter(pc.is_in(vector["site"], pa.array(site_names))))
            self._vector_count, self._tuple_count = self._vector_count + 1, self._tuple_count + len(vector)
        self._servlets[0].finish_inserts(tuple_count)
