"""Checks that every path and symbol in the pages about the code exists."""

import ast
import re
import tomllib
from functools import cache

import pytest

from rgma.error_codes import ErrorCode
from tests.docs.pages import ROOT, extract_code_spans, parse_table_rows, read_page, read_section

ARCHITECTURE_PAGE = "docs/architecture.md"
BASE_DIRECTORIES = [ROOT / "servlet/rgma_servlet", ROOT, ROOT / "clients"]
SOURCE_DIRECTORIES = ["rgma", "servlet", "clients", "tests/harness"]


def is_path(text):
    return re.fullmatch(r"[\w./-]*(/[\w.-]*|\.py|\.md)", text)


def find_path(path):
    return next((directory / path for directory in BASE_DIRECTORIES if (directory / path).exists()), None)


@cache
def collect_symbols(path):
    """Return the classes, functions and variables that a module defines. A class member is also `Class.member`."""

    def get_names(node):
        match node:
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                return [node.name]
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                return [name]
            case ast.arg():
                return [node.arg]
        return []

    symbols = set()
    for node in ast.walk(ast.parse(path.read_text())):
        symbols.update(get_names(node))
        if isinstance(node, ast.ClassDef):
            symbols.update(f"{node.name}.{name}" for member in node.body for name in get_names(member))
    return symbols


@pytest.mark.parametrize("page", [ARCHITECTURE_PAGE, "CONTRIBUTING.md"])
def test_every_path_and_symbol_exists(page):
    spans = extract_code_spans(read_page(page))
    paths = [span for span in spans if is_path(span)]
    symbols = {span for span in spans if re.fullmatch(r"\w+(\.\w+)?", span) and not is_path(span)}
    assert paths and symbols
    assert [path for path in paths if not find_path(path)] == []

    modules = [path for directory in SOURCE_DIRECTORIES for path in (ROOT / directory).rglob("*.py")]
    defined_symbols = set().union(*map(collect_symbols, [*modules, ROOT / "tests/conftest.py"]))
    assert symbols - defined_symbols - set(ErrorCode) == set()


def test_symbols_in_tables_are_defined_in_the_module_beside_them():
    pairs = re.findall(r"\| `([\w/]+\.py)` \| (`[^|]*`) \|", read_page(ARCHITECTURE_PAGE))
    assert pairs
    for module, symbols in pairs:
        assert set(extract_code_spans(symbols)) <= collect_symbols(find_path(module)), module


def test_package_table_equals_the_import_layers():
    contracts = tomllib.loads(read_page("pyproject.toml"))["tool"]["importlinter"]["contracts"]
    (layers,) = (contract["layers"] for contract in contracts if contract.get("containers") == ["rgma_servlet"])
    rows = parse_table_rows(read_section(ARCHITECTURE_PAGE, "Packages"))
    assert [re.sub(r"`|/|\.py", "", packages).replace(", ", " | ") for packages, _responsibility in rows] == layers
