"""The first takeover upgrades a cluster of release 0.1.0 atomically, even if its servlet is killed."""

import json
import os
import signal
from contextlib import closing
from pathlib import Path

import pytest

from rgma_servlet.cluster import store_replication
from rgma_servlet.cluster.database import SiteDatabase
from rgma_servlet.maintenance.upgrade import cluster_changes
from rgma_servlet.store import segment_writer
from tests.formats.archives import FIXTURE_DIRECTORY, extract_archive, rewind_wall_clock, sort_rows
from tests.formats.dumps import load_streams
from tests.formats.write_fixture import shift_wall_clock
from tests.harness.servlets import ServletProcess, wait_until

pytestmark = pytest.mark.long

SCHEMA = "rgma_site_ral_ff7180d8"
COLUMNS_SQL = f"""
    SELECT table_name, column_name, data_type FROM information_schema.columns WHERE table_schema = '{SCHEMA}'
    ORDER BY table_name, ordinal_position
"""
# By step of the upgrade: the function after whose first call the servlet is killed. Only the last follows the commit.
KILL_POINTS = {
    "replay": (cluster_changes, "replay_statements"),
    "conversion": (segment_writer, "write_batch"),
    "upload": (store_replication, "_upload_files"),
    "last statement": (cluster_changes, "clear_changes"),
    "committed": (store_replication.PostgresStoreReplicator, "remove_local_manifest"),
}


def patch_servlet(offset_ns, step_path):
    """Shift the clock, and kill the process in the step that the file `step_path` names, if it exists."""
    shift_wall_clock(offset_ns)
    if Path(step_path).exists():
        owner, name = KILL_POINTS[Path(step_path).read_text()]
        function = getattr(owner, name)

        def run_and_kill(*arguments):
            function(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)

        setattr(owner, name, run_and_kill)


def test_upgrade_survives_a_kill_in_each_step(tmp_path, nats, postgres, monkeypatch):
    directory = extract_archive(FIXTURE_DIRECTORY / "cluster-0.1.0.tar.xz", tmp_path)
    database_url, step_path = postgres.create_database(), tmp_path / "step"
    postgres.execute(database_url, (directory / "database.sql").read_text())
    settings = {"name": "RAL", "log": nats.url, "database": database_url, "takeover_after": 2}

    class PatchedServlet(ServletProcess):
        patch = patch_servlet, rewind_wall_clock(monkeypatch), step_path

    def read_old_store():
        queries = f"SELECT version FROM {SCHEMA}.site", f"SELECT * FROM {SCHEMA}.changes ORDER BY 1, 2, 3", COLUMNS_SQL
        return [postgres.execute(database_url, sql) for sql in queries]

    old_store = read_old_store()
    with load_streams(nats.urls, (directory / "streams.json").read_text()):
        for step in KILL_POINTS:
            assert read_old_store() == old_store
            step_path.write_text(step)
            with pytest.raises(AssertionError, match="upgrading the store of release"):
                PatchedServlet(directory / "RAL", **settings)
        assert read_old_store()[:2] == [[(2,)], []]
        step_path.unlink()
        with closing(PatchedServlet(directory / "RAL", **settings)) as servlet:
            wait_until(servlet.is_healthy, 60)
            grid = servlet.connect(token=json.loads((directory / "client.json").read_text())["tokens"]["admin"])
            assert sort_rows(grid.history("SELECT host, v FROM load")) == [("wn1", 1), ("wn1", 4), ("wn2", 2)]
            assert sort_rows(grid.latest("SELECT host, v FROM load")) == [("wn1", 4), ("wn2", 2)]
    assert list((directory / "RAL").glob("store.duckdb*")) == []
    with closing(SiteDatabase(new_database_url := postgres.create_database(), "RAL")) as new_database:
        new_database.ensure_site()
    assert postgres.execute(database_url, COLUMNS_SQL) == postgres.execute(new_database_url, COLUMNS_SQL)
