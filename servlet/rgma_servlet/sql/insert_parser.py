"""Parses INSERT statements into rows. Values must be literals or parameters."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.common.remote_calls import Pinned
from rgma_servlet.sql import bulk_insert_parser
from rgma_servlet.sql.scanner import END, Scanner
from rgma_servlet.validation.vectors import ColumnPayload, RowPayload

_KEYWORD_LITERALS = {"NULL": None, "TRUE": True, "FALSE": False}
_TYPED_LITERALS = ("TIMESTAMP", "DATE", "TIME")
_SIMPLE_PREFIX = re.compile(r'[\w\s(),"]*?\bVALUES\b', re.IGNORECASE)


class TableRows(NamedTuple):
    table: str
    payload: Pinned[ColumnPayload | RowPayload]
    # The index of each row, counted across all statements.
    row_numbers: Sequence[int]


class ParsedInserts(NamedTuple):
    rows_by_table: list[TableRows]
    # The errors of skipped statements.
    rejected: list[PermanentError]


def is_insert(sql: object) -> bool:
    return Scanner(sql).accept("INSERT")


def parse_inserts(statements: Sequence[Any], params: Sequence[Any] = (), skip_bad_rows: bool = False) -> ParsedInserts:
    """Return the rows of `statements` grouped by table.

    An invalid statement raises `PermanentError`. With `skip_bad_rows` it is skipped instead, and counts as one row.
    """
    if not params and (bulk_rows := _try_parse_bulk(statements)):
        return ParsedInserts([bulk_rows], [])
    return _parse_individually(statements, params, skip_bad_rows)


def _try_parse_bulk(statements: Sequence[Any]) -> TableRows | None:
    """Fast path for statements that share a prefix and contain only simple literals. Return None otherwise."""
    if set(map(type, statements)) != {str} or not (prefix_match := _SIMPLE_PREFIX.match(statements[0])):
        return None
    marker = bulk_insert_parser.STATEMENT_MARKER
    text = marker.join(["", *statements])
    if not text.count(marker) == text.count(marker + prefix_match[0]) == len(statements):
        return None
    try:
        table, names = _parse_prefix(scanner := Scanner(prefix_match[0]))
        scanner.expect(END)
    except PermanentError:
        return None
    columns = bulk_insert_parser.parse_columns(text.replace(marker + prefix_match[0], marker))
    if columns is None or (names and len(names) != len(columns)):
        return None
    return TableRows(table, Pinned(ColumnPayload(names, columns)), range(len(columns[0])))


def _parse_individually(statements: Iterable[object], params: Iterable[Any], skip_bad_rows: bool) -> ParsedInserts:
    tables: dict[str, tuple[str, list[Any], list[int]]] = {}
    rejected = []
    remaining_params, row_number = iter(params), 0
    prefix_tokens: list[str] = []
    for statement in statements:
        try:
            scanner = Scanner(statement)
            # Consecutive statements almost always have the same prefix.
            if prefix_tokens and scanner.tokens[: len(prefix_tokens)] == prefix_tokens:
                scanner.index = len(prefix_tokens)
            else:
                table, names = _parse_prefix(scanner)
                prefix_tokens = scanner.tokens[: scanner.index]
            rows = _parse_rows(scanner, names, remaining_params)
        except PermanentError as error:
            error.row = row_number + (error.row or 0) * (not skip_bad_rows)
            if not skip_bad_rows:
                raise
            rejected.append(error)
            row_number += 1
            prefix_tokens = []
            continue
        _, all_rows, row_numbers = tables.setdefault(table.lower(), (table, [], []))
        all_rows += rows
        row_numbers += range(row_number, row_number := row_number + len(rows))
    for _ in remaining_params:
        raise PermanentError(ErrorCode.BAD_PARAMS, "there are more params than ? placeholders")
    table_rows = [TableRows(table, Pinned(RowPayload(None, rows)), numbers) for table, rows, numbers in tables.values()]
    return ParsedInserts(table_rows, rejected)


def _parse_prefix(scanner: Scanner) -> tuple[str, list[str] | None]:
    scanner.expect("INSERT", "INTO")
    table = scanner.read_name("table")
    names = scanner.read_parenthesized_list(lambda: scanner.read_name("column")) if scanner.peek() == "(" else None
    if names and len(set(names)) < len(names):
        repeated_name = Counter(names).most_common(1)[0][0]
        raise PermanentError(ErrorCode.BAD_ROW, "this column is given twice", column=repeated_name)
    scanner.expect("VALUES")
    return table, names


def _parse_rows(scanner: Scanner, names: list[str] | None, params: Iterator[Any]) -> list[Any]:
    rows: list[Any] = []
    while not rows or scanner.accept(","):
        values = _parse_row_values(scanner, params)
        if names and len(names) != len(values):
            reason = f"{len(values)} values, but {len(names)} columns are named"
            raise PermanentError(ErrorCode.BAD_ROW, reason, row=len(rows))
        rows.append(dict(zip(names, values, strict=True)) if names else values)
    scanner.expect_end()
    return rows


def _parse_row_values(scanner: Scanner, params: Iterator[Any]) -> list[Any]:
    """Parse one parenthesized row. Common literals are parsed inline, because the loop runs for every value."""
    tokens, index = scanner.tokens, scanner.index
    values: list[Any] = []
    if tokens[index] != "(":
        scanner.raise_syntax_error("(")
    while True:
        token = tokens[index + 1]
        index += 2
        if token[:1] == "'" and len(token) > 1:
            values.append(token[1:-1].replace("''", "'"))
        elif token.isdecimal() and len(token) < 19:
            values.append(int(token))
        elif token.replace(".", "", 1).isdecimal() and "." in token:
            values.append(float(token))
        else:
            scanner.index = index - 1
            values.append(_parse_uncommon_value(scanner, params))
            index = scanner.index
        if tokens[index] != ",":
            scanner.index = index
            if scanner.read_token() != ")":
                scanner.index = index
                scanner.raise_syntax_error("a comma or )")
            return values


def _parse_uncommon_value(scanner: Scanner, params: Iterator[Any]) -> Any:
    word = scanner.peek().upper()
    if word in _KEYWORD_LITERALS:
        return _KEYWORD_LITERALS[scanner.read_token().upper()]
    if scanner.accept("?"):
        for value in params:
            return value
        raise PermanentError(ErrorCode.BAD_PARAMS, "there are more ? placeholders than params")
    if word in _TYPED_LITERALS:
        scanner.read_token()
        return scanner.read_string() or scanner.raise_syntax_error("a quoted value")
    sign = -1 if word == "-" else 1
    if word in ("-", "+"):
        scanner.read_token()
    token = scanner.peek()
    try:
        if "_" in token or not token.lstrip(".")[:1].isdecimal():
            raise ValueError(token)
        number = int(token) if token.isdecimal() else float(token)
    except ValueError:
        scanner.raise_syntax_error("a number, a 'quoted string', TRUE, FALSE or NULL")
    scanner.read_token()
    return sign * number
