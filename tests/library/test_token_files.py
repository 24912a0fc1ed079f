"""Rotation of a token file while clients are running."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import rgma
from tests.harness.load import (
    SELECT_ALL,
    connect_with_load_table,
    expect_error,
    expect_temporary_error,
    open_declared_producer,
    publish_values,
    query_history_values,
)
from tests.harness.servlets import wait_until

pytestmark = pytest.mark.usefixtures("fast_retries")


class RotatingTokenFile:
    """An administrator's connection, and a token file whose token is valid for an hour on the servlet's clock."""

    def __init__(self, servlet, path):
        self.servlet, self.path, self.admin = servlet, path, connect_with_load_table(servlet)
        self.rotate_token()

    def connect(self, **options):
        return self.servlet.connect(token=None, token_file=self.path, **options)

    def rotate_token(self, lifetime="1h"):
        self.path.write_text(self.admin.create_token("job", roles=["admin"], expires_in=lifetime)["token"] + "\n")

    def expire_token(self):
        self.servlet.clock.step_wall_clock(3601)


@pytest.fixture
def rotating_token(start_embedded, tmp_path):
    return RotatingTokenFile(start_embedded(), tmp_path / "token")


def test_token_sources_have_documented_precedence(shared_servlet, grid, tmp_path, monkeypatch):
    def get_principal_name(**options):
        with rgma.connect(shared_servlet.url, **options) as connection:
            return connection.caller()["name"]

    for user_name in ("first", "second"):
        (tmp_path / user_name).write_text(grid.create_token(user_name)["token"])
    monkeypatch.setenv("RGMA_TOKEN_FILE", str(tmp_path / "first"))
    assert get_principal_name() == "first"
    monkeypatch.setenv("RGMA_TOKEN", shared_servlet.token)
    assert (get_principal_name(), get_principal_name(token_file=tmp_path / "second")) == ("admin", "second")


def test_waiting_stream_switches_to_rotated_token(rotating_token, caplog):
    grid = rotating_token.connect(retry_for=0)
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL)
    with ThreadPoolExecutor() as pool:
        pop_future = pool.submit(consumer.pop, timeout=60)
        wait_until(lambda: rotating_token.admin.status()["open_streams"])
        rotating_token.rotate_token("2h")
        rotating_token.expire_token()
        publish_values(producer, 1)
        assert [row.v for row in pop_future.result()] == [1]
    assert "the token expired" in caplog.text  # The servlet rejected the old token.
    assert "will resume" not in caplog.text  # The client did not treat the rejection as an outage.


@pytest.mark.parametrize("file_content", [None, "", "eyJhbGciOiJFZERT"])
def test_missing_empty_or_partial_token_file_is_retried(rotating_token, file_content, caplog, monkeypatch):
    monkeypatch.setattr("rgma.credentials._WRITE_GRACE_SECONDS", 600)
    caplog.set_level(logging.INFO, "rgma")
    grid = rotating_token.connect()
    producer, consumer = open_declared_producer(grid), grid.continuous(SELECT_ALL)
    rotating_token.path.unlink() if file_content is None else rotating_token.path.write_text(file_content)
    if not file_content:
        assert grid.caller()["name"] == "job"
    rotating_token.expire_token()
    with ThreadPoolExecutor() as pool:
        insert_future, pop_future = pool.submit(publish_values, producer, 1), pool.submit(consumer.pop, timeout=60)
        wait_until(lambda: "retrying" in caplog.text and "will resume" in caplog.text)
        rotating_token.rotate_token()
        insert_future.result()
        assert [row.v for row in pop_future.result()] == [1]
    assert query_history_values(grid) == [1]


def test_expired_token_without_replacement_fails_permanently(rotating_token, monkeypatch):
    grid = rotating_token.connect(retry_for=0)
    consumer = grid.continuous(SELECT_ALL)
    os.utime(rotating_token.path, (0, 0))
    rotating_token.expire_token()
    with expect_error("unauthorized", "expired"):
        consumer.pop()
    rotating_token.path.unlink()
    with expect_temporary_error("no_token", "No such file"):
        grid.status()
    monkeypatch.setattr("rgma.credentials._MAX_UNAVAILABLE_SECONDS", 0)
    with expect_error("no_token"):
        consumer.pop()
