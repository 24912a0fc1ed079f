import os
import re
import stat
import subprocess
import sys

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from rgma_cli.shell.completion import SqlCompleter
from rgma_cli.shell.session import COMMANDS
from tests.cli.screen import CTRL_C, CTRL_D, CTRL_R, UP
from tests.cli.test_main import MANUAL


@pytest.fixture
def start_shell(start_screen, tmp_path):
    def start(env=None, **options):
        screen = start_screen("sql", env={"XDG_STATE_HOME": str(tmp_path)} | (env or {}), **options)
        screen.wait_for_text("history>")
        return screen

    return start


@pytest.fixture
def table(grid, create_table):
    name = create_table("host TEXT PRIMARY KEY, voltage DOUBLE")
    grid.execute(f"INSERT INTO {name} VALUES ('wn1', 1.5), ('wn1', 2.5)")
    return name


def enter_input(screen, keys):
    """Type `keys` and Enter, and return the output between that line and the next prompt."""
    line_count = screen.text.count("\n")
    screen.type_text(keys + "\r")
    text = screen.wait_for(lambda text: text.count("\n") > line_count and re.search(r"\n\w+( since \w+)?>\Z", text))
    return "\n".join(text.split("\n")[line_count + 1 : -1])


def test_multi_line_statements_and_errors(start_shell, table):
    shell = start_shell()
    shell.type_text("SELECT 'a;\r")
    shell.wait_for_text("...")
    assert enter_input(shell, "b' AS t; -- done") == "t\n-----\na;\\nb\n(1 row)"
    assert "did you mean voltage?" in enter_input(shell, f"SELECT voltge FROM {table};")
    assert "did you mean \\timing?" in enter_input(shell, "\\timng")
    assert "since must be" in enter_input(shell, "\\since yesterday")
    assert "No such file" in enter_input(shell, "\\i missing.sql")
    assert "\\timing [on|off]" in enter_input(shell, "\\?")
    enter_input(shell, "\\x")
    assert enter_input(shell, "SELECT 1 AS n, NULL AS other;") == "n      1\nother  NULL\n\n(1 row)"
    shell.type_text(CTRL_D)
    assert shell.wait_for_exit() == 0


def test_query_types_formats_timing_and_files(start_shell, table, create_file):
    shell = start_shell()
    select = f"SELECT voltage FROM {table} ORDER BY 1;"
    pasted = f"\x1b[200~\\format csv\n{select}\x1b[201~"
    assert enter_input(shell, pasted).endswith("\nvoltage\n1.5\n2.5\n(2 rows)")
    enter_input(shell, "\\latest")
    assert enter_input(shell, f"\\i {create_file(select)}") == "voltage\n2.5\n(1 row)"
    assert "voltage,DOUBLE" in enter_input(shell, f"\\d {table}")
    assert enter_input(shell, f"ALTER TABLE {table} ADD COLUMN up BOOLEAN;") == "Done."
    enter_input(shell, "\\since 0s")
    enter_input(shell, "\\timing")
    assert re.fullmatch(r"voltage\n\(0 rows\)\nTime: [\d,.]+ ms", enter_input(shell, select))
    assert shell.text.endswith("latest since 0s>")
    shell.type_text("exit\r")
    assert shell.wait_for_exit() == 0


def test_ctrl_c_cancels_input_stream_and_watch_without_exiting(start_shell, grid, table):
    shell = start_shell()
    shell.type_text("SELECT nonsense" + CTRL_C)
    shell.wait_for_text("nonsense\nhistory>")

    enter_input(shell, "\\continuous")
    shell.type_text(f"SELECT host FROM {table};\r")
    shell.wait_for_text("streaming rows")
    grid.execute(f"INSERT INTO {table} VALUES ('arrival', 3)")
    shell.wait_for_text("\narrival")
    shell.type_text(CTRL_C)
    shell.wait_for_text("rgma: stopped\ncontinuous>")
    assert not [
        consumer
        for consumer in grid.status()["consumers"]
        if table in consumer["query"] and consumer["state"] == "live"
    ]

    enter_input(shell, "\\latest")
    assert "(2 rows)" in enter_input(shell, f"SELECT host FROM {table};")
    shell.type_text("\\watch 0.1\r")
    shell.wait_for_text("2 rows at")
    shell.type_text(CTRL_C)
    shell.wait_for(lambda text: text.endswith("latest>"))
    shell.type_text("\\q\r")
    assert shell.wait_for_exit() == 0


