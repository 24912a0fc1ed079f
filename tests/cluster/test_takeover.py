"""Failover between two servlet processes, when the active one is killed, stopped or suspended."""

import signal

from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    expect_temporary_error,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
    query_latest_values,
)
from tests.harness.servlets import wait_until


def test_client_state_survives_takeover(start_site):
    site = start_site(segment_size=1, replay_size=1)
    _, standby = site.add_servlet(), site.add_servlet()
    with expect_temporary_error("standby", "standby for RAL"):
        standby.connect(retry_for=0).status()
    grid = connect_with_load_table(site)
    grid.execute("GRANT SELECT ON load TO alice")
    alice = site.connect(token=grid.create_token("alice")["token"])
    grid.archiver("archive", SELECT_ALL, kind="history")
    grid.rollup("sums", "SELECT sum(v) AS total FROM load", period=86400 * 365)
    producer, named_consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL, name="alarms")
    publish_values(producer, 1, 2)
    producer.insert("load", [("b", 3)], key="three")
    assert [row.v for row in pop_exactly(named_consumer, 1)] == [1]
    named_consumer.commit()
    snapshot_consumer = grid.continuous(SELECT_ALL, snapshot=True)

    site.destroy_active()
    assert site.wait_for_active() is standby
    producer.insert("load", [("b", 3)], key="three")
    publish_values(producer, 4)
    assert (query_history_values(alice), query_latest_values(alice)) == ([1, 2, 3, 4], {"a": 4, "b": 3})
    assert [row.v for row in pop_exactly(grid.continuous(SELECT_ALL, name="alarms"), 3)] == [2, 3, 4]
    assert sorted(row.v for row in pop_exactly(snapshot_consumer, 3)) == [2, 3, 4]
    wait_until(lambda: [row.total for row in grid.history("SELECT total FROM sums")] == [10])
    assert [site["url"] for site in grid.sites()] == [standby.url]


def test_suspended_servlet_is_fenced_and_becomes_standby(start_site):
    site = start_site()
    old_servlet, new_servlet = site.add_servlet(), site.add_servlet()
    grid = connect_with_load_table(site)
    stale_producer = open_declared_producer(no_retry_grid := old_servlet.connect(retry_for=0))
    publish_values(producer := open_declared_producer(grid), 1)
    with old_servlet.suspend():
        publish_values(producer, 2)
        assert new_servlet.is_healthy()
    for send_request in (lambda: publish_values(stale_producer, 3), lambda: query_history_values(no_retry_grid)):
        with expect_temporary_error(code=None):
            send_request()
    wait_until(lambda: "stands by for RAL" in old_servlet.output)
    new_servlet.process.send_signal(signal.SIGTERM)
    assert new_servlet.process.wait() == 0
    assert query_history_values(grid) == [1, 2]


def test_deposed_servlet_survives_database_outage(start_site, postgres):
    site = start_site()
    old_servlet, new_servlet = site.add_servlet(), site.add_servlet()
    publish_values(open_declared_producer(grid := connect_with_load_table(site)), 1)

    def has_retried_as_standby():
        return "trying again" in old_servlet.output.partition("restarts as a standby")[2]

    try:
        with old_servlet.suspend():
            site.wait_for_active([new_servlet])
            new_servlet.stop()
            postgres.stop()
        wait_until(lambda: has_retried_as_standby() or old_servlet.process.poll(), 60)
    finally:
        postgres.start()
    assert old_servlet.process.poll() is None
    assert query_history_values(grid) == [1]
