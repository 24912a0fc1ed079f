"""Simulated sites: catalog entries with the coverage that a real servlet would publish."""

from collections.abc import Callable
from typing import Any, cast

import sqlglot

from rgma_servlet.catalog import Replica
from rgma_servlet.catalog.entries import Proposal
from rgma_servlet.grid.coverage import Coverage
from rgma_servlet.schema.manager import SchemaManager
from rgma_servlet.sql import regions
from rgma_servlet.wal.table_log import TableLog


class _InMemoryReplica:
    """A fake catalog replica, which avoids one fsync per producer declaration."""

    is_copy = True
    version = 0

    def __init__(self, site_id: str) -> None:
        self.site_id = site_id
        self.sites: dict[str, Any] = {}
        self.coverage: dict[int, dict[str, Any]] = {}

    def commit(self, proposal: Proposal) -> bool:
        for entry in proposal.entries:
            self.coverage[int(entry.id.partition("/")[0])] = {self.site_id: entry.content}
        return True

    def refresh(self) -> None:
        """Do nothing: there are no other writers."""

    def add_listener(self, listener: Callable[[], None]) -> None:
        """Do nothing: there are no streams to notify."""


class SimulatedSite:
    """A site where each producer declares a different host, which maximizes the size of the coverage entry."""

    def __init__(self, site_index: int, log: TableLog, schema: SchemaManager) -> None:
        self.id, self.name = self.format_id(site_index), f"site{site_index:03}"
        self._log = log
        self._replica = _InMemoryReplica(self.id)
        self._coverage = Coverage(cast(Replica, self._replica), schema)
        self._site_predicate = f"site = '{self.name}'"
        self._declared_count = 0

    @staticmethod
    def format_id(site_index: int) -> str:
        return f"{site_index:016x}"

    def build_coverage_entry(self, producer_count: int) -> list[Any]:
        """Return the catalog's coverage entry after `producer_count` producers have declared the table."""
        (site_box,) = self._parse_region(self._site_predicate)
        while self._declared_count < producer_count:
            predicate = f"{self._site_predicate} AND host = 'wn{self._declared_count:04}.{self.name}'"
            self._coverage.ensure_covered(self._log, predicate, self._parse_region(predicate))
            self._declared_count += 1
            if regions.box_contains(self._coverage.get_by_site(self._log.table)[self.id].boxes[-1], site_box):
                # The coverage includes the whole site, so further declarations change nothing.
                self._declared_count = producer_count
        return list(self._replica.coverage[self._log.table.id][self.id])

    def _parse_region(self, predicate: str) -> regions.Region:
        return regions.compute_region(sqlglot.parse_one(predicate), self._log.table)
