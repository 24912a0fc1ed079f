import json

import pytest


@pytest.fixture
def servlet(start_embedded):
    return start_embedded(name="RAL")


@pytest.fixture
def settings(servlet):
    return {"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}


def test_status_shows_producers_consumer_lag_and_problems(run_command, servlet):
    grid = servlet.connect()
    grid.execute("CREATE TABLE load (host TEXT PRIMARY KEY, v DOUBLE)")
    with grid.continuous("SELECT v FROM load", name="slow"), grid.producer(name="[b]probe") as producer:
        producer.declare_table("load", "host = 'a'", cleanup="v < 0", cleanup_interval=30)
        producer.insert("load", [("a", 1.0)])
        servlet.clock.advance(90)
        servlet.servlet.jobs[0].error = "the disk is full"
        text = " ".join(run_command("status").stdout.split())
        report = json.loads(run_command("status", "--format", "json").stdout)

    for expected in (
        "Servlet RAL",
        "1 problem",
        "job sync is failing: the disk is full",
        "[b]probe full live",
        "slow live 1 0:01:3",
        "30.0s v < 0",
    ):
        assert expected in text
    assert [(consumer["name"], consumer["lag_records"]) for consumer in report["consumers"]] == [("slow", 1)]
    assert "probe" not in run_command("status").stdout
    assert "probe" in run_command("status", "--all").stdout
