import itertools
from contextlib import ExitStack, closing

import pytest

from tests.harness.clusters import ClusteredEmbeddedServlet, ClusteredSite


@pytest.fixture
def database(postgres):
    return postgres.create_database()


@pytest.fixture
def cluster_settings(nats, database):
    return {"name": "RAL", "log": nats.url, "database": database}


@pytest.fixture
def start_site(tmp_path, nats, database):
    """Return a factory of `ClusteredSite`s, which have no servlet yet. The sites of one test share a database."""
    with ExitStack() as exit_stack:

        def create_site(**settings):
            return exit_stack.enter_context(closing(ClusteredSite(tmp_path, nats.url, database, **settings)))

        yield create_site


@pytest.fixture
def start_clustered(tmp_path, nats, postgres):
    """Return a factory of embedded servlets, each of a new clustered site with its own database."""
    data_directories = (tmp_path / f"data{number}" for number in itertools.count())

    def start_servlet(**settings):
        settings |= {"name": "RAL", "log": nats.url, "database": postgres.create_database(), "takeover_after": 30}
        return exit_stack.enter_context(closing(ClusteredEmbeddedServlet(next(data_directories), **settings)))

    with ExitStack() as exit_stack:
        yield start_servlet
