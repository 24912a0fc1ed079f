"""Runs the Python, curl and SQL examples in the manual."""

import os
import subprocess
import sys

import pytest

from rgma_servlet.sql.scanner import split_statements
from tests.docs.pages import PAGES, extract_code_blocks, extract_examples

EXPECTED_PYTHON_OUTPUT = {"README.md": "wn2 4.1"}


def run_examples(servlet, page, language, command):
    script = extract_examples(page, language)
    assert script
    environment = os.environ | {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}
    process = subprocess.run(command, input=script, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page, "python")])
def test_python_examples_run(shared_servlet, page):
    assert EXPECTED_PYTHON_OUTPUT.get(page, "") in run_examples(shared_servlet, page, "python", [sys.executable])


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("docs/how-to/connect-agents.md", '"series":"scratch,host=wn1,path=/tmp"'),
        ("docs/reference/http-api.md", '"state":"Running"'),
    ],
)
def test_curl_examples_run(shared_servlet, page, expected):
    assert expected in run_examples(shared_servlet, page, "sh", ["sh", "-e"])


def test_agent_sql_examples_run(start_embedded):
    grid = start_embedded().connect()
    select, create_table = (
        code for language, code in extract_code_blocks("docs/how-to/connect-agents.md") if language == "sql"
    )
    grid.execute("CREATE TABLE prometheus (instance TEXT PRIMARY KEY, metric TEXT, value DOUBLE, stale BOOLEAN)")
    grid.execute("INSERT INTO prometheus VALUES ('wn1', 'up', 1, false), ('wn2', 'up', NULL, true)")
    assert list(grid.latest(select)) == [("wn1", 1)]
    grid.execute(create_table)
    assert grid.describe("scratch")["history_retention"] == 30 * 86400


def test_sql_examples_run(grid):
    statements = split_statements(extract_examples("docs/reference/sql.md", "sql"))
    assert [("wn1", 0.93)] in [list(grid.execute(statement)) for statement in statements]
