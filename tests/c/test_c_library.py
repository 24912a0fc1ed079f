"""The C library and its C++ wrapper, under sanitizers, against real servlets."""

import os
import re
import shlex
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.c.programs import COMPILER_FLAGS, NO_RETRY, SOURCE_DIRECTORY, run_program
from tests.harness.certificates import CertificateAuthority
from tests.harness.grids import Sites
from tests.harness.servlets import wait_until

# The first test in each worker waits for the build.
pytestmark = pytest.mark.usefixtures("build_directory")

NUMBERS_COLUMNS = "n INTEGER PRIMARY KEY"
SELECT_NUMBERS = "SELECT n FROM numbers"


def get_stored_numbers(grid, table="numbers"):
    return [row.n for row in grid.history(f"SELECT n FROM {table} ORDER BY n")]


def create_numbers_table(servlet):
    grid = servlet.connect()
    grid.execute(f"CREATE TABLE numbers ({NUMBERS_COLUMNS})")
    return grid


def get_connection_variables(servlet):
    return {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}


def write_with_old_mtime(path, text):
    path.write_text(text)
    os.utime(path, (0, 0))


@pytest.fixture
def table(create_table):
    return create_table(NUMBERS_COLUMNS)


@pytest.fixture
def proxy(shared_servlet, start_proxy):
    return start_proxy(shared_servlet)


def test_values_round_trip_and_invalid_values_are_rejected(build_directory, start_embedded):
    servlet = start_embedded()
    run_program(build_directory / "tests/checks", **get_connection_variables(servlet))
    assert [row.i for row in servlet.connect().history("SELECT i FROM kinds ORDER BY i")] == [-(2**63), 0, 2**63 - 1]


def test_cpp_wrapper_survives_servlet_kill(start_process, start_program):
    servlet = start_process()
    program = start_program("tests/wrapper", **get_connection_variables(servlet))
    for expected_request, action in [("kill", servlet.stop), ("start", servlet.start)]:
        assert program.read_line() == expected_request
        action()
        program.send()
    grid = servlet.connect()
    wait_until(lambda: len(grid.history("SELECT * FROM job WHERE state = 'Done'")) == 2)


def test_examples_build_with_pkg_config_and_run(build_directory, start_embedded, start_program, tmp_path):
    servlet, library_directory = start_embedded(), build_directory / "installed/lib"
    flags = run_program("pkg-config", "--cflags", "--libs", "rgma", PKG_CONFIG_PATH=library_directory / "pkgconfig")
    run_program(
        "cc",
        "-std=c99",
        *COMPILER_FLAGS,
        SOURCE_DIRECTORY / "examples/publish.c",
        "-o",
        tmp_path / "publish",
        *shlex.split(flags),
    )
    assert (
        run_program(build_directory / "library/publish", "wn1", "0.5", **get_connection_variables(servlet))
        == "hosts: 1, highest load: 0.5\n"
    )
    alarm = start_program("library/alarm", **get_connection_variables(servlet))
    assert alarm.read_line() == "watching"
    for host, load in [("wn1", "1"), ("wn2\x1b", "7.5")]:
        run_program(
            tmp_path / "publish", host, load, LD_LIBRARY_PATH=library_directory, **get_connection_variables(servlet)
        )
    assert alarm.read_line() == "wn2? is at 7.5"
    alarm.kill()


def test_documented_code_runs(build_directory, start_embedded, tmp_path):
    page, install_prefix = (
        (SOURCE_DIRECTORY.parents[1] / "docs/reference/c-api.md").read_text(),
        build_directory / "installed",
    )
    for language, compiler, expected in [("c", "cc", "wn1 0.93\n"), ("cpp", "c++", "17 Running\n")]:
        source = tmp_path / f"manual.{language}"
        source.write_text(re.search(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1])
        run_program(
            compiler,
            *COMPILER_FLAGS,
            source,
            "-o",
            tmp_path / "manual",
            f"-I{install_prefix}/include",
            f"-L{install_prefix}/lib",
            "-lrgma",
        )
        assert (
            run_program(
                tmp_path / "manual",
                LD_LIBRARY_PATH=install_prefix / "lib",
                **get_connection_variables(start_embedded()),
            )
            == expected
        )


