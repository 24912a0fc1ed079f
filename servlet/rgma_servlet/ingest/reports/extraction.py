"""Extracts the rows of one report, in a subprocess that isolates the servlet from the CPU load and from crashes.

The argument is the report's path, and standard input has the extraction plan. The output is a msgpack map with either
"tables", each as its packed columns, or "error".
"""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lxml import etree

from rgma.codec import wire
from rgma.codec.packed_columns import pack_column
from rgma.errors import format_value
from rgma_servlet.common import strict_json
from rgma_servlet.common.request_memory import BYTES_PER_VALUE, MAX_EXPANSION

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
# Values of other types stay text, which the servlet parses as ISO 8601.
_CONVERSIONS: dict[str, Callable[[str], Any]] = {"integer": int, "double": float, "boolean": _BOOLEANS.__getitem__}

# Returns the nodes that a path selects, starting from a node.
PathEvaluator = Callable[[Any], list[Any]]


class _JsonNode(NamedTuple):
    """A JSON value with a reference to its parent."""

    value: Any
    parent: _JsonNode | None


def extract_tables(report: bytes, extraction_plan: dict[str, Any]) -> list[list[Any]]:
    """Return the packed columns of each table in `extraction_plan`.

    Raises ValueError with a message for the submitter.
    """
    is_xml = extraction_plan["format"] == "xml"
    root: Any
    if is_xml:
        root, compile_path = _parse_xml(report, extraction_plan["root"]), _compile_xpath
    else:
        root, compile_path = _JsonNode(_parse_json(report), None), _compile_json_path
    tables = []
    size = 0

    def count_size(value: Any) -> Any:
        """Add `value` to `size` and return it. A path such as `../name` repeats one value in many rows."""
        nonlocal size
        size += BYTES_PER_VALUE + (len(str(value)) if isinstance(value, str | list | dict) else 0)
        if size > extraction_plan["max_size"]:
            limit = f"{extraction_plan['max_size']:,} bytes, which is {MAX_EXPANSION} times max_report_size"
            raise ValueError(f"the report's rows exceed {limit}")
        return value

    for rows_path, columns in extraction_plan["tables"]:
        rows = [node for node in compile_path(rows_path)(root) if is_xml or node.value is not None]
        compiled_columns = [(name, column_kind, compile_path(path)) for name, column_kind, path in columns]
        column_values = [
            [count_size(_convert_value(evaluate_path(row), name, column_kind, row)) for row in rows]
            for name, column_kind, evaluate_path in compiled_columns
        ]
        tables.append(column_values)
    if not any(column for table in tables for column in table):
        raise ValueError("the mapping matches nothing in the report")
    return [[pack_column(column) if column else [] for column in table] for table in tables]


def _parse_xml(report: bytes, expected_root: str | None) -> Any:
    parser = etree.XMLParser(resolve_entities=False, load_dtd=False, no_network=True)
    try:
        root = etree.fromstring(report, parser)
    except etree.XMLSyntaxError as error:
        raise ValueError(f"the report is not XML: {error.msg}") from None
    dtd = root.getroottree().docinfo.internalDTD
    if (dtd is not None and dtd.entities()) or next(root.iter(etree.Entity), None) is not None:
        raise ValueError("the report uses custom XML entities, which are never expanded")
    if expected_root and etree.QName(root).localname != expected_root:
        raise ValueError(f"the report's root is <{root.tag:.80}>, not <{expected_root}>")
    return root


def _parse_json(report: bytes) -> Any:
    try:
        return strict_json.decode_with_key_check(report)
    except json.JSONDecodeError as error:
        raise ValueError(f"the report is not JSON: {error}") from None


def _compile_xpath(path: str) -> PathEvaluator:
    try:
        compiled = etree.XPath(path, regexp=False, smart_strings=False)
    except etree.XPathError:
        raise ValueError(f"the mapping's {path!r} is not an XPath") from None
    return lambda node: matches if isinstance(matches := compiled(node), list) else [matches]


def _compile_json_path(path: str) -> PathEvaluator:
    def evaluate_path(node: _JsonNode) -> list[_JsonNode]:
        while path.startswith("/") and node.parent:
            node = node.parent
        matches = _create_nodes(node.value, node.parent) if node.parent is None else [node]
        for step in filter(None, path.split("/")):
            matches = [next_node for match in matches for next_node in _evaluate_step(match, step)]
        return matches

    return evaluate_path


def _evaluate_step(node: _JsonNode, step: str) -> list[_JsonNode]:
    if step in (".", ".."):
        return [target for target in [node if step == "." else node.parent] if target]
    members = node.value if isinstance(node.value, dict) else {}
    selected_values = members.values() if step == "*" else [members[step]] if step in members else []
    return [item for value in selected_values for item in _create_nodes(value, node)]


def _create_nodes(value: Any, parent: _JsonNode | None) -> list[_JsonNode]:
    return [_JsonNode(item, parent) for item in (value if isinstance(value, list) else [value])]


def _convert_value(matches: list[Any], column: str, column_kind: str, row: Any) -> Any:
    location = f"line {row.sourceline}, {column}" if etree.iselement(row) else column
    if len(matches) != 1:
        if matches:
            raise ValueError(f"{location}: the mapping finds {len(matches)} values for one row")
        return None
    if isinstance(value := matches[0], _JsonNode):
        return value.value
    value = "".join(value.itertext()) if etree.iselement(value) else value
    if column_kind == "text" or not isinstance(value, str):
        return value
    try:
        return _CONVERSIONS.get(column_kind, str)(value.strip()) if value.strip() else None
    except ValueError, KeyError:
        raise ValueError(f"{location}: {format_value(value)} is not a valid {column_kind}") from None


def main() -> None:
    with contextlib.suppress(OSError):
        os.nice(10)
    try:
        result = {"tables": extract_tables(Path(sys.argv[1]).read_bytes(), wire.unpack(sys.stdin.buffer.read()))}
        packed = wire.pack(result)
    except (ValueError, RecursionError, etree.XPathError) as error:
        packed = wire.pack({"error": str(error)})
    sys.stdout.buffer.write(packed)


if __name__ == "__main__":
    main()
