from contextlib import closing

import pytest

from rgma_servlet.republishers import open_windows, sorted_runs
from rgma_servlet.store import table_state, transaction
from tests.harness.load import NO_REPLAY_SETTINGS
from tests.harness.servlets import EmbeddedServlet
from tests.republishers.scenario import Scenario


@pytest.fixture(scope="session")
def republisher_servlet(tmp_path_factory):
    with closing(EmbeddedServlet(tmp_path_factory.mktemp("republishers") / "data")) as servlet:
        yield servlet


@pytest.fixture
def scenario(republisher_servlet):
    yield (scenario := Scenario(republisher_servlet))
    scenario.drop_tables()


@pytest.fixture
def grid(scenario):
    return scenario.grid


@pytest.fixture(params=[table_state.MAX_CACHED_BYTES, 0], ids=["cached", "uncached"])
def cache_size(request, monkeypatch):
    """Run a test with the keyed relations in memory, as for small tables, and in segments, as for large ones."""
    for module in (table_state, transaction):
        monkeypatch.setattr(module, "MAX_CACHED_BYTES", request.param)


@pytest.fixture
def low_spill_threshold(monkeypatch):
    """Make roll-ups spill above 4 states, and publish them in records of about as many."""
    monkeypatch.setattr(open_windows, "MAX_MEMORY_STATES", 4)
    monkeypatch.setattr(open_windows, "_MIN_BATCH_STATES", 4)
    monkeypatch.setattr(sorted_runs, "_BLOCK_ROWS", 2)
    monkeypatch.setattr(sorted_runs, "_BLOCKS_PER_RANGE", 2)


@pytest.fixture
def no_replay_scenario(start_embedded):
    """A scenario on a servlet without a replay window: it retains only the records that a reader needs."""
    return Scenario(start_embedded(**NO_REPLAY_SETTINGS))
