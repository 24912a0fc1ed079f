import csv
import io
import json

import pytest

CONTROL_CHARACTERS = "\x1b]0;t\x07\x9b2J\u202e"


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("  =1+1", "'  =1+1"),
        ("\uff1d1+1", "'\uff1d1+1"),
        ("\tx", "'\tx"),
        ("a;=1+1;\n=2", "a;'=1+1;\n'=2"),
        ('a",=1+1', 'a",=1+1'),
        ("007", "'007"),
        ("1e5", "'1e5"),
        ("1/2", "'1/2"),
        ("1.10", "'1.10"),
        ("1234567890123456", "'1234567890123456"),
        ("17", "17"),
        ("7th", "7th"),
        ("Zürich-1; a=b", "Zürich-1; a=b"),
    ],
)
def test_spreadsheet_format_escapes_formulas(run_command, text, cell):
    select = 'SELECT ? AS "=name", -1.5 AS v'
    output = run_command(
        "query", "--history", select, "--param", json.dumps(text), "--format", "spreadsheet"
    ).stdout_bytes
    assert list(csv.reader(io.StringIO(output.decode(), newline=""))) == [["\ufeff'=name", "v"], [cell, "-1.5"]]


def test_jsonl_escapes_control_characters_losslessly(run_command):
    line = run_command("query", "--history", "SELECT ? AS t", "--param", CONTROL_CHARACTERS, "--format", "jsonl").stdout
    assert line[:-1].isprintable()
    assert json.loads(line) == {"t": CONTROL_CHARACTERS}


def test_csv_escapes_control_characters_on_terminal(start_screen):
    screen = start_screen("query", "--history", "SELECT ? AS t", "--param", CONTROL_CHARACTERS, "--format", "csv")
    assert screen.wait_for_exit() == 0
    screen.wait_for_text("t\n" + r"\x1b]0;t\x07\x9b2J\u202e")
