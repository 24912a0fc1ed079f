"""A retry never goes to a different site, which would store the vector again."""

import pytest

from tests.harness.load import (
    connect_with_load_table,
    expect_temporary_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.http.calls import call_api


@pytest.mark.parametrize("target", ["/health", "/ping", "/", "/v1/caller", "/v1/nothing", "/metrics"])
def test_responses_include_site_id_and_requests_for_other_sites_are_rejected(shared_servlet, target):
    site = call_api(shared_servlet, "GET", "/health").headers["Rgma-Site"]
    without_header, with_header = (
        call_api(shared_servlet, "GET", target),
        call_api(shared_servlet, "GET", target, Rgma_Site=site),
    )
    assert (with_header.status, with_header.headers["Rgma-Site"]) == (
        without_header.status,
        without_header.headers["Rgma-Site"],
    )
    rejection = call_api(shared_servlet, "GET", target, Rgma_Site="another", Authorization=None)
    assert (rejection.status, rejection.error["code"], rejection.error["temporary"]) == (400, "other_site", False)
    assert rejection.headers["Rgma-Site"] == site


@pytest.fixture
def sites(start_embedded):
    home_servlet, foreign_servlet = start_embedded(), start_embedded()
    connect_with_load_table(home_servlet)
    connect_with_load_table(foreign_servlet)
    return home_servlet, foreign_servlet


def test_site_id_is_resolved_before_first_request(sites, start_proxy):
    home_servlet, foreign_servlet = sites
    first, second = start_proxy(home_servlet), start_proxy(foreign_servlet)
    first.requests, second.requests = bytearray(), bytearray()
    grid = home_servlet.connect([first.url, second.url], retry_for=0)
    grid.caller()
    assert f"Rgma-Site: {home_servlet.servlet.replica.site_id}".encode() in first.requests
    home_servlet.stop()
    with expect_temporary_error("other_site", f"{second.url}: the URLs given are of different sites"):
        grid.caller()
    assert b"/v1/" not in second.requests


def test_different_site_at_same_url_stores_nothing_and_spool_retains_tuples(sites, standby, start_proxy, tmp_path):
    home_servlet, foreign_servlet = sites
    proxy = start_proxy(home_servlet)
    grid = home_servlet.connect([proxy.url, standby.url], retry_for=0)
    producer = open_declared_producer(grid)
    with open_declared_producer(grid, spool=tmp_path / "spool") as spooling_producer:
        spooling_producer.flush(30)
        proxy.port = foreign_servlet.port
        proxy.disconnect_all()
        with expect_temporary_error("other_site") as caught:
            publish_values(producer, 1)
        publish_values(spooling_producer, 2)
        with expect_temporary_error("other_site"):
            spooling_producer.flush()
        proxy.port = home_servlet.port
        proxy.disconnect_all()
        assert spooling_producer.flush(30) == []
    producer.insert("load", [("a", 1)], key=caught.value.key)
    assert (query_history_values(grid), query_history_values(foreign_servlet.connect())) == ([1, 2], [])
