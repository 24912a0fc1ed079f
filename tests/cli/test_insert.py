"""Tests of how `rgma insert` parses files, and that an invalid file stores nothing."""

import gzip
import json
from datetime import UTC, date, datetime, time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rgma_cli.loader import source


def encode_parquet(**columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return bytes(sink.getvalue())


NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def table(shared_servlet):
    """A table shared by the tests that leave it empty, or that read only their own rows."""
    columns = "host VARCHAR(20) PRIMARY KEY, v DOUBLE, n INTEGER, up BOOLEAN, at TIMESTAMP, day DATE, clock TIME"
    with shared_servlet.connect() as grid:
        grid.execute(f"CREATE TABLE loadedFiles ({columns})")
        yield "loadedFiles"
        grid.execute("DROP TABLE loadedFiles")


@pytest.fixture
def load_rows(run_command, create_file, grid, table):
    """Return a function that loads a file and returns `columns` of the stored rows, in order."""

    def insert_file(content, *flags, columns="host, v"):
        with grid.continuous(f"SELECT {columns} FROM {table}") as consumer:
            run_command("insert", table, create_file(content), *flags)
            return consumer.pop(10_000, timeout=0)

    return insert_file


@pytest.fixture
def get_load_error(run_command, create_file, grid, table):
    def insert_file(content, *flags):
        with grid.continuous(f"SELECT * FROM {table}") as consumer:
            message = run_command("insert", table, create_file(content), *flags, code=1).stderr
            assert consumer.pop(timeout=0) == []
        return message

    return insert_file


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(source, "BLOCK_SIZE", 61)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("host,v\n007,1.5\né,\n", ()),
        ("\ufeffhost,v\r\n007,1.5\r\né,", ()),
        ("host,v\r007,1.5\ré,\r", ()),
        ("\n V ;HOST\n\n 1.5 ;007\n;\n  \n;é\n\n", ()),
        ("host\tv\n007\t1.5\né\t\n", ()),
        ('"host"|"v"\n"007"|"1.5"\n"é"|""\n', ()),
        ("host,v,,\n007,1.5,,\né,,,\n", ()),
        ("host:v\n007:1.5\né:\n", ("--delimiter", ":")),
        ("host, v\n007 , 1.5\n é, \n", ("--trim",)),
        ("Loads\nMarch\nhost,v\n007,1.5\né,NA\n", ("--skip-lines", 2, "--null", "NA")),
        (",name,v,rack\n0,007,1.5,a\n1,é,,b\n", ("--ignore", "", "--ignore", "Rack", "--rename", "NAME=host")),
        ("host,v\n007,1.5\né,\n".encode("utf-16"), ()),
        ("host,v\n007,1.5\né,\n".encode("cp1252"), ("--encoding", "cp1252")),
        (gzip.compress("host,v\n007,1.5\né,\n".encode(), mtime=0), ()),
        ("sep=;\nLoads, March;\n\nHo st;V\n007;1,5\né;\n", ()),
        (encode_parquet(host=pa.array(["007", "é"]).dictionary_encode(), V=[1.5, None]), ()),
        (gzip.compress(encode_parquet(host=["007", "é"], v=["1.5", None])), ()),
        ('\ufeff{"host": "007", "v": 1.5}\r\n\r\n{"Host": "é"}', ()),
        (json.dumps([{"host": "007", "v": 1.5}, {"v": None, "host": "é"}], indent=2), ()),
    ],
)
def test_equivalent_formats_load_same_rows(load_rows, content, flags):
    assert load_rows(content, *flags) == [("007", 1.5), ("é", None)]


@pytest.mark.parametrize("content", ["", "host,v\n", "[]"])
def test_file_without_rows_stores_nothing(load_rows, content):
    assert load_rows(content) == []


