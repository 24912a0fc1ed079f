import itertools
from contextlib import ExitStack, closing

import pytest

from tests.harness.grids import Sites
from tests.harness.load import open_declared_producer

SITE_NAMES = ("RAL", "CERN", "DESY")
_table_numbers = itertools.count()


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    """A grid shared by all tests that stop no site."""
    with closing(Sites(tmp_path_factory.mktemp("grid"), *SITE_NAMES)) as grid_sites:
        yield grid_sites


@pytest.fixture
def start_sites(tmp_path):
    """Return a function that starts a grid for this test alone."""
    with ExitStack() as exit_stack:
        yield lambda *names, **settings: exit_stack.enter_context(
            closing(Sites(tmp_path, *names or SITE_NAMES, **settings))
        )


class GridTable:
    """A table (site, host, v), with a producer at each site that is created on first use."""

    def __init__(self, sites, key="site, host", has_predicate=True, options=""):
        self.sites, self.name = sites, f"load{next(_table_numbers)}"
        self._has_predicate, self._producers = has_predicate, {}
        self.select_all = f"SELECT * FROM {self.name}"
        sites.get_connection("RAL").execute(
            f"CREATE TABLE {self.name} (site TEXT, host TEXT, v DOUBLE, PRIMARY KEY ({key})) {options}"
        )

    def get_producer(self, site):
        if site not in self._producers:
            declaration = {"predicate": f"site = '{site}'"} if self._has_predicate else {}
            self._producers[site] = open_declared_producer(
                self.sites.get_connection(site), self.name, declaration, name=f"{self.name}-{site}"
            )
        return self._producers[site]

    def publish_values(self, site, *values, host="a", timestamp=None):
        timestamp_column = {} if timestamp is None else {"RgmaTimestamp": timestamp}
        self.get_producer(site).insert(
            self.name, [{"site": site, "host": host, "v": value} | timestamp_column for value in values]
        )

    def get_history_values(self, site="RAL", where="true", **options):
        return sorted(
            row.v for row in self.sites.get_connection(site).history(f"{self.select_all} WHERE {where}", **options)
        )

    def get_latest_values(self, site="RAL", where="true", **options):
        return sorted(
            row.v for row in self.sites.get_connection(site).latest(f"{self.select_all} WHERE {where}", **options)
        )

    def explain_query(self, sql=None, site="RAL", query_type=""):
        """Return (is chosen, reason) by site or archiver name."""
        rows = self.sites.get_connection(site).execute(f"EXPLAIN {query_type} {sql or self.select_all}")
        return {row.archiver or row.site: (row.chosen, row.reason) for row in rows}

    def get_chosen_sources(self, *arguments, **options):
        return sorted(name for name, (is_chosen, _) in self.explain_query(*arguments, **options).items() if is_chosen)


@pytest.fixture
def create_grid_table(sites):
    """Return a function that creates a `GridTable` on the shared grid."""
    tables = []
    yield lambda **options: tables.append(GridTable(sites, **options)) or tables[-1]
    grid = sites.get_connection("RAL")
    for republisher in reversed(grid.rollups() + grid.watches()):
        getattr(grid, republisher["sort"])(republisher["name"]).drop()
    for table in tables:
        grid.execute(f"DROP TABLE IF EXISTS {table.name}")
