"""Fixtures and settings for all tests."""

import itertools
import os
import signal
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.harness.crashing import CrashingServlet
from tests.harness.load import LoadTable
from tests.harness.nats import nats  # noqa: F401  (one cluster for all tests)
from tests.harness.postgres import postgres  # noqa: F401  (one server for all tests)
from tests.harness.proxy import Proxy
from tests.harness.servlets import EmbeddedServlet, ServletProcess

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

_name_counter = itertools.count()
ServletProcess.is_forked = True
# A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Glob patterns of the test files that `make test` skips and `make test-long` runs. One test takes `pytest.mark.long`.
_LONG_TEST_PATTERNS = (
    "c/**/test_*.py",
    "cluster/**/test_*.py",
    "console/test_pages.py",
    "faults/test_runs.py",
    "grid/test_model.py",
    "http/test_api.py",
    "sessions/test_life_cycles.py",
    "wal/test_kills.py",
)
_TESTS_DIRECTORY = Path(__file__).parent


def pytest_configure():
    for pattern in _LONG_TEST_PATTERNS:
        if not any(_TESTS_DIRECTORY.glob(pattern)):
            raise pytest.UsageError(f"{pattern!r} in _LONG_TEST_PATTERNS of {__file__} matches no file")


def pytest_itemcollected(item):
    if any(map(item.path.relative_to(_TESTS_DIRECTORY).full_match, _LONG_TEST_PATTERNS)):
        item.add_marker("long")


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Clear the user's settings, so that no test discovers the developer's local servlet."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("RGMA_", "BEARER_TOKEN")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def shared_servlet(tmp_path_factory):
    """One servlet process for all tests that neither stop it nor change its settings."""
    with closing(ServletProcess(tmp_path_factory.mktemp("shared") / "data")) as servlet:
        yield servlet


@pytest.fixture
def grid(shared_servlet):
    with shared_servlet.connect(retry_for=5) as connection:
        yield connection


@pytest.fixture
def create_table(grid):
    """A function that creates a table with `columns` on the shared servlet, and returns its name."""
    table_names = []

    def create_unique_table(columns="host TEXT PRIMARY KEY, v DOUBLE"):
        table_names.append(f"load{next(_name_counter)}")
        grid.execute(f"CREATE TABLE {table_names[-1]} ({columns})")
        return table_names[-1]

    yield create_unique_table
    for name in table_names:
        grid.execute(f"DROP TABLE IF EXISTS {name}")


def _yield_servlet_factory(servlet_class, tmp_path):
    with ExitStack() as exit_stack:
        yield lambda **settings: exit_stack.enter_context(
            closing(servlet_class(tmp_path / f"data{next(_name_counter)}", **settings))
        )


@pytest.fixture
def start_process(tmp_path):
    """A function that starts a `ServletProcess` with the given settings."""
    yield from _yield_servlet_factory(ServletProcess, tmp_path)


@pytest.fixture
def start_embedded(tmp_path):
    """A function that starts an `EmbeddedServlet` with the given settings."""
    yield from _yield_servlet_factory(EmbeddedServlet, tmp_path)


@pytest.fixture
def start_crashing(tmp_path):
    """A function that starts a `CrashingServlet` with the given settings."""
    yield from _yield_servlet_factory(CrashingServlet, tmp_path)


@pytest.fixture
def start_proxy():
    """A function that starts a `Proxy` in front of a servlet."""
    with ExitStack() as exit_stack:
        yield lambda servlet: exit_stack.enter_context(closing(Proxy(servlet.port)))


@pytest.fixture
def fast_retries(monkeypatch):
    """Replace the client's exponential back-off with a constant delay of 20 ms."""
    monkeypatch.setattr("rgma.transport.client.generate_backoff_delays", lambda: itertools.repeat(0.02))


@pytest.fixture
def load_table(grid, create_table):
    """A new table on the shared servlet, with a producer."""
    return LoadTable(grid, create_table())