def test_only_small_vectors_without_a_key_are_sent_as_rows(shared_servlet, grid, table, proxy, start_driver):
    driver = start_driver(shared_servlet, RGMA_URL=proxy.url)
    driver.open_producer(table)
    for arguments, expected_field in [((0, 16), b"rows"), ((16, 17), b"packed"), ((33, 1, "key"), b"packed")]:
        proxy.requests = bytearray()
        driver.call_command("insert", table, *arguments)
        assert re.findall(rb"rows|packed", proxy.requests) == [expected_field]
    assert get_stored_numbers(grid, table) == list(range(34))


def test_dropped_responses_cause_no_loss_or_duplicates(shared_servlet, grid, table, proxy, start_driver):
    driver = start_driver(shared_servlet, RGMA_URL=proxy.url)
    proxy.disconnect_after(0, 20)
    driver.open_producer(table)
    proxy.disconnect_after(0, 0)
    driver.call_command("continuous", f"SELECT n FROM {table}")
    # The offsets are in the status line, the headers and the body.
    for number, byte_offset in enumerate([0, 5, 17, 30, 50, 70, 90, 110, 125, 135, 150]):
        proxy.disconnect_after(byte_offset)
        driver.call_command("insert", table, 3 * number, 3)
        proxy.disconnect_after(byte_offset)
        assert driver.pop(3) == [3 * number, 3 * number + 1, 3 * number + 2]
    assert driver.call_command("pop", 10, 0) == []
    proxy.disconnect_after(0, 0)
    driver.call_command("execute", f"INSERT INTO {table} VALUES (33)")
    assert proxy.pending_disconnects == 0
    assert get_stored_numbers(grid, table) == list(range(34))


def test_servlet_kill_causes_no_loss_or_duplicates(start_process, start_proxy, start_driver):
    servlet = start_process()
    grid, proxy = create_numbers_table(servlet), start_proxy(servlet)
    publisher, subscriber = start_driver(servlet, RGMA_URL=proxy.url), start_driver(servlet)
    publisher.open_producer("numbers")
    subscriber.call_command("continuous", SELECT_NUMBERS)
    proxy.responses_enabled.clear()
    publisher.send("insert", "numbers", 0, 10)
    assert subscriber.pop(4) == [0, 1, 2, 3]  # The vector is stored, but the publisher has no acknowledgement.
    servlet.stop()
    proxy.disconnect_all()
    proxy.responses_enabled.set()
    assert subscriber.call_command("pop", 10, 0.05) == []
    subscriber.send("pop", 1)
    servlet.start()
    publisher.read_rows()
    publisher.call_command("insert", "numbers", 10, 5)
    assert subscriber.read_rows() + subscriber.pop(10) == list(range(4, 15))
    assert subscriber.call_command("pop", 10, 0) == []
    assert get_stored_numbers(grid) == list(range(15))


def test_in_doubt_insert_can_be_resent(shared_servlet, grid, table, proxy, start_driver):
    driver = start_driver(shared_servlet, NO_RETRY, RGMA_URL=proxy.url)
    driver.open_producer(table)
    proxy.disconnect_after(20)
    assert driver.get_error("insert", table, 0, 2) == ("temporary", "unreachable")
    driver.call_command("resend")
    assert driver.get_error("resend") == ("permanent", "bad_request")
    assert get_stored_numbers(grid, table) == [0, 1]


def test_idempotency_key_applies_across_processes(shared_servlet, grid, table, start_driver):
    for driver in start_driver(shared_servlet), start_driver(shared_servlet):
        driver.open_producer(table)
        driver.call_command("insert", table, 0, 2, "job 17: é\r")
    assert driver.get_error("insert", table, 0, 3, "job 17: é\r") == ("permanent", "key_conflict")
    assert get_stored_numbers(grid, table) == [0, 1]


