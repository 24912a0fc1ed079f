"""Builds the results of SHOW TABLES, DESCRIBE and SHOW GRANTS."""

from typing import Any

import pyarrow as pa

from rgma import durations
from rgma_servlet.auth.principal import Principal
from rgma_servlet.model.grants import Grant
from rgma_servlet.model.tables import Table
from rgma_servlet.schema.authorization import Authorizer, has_owner_rights, is_grantee
from rgma_servlet.schema.insert_rules import describe_suspension


def _build_text_columns(names: str, rows: list[tuple[Any, ...]]) -> dict[str, pa.Array]:
    return {name: pa.array([row[index] for row in rows], pa.string()) for index, name in enumerate(names.split())}


def list_tables(authorizer: Authorizer, principal: Principal) -> pa.RecordBatch:
    rows = []
    for base_table, view in authorizer.list_accessible_tables(principal):
        table = authorizer.describe_table(principal, (view or base_table).name)
        retentions = (
            retention and durations.format_duration(retention)
            for retention in (table.history_retention, table.latest_retention)
        )
        rows.append(
            (
                table.name,
                ", ".join(table.key) or None,
                *retentions,
                "view" if view else base_table.generator_type or "table",
                table.owner,
            )
        )
    return pa.record_batch(_build_text_columns("name primary_key history_retention latest_retention type owner", rows))


def list_columns(authorizer: Authorizer, principal: Principal, name: str) -> pa.RecordBatch:
    table = authorizer.describe_table(principal, name)
    return pa.record_batch(
        _build_text_columns("name type", [(column.name, column.sql_type) for column in table.published_columns])
        | {
            "key": [column.name in table.key for column in table.published_columns],
            "required": [column.is_required for column in table.published_columns],
        }
    )


def list_grants(authorizer: Authorizer, principal: Principal) -> pa.RecordBatch:
    """Return all grants on the tables that `principal` owns, and those on other tables that apply to it."""
    rows = [
        (
            (view or table).name,
            _describe_privilege(grant, table),
            grant.grantee_type,
            grant.grantee or None,
            grant.predicate,
        )
        for table, view in authorizer.list_accessible_tables(principal)
        for grant in (view or table).grants
        if has_owner_rights(principal, table) or is_grantee(grant, principal)
    ]
    return pa.record_batch(_build_text_columns("name privilege grantee_type grantee predicate", rows))


def _describe_privilege(grant: Grant, table: Table) -> str:
    if grant.allows_overwrite:
        return f"{grant.privilege} WITH OVERWRITE"
    return f"{grant.privilege} (suspended)" if describe_suspension(grant, table) else grant.privilege
