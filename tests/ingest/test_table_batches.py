"""An agent's request that creates or alters many tables, whose definitions are committed in batches."""

import errno
from contextlib import closing
from unittest.mock import patch

import pytest

from rgma_servlet.catalog.entries import COVERAGE, Entry, Proposal
from rgma_servlet.catalog.local import Catalog
from rgma_servlet.catalog.replica import Replica
from rgma_servlet.common.clock import Clock
from rgma_servlet.ingest.agents import column_mapper
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sessions.tracker import SessionTracker
from rgma_servlet.wal.log_manager import FileLogManager
from tests.harness.grids import Sites
from tests.harness.load import query_history_values
from tests.http.calls import call_api


@pytest.fixture
def servlet(start_embedded):
    return start_embedded()


def write_lines(servlet, lines, token=None):
    authorization = f"Token {token or servlet.token}"
    return call_api(servlet, "POST", "/write", "\n".join(lines).encode(), Authorization=authorization).status


def spy_on(owner, method_name):
    return patch.object(owner, method_name, autospec=True, side_effect=getattr(owner, method_name))


def test_tables_are_created_and_altered_in_batches_and_survive_a_restart(servlet, monkeypatch):
    monkeypatch.setattr(column_mapper, "_MAX_TABLES_PER_COMMIT", 10)
    with spy_on(Replica, "commit") as commit, spy_on(SessionTracker, "save") as save:
        assert write_lines(servlet, [f"m{number} v={number}" for number in range(25)]) == 204
        assert write_lines(servlet, [f"m{number} v=100,w={number}" for number in range(25)]) == 204
    proposals = [call.args[1] for call in commit.call_args_list]
    batches = [("table", 10), ("table", 10), ("table", 5)]
    expected_commits = [*batches, ("coverage", 25), *batches]
    assert [(proposal.entries[0].kind, len(proposal.entries)) for proposal in proposals] == expected_commits
    assert {len(producer.declarations) for call in save.call_args_list for producer in call.args[1:]} == {0, 25}
    servlet.restart()
    grid = servlet.connect()
    for number in range(25):
        assert list(grid.history(f"SELECT v, w FROM m{number} ORDER BY v")) == [(number, None), (100, number)]


def test_measurements_that_share_a_table_are_planned_in_order(servlet):
    assert write_lines(servlet, ["m v=1", "other v=2", "M w=3", "last v=4"]) == 204
    grid = servlet.connect()
    assert list(grid.history("SELECT series, v, w FROM m ORDER BY v")) == [("m", 1, None), ("M", None, 3)]
    assert [query_history_values(grid, table) for table in ("other", "last")] == [[2], [4]]


def test_forbidden_table_does_not_affect_the_rest_of_its_batch(servlet):
    assert write_lines(servlet, ["private v=1"]) == 204
    grid = servlet.connect()
    token = grid.create_token("agent", roles=["creator"])["token"]
    assert write_lines(servlet, ["a v=2", "private v=3,w=3", "b v=4"], token) == 400
    assert [query_history_values(grid, table) for table in ("a", "private", "b")] == [[2], [1], [4]]
    assert "w" not in grid.history("SELECT * FROM private").columns


def test_table_that_is_created_concurrently_is_planned_again(servlet):
    grid, apply_edits = servlet.connect(), SchemaManager.apply_edits

    def create_table_first(schema, edits):
        grid.execute("CREATE TABLE IF NOT EXISTS b (note TEXT)")
        return apply_edits(schema, edits)

    with patch.object(SchemaManager, "apply_edits", create_table_first):
        assert write_lines(servlet, ["a v=1", "b v=2", "c v=3"]) == 204
    assert list(grid.history("SELECT note, v FROM b")) == [(None, 2)]
    assert [query_history_values(grid, table) for table in "ac"] == [[1], [3]]


def test_retry_completes_a_batch_whose_log_could_not_be_created(servlet):
    open_log, opened_names = FileLogManager.open, []

    def fail_second_open(log_manager, name, **options):
        opened_names.append(name)
        if len(opened_names) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_log(log_manager, name, **options)

    lines = ["a v=1", "b v=2", "c v=3"]
    with patch.object(FileLogManager, "open", fail_second_open):
        assert [write_lines(servlet, lines) for _ in range(2)] == [503, 204]
    assert len(opened_names) == 4
    assert [query_history_values(servlet.connect(), table) for table in "abc"] == [[1], [2], [3]]


def test_batch_of_another_site_is_committed_at_the_registry(tmp_path):
    with closing(Sites(tmp_path, "RAL", "CERN")) as sites:
        assert write_lines(sites["CERN"], ["a v=1", "b v=2", "c v=3"], sites["RAL"].token) == 204
        assert [query_history_values(sites.get_connection("RAL"), table) for table in "abc"] == [[1], [2], [3]]


def test_coverage_batch_conflicts_with_a_change_to_any_of_its_entries(tmp_path):
    first, second = (Entry(COVERAGE, f"{table_id}/site", []) for table_id in (3, 4))
    with closing(Catalog(tmp_path / "catalog.sqlite", Clock())) as catalog:
        version = catalog.read_snapshot().version
        assert catalog.commit(Proposal([second], version))
        assert not catalog.commit(Proposal([first, second], version))
        assert catalog.commit(Proposal([first], version))
