"""The C library, given the URLs of a site's active servlet and its standbys."""

import socket
from contextlib import closing

import pytest

from tests.c.programs import NO_RETRY
from tests.c.standby import MockStandby
from tests.harness.grids import Sites
from tests.harness.servlets import EmbeddedServlet

pytestmark = pytest.mark.usefixtures("build_directory")


@pytest.fixture
def unreachable_url():
    with socket.socket() as bound_socket:  # Keep the port bound, so that no other process listens on it.
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.mark.parametrize("code", ["standby", "stopping"])
def test_client_finds_and_reuses_active_servlet(shared_servlet, create_table, start_driver, unreachable_url, code):
    table = create_table("n INTEGER PRIMARY KEY")
    with MockStandby(code=code) as standby:
        driver = start_driver(shared_servlet, RGMA_URL=f"{unreachable_url}, {standby.url}/,{shared_servlet.url}")
        driver.open_producer(table)
        driver.call_command("insert", table, 0, 2)
        driver.call_command("history", f"SELECT n FROM {table} ORDER BY n")
        assert driver.call_command("read") == [0, 1]
        assert len(standby.requests) == 1


def test_insert_and_stream_fail_over_to_next_url(shared_servlet, grid, create_table, start_driver, start_proxy):
    table, proxy = create_table("n INTEGER PRIMARY KEY"), start_proxy(shared_servlet)
    publisher, subscriber = (
        start_driver(shared_servlet, RGMA_URL=f"{proxy.url},{shared_servlet.url}") for _ in range(2)
    )
    publisher.open_producer(table)
    subscriber.call_command("continuous", f"SELECT n FROM {table}")
    proxy.disconnect_after(20, 20)
    publisher.call_command("insert", table, 0, 2)
    assert subscriber.pop(2) == [0, 1]
    assert proxy.pending_disconnects == 0
    proxy.requests = bytearray()
    publisher.call_command("insert", table, 2, 1)
    assert subscriber.pop(1) == [2]
    assert not proxy.requests
    assert len(grid.history(f"SELECT * FROM {table}")) == 3


def test_client_with_several_urls_pins_first_responding_site(shared_servlet, start_driver):
    query_command = "history", "SELECT 1"
    with MockStandby("site-a") as first_standby, MockStandby("site-b") as second_standby:
        driver = start_driver(shared_servlet, NO_RETRY, RGMA_URL=f"{first_standby.url},{second_standby.url}")
        for _ in range(2):
            assert driver.get_error(*query_command) == ("temporary", "standby")
            assert driver.get_error(*query_command) == ("temporary", "other_site")
        driver.call_command("connect", NO_RETRY, first_standby.url)
        assert driver.get_error(*query_command) == driver.get_error(*query_command) == ("temporary", "standby")
        assert [headers["Rgma-Site"] for headers in first_standby.requests] == [None, "site-a", "site-a", None, None]


def test_other_temporary_errors_cause_no_failover(shared_servlet, start_driver):
    with MockStandby(code="busy") as busy_server:
        driver = start_driver(shared_servlet, NO_RETRY, RGMA_URL=f"{busy_server.url},{shared_servlet.url}")
        assert (
            driver.get_error("history", "SELECT 1") == driver.get_error("history", "SELECT 1") == ("temporary", "busy")
        )


def test_local_token_is_not_sent_to_other_urls(shared_servlet, start_driver):
    with MockStandby() as standby:
        urls = f"{standby.url},{shared_servlet.url}"
        driver = start_driver(shared_servlet, RGMA_URL=urls, RGMA_TOKEN="", RGMA_DATA=shared_servlet.data)
        driver.call_command("history", "SELECT 1")
        assert [headers["Authorization"] for headers in standby.requests] == [None]


def test_insert_does_not_fail_over_to_another_site(start_process, shared_servlet, start_driver):
    servlet = start_process()
    servlet.connect().execute("CREATE TABLE numbers (n INTEGER)")
    driver = start_driver(servlet, NO_RETRY, RGMA_URL=f"{servlet.url},{shared_servlet.url}")
    driver.open_producer("numbers")
    servlet.stop()
    assert driver.get_error("insert", "numbers", 0, 1) == ("temporary", "unreachable")
    assert driver.get_error("resend") == ("temporary", "other_site")
    servlet.start()
    driver.call_command("resend")
    assert list(servlet.connect().history("SELECT n FROM numbers")) == [(0,)]


def test_first_insert_with_lost_response_is_stored_at_one_site(tmp_path, start_proxy, start_driver):
    with closing(Sites(tmp_path, "RAL", "DESY", kind=EmbeddedServlet)) as sites:
        grid, proxy = sites.registry.connect(), start_proxy(sites.registry)
        grid.execute("CREATE TABLE numbers (n INTEGER)")
        proxy.disconnect_after(0)
        driver = start_driver(sites.registry, RGMA_URL=f"{proxy.url},{sites['DESY'].url}")
        driver.call_command("execute", "INSERT INTO numbers VALUES (1)")
        assert proxy.pending_disconnects == 0
        assert list(grid.history("SELECT n FROM numbers")) == [(1,)]
