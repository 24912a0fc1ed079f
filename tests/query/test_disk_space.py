"""Disk usage by queries is limited, to reserve space for the logs."""

import shutil

import pytest

from tests.harness.load import expect_error, open_declared_producer

MIB = 1 << 20
SORT_QUERY = "SELECT max(position) FROM (SELECT row_number() OVER (ORDER BY md5((a.n * b.n)::TEXT)) AS position {})"
CROSS_JOIN = "FROM numbers a, numbers b"


def create_numbers(servlet):
    grid = servlet.connect(retry_for=0)
    grid.execute("CREATE TABLE numbers (n INTEGER)")
    open_declared_producer(grid, "numbers").insert("numbers", [(n,) for n in range(1500)])
    return grid


@pytest.fixture
def set_disk_size(monkeypatch):
    """Simulate a disk of a given size that contains only the servlet's temporary files and result files."""
    usage = shutil.disk_usage("/")

    def set_size(servlet, size):
        def get_usage(_):
            paths = [*servlet.data.glob("*.tmp/*"), *servlet.data.glob("answers/*")]
            return usage._replace(free=size - sum(path.stat().st_size for path in paths))

        monkeypatch.setattr(shutil, "disk_usage", get_usage)

    return set_size


def test_a_sort_stops_at_max_spill_size(start_embedded):
    servlet = start_embedded(store_memory="64MiB", max_spill_size="8MiB")
    grid = create_numbers(servlet)
    with expect_error("too_large", "max_spill_size"):
        grid.history(f"SELECT a.n, b.n {CROSS_JOIN}, numbers c ORDER BY a.n * b.n, c.n")
    assert sum(path.stat().st_size for path in servlet.data.glob("*.tmp/*")) == 0
    grid.execute("INSERT INTO numbers VALUES (-1)")
    assert list(grid.history("SELECT count(*) FROM numbers")) == [(1501,)]


def test_spill_limit_tracks_free_disk_space(start_embedded, set_disk_size):
    servlet = start_embedded(store_memory="64MiB")
    grid = create_numbers(servlet)
    set_disk_size(servlet, 16 * MIB)
    servlet.run_jobs()
    with expect_error("too_large", "half of the free disk space"):
        grid.history(SORT_QUERY.format(CROSS_JOIN))
    set_disk_size(servlet, 4096 * MIB)
    servlet.run_jobs()
    assert list(grid.history(SORT_QUERY.format(CROSS_JOIN))) == [(1500 * 1500,)]


def test_result_files_use_at_most_half_of_free_disk_space(start_embedded, set_disk_size):
    servlet = start_embedded()
    grid = create_numbers(servlet)
    set_disk_size(servlet, 24 * MIB)
    with expect_error("too_large", "free disk space"):
        grid.history(f"SELECT a.n {CROSS_JOIN}")
    assert not list(servlet.data.glob("answers/*"))
    for _ in range(3):  # Each result evicts the previous one, which has been fully read.
        assert len(grid.history(f"SELECT a.n {CROSS_JOIN} LIMIT 1000000").to_arrow()) == 1_000_000
        assert len(list(servlet.data.glob("answers/*.arrow"))) == 1