@pytest.mark.parametrize(
    ("column", "expected_by_cell"),
    [
        ("n", {"007": 7, "-9223372036854775808": -(2**63)}),
        ("n", {"+5": 5, "9223372036854775807.0": 2**63 - 1, "": None}),
        ("v", {"51.846000000000004": 51.846000000000004, "1e3": 1000.0, "0.0e5": 0.0}),
        ("v", {"1e+300": 1e300, "9007199254740994": 2.0**53 + 2}),
        ("up", {"TRUE": True, "0": False, "f": False, "yes": True}),
        ("at", {"2024-03-01 12:00:00": NOON, "": None}),
        ("at", {"2024-03-01T13:00:00+01:00": NOON, "2024-03-01T12:00:00Z": NOON}),
        ("at", {"": None, "1709294400": NOON, "1709294400.000001": NOON.replace(microsecond=1)}),
        (
            "at",
            {"2024-03-01T12:00Z": NOON, "2024-03-01 12:00": NOON, "1709294400.25": NOON.replace(microsecond=250000)},
        ),
        ("day", {"2024-02-29": date(2024, 2, 29)}),
        ("clock", {"23:59:59.5": time(23, 59, 59, 500000), "12:05 AM": time(0, 5), "9:30": time(9, 30)}),
        (
            "day",
            dict.fromkeys(("2024/3/1", "01.03.2024", "1-Mar-2024", "March 1, 2024", "2024-03-01 00:00"), NOON.date()),
        ),
        ("at", {"3/1/2024 12:00 PM": NOON, "3/31/2024": datetime(2024, 3, 31, tzinfo=UTC)}),
        ("at", {"01/03/2024 12:00": NOON, "31/03/2024": datetime(2024, 3, 31, tzinfo=UTC)}),
        (
            "at",
            dict.fromkeys(
                ("Fri, 01 Mar 2024 12:00:00 GMT", "01/Mar/2024:13:00:00 +0100", "2024-03-01 12:00:00 UTC"), NOON
            ),
        ),
    ],
)
def test_cells_are_parsed_by_column_type(load_rows, column, expected_by_cell):
    content = f"host,{column}\n" + "".join(
        f'a,"{cell}"\n' if "," in cell else f"a,{cell}\n" for cell in expected_by_cell
    )
    assert load_rows(content, columns=f'"{column}"') == [(value,) for value in expected_by_cell.values()]


def test_total_row_is_stored_if_quoted_or_not_last(load_rows):
    assert load_rows('host,v\nTotal,1\n"Total",2\n', columns="host, v") == [("Total", 1.0), ("Total", 2.0)]


