"""Parses CREATE, ALTER and DROP TABLE, SHOW TABLES, DESCRIBE and DELETE."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rgma.durations import to_seconds
from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.model.tables import RESERVED_PREFIX, VALUE_KINDS, Column, Table
from rgma_servlet.sql.scanner import Scanner

MAX_NAME_LENGTH = 128
_TABLE_NAME = re.compile(r"\w[\w.-]*")
_RETENTION_OPTIONS = ("history_retention", "latest_retention")


@dataclass(frozen=True)
class CreateTable:
    table: Table
    if_not_exists: bool


@dataclass(frozen=True)
class AddColumn:
    name: str
    column: Column
    if_not_exists: bool


@dataclass(frozen=True)
class SetRetention:
    name: str
    retentions: dict[str, float | None]


@dataclass(frozen=True)
class DropTable:
    name: str
    if_exists: bool


@dataclass(frozen=True)
class ShowTables:
    pass


@dataclass(frozen=True)
class Describe:
    name: str


@dataclass(frozen=True)
class Delete:
    name: str
    condition: str


TableChange = CreateTable | AddColumn | SetRetention | DropTable
DdlStatement = TableChange | ShowTables | Describe | Delete


def parse_ddl(sql: object) -> DdlStatement | None:
    """Parse `sql`. Return None for other statement types, and raise `PermanentError` if it is invalid."""
    scanner = Scanner(sql)
    statement: DdlStatement
    if scanner.accept("CREATE"):
        statement = _parse_create_table(scanner)
    elif scanner.accept("ALTER"):
        statement = _parse_alter_table(scanner)
    elif scanner.accept("DROP"):
        scanner.expect("TABLE")
        if_exists = scanner.accept("IF", "EXISTS")
        statement = DropTable(scanner.read_name("table"), if_exists)
    elif scanner.accept("DELETE", "FROM"):
        name = scanner.read_name("table")
        if not scanner.accept("WHERE"):
            scanner.raise_syntax_error("WHERE (for all tuples, WHERE true)")
        statement = Delete(name, scanner.read_remainder("a condition"))
    elif scanner.accept("SHOW"):
        scanner.expect("TABLES")
        statement = ShowTables()
    elif scanner.accept("DESCRIBE") or scanner.accept("DESC"):
        statement = Describe(scanner.read_name("table"))
    else:
        return None
    scanner.expect_end()
    return statement


def check_columns(columns: Iterable[Column]) -> None:
    """Raise `PermanentError` (`bad_definition`) if two column names are equal, ignoring case."""
    seen_names: set[str] = set()
    for column in columns:
        if column.name.lower() in seen_names:
            raise PermanentError(ErrorCode.BAD_DEFINITION, "the table already has this column", column=column.name)
        seen_names.add(column.name.lower())


def read_new_name(scanner: Scanner, object_type: str) -> str:
    """Read and validate the name of an object that is being created."""
    return check_name(scanner.read_name(object_type), object_type)


def check_name(name: str, object_type: str) -> str:
    """Return `name`. Raises `PermanentError` (`bad_definition`) if it is invalid for a new `object_type`."""
    if not _TABLE_NAME.fullmatch(name) or len(name) > MAX_NAME_LENGTH:
        reason = f"a {object_type}'s name is up to {MAX_NAME_LENGTH} letters, digits, _ . and -, not {name!r:.200}"
        raise PermanentError(ErrorCode.BAD_DEFINITION, reason)
    return name


def check_column_name(name: str) -> str:
    """Return `name`. Raises `PermanentError` (`bad_definition`) if it is reserved, too long or not printable."""
    if name.lower().startswith(RESERVED_PREFIX):
        reason = "names that start with Rgma are reserved; RgmaTimestamp is added to every table automatically"
        raise PermanentError(ErrorCode.BAD_DEFINITION, reason, column=name)
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        reason = f"a column's name is up to {MAX_NAME_LENGTH} printable characters, not {name!r:.200}"
        raise PermanentError(ErrorCode.BAD_DEFINITION, reason)
    return name


def _parse_create_table(scanner: Scanner) -> CreateTable:
    scanner.expect("TABLE")
    if_not_exists = scanner.accept("IF", "NOT", "EXISTS")
    name = read_new_name(scanner, "table")
    columns: list[Column] = []
    keys: list[list[str]] = []

    def read_element() -> None:
        if scanner.accept("PRIMARY", "KEY"):
            keys.append(scanner.read_parenthesized_list(lambda: scanner.read_name("column")))
            return
        column, is_key = _parse_column(scanner)
        columns.append(column)
        if is_key:
            keys.append([column.name])

    scanner.read_parenthesized_list(read_element)
    check_columns(columns)
    table = _apply_primary_key(Table(name, tuple(columns), (), len(columns)), keys)
    options = _parse_options(scanner, "merge_fields") if scanner.accept("WITH") else {}
    return CreateTable(apply_options(table, options), if_not_exists)


def apply_options(table: Table, options: dict[str, float | None]) -> Table:
    """Return `table` with the values of a WITH or SET clause. Retentions are in seconds."""
    return Table.from_dict(table.to_dict() | options)


def _apply_primary_key(table: Table, keys: list[list[str]]) -> Table:
    if len(keys) > 1:
        raise PermanentError(ErrorCode.BAD_DEFINITION, "a table has one primary key; write PRIMARY KEY (a, b)")
    key = tuple(table.get_column(name).name for names in keys for name in names)
    if len(set(key)) < len(key) or not set(key) <= {column.name for column in table.columns}:
        raise PermanentError(ErrorCode.BAD_DEFINITION, "a primary key may list only declared columns, each once")
    columns = tuple(replace(column, is_required=True) if column.name in key else column for column in table.columns)
    return replace(table, columns=columns, key=key)


def _parse_column(scanner: Scanner) -> tuple[Column, bool]:
    """Return the column and whether it is declared PRIMARY KEY."""
    name = check_column_name(scanner.read_name("column"))
    if scanner.peek().upper() not in VALUE_KINDS:
        scanner.raise_syntax_error(f"a type ({', '.join(VALUE_KINDS)})")
    column = Column(name, scanner.read_token().upper())
    if column.type == "DOUBLE":
        scanner.accept("PRECISION")
    if column.type in ("CHAR", "VARCHAR") and scanner.accept("("):
        if not re.fullmatch(r"[1-9][0-9]{0,8}", scanner.peek()):
            scanner.raise_syntax_error("a length")
        column = replace(column, length=int(scanner.read_token()))
        scanner.expect(")")
    is_key = False
    while True:
        if scanner.accept("NOT", "NULL"):
            column = replace(column, is_required=True)
        elif scanner.accept("PRIMARY", "KEY"):
            is_key = True
        elif not scanner.accept("NULL"):
            return column, is_key


def _parse_alter_table(scanner: Scanner) -> AddColumn | SetRetention:
    scanner.expect("TABLE")
    name = scanner.read_name("table")
    if scanner.accept("SET"):
        return SetRetention(name, _parse_options(scanner))
    if not scanner.accept("ADD"):
        scanner.raise_syntax_error("ADD COLUMN or SET")
    scanner.accept("COLUMN")
    if_not_exists = scanner.accept("IF", "NOT", "EXISTS")
    column, is_key = _parse_column(scanner)
    if is_key or column.is_required:
        reason = "an added column is NULL in the tuples already stored, so it cannot be a key or NOT NULL"
        raise PermanentError(ErrorCode.BAD_DEFINITION, reason, column=column.name)
    return AddColumn(name, column, if_not_exists)


def _parse_options(scanner: Scanner, *boolean_options: str) -> dict[str, float | None]:
    def read_option() -> tuple[str, float | None]:
        if scanner.peek().lower() not in (*_RETENTION_OPTIONS, *boolean_options):
            scanner.raise_syntax_error(" or ".join((*_RETENTION_OPTIONS, *boolean_options)))
        name = scanner.read_token().lower()
        scanner.expect("=")
        if name in boolean_options:
            if scanner.peek().upper() not in ("TRUE", "FALSE"):
                scanner.raise_syntax_error("true or false")
            return name, scanner.read_token().upper() == "TRUE"
        if scanner.accept("NULL"):
            return name, None
        return name, parse_positive_duration(scanner.read_string() or scanner.read_token(), name)

    return dict(scanner.read_parenthesized_list(read_option))


def parse_positive_duration(duration: object, option_name: str) -> float:
    """Return `duration` in seconds. Raises `PermanentError` if it is invalid or zero."""
    # In other systems a retention of 0 means unlimited; here it would delete every tuple.
    if (value := to_seconds(duration, option_name)) == 0:
        raise PermanentError(ErrorCode.BAD_REQUEST, f"{option_name} must be more than 0")
    return value
