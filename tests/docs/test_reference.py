"""Checks that the lists in the reference pages match the code."""

import inspect
import re

import pytest

import rgma
from rgma.error_codes import ErrorCode
from rgma_servlet.common.settings import Settings
from rgma_servlet.sql import allowlist
from tests.docs.pages import ROOT, extract_code_spans, parse_table_rows, read_page, read_section

ERRORS_PAGE = "docs/reference/errors.md"


def strip_markup(text):
    return re.sub(r"\[([^][]*)\]\(.*?\)", r"\1", text).replace("`", "")


def parse_listed_names(text):
    """Return the code spans in the first column of the tables in `text`."""
    return [name for first_cell, *_cells in parse_table_rows(text) for name in extract_code_spans(first_cell)]


def format_parameters(function):
    """Return the parenthesized parameters of `function`, without annotations and `self`."""
    parameters = inspect.signature(function).parameters.values()
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(parameters))


def test_every_setting_is_documented_with_its_default_and_help_text():
    rows = parse_table_rows(strip_markup(read_page("docs/reference/settings.md")))
    definitions = Settings.get_definitions()
    assert [name for name, _default, _description in rows] == list(definitions)
    for name, default, description in rows:
        definition = definitions[name]
        if definition.default or default == "none":
            assert (definition.default or "none", definition.help) == (default, description)
        else:  # The default is computed, so the help text describes it.
            assert definition.help == f"{description} Default: {default}."


def test_documented_sql_functions_equal_the_allowlist():
    rows = parse_table_rows(read_section("docs/reference/sql.md", "Functions"))

    def get_functions(prefix):
        return {name for category, names in rows if category.startswith(prefix) for name in extract_code_spans(names)}

    assert get_functions("") == allowlist.FUNCTIONS
    assert get_functions("Scalar") == allowlist.SCALAR_FUNCTIONS
    assert get_functions("Aggregate") == allowlist.AGGREGATES
    assert get_functions("Clock") == allowlist.CLOCK_FUNCTIONS


def test_documented_error_codes_equal_the_enum():
    c_library_codes = ["incomplete", "no_memory", "no_randomness"]
    assert sorted(parse_listed_names(read_page(ERRORS_PAGE))) == sorted([*ErrorCode, *c_library_codes])


def test_permanent_errors_are_documented_with_their_http_status():
    rows = parse_table_rows(read_section(ERRORS_PAGE, "Permanent errors"))
    statuses = {code: int(status) for codes, status, _meaning in rows for code in extract_code_spans(codes)}
    assert statuses == {code: ErrorCode(code).http_status for code in statuses}
    # The servlet sends `internal` only as a temporary error.
    assert {code for code in ErrorCode if code.http_status != 400} - statuses.keys() == {"internal"}


def test_documented_routes_equal_the_public_routes(start_embedded):
    rows = parse_table_rows(read_section("docs/reference/http-api.md", "Routes"))
    documented_routes = {
        (method, "/v1" + path)
        for methods, paths, _purpose in rows
        for method in methods.split(", ")
        for path in extract_code_spans(paths)
    }
    assert documented_routes == {
        (method, re.sub(r"<(\w+)>", r"{\1}", rule.rule))
        for rule in start_embedded().app.flask_app.url_map.iter_rules()
        if re.match(r"/v1/(?!site/|registry/)", rule.rule)
        for method in rule.methods - {"HEAD"}
    }


def test_every_background_task_is_documented(grid):
    documented_names = parse_listed_names(read_section("docs/reference/monitoring.md", "Background tasks"))
    names = {re.sub(r"\d+$", "N", job["name"]) for job in grid.status()["jobs"]}
    conditional_names = {"catalog", "issuer-keys", "journal-sync", "replicas"}
    assert set(documented_names) == names | conditional_names


@pytest.mark.parametrize(
    ("heading", "api_class"),
    [
        ("Grid", rgma.Grid),
        ("Producer", rgma.Producer),
        ("Consumer", rgma.Consumer),
        ("Result", rgma.Result),
        ("Submission", rgma.Submission),
        ("Archiver, Rollup and Watch", rgma.Archiver),
        ("Archiver, Rollup and Watch", rgma.Rollup),
    ],
)
def test_python_methods_are_documented_with_their_parameters(heading, api_class):
    section = read_section("docs/reference/python-api.md", heading)
    signatures = {name.rpartition(".")[2] for name in parse_listed_names(section)}
    # These methods are public only so that other modules of the library and the command can call them.
    internal_names = {"send_body", "iter_packed_frames"}
    assert {
        name + format_parameters(method)
        for name, method in inspect.getmembers(api_class, inspect.isfunction)
        if not name.startswith("_") and name not in internal_names
    } - signatures == set()


def test_documented_c_functions_equal_the_header():
    header = (ROOT / "clients/c/include/rgma.h").read_text()
    rows = parse_table_rows(read_section("docs/reference/c-api.md", "C"))
    documented_names = {name for _subject, names in rows for name in extract_code_spans(names)}
    assert documented_names == set(re.findall(r"\b(rgma_\w+)\(", header))


def test_documented_format_versions_match_the_modules():
    rows = parse_table_rows(read_section("docs/reference/file-formats.md", "Format versions"))
    assert rows
    for _name, version, link in rows:
        source = (ROOT / "docs/reference" / re.search(r"\((.*)\)", link)[1]).read_text()
        assert re.search(rf"^(FORMAT_)?VERSION = {version}$", source, re.MULTILINE), link
