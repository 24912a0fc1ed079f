"""`ErrorCode` is the only definition of an error code and its HTTP status."""

import ast
import pickle
from pathlib import Path

import pytest

import rgma
from rgma.error_codes import ErrorCode

ROOT = Path(__file__).parents[2]
ERROR_CLASS_NAMES = {"RGMAError", "PermanentError", "TemporaryError", "GapError"}


def test_source_passes_no_string_literal_as_error_code():
    paths = [path for directory in ("rgma", "servlet", "clients") for path in (ROOT / directory).rglob("*.py")]
    code_arguments = [
        (path.name, node.args[0])
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).split(".")[-1] in ERROR_CLASS_NAMES
    ]
    assert code_arguments
    assert [(name, code.value) for name, code in code_arguments if isinstance(code, ast.Constant)] == []


def test_error_exposes_its_code_as_plain_string():
    error = rgma.PermanentError(ErrorCode.UNKNOWN_TABLE, "there is no table t")
    assert type(error.code) is str
    assert repr(pickle.loads(pickle.dumps(error))) == "PermanentError('unknown_table', 'there is no table t')"


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [
        (rgma.PermanentError(ErrorCode.UNKNOWN_TABLE, ""), 404),
        (rgma.PermanentError(ErrorCode.BAD_SQL, ""), 400),
        (rgma.PermanentError(ErrorCode.INTERNAL, ""), 500),
        (rgma.TemporaryError(ErrorCode.INTERNAL, ""), 503),
        (rgma.PermanentError("code_of_a_newer_servlet", ""), 400),
    ],
)
def test_http_status_depends_on_code_and_class(error, expected_status):
    assert error.http_status == expected_status
