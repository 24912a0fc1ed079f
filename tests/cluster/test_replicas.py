"""The monitoring of the JetStream replicas."""

from contextlib import closing

from tests.harness.clusters import ClusteredEmbeddedServlet
from tests.harness.load import connect_with_load_table, open_declared_producer, publish_values, query_history_values
from tests.harness.nats import Nats, require_nats_server
from tests.harness.servlets import wait_until


def test_unavailable_nats_server_degrades_health(tmp_path, database):
    require_nats_server()
    with (
        closing(Nats()) as nats,
        closing(ClusteredEmbeddedServlet(tmp_path / "data", name="RAL", log=nats.url, database=database)) as servlet,
    ):
        (job,) = (job for job in servlet.servlet.jobs if job.name == "replicas")

        def check_replicas():
            job.run()
            return job.error or ""

        producer = open_declared_producer(grid := connect_with_load_table(servlet))
        wait_until(lambda: not check_replicas())
        nats.kill(killed_server := (nats.find_meta_leader() + 1) % 3)
        publish_values(producer, 1)
        wait_until(lambda: f"replicas on n{killed_server} are down or behind" in check_replicas(), 90)
        assert servlet.servlet.monitoring.health_service.build_report()["status"] == "degraded"
        assert query_history_values(grid) == [1]
