"""Golden tests: the literal keys, field order and bytes of what today's code stores.

A failure means that a format has changed. Give the format a new version, keep reading the old one, and update the test.
"""

import base64
import hashlib
import json
import re
import struct
import subprocess
import sys
from unittest.mock import ANY

import msgpack
import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_digest, xxh3_128_hexdigest

from rgma_servlet.store.relations import Segment
from tests.formats import write_fixture
from tests.formats.archives import extract_archive
from tests.formats.decoders import (
    decode_msgpack,
    decode_sealed,
    query_sqlite,
    read_backup,
    read_log,
    split_table_record,
)
from tests.maintenance.commands import run_command

MIN_TIMESTAMP = -62_135_596_800_000_000
# Of the tuple that the DELETE removed.
DELETED_TIMESTAMP = 1_767_265_211_000_000
DELETE_CONDITION = """("host" = 'deleted')"""
ADMIN = {"owner": "admin", "groups": [], "roles": ["admin"]}
FIELD_IDS = {"RgmaTimestamp": 1, "RgmaInsertTime": 2, "RgmaHolder": 3, "RgmaEpoch": 4, "RgmaRecord": 5, "RgmaRow": 6}


class StoredGrid:
    """The files that `write_fixture` leaves."""

    def __init__(self, directory):
        self.directory, self.data_directory = directory, directory / "RAL"
        self.catalog_path = self.data_directory / "catalog.sqlite"
        self.client_state = json.loads((directory / "client.json").read_text())
        self.site_id, self.remote_site_id = (self.find_entry("site", name)[0] for name in ("RAL", "CERN"))

    def find_entry(self, kind, name):
        """Return the id and content of a catalog entry."""
        sql = "SELECT id, content FROM entries WHERE kind = ? AND content ->> 'name' = ?"
        ((entry_id, content),) = query_sqlite(self.catalog_path, sql, kind, name)
        return entry_id, json.loads(content)

    def get_table(self, name):
        return self.find_entry("table", name)[1]

    def get_table_id(self, name):
        return int(self.find_entry("table", name)[0])

    def get_log_directory(self, table_name, site_name="RAL"):
        return self.directory / site_name / "logs" / str(self.get_table_id(table_name))

    def read_records(self, table_name):
        return list(map(split_table_record, read_log(self.get_log_directory(table_name))))

    def read_lineage(self, table_name, site_name="RAL"):
        """Return the id of a table's log, and that of its only epoch."""
        return list(
            struct.unpack_from("<QQ", (self.get_log_directory(table_name, site_name) / "epochs").read_bytes(), 12)
        )

    def find_instance(self, type_tag, site_name="RAL", **expected_fields):
        """Return the last journaled state of the instance that has `expected_fields`."""
        commands = map(decode_msgpack, read_log(self.directory / site_name / "journal"))
        saved = [fields for command in commands for tag, fields in command[3] if tag == type_tag]
        return [fields for fields in saved if fields == fields | expected_fields][-1]

    def query_manifest(self, sql, *params):
        return query_sqlite(self.data_directory / "store/manifest.sqlite", sql, *params)

    def read_progress(self, table_name):
        sql = "SELECT progress FROM store_tables WHERE id = ?"
        return json.loads(self.query_manifest(sql, self.get_table_id(table_name))[0][0])

    def read_state(self, republisher_id):
        sql = "SELECT republisher_state FROM store_tables WHERE id = ?"
        return decode_msgpack(self.query_manifest(sql, republisher_id)[0][0])

    def read_field_ids(self, table_id, kind):
        """Return the Parquet field id of each column that a segment of the relation has."""
        names = self.query_manifest("SELECT name FROM store_segments WHERE table_id = ? AND kind = ?", table_id, kind)
        schemas = [pq.read_schema(self.data_directory / "store/segments" / name) for (name,) in names]
        return {field.name: int(field.metadata[b"PARQUET:field_id"]) for schema in schemas for field in schema}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    subprocess.run([sys.executable, write_fixture.__file__, directory / "grid.tar.xz"], check=True)
    return StoredGrid(extract_archive(directory / "grid.tar.xz", directory))


