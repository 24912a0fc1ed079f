"""The producers and consumers that the servlet opens for a client are reported as expired only after a failure."""

import json
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection

import pytest

from tests.harness.servlets import wait_until
from tests.http.calls import call_api

PUBLISH_REQUESTS = {
    "statement": ("/v1/sql", {"sql": "INSERT INTO samples VALUES (1)"}),
    "line protocol": ("/write", b"cpu,host=wn1 v=1"),
}


@pytest.fixture
def servlet(start_embedded):
    servlet = start_embedded()
    servlet.connect().execute("CREATE TABLE samples (n INTEGER)")
    return servlet


def get_states(servlet, status_key):
    return {row["name"]: row["state"] for row in call_api(servlet, "GET", "/v1/status").json[status_key]}


def advance_clock(servlet, seconds):
    servlet.run_jobs("expiry")
    servlet.clock.advance(seconds)
    servlet.run_jobs("expiry")


def publish_periodically(servlet, request_count, protocol="line protocol"):
    for _ in range(request_count):
        assert call_api(servlet, "POST", *PUBLISH_REQUESTS[protocol]).status in (200, 204)
        advance_clock(servlet, 500)


@pytest.mark.parametrize("protocol", PUBLISH_REQUESTS)
def test_token_that_publishes_occasionally_is_closed_and_not_expired(servlet, protocol):
    for _ in range(4):  # Together these span more than an hour.
        publish_periodically(servlet, 2, protocol)
        assert get_states(servlet, "producers") == {"token:admin": "live"}
        advance_clock(servlet, 600)
        assert get_states(servlet, "producers") == {"token:admin": "closed"}
    assert b'rgma_producers{state="expired"} 0.0' in call_api(servlet, "GET", "/metrics").body
    assert list(servlet.connect().history("SELECT name FROM RgmaProducers WHERE state = 'expired'")) == []


def test_token_that_published_for_an_hour_expires_across_restarts_until_closed(servlet):
    publish_periodically(servlet, 5)
    servlet.restart()
    publish_periodically(servlet, 4)
    advance_clock(servlet, 600)
    assert get_states(servlet, "producers") == {"token:admin": "expired"}
    servlet.restart()
    publish_periodically(servlet, 1)
    advance_clock(servlet, 600)
    assert get_states(servlet, "producers") == {"token:admin": "expired"}

    servlet.connect().producer(name="token:admin").close()
    servlet.run_jobs("expiry")
    publish_periodically(servlet, 1)
    advance_clock(servlet, 600)
    assert get_states(servlet, "producers") == {"token:admin": "closed"}


def test_token_producer_that_an_earlier_release_expired_is_closed(servlet):
    publish_periodically(servlet, 1)
    tracker = servlet.servlet.ingest.producer_service._tracker
    (producer,) = tracker.producers.values()
    tracker.save(replace(producer, state="expired", active_since=None))
    servlet.restart()
    servlet.run_jobs("expiry")
    assert get_states(servlet, "producers") == {"token:admin": "closed"}


def test_query_stream_consumer_is_removed_after_servlet_is_killed(start_process):
    servlet = start_process()
    grid = servlet.connect()
    grid.execute("CREATE TABLE samples (n INTEGER)")
    request = json.dumps({"type": "continuous", "sql": "SELECT * FROM samples"})
    with (
        grid.continuous("SELECT * FROM samples") as library_consumer,
        closing(HTTPConnection("127.0.0.1", servlet.port, timeout=30)) as connection,
    ):
        connection.request("POST", "/v1/query", request, {"Authorization": f"Bearer {servlet.token}"})
        stream_id = json.loads(connection.getresponse().readline())["id"]

        def get_consumer_ids():
            return {row["id"] for row in call_api(servlet, "GET", "/v1/status").json["consumers"]}

        (library_id,) = get_consumer_ids() - {stream_id}
        servlet.restart()
        wait_until(lambda: get_consumer_ids() == {library_id}, timeout=15)
        grid.execute("INSERT INTO samples VALUES (1)")
        assert library_consumer.pop(timeout=30)[0].n == 1
