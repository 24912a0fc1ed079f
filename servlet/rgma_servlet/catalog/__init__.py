"""Metadata shared by all servlets of a grid: tables, tokens, sites and coverage. Each servlet has a replica."""

from rgma_servlet.catalog.entries import StatementKey, TokenRecord
from rgma_servlet.catalog.local import Catalog
from rgma_servlet.catalog.replica import Replica

__all__ = ["Catalog", "Replica", "StatementKey", "TokenRecord"]
