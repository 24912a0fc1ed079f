"""The counters and gauges of /metrics."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.docs.pages import read_page
from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    expect_error,
    open_declared_producer,
    publish_values,
    query_history_values,
    query_latest_values,
)
from tests.harness.servlets import wait_until
from tests.harness.sockets import open_raw_stream
from tests.http.calls import call_api


def scrape_metrics(servlet):
    """Return the sample values, keyed by the metric name without `rgma_` followed by the label values."""
    families = text_string_to_metric_families(call_api(servlet, "GET", "/metrics").body.decode())
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([sample.name.removeprefix("rgma_"), *sample.labels.values()]): sample.value for sample in samples}


def test_metrics_require_monitor_role_and_are_documented(shared_servlet, grid):
    for roles, status in (([], 403), (["creator"], 403), (["monitor"], 200)):
        token = grid.create_token("prometheus", roles=roles)["token"]
        response = call_api(shared_servlet, "GET", "/metrics", Authorization=f"Bearer {token}")
        assert response.status == status
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    names = {family.name for family in text_string_to_metric_families(response.body.decode())}
    reference = read_page("docs/reference/monitoring.md")
    assert [
        name for name in names if name.startswith("rgma_") and "created" not in name and name not in reference
    ] == []


def test_process_reports_rates_errors_and_instances(start_process):
    servlet = start_process()
    grid = connect_with_load_table(servlet)
    producer = open_declared_producer(grid)
    for _ in range(2):
        producer.insert("load", [("a", 1), ("b", 2), ("c", 3)], key="once")
    publish_values(producer, 4)
    grid.producer().close()
    grid.producer().disconnect()
    query_history_values(grid), query_history_values(grid), query_latest_values(grid)
    with expect_error("bad_value"):
        publish_values(producer, "high")
    for number in range(3):
        call_api(servlet, "GET", f"/v1/nothing{number}")
    with open_raw_stream(servlet, SELECT_ALL):
        metrics = wait_until(
            lambda: (metrics := scrape_metrics(servlet))["job_last_success_timestamp_seconds disk"] and metrics
        )
    (size,) = (table["log_size"] for table in grid.status()["tables"] if table["name"] == "load")
    expected = {"inserted_vectors_total": 2, "inserted_tuples_total": 4, "open_streams": 1, "log_bytes load": size}
    expected |= {"queries_total history": 2, "queries_total latest": 1, "queries_total continuous": 1}
    expected |= {"errors_total bad_value": 1, "errors_total not_found": 3, "taking_inserts": 1, "consumers live": 1}
    expected |= {"producers live": 1, "producers closed": 1, "producers disconnected": 1, "producers expired": 0}
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["sync_seconds_count"] >= 2 and metrics["sync_seconds_sum"] > 0
    assert metrics["process_resident_memory_bytes"] > 1e7


def test_lag_and_backlog_track_unread_vectors(start_embedded):
    servlet = start_embedded()
    grid = connect_with_load_table(servlet)
    producer, slow_consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL, name="slow")
    publish_values(producer, 1, 2)
    grid.continuous(SELECT_ALL, name="fast")
    publish_values(producer, 3)
    servlet.clock.advance(1000)

    def get_backlog_and_lag():
        metrics = scrape_metrics(servlet)
        return [
            metrics[f"{metric_name} load"]
            for metric_name in ("store_backlog_vectors", "consumer_lag_vectors", "consumer_lag_seconds")
        ]

    assert get_backlog_and_lag() == [3, 3, pytest.approx(1050, abs=50)]
    assert len(slow_consumer.pop()) == 3
    slow_consumer.commit()
    grid.drop_consumer("fast")
    servlet.run_jobs("apply")
    assert get_backlog_and_lag() == [0, 0, 0]
    grid.execute("DROP TABLE load")
    assert [name for name in scrape_metrics(servlet) if "load" in name] == []
