"""Runs the tutorial as a user would, and compares the output of each command with the page."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from tests.docs.pages import extract_code_blocks


def parse_steps():
    """Return (script, expected output) for each `sh` block. The output is the `text` block that follows, if any."""
    blocks = [*extract_code_blocks("docs/tutorial.md"), ("", "")]
    return [
        (script, next_code if next_language == "text" else "")
        for (language, script), (next_language, next_code) in pairwise(blocks)
        if language == "sh"
    ]


def mask_generated_values(output):
    """Remove the port, the token id and the token's expiry time, which differ in each run."""
    return re.sub(r"(?<=127\.0\.0\.1:)\d+|\b[0-9a-f]{16}\b|(?<=expires at ).*", "", output)


@contextmanager
def start_servlet(command, environment):
    with subprocess.Popen(shlex.split(command), env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_tutorial_commands_print_the_documented_output(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment |= {"HOME": str(tmp_path), "PATH": search_path, "RGMA_PORT": "0"}
    (serve_command, expected_ready_message), *steps = parse_steps()
    assert steps

    with start_servlet(serve_command, environment) as servlet:
        ready_message = servlet.stdout.readline().replace(str(tmp_path), "/home/you")
        assert mask_generated_values(ready_message) == mask_generated_values(expected_ready_message)
        for script, expected_output in steps:
            command = ["sh", "-ec", f"exec 2>&1\n{script}"]
            process = subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)
            assert mask_generated_values(process.stdout) == mask_generated_values(expected_output), script
            assert process.returncode == 0, script
