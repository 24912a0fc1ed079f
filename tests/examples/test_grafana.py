"""The manual's Grafana section, on PostgreSQL. Grafana is not run: the test expands its macros."""

import re
import shlex
from datetime import UTC, datetime

import psycopg
import pytest
from click.testing import CliRunner

from rgma_cli.main import root_group
from tests.docs.pages import extract_examples

PAGE = "docs/how-to/archive-to-postgresql.md"


def expand_macros(query):
    query = re.sub(
        r"\$__timeGroupAlias\((.*?), \$__interval\)", r'floor(extract(epoch from \1)/60)*60 AS "time"', query
    )
    return re.sub(r"\$__timeFilter\((.*?)\)", r"\1 BETWEEN '2024-03-01T00:00:00Z' AND '2024-03-02T00:00:00Z'", query)


def test_panel_queries_run_with_reader_privileges(postgres, start_process):
    servlet = start_process(stores=f"warehouse={(url := postgres.create_database())}")
    environment = {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}
    for line in extract_examples(PAGE, "sh").splitlines():
        result = CliRunner().invoke(root_group, shlex.split(line)[1:], env=environment)
        assert result.exit_code == 0, result.output
    *setup, chart_sql, table_sql, _ = extract_examples(PAGE, "sql").split(";")
    postgres.execute(url, ";".join(setup))

    # Insert after the GRANT, to check that it applies to partitions that are created later.
    grid, noon = servlet.connect(), datetime(2024, 3, 1, 12, tzinfo=UTC)
    for second, load_average in ((10, 1.0), (20, 2.0)):
        insert = "INSERT INTO HostLoad (site, host, load1, cores, RgmaTimestamp) VALUES ('RAL', 'wn1', ?, 4, ?)"
        grid.execute(insert, [load_average, noon.replace(second=second)])
    for archiver in grid.archivers():
        grid.archiver(archiver["name"]).flush()

    reader_url = url.replace("//rgma:", "//grafana:")
    assert postgres.execute(reader_url, expand_macros(chart_sql)) == [(noon.timestamp(), "RAL/wn1", 1.5)]
    assert postgres.execute(reader_url, table_sql) == [("RAL", "wn1", 2.0, 4, noon.replace(second=20))]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        postgres.execute(reader_url, "DELETE FROM load_history")
