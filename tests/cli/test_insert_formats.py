"""The output of sacct and InfluxDB, and quotes in TSV."""

from datetime import UTC, datetime

import pytest

from rgma_cli.loader import source

MEBIBYTE = 1 << 20


def test_sacct_prefixes_depend_on_the_field(loader):
    content = "JobID|ConsumedEnergy|AveCPUFreq|ReqCPUFreqMax|MaxRSS|MaxDiskRead|AllocNodes\n"
    content += "1|2.50M|2.40G|800M|2.50M|0.50M|1K\n"
    expected = ("1", 2_500_000, 2_400_000_000, 800_000_000, 2_621_440, 524_288, 1024)
    assert loader.load_file(content).rows == [expected]


def test_sacct_types_do_not_depend_on_the_values(loader):
    result = loader.load_file("JobID|End|MaxRSS|TotalCPU|Timelimit|WCKey\n1|Unknown||00:00:00|UNLIMITED|7\n")
    assert result.types == "JobID:TEXT End:TIMESTAMP MaxRSS:BIGINT TotalCPU:DOUBLE Timelimit:BIGINT WCKey:TEXT"


def test_sacct_memory_per_node_or_cpu_becomes_the_total(loader):
    content = "JobID|ReqMem|NNodes|NCPUS\n1|4000Mn|2|8\n2|1.50Gc|1|4\n3|0n|1|0\n4|16G|2|8\n5||1|1\n"
    expected = [8000 * MEBIBYTE, 6144 * MEBIBYTE, 0, 16384 * MEBIBYTE, None]
    assert [row.ReqMem for row in loader.load_file(content).rows] == expected


@pytest.mark.parametrize(("amount", "field"), [("4000Mn", "NNodes"), ("4000Mc", "ReqCPUS")])
def test_sacct_memory_without_a_multiplier_names_the_field(loader, amount, field):
    content = f"JobID|ReqMem\n1|{amount}\n"
    message = loader.get_error(content, schema="JobID TEXT, ReqMem BIGINT")
    assert f"line 2, column ReqMem: '{amount}'" in message
    assert f"{field}; add it to sacct --format" in message
    assert loader.load_file(content, "--type", "ReqMem=TEXT").rows == [("1", amount)]


def test_sacct_delimiter_in_a_job_name(loader):
    message = loader.get_error("JobID|JobName|Elapsed\n1|zcat|wc|00:01:00\n")
    assert "line 2: 4 cells" in message
    assert "sacct --parsable2 --delimiter='^' | rgma insert ... --format sacct --delimiter '^'" in message
    content = "JobID^JobName^Elapsed\n1^zcat|wc^00:01:00\n"
    assert loader.load_file(content, "--format", "sacct", "--delimiter", "^").rows == [("1", "zcat|wc", 60)]


def test_sacct_time_in_a_repeated_hour(loader):
    message = loader.get_error("JobID|End\n1|2025-10-26T01:30:00\n", "--timezone", "Europe/London")
    assert "line 2, column End: '2025-10-26T01:30:00'" in message
    assert "SLURM_TIME_FORMAT=%s" in message
    rows = loader.load_file("JobID|End\n1|1761442200\n2|Unknown\n", "--timezone", "Europe/London").rows
    assert rows == [("1", datetime(2025, 10, 26, 1, 30, tzinfo=UTC)), ("2", None)]


def format_influxdb_table(value_type, tag, rows):
    return (
        "#group,false,false,false,false,true\r\n"
        f"#datatype,string,long,dateTime:RFC3339,{value_type},string\r\n"
        "#default,_result,,,,\r\n"
        f",result,table,_time,_value,{tag}\r\n"
        + "".join(f",,0,2026-03-04T10:15:00.000000001Z,{row}\r\n" for row in rows)
        + "\r\n"
    )


