"""The column of a tag, label or field is stable, regardless of which keys arrive later."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.grids import Sites
from tests.harness.servlets import EmbeddedServlet
from tests.ingest.test_influxdb import to_dicts, write_lines
from tests.ingest.test_prometheus import encode_series, send_write_request
from tests.maintenance.commands import create_backup, restore_and_restart


def get_rows(grid, table, order="RgmaTimestamp"):
    return to_dicts(grid.history(f"SELECT * EXCLUDE series FROM {table} ORDER BY {order}"))


def get_tag_columns(servlet, table):
    return servlet.servlet.tables.schema.find_by_name(table)[0].table.tag_columns


def test_labels_that_differ_in_case_keep_their_columns_after_restart_and_restore(start_embedded, tmp_path):
    servlet = start_embedded()
    assert send_write_request(servlet, encode_series(1, __name__="up", Name="A", name="b")).status == 204
    assert send_write_request(servlet, encode_series(2, __name__="up", name="b")).status == 204
    servlet.restart()
    encoded_series = encode_series(3, __name__="up", NAME="c"), encode_series(4, __name__="up", name="d")
    assert send_write_request(servlet, *encoded_series).status == 204
    create_backup(servlet, tmp_path / "backup.rgma")
    restore_and_restart(servlet, tmp_path / "backup.rgma")
    assert send_write_request(servlet, encode_series(5, __name__="up", NAME="e", name="f")).status == 204
    assert list(servlet.connect().history("SELECT Name, name_2, NAME_2_2 FROM prometheus ORDER BY value")) == [
        ("A", "b", None),
        (None, "b", None),
        (None, None, "c"),
        (None, "d", None),
        (None, "f", "e"),
    ]


@pytest.mark.parametrize("label", ["value_field", "metric_field", "stale_field"])
def test_label_does_not_displace_the_columns_of_a_sample(start_embedded, label):
    servlet = start_embedded()
    assert send_write_request(servlet, encode_series(1, __name__="odd", **{label: "x"})).status == 204
    assert send_write_request(servlet, encode_series(2, __name__="up")).status == 204
    assert get_rows(servlet.connect(), "prometheus", "value") == [
        {label: "x", "metric": "odd", "value": 1, "stale": False},
        {"metric": "up", "value": 2, "stale": False},
    ]
    assert get_tag_columns(servlet, "prometheus") == {label, "metric"}


def test_prefixed_label_does_not_overwrite_another(start_embedded):
    servlet = start_embedded()
    assert send_write_request(servlet, encode_series(1, __name__="up", value="a", _value="b")).status == 204
    assert send_write_request(servlet, encode_series(2, __name__="up", value="c")).status == 204
    stored_rows = servlet.connect().history("SELECT _value, _value_2 FROM prometheus ORDER BY value")
    assert list(stored_rows) == [("b", "a"), (None, "c")]


def test_field_keeps_its_column_when_a_tag_of_its_name_arrives(start_embedded):
    servlet = start_embedded()
    for line in ("ups state=1 1", "ups,state=on state=2 2", "ups state_field=3 3", "ups state=4 4"):
        assert write_lines(servlet, line).status == 204
    assert get_rows(servlet.connect(), "ups") == [
        {"state": 1},
        {"state": 2, "state_tag": "on"},
        {"state_field": 3},
        {"state": 4},
    ]
    assert get_tag_columns(servlet, "ups") == {"state_tag"}


KEYS = st.sampled_from(["a", "A", "a_2", "a_field", "a_tag", "series", "_series"])
POINTS = st.tuples(st.sets(KEYS, max_size=3), st.sets(KEYS, min_size=1, max_size=3))


@settings(max_examples=15)
@given(points=st.lists(POINTS, min_size=2, max_size=4))
def test_each_key_gets_distinct_column_regardless_of_batching(shared_servlet, points):
    """Each value names its key, so the stored rows show the mapping."""
    lines = [
        "".join(f",{key}=tag:{key}" for key in sorted(tags))
        + " "
        + ",".join(f'{key}="field:{key}"' for key in sorted(fields))
        + f" {time}"
        for time, (tags, fields) in enumerate(points)
    ]
    with shared_servlet.connect() as grid:
        try:
            assert write_lines(shared_servlet, "\n".join(f"batched{line}" for line in lines)).status == 204
            for line in lines:
                assert write_lines(shared_servlet, f"separate{line}").status == 204
            batched, separate = (
                grid.history(f"SELECT * EXCLUDE (series, RgmaTimestamp) FROM {table} ORDER BY RgmaTimestamp")
                .to_arrow()
                .to_pylist()
                for table in ("batched", "separate")
            )
        finally:
            for table in ("batched", "separate"):
                grid.execute(f"DROP TABLE IF EXISTS {table}")
    assert batched == separate
    pairs = {(column, value) for row in batched for column, value in row.items() if value}
    assert len(pairs) == len({column for column, _ in pairs}) == len({value for _, value in pairs})
    assert [sum(map(bool, row.values())) for row in batched] == [len(tags) + len(fields) for tags, fields in points]


def test_concurrent_writes_at_several_sites_agree_on_columns(tmp_path):
    with closing(Sites(tmp_path, "RAL", "CERN", kind=EmbeddedServlet)) as sites:
        sites.join_site("DESY")
        headers = {"Authorization": f"Token {sites.registry.token}"}
        keys = {"RAL": "name", "CERN": "Name", "DESY": "NAME"}

        def write_point(site, key):
            return write_lines(sites[site], f"cpu,{key}={key},site={site} v=1 1", **headers).status

        with ThreadPoolExecutor() as pool:
            assert list(pool.map(write_point, keys, keys.values())) == [204] * 3
        assert [write_point(site, key) for site, key in zip(keys, ["Name", "NAME", "name"], strict=True)] == [204] * 3
        columns = sites.get_connection("RAL").history("SELECT name, name_2, name_2_2 FROM cpu").to_arrow().columns
        assert sorted(column.drop_null().to_pylist() for column in columns) == [
            [key] * 2 for key in sorted(keys.values())
        ]


def test_declared_columns_match_keys_in_any_case(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect()
    grid.execute("CREATE TABLE load (host TEXT PRIMARY KEY, load1 DOUBLE)")
    for line in ("load,Host=a LOAD1=1 1", "load,host=b load1=2 2\nload,Host=c load1=3 3", 'load host="d",load1=4 4'):
        assert write_lines(servlet, line).status == 204
    response = write_lines(servlet, "load,host=e,Host=f load1=5 5")
    assert (response.status, "two values" in response.error) == (400, True)
    assert list(grid.history("SELECT * EXCLUDE RgmaTimestamp FROM load ORDER BY host")) == [
        ("a", 1),
        ("b", 2),
        ("c", 3),
        ("d", 4),
    ]


@pytest.fixture
def unmapped_servlet(start_embedded):
    """A servlet with tables as release 0.1.0 created them: with suffixed columns, and without a mapping."""
    servlet = start_embedded()
    grid = servlet.connect()
    for table, columns, values in [
        (
            "ups",
            "Name TEXT, name_2 TEXT, state TEXT, state_field DOUBLE, note TEXT, Load DOUBLE",
            "'ups,Name=A,name=b,state=on', 'A', 'b', 'on', 1, 'text', 1",
        ),
        (
            "prometheus",
            "_value TEXT, value_field TEXT, metric TEXT, value DOUBLE, stale BOOLEAN",
            "'up,value=a,value_field=b', 'a', 'b', 'up', 1, false",
        ),
    ]:
        grid.execute(f"CREATE TABLE {table} (series TEXT PRIMARY KEY, {columns}) WITH (merge_fields = true)")
        grid.execute(f"INSERT INTO {table} VALUES ({values})")
    return servlet


@pytest.mark.parametrize("is_restarted", [False, True])
def test_table_without_a_mapping_keeps_its_columns(unmapped_servlet, is_restarted):
    grid = unmapped_servlet.connect()
    definitions = [grid.describe(table) for table in ("ups", "prometheus")]
    if is_restarted:
        unmapped_servlet.restart()
    for line in ("ups state=2,load=2 2", "ups,name=c Load=3 3", 'ups,Name=D,state=off note="x" 4'):
        assert write_lines(unmapped_servlet, line).status == 204
    assert send_write_request(unmapped_servlet, encode_series(2, __name__="down", value="c")).status == 204
    assert get_rows(grid, "ups")[:3] == [
        {"state_field": 2, "Load": 2},
        {"name_2": "c", "Load": 3},
        {"Name": "D", "state": "off", "note": "x"},
    ]
    assert list(grid.history("SELECT _value, metric, value FROM prometheus WHERE value = 2")) == [("c", "down", 2)]
    assert [grid.describe(table) for table in ("ups", "prometheus")] == definitions


def test_tags_of_a_table_without_a_mapping_are_found_at_start(unmapped_servlet):
    unmapped_servlet.restart()
    assert get_tag_columns(unmapped_servlet, "ups") == {"Name", "name_2", "state"}
    assert get_tag_columns(unmapped_servlet, "prometheus") == {"_value", "value_field", "metric"}


def test_unmapped_column_with_tag_and_field_is_mapped_to_tag(start_embedded):
    servlet = start_embedded()
    grid = servlet.connect()
    grid.execute("CREATE TABLE mix (series TEXT PRIMARY KEY, k TEXT) WITH (merge_fields = true)")
    grid.execute("INSERT INTO mix VALUES ('mix', 'field'), ('mix,k=tag', 'tag')")
    servlet.restart()
    assert get_tag_columns(servlet, "mix") == {"k"}