def test_forked_child_uses_separate_sequence_numbers(shared_servlet, grid, table, start_driver):
    driver = start_driver(shared_servlet)
    driver.open_producer(table)
    for number, command in enumerate(["insert", "insert_in_child", "insert_in_child", "insert"]):
        driver.call_command(command, table, number, 1)
    assert get_stored_numbers(grid, table) == [0, 1, 2, 3]


def test_expired_producer_and_consumer_are_reopened(start_embedded, start_proxy, start_driver):
    servlet = start_embedded()
    create_numbers_table(servlet)
    proxy = start_proxy(servlet)
    driver = start_driver(servlet, RGMA_URL=proxy.url)
    driver.call_command("producer", "1m")
    driver.call_command("declare", "numbers", "n < 5")
    driver.call_command("continuous", SELECT_NUMBERS)
    driver.call_command("insert", "numbers", 0, 2)
    assert driver.pop(2) == [0, 1]
    for _ in range(2):
        servlet.clock.advance(8 * 86400)
        servlet.run_jobs()
    proxy.requests = bytearray()
    driver.call_command("insert", "numbers", 2, 1)
    assert driver.pop(1) == [2]
    assert b"PUT /v1/producers/" in proxy.requests
    assert b"POST /v1/consumers " in proxy.requests
    assert driver.get_error("insert", "numbers", 5, 1) == ("permanent", "outside_predicate")


def test_idle_pop_requests_keep_alives(start_embedded, start_proxy, start_driver, monkeypatch):
    for name in ("service._MAX_POP_WAIT_SECONDS", "keep_alive.MIN_INTERVAL_SECONDS"):
        monkeypatch.setattr(f"rgma_servlet.streaming.{name}", 0.01)
    servlet = start_embedded()
    grid, proxy = create_numbers_table(servlet), start_proxy(servlet)
    proxy.requests = bytearray()
    driver = start_driver(servlet, RGMA_URL=proxy.url)
    driver.call_command("continuous", SELECT_NUMBERS)
    driver.send("pop", 1)
    wait_until(lambda: b"/pop?keep_alive=true" in proxy.requests)
    servlet.clock.advance(200)
    wait_until(lambda: grid.status()["consumers"][0]["silence"] < 100)  # Each keep-alive records a heartbeat.
    with grid.producer() as producer:
        producer.declare_table("numbers")
        producer.insert("numbers", [(7,)])
    assert driver.read_rows() == [7]
    assert proxy.requests.count(b"/pop") == 2


def test_sign_of_life_prevents_producer_expiry(start_embedded, start_driver):
    servlet = start_embedded()
    idle_driver, active_driver = start_driver(servlet), start_driver(servlet)
    idle_driver.call_command("producer", "1000s")
    active_driver.call_command("producer", "1001s")
    for _ in range(2):
        servlet.clock.advance(600)
        active_driver.call_command("heartbeat")
        servlet.run_jobs()
    live_producers = servlet.connect().latest("SELECT terminationInterval FROM RgmaProducers WHERE state = 'live'")
    assert list(live_producers) == [(1001,)]


def test_consumer_resumes_from_commit_cursor_or_snapshot(shared_servlet, table, start_driver):
    driver, sql = start_driver(shared_servlet), f"SELECT n FROM {table}"
    driver.open_producer(table)
    driver.call_command("continuous", sql, table)
    driver.call_command("insert", table, 0, 6)
    assert driver.pop(2) == [0, 1]
    driver.call_command("commit")
    assert driver.pop(2) == [2, 3]
    (cursor,) = driver.call_command("cursor")
    successor = start_driver(shared_servlet)
    successor.call_command("continuous", sql, table)
    assert successor.pop(4) == [2, 3, 4, 5]
    assert driver.get_error("pop", 1) == ("permanent", "taken_over")
    driver.call_command("continuous", sql, None, cursor)
    assert driver.pop(2) == [4, 5]
    driver.call_command("continuous", sql, None, None, "snapshot")
    assert sorted(driver.pop(2) + driver.pop(4)) == list(range(6))


