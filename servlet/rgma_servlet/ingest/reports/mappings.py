"""Loads and validates report mappings, both built-in and site-defined."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.model.tables import TIMESTAMP, Table, build_unknown_name_error
from rgma_servlet.sql.ddl_parser import CreateTable, parse_ddl
from rgma_servlet.sql.parsing import quote_identifier

SUBMISSION_COLUMN = "submission"


class ReportMapping(NamedTuple):
    tables: list[Table]
    # The input of `extraction.extract_tables`.
    extraction_plan: dict[str, Any]


def load_mapping(name: str, directory: Path | None) -> ReportMapping:
    """Load the mapping `name`, from `directory` or the built-in ones. Raises `unknown_mapping` or `bad_mapping`.

    Nothing is cached, so a failed submission can be retried with a corrected mapping.
    """
    candidate_paths = [*files("rgma_schemas").iterdir(), *(directory.glob("*.toml") if directory else ())]
    paths = {path.name.removesuffix(".toml"): path for path in candidate_paths if path.name.endswith(".toml")}
    if name not in paths:
        raise build_unknown_name_error("mapping", name, paths)
    try:
        return _parse_mapping(tomllib.loads(paths[name].read_text("utf-8-sig")))
    except (ValueError, PermanentError) as error:
        raise PermanentError(ErrorCode.BAD_MAPPING, f"mapping {name}: {error}") from None


def _parse_mapping(document: dict[str, Any]) -> ReportMapping:
    if document.get("format") not in ("xml", "json") or not isinstance(document.get("tables"), dict):
        raise ValueError('expected format = "xml" or "json", and [tables.NAME]')
    tables, table_plans = [], []
    for name, table_document in document["tables"].items():
        match table_document:
            case {"rows": str(rows), "columns": dict(columns)} if all(map(_is_column_definition, columns.values())):
                tables.append(table := _build_table(name, columns, table_document.get("key")))
                paths = [
                    (table.get_column(column_name).name, table.get_column(column_name).kind, path)
                    for column_name, (_, path) in columns.items()
                ]
                table_plans.append((rows, paths))
            case _:
                raise ValueError(f'table {name} needs rows = "path", and columns as name = ["TYPE", "path"]')
    return ReportMapping(tables, {"format": document["format"], "root": document.get("root"), "tables": table_plans})


def _is_column_definition(column: object) -> bool:
    return isinstance(column, list) and len(column) == 2 and all(isinstance(part, str) for part in column)


def _build_table(name: str, columns: dict[str, list[str]], key: object) -> Table:
    column_definitions = [
        f"{quote_identifier(column_name)} {sql_type}"
        for column_name, (sql_type, _) in columns.items()
        if column_name.lower() != TIMESTAMP.name.lower()
    ]
    elements = [f"{SUBMISSION_COLUMN} TEXT", *column_definitions]
    if isinstance(key, list):
        elements.append(f"PRIMARY KEY ({', '.join(quote_identifier(str(column_name)) for column_name in key)})")
    statement = parse_ddl(f"CREATE TABLE {quote_identifier(name)} ({', '.join(elements)})")
    assert isinstance(statement, CreateTable)
    return statement.table
