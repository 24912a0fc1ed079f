"""Runs the `rgma` commands in the docs. Commands that need a dedicated machine are only parsed."""

import re
import shlex
import subprocess
from contextlib import closing
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from rgma_cli.main import root_group
from tests.docs.pages import PAGES, extract_examples
from tests.harness.grids import Sites
from tests.harness.servlets import EmbeddedServlet

FILES = {"wn1.csv": "timestamp,value\n2026-03-31 14:30,4.5\n"}
SACCT = "sacct() { printf 'JobID|End\\n12|2026-03-31T14:30:00\\n'; }"


def parse_command_lines(page):
    """Return (shell command piped into it or '', arguments) for each `rgma` command in `page`."""
    matches = re.findall(
        r"^(?:(.*) \| )?(?:\w+=\S+ )*rgma (.*)", extract_examples(page, "sh").replace("\\\n", ""), re.MULTILINE
    )
    return [
        (input_command, shlex.split(arguments.removesuffix(" &"), comments=True))
        for input_command, arguments in matches
    ]


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)

    def run_commands(page, servlet):
        settings, output = {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}, ""
        for input_command, arguments in parse_command_lines(page):
            # --watch and --continuous would run until Ctrl-C.
            arguments = [argument for argument in arguments if argument != "--watch"]
            if "--continuous" in arguments:
                arguments += ["--timeout", "0.1"]
            stdin = subprocess.check_output(["sh", "-c", f"{SACCT}; {input_command}"]) if input_command else None
            result = CliRunner().invoke(root_group, arguments, stdin, settings, catch_exceptions=False)
            assert result.exit_code == 0, (arguments, result.stderr)
            output += result.output
        return output

    return run_commands


def test_readme_commands_run(run_page, start_embedded):
    servlet = start_embedded()
    servlet.connect().execute(re.search(r'"(CREATE TABLE .*)"', extract_examples("README.md", "python"))[1])
    assert "stored 1 row in cpuLoad" in run_page("README.md", servlet)


def test_file_loading_and_command_line_examples_run(run_page, tmp_path):
    with closing(Sites(tmp_path, "RAL", "DESY", kind=EmbeddedServlet)) as sites:
        assert "stored 1 row in jobs" in run_page("docs/how-to/load-files.md", sites.registry)
        assert re.search(r"wn1 +4.5", run_page("docs/reference/command-line.md", sites.registry))


def test_token_examples_run(run_page, start_embedded):
    assert re.search(r"ral-batch +valid", run_page("docs/how-to/control-access.md", start_embedded()))


@pytest.mark.parametrize("page", [page for page in PAGES if parse_command_lines(page)])
def test_every_command_and_flag_exists(page):
    for _, arguments in parse_command_lines(page):
        command = root_group
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), arguments.pop(0))
        _, extra_arguments, _ = command.make_parser(click.Context(command)).parse_args(arguments)
        assert extra_arguments == []
