import pytest

from tests.cli.screen import CTRL_C

WATCH_ARGUMENTS = "query", "--latest", "--watch", "--interval", "0.1"


def test_live_table_fits_screen_and_survives_restart(start_screen, start_process):
    servlet = start_process()
    grid = servlet.connect()
    grid.execute("CREATE TABLE cpu (host TEXT PRIMARY KEY, v DOUBLE)")
    grid.execute("INSERT INTO cpu VALUES ('wn2', 2), ('wn1', NULL), (?, 0)", ["[red]\x1b[2J"])
    settings = {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}
    screen = start_screen(*WATCH_ARGUMENTS, "SELECT host, v FROM cpu", env=settings, height=10, width=60)
    screen.wait_for_text("[red]\\x1b[2J   0.0\nwn1           NULL\nwn2            2.0")

    servlet.stop()
    screen.wait_for(lambda text: "Out of date: cannot reach" in text and "wn2" in text)
    servlet.start()
    grid.execute("INSERT INTO cpu VALUES ('wn1', 7), (?, 1), ('x', 1), ('y', 1), ('z', 1)", ["wn3" + "3" * 80])
    text = screen.wait_for(lambda text: "7 rows at" in text and text.endswith("…\nand 3 more"))
    assert "Out of date" not in text
    assert text.count("wn1") == 1

    screen.type_text(CTRL_C)
    assert screen.wait_for_exit() == 130
    # The cursor and the primary screen buffer are restored.
    screen.wait_for(lambda _: b"\x1b[?1049l" in screen.received and b"\x1b[?25h" in screen.received)


def test_live_table_redraws_on_resize(start_screen, grid, create_table):
    grid.execute(f"INSERT INTO {(table := create_table())} VALUES " + ", ".join(f"('wn{n}', 1)" for n in range(9)))
    screen = start_screen("query", "--latest", "--watch", "--interval", "1h", f"SELECT host FROM {table}", height=10)
    screen.wait_for_text("and 5 more")
    screen.resize(20, 120)
    screen.wait_for_text("wn8")


@pytest.mark.parametrize(
    ("format_name", "first_output", "second_output"),
    [("table", "  v\n---\n1.0\n\n", "  v\n---\n2.0\n\n"), ("csv", "v\n1.0\n", "2.0\n")],
)
def test_pipe_receives_each_changed_result_until_closed(
    start_command, grid, create_table, format_name, first_output, second_output
):
    grid.execute(f"INSERT INTO {(table := create_table())} VALUES ('wn1', 1)")
    process = start_command(*WATCH_ARGUMENTS, f"SELECT v FROM {table}", "--format", format_name)
    assert process.stdout.read(len(first_output)) == first_output
    grid.execute(f"INSERT INTO {table} VALUES ('wn1', 2)")
    assert process.stdout.read(len(second_output)) == second_output
    process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (141, "")


def test_watch_rejects_invalid_arguments(run_command):
    assert "no table nowhere" in run_command(*WATCH_ARGUMENTS, "SELECT * FROM nowhere", code=1).stderr
    assert "--watch cannot be used with" in run_command("query", "--continuous", "--watch", "SELECT 1", code=2).stderr
    assert "--interval requires --watch" in run_command("query", "--latest", "--interval", 1, "SELECT 1", code=2).stderr
