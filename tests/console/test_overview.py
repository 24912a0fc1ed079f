import re
import shlex
import subprocess
from contextlib import closing
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from tests.console.actions import get_card, get_metric
from tests.harness.grids import Sites
from tests.harness.servlets import RGMA_COMMAND, EmbeddedServlet, wait_until
from tests.http.calls import call_api

pytestmark = pytest.mark.long

NO_PROBLEMS_TEXT = "No problems in the resources that you can access."


def test_an_empty_servlet_shows_commands_that_create_a_table_and_publish(page, open_console, start_embedded):
    servlet = start_embedded()
    open_console(servlet=servlet, token=servlet.connect().create_token("reader")["token"])
    expect(get_card(page, "Get started")).to_contain_text("GRANT SELECT ON")
    expect(page.get_by_text("CREATE TABLE")).to_have_count(0)

    open_console(servlet=servlet)
    commands = get_card(page, "Get started").locator("pre")
    expect(commands).to_contain_text("CREATE TABLE")
    expect(page.get_by_text(NO_PROBLEMS_TEXT)).to_have_count(0)
    expect(get_metric(page, "Tables")).to_have_count(0)
    for program, *arguments in map(shlex.split, commands.text_content().splitlines()):
        assert program == "rgma"
        subprocess.run(
            [*RGMA_COMMAND, *arguments], env={"RGMA_URL": servlet.url, "RGMA_TOKEN": servlet.token}, check=True
        )
    expect(get_metric(page, "Producers live")).to_contain_text("1 of 1")
    expect(get_card(page, "Get started")).to_have_count(0)

    servlet.clock.advance(601)
    servlet.run_jobs("expiry")
    expect(get_card(page, "Producers").get_by_role("row", name="token:admin")).to_contain_text("idle")
    expect(page.get_by_role("status")).to_have_text(NO_PROBLEMS_TEXT)


def test_instances_of_unreachable_site_remain_listed(page, open_console, tmp_path):
    with closing(Sites(tmp_path, "RAL", "CERN", kind=EmbeddedServlet)) as sites:
        sites.get_connection("RAL").execute("CREATE TABLE beat (n INTEGER)")
        for site in sites:
            producer = sites.get_connection(site).producer(name=f"sensor-{site}")
            producer.declare_table("beat")
        sites.get_connection("CERN").continuous("SELECT * FROM beat", name="reader").close()
        open_console(servlet=sites["RAL"])
        expect(get_metric(page, "Producers live")).to_contain_text("2 of 2")

        sites["CERN"].stop()
        producers, consumers = get_card(page, "Producers"), get_card(page, "Consumers")
        expect(producers.get_by_role("row", name="sensor-CERN")).to_contain_text("unreachable")
        expect(consumers.get_by_role("row", name="reader")).to_contain_text(["unreachable"])
        expect(get_metric(page, "Producers live")).to_contain_text("1 of 2")
        expect(page.get_by_role("alert").get_by_role("listitem")).to_have_text([re.compile("^Site CERN ")])

        page.reload()
        metrics = [get_metric(page, label) for label in ("Producers live", "Tuples per second")]
        for element in (producers, consumers, *metrics):
            expect(element).to_contain_text("Incomplete: no response from CERN")
        page.get_by_role("link", name="beat").click()
        expect(get_card(page, "Published by")).to_contain_text("Incomplete: no response from CERN")

        sites["CERN"].start()
        expect(get_card(page, "Published by").get_by_role("row", name="sensor-CERN")).to_contain_text("live")
        expect(get_card(page, "Published by")).not_to_contain_text("Incomplete")


def test_killing_the_servlet_during_a_stream_leaves_no_old_consumer(page, open_console, start_process):
    servlet = start_process()
    servlet.connect().execute("CREATE TABLE beat (n INTEGER)")
    open_console("query", servlet=servlet, type="continuous", sql="SELECT * FROM beat")
    expect(page.locator("#state")).to_contain_text("live")
    (old_consumer,) = call_api(servlet, "GET", "/v1/status").json["consumers"]
    servlet.stop()
    expect(page.locator("#state")).to_contain_text("reconnecting")
    servlet.start()
    expect(page.locator("#state")).to_contain_text("live")
    wait_until(lambda: old_consumer["id"] not in call_api(servlet, "GET", "/v1/status").body.decode())
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("status")).to_have_text(NO_PROBLEMS_TEXT)
    expect(get_card(page, "Consumers")).not_to_contain_text(old_consumer["id"])


