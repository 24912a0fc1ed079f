"""Golden tests of the responses under /site/*. CERN sends RAL requests about a table with two tuples.

Servlets of one grid run the same release, so some of these keys and routes are newer than release 0.1.0.
"""

import json
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import ANY

import jwt
import msgpack
import pyarrow as pa
import pytest

import rgma
from tests.formats.decoders import decode_msgpack, query_sqlite
from tests.formats.write_fixture import get_timestamp, insert_row, send_request
from tests.harness.grids import Sites

ALL_TUPLES = [None, None, None]
SYSTEM_COLUMNS = ["RgmaTimestamp", "RgmaInsertTime", "RgmaHolder", "RgmaEpoch", "RgmaRecord", "RgmaRow", "RgmaExpires"]
MIN_MICROS = -62135596800 * 10**6
MSGPACK = "application/msgpack"


def sign_delegation_token(data_directory, issuer_id, audience_id):
    """Return the token with which the site that owns `data_directory` acts for its administrator."""
    issuer = f"rgma:{issuer_id}"
    claims = {"iss": issuer, "aud": f"rgma:{audience_id}", "act": {"sub": issuer}, "exp": int(time.time()) + 3600}
    principal = {"sub": "admin", "groups": [], "roles": ["admin"]}
    signing_key = jwt.Key.load((data_directory / "signing.key").read_text(), "EdDSA")
    return jwt.encode(claims | principal, signing_key, "EdDSA", {"kid": issuer})


def decode_table(arrow_stream):
    return pa.ipc.open_stream(arrow_stream).read_all()


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    with closing(Sites(tmp_path_factory.mktemp("peers"), "RAL", "CERN")) as sites:
        yield sites


@pytest.fixture
def peer(sites):
    """The table `t`, which each site archives. `call(action, **body)` sends RAL a request from CERN."""
    grid, remote_grid = sites.get_connection("RAL"), sites.get_connection("CERN")
    site_ids = {site["name"]: site["id"] for site in grid.sites()}
    grid.execute("CREATE TABLE t (k TEXT PRIMARY KEY, v DOUBLE)")
    remote_grid.archiver("remote", "SELECT * FROM t")
    producer = grid.producer(name="sensor")
    producer.declare_table("t", cleanup="v < 2", cleanup_interval="1h")
    insert_row(producer, "t", 1, k="a", v=1)
    insert_row(producer, "t", 2, k="b", v=2)
    grid.archiver("local", "SELECT * FROM t")
    sql = "SELECT content FROM entries WHERE kind = 'table' AND content ->> 'name' = 't'"
    ((table_entry,),) = query_sqlite(sites["RAL"].data / "catalog.sqlite", sql)
    token = sign_delegation_token(sites["CERN"].data, site_ids["CERN"], site_ids["RAL"])

    def call(action, **body):
        headers = {"Content_Type": MSGPACK, "Accept": MSGPACK}
        return decode_msgpack(send_request(peer_grid, f"/v1/site/{action}", msgpack.packb(body), **headers))

    with rgma.connect(sites["RAL"].url, token=token) as peer_grid, producer:
        archiver_ids = {entry["name"]: entry["id"] for entry in json.loads(table_entry)["followers"]}
        yield SimpleNamespace(call=call, grid=grid, producer=producer, site_ids=site_ids, archiver_ids=archiver_ids)
    grid.execute("DROP TABLE t")


def test_site_state(peer):
    assert peer.call("state", table="t") == {
        "epochs": [ANY],
        "imported": [],
        "whole_from": MIN_MICROS,
        "oldest": MIN_MICROS,
        "is_latest_whole": True,
        "cleanups": 0,
    }


def test_archiver_state(peer, sites):
    sites.get_connection("CERN").execute("INSERT INTO t VALUES ('c', 3)")
    peer.grid.archiver("local").flush()
    state = peer.call("archiver", table="t", archiver=peer.archiver_ids["local"])
    assert state == {
        "sites": {peer.site_ids["CERN"]: {"position": ANY, "epochs": [ANY], "log": [ANY], "whole_from": MIN_MICROS}},
        "oldest": MIN_MICROS,
        "warnings": [],
        "start_bounds": dict.fromkeys(peer.site_ids.values(), ANY),
        "copy_time": ANY,
        "retained_since": MIN_MICROS,
        "trimmed_until": None,
    }