def test_json_dates_accept_same_formats_as_cells(load_rows):
    content = '{"host": "a", "day": "14/03/2024"}\n{"host": "b", "day": null}\n{"host": "c", "day": "1 Mar 2024"}\n'
    assert load_rows(content, columns='"day"') == [(date(2024, 3, 14),), (None,), (date(2024, 3, 1),)]


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("n", "1.5", "not an integer"),
        ("n", "0xFFFFFFFFFFFFFFFF", "not a number"),
        ("n", "9223372036854775808", "64 bits"),
        ("v", "9007199254740993", "would be rounded"),
        ("v", "1e-400", "outside the range"),
        ("v", '"1,500"', "--decimal-comma"),
        ("v", '"1,500.5"', "no thousands separator"),
        ("v", "NaN", "--null"),
        ("v", "inf", "not a number"),
        ("up", "2", "not true or false"),
        ("at", "20240301", "could be a date or epoch seconds"),
        ("at", "45352.5", "a spreadsheet's count of days"),
        ("at", "202403011200", "neither epoch seconds"),
        ("at", "20240301120000", "neither epoch seconds"),
        ("at", "86400000000", "neither epoch seconds"),
        ("at", "1.70929E+12", "may have lost digits"),
        ("v", "18446744073709551617", "would be rounded"),
        ("at", "01/03/2024 12:00", "--date-order dmy"),
        ("day", "13/03/24", "year first or last"),
        ("at", "next week", "ISO 8601"),
        ("day", "2024-02-30", "must be in range 1..29"),
        ("RgmaTimestamp", "2099-01-01T00:00:00Z", "ahead of the servlet's clock"),
    ],
)
def test_invalid_cell_error_names_line_and_column(get_load_error, small_blocks, column, cell, cause):
    message = get_load_error(f"host,{column}\n" + '"two\nlines",\n\n,\n' * 20 + f"a,{cell}\nb,\n")
    assert f"line 82, column {column}: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("host,vv\na,1\n", "line 1: there is no column vv in loadedFiles; did you mean v?"),
        ("Loads in March\nname,load\na,1\n", "names none of the table's columns"),
        ("host,v\na,1\nb,2\nTotal,3\r\n,\n", "line 4: this last row could be a spreadsheet's totals"),
        ("b,2\nhost,v\na,1\n", "line 1: this could be a row, above the header on line 2"),
        (gzip.compress(b"host\na\n", mtime=0)[:-5], "not valid gzip"),
        (encode_parquet(host=["a"])[:-5], "not valid Parquet"),
        (encode_parquet(host=["a", None]), "line 2, column host: a value is required"),
        ("host,v,V\na,1,2\n", "line 1, column V: this column is given twice"),
        ("v\n1\n", "line 2, column host: a value is required; see --rename, or pass --set host=VALUE"),
        ("host,v\na,1\n\nb\n", "line 4: 1 cell, but the header on line 1 has 2"),
        ("host,v\na,1,5\n", "line 2: 3 cells"),
        ("host,v,\na,1,\nb,2,3\n", "line 3, column 3: '3' is in a column with no name"),
        ('v,host\n1,a\n2,"b\n3,c\n', "line 3: a quoted cell does not end"),
        ("v, host\n1, a\n", "line 2, column host: ' a' has spaces around it"),
        ("host\n" + "x" * 21, "longer than VARCHAR(20)"),
        ("host\na\nb\0c\n", "line 3, column host: 'b\\x00c' contains a NUL"),
        ("host\na\nZürich\n".encode("cp1252"), "line 3: this is not utf-8 text; pass --encoding"),
        ('{"host": "a"}\n\n{"host": "b", "v": "high"}\n', "line 3, column v: 'high' is not a number"),
        ('{"host": "a"}\n{"host": "b", "w\\u001b[2J": 1}\n', "line 2: there is no column w\\x1b[2J"),
        ('{"host": "a"}\n{"host": "b"\n', "line 2: not one JSON object"),
        ('{"host": "a"}\n{"host": "b", "v": 1, "v" : 2}\n', "line 2, column v: this column is given twice"),
        ('[{"host": "a"},\n{"host": "b", "host": "c"}]', "line 2, column host: this column is given twice"),
        ('{"host": "a", "v": 18446744073709551617}', "line 1, column v: 18446744073709551617 would be rounded"),
        ('[{"host": "a", "v": -9223372036854775809}]', "column v: -9223372036854775809 would be rounded"),
        ('{"host": "a", "v": 0.5}\n{"host": "a", "v":\t9007199254740993}', "line 2, column v: 9007199254740993 would"),
        (
            encode_parquet(host=["a"], v=pa.array([2**64 - 1], pa.uint64())),
            "column v: 18446744073709551615 would be rounded",
        ),
        ('{"host": "a", "v": 1, "\\u0076": 2}', "line 1, column v: this column is given twice"),
        ('{"host": "a:", "v": 1, "V": 2}', "line 1, column V: this column is given twice"),
        ('{"host": "é", "v": NaN}\n', "line 1: NaN, at character 20, is not a finite number"),
        ('{"host": "a", "v": -Infinity}\n', "is not a finite number"),
        ('{"host": "\\ud800"}\n', "line 1: \\ud800, at character 11, is half of a surrogate pair"),
        ('{"host": "a", "n": "12"}\n', "'12' is not an integer; in quotes it is text"),
        ('// exported\n\n[\n{"host": "a"}]', "line 1: this is not part of the JSON below it; pass --skip-lines 2"),
        ('{"host": "a"}\n[1]\n', "line 2: a row must be a JSON object"),
        ('[\n{"host": "a"},\n{"host": 7}]', "line 3, column host: 7 is not text"),
        ('[{"host": "a"},\n', "the list is never closed"),
        ('[{"host": "a"}]\n[{"host": "b"}]', "line 2: there is text after the list"),
    ],
)
def test_invalid_file_error_names_location_and_cause(get_load_error, content, expected):
    assert expected in get_load_error(content)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--set", "v=high"), "--set v: 'high' is not a number"),
        (("--set", "host=b"), "--set gives this column too"),
        (("--rename", "time=RgmaTimestamp"), "the file has no such column"),
    ],
)
def test_invalid_set_and_rename_are_rejected(get_load_error, flags, expected):
    assert expected in get_load_error("host\na\n", *flags)


@pytest.mark.parametrize("format_name", ["csv", "jsonl", "json"])
def test_rows_may_span_blocks(load_rows, small_blocks, format_name):
    rows = [(f'"{number}",\r\n]' + "\n" * (number % 7), number) for number in range(40)]
    objects = [{"host": host, "v": v} for host, v in rows]
    contents = {
        "csv": "host,v\r\n" + "".join('"{}",{}\r\n'.format(host.replace('"', '""'), v) for host, v in rows),
        "jsonl": "\n".join(map(json.dumps, objects)),
        "json": json.dumps(objects),
    }
    assert load_rows(contents[format_name]) == rows