def test_only_a_named_consumer_that_expires_is_an_alarm(page, open_console, start_embedded):
    servlet = start_embedded()
    servlet.connect().execute("CREATE TABLE beat (n INTEGER)")
    for name in (None, "billing"):
        call_api(
            servlet, "POST", "/v1/consumers", {"sql": "SELECT * FROM beat", "name": name, "termination_interval": 60}
        )
    servlet.connect().execute("INSERT INTO beat VALUES (1)")
    servlet.clock.advance(90)
    servlet.run_jobs("expiry")
    open_console(servlet=servlet)
    expect(page.get_by_role("alert").get_by_role("listitem")).to_have_text(["Consumer billing is silent"])


def test_age_is_shown_with_utc_timestamp(page, open_console, start_embedded):
    servlet = start_embedded()
    servlet.connect().execute("CREATE TABLE beat (n INTEGER)")
    servlet.connect().execute("INSERT INTO beat VALUES (1)")
    servlet.clock.advance(3 * 3600)
    page.clock.set_fixed_time(datetime(2026, 3, 2, 1, 0, 59, tzinfo=UTC))
    open_console(servlet=servlet)
    expect(get_card(page, "Producers")).to_contain_text(re.compile(r"3\sh ago\s*2026-03-01 (22:00|21:59):\d\d"))
    expect(get_card(page, "Sites")).to_contain_text(re.compile(r"0\ss ago\s*01:00:59"))


def test_the_banner_shows_the_problems_of_every_site_once(page, open_console, tmp_path):
    with closing(Sites(tmp_path, "RAL", "CERN", "DESY")) as sites:
        grid = sites.get_connection("RAL")
        grid.execute("CREATE TABLE beat (n INTEGER PRIMARY KEY)")
        sites.get_connection("DESY").execute("INSERT INTO beat VALUES (1)")
        grid.watch("overload", "SELECT * FROM beat WHERE n > 4")
        grid.archiver("keep", "SELECT * FROM beat").pause()
        grid.execute("INSERT INTO beat VALUES (2)")
        for line in (b"ups v=0i", b"ups v=1.5"):
            call_api(sites["CERN"], "POST", "/write", line, Authorization=f"Bearer {sites.registry.token}")
        sites["DESY"].stop()

        open_console(servlet=sites["RAL"])
        patterns = ["^Watch overload is failing: .*DESY", "^At CERN, points from admin for table ups ", "^Site DESY "]
        alarms = page.get_by_role("alert").get_by_role("listitem")
        for pattern in patterns:
            expect(alarms.filter(has_text=re.compile(pattern))).to_have_count(1)
        expect(alarms).to_have_count(len(patterns))
        republishers = get_card(page, "Archivers, roll-ups and watches")
        expect(republishers.get_by_role("row", name="overload")).to_contain_text("failing")
        expected_cells = ["keep", "paused", re.compile(r"^\d+\ss$"), re.compile(r"^[12]$"), "archiver", "RAL", "beat"]
        expect(republishers.get_by_role("row", name="keep").get_by_role("cell")).to_have_text(expected_cells)


def test_problems_of_any_type_and_local_republishers_show_while_other_routes_fail(page, open_console, start_embedded):
    servlet = start_embedded()
    servlet.connect().execute("CREATE TABLE beat (n INTEGER)")
    servlet.connect().archiver("keep", "SELECT * FROM beat").pause()
    problems = [{"type": "future_type", "name": "x", "message": f"<b>problem</b> {number}"} for number in range(12)]
    error = {"error": {"code": "busy", "message": "the servlet is busy", "temporary": True}}
    page.route("**/v1/status", lambda route: route.fulfill(json=route.fetch().json() | {"problems": problems}))
    page.route(re.compile("/v1/(instances|archivers)"), lambda route: route.fulfill(status=503, json=error))
    open_console(servlet=servlet)
    failures = [
        f"Cannot list the {list_name}: the servlet is busy" for list_name in ("producers", "consumers", "republishers")
    ]
    messages = [problem["message"] for problem in problems]
    expect(page.get_by_role("alert").get_by_role("listitem")).to_have_text(failures + messages)
    expect(get_metric(page, "Producers live").locator("strong")).to_have_text("\N{EN DASH}")
    expect(get_card(page, "Archivers, roll-ups and watches").get_by_role("row", name="keep")).to_contain_text("paused")
    page.unroute_all(behavior="wait")
