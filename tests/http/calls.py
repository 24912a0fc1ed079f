"""Sends HTTP requests to a servlet without the client library."""

import json
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple

from rgma_servlet.http.builder import build_peer_blueprints


class HttpResponse(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def frames(self):
        return [json.loads(line) for line in self.body.splitlines()]

    @property
    def rows(self):
        return [row for frame in self.frames for row in frame["rows"]]

    @property
    def error(self):
        return self.json["error"]


def call_api(servlet, method, target, content=None, **headers):
    """Send one request with the admin token. Lists and dicts are encoded as JSON. Headers set to None are omitted."""
    headers = {"Authorization": f"Bearer {servlet.token}"} | headers
    headers = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
    body = json.dumps(content).encode() if isinstance(content, list | dict) else content
    with closing(HTTPConnection("127.0.0.1", servlet.port, timeout=30)) as connection:
        connection.request(method, target, body, headers)
        response = connection.getresponse()
        return HttpResponse(response.status, response.headers, response.read())


def list_peer_routes(servlet):
    return [route for blueprint in build_peer_blueprints(servlet) for route in blueprint.routes_by_endpoint.values()]
