"""Row rules: the predicates of grants and views, which may refer to the principal."""

from collections.abc import Collection
from functools import partial

from sqlglot import exp

from rgma.error_codes import ErrorCode
from rgma.errors import PermanentError
from rgma_servlet.model.tables import Column, Table
from rgma_servlet.sql.parsing import generate_sql, parse_condition
from rgma_servlet.sql.selection import resolve_columns


def bind_rule(text: str, table: Table, principal_name: str, groups: Collection[str]) -> str:
    """Return the rule `text` as SQL over the columns of `table`, with `current_user` and `member_of` substituted."""
    return generate_sql(_parse_rule(text, table, principal_name, groups))


def bind_rule_for_validation(text: str, table: Table) -> str:
    """Return the rule `text` as SQL for a placeholder principal, so that its types can be checked."""
    return generate_sql(_parse_for_any_principal(text, table))


def list_columns(text: str, table: Table) -> list[Column]:
    """Return the columns that the rule `text` reads for any principal, in the order of `table`."""
    names = {node.name for node in _parse_for_any_principal(text, table).find_all(exp.Column)}
    return [column for column in table.published_columns if column.name in names]


def _parse_for_any_principal(text: str, table: Table) -> exp.Expr:
    # Without a group, member_of(column) would become a constant.
    return _parse_rule(text, table, "anyone", ["any group"])


def _parse_rule(text: str, table: Table, principal_name: str, groups: Collection[str]) -> exp.Expr:
    tree = exp.Paren(this=parse_condition(text, partial(_bind_principal, principal_name, groups)))
    resolve_columns(tree, table, table.published_columns, "a row rule")
    return tree


def _bind_principal(principal_name: str, groups: Collection[str], tree: exp.Expr) -> None:
    for node in list(tree.find_all(exp.CurrentUser)):
        node.replace(exp.Literal.string(principal_name))
    for call in reversed(list(tree.find_all(exp.Anonymous))):
        if call.name.lower() == "member_of":
            if len(call.expressions) != 1:
                reason = "member_of takes one argument: a group name, or a column of group names"
                raise PermanentError(ErrorCode.BAD_SQL, reason)
            group_literals = [exp.Literal.string(group) for group in sorted(groups)]
            membership_test = (
                exp.In(this=exp.Paren(this=call.expressions[0]), expressions=group_literals) if groups else exp.false()
            )
            call.replace(exp.Paren(this=membership_test))