def test_ctrl_c_cancels_statement_on_hung_servlet(start_shell, start_process):
    servlet = start_process()
    shell = start_shell({"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token})
    with servlet.suspend():
        shell.type_text("SELECT 1 AS slow;\r")
        shell.wait_for_text("slow;")
        shell.wait_for(lambda _: shell.is_in_line_mode)
        shell.type_text(CTRL_C)
        shell.wait_for(lambda text: text.endswith("history>"))
    assert "42" in enter_input(shell, "SELECT 6 * 7 AS n;")


def test_tab_completes_and_history_persists_in_private_file(start_shell, grid, tmp_path):
    grid.execute("CREATE TABLE zenithAngle (telescope TEXT)")
    shell = start_shell()
    shell.type_text("SELECT count(*) AS n FROM zeni\t")
    shell.wait_for_text("FROM zenithAngle")
    shell.type_text(" WHERE tele\t")
    shell.wait_for_text("WHERE telescope")
    assert "(1 row)" in enter_input(shell, " = 'a';")
    enter_input(shell, "SELECT 6 * 7 AS n;")
    grid.execute("DROP TABLE zenithAngle")
    history = tmp_path / "rgma/sql-history"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600

    history.chmod(0o644)
    second_shell = start_shell()
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    second_shell.type_text(CTRL_R + "zenith")
    second_shell.wait_for_text("WHERE telescope = 'a';")
    second_shell.type_text("\r" + CTRL_C)
    second_shell.wait_for_text("'a';\nhistory>")
    assert "42" in enter_input(second_shell, UP)


def test_shell_works_with_piped_output_and_unwritable_history(start_shell, create_file):
    shell = start_shell({"XDG_STATE_HOME": str(create_file(""))}, stdout=subprocess.PIPE)
    assert "history will not be saved" in shell.text
    assert enter_input(shell, "SELECT 1 AS n;") == "(1 row)"
    shell.type_text(CTRL_D)
    assert (shell.wait_for_exit(), shell.process.stdout.read()) == (0, b"n\n-\n1\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sele|", ["select"]),
        ("SELECT * FROM RGMAP|", ["RgmaProducers"]),
        ("SELECT vol| FROM {0}", ["voltage"]),
        ("SELECT p.ki| FROM {0} t JOIN RgmaProducers AS p", ["kind"]),
        ("SELECT t.ki| FROM {0} t JOIN RgmaProducers AS p", []),
        ("SELECT * FROM {0}; SELECT * FROM RgmaProducers WHERE vol|", []),
        ("SELECT * FROM {0} WHERE fan|", ['"fan speed"']),
        ('SELECT * FROM {0} WHERE "fan s|', ['"fan speed"']),
        ("SELECT * FROM {0} WHERE GROU|", ['"group"', "GROUP"]),
        ("SELECT * FROM {0} WHERE RgmaTu|", ["RgmaTupleId"]),
        ("SELECT * FROM {0} WHERE host = 'a vol|", []),
        ("INSERT INTO {0} (vol|", ["voltage"]),
        ("\\con|", ["\\continuous"]),
        ("\\d rgmap|", ["RgmaProducers"]),
        ("\\format j|", ["jsonl"]),
        ("|", []),
    ],
)
def test_completions_depend_on_context(grid, create_table, text, expected):
    text = text.format(create_table('host TEXT, voltage DOUBLE, "fan speed" DOUBLE, "group" TEXT'))
    document = Document(text.replace("|", ""), text.index("|"))
    assert [completion.text for completion in SqlCompleter(grid).get_completions(document, CompleteEvent())] == expected


def test_columns_are_completed_before_from_clause(start_embedded):
    (grid := start_embedded().connect()).execute("CREATE TABLE psu (voltage DOUBLE)")
    assert [
        completion.text for completion in SqlCompleter(grid).get_completions(Document("SELECT vo"), CompleteEvent())
    ] == ["voltage"]


def test_every_shell_command_is_documented():
    assert [name for name in COMMANDS if f"`{name}" not in MANUAL] == []


def test_only_shell_imports_prompt_toolkit(settings):
    script = """
import sys
from rgma_cli.main import root_group
root_group(["sql", "SELECT 1"], standalone_mode=False)
assert "prompt_toolkit" not in sys.modules
import rgma_cli.shell.prompt
assert not {"pyarrow", "duckdb", "sqlglot"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True, capture_output=True)
