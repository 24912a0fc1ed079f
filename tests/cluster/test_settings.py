"""The cluster connection settings, and the errors when the cluster is unusable."""

import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from rgma_servlet.cluster.jetstream import JetStream, Stream
from rgma_servlet.common.settings import Settings
from tests.harness.certificates import CertificateAuthority
from tests.harness.load import expect_error, expect_temporary_error
from tests.harness.nats import Nats, can_sync_every_write, find_nats_server, require_nats_server
from tests.harness.servlets import wait_until

EXAMPLE_CONFIG_PATH = Path(__file__).parents[2] / "examples" / "nats.conf"
CLUSTER_SETTINGS = {"name": "RAL", "log": "nats://a, tls://u:secret@b:4222", "database": "postgresql://db/grid"}


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"database": None}, "needs database"),
        ({"name": None}, "needs name"),
        ({"log": "http://u:secret@a"}, "such as nats://"),
        ({"takeover_after": "0.1"}, "1s or more"),
    ],
)
def test_invalid_setting_error_names_setting_and_hides_password(overrides, expected_message):
    assert "secret" not in repr(Settings.load(None, CLUSTER_SETTINGS))
    with expect_error("bad_setting", expected_message) as caught:
        Settings.load(None, CLUSTER_SETTINGS | overrides)
    assert "secret" not in str(caught.value)


class ExampleNats(Nats):
    """A cluster with the example configuration, except for its hosts and paths."""

    def __init__(self, authority):
        certificate, key = authority.issue_certificate("127.0.0.1").values()
        self._paths = {
            "/etc/nats/host.pem": certificate,
            "/etc/nats/host.key": key,
            "/etc/nats/ca.pem": authority.ca_file,
        }
        super().__init__()

    def _build_configuration(self, index, _):
        ports = self._ports[index]
        replacements = {
            "server_name: nats-a": f"server_name: n{index}",
            '"nats-a.example:4222"': f'"127.0.0.1:{ports["client"]}"',
            '"nats-a.example:6222"': f'"127.0.0.1:{ports["route"]}"',
            **{
                f"nats-{letter}.example:6222": f"127.0.0.1:{node_ports['route']}"
                for letter, node_ports in zip("abc", self._ports, strict=True)
            },
            "/var/lib/nats": self._directory / str(index),
            **self._paths,
            **({} if can_sync_every_write() else {"sync_interval: always": ""}),
        }
        text = EXAMPLE_CONFIG_PATH.read_text()
        for old, new in replacements.items():
            assert old in text
            text = text.replace(old, str(new))
        return text


def test_example_cluster_requires_tls_and_password(tmp_path, monkeypatch):
    require_nats_server()
    monkeypatch.setenv("RGMA_NATS_PASSWORD", "s@cret")
    authority = CertificateAuthority(tmp_path)

    def request_info(password, ca_file, retry_timeout):
        urls = [url.replace("nats://", f"tls://rgma:{password}@") for url in nats.urls]
        with closing(JetStream(urls, ca_file)) as jetstream:
            return jetstream.call_api("INFO", retry_timeout)

    with closing(ExampleNats(authority)) as nats:
        assert request_info("s%40cret", authority.ca_file, 30)["streams"] == 0
        with expect_temporary_error("disk_error", "Authorization|user or password") as caught:
            request_info("hunter2", authority.ca_file, 0)
        assert "hunter2" not in str(caught.value)
        with expect_temporary_error("disk_error", "certificate"):
            request_info("s%40cret", None, 0)


def test_tls_never_falls_back_to_plaintext(nats):
    with (
        closing(JetStream([nats.urls[0].replace("nats://", "tls://")], None)) as jetstream,
        expect_temporary_error("disk_error"),
    ):
        jetstream.call_api("INFO", 0)


def test_standalone_nats_server_is_rejected(tmp_path):
    require_nats_server()
    command = [find_nats_server(), "--addr=127.0.0.1", "--port=-1", "--jetstream", f"--store_dir={tmp_path}"]
    with subprocess.Popen([*command, f"--ports_file_dir={tmp_path}"], stderr=subprocess.DEVNULL) as server:
        try:
            url = wait_until(lambda: "".join(path.read_text() for path in tmp_path.glob("*.ports"))).split('"')[3]
            with closing(JetStream([url], None)) as jetstream, expect_error("bad_setting", "standalone NATS server"):
                Stream(jetstream, "rgma.site.lease").ensure_exists()
        finally:
            server.kill()
