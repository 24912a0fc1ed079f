"""A restore that is moved into a cluster before its confirmation."""

from contextlib import closing

from tests.cluster.test_migration import run_move
from tests.harness.clusters import ClusteredEmbeddedServlet
from tests.harness.load import expect_temporary_error
from tests.harness.servlets import EmbeddedServlet
from tests.maintenance.commands import create_backup, run_command


def test_restore_lock_and_confirmation_replicate_to_other_servlets(tmp_path, cluster_settings):
    with closing(EmbeddedServlet(tmp_path / "original", name="RAL")) as servlet:
        token = servlet.connect().create_token("bob")["token"]
        create_backup(servlet, tmp_path / "backup")
    run_command("restore", tmp_path / "backup", "--data", tmp_path / "restored")
    run_move("--in", tmp_path / "restored", cluster_settings)
    with closing(ClusteredEmbeddedServlet(tmp_path / "second", **cluster_settings)) as servlet:
        with expect_temporary_error("restore_unconfirmed"):
            servlet.connect(token=token, retry_for=0).caller()
        servlet.connect().confirm_access()
    with closing(ClusteredEmbeddedServlet(tmp_path / "restored", **cluster_settings)) as servlet:
        assert servlet.connect(token=token, retry_for=0).caller()["name"] == "bob"
