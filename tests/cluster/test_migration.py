"""`rgma move`, and sites that share a cluster."""

import signal
from contextlib import closing

import pytest

from rgma_servlet.cluster.file_replication import PostgresFileReplicator
from rgma_servlet.cluster.jetstream import JetStream, Stream
from tests.harness.clusters import ClusteredEmbeddedServlet, flush_store
from tests.harness.load import (
    NO_REPLAY_SETTINGS,
    SELECT_ALL,
    connect_with_load_table,
    expect_error,
    get_log_range,
    open_declared_producer,
    pop_exactly,
    publish_values,
    query_history_values,
    run_trim_jobs,
)
from tests.harness.servlets import EmbeddedServlet
from tests.maintenance.commands import run_command


def format_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def run_move(direction, data, settings, exit_code=0):
    return run_command("move", direction, "--data", data, *format_flags(settings), exit_code=exit_code)


def test_move_in_and_out_preserves_client_state(tmp_path, cluster_settings, monkeypatch):
    identities_sql = "SELECT v, RgmaTupleId FROM load ORDER BY v"
    with closing(EmbeddedServlet(first_directory := tmp_path / "first", name="RAL", **NO_REPLAY_SETTINGS)) as servlet:
        (grid := connect_with_load_table(servlet)).execute("GRANT SELECT ON load TO alice")
        alice = grid.create_token("alice")["token"]
        (producer := open_declared_producer(grid)).insert("load", [("b", 0)], key="first")
        publish_values(producer, 1)
        grid.continuous(SELECT_ALL, name="alarms")
        publish_values(producer, 2)
        run_trim_jobs(servlet)
        assert get_log_range(grid)[0] > 0
        expected_rows, handle = list(grid.history(identities_sql)), producer.disconnect()
        assert "another servlet is running" in run_move("--in", first_directory, cluster_settings, exit_code=1)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PostgresFileReplicator, "replicate", lambda *_: 1 / 0)
        run_move("--in", first_directory, cluster_settings)
    assert "only partly moved in" in run_move("--out", tmp_path / "early", cluster_settings, exit_code=1)
    run_move("--in", first_directory, cluster_settings)
    assert "only a working copy" in run_move("--in", first_directory, cluster_settings, exit_code=1)

    def check_client_state(servlet, value):
        producer = (grid := servlet.connect()).reconnect(handle)
        producer.insert("load", [("b", 0)], key="first")
        publish_values(producer, value)
        assert list(servlet.connect(token=alice).history(identities_sql))[:3] == expected_rows
        assert query_history_values(grid) == list(range(value + 1))
        consumer = grid.continuous(SELECT_ALL, name="alarms")
        assert [row.v for row in pop_exactly(consumer, value - 1)] == list(range(2, value + 1))

    with closing(ClusteredEmbeddedServlet(tmp_path / "second", takeover_after=1, **cluster_settings)) as servlet:
        check_client_state(servlet, 3)
        assert "is active" in run_move("--out", tmp_path / "third", cluster_settings, exit_code=1)
    run_move("--out", third_directory := tmp_path / "third", cluster_settings)
    assert "is sound" in run_command("check", "--data", third_directory)
    assert "moved out" in run_move("--out", tmp_path / "fourth", cluster_settings, exit_code=1)
    with closing(EmbeddedServlet(third_directory, name="RAL", registry="self")) as servlet:
        check_client_state(servlet, 4)
    run_move("--in", third_directory, cluster_settings)
    with closing(ClusteredEmbeddedServlet(third_directory, **cluster_settings)) as servlet:
        check_client_state(servlet, 5)


def test_move_overwrites_neither_directory_nor_cluster(tmp_path, cluster_settings):
    EmbeddedServlet(standalone_directory := tmp_path / "standalone", name="RAL").close()
    with expect_error("bad_setting", "rgma move --in"):
        ClusteredEmbeddedServlet(standalone_directory, **cluster_settings)
    assert "has a site RAL already" in run_move("--in", standalone_directory, cluster_settings, exit_code=1)
    assert "a standalone servlet's data" in run_move("--out", standalone_directory, cluster_settings, exit_code=1)
    assert "is sound" in run_command("check", "--data", standalone_directory)


def test_site_with_lost_streams_does_not_start_until_repaired(tmp_path, cluster_settings, nats):
    existing_streams = nats.get_streams().keys()
    with closing(ClusteredEmbeddedServlet(tmp_path / "first", **cluster_settings)) as servlet:
        publish_values(open_declared_producer(grid := connect_with_load_table(servlet)), 1, 2)
        flush_store(servlet)
    with closing(JetStream(nats.urls, None)) as jetstream:
        for name in nats.get_streams().keys() - existing_streams:
            Stream(jetstream, name.replace("_", ".")).delete()
    flags = format_flags(cluster_settings)
    output = run_command("serve", "--data", tmp_path / "second", "--port", 0, *flags, exit_code=1)
    assert "rgma move --out" in output
    run_move("--out", third_directory := tmp_path / "third", cluster_settings)
    run_command("check", "--data", third_directory, "--repair")
    run_move("--in", third_directory, cluster_settings)
    with closing(ClusteredEmbeddedServlet(tmp_path / "fourth", **cluster_settings)) as servlet:
        publish_values(open_declared_producer(grid := servlet.connect()), 3)
        assert query_history_values(grid) == [1, 2, 3]


def test_sites_sharing_a_cluster_form_one_virtual_database(start_site):
    first_site, second_site = start_site(name="RAL1"), start_site(name="RAL2")
    first_site.add_servlet(), second_site.add_servlet()
    grid = connect_with_load_table(first_site)
    consumer = grid.continuous(SELECT_ALL)
    producers = [open_declared_producer(site.connect(token=first_site.token)) for site in (first_site, second_site)]
    publish_values(producers[1], 1)
    second_site.add_servlet()
    second_site.servlets[0].stop()
    publish_values(producers[0], 2)
    second_site.wait_for_active()
    publish_values(open_declared_producer(second_site.connect(token=first_site.token)), 3)
    assert sorted(row.v for row in pop_exactly(consumer, 3)) == query_history_values(grid) == [1, 2, 3]


def test_clustered_site_joins_external_registry(start_site, start_process, tmp_path):
    grid = connect_with_load_table(registry := start_process(name="CERN"))
    (token_file := tmp_path / "site.token").write_text(grid.create_token("RAL", roles=["site"])["token"])
    site = start_site(registry=registry.url, token_file=token_file)
    active, _ = site.add_servlet(), site.add_servlet()
    publish_values(producer := open_declared_producer(site_grid := site.connect()), 1)
    active.process.send_signal(signal.SIGTERM)
    publish_values(producer, 2)
    assert query_history_values(grid) == query_history_values(site_grid) == [1, 2]
