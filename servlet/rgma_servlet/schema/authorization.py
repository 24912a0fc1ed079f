"""Authorization. Access is denied unless a role, table ownership or a grant permits it."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Protocol

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.auth.principal import Principal
from rgma_servlet.model.grants import DELETE, GROUP, INSERT, PUBLIC, SELECT, USER, Grant, View
from rgma_servlet.model.tables import RESERVED_PREFIX, Table, build_unknown_name_error
from rgma_servlet.schema import insert_rules
from rgma_servlet.schema.manager import SchemaManager, reject_reserved_name
from rgma_servlet.sql import row_policies
from rgma_servlet.sql.regions import UNBOUNDED_REGION, Region
from rgma_servlet.sql.selection import Condition, SelectionCompiler
from rgma_servlet.wal.table_log import TableLog

logger = logging.getLogger(__name__)

_ACTIONS = {SELECT: "read", INSERT: "publish to", DELETE: "delete from"}


class AuthorizedTable(NamedTuple):
    """A table or view that a principal is authorized to access, with the principal's row rule."""

    log: TableLog
    # The table or view as the principal sees it, including its row rule.
    table: Table
    # Changes whenever the visible data could change, but not when a column is added.
    permission_hash: str
    # For INSERT: the rule's tag columns, which must match `series`, and the reason if the grant is suspended.
    rule_tags: tuple[str, ...] = ()
    suspension_reason: str | None = None


class OwnedObject(Protocol):
    """A republisher, consumer, clean-up rule or submission."""

    @property
    def owner(self) -> str: ...

    @property
    def groups(self) -> Iterable[str]: ...

    @property
    def roles(self) -> Iterable[str]: ...


def get_owner_principal(owned_object: OwnedObject) -> Principal:
    """Return the owner of `owned_object`, with the groups and roles that it had when it created the object."""
    return Principal(owned_object.owner, frozenset(owned_object.groups), frozenset(owned_object.roles))


def has_owner_rights(principal: Principal, table: Table) -> bool:
    """Return whether `principal` owns `table` or is an administrator."""
    return principal.can_modify(table.owner)


def is_grantee(grant: Grant, principal: Principal) -> bool:
    if grant.grantee_type == GROUP:
        return grant.grantee in principal.groups
    return grant.grantee_type == PUBLIC or (grant.grantee_type, grant.grantee) == (USER, principal.name)


def project_table(view: View | None, table: Table) -> Table:
    """Return `table` with the name and columns of `view`. Without a view, omit a roll-up's state columns."""
    if view is not None:
        return replace(table, name=view.name, columns=tuple(map(table.get_column, view.columns)))
    return table.truncate_columns(sum(not column.name.lower().startswith(RESERVED_PREFIX) for column in table.columns))


