"""The memory of DuckDB's cache of Parquet footers."""

import math

import pyarrow as pa
import pyarrow.parquet as pq

from rgma_servlet.common.clock import Clock
from rgma_servlet.store.query_engine import QueryEngine
from rgma_servlet.store.spill import SpillLimit

CACHE_SIZE_SQL = "SELECT memory_usage_bytes FROM duckdb_memory() WHERE tag = 'OBJECT_CACHE'"


def test_full_footer_cache_is_cleared_once_no_connection_is_open(tmp_path):
    for name, row_count in (("small", 1), ("large", 500)):
        table = pa.table({f"c{index}": [1.5] * row_count for index in range(100)})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=1)
    engine = QueryEngine(tmp_path, SpillLimit(tmp_path / "spill", 1 << 30), 128 << 20, Clock())

    def query_value(sql):
        with engine.open_connection(math.inf, None) as connection:
            return connection.sql(sql).fetchall()[0][0]

    assert query_value(f"SELECT max(c1) FROM '{tmp_path}/small.parquet'") == 1.5
    engine.check_footer_cache()
    assert query_value(CACHE_SIZE_SQL) > 0
    with engine.open_connection(math.inf, None) as open_connection:
        assert query_value(f"SELECT max(c1) FROM '{tmp_path}/large.parquet'") == 1.5
        engine.check_footer_cache()
        assert query_value(CACHE_SIZE_SQL) > 4 << 20
        assert open_connection.sql("SELECT 1").fetchall() == [(1,)]
    assert query_value(CACHE_SIZE_SQL) == 0
    assert query_value(f"SELECT count(*) FROM '{tmp_path}/large.parquet'") == 500
    engine.close()
