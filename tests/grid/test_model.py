"""After random inserts, archivers and deletes at three sites, each query returns the same rows as one DuckDB."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import duckdb
import pytest

from tests.grid.conftest import SITE_NAMES
from tests.grid.model import TableModel
from tests.grid.selects import (
    SCHEMA,
    SelectGenerator,
    assert_same_rows,
    connect_reference_duckdb,
    create_duckdb_table,
    fetch_rows,
    get_seeds,
)

_SEEDS, _QUERIES_PER_SEED = get_seeds(3), 30


class Trial:
    """Two modelled tables. The first also has a view, and a reader that is restricted by a row rule."""

    def __init__(self, sites, reader_connections, seed):
        self._sites, self._reader_connections, self._rng = sites, reader_connections, random.Random(seed)
        self._duckdb, self._now = connect_reference_duckdb(), datetime.now(UTC).replace(microsecond=0)
        self.models = [TableModel(sites, self._duckdb, self._rng, f"model{seed}{suffix}", self._now) for suffix in "tu"]
        self._first_table, self._second_table = (model.name for model in self.models)
        conditions = SelectGenerator(self._rng, self._first_table, self._second_table)
        self._view = f"model{seed}v"
        self._view_condition, self._row_rule = conditions.generate_condition(), conditions.generate_condition()

    def create_tables(self):
        for model in self.models:
            model.run_random_operations()
        for statement in (
            f"CREATE VIEW {self._view} AS SELECT {', '.join(SCHEMA.names[:-1])} FROM {self._first_table} "
            f"WHERE {self._view_condition}",
            f"GRANT SELECT ON {self._first_table} TO modelReader WHERE {self._row_rule}",
            f"GRANT SELECT ON {self._second_table} TO modelReader",
        ):
            self._sites.get_connection("RAL").execute(statement)

    def compare_random_query(self):
        """Compare one random query with the reference. Return the features that it exercised."""
        rng, site = self._rng, self._rng.choice(SITE_NAMES)
        query_type = rng.choice(["history", "history", "latest"])
        access_path = rng.choice(["table"] * 4 + ["view", "rule"])
        bounds = {name: self._choose_timestamp() for name in ("since", "until") if rng.random() < 0.2}
        time_terms = [
            f"@RgmaTimestamp {operator} '{self._choose_timestamp().isoformat()}'"
            for operator in (">", ">=", "<", "<=", "=")
        ]
        first_table = self._view if access_path == "view" else self._first_table
        select = SelectGenerator(rng, first_table, self._second_table, time_terms).generate_select()
        visible_condition = {"table": "true", "view": self._view_condition, "rule": self._row_rule}[access_path]
        self._load_reference_table(
            first_table, self.models[0].get_expected_rows(query_type), visible_condition, **bounds
        )
        self._load_reference_table(self._second_table, self.models[1].get_expected_rows(query_type), "true", **bounds)
        try:
            expected = fetch_rows(self._duckdb, select.sql)
        except duckdb.Error:
            return set()
        grid = self._reader_connections[site] if access_path == "rule" else self._sites.get_connection(site)
        plan = list(self._sites.get_connection(site).execute(f"EXPLAIN {query_type} {select.sql}"))
        context = [
            f"{query_type} at {site}, {bounds}, row filter {visible_condition}",
            *self.models[0].operation_log,
            *self.models[1].operation_log,
            *plan,
        ]
        assert_same_rows(
            getattr(grid, query_type)(select.sql, **bounds), expected, select, "\n".join(map(str, context))
        )
        return {"compared", access_path, *["rows"] * bool(expected), *_get_plan_features(plan, query_type)}

    def _choose_timestamp(self):
        return self._now - timedelta(hours=self._rng.choice([0.5, 1, 1.5, 2.5, 3.5, 4, 5.5]))

    def _load_reference_table(self, name, tuples, visible_condition, since=None, until=None):
        rows_since = [row for row in tuples if not (since and row["RgmaTimestamp"] < since)]
        create_duckdb_table(
            self._duckdb, name, [row for row in rows_since if not (until and row["RgmaTimestamp"] >= until)]
        )
        self._duckdb.execute(f"DELETE FROM {name} WHERE ({visible_condition}) IS NOT TRUE")


def _get_plan_features(plan, query_type):
    for row in plan:
        if row.runs and any(word in row.runs for word in ("RgmaState", "RgmaKey", "DISTINCT", "LIMIT")):
            yield "reduced"
        if row.chosen and row.archiver:
            yield f"{query_type} archiver"
        if row.chosen and not row.runs:
            yield f"{query_type} merged"
        if not row.chosen and not row.archiver:
            yield "site skipped"


@pytest.mark.timeout(150 * len(_SEEDS))
def test_grid_results_match_single_database(sites):
    token = sites.get_connection("RAL").create_token("modelReader")["token"]
    reader_connections, feature_counts = {site: sites.connect_as(site, token) for site in SITE_NAMES}, Counter()
    for seed in _SEEDS:
        print("seed", seed)
        trial = Trial(sites, reader_connections, seed)
        trial.create_tables()
        for _ in range(_QUERIES_PER_SEED):
            feature_counts.update(["generated", *trial.compare_random_query()])
        for model in trial.models:
            sites.get_connection("RAL").execute(f"DROP TABLE {model.name}")
    min_fractions = {"compared": 0.9, "rows": 0.6, "reduced": 0.2, "history archiver": 0.25, "site skipped": 0.02}
    min_fractions |= dict.fromkeys(["view", "rule", "latest archiver", "history merged", "latest merged"], 0.05)
    assert {
        name: feature_counts[name]
        for name, fraction in min_fractions.items()
        if feature_counts[name] < fraction * feature_counts["generated"]
    } == {}, feature_counts