class Authorizer:
    """Checks table privileges and compiles row rules, with caching.

    The `authorize_*` methods raise `PermanentError` (`forbidden`) if the privilege is missing.
    """

    def __init__(self, schema: SchemaManager, selection_compiler: SelectionCompiler) -> None:
        self._schema = schema
        self._selection_compiler = selection_compiler
        self._compile_rule_cached = lru_cache(maxsize=20_000)(self._compile_rule)
        self._authorize_cached = lru_cache(maxsize=20_000)(self._authorize_access)
        for reason in self.list_suspension_reasons():
            logger.warning("%s", reason)

    def list_suspension_reasons(self) -> list[str]:
        """Return one message for each suspended INSERT grant."""
        tables = [log.table for log in self._schema.list_logs()]
        reasons = (insert_rules.describe_suspension(grant, table) for table in tables for grant in table.grants)
        return list(filter(None, reasons))

    def authorize_select(self, principal: Principal, name: str) -> AuthorizedTable:
        return self._authorize_cached(self._schema.version, principal, name, SELECT)

    def authorize_insert(self, principal: Principal, name: str) -> AuthorizedTable:
        reject_reserved_name(name)
        return self._authorize_cached(self._schema.version, principal, name, INSERT)

    def authorize_delete(self, principal: Principal, name: str) -> AuthorizedTable:
        reject_reserved_name(name)
        return self._authorize_cached(self._schema.version, principal, name, DELETE)

    def get_rule_condition(self, log: TableLog, rule_sql: str | None) -> Condition | None:
        """Compile the generated SQL `rule_sql` for batches of the base table.

        A tuple on which it fails does not match.
        """
        return self._compile_rule_cached(log, rule_sql) if rule_sql else None

    def get_rule_region(self, log: TableLog, rule_sql: str | None) -> Region:
        """Return a region that contains every tuple that `rule_sql` can select."""
        return self._compile_rule_cached(log, rule_sql).region if rule_sql else UNBOUNDED_REGION

    def get_row_filter(self, authorized_table: AuthorizedTable) -> Condition | None:
        """Return the compiled row rule, if any. Principals with the same rule share one object."""
        return self.get_rule_condition(authorized_table.log, authorized_table.table.row_rule)

    def resolve_name(self, principal: Principal, name: str) -> tuple[TableLog, View | None]:
        """Look up a table or view without checking privileges, or raise `PermanentError` (`unknown_table`).

        The error suggests only names that `principal` can access.
        """
        if name_entry := self._schema.find_by_name(name):
            return name_entry
        accessible_names = ((view or table).name for table, view in self.list_accessible_tables(principal))
        raise build_unknown_name_error("table", name, accessible_names)

    def list_accessible_tables(self, principal: Principal) -> list[tuple[Table, View | None]]:
        """Return the tables and views on which `principal` has any privilege, sorted by name."""
        all_objects = [(log.table, view) for log in self._schema.list_logs() for view in (None, *log.table.views)]
        accessible_objects = [
            (table, view) for table, view in all_objects if _has_any_privilege(principal, table, view)
        ]
        return sorted(accessible_objects, key=lambda pair: (pair[1] or pair[0]).name.lower())

    def describe_table(self, principal: Principal, name: str) -> Table:
        """Return the definition of a table or view, restricted to what `principal` may see."""
        log, view = self.resolve_name(principal, name)
        if not _has_any_privilege(principal, log.table, view):
            raise _build_forbidden_error(principal, "describe", (view or log.table).name, SELECT)
        table = project_table(view, log.table)
        return replace(table, key=table.key if set(table.key) <= {column.name for column in table.columns} else ())

    def _compile_rule(self, log: TableLog, rule: str) -> Condition:
        return self._selection_compiler.compile_rule(rule, log.table)

    def _authorize_access(
        self, _schema_version: int, principal: Principal, name: str, privilege: str
    ) -> AuthorizedTable:
        log, view = self.resolve_name(principal, name)
        base_table, visible_table = log.table, project_table(view, log.table)
        if privilege != SELECT and (view or base_table.generator_type):
            object_type = "view" if view else base_table.generator_type
            reason = f"{visible_table.name} is a {object_type}, which is read-only; modify its source table instead"
            raise PermanentError(ErrorCode.BAD_REQUEST, reason)
        bound_conditions = []
        if view and view.predicate:
            source_table = project_table(None, base_table)
            bound_conditions = [row_policies.bind_rule(view.predicate, source_table, principal.name, principal.groups)]
        grants: list[Grant] = []
        if not has_owner_rights(principal, base_table):
            grants = [
                grant
                for grant in (view or base_table).grants
                if grant.privilege == privilege and is_grantee(grant, principal)
            ]
            if not grants:
                raise _build_forbidden_error(principal, _ACTIONS[privilege], visible_table.name, privilege)
            bound_conditions += _combine_grant_predicates(grants, visible_table, principal)
        rule = " AND ".join(bound_conditions) or None
        permission_hash = ascii([base_table.id, view and view.columns, rule])
        authorized_table = AuthorizedTable(log, replace(visible_table, row_rule=rule), permission_hash)
        if privilege != INSERT or rule is None:
            return authorized_table
        reasons = filter(None, (insert_rules.describe_suspension(grant, base_table) for grant in grants))
        return authorized_table._replace(
            rule_tags=insert_rules.list_rule_tags(grants, base_table), suspension_reason=next(reasons, None)
        )


def _has_any_privilege(principal: Principal, table: Table, view: View | None) -> bool:
    return has_owner_rights(principal, table) or any(is_grantee(grant, principal) for grant in (view or table).grants)


def _combine_grant_predicates(grants: Iterable[Grant], table: Table, principal: Principal) -> list[str]:
    """Return a list with the OR of the grants' predicates, or an empty list if any grant is unconditional."""
    predicates = [grant.predicate for grant in grants]
    bound_conditions = [
        row_policies.bind_rule(text, table, principal.name, principal.groups) for text in predicates if text
    ]
    return [f"({' OR '.join(bound_conditions)})"] if all(predicates) else []


def _build_forbidden_error(principal: Principal, action: str, name: str, privilege: str) -> PermanentError:
    reason = f"{principal.name} may not {action} {name}; its owner or an administrator can GRANT {privilege} ON {name}"
    return PermanentError(ErrorCode.FORBIDDEN, reason)
