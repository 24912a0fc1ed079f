import os
import subprocess
from contextlib import ExitStack, closing

import pytest
from click.testing import CliRunner

from rgma_cli.main import root_group
from tests.cli.inserting import FileLoader
from tests.cli.screen import Screen
from tests.harness.servlets import RGMA_COMMAND


@pytest.fixture
def settings(shared_servlet):
    return {"RGMA_URL": shared_servlet.url, "RGMA_TOKEN": shared_servlet.token}


@pytest.fixture
def run_command(settings):
    """Return a function that runs a command in this process, against the shared servlet, and checks its exit code."""

    def invoke_command(*arguments, code=0, stdin=None):
        result = CliRunner().invoke(root_group, list(map(str, arguments)), stdin, settings, catch_exceptions=False)
        assert result.exit_code == code, result.stderr
        if code:
            assert result.stderr.startswith("rgma: ")
            assert result.stderr.count("\n") == 1
        return result

    return invoke_command


@pytest.fixture
def start_command(settings):
    """Return a function that starts a command as a subprocess, for tests of signals, pipes and terminals."""
    with ExitStack() as exit_stack:

        def start_subprocess(*arguments, env=settings, **options):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"} | env
            process = subprocess.Popen(
                [*RGMA_COMMAND, *map(str, arguments)], env=environment, text=True, **pipes | options
            )
            exit_stack.enter_context(process)
            exit_stack.callback(process.kill)
            return process

        yield start_subprocess


@pytest.fixture
def start_screen(settings):
    """Return a function that starts a command on a `Screen`."""
    with ExitStack() as exit_stack:

        def start(*arguments, env=None, **options):
            return exit_stack.enter_context(closing(Screen(arguments, settings | (env or {}), **options)))

        yield start


@pytest.fixture
def create_file(tmp_path):
    def write_file(content):
        path = tmp_path / "rows"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def loader(run_command, create_file, grid):
    file_loader = FileLoader(run_command, create_file, grid)
    yield file_loader
    file_loader.drop_table()
