"""What the servlet logs, and where."""

import logging
import re
import socket
import tempfile
from pathlib import Path

import pytest

import rgma
from rgma_servlet.server.logging_setup import RateLimitFilter
from tests.harness.load import SELECT_ALL, connect_with_load_table, open_declared_producer, publish_values
from tests.harness.servlets import ServletProcess
from tests.http.calls import call_api

LOG_LINE_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z (DEBUG|INFO|WARNING|ERROR) .*|  \| .*")
FORGED_LINE = "2026-01-01T00:00:00.000Z ERROR forged"
PASSWORD = "hunter2"
# A servlet with a route that fails outside Flask's error handling.
FAILING_ROUTE_SCRIPT = """
import flask, rgma_cli.main
original_call = flask.Flask.__call__
def call_or_fail(app, environ, start_response):
    if environ["QUERY_STRING"] == "broken":
        raise RuntimeError("outside Flask " + environ["HTTP_AUTHORIZATION"])
    return original_call(app, environ, start_response)
flask.Flask.__call__ = call_or_fail
rgma_cli.main.main()
"""


def stop_servlet(servlet):
    servlet.process.terminate()
    assert servlet.process.wait(30) == 0


def test_failures_leak_no_secret_and_forge_no_log_line(start_process, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ServletProcess, "command", [ServletProcess.command[0], "-c", FAILING_ROUTE_SCRIPT])
    caplog.set_level(logging.DEBUG)
    servlet = start_process(log_level="debug", log_file=(path := tmp_path / "rgma.log"))
    admin = connect_with_load_table(servlet)
    tokens = [servlet.token, *(admin.create_token(name, roles=["creator"])["token"] for name in ("user", "revoked"))]
    user, revoked_user = (servlet.connect(token=token) for token in tokens[1:])
    admin.revoke_token("revoked")
    producer, consumer = open_declared_producer(admin), admin.continuous(SELECT_ALL)
    publish_values(producer, 1, 2)
    user.execute(f"CREATE TABLE t (a TEXT) -- {tokens[1]} https://me:{PASSWORD}@db/\u2028\x1b[2J\n-- {FORGED_LINE}")
    client_objects = admin, producer, consumer, admin.history(SELECT_ALL), admin.tokens(), admin.status()
    outputs = list(map(repr, client_objects))
    for failing_call in (
        revoked_user.status,
        lambda: user.history(SELECT_ALL),
        lambda: user.execute(f'SELECT * FROM "\n{FORGED_LINE}"'),
        lambda: admin.revoke_token(tokens[1]),
        lambda: servlet.connect(token=tokens[1] + "x").status(),
        lambda: servlet.connect(token=tokens[1] + "\0").status(),
        lambda: servlet.connect(token=None, token_file=tokens[1], retry_for=0).status(),
        lambda: servlet.connect(f"{servlet.url}?token={tokens[1]}"),
        lambda: servlet.connect(f"http://:{PASSWORD}@127.0.0.1:{servlet.port}"),
    ):
        with pytest.raises(rgma.RGMAError) as caught:
            failing_call()
        outputs += [repr(caught.value), str(caught.getrepr(chain=True, style="native"))]
    for target in (f"/v1/{tokens[1]}", f"/v1/status?token={tokens[1]}", "/%0A" + FORGED_LINE.replace(" ", "%20")):
        outputs += [
            call_api(servlet, "GET", target, Authorization=authorization).body.decode()
            for authorization in (None, f"Bearer {tokens[1]}")
        ]
    assert call_api(servlet, "GET", "/v1/status?broken").error["code"] == "internal"
    outputs += [call_api(servlet, "GET", target).body.decode() for target in ("/metrics", "/health")]
    stop_servlet(servlet)

    log_text = path.read_text()
    all_output = "".join([log_text, servlet.output, caplog.text, *outputs])
    for secret in (PASSWORD, *(part[:40] for token in tokens for part in token.split(".")[1:])):
        assert secret not in all_output
    lines = log_text.splitlines()
    assert [line for line in lines if not LOG_LINE_PATTERN.fullmatch(line) or line.startswith(FORGED_LINE)] == []
    for expected in ("DEBUG POST /v1/sql by user", "the token has been revoked", "outside Flask Bearer [hidden]"):
        assert expected in log_text
    assert len(servlet.output.splitlines()) == 1


def test_log_file_has_only_expected_lines_across_rotation(start_process, tmp_path):
    servlet = start_process(log_file=(path := tmp_path / "rgma.log"), name=f"RAL\n{FORGED_LINE}")
    publish_values(open_declared_producer(connect_with_load_table(servlet)), *range(20))
    path.rename(rotated := tmp_path / "rgma.log.1")
    for _ in range(50):
        call_api(servlet, "GET", "/v1/status", Authorization="Bearer wrong")
    stop_servlet(servlet)

    def read_messages(file):
        return [line.split(" ", 1)[1] for line in file.read_text().splitlines()]

    recovered, started, created = read_messages(rotated)
    assert re.fullmatch(r"INFO recovered .* s: tables 0, producers 0, consumers 0", recovered)
    assert started.endswith(f"serves RAL\\n{FORGED_LINE} at {servlet.url}") and "CREATE TABLE" in created
    *rejections, stopping, stopped = read_messages(path)
    assert set(rejections) == {"WARNING rejected a token from 127.0.0.1: the token is malformed"}
    assert 10 <= len(rejections) <= 20 and (stopping, stopped[:12]) == ("INFO stopping", "INFO stopped")


def test_syslog_respects_log_level(start_process):
    # Not in tmp_path, which may exceed the length limit of a socket path.
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.bind(address := str(Path(directory, "log")))
        daemon.settimeout(30)
        servlet = start_process(log_syslog=address, log_level="WARNING")
        call_api(servlet, "GET", "/v1/status", Authorization="Bearer wrong")
        message = f"<28>rgma[{servlet.process.pid}]: WARNING rejected a token from 127.0.0.1: the token is malformed"
        assert daemon.recv(4096).decode() == message
    assert "WARNING" not in servlet.output


def test_suppressed_messages_are_counted_in_next_message():
    def create_record(second, level=logging.WARNING):
        return logging.makeLogRecord({"created": 1000 + second, "levelno": level})

    rate_limit = RateLimitFilter()
    assert sum(rate_limit.filter(create_record(second)) for second in range(25)) == 10
    assert rate_limit.filter(create_record(30, logging.INFO))
    assert rate_limit.filter(later_record := create_record(100)) and later_record.suppressed_count == 15
