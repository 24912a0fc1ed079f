"""Continuous queries over three sites."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import requests

import rgma
from tests.grid.conftest import SITE_NAMES, GridTable
from tests.harness.load import NO_REPLAY_SETTINGS, drain_values, expect_error, get_log_range, get_time_ago, pop_exactly
from tests.harness.servlets import wait_until
from tests.harness.sockets import open_raw_stream, read_until
from tests.http.calls import call_api


def pop_sorted_values(consumer, count):
    return sorted(row.v for row in pop_exactly(consumer, count))


def test_stream_merges_existing_sites_from_start_and_new_sites_from_first_tuple(create_grid_table, sites):
    def list_sites_with_consumers():  # Of this table only, since other tests leave consumers in the shared grid.
        return [
            site
            for site in SITE_NAMES
            if any(row["tableName"] == table.name for row in sites.get_connection(site).status()["consumers"])
        ]

    table = create_grid_table()
    table.publish_values("CERN", 0)
    with sites.get_connection("DESY").continuous(f"{table.select_all} WHERE v < 100") as consumer:
        table.publish_values("CERN", 1, 2, 100)
        table.publish_values("RAL", 3)
        table.publish_values("DESY", 4)
        assert pop_sorted_values(consumer, 4) == [1, 2, 3, 4]
        table.publish_values("RAL", 5)
        assert drain_values(consumer) == [5]
        assert [(source["site"], source["reachable"], source["lag"]) for source in consumer.sources] == [
            (site, True, 0) for site in sorted(SITE_NAMES)
        ]
        assert list_sites_with_consumers() == list(SITE_NAMES)
    wait_until(lambda: not list_sites_with_consumers())


def test_idle_pop_gets_padding_until_another_site_has_a_row(create_grid_table, sites):
    table, servlet = create_grid_table(), sites["DESY"]
    table.publish_values("CERN", 0)
    headers = {"Authorization": f"Bearer {sites['RAL'].token}"}
    consumer = requests.post(f"{servlet.url}/v1/consumers", json={"sql": table.select_all}, headers=headers).json()
    url, content = f"{servlet.url}/v1/consumers/{consumer['id']}", {"cursor": consumer["cursor"], "wait": 1200}
    with requests.post(f"{url}/pop?keep_alive=true", json=content, headers=headers, stream=True, timeout=30) as pop:
        assert pop.raw.read(1) == b" "
        table.publish_values("CERN", 1)
        assert [row["v"] for row in json.loads(pop.raw.read())["rows"]] == [1]
    assert requests.post(f"{url}/close", json={}, headers=headers).ok


def test_waiting_streams_occupy_no_thread_at_any_site(create_grid_table, sites):
    def count_threads():
        return sum(len(list(Path(f"/proc/{sites[site].process.pid}/task").iterdir())) for site in ("DESY", "CERN"))

    table = create_grid_table()
    table.publish_values("CERN", 0)
    thread_count = count_threads()
    with ExitStack() as exit_stack:
        connections = [exit_stack.enter_context(open_raw_stream(sites["DESY"], table.select_all)) for _ in range(80)]
        wait_until(lambda: sites.get_connection("CERN").status()["open_streams"] >= len(connections))
        assert count_threads() < thread_count + 40
        table.publish_values("CERN", 12345)
        for connection in connections:
            read_until(connection, b'"v":12345')
    wait_until(
        lambda: all(row["tableName"] != table.name for row in sites.get_connection("CERN").status()["consumers"])
    )


def test_cursor_after_any_row_resumes_at_any_site(create_grid_table, sites):
    table = create_grid_table()
    first_consumer = sites.get_connection("RAL").continuous(table.select_all)
    for number, site in enumerate(SITE_NAMES):
        table.publish_values(site, *range(3 * number, 3 * number + 3))
    cursor, received_values = first_consumer.cursor, []
    for site in SITE_NAMES * 3:
        with sites.get_connection(site).continuous(table.select_all, cursor=cursor) as consumer:
            received_values += pop_sorted_values(consumer, 1)
            cursor = consumer.cursor
    first_consumer.close()
    assert sorted(received_values) == list(range(9))


def test_since_rewinds_every_site(create_grid_table, sites):
    table = create_grid_table()
    table.publish_values("CERN", 1)
    table.publish_values("DESY", 2)
    with sites.get_connection("RAL").continuous(table.select_all, since="1h") as consumer:
        assert sorted(drain_values(consumer)) == [1, 2]


def test_stream_schema_is_unchanged_by_add_column(create_grid_table, sites):
    table = create_grid_table()
    with sites.get_connection("RAL").continuous(table.select_all) as consumer:
        sites.get_connection("DESY").execute(f"ALTER TABLE {table.name} ADD COLUMN extra TEXT")
        table.get_producer("CERN").insert(table.name, [("CERN", "a", 1, "new")])
        assert pop_exactly(consumer, 1)[0]._fields == ("site", "host", "v", "RgmaTimestamp")


def test_forwarded_rows_can_be_encoded_as_json(create_grid_table, sites):
    table = create_grid_table()
    table.publish_values("CERN", 1, 2)
    open_response = call_api(sites["RAL"], "POST", "/v1/consumers", {"sql": table.select_all, "since": 60}).json
    target = f"/v1/consumers/{open_response['id']}"
    frame = call_api(sites["RAL"], "POST", f"{target}/pop", {"max_count": 1}).json
    assert [(row["site"], row["v"]) for row in frame["rows"]] == [("CERN", 1)]
    call_api(sites["RAL"], "POST", f"{target}/close", {})


def test_remote_evaluation_error_has_cursor_after_failing_tuple(create_grid_table, sites):
    table, sql = create_grid_table(), "SELECT v FROM {} WHERE CAST(host AS INTEGER) > 0"
    table.publish_values("DESY", 1, host="1")
    with sites.get_connection("RAL").continuous(sql.format(table.name)) as consumer:
        table.publish_values("CERN", 2, host="x")
        table.publish_values("CERN", 3, host="3")
        with expect_error("evaluation_failed") as exc_info:
            consumer.pop()
    with sites.get_connection("RAL").continuous(sql.format(table.name), cursor=exc_info.value.cursor) as consumer:
        assert drain_values(consumer) == [3]


@pytest.mark.parametrize("key", ["site, host", "host"])
def test_snapshot_and_changes_span_all_sites(create_grid_table, sites, key):
    table, is_key_shared = create_grid_table(key=key), key == "host"
    table.publish_values("RAL", 1, timestamp=get_time_ago(50))
    table.publish_values("CERN", 2, timestamp=get_time_ago(40))
    with sites.get_connection("RAL").continuous(table.select_all, snapshot=True) as consumer:
        assert sorted(drain_values(consumer)) == ([2] if is_key_shared else [1, 2])
        table.publish_values("RAL", 3, timestamp=get_time_ago(45))
        table.publish_values("CERN", 4, timestamp=get_time_ago(60))
        assert drain_values(consumer) == ([] if is_key_shared else [3])
        table.publish_values("DESY", 5, timestamp=get_time_ago(10))
        assert pop_sorted_values(consumer, 1) == [5]


def test_stream_continues_during_site_crash_and_resumes_site_afterwards(start_sites, fast_retries):
    sites = start_sites(**NO_REPLAY_SETTINGS)
    table = GridTable(sites)
    table.publish_values("CERN", 0)
    grid = sites["DESY"].connect(token=sites.registry.token)
    consumer = grid.continuous(table.select_all, name="alarms")
    table.publish_values("CERN", 1)
    assert pop_sorted_values(consumer, 1) == [1]
    consumer.commit()
    consumer.close()
    for value in (2, 3, 4):
        table.publish_values("CERN", value)
    wait_until(lambda: get_log_range(sites.get_connection("CERN"), table.name)[0] == 2)
    sites["CERN"].stop()
    sites["DESY"].restart()

    consumer, late_consumer = grid.continuous(table.select_all, name="alarms"), grid.continuous(table.select_all)
    table.publish_values("RAL", 5)
    assert (pop_sorted_values(consumer, 1), pop_sorted_values(late_consumer, 1)) == ([5], [5])
    (unreachable_source,) = (source for source in consumer.sources if not source["reachable"])
    assert (unreachable_source["site"], unreachable_source["lag"]) == ("CERN", None)
    sites["CERN"].start()
    table.publish_values("CERN", 6)
    assert [row.v for row in pop_exactly(consumer, 4)] == [2, 3, 4, 6]
    assert (pop_sorted_values(late_consumer, 1), drain_values(consumer)) == ([6], [])

    consumer.commit()
    late_consumer.close()
    wait_until(lambda: get_log_range(sites.get_connection("CERN"), table.name)[0] > 3)
    grid.drop_consumer("alarms")
    wait_until(lambda: not sites.get_connection("CERN").status()["consumers"])


def test_waiting_consumer_reads_a_site_that_joins_a_single_site(start_sites):
    sites = start_sites("RAL")
    table, grid = GridTable(sites), sites.get_connection("RAL")
    table.publish_values("RAL", 1)
    with grid.continuous(table.select_all) as consumer, ThreadPoolExecutor() as pool:
        pop_future = pool.submit(consumer.pop, timeout=60)
        wait_until(lambda: grid.status()["open_streams"])
        sites.join_site("CERN")
        table.publish_values("CERN", 2)
        assert [row.v for row in pop_future.result()] == [2]
    assert table.get_latest_values() == [1, 2]
    assert grid.execute(f"DELETE FROM {table.name} WHERE v > 0")[0].deleted == 2


def test_trimmed_remote_tuples_raise_gap_error(start_sites):
    sites = start_sites("RAL", "CERN", **NO_REPLAY_SETTINGS)
    table = GridTable(sites)
    with sites.get_connection("RAL").continuous(table.select_all) as consumer:
        cursor = consumer.cursor
    for value in range(3):
        table.publish_values("CERN", value)
    wait_until(lambda: get_log_range(sites.get_connection("CERN"), table.name)[0])
    with pytest.raises(rgma.GapError, match="at site CERN"):
        sites.get_connection("RAL").continuous(table.select_all, cursor=cursor).pop()
