"""Parses access-control statements: GRANT, REVOKE, SHOW GRANTS, CREATE VIEW and DROP VIEW."""

from dataclasses import dataclass

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.model.grants import DELETE, GROUP, INSERT, PUBLIC, SELECT, USER, Grant
from rgma_servlet.sql.ddl_parser import read_new_name
from rgma_servlet.sql.scanner import Scanner


@dataclass(frozen=True)
class ChangeGrants:
    name: str
    grants: tuple[Grant, ...]
    is_revoke: bool


@dataclass(frozen=True)
class CreateView:
    name: str
    table: str
    # None selects all of the table's current columns.
    columns: list[str] | None
    predicate: str | None
    if_not_exists: bool


@dataclass(frozen=True)
class DropView:
    name: str
    if_exists: bool


@dataclass(frozen=True)
class ShowGrants:
    pass


AccessChange = ChangeGrants | CreateView | DropView


def parse_access_statement(sql: str) -> AccessChange | ShowGrants | None:
    """Parse `sql`. Return None for other statement types, and raise `PermanentError` if it is invalid."""
    scanner = Scanner(sql)
    statement: AccessChange | ShowGrants
    if scanner.accept("GRANT"):
        statement = _parse_grants(scanner, is_revoke=False)
    elif scanner.accept("REVOKE"):
        statement = _parse_grants(scanner, is_revoke=True)
    elif scanner.accept("CREATE", "VIEW"):
        statement = _parse_create_view(scanner)
    elif scanner.accept("DROP", "VIEW"):
        if_exists = scanner.accept("IF", "EXISTS")
        statement = DropView(scanner.read_name("view"), if_exists)
    elif scanner.accept("SHOW", "GRANTS"):
        statement = ShowGrants()
    else:
        return None
    scanner.expect_end()
    return statement


def _parse_grants(scanner: Scanner, is_revoke: bool) -> ChangeGrants:
    def read_privilege() -> str:
        if scanner.peek().upper() not in (SELECT, INSERT, DELETE):
            scanner.raise_syntax_error("SELECT, INSERT or DELETE")
        return scanner.read_token().upper()

    def read_grantee() -> tuple[str, str]:
        if scanner.accept(PUBLIC):
            return PUBLIC, ""
        grantee_type = GROUP if scanner.accept(GROUP) else USER
        description = f"{grantee_type.lower()}, in quotes unless it is one word"
        return grantee_type, scanner.read_string() or scanner.read_name(description)

    # GRANT ALL excludes DELETE, which must be granted explicitly.
    is_all_privileges = scanner.accept("ALL", "PRIVILEGES") or scanner.accept("ALL")
    privileges = [SELECT, INSERT, *[DELETE] * is_revoke] if is_all_privileges else scanner.read_list(read_privilege)
    scanner.expect("ON")
    scanner.accept("TABLE")
    name = scanner.read_name("table")
    scanner.expect("FROM" if is_revoke else "TO")
    grantees = scanner.read_list(read_grantee)
    allows_overwrite = not is_revoke and scanner.accept("WITH", "OVERWRITE")
    if allows_overwrite and INSERT not in privileges:
        raise PermanentError(ErrorCode.BAD_SQL, "WITH OVERWRITE applies only to INSERT")
    predicate = scanner.read_remainder("a condition") if not is_revoke and scanner.accept("WHERE") else None
    if predicate and predicate.upper().split()[-2:] == ["WITH", "OVERWRITE"]:
        raise PermanentError(ErrorCode.BAD_SQL, "WITH OVERWRITE must come before WHERE")
    grants = (
        Grant(privilege, *grantee, predicate, allows_overwrite and privilege == INSERT)
        for privilege in privileges
        for grantee in grantees
    )
    return ChangeGrants(name, tuple(grants), is_revoke)


def _parse_create_view(scanner: Scanner) -> CreateView:
    if_not_exists = scanner.accept("IF", "NOT", "EXISTS")
    name = read_new_name(scanner, "view")
    scanner.expect("AS", "SELECT")
    columns = None if scanner.accept("*") else scanner.read_list(lambda: scanner.read_name("column"))
    if not scanner.accept("FROM"):
        scanner.raise_syntax_error("FROM, since a view selects plain columns of one table,")
    table = scanner.read_name("table")
    predicate = scanner.read_remainder("a condition") if scanner.accept("WHERE") else None
    return CreateView(name, table, columns, predicate, if_not_exists)
