"""The client library of each release works against today's servlet.

An archive is made with `git archive TAG rgma | xz > tests/formats/fixtures/client-VERSION.tar.xz`.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.formats.archives import extract_archive, find_archives

PROGRAM_PATH = Path(__file__).with_name("released_client_program.py")


@pytest.mark.parametrize("archive_path", find_archives("client"), ids=lambda path: path.name)
def test_released_client_works(archive_path, start_process, tmp_path):
    servlet, directory = start_process(), extract_archive(archive_path, tmp_path / "client")
    environment = os.environ | {"PYTHONPATH": str(directory), "RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}
    process = subprocess.run([sys.executable, PROGRAM_PATH], cwd=directory, env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
