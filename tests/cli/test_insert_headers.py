"""Every non-blank line of a delimited file is stored, is the header, or is reported."""

from datetime import UTC, datetime

import pytest

from rgma_cli.loader import source
from tests.cli.inserting import TABLE

SCHEMA = "host TEXT, v BIGINT"
with_and_without_table = pytest.mark.parametrize("schema", [SCHEMA, None], ids=["existing", "create"])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("host,v\na,1\nb,2\nc,3,x\nd,4,y\ne,5,z\n", "line 4: 3 cells, but the header on line 1 has 2: 'c,3,x'"),
        ("host,v\nc,x,x\nd,4,y\ne,5,z\n", "line 2: 3 cells"),
        ("host,state,v\na,up,1\nb,2\nc,3\nd,4\ne,5\n", "line 3: 2 cells"),
        ("host\na\nb\nc,x\nd,y\ne,z\n", "above the header on line 4"),
        ("message\nhello, world\ngoodbye, world\n", "line 1: this could be a row"),
        ("v\n1,5\n2,5\n", "line 2: 2 cells"),
        ('"load\naverage",host\n1,a\n', "line 1: '\"load' has an unclosed quote"),
    ],
)
def test_create_does_not_choose_a_later_line_as_the_header(loader, content, expected):
    assert expected in loader.get_error(content)


@pytest.mark.parametrize(
    "content",
    [
        "101|u1|2026-03-04T10:15:00\n102|u2|2026-03-04T10:16:00\n103|u3|2026-03-04T10:17:00\n",
        "a,1.5E7\nb,2\n",
        "a\t10.0.0.1\nb\t10.0.0.2\n",
        "a;4 Mar 2026\nb;5 Mar 2026\n",
        "a,true\nb,false\n",
        "wn1,RAL\nwn2,CERN\n",
        "9\n80\n",
    ],
)
def test_create_requires_column_names_if_the_first_line_is_data(loader, content):
    message = loader.get_error(content)
    assert "line 1: " in message
    assert "--columns" in message


def test_columns_flag_names_the_columns(loader):
    result = loader.load_file("101|u1,x|2026-03-04T10:15:00\n102|u2,y|\n", "--columns", "id, owner,ended")
    assert result.types == "id:BIGINT owner:TEXT ended:TIMESTAMP"
    assert result.rows == [(101, "u1,x", datetime(2026, 3, 4, 10, 15, tzinfo=UTC)), (102, "u2,y", None)]
    assert "--columns" in loader.get_error("a,1\n", schema=SCHEMA)
    assert loader.load_file("[a],1\n", "--columns", "host,v", schema=SCHEMA).rows == [("[a]", 1)]
    assert "line 2: 1 cell, but --columns has 2" in loader.get_error("a,1\nb\n", "--columns", "host,v")
    assert "this is JSON" in loader.get_error('{"a": 1, "b": 2}\n', "--columns", "host,v")


def test_columns_flag_allows_numeric_names(loader):
    content = "host,2025\na,1\n"
    assert "--skip-lines 1" in loader.get_error(content)
    assert loader.load_file(content, "--skip-lines", 1, "--columns", "host,2025").types == "host:TEXT 2025:BIGINT"


@with_and_without_table
@pytest.mark.parametrize(
    "titles",
    ["Loads\n", "Loads\nMarch\n", "Loads,\n,\n", "Loads, March 4, 2026\n\n", "# a, b, 3\n# c\n", "sep=,\n"],
)
def test_titles_are_skipped_and_reported(loader, schema, titles):
    result = loader.load_file(f"{titles}host,v\na,1\n", schema=schema)
    assert result.rows == [("a", 1)]
    for number, title in enumerate(titles.splitlines(), 1):
        assert not title.strip(",") or f"skipped the title {title!r} on line {number}" in result.stderr


@pytest.mark.parametrize("line", ["b,2", "b,up", "b,,", "b,2,\n", "17", "b;up;2"])
def test_a_line_that_could_be_a_row_is_not_a_title(loader, line):
    content, schema = f"{line}\nhost,state,v\na,up,1\n", "host TEXT, state TEXT, v BIGINT"
    message = loader.get_error(content, schema=schema)
    skip_count = line.count("\n") + 1
    assert "line 1: this could be a row" in message
    assert f"--skip-lines {skip_count}" in message
    assert loader.load_file(content, "--skip-lines", skip_count, schema=schema).rows == [("a", "up", 1)]


def test_values_above_a_single_column_header_are_not_titles(loader):
    assert "line 1: this could be a row" in loader.get_error("a\nb\nhost\nc\n", schema=SCHEMA)


@with_and_without_table
@pytest.mark.parametrize("block_size", [7, 1 << 20])
@pytest.mark.parametrize("header", ["host,v", "\ufeffhost,v", '\ufeff"host","v"'])
def test_the_header_of_a_concatenated_file_is_skipped_and_reported(loader, monkeypatch, schema, block_size, header):
    monkeypatch.setattr(source, "BLOCK_SIZE", block_size)
    result = loader.load_file(f"{header}\na,9\n{header}\nhost,80\n", schema=schema)
    assert (result.types, result.rows) == ("host:TEXT v:BIGINT", [("a", 9), ("host", 80)])
    assert "skipped a repeated header on line 3" in result.stderr


def test_a_concatenated_file_with_another_column_order_is_rejected(loader):
    message = loader.get_error("host,site\na,RAL\nsite,host\nCERN,b\n", "--skip-bad-rows")
    assert "line 3: 'site,host' is a header with another column order" in message


def test_a_value_that_equals_the_header_is_stored_if_quoted(loader):
    assert "line 3: 'host' could be a repeated header or a value" in loader.get_error("host\na\nhost\n")
    assert loader.load_file('host\na\n"host"\n').rows == [("a",), ("host",)]


def test_a_row_of_column_names_survives_a_csv_round_trip(loader, run_command):
    rows = loader.load_file('host,site\n"host",site\n"site",host\na,b\n').rows
    output = run_command("query", "--history", f"SELECT host, site FROM {TABLE}", "--format", "csv").stdout
    assert loader.load_file(output).rows == rows == [("host", "site"), ("site", "host"), ("a", "b")]


def test_a_row_of_null_markers_is_stored(loader):
    assert loader.load_file("host,v\nNA,NA\n,\na,1\n", "--null", "NA").rows == [(None, None), ("a", 1)]


def test_a_line_of_another_delimiter_is_not_blank(loader):
    assert "line 3: 1 cell" in loader.get_error("host,v\na,1\n|\n", schema=SCHEMA)