def test_producer_and_consumer_ids(peer):
    assert peer.call("producers", names=["sensor", "unknown"]) == {"ids": {"sensor": [peer.producer.id]}}
    with peer.grid.continuous("SELECT * FROM t") as consumer:
        response = peer.call("consumers", site=peer.site_ids["CERN"], ids=[consumer.id, "unknown"])
        assert response == {"ids": [consumer.id]}


def test_fragment_of_a_select(peer):
    frame = peer.call("part", type="history", table="t", ranges=[ALL_TUPLES], sql="SELECT k FROM t ORDER BY k")
    columns = [{"name": "k", "type": "text"}]
    assert frame == {"columns": columns, "count": 2, "packed": [ANY], "total": 2, "warnings": [], "end": True}
    assert decode_table(frame["packed"][0]).to_pydict() == {"k": ["a", "b"]}


@pytest.mark.parametrize(
    ("query_type", "expected_columns"),
    [("history", ["k", "v", *SYSTEM_COLUMNS]), ("latest", ["k", *SYSTEM_COLUMNS, "v", "RgmaRemoved"])],
)
def test_fragment_of_stored_tuples(peer, query_type, expected_columns):
    frame = peer.call("part", type=query_type, table="t", ranges=[ALL_TUPLES], columns=["k", "v", "RgmaTimestamp"])
    assert [column["name"] for column in frame["columns"]] == expected_columns


def test_start_position_and_lag(peer):
    sql = "SELECT * FROM t"
    (epoch,) = peer.call("state", table="t")["epochs"]
    assert peer.call("place", sql=sql) == {"position": [ANY, epoch, 2, 0]}
    first_position = peer.call("place", sql=sql, first=True)["position"]
    assert peer.call("lag", sql=sql, place=first_position) == {"lag_records": 2, "lag": ANY}


def test_log_shipping(peer):
    archiver_id = peer.archiver_ids["remote"]
    position = peer.call("feed", follower=archiver_id, is_late=True)["position"]
    log_id, epoch, _record, _row = position
    peer.producer.clean("t")
    assert peer.call("feed", follower=archiver_id, position=position, wait=0) == {"end": 3}
    batch = peer.call("feed", follower=archiver_id, position=position)
    removal = [[int(peer.producer.id, 16)], '("v" < 2)', None, None, None]
    assert batch == {
        "runs": [{"tuples": ANY}, {"removal": removal, "time": ANY}],
        "position": [log_id, epoch, 3, 0],
        "end": 3,
        "lag": 0,
        "lost": 0,
        "epochs": [epoch],
        "is_ruled": False,
    }
    assert decode_table(batch["runs"][0]["tuples"]).column_names == ["k", "v", *SYSTEM_COLUMNS, "RgmaRemoved"]


def test_backfill(peer):
    with peer.grid.producer("resilient") as producer:  # A backfill has only the tuples that the store lacks.
        producer.declare_table("t")
        insert_row(producer, "t", 3, k="c", v=3)
    response = peer.call("backfill", follower=peer.archiver_ids["remote"], start_record=0, end_record=3)
    assert response == {"batch": [ANY, 3, None]}
    assert decode_table(response["batch"][0])["k"].to_pylist() == ["c"]


def test_delete(peer):
    request = {"sql": "DELETE FROM t WHERE v = 2", "now": time.time_ns() // 1000}
    (epoch,) = peer.call("state", table="t")["epochs"]
    timestamp_micros = int(get_timestamp(2).timestamp()) * 10**6
    time_range = [epoch, timestamp_micros, timestamp_micros + 1]  # Once for history, and once for latest.
    assert peer.call("check-delete", **request) == {"result": [2, [time_range] * 2]}
    assert peer.call("delete", **request) == {"result": [1, []]}