def test_tuple_with_evaluation_error_is_skipped_only_on_request(shared_servlet, table, start_driver):
    driver = start_driver(shared_servlet)
    driver.open_producer(table)
    driver.call_command("continuous", f"SELECT n + 1 FROM {table}")
    assert driver.call_command("skip") == [0]
    for number in (2**63 - 1, 1):
        driver.call_command("insert", table, number, 1)
    assert driver.get_error("pop", 1) == driver.get_error("pop", 1) == ("permanent", "evaluation_failed")
    assert driver.call_command("skip") == [1]
    assert driver.pop(1) == [2]


def test_large_result_is_complete_or_fails(start_embedded, start_proxy, start_driver):
    servlet, count = start_embedded(), 100_000
    grid, proxy = create_numbers_table(servlet), start_proxy(servlet)
    with grid.producer() as producer:
        producer.declare_table("numbers")
        producer.insert("numbers", [(number,) for number in range(count)])
    driver = start_driver(servlet, NO_RETRY, RGMA_URL=proxy.url)
    driver.call_command("history", f"SELECT n, '{'x' * 200}' AS padding FROM numbers ORDER BY n")
    proxy.disconnect_after(1000)
    driver.send("read")
    first_rows, error = driver.read_response()
    assert 0 < len(first_rows) < count
    assert error[:2] == ("temporary", "unreachable")
    assert first_rows + driver.call_command("read") == list(range(count))

    driver.call_command("connect", 60)
    driver.call_command("history", f"{SELECT_NUMBERS} ORDER BY n")
    proxy.disconnect_after(0, 1000, 100_000)
    assert driver.call_command("read") == list(range(count))
    assert proxy.pending_disconnects == 0

    driver.call_command("history", f"{SELECT_NUMBERS} ORDER BY n")
    servlet.clock.advance(24 * 3600)
    servlet.run_jobs()
    assert driver.get_error("read") == ("permanent", "unknown_answer")


def test_unreachable_site_fails_query_or_is_reported_missing(start_driver, tmp_path):
    with closing(Sites(tmp_path, "RAL", "CERN")) as sites:
        sites.get_connection("RAL").execute(f"CREATE TABLE numbers ({NUMBERS_COLUMNS})")
        local_driver, remote_driver = (
            start_driver(sites["RAL"]),
            start_driver(sites["CERN"], RGMA_TOKEN=sites.registry.token),
        )
        local_driver.call_command("continuous", SELECT_NUMBERS)
        for number, driver in enumerate([local_driver, remote_driver]):
            driver.open_producer("numbers")
            driver.call_command("insert", "numbers", number, 1)
        assert sorted(local_driver.pop(2)) == [0, 1]
        local_driver.call_command("history", f"{SELECT_NUMBERS} ORDER BY n")
        assert local_driver.call_command("read") == [0, 1]
        remote_driver.kill()
        sites["CERN"].stop()
        local_driver.call_command("connect", NO_RETRY)
        assert local_driver.get_error("history", SELECT_NUMBERS) == ("temporary", "site_unreachable")
        local_driver.call_command("history", SELECT_NUMBERS, "partial")
        warning, site = local_driver.call_command("warnings")
        assert "may be missing" in warning
        assert (site, local_driver.call_command("read")) == ("CERN", [0])


def test_token_file_is_reread(shared_servlet, table, start_driver, tmp_path):
    file = tmp_path / "token"
    driver = start_driver(shared_servlet, NO_RETRY, RGMA_TOKEN="", RGMA_TOKEN_FILE=file)
    query_command = "history", f"SELECT n FROM {table}"
    assert driver.get_error(*query_command) == ("temporary", "no_token")
    write_with_old_mtime(file, "stale")
    assert driver.get_error(*query_command) == ("permanent", "unauthorized")
    file.write_text(f"\ufeff{shared_servlet.token}\r\n")
    driver.call_command(*query_command)
    file.unlink()
    driver.call_command(*query_command)