def test_standard_input_with_set_rename_and_kind(start_command, grid, create_table):
    table = create_table()
    flags = "--set", "host=wn1", "--rename", "timestamp=RgmaTimestamp", "--rename", "value=v", "--kind", "latest"
    process = start_command("insert", table, "-", *flags)
    assert process.communicate("timestamp,value\n2024-03-01 12:00:00,0.132\n") == (
        "",
        f"rgma: stored 1 row in {table}\n",
    )
    assert list(grid.latest(f"SELECT * FROM {table}")) == [("wn1", 0.132, NOON)]
    assert list(grid.history(f"SELECT * FROM {table}")) == []


def test_options_resolve_ambiguous_values(load_rows):
    flags = "--date-order", "dmy", "--decimal-comma", "--timezone", "Europe/Zurich"
    assert load_rows("host;v;at\na;1,500;01/03/24 13:00\n", *flags, columns='v, "at"') == [(1.5, NOON)]


@pytest.fixture
def create_from_file(run_command, create_file, grid):
    """Return a function that loads a file with --create and returns the table's column types and rows."""

    def run_create(content, *flags, code=0):
        grid.execute("DROP TABLE IF EXISTS createdFromFile")
        run_command("insert", "createdFromFile", "-", "--create", *flags, stdin=content, code=code)
        if code:
            return [row.name for row in grid.execute("SHOW TABLES") if row.name == "createdFromFile"]
        types = " ".join(
            f"{row.name}:{row.type}{'*' * row.key}" for row in grid.execute("DESCRIBE createdFromFile")[:-1]
        )
        return types, list(grid.history("SELECT * EXCLUDE RgmaTimestamp FROM createdFromFile"))

    yield run_create
    grid.execute("DROP TABLE IF EXISTS createdFromFile")


