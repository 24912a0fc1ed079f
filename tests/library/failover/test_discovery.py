"""A client with several URLs fails over to the active servlet."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import rgma
from rgma.runtime.threads import ThreadRuntime
from rgma.transport import client
from tests.harness.certificates import CertificateAuthority
from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    expect_error,
    expect_temporary_error,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import RGMA_COMMAND, wait_until


@pytest.mark.parametrize("format_urls", [list, tuple, ",".join, " , ".join])
def test_active_servlet_is_discovered_without_retries(shared_servlet, standby, start_proxy, format_urls):
    down_proxy = start_proxy(shared_servlet)
    down_proxy.is_down = True
    grid = shared_servlet.connect(format_urls([down_proxy.url, standby.url, f"{shared_servlet.url}/"]), retry_for=0)
    assert grid.caller()["name"] == "admin"
    assert grid.endpoint() == (shared_servlet.url, shared_servlet.token)
    assert shared_servlet.token not in repr(grid.endpoint())
    assert [(path, headers["Authorization"]) for path, headers in standby.requests] == [("/health", None)]


@pytest.mark.parametrize("url", [[], [None], 8480, b"http://127.0.0.1:1", ",", "http://127.0.0.1:1,", ["nonsense"]])
def test_invalid_urls_are_rejected(url):
    with expect_error("bad_url"):
        rgma.connect(url)


def test_single_url_sends_no_health_probe_or_site_header(shared_servlet, start_proxy):
    proxy = start_proxy(shared_servlet)
    proxy.requests = bytearray()
    shared_servlet.connect([proxy.url, proxy.url + "/"]).caller()
    assert proxy.requests.startswith(b"GET /v1/caller")
    assert b"Rgma-Site" not in proxy.requests


def test_cli_accepts_comma_separated_urls(shared_servlet, standby):
    urls, env = f"{standby.url},{shared_servlet.url}", os.environ | {"RGMA_TOKEN": shared_servlet.token}
    for flags, settings in ((["--url", urls], {}), ([], {"RGMA_URL": urls})):
        link = subprocess.check_output([*RGMA_COMMAND, "console", "--print", *flags], env=env | settings, text=True)
        assert link.startswith(f"{shared_servlet.url}/#code=")


def test_producers_consumers_and_spools_fail_over_to_another_port(start_embedded, start_proxy, standby, tmp_path):
    servlet, second = start_embedded(), start_proxy(standby)
    grid = connect_with_load_table(servlet, url=[servlet.url, second.url])
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL, name="all")
    handle = open_declared_producer(grid).disconnect()
    with open_declared_producer(grid, spool=tmp_path / "spool") as spooling_producer:
        publish_values(producer, 1)
        assert [row.v for row in pop_exactly(consumer, 1)] == [1]
        servlet.stop()
        publish_values(spooling_producer, 2)
        servlet.port = 0
        servlet.start()
        second.port = servlet.port
        assert spooling_producer.flush() == []
    assert grid.endpoint().url == second.url
    publish_values(producer, 3)
    publish_values(grid.reconnect(handle), 4)
    assert [row.v for row in pop_exactly(consumer, 3)] == [2, 3, 4]
    assert query_history_values(grid) == [1, 2, 3, 4]
    assert grid.backup(tmp_path / "backup") > 0


def test_concurrent_threads_all_fail_over(failover_pair, create_table):
    table, grid = create_table(), failover_pair.connect(retry_for=0)
    producers = [open_declared_producer(grid, table) for _ in range(8)]
    old_proxy, new_proxy = failover_pair.first, failover_pair.second
    with ThreadPoolExecutor(8) as pool:
        for round_index in range(4):
            failover_pair.route_to_active(new_proxy)
            failover_pair.route_to_standby(old_proxy)
            list(
                pool.map(
                    lambda producer, value: publish_values(producer, value, table=table), producers, [round_index] * 8
                )
            )
            assert grid.endpoint().url == new_proxy.url
            old_proxy, new_proxy = new_proxy, old_proxy
    assert query_history_values(grid, table) == sorted([*range(4)] * 8)


def test_heartbeats_fail_over_automatically(failover_pair):
    with failover_pair.connect().producer(termination_interval=0.3):
        failover_pair.second.requests = bytearray()
        failover_pair.route_to_active(failover_pair.second)
        failover_pair.route_to_standby(failover_pair.first)
        wait_until(lambda: b"PATCH /v1/producers/" in failover_pair.second.requests)


def test_stopping_servlet_is_skipped(start_embedded, shared_servlet):
    stopping = start_embedded()
    stopping.servlet.stop_serving()
    assert shared_servlet.connect([stopping.url, shared_servlet.url]).endpoint().url == shared_servlet.url


def test_error_includes_failure_of_each_url(failover_pair, standby):
    grid = failover_pair.connect(retry_for=0)
    grid.caller()
    failover_pair.first.is_down = True
    failover_pair.first.disconnect_all()
    with expect_temporary_error(
        "standby",
        f"cannot reach {failover_pair.first.url}: .*; {failover_pair.second.url}: .* is a standby",
    ):
        grid.caller()
    assert len(standby.requests) == 1


def test_error_is_permanent_when_no_url_is_a_servlet(shared_servlet):
    with expect_error("bad_url", "/a did not return a servlet response.*/b did not return a servlet response"):
        shared_servlet.connect([f"{shared_servlet.url}/a", f"{shared_servlet.url}/b"]).caller()


@pytest.fixture
def backoff_delays(monkeypatch):
    """Record the back-off delays in a list instead of sleeping."""
    delays = []

    async def record_delay(_runtime, seconds):
        delays.append(seconds)

    monkeypatch.setattr(ThreadRuntime, "sleep", record_delay)
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: sum(delays)))
    return delays


def test_backoff_is_short_during_takeover_and_grows_in_outage(failover_pair, standby, backoff_delays):
    failover_pair.first.is_down = True
    with expect_temporary_error("standby"):
        failover_pair.connect(retry_for=60).caller()
    assert max(delay for count, delay in enumerate(backoff_delays) if sum(backoff_delays[:count]) < 9) <= 0.75
    assert 20 < len(standby.requests) < 70


@pytest.mark.parametrize(
    ("has_standby", "code", "expected_seconds"), [(True, "standby", 120), (False, "unreachable", 10)]
)
def test_standby_response_extends_retry_timeout(failover_pair, backoff_delays, has_standby, code, expected_seconds):
    failover_pair.first.is_down, failover_pair.second.is_down = True, not has_standby
    with expect_temporary_error(code):
        failover_pair.connect().caller()
    assert sum(backoff_delays) == pytest.approx(expected_seconds)


def test_local_token_is_sent_only_to_local_servlet_url(start_process, start_proxy, monkeypatch):
    servlet = start_process()
    monkeypatch.setenv("RGMA_DATA", str(servlet.data))
    other_proxy = start_proxy(servlet)
    other_proxy.requests = bytearray()
    assert servlet.connect([servlet.url, other_proxy.url], token=None).caller()["name"] == "admin"
    with expect_error("unauthorized"):
        servlet.connect([other_proxy.url, servlet.url], token=None).caller()
    assert b"Authorization" not in other_proxy.requests


def test_local_servlet_is_verified_by_pinned_certificate(start_process, standby, tmp_path, monkeypatch):
    servlet = start_process(**CertificateAuthority(tmp_path / "ca").issue_certificate("servlet.example"))
    monkeypatch.setenv("RGMA_DATA", str(servlet.data))
    grid = servlet.connect([standby.url, f"https://127.0.0.1:{servlet.port}"], token=None, retry_for=0)
    assert grid.caller()["name"] == "admin"
