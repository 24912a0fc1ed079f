"""Authorizes DDL statements and applies them to table definitions."""

import logging
from dataclasses import replace
from functools import partial

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.auth.principal import CREATOR, Principal
from rgma_servlet.catalog import StatementKey
from rgma_servlet.model.grants import SELECT, Grant, View
from rgma_servlet.model.tables import Table
from rgma_servlet.schema import insert_rules
from rgma_servlet.schema.authorization import Authorizer, has_owner_rights, project_table
from rgma_servlet.schema.manager import SchemaManager, TableEdit, reject_reserved_name
from rgma_servlet.sql import ddl_parser, row_policies
from rgma_servlet.sql.ddl_parser import AddColumn, CreateTable, DropTable, SetRetention, TableChange
from rgma_servlet.sql.grant_parser import AccessChange, ChangeGrants, CreateView, DropView
from rgma_servlet.sql.selection import SelectionCompiler

log = logging.getLogger(__name__)


class DdlService:
    """Executes CREATE, ALTER, DROP, GRANT and REVOKE. Tables may have up to `max_columns` columns."""

    def __init__(
        self, schema: SchemaManager, authorizer: Authorizer, selection_compiler: SelectionCompiler, max_columns: int
    ) -> None:
        self._schema = schema
        self._authorizer = authorizer
        self._selection_compiler = selection_compiler
        self._max_columns = max_columns

    def execute_statement(
        self, principal: Principal, statement: TableChange | AccessChange, key: StatementKey | None = None
    ) -> bool:
        """Apply `statement` on behalf of `principal`, and return whether the schema changed.

        `key` makes retries idempotent.
        """
        name = statement.table.name if isinstance(statement, CreateTable) else statement.name
        if not isinstance(statement, ChangeGrants):
            reject_reserved_name(name)
        return self._schema.apply_change(partial(self._build_edit, principal, statement), key)

    def ensure_table(self, principal: Principal, table: Table) -> None:
        """Create `table`, or check that the existing table of that name matches it apart from added columns.

        Raises `PermanentError` (`table_exists`) if the definitions differ.
        """
        statement = CreateTable(table, if_not_exists=True)
        if not self._schema.find_by_name(table.name) and self.execute_statement(principal, statement):
            log.info("%s created table %s", principal.name, table.name)
        existing = self._authorizer.authorize_insert(principal, table.name).table
        if _get_table_signature(existing.truncate_columns(len(table.columns))) != _get_table_signature(table):
            reason = f"table {existing.name} exists with other columns or another key; see DESCRIBE {existing.name}"
            raise PermanentError(ErrorCode.TABLE_EXISTS, reason)

    def check_agent_keys(self, principal: Principal, base_table: Table, planned_table: Table) -> None:
        """Raise unless `principal` may extend `base_table` to `planned_table`.

        With `merge_fields`, any principal that may insert can add columns.
        """
        if len(planned_table.columns) > len(base_table.columns):
            if not base_table.merge_fields:
                self._get_owned_table(principal, base_table.name)
            self._check_column_limit(planned_table)
        # Keys that differ in letter case can share a column, so max_columns alone does not bound their number.
        if len(planned_table.agent_keys) > (max_key_count := 2 * max(self._max_columns, len(base_table.columns))):
            reason = f"{base_table.name} may have {max_key_count:,} different tags and fields"
            raise PermanentError(ErrorCode.TOO_LARGE, reason)

    def _build_edit(self, principal: Principal, statement: TableChange | AccessChange) -> TableEdit:
        match statement:
            case CreateTable():
                return self._create_table(principal, statement)
            case CreateView():
                return self._create_view(principal, statement)
            case DropTable(if_exists=True) | DropView(if_exists=True) if not self._schema.find_by_name(statement.name):
                return TableEdit(None, None)
        table, view = self._get_owned_table(principal, statement.name)
        if not isinstance(statement, ChangeGrants) and isinstance(statement, DropView) != (view is not None):
            object_type = "view" if view else "table"
            applicable_statements = "DROP VIEW and GRANT" if view else "DROP TABLE and ALTER TABLE"
            reason = f"{(view or table).name} is a {object_type}, to which {applicable_statements} apply"
            raise PermanentError(ErrorCode.BAD_SQL, reason)
        match statement:
            case DropTable():
                return self._schema.build_drop_edit(table)
            case DropView():
                remaining_views = tuple(other_view for other_view in table.views if other_view != view)
                return TableEdit(table, replace(table, views=remaining_views))
            case SetRetention():
                return TableEdit(table, ddl_parser.apply_options(table, statement.retentions))
            case AddColumn():
                return TableEdit(table, self._add_column(table, statement))
            case ChangeGrants():
                return TableEdit(table, self._update_grants(table, view, statement))

    def _get_owned_table(self, principal: Principal, name: str) -> tuple[Table, View | None]:
        table_log, view = self._authorizer.resolve_name(principal, name)
        if not has_owner_rights(principal, table_log.table):
            reason = f"{principal.name} may not change {name}; only its owner or an administrator may"
            raise PermanentError(ErrorCode.FORBIDDEN, reason)
        return table_log.table, view

    def _is_name_available(self, name: str, if_not_exists: bool) -> bool:
        if (name_entry := self._schema.find_by_name(name)) and not if_not_exists:
            object_type, existing = ("view", name_entry[1]) if name_entry[1] else ("table", name_entry[0].table)
            raise PermanentError(ErrorCode.TABLE_EXISTS, f"{object_type} {existing.name} exists already")
        return not name_entry

    def _create_table(self, principal: Principal, statement: CreateTable) -> TableEdit:
        if not self._is_name_available(statement.table.name, statement.if_not_exists):
            return TableEdit(None, None)
        principal.require_role(CREATOR, "create tables")
        return TableEdit(None, self._check_column_limit(replace(statement.table, owner=principal.name)))

    def _add_column(self, table: Table, statement: AddColumn) -> Table:
        if table.generator_type:
            reason = f"the columns of {table.name} come from its {table.generator_type}"
            raise PermanentError(ErrorCode.BAD_DEFINITION, reason)
        existing_names = {column.name.lower() for column in table.columns}
        if statement.if_not_exists and statement.column.name.lower() in existing_names:
            return table
        ddl_parser.check_columns(columns := (*table.columns, statement.column))
        return self._check_column_limit(replace(table, columns=columns))

    def _check_column_limit(self, table: Table) -> Table:
        if len(table.columns) > self._max_columns:
            reason = f"the table has {len(table.columns):,} columns; the limit is {self._max_columns:,} (max_columns)"
            raise PermanentError(ErrorCode.TOO_LARGE, reason)
        return table

    def _create_view(self, principal: Principal, statement: CreateView) -> TableEdit:
        table, source_view = self._get_owned_table(principal, statement.table)
        if source_view:
            reason = f"{source_view.name} is a view; a view selects from a table"
            raise PermanentError(ErrorCode.UNSUPPORTED_SQL, reason)
        if not self._is_name_available(statement.name, statement.if_not_exists):
            return TableEdit(None, None)
        # The timestamp and metadata columns are always included, so selecting them has no effect.
        visible_table = project_table(None, table)
        named_columns = map(visible_table.get_column, statement.columns or ())
        selected_columns = [column for column in named_columns if column in visible_table.columns]
        if statement.columns and not selected_columns:
            raise PermanentError(ErrorCode.BAD_DEFINITION, "a view must select at least one declared column")
        ddl_parser.check_columns(selected_columns)
        self._check_rule(statement.predicate, visible_table)
        column_names = tuple(column.name for column in selected_columns or visible_table.columns)
        view = View(statement.name, column_names, statement.predicate)
        return TableEdit(table, replace(table, views=(*table.views, view)))

    def _update_grants(self, table: Table, view: View | None, statement: ChangeGrants) -> Table:
        changed_grants = {grant.key: grant for grant in statement.grants}
        existing_grants = {grant.key: grant for grant in (view or table).grants}
        if statement.is_revoke:
            # Without this error, revoking from a misspelled name would appear to succeed.
            for grant in statement.grants:
                if not any(key[1:] == grant.key[1:] for key in existing_grants.keys() & changed_grants.keys()):
                    reason = f"{_describe_grantee(grant)} has no such grant; see SHOW GRANTS"
                    raise PermanentError(ErrorCode.NO_SUCH_GRANT, reason)
            grants = tuple(grant for key, grant in existing_grants.items() if key not in changed_grants)
        else:
            if any(grant.privilege != SELECT for grant in statement.grants):
                reject_reserved_name(statement.name)
                if view:
                    reason = f"{view.name} is a view, on which only SELECT can be granted"
                    raise PermanentError(ErrorCode.BAD_SQL, reason)
            self._check_rule(statement.grants[0].predicate, project_table(view, table))
            insert_rules.check_grants(statement.grants, table)
            grants = tuple((existing_grants | changed_grants).values())
        if view is None:
            return replace(table, grants=grants)
        views = (replace(view, grants=grants) if other_view == view else other_view for other_view in table.views)
        return replace(table, views=tuple(views))

    def _check_rule(self, text: str | None, table: Table) -> None:
        if text is not None:
            self._selection_compiler.compile_predicate(row_policies.bind_rule_for_validation(text, table), table)


def _describe_grantee(grant: Grant) -> str:
    return f"{grant.grantee_type.lower()} {grant.grantee}" if grant.grantee else grant.grantee_type


def _get_table_signature(table: Table) -> object:
    columns = [(column.name.lower(), column.kind, column.length) for column in table.columns]
    return columns, [name.lower() for name in table.key]