@pytest.mark.parametrize(
    "content",
    [
        "id,cpu_load,n,up,day\n" + "1,2,3,true,2024-03-31\n" * 9 + "007,1.5,,FALSE,2024-03-01\n",
        "Report;;;;\r\n\r\nid;cpu load;n;up;day\r\n" + "1;2;3;TRUE;31.03.2024\r\n" * 9 + "007;1,5;;false;1.3.2024",
        '{"id": "1", "cpu_load": 2, "n": 3, "up": true, "day": "2024-03-31"}\n' * 9
        + '{"id": "007", "cpu_load": 1.5, "up": false, "day": "2024-03-01"}',
        encode_parquet(id=["007"], cpu_load=[1.5], n=pa.array([None], pa.int8()), up=[False], day=[NOON.date()]),
    ],
    ids=["clean", "spreadsheet", "jsonl", "parquet"],
)
def test_create_infers_types_from_all_rows(create_from_file, content, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_SIZE", 120)
    types, rows = create_from_file(content, "--key", "ID")
    assert types == "id:TEXT* cpu_load:DOUBLE n:BIGINT up:BOOLEAN day:DATE"
    assert rows[-1] == ("007", 1.5, None, False, NOON.date())


def test_rejected_file_creates_no_table(create_from_file):
    assert create_from_file("day\n03/04/2026\n", code=1) == []


@pytest.mark.parametrize("null_marker", ["NaN", "n/a", "#DIV/0!"])
def test_null_marker_does_not_make_numeric_column_text(create_from_file, small_blocks, null_marker):
    content = f"v,region\n{null_marker},NA\n" + f"{null_marker},NA\n" * 40 + "1.5,EU\n"
    assert create_from_file(content, code=1) == []
    assert create_from_file(content, "--null", null_marker)[0] == "v:DOUBLE region:TEXT"
    assert create_from_file(f"v,n\n{null_marker},1\n", code=1) == []
    assert create_from_file(f"v,n\n{null_marker},1\n", "--type", "v=text") == ("v:TEXT n:BIGINT", [(null_marker, 1)])


@pytest.mark.parametrize("content", ["Job ID;n\n12.1;4\n12.10;4\n", '"Job_ID"|"n"\n"12.1"|"4"\n"12.10"|"4"\n'])
def test_job_ids_in_spreadsheet_export_are_text(create_from_file, content):
    assert create_from_file(content) == ("Job_ID:TEXT n:BIGINT", [("12.1", 4), ("12.10", 4)])


def test_quoted_header_is_not_detected_as_sacct(create_from_file):
    assert create_from_file('"JobID"|"n"\n"12"|"4"\n')[1] == [(12, 4)]


def test_create_from_sacct_output(create_from_file):
    lines = [
        "JobID|JobName|State|End|Elapsed|MaxRSS|ExitCode|NCPUS",
        '12.1|"quoted" name|COMPLETED|2024-03-01T13:00:00|1-02:03:04|2K|0:0|4',
        "12.10|007|RUNNING|Unknown|01:02.5||0:0|4",
    ]
    assert create_from_file("\n".join(lines), "--timezone", "Europe/Zurich") == (
        "JobID:TEXT JobName:TEXT State:TEXT End:TIMESTAMP Elapsed:DOUBLE MaxRSS:BIGINT ExitCode:TEXT NCPUS:BIGINT",
        [
            ("12.1", '"quoted" name', "COMPLETED", NOON, 93784, 2048, "0:0", 4),
            ("12.10", "007", "RUNNING", None, 62.5, None, "0:0", 4),
        ],
    )


@pytest.mark.parametrize(
    ("header", "valid_row", "invalid_rows"),
    [
        ("host,v,RgmaTimestamp\n", "a,1,\n", ["b,high,\n", '"c\nd",2\n', ",3,\n", "e,4,2099-01-01\n"]),
        ("", '{"host": "a", "v": 1}\n', ['{"host": 7}\n', '{"host"\n', "[1]\n"]),
    ],
)
def test_reject_file_contains_original_text(load_rows, tmp_path, header, valid_row, invalid_rows):
    flags = "--skip-bad-rows", "--rejects", tmp_path / "rejects"
    assert load_rows(header + valid_row + valid_row.join(invalid_rows) + valid_row, *flags) == [("a", 1)] * (
        len(invalid_rows) + 1
    )
    assert (tmp_path / "rejects").read_text() == header + "".join(invalid_rows)


def test_resumed_load_stores_no_duplicates(run_command, create_file, grid, create_table, settings, small_blocks):
    table, rows = create_table(), [f"a,{number}\n" for number in range(50)]
    grid.execute(f"GRANT INSERT ON {table} TO loader WITH OVERWRITE WHERE v < 100")
    settings["RGMA_TOKEN"] = grid.create_token("loader")["token"]
    message = run_command(
        "insert", table, create_file("".join(["host,v\n", *rows[:40], "a,400\n", *rows[41:]])), code=1
    ).stderr
    stored_count = len(grid.history(f"FROM {table}"))
    assert ("line 42, column v: " in message, f"the first {stored_count} of 50 rows were stored" in message) == (
        True,
        True,
    )
    assert stored_count > 0
    for load_count in (1, 2):
        run_command("insert", table, create_file("".join(["host,v\n", *rows])))
        assert sorted(row.v for row in grid.history(f"FROM {table}")) == sorted([*range(50)] * load_count)


def test_sacct_local_times_require_timezone(run_command, create_table, create_file, monkeypatch):
    monkeypatch.setattr("time.timezone", -3600)
    arguments = (
        "insert",
        create_table("JobID TEXT, End TIMESTAMP"),
        create_file("JobID|End\n1|Unknown\n2|2024-03-01T13:00:00\n"),
    )
    assert "line 3, column End: '2024-03-01T13:00:00' is in the local time" in run_command(*arguments, code=1).stderr
    run_command(*arguments, "--timezone", "UTC")


@pytest.mark.parametrize("kind", ["DOUBLE", "INTEGER"])
@pytest.mark.parametrize("text", ["a;n\nx;7\ny;1.000\n", "a\tn\n0,25\t7\n0,5\t1.000\n"])
def test_ambiguous_decimal_point_is_rejected(run_command, grid, create_table, create_file, kind, text):
    table = create_table(f"a TEXT, n {kind}")
    assert (
        "line 3, column n: '1.000' may have a decimal point"
        in run_command("insert", table, create_file(text), code=1).stderr
    )
    run_command("insert", table, create_file(text), "--decimal-point")
    run_command("insert", table, create_file(text.replace("7", "7.0")))
    assert sorted(row.n for row in grid.history(f"SELECT n FROM {table}")) == [1, 1, 7, 7]


def test_reloading_timestamped_rows_requires_again_flag(run_command, grid, create_table, create_file):
    table, content = create_table(), "host,v,RgmaTimestamp\na,1,2024-03-01\nb,,2024-03-02\n"
    run_command("insert", table, create_file(content))
    assert "--again" in run_command("insert", table, create_file(content.replace("\n", "\r\n")), code=1).stderr
    assert len(grid.history(f"FROM {table}")) == 2
    run_command("insert", table, create_file(content), "--again")
    run_command("insert", table, create_file(content.replace("b,", "c,")))
    assert len(grid.history(f"FROM {table}")) == 6
    grid.execute(f"DROP TABLE {table}")
    run_command("insert", table, create_file(content), "--create")
