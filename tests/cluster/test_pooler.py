"""A clustered site whose database is behind pgbouncer in transaction mode."""

from contextlib import closing

from tests.harness.clusters import ClusteredSite
from tests.harness.daemons import PgBouncer
from tests.harness.load import connect_with_load_table, open_declared_producer, publish_values, query_history_values


def test_site_restarts_from_an_empty_directory_through_a_pooler(tmp_path, nats, postgres, database):
    with (
        closing(PgBouncer(postgres)) as pooler,
        closing(ClusteredSite(tmp_path, nats.url, pooler.get_url(database), takeover_after=5)) as site,
    ):
        site.add_servlet()
        producer = open_declared_producer(grid := connect_with_load_table(site))
        publish_values(producer, 1)
        assert query_history_values(grid) == [1]
        site.destroy_active()
        publish_values(producer, 2)
        assert query_history_values(grid) == [1, 2]
    assert postgres.execute(database, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []
