"""Pushdown, without a servlet: a query split over three partitions returns the same rows as the original query."""

import random
from datetime import UTC, datetime, timedelta

import duckdb
import pytest

from rgma_servlet.engine import connections
from rgma_servlet.model.tables import Column, Table
from rgma_servlet.sql.pushdown import split_query
from rgma_servlet.sql.query_compiler import compile_query, resolve_query
from tests.grid.conftest import SITE_NAMES
from tests.grid.selects import (
    COLUMNS,
    Select,
    SelectGenerator,
    assert_same_rows,
    connect_reference_duckdb,
    create_duckdb_table,
    fetch_rows,
    generate_tuple,
    get_seeds,
)

_COLUMNS = tuple(Column(*definition.split()) for definition in COLUMNS.split(", "))
_TABLES = {name: Table(name, _COLUMNS, ("host",), len(_COLUMNS)) for name in "tu"}


class PartitionedTables:
    """The tables `t` and `u`, both complete and partitioned by site."""

    def __init__(self, tuples):
        self.duckdb = connect_reference_duckdb()
        for name in _TABLES:
            create_duckdb_table(self.duckdb, name, tuples[name])
            for site in SITE_NAMES:
                create_duckdb_table(self.duckdb, name + site, [row for row in tuples[name] if row["site"] == site])

    def split_query(self, sql):
        return split_query(
            lambda: resolve_query(sql, None, _TABLES.get),
            self._compile_for_site,
            self._compile_for_site(sql),
            self._get_column_types,
        )

    def compare_results(self, select):
        """Assert that the split query returns the expected rows. Return whether any pushdown query reduces rows."""
        expected, (final_query, pushdowns) = fetch_rows(self.duckdb, select.sql), self.split_query(select.sql)
        for name, pushdown in pushdowns.items():
            self.duckdb.execute(
                f"CREATE OR REPLACE TABLE rows_{name} AS FROM ({self._compile_for_site(pushdown.sql)}) LIMIT 0"
            )
            for site in SITE_NAMES:
                self.duckdb.register(
                    "sent", self.duckdb.sql(self._compile_for_site(pushdown.sql, site)).to_arrow_table()
                )
                self.duckdb.execute(f"INSERT INTO rows_{name} FROM sent")
        sql = final_query.build_sql(
            lambda source: pushdowns[source.table.name].build_gathered_sql(f"FROM rows_{source.table.name}")
        )
        assert_same_rows(
            fetch_rows(self.duckdb, sql),
            expected,
            select,
            f"{sql}\n{[pushdown.sql for pushdown in pushdowns.values()]}",
        )
        return any(pushdown.is_reducing for pushdown in pushdowns.values())

    def _compile_for_site(self, sql, site=""):
        return compile_query(sql, None, _TABLES.get).build_sql(lambda source: f"FROM {source.table.name}{site}")

    def _get_column_types(self, sql):
        with connections.convert_errors():
            relation = self.duckdb.sql(sql)
            return list(zip(relation.columns, map(str, relation.types), strict=True))


def generate_tuples(rng, count):
    times = [datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=50 * index) for index in range(6)]
    return {
        name: [generate_tuple(rng, rng.choice(SITE_NAMES), rng.choice(times)) for _ in range(count)] for name in "tu"
    }


@pytest.fixture(scope="module")
def partitioned_tables():
    return PartitionedTables(generate_tuples(random.Random(0), 60))


@pytest.mark.parametrize("seed", get_seeds(4))
@pytest.mark.long
def test_random_split_queries_match_the_unsplit_query(seed):
    rng, reduced_count = random.Random(seed), 0
    tables = PartitionedTables(generate_tuples(rng, (60, 5, 25, 0)[seed % 4]))
    generator = SelectGenerator(rng, "t", "u")
    for select in (generator.generate_select() for _ in range(50)):
        try:
            tables.duckdb.sql(select.sql).to_arrow_table()
        except duckdb.Error:
            continue
        reduced_count += tables.compare_results(select)
    assert reduced_count > 10


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT x.site AS site, max(x.v) AS v FROM t x GROUP BY x.site HAVING max(x.v) > 0 ORDER BY x.site",
        "SELECT site, ok, avg(v), grouping(ok) FROM t GROUP BY ROLLUP (site, ok)",
        "SELECT ok, count(DISTINCT host) FROM t GROUP BY GROUPING SETS ((ok), ())",
        "SELECT n % 2, ok, count(*) FROM t GROUP BY ((n % 2), ok)",
        "SELECT count(*), sum(v) FROM t GROUP BY ALL",
        "SELECT 'all' AS scope, ok, count(*) FROM t GROUP BY 1, 2",
        "SELECT ok, count(DISTINCT host) FILTER (WHERE v > 1), any_value(n - n) FROM t GROUP BY ok",
        "SELECT max(m) FROM (SELECT host, count(*) FROM t GROUP BY host) g (h, m)",
        "SELECT 1 + (SELECT count(*) FROM t)",
        "SELECT 0 UNION ALL SELECT count(*) FROM t",
        "SELECT count(*), count_if(ok), sum(n), stddev(v) FROM t WHERE false",
    ],
)
def test_pushdown_reduces_rows(partitioned_tables, sql):
    assert partitioned_tables.compare_results(Select(sql))


@pytest.mark.parametrize(
    ("names", "arguments"),
    [
        ("count sum min max avg mean stddev stddev_pop stddev_samp variance var_pop var_samp", "v"),
        ("count sum min max avg median", "DISTINCT v"),
        ("bit_and bit_or bit_xor", "n"),
        ("bool_and bool_or count_if countif", "ok"),
        ("arg_max arg_min argmax argmin max_by min_by", "nullif(n % 3, 0), n"),
    ],
)
def test_aggregate_is_pushed_down(partitioned_tables, names, arguments):
    for name in names.split():
        select = Select(f"SELECT host, {name}({arguments}) FROM t GROUP BY host")
        assert partitioned_tables.compare_results(select), name


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT n FROM (SELECT * RENAME (n AS v, v AS n) FROM t ORDER BY n DESC LIMIT 3) ORDER BY n",
        "SELECT host, -count(*) AS RgmaKey0 FROM t GROUP BY host ORDER BY t.host",
        "SELECT count(DISTINCT (site, ok)) FROM t",
        "SELECT ok, var_pop(v) FROM t GROUP BY ROLLUP (ok) ORDER BY 1, 2",
        "SELECT 'all', count(*) FROM t WHERE false GROUP BY 1",
    ],
)
def test_pushdown_edge_cases_return_correct_rows(partitioned_tables, sql):
    partitioned_tables.compare_results(Select(sql, is_ordered=True))


def test_variance_of_equal_values_is_exactly_zero():
    tuples = {name: [row | {"v": 0.1} for row in rows] for name, rows in generate_tuples(random.Random(0), 200).items()}
    assert PartitionedTables(tuples).compare_results(
        Select("SELECT host, stddev(v) = 0, var_pop(v) = 0 FROM t GROUP BY host")
    )
