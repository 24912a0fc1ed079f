import re
import shlex
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from rgma_cli.main import root_group
from rgma_servlet.common.settings import Settings

MANUAL = (Path(__file__).parents[2] / "docs/reference/command-line.md").read_text()


@pytest.mark.parametrize("name", root_group.commands)
def test_every_command_has_example_and_documented_flags(run_command, name, create_file):
    examples = re.findall(rf"^ +rgma {name} (.*)", run_command(name, "--help").stdout, re.MULTILINE)
    assert examples
    for example in examples:
        root_group.commands[name].make_context(
            name, shlex.split(example.replace("wn1.csv", str(create_file(""))))
        ).close()
    assert f"\n## {name}\n" in MANUAL
    command = root_group.commands[name]
    options = [
        option for subcommand in (command, *getattr(command, "commands", {}).values()) for option in subcommand.params
    ]
    # Settings are documented on a separate page.
    options = [option for option in options if name != "serve" or option.name not in Settings.get_definitions()]
    flags = [flag for option in options for flag in option.opts if flag.startswith("-")]
    assert [flag for flag in flags if not re.search(rf"{flag}\b", MANUAL)] == []


def test_version(run_command):
    assert run_command("--version").stdout == f"rgma {version('rgma')}\n"


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("--nonsense", 2, "No such option"),
        ("query 'SELECT 1'", 2, "one of --latest"),
        ("query --latest 'SELECT 1' --max-count 0", 2, "--max-count requires --continuous"),
        ("query --continuous 'SELECT 1' --timeout soon", 2, "90s"),
        ("query --continuous 'SELECT 1' --allow-partial", 2, "--allow-partial cannot be used with --continuous"),
        ("query --history 'SELECT 1' --since yesterday", 1, "since must be"),
        ("insert t missing.csv", 2, "No such file"),
        ("status --url localhost", 1, "url must have the form"),
    ],
)
def test_invalid_arguments_print_one_line_error(run_command, arguments, code, cause):
    assert cause in run_command(*shlex.split(arguments), code=code).stderr


def test_missing_servlet_is_temporary_error(start_command):
    process = start_command("status", "--retry-for", 0, env={})
    assert "start one with `rgma serve`" in process.communicate()[1]
    assert process.returncode == 3


def test_client_commands_import_no_server_library(settings):
    script = """
import sys
from rgma_cli.main import root_group
for arguments in (["--help"], ["status"], ["sql", "SELECT 1"], ["query", "--history", "SELECT now()"]):
    assert not root_group(arguments, standalone_mode=False)
assert not {"pyarrow", "duckdb", "flask", "uvloop", "sqlalchemy", "sqlglot", "requests"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], env=settings, check=True, capture_output=True)


def test_terminal_shows_message_while_waiting_for_servlet(start_screen):
    start_screen("status", env={"RGMA_URL": ""}).wait_for_text("waiting for a servlet to start in")


FINALIZER_SIGNAL_SCRIPT = """
import signal, sys, threading
from rgma_cli.main import main, root_group

class Garbage:
    def __del__(self):
        signal.raise_signal(int(sys.argv[2]))

@root_group.command("wait", context_settings={"allow_extra_args": True})
def wait():
    Garbage()
    threading.Event().wait(60)

main()
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_finalizer_stops_command(signal_number):
    process = subprocess.run(
        [sys.executable, "-c", FINALIZER_SIGNAL_SCRIPT, "wait", str(signal_number)], capture_output=True
    )
    assert (process.returncode, process.stderr) == (128 + signal_number, b"")
