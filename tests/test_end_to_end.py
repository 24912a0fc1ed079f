"""End-to-end test of the README's example."""

import pytest


@pytest.mark.parametrize("factory_fixture", ["start_process", "start_embedded"])
def test_all_three_query_types_return_published_tuples_across_restart(factory_fixture, request):
    servlet = request.getfixturevalue(factory_fixture)()
    grid = servlet.connect()
    grid.execute("CREATE TABLE cpuLoad (site VARCHAR(64), host VARCHAR(255), load1 DOUBLE, PRIMARY KEY (site, host))")
    with grid.continuous("SELECT * FROM cpuLoad WHERE load1 > 1", name="alarms") as alarms, grid.producer() as producer:
        producer.declare_table("cpuLoad", predicate="site = 'RAL'")
        producer.insert("cpuLoad", [("RAL", "wn1", 0.5), {"site": "RAL", "host": "wn2", "load1": 4.1}])
        servlet.restart()
        producer.insert_sql(["INSERT INTO cpuLoad VALUES ('RAL', 'wn1', 1.5)"])

        assert [(row.host, row.load1) for row in alarms.pop(timeout=10)] == [("wn2", 4.1), ("wn1", 1.5)]
    assert sorted(grid.latest("SELECT host, load1 FROM cpuLoad")) == [("wn1", 1.5), ("wn2", 4.1)]
    mean_loads = grid.history("SELECT host, avg(load1) FROM cpuLoad WHERE site = ? GROUP BY host", ["RAL"], since=3600)
    assert sorted(mean_loads) == [("wn1", 1.0), ("wn2", 4.1)]
