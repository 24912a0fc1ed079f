"""Tests of commands sent to the registry of a two-site grid."""

import json
from contextlib import closing

import pytest

from tests.grid.conftest import GridTable
from tests.harness.grids import Sites
from tests.harness.servlets import wait_until


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    with closing(Sites(tmp_path_factory.mktemp("grid"), "RAL", "CERN")) as running_sites:
        yield running_sites


@pytest.fixture
def settings(sites):
    return {"RGMA_URL": sites.registry.url, "RGMA_TOKEN": sites.registry.token}


@pytest.fixture
def load_table(sites):
    table = GridTable(sites)
    table.publish_values("RAL", 1.0)
    table.publish_values("CERN", 2.0)
    return table


def get_records(run_command, *arguments):
    return list(map(json.loads, run_command(*arguments, "--format", "jsonl").stdout.splitlines()))


def get_site_states(run_command):
    return {record["name"]: record["state"] for record in get_records(run_command, "site", "list")}


def test_site_list_and_status_show_sites(run_command, sites):
    listed_sites = [
        (record["name"], record["registry"], record["url"]) for record in get_records(run_command, "site", "list")
    ]
    assert listed_sites == [("CERN", False, sites["CERN"].url), ("RAL", True, sites["RAL"].url)]
    text = " ".join(run_command("status").stdout.split())
    assert "CERN member" in text
    assert "RAL registry live" in text
    assert len(json.loads(run_command("status", "--format", "json").stdout)["sites"]) == 2


def test_status_omits_sites_without_monitor_role(run_command, sites, settings):
    settings["RGMA_TOKEN"] = sites.get_connection("RAL").create_token("user")["token"]
    assert "CERN" not in run_command("status").stdout
    assert "monitor" in run_command("site", "list", code=1).stderr


def test_site_retire_and_undo(run_command, load_table):
    run_command("site", "retire", "CERN")
    assert (get_site_states(run_command)["CERN"], load_table.get_history_values()) == ("retired", [1.0])
    run_command("site", "retire", "CERN", "--undo")
    assert load_table.get_history_values() == [1.0, 2.0]
    assert "did you mean CERN" in run_command("site", "retire", "CERM", code=1).stderr


@pytest.mark.parametrize("flags", ["--latest", "--history", "--continuous --since 1h --max-count 1"])
def test_query_filters_by_producer(run_command, load_table, flags):
    rows = get_records(
        run_command, "query", load_table.select_all, *flags.split(), "--producer", f"{load_table.name}-CERN"
    )
    assert [row["v"] for row in rows] == [2.0]


def test_query_filters_by_several_producers(run_command, load_table):
    flags = "--producer", f"{load_table.name}-CERN", "--producer", f"{load_table.name}-RAL"
    assert len(get_records(run_command, "query", "--history", load_table.select_all, *flags)) == 2
    assert (
        "no producer nobody"
        in run_command("query", "--history", load_table.select_all, "--producer", "nobody", code=1).stderr
    )


@pytest.mark.parametrize("command", ["sql", "query --latest", "query --history", "query --continuous"])
def test_explain_prints_readable_plan_or_rows(run_command, load_table, command):
    arguments = *command.split(), f"explain {load_table.select_all} WHERE site = 'CERN'"
    text = " ".join(run_command(*arguments).stdout.split())
    for expected in (f"Table {load_table.name}", "CERN chosen its coverage may", "RAL skipped", "Runs at CERN: "):
        assert expected in text
    assert ("so far" in text) == ("continuous" in command)
    assert [(row["site"], row["chosen"]) for row in get_records(run_command, *arguments)] == [
        ("CERN", True),
        ("RAL", False),
    ]


def test_explain_escapes_control_characters(run_command, load_table):
    text = run_command(
        "query", "--continuous", f"EXPLAIN {load_table.select_all} WHERE host = ?", "--param", "\x1b[2J"
    ).stdout
    assert "\\x1b[2J" in text
    assert "\x1b" not in text


def test_republisher_list_shows_site(run_command, sites, load_table):
    archiver = sites.get_connection("CERN").archiver("keep", load_table.select_all)
    assert [(record["name"], record["site"]) for record in get_records(run_command, "archiver", "list")] == [
        ("keep", "CERN")
    ]
    archiver.drop()


def test_unreachable_site_fails_query_without_allow_partial(run_command, sites, load_table):
    sites["CERN"].stop()
    try:
        error_message = run_command("query", "--history", load_table.select_all, "--retry-for", 0, code=3).stderr
        partial_result = run_command(
            "query", "--history", f"SELECT v FROM {load_table.name}", "--allow-partial", "--format", "csv"
        )
    finally:
        sites["CERN"].start()
    assert "site CERN" in error_message
    assert "--allow-partial" in error_message
    assert partial_result.stdout == "v\n1.0\n"
    assert "warning: site CERN" in partial_result.stderr
    assert "missing sites: CERN" in partial_result.stderr


def test_republisher_list_shows_unreachable_sites(run_command, sites, load_table):
    def get_unreachable_sites():
        return [record["unreachable"] for record in get_records(run_command, "archiver", "list")]

    archiver = sites.get_connection("RAL").archiver("keep", load_table.select_all)
    assert get_unreachable_sites() == [None]
    sites["CERN"].stop()
    try:
        wait_until(lambda: get_unreachable_sites() == ["CERN"])
    finally:
        sites["CERN"].start()
    archiver.drop()
