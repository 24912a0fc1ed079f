"""Size limits apply to the rows that one site sends to another, as to any result."""

from tests.harness.load import expect_error, open_declared_producer


def test_large_rows_transfer_between_sites_and_oversized_result_is_rejected(sites, create_grid_table):
    text_table, number_table, host = create_grid_table(), create_grid_table(), "x" * 250_000
    text_table.publish_values("CERN", *range(200), host=host)
    open_declared_producer(sites.get_connection("DESY"), number_table.name).insert(
        number_table.name, [("DESY", "a", n) for n in range(3000)]
    )
    grid = sites.get_connection("RAL")
    assert sorted(grid.history(f"SELECT v, upper(host) FROM {text_table.name}")) == [
        (n, host.upper()) for n in range(200)
    ]
    with expect_error("too_large", "store_memory"):
        grid.history(f"SELECT (SELECT max(host) FROM {text_table.name}), v FROM {number_table.name}")
