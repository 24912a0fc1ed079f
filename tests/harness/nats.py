"""A JetStream cluster for tests: three NATS servers on loopback."""

import json
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from tests.harness import programs
from tests.harness.servlets import wait_until


def find_nats_server():
    return programs.find_program("nats-server")


def get_version():
    """Return the version of nats-server, such as (2, 9, 10)."""
    output = subprocess.run([find_nats_server(), "--version"], capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.findall(r"\d+", output)[:3]))


def can_sync_every_write():
    return get_version() >= (2, 10)


class Nats:
    """`settings` and `jetstream` are extra configuration lines. The servers log to the directory `output`."""

    def __init__(self, settings="", jetstream="", output=None):
        self._directory = Path(tempfile.mkdtemp(prefix="rgma-nats-"))
        self._log_directory = output or self._directory
        self._reservations = ExitStack()
        self._ports = [{purpose: self._reserve_port() for purpose in ("client", "route", "monitor")} for _ in range(3)]
        self.urls = [f"nats://127.0.0.1:{ports['client']}" for ports in self._ports]
        self.url = ",".join(self.urls)
        self.servers = {}
        for index, ports in enumerate(self._ports):
            monitoring = f'http: "127.0.0.1:{ports["monitor"]}"'
            lines = self._build_configuration(index, jetstream), monitoring, settings
            (self._directory / f"{index}.conf").write_text("\n".join(lines))
        self.start()

    def start(self):
        """Start the servers that are not running, and wait until all have caught up."""
        for index in {0, 1, 2} - self.servers.keys():
            with (self._log_directory / f"nats{index}.out").open("a") as output:
                command = [find_nats_server(), "--config", self._directory / f"{index}.conf"]
                self.servers[index] = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            wait_until(lambda: not self._find_lagging(), 90)
        except AssertionError:
            raise AssertionError(f"NATS has not caught up: {self._find_lagging()}") from None

    def kill(self, *indices):
        for index in indices:
            self.servers[index].kill()
        for index in indices:
            self.servers.pop(index).wait()

    @contextmanager
    def suspend(self):
        for server in self.servers.values():
            server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for server in self.servers.values():
                server.send_signal(signal.SIGCONT)

    def find_meta_leader(self):
        """Return the index of the metadata leader, which creates and deletes streams; or None."""
        for index in self.servers:
            if self._get_meta_cluster(index).get("leader") == f"n{index}":
                return index
        return None

    def get_replicas(self, index):
        """Return the state of each stream replica on server `index`, by stream name."""
        accounts = (self._query_monitor(index, "jsz?streams=true") or {}).get("account_details", ())
        return {stream["name"]: stream for account in accounts for stream in account.get("stream_detail", ())}

    def get_streams(self):
        """Return each stream's state as its leader reports it, by stream name."""
        return {
            name: stream | {"leader": index}
            for index in self.servers
            for name, stream in self.get_replicas(index).items()
            if stream.get("cluster", {}).get("leader") == f"n{index}"
        }

    def close(self):
        self.kill(*self.servers)
        self._reservations.close()
        shutil.rmtree(self._directory)

    def _build_configuration(self, index, jetstream):
        ports, routes = self._ports[index], [f"nats://127.0.0.1:{peer_ports['route']}" for peer_ports in self._ports]
        return f"""
            server_name: n{index}
            listen: "127.0.0.1:{ports["client"]}"
            jetstream {{ store_dir: "{self._directory / str(index)}"
                {jetstream} }}
            cluster {{ name: test, listen: "127.0.0.1:{ports["route"]}", routes: {json.dumps(routes)} }}
        """

    def _find_lagging(self):
        """Return the reported state of whatever has not caught up; empty if the cluster is healthy."""
        clusters = [self._get_meta_cluster(index) for index in self.servers]
        followers = [replica for cluster in clusters for replica in cluster.get("replicas") or () if replica["current"]]
        if len(followers) < 2 or not all(cluster.get("leader") for cluster in clusters):
            return clusters
        return [
            (name, replica, [self.get_replicas(index).get(name, {}).get("state") for index in self.servers])
            for name, stream in self.get_streams().items()
            for replica in stream["cluster"].get("replicas", ())
            if not replica["current"]
        ]

    def _get_meta_cluster(self, index):
        return (self._query_monitor(index, "jsz") or {}).get("meta_cluster", {})

    def _query_monitor(self, index, endpoint):
        url = f"http://127.0.0.1:{self._ports[index]['monitor']}/{endpoint}"
        with suppress(OSError), urllib.request.urlopen(url, timeout=5) as response:
            return json.load(response)
        return None

    def _reserve_port(self):
        """Bind a socket that never listens, which reserves its port while the server is stopped."""
        reservation = self._reservations.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        return reservation.getsockname()[1]


def require_nats_server():
    programs.require_program("nats-server", "nats-server")


@pytest.fixture(scope="session")
def nats():
    """A shared cluster, which no test may stop. Its `max_payload` is small, so ordinary vectors span messages."""
    require_nats_server()
    with closing(Nats("max_payload: 64KB")) as cluster:
        yield cluster
