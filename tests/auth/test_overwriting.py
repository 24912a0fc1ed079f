"""A producer cannot overwrite a latest tuple that its INSERT rule would not allow it to insert."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.harness.load import expect_error, expect_temporary_error
from tests.http.calls import call_api
from tests.ingest.test_prometheus import encode_series, send_write_request

AGENT_TABLE = "(series TEXT PRIMARY KEY, site TEXT) WITH (merge_fields = true)"


def write_lines(servlet, lines, token=None):
    return call_api(servlet, "POST", "/write", lines.encode(), Authorization=f"Token {token or servlet.token}").status


def get_privileges(grid, table):
    return [row.privilege for row in grid.execute("SHOW GRANTS") if row.name == table]


@pytest.mark.parametrize("privilege", ["INSERT", "ALL", "SELECT, INSERT"])
@pytest.mark.parametrize(
    ("rule", "column"),
    [
        ("member_of(site)", "site"),
        ("id LIKE 'c%' OR OWNER = current_user", "owner"),
        ("RgmaTimestamp > '2026-01-01'", "RgmaTimestamp"),
    ],
)
def test_insert_rule_on_non_key_column_is_rejected(grid, jobs_table, privilege, rule, column):
    with expect_error("bad_definition", f"uses {column}, .*primary key \\(id\\).*WITH OVERWRITE"):
        grid.execute(f"GRANT {privilege} ON {jobs_table} TO GROUP sites WHERE {rule}")
    assert get_privileges(grid, jobs_table) == []


@pytest.mark.parametrize("key", [", PRIMARY KEY (site, id)", ""])
def test_a_rule_on_key_columns_or_on_a_table_without_a_key_is_accepted(grid, create_table, connect_as, key):
    table = create_table(f"site TEXT, id TEXT{key}")
    grid.execute(f"GRANT INSERT ON {table} TO GROUP sites WHERE member_of(site)")
    for site in ("RAL", "CERN"):
        connect_as(site, groups=["sites", site]).execute(f"INSERT INTO {table} VALUES (?, '1')", [site])
    query = grid.latest if key else grid.history
    assert sorted(query(f"SELECT site FROM {table}")) == [("CERN",), ("RAL",)]


def test_with_overwrite_allows_rule_on_non_key_column(grid, jobs_table, connect_as):
    grid.execute(f"GRANT ALL ON {jobs_table} TO GROUP sites WITH OVERWRITE WHERE member_of(site)")
    assert get_privileges(grid, jobs_table) == ["SELECT", "INSERT WITH OVERWRITE"]
    cern = connect_as("cern", groups=["sites", "CERN"])
    cern.execute(f"INSERT INTO {jobs_table} (id, site) VALUES ('1', 'CERN')")
    assert list(grid.latest(f"SELECT site FROM {jobs_table} WHERE id = '1'")) == [("CERN",)]
    with expect_error("forbidden"):
        cern.execute(f"INSERT INTO {jobs_table} (id, site) VALUES ('1', 'RAL')")
    with expect_error("bad_sql", "WITH OVERWRITE applies only to INSERT"):
        grid.execute(f"GRANT SELECT ON {jobs_table} TO bob WITH OVERWRITE WHERE site = 'RAL'")
    with expect_error("bad_sql", "WITH OVERWRITE must come before WHERE"):
        grid.execute(f"GRANT INSERT ON {jobs_table} TO bob WHERE site = 'RAL' with overwrite")


def test_a_stored_grant_lacking_with_overwrite_is_suspended_until_replaced(start_embedded, caplog):
    servlet = start_embedded()
    admin = servlet.connect()
    admin.execute("CREATE TABLE job (id TEXT PRIMARY KEY, site TEXT)")
    admin.execute("INSERT INTO job VALUES ('1', 'RAL')")
    admin.execute("GRANT INSERT ON job TO unrestricted")
    cern, unrestricted = (
        servlet.connect(token=admin.create_token(name, groups=["sites", "CERN"])["token"], retry_for=0)
        for name in ("cern", "unrestricted")
    )
    servlet.stop()
    # The format stored by release 0.1.0.
    stored_grant = {"privilege": "INSERT", "sort": "GROUP", "grantee": "sites", "predicate": "member_of(site)"}
    with closing(sqlite3.connect(servlet.data / "catalog.sqlite")) as catalog, catalog:
        catalog.execute(
            "UPDATE entries SET content = json_insert(content, '$.grants[#]', json(?)) "
            "WHERE content ->> 'name' = 'job'",
            [json.dumps(stored_grant)],
        )
    servlet.start()

    with expect_temporary_error("grant_suspended", "uses site.*WITH OVERWRITE"):
        cern.execute("INSERT INTO job VALUES ('1', 'CERN')")
    assert "GROUP sites on job is suspended" in caplog.text
    assert get_privileges(admin, "job") == ["INSERT", "INSERT (suspended)"]
    assert [problem["type"] for problem in admin.status()["problems"]] == ["grant_suspended"]
    unrestricted.execute("INSERT INTO job VALUES ('2', 'DESY')")
    admin.execute("GRANT INSERT ON job TO GROUP sites WITH OVERWRITE WHERE member_of(site)")
    assert admin.status()["problems"] == []
    cern.execute("INSERT INTO job VALUES ('3', 'CERN')")
    assert sorted(admin.latest("SELECT id, site FROM job")) == [("1", "RAL"), ("2", "DESY"), ("3", "CERN")]


@pytest.mark.parametrize("is_created_first", [False, True])
def test_a_rule_on_a_tag_protects_other_series_on_every_interface(start_embedded, is_created_first):
    servlet = start_embedded()
    admin = servlet.connect()
    token = admin.create_token("cern", groups=["CERN", "a b,c=d"])["token"]
    setup_steps = [
        lambda: write_lines(servlet, "cpu,host=wn1,site=RAL v=1\ncpu,host=wn2 v=2"),
        lambda: admin.execute("GRANT INSERT ON cpu TO cern WHERE member_of(site)"),
    ]
    if is_created_first:
        admin.execute(f"CREATE TABLE cpu {AGENT_TABLE}")
        setup_steps.reverse()
    for step in setup_steps:
        step()

    cern = servlet.connect(token=token)
    insert = "INSERT INTO cpu (series, site, v) VALUES (?, 'CERN', ?)"
    for series_text in ("cpu,host=wn1,site=RAL", "cpu,host=wn2", "cpu,site=CERN2", r"cpu,host=x\,site\=CERN"):
        with expect_error("forbidden", "column site: .*does not match series"):
            cern.execute(insert, [series_text, 9])
    assert write_lines(servlet, 'cpu,host=wn2 site="CERN",v=9', token) == 403
    cern.execute(insert, ["cpu,site=CERN,zone=1", 3])
    assert write_lines(servlet, "cpu,site=CERN v=4\ncpu,site=a\\ b\\,c\\=d,zone=2 v=5", token) == 204
    assert sorted(row.v for row in admin.latest("SELECT v FROM cpu")) == [1, 2, 3, 4, 5]


def test_insert_rule_applies_to_prometheus_labels_and_metric_name(start_embedded):
    servlet = start_embedded()
    admin = servlet.connect()
    token = admin.create_token("agent", groups=["C:\\", "a,b"])["token"]
    assert send_write_request(servlet, encode_series(1, __name__="secret", volume="C:\\", zone="1")).status == 204
    admin.execute("GRANT INSERT ON prometheus TO agent WHERE metric LIKE 'disk%' AND member_of(volume)")
    samples = [encode_series(2, __name__="disk_free", volume=volume, zone="1") for volume in ("C:\\", "a,b")]
    assert send_write_request(servlet, *samples, Authorization=f"Bearer {token}").status == 204
    with expect_error("forbidden", "column metric: .*does not match series"):
        servlet.connect(token=token).execute(
            "INSERT INTO prometheus (series, metric, volume) VALUES (?, 'disk_free', ?)",
            ["secret,volume=C:\\,zone=1", "C:\\"],
        )
    assert sorted(admin.latest("SELECT metric, value FROM prometheus")) == [*[("disk_free", 2)] * 2, ("secret", 1)]


def test_insert_rule_on_agent_field_is_rejected(start_embedded):
    servlet = start_embedded()
    assert write_lines(servlet, 'cpu,host=wn1 state="up",v=1') == 204
    for column, rule in (("state", "state = 'up'"), ("v", "host = 'wn1' AND v < 5")):
        with expect_error("bad_definition", f"uses {column}, "):
            servlet.connect().execute(f"GRANT INSERT ON cpu TO agent WHERE {rule}")