@pytest.mark.parametrize("block_size", [20, 1 << 20])
def test_influxdb_tables_with_different_columns(loader, monkeypatch, block_size):
    monkeypatch.setattr(source, "BLOCK_SIZE", block_size)
    content = format_influxdb_table("double", "rack", ["1,12"])
    content += format_influxdb_table("long", "host", ['2,"a\n#group,b"'])
    result = loader.load_file(content)
    timestamp = datetime(2026, 3, 4, 10, 15, tzinfo=UTC)
    assert result.types == "result:TEXT table:BIGINT _time:TIMESTAMP _value:DOUBLE rack:TEXT host:TEXT"
    assert result.rows == [("_result", 0, timestamp, 1, "12", None), ("_result", 0, timestamp, 2, None, "a\n#group,b")]


def test_influxdb_query_columns_are_optional(loader):
    content = format_influxdb_table("double", "host", ["1.5,a"])
    rows = loader.load_file(content, "--rename", "_time=RgmaTimestamp", schema="host TEXT, value DOUBLE").rows
    assert rows == [("a", 1.5)]


def test_influxdb_annotations_without_an_annotation_column(loader):
    result = loader.load_file("#datatype measurement,tag,double\n#default cpu,,\nm,rack,v\n,12,1\n")
    assert result[:2] == ("m:TEXT rack:TEXT v:DOUBLE", [("cpu", "12", 1)])


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        (format_influxdb_table("string", "host", ["up,a"] * 3), "line 11, column _value: 'up' is not a number"),
        ("#datatype,string,long\n,error,reference\n,out of memory,576\n", "line 8: the export is incomplete"),
        ("#group,false,false\n", "line 7: no header follows"),
        ("#timezone -0600\n", "line 7: the annotation '#timezone -0600' is not supported"),
    ],
    ids=["types", "error", "truncated", "unsupported"],
)
def test_influxdb_errors(loader, suffix, expected):
    assert expected in loader.get_error(format_influxdb_table("double", "host", ["1.5,a"]) + suffix)


def test_a_header_that_starts_with_a_hash_is_not_an_annotation(loader):
    assert loader.load_file("#group,count\natlas,1\n").rows == [("atlas", 1)]


def test_influxdb_reject_file_has_header_of_each_table(loader, tmp_path):
    tables = [format_influxdb_table("double", tag, ["high,a"]) for tag in ("host", "rack")]
    loader.load_file("".join(tables), "--rejects", tmp_path / "rejects")
    assert (tmp_path / "rejects").read_bytes().decode() == "".join(table.removesuffix("\r\n") for table in tables)


@pytest.mark.parametrize("block_size", [12, 1 << 20])
@pytest.mark.parametrize("messages", [['"sda" failed', '"ok"', '5" disk'], ['"unclosed', "a", "b"]])
def test_tsv_without_quoting(loader, monkeypatch, block_size, messages):
    monkeypatch.setattr(source, "BLOCK_SIZE", block_size)
    content = "n\tmessage\n" + "".join(f"1\t{message}\n" for message in messages)
    assert [row.message for row in loader.load_file(content).rows] == messages


def test_tsv_with_quoting(loader):
    rows = loader.load_file('n\tmessage\n1\t"""sda"" failed"\n2\t"a\nb"\n').rows
    assert rows == [(1, '"sda" failed'), (2, "a\nb")]


def test_tsv_quotes_that_could_enclose_rows_are_ambiguous(loader):
    content = 'n\tmessage\n1\t"open\n2\tsize 5"\n'
    assert "line 2: the quote in" in loader.get_error(content)
    assert loader.load_file(content, "--no-quotes").rows == [(1, '"open'), (2, 'size 5"')]
    assert loader.load_file(content, "--quotes").rows == [(1, "open\n2\tsize 5")]


def test_tsv_quoting_does_not_change_between_blocks(loader, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_SIZE", 12)
    content = 'n\tmessage\n1\t"ok"\n' + "2\tfine\n" * 9 + '3\t"sda" failed\n'
    assert "--no-quotes" in loader.get_error(content)
    assert loader.load_file(content, "--no-quotes").rows[0] == (1, '"ok"')