def test_token_rotation_during_request_succeeds(shared_servlet, table, proxy, start_driver, tmp_path):
    write_with_old_mtime(file := tmp_path / "token", "stale")
    driver = start_driver(shared_servlet, NO_RETRY, RGMA_URL=proxy.url, RGMA_TOKEN="", RGMA_TOKEN_FILE=file)
    proxy.requests = bytearray()
    proxy.responses_enabled.clear()
    driver.send("history", f"SELECT COUNT(*) FROM {table}")
    wait_until(lambda: b"Bearer stale" in proxy.requests)
    write_with_old_mtime(file, shared_servlet.token)
    proxy.responses_enabled.set()
    driver.read_rows()
    assert driver.call_command("read") == [0]


def test_rejected_retry_of_in_doubt_insert_is_temporary_error(
    shared_servlet, grid, table, proxy, start_driver, tmp_path
):
    write_with_old_mtime(file := tmp_path / "token", shared_servlet.token)
    driver = start_driver(shared_servlet, NO_RETRY, RGMA_URL=proxy.url, RGMA_TOKEN="", RGMA_TOKEN_FILE=file)
    driver.open_producer(table)
    proxy.disconnect_after(20)
    assert driver.get_error("insert", table, 0, 1) == ("temporary", "unreachable")
    write_with_old_mtime(file, "stale")
    assert driver.get_error("resend") == ("temporary", "unauthorized")
    write_with_old_mtime(file, shared_servlet.token)
    driver.call_command("resend")
    assert get_stored_numbers(grid, table) == [0]


def test_local_token_is_sent_only_to_running_local_servlet(shared_servlet, table, proxy, start_driver, tmp_path):
    query_command = "history", f"SELECT n FROM {table}"
    driver = start_driver(shared_servlet, NO_RETRY, RGMA_URL="", RGMA_TOKEN="", RGMA_DATA=shared_servlet.data)
    driver.call_command(*query_command)
    driver.call_command("connect", NO_RETRY, proxy.url)
    assert driver.get_error(*query_command) == ("permanent", "unauthorized")

    proxy.requests = bytearray()
    (tmp_path / "servlet.json").write_text(f'{{"url": "{proxy.url}"}}')
    (tmp_path / "admin.token").write_text(shared_servlet.token)
    driver = start_driver(shared_servlet, NO_RETRY, RGMA_URL="", RGMA_TOKEN="", RGMA_DATA=tmp_path)
    assert driver.get_error(*query_command) == ("temporary", "unreachable")
    assert not proxy.requests


def test_token_is_not_sent_to_redirect_or_http_proxy(shared_servlet, proxy, start_driver):
    class RedirectHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(307)
            self.send_header("Location", proxy.url + self.path)
            self.end_headers()

    proxy.requests = bytearray()
    with ExitStack() as exit_stack:
        server = exit_stack.enter_context(HTTPServer(("127.0.0.1", 0), RedirectHandler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        exit_stack.callback(server.shutdown)
        url = f"http://127.0.0.1:{server.server_port}"
        driver = start_driver(shared_servlet, RGMA_URL=url, http_proxy=proxy.url, no_proxy="", NO_PROXY="")
        assert driver.get_error("history", SELECT_NUMBERS) == ("permanent", "bad_url")
    assert not proxy.requests


def test_tls_is_verified(start_process, start_driver, tmp_path):
    authority = CertificateAuthority(tmp_path / "trusted")
    servlet = start_process(**authority.issue_certificate("localhost"))
    url = f"https://localhost:{servlet.port}"
    start_driver(servlet, RGMA_URL=url, RGMA_CA_FILE=authority.ca_file).call_command(
        "execute", f"CREATE TABLE t ({NUMBERS_COLUMNS})"
    )
    for variables in [
        {"RGMA_URL": url},
        {"RGMA_URL": url, "RGMA_CA_FILE": CertificateAuthority(tmp_path / "untrusted").ca_file},
        {"RGMA_URL": f"https://127.0.0.1:{servlet.port}", "RGMA_CA_FILE": authority.ca_file},
    ]:
        assert start_driver(servlet, **variables).get_error("history", SELECT_NUMBERS) == (
            "permanent",
            "bad_certificate",
        )
