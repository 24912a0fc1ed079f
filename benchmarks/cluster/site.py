"""A local cluster of two servlets, three NATS servers and PostgreSQL, and a baseline stream in that NATS cluster."""

import asyncio
from collections.abc import Iterable
from contextlib import closing, suppress

import nats
import psutil
from nats.js.api import StorageType

from benchmarks.dataset import TABLE
from benchmarks.processes import LOOPBACK, wait_until
from benchmarks.systems.jetstream import JetStream
from benchmarks.systems.postgresql import PostgreSQL
from benchmarks.systems.servlet import Servlet
from rgma_servlet.common.settings import Settings
from tests.harness.clusters import ClusteredSite
from tests.harness.nats import Nats, can_sync_every_write


def get_nats_settings() -> str:
    """Return the JetStream settings of the example deployment, if the installed NATS version supports them."""
    return "sync_interval: always" if can_sync_every_write() else ""


class ClusteredServlet(Servlet):
    """An active/standby pair with default settings. The client is configured with both URLs."""

    def start(self) -> None:
        self.nats = self.cleanup.enter_context(closing(Nats(jetstream=get_nats_settings())))
        self.postgres = self.cleanup.enter_context(PostgreSQL.run_temporary())
        database_url = f"postgresql://benchmark@{LOOPBACK}:{self.postgres.port}/postgres"
        site = ClusteredSite(self.directory, self.nats.url, database_url, takeover_after=Settings().takeover_after)
        self.site = self.cleanup.enter_context(closing(site))
        self.url = ",".join(site.add_servlet().url for _ in range(2))
        self.connect(site.token)
        self.producer.declare_table(TABLE)

    def get_cpu_seconds(self) -> dict[str, float]:
        active, standby = self.site.servlets
        nats_pids = [server.pid for server in self.nats.servers.values()]
        return {
            "the active servlet": _get_process_tree_cpu_seconds([active.process.pid]),
            "the standby": _get_process_tree_cpu_seconds([standby.process.pid]),
            "the three NATS servers": _get_process_tree_cpu_seconds(nats_pids),
            "PostgreSQL": _get_process_tree_cpu_seconds([self.postgres.pid]),
        }

    def get_stored_bytes(self) -> dict[str, int]:
        size_query = "SELECT pg_database_size(current_database()), pg_current_wal_lsn() - '0/0'"
        [(table_bytes, wal_bytes)] = self.postgres.connection.execute(size_query)
        return {
            "one NATS replica": sum(stream["state"]["bytes"] for stream in self.nats.get_replicas(0).values()),
            "PostgreSQL's tables": table_bytes,
            "PostgreSQL's write-ahead log": int(wal_bytes),
        }


class ReplicatedStream(JetStream):
    """A stream with three replicas. The publisher connects to the stream leader, which avoids a network hop."""

    def start(self) -> None:
        self.run = self.cleanup.enter_context(asyncio.Runner()).run

    def join_cluster(self, cluster: Nats) -> None:
        self._connect(cluster.urls[0])
        self.run(self.jetstream.add_stream(name=TABLE, subjects=[TABLE], storage=StorageType.FILE, num_replicas=3))
        wait_until(lambda: TABLE in cluster.get_streams(), "the stream's leader")
        self._connect(cluster.urls[cluster.get_streams()[TABLE]["leader"]])
        self.cleanup.callback(lambda: self.run(self.jetstream.delete_stream(TABLE)))

    def _connect(self, url: str) -> None:
        self.client = client = self.run(nats.connect(url, allow_reconnect=False))
        self.cleanup.callback(lambda: self.run(client.close()))
        self.jetstream = client.jetstream(publish_async_max_pending=10_000)


def _get_process_tree_cpu_seconds(pids: Iterable[int]) -> float:
    """Return the CPU time of `pids` and their descendants, including children that have exited."""
    total = 0.0
    for parent in map(psutil.Process, pids):
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
    return total
