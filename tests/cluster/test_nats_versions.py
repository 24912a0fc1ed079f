"""NATS 2.10.20 to 2.10.22 can lose a stream when their processes are killed."""

import json
import socketserver
import threading
from contextlib import ExitStack

import pytest
from nats.aio.client import Client, ServerVersion

from rgma_servlet.cluster.migration import move_into_cluster
from rgma_servlet.cluster.node import Cluster
from rgma_servlet.common.settings import Settings
from tests.harness.load import expect_error
from tests.harness.servlets import EmbeddedServlet


class _GreetingHandler(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(f"INFO {json.dumps({'server_name': 'n3', 'version': self.server.version})}\r\n".encode())


@pytest.fixture
def mock_server():
    """A mock server that sends the greeting of NATS release `version`, and disconnects."""
    with socketserver.TCPServer(("127.0.0.1", 0), _GreetingHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def settings(cluster_settings, mock_server):
    return cluster_settings | {"log": f"{cluster_settings['log']},nats://127.0.0.1:{mock_server.server_address[1]}"}


@pytest.mark.parametrize("version", ["2.10.20", "2.10.22", "2.10.21-RC.1"])
def test_servlet_does_not_start_with_unsafe_server(mock_server, settings, tmp_path, version):
    mock_server.version = version
    with ExitStack() as exit_stack, expect_error("bad_setting", f"n3 runs NATS {version}.* 2.10.23 or later"):
        Cluster(Settings.load(None, {"data": tmp_path / "data", **settings}), exit_stack)


def test_data_is_not_moved_to_unsafe_server(mock_server, settings, tmp_path):
    mock_server.version = "2.10.21"
    EmbeddedServlet(tmp_path / "data", name="RAL").close()
    with expect_error("bad_setting", "NATS 2.10.21"):
        move_into_cluster(Settings.load(None, {"data": tmp_path / "data", **settings}))


def test_running_servlet_reports_an_upgrade_to_unsafe_version(start_clustered, monkeypatch):
    servlet = start_clustered().servlet
    (job,) = (job for job in servlet.jobs if job.name == "replicas")
    for version, is_unsafe in (("2.10.19", False), ("2.10.21", True), ("2.10.23", False), ("2.10.2", False)):
        monkeypatch.setattr(Client, "connected_server_version", ServerVersion(version))
        job.run()
        assert (f"NATS {version}" in (job.error or "")) == is_unsafe
        assert servlet.monitoring.health_service.build_report()["status"] == ("degraded" if job.error else "ok")
