"""A new consumer skips the expired tuples of every site."""

from tests.harness.load import drain_values, get_time_ago, pop_exactly


def test_since_skips_expired_tuples_at_every_site(sites, create_grid_table):
    table = create_grid_table(options="WITH (history_retention = '1h')")
    for site, value in [("RAL", 10), ("CERN", 20), ("DESY", 30)]:
        table.publish_values(site, value, timestamp=get_time_ago(60))
        table.publish_values(site, -value, timestamp=get_time_ago(7200))
        table.publish_values(site, value + 1, timestamp=get_time_ago(60))
    with sites.get_connection("CERN").continuous(table.select_all, since="1h") as consumer:
        values = [row.v for row in pop_exactly(consumer, 1)]
        cursor = consumer.cursor
        assert sorted(values + [row.v for row in pop_exactly(consumer, 5)]) == [10, 11, 20, 21, 30, 31]
        for site, value in [("CERN", 22), ("DESY", 32)]:
            table.publish_values(site, value, timestamp=get_time_ago(7200))
            assert [row.v for row in pop_exactly(consumer, 1)] == [value]
    with sites.get_connection("DESY").continuous(table.select_all, cursor=cursor) as consumer:
        assert sorted(values + [row.v for row in pop_exactly(consumer, 7)]) == [10, 11, 20, 21, 22, 30, 31, 32]
        assert drain_values(consumer) == []


def test_a_snapshot_skips_expired_tuples_at_every_site(sites, create_grid_table):
    table = create_grid_table(options="WITH (latest_retention = '1h')")
    for site, value in [("RAL", 1), ("CERN", 2)]:
        table.publish_values(site, value, host="fresh", timestamp=get_time_ago(60))
        table.publish_values(site, -value, host="expired", timestamp=get_time_ago(7200))
    with sites.get_connection("RAL").continuous(table.select_all, snapshot=True) as consumer:
        assert sorted(row.v for row in pop_exactly(consumer, 2)) == [1, 2]
        assert drain_values(consumer) == []
