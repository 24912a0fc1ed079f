"""A producer or a consumer is live at only one site, wherever its handle, cursor or request is sent."""

import pytest

from rgma import PermanentError
from tests.grid.conftest import GridTable
from tests.harness.load import expect_error, open_declared_producer, pop_exactly
from tests.harness.servlets import EmbeddedServlet
from tests.http.calls import call_api


def get_producer_states(grid, producer_id):
    return list(grid.latest("SELECT servlet, state FROM RgmaProducers WHERE id = ?", [producer_id]))


@pytest.mark.parametrize("name", [None, "sensor"])
def test_handle_is_rejected_at_another_site_and_remains_valid_at_its_origin(create_grid_table, sites, name):
    table = create_grid_table()
    producer = open_declared_producer(sites.get_connection("CERN"), table.name, name=name)
    handle = producer.disconnect()
    with expect_error("other_site", f"producer {producer.id} belongs to site CERN.*{sites['CERN'].url}"):
        sites.get_connection("DESY").reconnect(handle)
    sites.get_connection("CERN").reconnect(handle).insert(table.name, [("CERN", "a", 1)])
    assert get_producer_states(sites.get_connection("RAL"), producer.id) == [("CERN", "live")]
    assert table.get_history_values() == [1]


def test_a_connection_with_several_urls_does_not_retry_a_handle_of_another_site(sites, start_proxy):
    handle = sites.get_connection("CERN").producer().disconnect()
    grid = sites["DESY"].connect([sites["DESY"].url, start_proxy(sites["DESY"]).url], token=sites.registry.token)
    with pytest.raises(PermanentError, match="belongs to site CERN"):
        grid.reconnect(handle)


def test_the_handle_of_a_retired_site_is_accepted_at_another(start_sites):
    sites = start_sites("RAL", "CERN", kind=EmbeddedServlet)
    table, grid = GridTable(sites), sites.get_connection("RAL")
    producer = open_declared_producer(sites.get_connection("CERN"), table.name)
    handle = producer.disconnect()
    grid.retire_site("CERN")
    grid.reconnect(handle).insert(table.name, [("CERN", "a", 1)])
    assert get_producer_states(grid, producer.id) == [("RAL", "live")]
    assert table.get_history_values() == [1]


def test_a_spool_that_moves_to_another_site_gets_another_producer_id(create_grid_table, sites, tmp_path):
    table = create_grid_table()
    for value, site in enumerate(["CERN", "CERN", "DESY"]):
        with open_declared_producer(sites.get_connection(site), table.name, spool=tmp_path / "spool") as producer:
            producer.insert(table.name, [(site, "a", value)])
            assert producer.flush(30) == []
    rows = sites.get_connection("RAL").history(f"SELECT RgmaProducer FROM {table.name} ORDER BY v")
    first_id, second_id, moved_id = (row[0] for row in rows)
    assert first_id == second_id != moved_id


def test_a_consumer_that_is_opened_again_at_another_site_gets_another_id(create_grid_table, sites):
    table = create_grid_table()
    table.publish_values("RAL", 1)
    request = {"sql": table.select_all, "holder": "one-client"}
    authorization = f"Bearer {sites.registry.token}"
    responses = [call_api(sites[site], "POST", "/v1/consumers", request, Authorization=authorization) for site in sites]
    assert len({response.json["id"] for response in responses}) == 3


def test_a_named_consumer_moves_to_another_site_with_its_cursor(create_grid_table, sites):
    table = create_grid_table()
    with sites.get_connection("CERN").continuous(table.select_all, name=table.name) as before_move:
        table.publish_values("RAL", 1, 2)
        assert pop_exactly(before_move, 1)[0].v == 1
    with sites.get_connection("DESY").continuous(
        table.select_all, name=table.name, cursor=before_move.cursor
    ) as after_move:
        assert pop_exactly(after_move, 1)[0].v == 2
        assert after_move.id != before_move.id
