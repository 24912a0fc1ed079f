"""Derives from the catalog the definition of everything that has rows in the store."""

from collections.abc import Mapping
from dataclasses import replace

from rgma_servlet.model.republishers import WATCH
from rgma_servlet.model.tables import Table
from rgma_servlet.republishers.alarm_table import build_alarm_table


def build_stored_tables(catalog_tables: Mapping[int, Table | None]) -> dict[int, Table]:
    """Return the tables and the republishers' tables, by their id in the store. A republisher's is named after it."""
    tables = {table.id: table for table in catalog_tables.values() if table}
    for republisher in [republisher for table in tables.values() for republisher in table.republishers]:
        if source := tables.get(republisher.source_id):
            table = build_alarm_table(source, republisher.id) if republisher.type == WATCH else source
            tables[republisher.id] = replace(table, id=republisher.id, name=str(republisher))
    return tables