def list_sqlite_columns(path):
    sql = "SELECT t.name, group_concat(c.name, ' ') FROM sqlite_master t, pragma_table_info(t.name) c GROUP BY 1"
    return dict(query_sqlite(path, sql))


def hash_text(text):
    return hashlib.sha256(text.encode()).digest()


def test_journal_command(stored):
    commands = list(map(decode_msgpack, read_log(stored.data_directory / "journal")))
    version, uptime, is_snapshot, saved, removed, heartbeats = next(command for command in commands if command[3])
    ((type_tag, fields),) = saved
    assert (version, is_snapshot, type_tag, removed) == (1, False, "Producer", [])
    assert 0 < heartbeats[fields["id"]] <= uptime


def test_journal_snapshot_and_removal(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect()
    grid.execute("CREATE TABLE t (n INTEGER)")
    grid.continuous("FROM t", name="reader").close()
    servlet.clock.advance(601)
    servlet.run_jobs("journal")
    grid.drop_consumer("reader")

    snapshot, removal = map(decode_msgpack, read_log(servlet.data / "journal"))
    consumer_id = snapshot[3][0][1]["id"]
    assert snapshot == [1, ANY, True, [["Consumer", ANY]], [], {consumer_id: ANY}]
    assert removal == [1, ANY, False, [], [["Consumer", consumer_id]], ANY]


def test_journaled_producer_and_its_id(stored):
    producer = stored.find_instance("Producer", id=stored.client_state["producer_id"])
    assert producer == {
        "id": hash_text(f"['Producer', 'admin', '{producer['seed']}']").hex()[:16],
        "owner": "admin",
        "seed": f"{producer['seed'][:16]}@{stored.site_id}",
        "name": None,
        "kind": "full",
        "termination_interval": 86400,
        "auto_timestamp": False,
        "tuple_checking": False,
        "store": None,
        "state": "disconnected",
        "declarations": {stored.get_table_id("cleaned"): [None, 7 * 86400, None, None]},
        "active_since": None,
    }
    declarations = stored.find_instance("Producer", name="full")["declarations"]
    assert declarations == {stored.get_table_id("kinds"): ["host = 'full'", None, None, None]}


def test_journaled_consumer_and_its_id(stored):
    consumer = stored.find_instance("Consumer", name="billing")
    seed = f"['{stored.site_id}', '{consumer['holder']}', 'billing']"
    assert consumer == ADMIN | {
        "id": hash_text(f"""['Consumer', 'admin', "{seed}"]""").hex()[:16],
        "name": "billing",
        "holder": ANY,
        "table_id": stored.get_table_id("usage"),
        "source": "usage",
        "width": 2,
        "sql": 'SELECT * FROM "usage"',
        "termination_interval": 86400,
        "max_lag": None,
        "cursor": consumer["quiet_from"],
        "quiet_from": ANY,
        "state": "disconnected",
        "others": {stored.remote_site_id: [*stored.read_lineage("usage", "CERN"), 1, 0]},
        "is_relayed": False,
    }
    assert stored.find_instance("Consumer", "CERN", name="RAL/billing")["is_relayed"] is True


def test_journaled_cleanup_rule(stored):
    assert stored.find_instance("CleanupRule") == ADMIN | {
        "producer_id": stored.client_state["producer_id"],
        "table_id": stored.get_table_id("cleaned"),
        "predicate": "v < 0",
        "interval": 3600,
        "since": ANY,
    }


def test_cursors(stored):
    positions = {
        stored.site_id: [*stored.read_lineage("usage"), 1, 0],
        stored.remote_site_id: [*stored.read_lineage("usage", "CERN"), 1, 0],
    }
    assert decode_sealed("cursor", stored.client_state["cursor"]) == [positions, None, False]

    positions, (result_id, next_row), changes_only = decode_sealed(
        "cursor", stored.find_instance("Consumer", name="snapshot")["cursor"]
    )
    assert (positions, next_row, changes_only) == ({stored.site_id: [*stored.read_lineage("numbers"), 1, 0]}, 1, True)
    assert (stored.data_directory / "answers" / f"{result_id}.arrow").exists()


def test_producer_handle(stored):
    producer_id, definition = decode_sealed("handle", stored.client_state["handle"])
    declaration = {"predicate": None, "history_retention": 7 * 86400, "latest_retention": None, "store": None}
    assert producer_id == stored.client_state["producer_id"]
    assert definition == {
        "seed": ANY,
        "name": None,
        "termination_interval": 86400,
        "kind": "full",
        "auto_timestamp": False,
        "tuple_checking": False,
        "store": None,
        "declarations": {"cleaned": declaration | {"mark": "{}/{}".format(*stored.read_lineage("cleaned"))}},
    }


def test_catalog_database(stored):
    assert list_sqlite_columns(stored.catalog_path) == {
        "alembic_version": "version_num",
        "servlet": "id grid version is_copy",
        "entries": "kind id content version written",
        "versions": "version",
        "statements": "key digest time",
        "heartbeats": "site time producers",
    }
    assert query_sqlite(stored.catalog_path, "SELECT * FROM alembic_version") == [("2",)]
    digests = dict(query_sqlite(stored.catalog_path, "SELECT key, digest FROM statements"))
    assert digests["['admin', 'create-keyed']"] == xxh3_128_hexdigest(b"CREATE TABLE keyed (n INTEGER)")
    assert query_sqlite(stored.catalog_path, "SELECT kind FROM entries WHERE content IS NULL") == [("table",)]


def test_table_entry(stored):
    assert stored.get_table("altered") == {
        "name": "altered",
        "columns": [
            {"name": "host", "type": "VARCHAR", "length": 8, "required": True},
            {"name": "v", "type": "DOUBLE", "length": None, "required": True},
            {"name": "rack", "type": "TEXT", "length": None, "required": False},
        ],
        "key": ["host"],
        "first_width": 2,
        "history_retention": 30 * 86400,
        "latest_retention": 2 * 86400,
        "merge_fields": False,
        "id": stored.get_table_id("altered"),
        "owner": "admin",
        "grants": [],
        "views": [],
        "made_by": None,
        "followers": [],
        "rule": None,
        "agent_keys": [],
    }


def test_grants_and_views_in_a_table_entry(stored):
    def build_grant(*values):
        return dict(zip(("privilege", "sort", "grantee", "predicate", "allows_overwrite"), values, strict=True))

    table = stored.get_table("jobs")
    assert table["grants"] == [
        build_grant("SELECT", "USER", "alice", "owner = current_user", False),
        build_grant("INSERT", "GROUP", "RAL", "member_of(site)", False),
        build_grant("DELETE", "USER", "alice", "site = 'RAL'", False),
        build_grant("INSERT", "USER", "bob", "owner = current_user", True),
    ]
    grants = [build_grant("SELECT", "PUBLIC", "", "id <> '1'", False)]
    assert table["views"] == [
        {"name": "ral_jobs", "columns": ["site", "id"], "predicate": "site = 'RAL'", "grants": grants}
    ]


def test_agent_keys_in_a_table_entry(stored):
    assert stored.get_table("disk")["merge_fields"] is True
    assert stored.get_table("prometheus")["agent_keys"] == [
        {"role": role, "name": name, "column": name, "is_exclusive": True}
        for role, name in [("measurement", "metric"), ("field", "value"), ("field", "stale"), ("tag", "job")]
    ]


def test_republishers_in_table_entries(stored):
    assert stored.get_table("load")["followers"][0] == ADMIN | {
        "id": ANY,
        "sort": "archiver",
        "name": "high_history",
        "sql": 'SELECT * FROM "load" WHERE "v" > 2',
        "options": {
            "kind": "history",
            "query": "continuous",
            "interval": None,
            "store": None,
            "retention": 30 * 86400,
            "cleanup": "v > 99",
            "cleanup_interval": 60,
            "condition": '"v" > 2',
        },
        "source": "load",
        "source_id": stored.get_table_id("load"),
        "start": 0,
        "site": stored.site_id,
        "created": ANY,
        "paused": False,
    }
    rollup_table, watch_table = stored.get_table("hourly"), stored.get_table("alarms")
    (rollup,), (watch,) = rollup_table["followers"], watch_table["followers"]
    assert (rollup_table["made_by"], rollup["sort"]) == ("rollup", "rollup")
    assert rollup["options"] == {
        "period": 3600,
        "max_elements": None,
        "idle_flush": 1,
        "history_retention": None,
        "store": None,
        "functions": {"total": [1, "sum"], "mean": [2, "avg"]},
        "condition": None,
    }
    state_columns = [column["name"] for column in rollup_table["columns"][3:]]
    assert state_columns == ["RgmaCount", "RgmaState1s", "RgmaState2c", "RgmaState2s"]
    assert (watch_table["made_by"], watch["sort"]) == ("watch", "watch")
    assert watch["options"] == {"hold": 0, "stale_after": None, "condition": '"v" > 4'}


def test_token_and_its_entry(stored):
    token_id, entry = stored.find_entry("token", "alice")
    encoded_parts = stored.client_state["tokens"]["alice"].split(".")[:2]
    header, claims = (json.loads(base64.urlsafe_b64decode(f"{part}==")) for part in encoded_parts)
    issuer, memberships = f"rgma:{stored.site_id}", {"groups": ["RAL"], "roles": ["creator"]}
    assert header == {"alg": "EdDSA", "kid": issuer, "typ": "JWT"}
    assert claims == memberships | {
        "iss": issuer,
        "aud": "rgma",
        "sub": "alice",
        "jti": token_id,
        "iat": ANY,
        "exp": ANY,
    }
    assert entry == memberships | {
        "id": token_id,
        "issuer": stored.site_id,
        "name": "alice",
        "created": claims["iat"] * 10**6,
        "expires": claims["exp"] * 10**6,
        "revoked": None,
    }


def test_site_and_coverage_entries(stored):
    assert stored.find_entry("site", "CERN")[1] == {
        "id": stored.remote_site_id,
        "name": "CERN",
        "url": ANY,
        "key": {"x": ANY, "kty": "OKP", "crv": "Ed25519"},
        "token": stored.find_entry("token", "sites")[0],
        "retired": False,
    }
    sql = "SELECT content FROM entries WHERE kind = 'coverage' AND id = ?"
    ((content,),) = query_sqlite(stored.catalog_path, sql, f"{stored.get_table_id('usage')}/{stored.site_id}")
    assert json.loads(content) == [[stored.read_lineage("usage")[1], 0, {}]]
    ((content,),) = query_sqlite(stored.catalog_path, sql, f"{stored.get_table_id('kinds')}/{stored.site_id}")
    assert json.loads(content)[0] == [stored.read_lineage("kinds")[1], 0, {"host": [[[1, "full", 0], [1, "full", 0]]]}]


def test_epochs_file(stored):
    data = (stored.get_log_directory("usage") / "epochs").read_bytes()
    assert struct.unpack("<8sIQQQQ", data) == (b"RGMA-EPO", 1, ANY, ANY, 0, xxh3_64_intdigest(data[:-8]))


def test_vector_cleanup_and_delete_records(stored):
    producer_id = int(stored.client_state["producer_id"], 16)
    _first, second, third, cleanup, delete = (header for header, _body in stored.read_records("cleaned"))
    vector_fields = [producer_id, 1, 2, True, True, 7 * 86400 * 10**6, None, [ANY, 2, ANY], None, None, 0, True, []]
    assert third == [2, 0, ANY, second[2], [*vector_fields, 0, None, False, False]]
    assert cleanup == [2, 1, ANY, third[2], [[producer_id], '("v" < 0)', None, None, None]]
    delete_fields = [None, DELETE_CONDITION, [ANY, 0, ANY], DELETED_TIMESTAMP, DELETED_TIMESTAMP + 1]
    assert delete == [2, 1, ANY, cleanup[2], delete_fields]
    storage_flags = [header[4][3:5] for header, _body in stored.read_records("kinds")]
    assert storage_flags == [[True, True], [True, False], [False, True], [False, False], [False, False]]


def test_small_vector_body_is_msgpack_rows(stored):
    _header, body = stored.read_records("cleaned")[0]
    assert decode_msgpack(body) == [["negative", -1.0, DELETED_TIMESTAMP - 1_000_000]]


def test_large_vector_body_is_an_arrow_batch_without_schema(start_embedded):
    servlet = start_embedded()
    with servlet.connect().producer() as producer:
        producer.declare_table("t", create="CREATE TABLE t (n INTEGER)")
        producer.insert("t", [{"n": number, "RgmaTimestamp": number} for number in range(33)])
    table_id = servlet.servlet.tables.schema.find_by_name("t")[0].table.id
    ((header, body),) = map(split_table_record, read_log(servlet.data / "logs" / str(table_id)))
    schema = pa.schema({"n": pa.int64(), "RgmaTimestamp": pa.timestamp("us", "UTC")})
    batch = pa.ipc.read_record_batch(pa.py_buffer(body), schema)
    assert header[4][-6:] == [False, [], 0, None, False, False]
    assert (batch["n"].to_pylist(), batch["RgmaTimestamp"][32].value) == (list(range(33)), 32_000_000)


def test_deduplication_index(stored):
    path = stored.data_directory / "receipts.sqlite"
    assert query_sqlite(path, "PRAGMA user_version") == [(1,)]
    assert list_sqlite_columns(path) == {
        "runs": "table_id series first last last_digest time first_record last_record",
        "positions": "table_id next_record",
    }
    series, digest = hash_text("['admin', 'token:admin', 'row-1']")[:16], xxh3_128_digest(b'[{"n": 1}]')
    table_id = stored.get_table_id("keyed")
    rows = query_sqlite(path, "SELECT * FROM runs WHERE table_id = ?", table_id)
    assert rows == [(table_id, series, 0, 0, digest, ANY, 0, 0)]
    ((header, _body),) = stored.read_records("keyed")
    assert header[4][7] == [series, 0, digest]


def test_manifest_tables(stored):
    assert list_sqlite_columns(stored.data_directory / "store/manifest.sqlite") == {
        "store_format": "version",
        "store_tables": "id progress republisher_state segment_count checksum",
        "store_segments": "name table_id kind ordinal entry checksum",
    }
    assert stored.query_manifest("SELECT version FROM store_format") == [(2,)]
    for *values, checksum in (
        row for name in ("tables", "segments") for row in stored.query_manifest(f"SELECT * FROM store_{name}")
    ):
        assert checksum == xxh3_64_hexdigest(msgpack.packb(values))


def test_segment_entry(stored):
    sql = "SELECT name, entry FROM store_segments WHERE table_id = ? AND kind = 'history' AND ordinal = 0"
    ((name, entry),) = stored.query_manifest(sql, table_id := stored.get_table_id("disk"))
    content = (stored.data_directory / "store/segments" / name).read_bytes()
    assert re.fullmatch(rf"{table_id}-history-[0-9a-f]{{16}}\.parquet", name)
    assert json.loads(entry) == {
        "name": name,
        "size": len(content),
        "checksum": xxh3_64_hexdigest(content),
        "row_count": pq.read_metadata(pa.py_buffer(content)).num_rows,
        "decoded_size": ANY,
        "column_names": ["series", "host", "used", "inodes", "mount", *FIELD_IDS],
        "bounds": {"min_time": ANY, "max_time": ANY, "key_range": ["disk,host=wn1", "disk,host=wn1"]},
        "is_sorted": False,
        "max_record": 1,
    }


def test_optional_fields_of_a_segment_entry():
    assert [field.encode_name for field in msgspec.structs.fields(Segment) if not field.required] == [
        *("min_expiry_time", "min_removal_time", "summary_range"),
        *("delete_conditions", "purge_times", "removed_count", "erasure_count"),
    ]


def test_segment_columns(stored):
    altered_id, cleaned_id = stored.get_table_id("altered"), stored.get_table_id("cleaned")
    assert stored.read_field_ids(altered_id, "history") == {"host": 101, "v": 102, "rack": 103} | FIELD_IDS
    assert stored.read_field_ids(cleaned_id, "history")["RgmaExpires"] == 7
    assert stored.read_field_ids(cleaned_id, "latest")["RgmaRemoved"] == 8
    watch_ids = stored.read_field_ids(stored.get_table("alarms")["followers"][0]["id"], "latest")
    assert watch_ids == {"RgmaSince": 101, "RgmaStatus": 102, "host": 103, "v": 104} | FIELD_IDS


def test_store_progress(stored):
    deletion = [4, DELETE_CONDITION, DELETED_TIMESTAMP, DELETED_TIMESTAMP + 1]
    assert stored.read_progress("cleaned") == [5, None, DELETED_TIMESTAMP + 1_000_001, False, [deletion], [], {}]
    assert stored.read_progress("numbers") == [1, 1, MIN_TIMESTAMP, True, [], [], {}]


def test_archiver_state(stored):
    assert stored.read_state(stored.get_table("load")["followers"][0]["id"]) == {
        "next": 3,
        "copied": 0,
        "copy_time": ANY,
        "cleanup_time": ANY,
        "copied_elsewhere": {},
        "trimmed_until": None,
        "start_bound": MIN_TIMESTAMP,
        "sites": {},
        "pending_sites": [],
        "epoch": stored.read_lineage("load")[1],
    }


def test_rollup_state(stored):
    rollup_id = stored.get_table("hourly")["followers"][0]["id"]
    (*_, fields), _body = stored.read_records("hourly")[-1]
    state = {
        "next": 3,
        "serial": ANY,
        "dirty": [],
        "sites": {},
        "deferred": [],
        "deleted_counts": [],
        "dropped_tuples": 0,
    }
    assert (fields[0], fields[9]) == (rollup_id, state)
    assert stored.read_state(rollup_id).keys() == state.keys()


def test_watch_state(stored):
    watch_id = stored.get_table("alarms")["followers"][0]["id"]
    (((*_, fields), _body),) = stored.read_records("alarms")
    assert (fields[0], fields[9]) == (watch_id, {"serial": ANY})
    assert stored.read_state(watch_id) == {
        "next": 3,
        "serial": ANY,
        "started": True,
        "events": ANY,
        "time": ANY,
        "sites": {},
        "pending_sites": [],
    }


def test_result_files(stored):
    path = stored.data_directory / "answers" / f"{stored.client_state['result_id']}.json"
    marks = {"numbers": f"[{stored.get_table_id('numbers')}, None, None]"}
    metadata = json.loads(path.read_text())
    assert metadata == {"version": 1, "owner": "admin", "marks": marks, "starts": [0, 32_768, 40_000]}
    assert pa.ipc.open_file(path.with_suffix(".arrow")).read_all().shape == (40_000, 1)


def test_submission_files(stored):
    directory = stored.data_directory / "submissions"
    contents = [json.loads(path.read_text()) for path in directory.glob("*.json")]
    submissions = {fields["name"]: fields for version, fields in contents if version == 1}
    assert submissions["done"] == ADMIN | {
        "id": ANY,
        "name": "done",
        "mapping": "rteval",
        "size": len(write_fixture.REPORT),
        "submitted": ANY,
        "state": "done",
        "reason": None,
        "rows": {"cyclic_statistics": 0, "cyclic_histogram": 0, "hwlatdetect_summary": 1, "hwlatdetect_samples": 1},
    }
    assert submissions["failed"]["state"] == "failed"
    assert (directory / f"{submissions['failed']['id']}.report").read_bytes() == b"<rteval>"


def test_backup(stored):
    header, files = read_backup(stored.directory / "RAL.rgma")
    assert json.loads(header) == {"began": ANY}
    assert {name.split("/")[0] for name in files} - {"probe"} == {
        *("admin.token", "signing.key", "catalog.sqlite", "receipts.sqlite"),
        *("journal", "logs", "store", "submissions"),
    }
    store_names = {re.sub(r"[^/]+\.parquet", "*", name) for name in files if name.startswith("store")}
    assert store_names == {"store/manifest.sqlite", "store/segments/*"}


def test_restore_state(stored, tmp_path):
    run_command("restore", stored.directory / "RAL.rgma", "--data", tmp_path / "data")
    state = json.loads((tmp_path / "data" / "unconfirmed.json").read_text())
    assert state == {"backup_time": ANY, "catalog_version": ANY, "sites_confirmed": False}


def test_spool(stored):
    directory = stored.directory / "spool"
    definition = {
        "kind": "full",
        "name": "spooler",
        "termination_interval": "1d",
        "auto_timestamp": True,
        "tuple_checking": True,
        "store": None,
        "replace": False,
    }
    unset_keys = ("create", "cleanup", "cleanup_interval", "history_retention", "latest_retention", "store")
    declaration = {"predicate": "n < 100"} | dict.fromkeys(unset_keys)
    assert list(map(decode_msgpack, read_log(directory / "log"))) == [
        [0, ANY, definition],
        [1, "spooled", declaration],
        [2, "spooled", None, ANY, [[1], [100]]],
        [2, "spooled", None, ANY, [[2], [200]]],
        [3, "spooled", "application/vnd.apache.arrow.stream", ANY, ANY, None],
        [3, None, "application/msgpack", ANY, b"\x81\xaastatements\x91\xbeINSERT INTO spooled VALUES (4)", "fourth"],
    ]
    dead_letters = (directory / "refused.jsonl").read_bytes()
    assert json.loads(dead_letters) == {
        "table": "spooled",
        "code": "outside_predicate",
        "reason": ANY,
        "values": [100],
        "columns": None,
    }
    version, state = decode_sealed("spool_state", (directory / "state").read_text())
    assert version == 2
    assert state == {
        "series": ANY,
        "sent": 3,
        "sending": ANY,
        "numbers": {"spooled": ANY},
        "producer": [ANY, definition],
        "declarations": {"spooled": declaration},
        "refused_size": len(dead_letters),
        "split_vectors": [],
    }


def test_harvest_state(stored):
    path = stored.directory / "harvest.sqlite"
    assert query_sqlite(path, "PRAGMA user_version") == [(1,)]
    assert list_sqlite_columns(path) == {"harvest": "subject floor next_floor key vector", "seen": "first last marks"}
    subject = f"['{stored.site_id}', {stored.get_table_id('harvested')}, 'sqlite:///source.sqlite', 'log']"
    assert query_sqlite(path, "SELECT * FROM harvest") == [
        (xxh3_64_hexdigest(subject.encode()), -9996, -9996, None, None)
    ]
    record_hashes = bytes.fromhex("df3ce784d856334d65cd25028f98f1585fcddc9c0829c4457324dc1e7e9474f0")
    assert query_sqlite(path, "SELECT * FROM seen") == [(-9999, 4, record_hashes)]
