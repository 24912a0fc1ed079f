"""Golden tests of the messages between servlets."""

import json
from unittest.mock import ANY

import pytest

from rgma.serialization import to_dict
from rgma_servlet.catalog.entries import Entry, Heartbeat, Proposal, StatementKey, Update
from rgma_servlet.grid.rpc_messages import SiteState, SiteStateRequest, TimeRange
from tests.formats.write_fixture import send_request
from tests.harness.load import expect_error
from tests.http.calls import list_peer_routes

_DELETE_KEYS = "sql now params key checked_until time_range"
REQUEST_KEYS = {
    "/registry/updates": "version wait report",
    "/registry/commit": "entries based_on key",
    "/registry/statements": "key",
    "/registry/merge": "grid version entries",
    "/site/state": "table since",
    "/site/archiver": "table archiver",
    "/site/producers": "names",
    "/site/part": (
        "type table ranges archiver producers sql columns condition key_condition window keys cleanups first_frame_only"
    ),
    "/site/place": "sql time first changes_only",
    "/site/consumers": "site ids",
    "/site/lag": "sql place",
    "/site/feed": "follower position is_late reached wait",
    "/site/backfill": "follower start_record end_record",
    "/site/check-delete": _DELETE_KEYS,
    "/site/delete": _DELETE_KEYS,
}


def test_request_keys_of_every_route(start_embedded):
    routes = [route for route in list_peer_routes(start_embedded().servlet) if route.request_type]
    request_types = {route.rule.removeprefix("/v1"): route.request_type for route in routes}
    assert request_types.keys() == REQUEST_KEYS.keys()
    for path, keys in REQUEST_KEYS.items():
        body = {key: index for index, key in enumerate(keys.split())}
        assert to_dict(request_types[path].parse_body(body)) == body


@pytest.mark.parametrize("body", [[], {}, {"table": None}, {"table": "t", "unknown": 1}])
def test_malformed_request_is_rejected(body):
    with expect_error("bad_request"):
        SiteStateRequest.parse_body(body)


def test_keys_of_named_tuples():
    site_state_keys = ["epochs", "imported", "whole_from", "oldest", "is_latest_whole", "cleanups"]
    assert list(to_dict(SiteState(*range(6)))) == site_state_keys
    assert to_dict(Proposal(entries=[], base_version=1, key=2)) == {"entries": [], "based_on": 1, "key": 2}
    assert to_dict(Update(grid_id="g", version=1, entries=[])) == {"grid": "g", "version": 1, "entries": []}


def test_order_of_fields_that_are_sent_by_position():
    assert TimeRange(epochs=0, since=1, until=2) == (0, 1, 2)
    assert Entry(kind=0, id=1, content=2, version=3, origin_version=4) == (0, 1, 2, 3, 4)
    assert StatementKey(key=0, digest=1) == Heartbeat(site=0, producers=1) == (0, 1)


def test_registry_exchange(start_embedded):
    grid = start_embedded().connect()
    grid_id = grid.status()["grid"]

    def call_registry(action, **body):
        return json.loads(send_request(grid, f"/v1/registry/{action}", body))

    _grid_id, version, _entries = call_registry("updates", version=0)["update"]
    entry = ["coverage", "99/0123456789abcdef", [[1, 0, {}]]]
    assert call_registry("commit", entries=[[*entry, 0, 0]], based_on=version, key=["key", "digest"]) == {"done": True}
    assert call_registry("statements", key=["key", "digest"]) == {"done": True}
    assert call_registry("updates", version=version) == {"update": [grid_id, ANY, [[*entry, ANY, ANY]]]}
    assert call_registry("heartbeats") == {"heard": {grid_id: [ANY, ANY]}}
