"""Publishers of small requests over plain HTTP, most of which write each tuple to both `load` and `mirror`."""

import http.client
import itertools
import json
import secrets
import time
from contextlib import closing
from urllib.parse import urlsplit

_TIMEOUT_SECONDS = 60
# Shorter than a takeover plus the traffic's timeout, because a paused servlet never responds.
_RESPONSE_TIMEOUT_SECONDS = 5


class HttpPublisher:
    """Sends rows of (host, v, timestamp in seconds), and resends each request unchanged until it is acknowledged."""

    def __init__(self, urls, token, close_event):
        self._urls, self._token, self._close_event = itertools.cycle(urls), token, close_event
        self._url = next(self._urls)

    def send_lines(self, rows):
        """Write as an agent does: the timestamps make a repeated body a retry."""
        lines = (
            f"{table},host={host} v={v} {seconds:.0f}" for host, v, seconds in rows for table in ("load", "mirror")
        )
        self._post_until_acknowledged("/write?precision=s", "\n".join(lines), {})

    def send_json(self, rows):
        """Insert into `load` only."""
        objects = [{"host": host, "v": v, "RgmaTimestamp": _format_time(seconds)} for host, v, seconds in rows]
        headers = {"Content-Type": "application/json", "Idempotency-Key": secrets.token_hex(8)}
        self._post_until_acknowledged("/v1/tables/load/tuples", json.dumps(objects), headers)

    def _post_until_acknowledged(self, path, body, headers):
        deadline, headers = time.monotonic() + _TIMEOUT_SECONDS, headers | {"Authorization": f"Bearer {self._token}"}
        while not self._close_event.is_set():
            connection = http.client.HTTPConnection(urlsplit(self._url).netloc, timeout=_RESPONSE_TIMEOUT_SECONDS)
            try:
                with closing(connection):
                    connection.request("POST", path, body, headers)
                    response = connection.getresponse()
                    outcome = response.status, response.read()
            except (OSError, http.client.HTTPException) as error:
                outcome = error
            else:
                if response.status < 300:
                    return
                assert response.status == 503, outcome
            assert time.monotonic() < deadline, outcome
            self._url = next(self._urls)
            self._close_event.wait(0.03)


def send_statements(producer, rows):
    """Insert `rows` into both tables with one request of the library, which retries it."""
    producer.insert_sql(
        f"INSERT INTO {table} (host, v, RgmaTimestamp) VALUES ('{host}', {v}, '{_format_time(seconds)}')"
        for host, v, seconds in rows
        for table in ("load", "mirror")
    )


def _format_time(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
