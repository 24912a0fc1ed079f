"""A reference model: applies random operations to a table on a real grid, and tracks what each query must return."""

from dataclasses import dataclass, field
from datetime import timedelta

import pyarrow as pa

from tests.grid.conftest import SITE_NAMES
from tests.grid.selects import COLUMNS, SCHEMA, SelectGenerator, create_duckdb_table, fetch_rows, generate_tuple
from tests.harness.load import open_declared_producer

HOUR_SECONDS = 3600
# Ages lie halfway between whole hours, so that no tuple expires during a test.
_AGES_HOURS, _RETENTIONS_HOURS = (0.5, 1.5, 2.5, 3.5, 5.5), (None, None, 1, 3, 5)
_QUERY_TYPES_BY_KIND = {"full": ("history", "latest"), "history": ("history",), "latest": ("latest",), "resilient": ()}
_QUERY_TYPES = ("history", "latest")


@dataclass
class PublishedTuple:
    values: dict
    age: float
    # The query types for which it was stored, if only to supersede older tuples, and those that must return it.
    stored_for: set = field(default_factory=set)
    visible_to: set = field(default_factory=set)
    # The query types for which its producer stores nothing, so that a new archiver copies it from the log.
    unstored_for: set = field(default_factory=set)

    def mark_stored(self, query_type, retention):
        self.stored_for.add(query_type)
        if retention is None or self.age < retention:
            self.visible_to.add(query_type)


@dataclass
class ArchiverModel:
    query_type: str
    condition: str | None
    retention: int | None


class TableModel:
    def __init__(self, sites, duckdb, rng, name, now):
        self.name, self.operation_log = name, []
        self._sites, self._duckdb, self._rng, self._now = sites, duckdb, rng, now
        self._conditions = SelectGenerator(rng, name, name)
        self._key = rng.choice([("site", "host"), ("host",)])
        self._retention = {query_type: rng.choice(_RETENTIONS_HOURS) for query_type in _QUERY_TYPES}
        self._kinds = rng.choice([["full"], ["full", "full", *_QUERY_TYPES_BY_KIND]])
        self._has_predicate = rng.random() < 0.6
        self._tuples, self._archivers = [], []

    def run_random_operations(self):
        rng = self._rng
        self._execute_sql(f"CREATE TABLE {self.name} ({COLUMNS}, PRIMARY KEY ({', '.join(self._key)}))")
        for query_type, hours in self._retention.items():
            if hours:
                self._execute_sql(f"ALTER TABLE {self.name} SET ({query_type}_retention = '{hours}h')")
        for _ in range(rng.choice([0, 1, 2])):
            self._create_archiver("latest")
        steps = [self._publish_tuples] * 8 + [self._delete_tuples] * rng.randint(0, 2)
        steps += [lambda: self._create_archiver("history")] * rng.randint(1, 3)
        for step in rng.sample(steps, len(steps)):
            step()

    def get_expected_rows(self, query_type):
        tuples = [published for published in self._tuples if query_type in published.stored_for]
        if query_type == "latest":
            by_age = sorted(tuples, key=lambda published: -published.age)  # On a tie, the later insert stays last.
            tuples = {tuple(map(published.values.get, self._key)): published for published in by_age}.values()
        return [published.values for published in tuples if query_type in published.visible_to]

    def _execute_sql(self, sql):
        self.operation_log.append(sql)
        return self._sites.get_connection(self._rng.choice(SITE_NAMES)).execute(sql)

    def _publish_tuples(self):
        rng = self._rng
        site, kind = rng.choice(SITE_NAMES), rng.choice(self._kinds)
        producer_retentions = {
            query_type: hours
            for query_type in _QUERY_TYPES_BY_KIND[kind]
            if rng.random() < 0.3 and (hours := rng.choice(_RETENTIONS_HOURS))
        }
        declaration = {
            f"{query_type}_retention": hours * HOUR_SECONDS for query_type, hours in producer_retentions.items()
        }
        if self._has_predicate:
            declaration["predicate"] = f"site = '{site}'" + rng.choice(["", "", " AND n > 1", " AND host < 'wn2'"])
        tuples = []
        for age in rng.choices(_AGES_HOURS, k=rng.randint(1, 16)):
            site_value = site if self._has_predicate else rng.choice(SITE_NAMES)
            tuples.append(PublishedTuple(generate_tuple(rng, site_value, self._now - timedelta(hours=age)), age))
        tuples = self._filter_tuples(tuples, declaration.get("predicate"))
        self.operation_log.append(f"{len(tuples)} tuples at {site}, of kind {kind}, with {declaration}")
        with open_declared_producer(self._sites.get_connection(site), self.name, declaration, kind=kind) as producer:
            producer.insert(self.name, [published.values for published in tuples])
        for published in tuples:
            published.unstored_for = {*_QUERY_TYPES} - {*_QUERY_TYPES_BY_KIND[kind]}
            for query_type in _QUERY_TYPES_BY_KIND[kind]:
                published.mark_stored(query_type, producer_retentions.get(query_type, self._retention[query_type]))
        for archiver in self._archivers:
            self._archive_tuples(archiver, tuples)
        self._tuples += tuples

    def _create_archiver(self, query_type):
        rng = self._rng
        condition = self._conditions.generate_condition(depth=0) if rng.random() < 0.4 else None
        # It is unspecified whether a tuple that is stored nowhere supersedes an older one.
        if query_type == "latest" and len(self._kinds) > 1 and not self._archivers:
            condition = None
        archiver, site = ArchiverModel(query_type, condition, rng.choice(_RETENTIONS_HOURS)), rng.choice(SITE_NAMES)
        self.operation_log.append(f"{archiver} at {site}")
        self._sites.get_connection(site).archiver(
            f"{self.name}_{len(self._archivers)}",
            f"SELECT * FROM {self.name}" + (f" WHERE {condition}" if condition else ""),
            kind=query_type,
            retention=archiver.retention and archiver.retention * HOUR_SECONDS,
        )
        self._archive_tuples(archiver, [row for row in self._tuples if query_type in row.visible_to | row.unstored_for])
        self._archivers.append(archiver)

    def _archive_tuples(self, archiver, tuples):
        for published in self._filter_tuples(tuples, archiver.condition):
            published.mark_stored(archiver.query_type, archiver.retention)

    def _delete_tuples(self):
        condition = " AND ".join(self._conditions.generate_condition(depth=0) for _ in range(2))
        self._execute_sql(f"DELETE FROM {self.name} WHERE {condition}")
        for published in self._filter_tuples(self._tuples, condition):
            published.visible_to.clear()
            published.unstored_for.clear()

    def _filter_tuples(self, tuples, condition):
        numbered_rows = [published.values | {"number": number} for number, published in enumerate(tuples)]
        create_duckdb_table(self._duckdb, "numbered", numbered_rows, SCHEMA.append(pa.field("number", pa.int64())))
        matching_rows = fetch_rows(self._duckdb, f"SELECT number FROM numbered WHERE {condition or 'true'} ORDER BY 1")
        return [tuples[number] for (number,) in matching_rows]
