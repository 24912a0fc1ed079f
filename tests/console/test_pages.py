import csv
import re
import time
from contextlib import closing

import pyarrow as pa
from playwright.sync_api import expect

from tests.console.actions import (
    download_csv,
    drag_over_chart,
    get_card,
    get_chart_values,
    run_sql,
    select_option,
    wait_for_chart,
)
from tests.harness.grids import Sites
from tests.harness.servlets import EmbeddedServlet

MARKUP = '<img src=x onerror="document.title=1"><a href="/x">&amp;</a>'


def test_keyboard_sign_in_opens_linked_page_and_revocation_signs_out(page, shared_servlet, grid):
    token = grid.create_token("operator-to-revoke")["token"]
    page.goto(f"{shared_servlet.url}/#/query?sql=SELECT+6*7+AS+answer")
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("token")
    page.keyboard.type(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("cell")).to_have_text("42")

    grid.revoke_token("operator-to-revoke")
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_console_shows_only_authorized_data(page, open_console, grid, create_table):
    granted, hidden = create_table(), create_table()
    grid.execute(f"INSERT INTO {granted} VALUES ('visible', 1), ('hidden', 2)")
    grid.execute(f"GRANT SELECT ON {granted} TO viewer WHERE host = 'visible'")
    open_console(token=grid.create_token("viewer")["token"])
    expect(get_card(page, "Sites")).to_contain_text("requires the monitor role")
    expect(get_card(page, "Producers")).to_contain_text("No producers")
    expect(get_card(page, "Tables").get_by_role("link", name=hidden, exact=True)).to_have_count(0)
    expect(page.get_by_role("status")).to_contain_text("No problems in the resources")
    get_card(page, "Tables").get_by_role("link", name=granted, exact=True).click()
    expect(get_card(page, "Latest tuples").locator("td:first-child")).to_have_text(["visible"])
    expect(get_card(page, "Over time")).to_contain_text("of 1 value ")


def test_overview_shows_alerts(page, open_console, start_embedded):
    servlet = start_embedded()
    grid = servlet.connect()
    grid.execute("CREATE TABLE disk (host TEXT PRIMARY KEY, used DOUBLE)")
    grid.archiver("keep", "SELECT * FROM disk").pause()
    with servlet.connect() as publisher_grid:
        publisher_grid.continuous("SELECT * FROM disk", name="idle-reader").close()
        producer = publisher_grid.producer(name=MARKUP, termination_interval=60)
        producer.declare_table("disk")
        producer.insert("disk", [{"host": "wn1", "used": 0.5}])
        producer.disconnect()
    grid.submit(b"<broken", name="night run")
    servlet.clock.advance(90)
    servlet.run_jobs()
    grid.execute("INSERT INTO disk VALUES " + ", ".join(["('wn2', 1)"] * 120))

    page.set_viewport_size({"width": 360, "height": 700})
    open_console(servlet=servlet)
    expect(page.get_by_role("alert").get_by_role("listitem")).to_contain_text(
        [f"Producer {MARKUP} is silent", "Consumer idle-reader is stalled", "Submission night run has failed"]
    )
    expect(get_card(page, "Archivers, roll-ups and watches")).to_contain_text("keeppaused")
    rate = get_card(page, "Tables").get_by_role("row", name="disk").get_by_role("cell").nth(1)
    expect(rate).to_have_text(re.compile(r"^2(\.02)?$"))  # 120 tuples in the last minute, or also the first.
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    servlet.stop()
    expect(page.get_by_role("alert").first).to_contain_text("the servlet is unreachable. Last updated at")


def test_large_table_chart_is_downsampled_and_preserves_peak(page, open_console, grid, create_table):
    name, row_count, start = create_table(), 200_000, int(time.time()) - 30 * 86_400
    tuples = {
        "host": [f"wn{number % 10}" for number in range(row_count)],
        "v": [99.0 if number == 12_345 else 1.0 for number in range(row_count)],
        "RgmaTimestamp": range(start, start + row_count),
    }
    with grid.producer(name="bulk") as producer:
        producer.declare_table(name)
        producer.insert(name, pa.table(tuples))
        open_console("table", name=name)
        expect(get_card(page, "Published by")).to_contain_text("bulk")
    expect(get_card(page, "Columns").get_by_role("row", name="host")).to_contain_text("key")
    wait_for_chart(page, 2)
    band, mean_values = get_chart_values(page)
    assert (max(band), 100 < len(mean_values) <= 401) == (99, True)

    expect(get_card(page, "Over time")).to_contain_text("in buckets of 10 min")
    drag_over_chart(page, 0.5, 0.6)
    expect(get_card(page, "Over time")).to_contain_text("in buckets of 60 s")
    page.get_by_role("button", name="Zoom out").click()
    expect(get_card(page, "Over time")).to_contain_text("in buckets of 10 min")

    select_option(page, "Split by", "host")
    wait_for_chart(page, 8)
    expect(get_card(page, "Over time")).to_contain_text("the 8 most frequent values of host")


def test_published_text_is_escaped_in_table_chart_and_csv(page, open_console, grid, create_table):
    name = create_table('host TEXT PRIMARY KEY, v DOUBLE, "=n" BIGINT')
    hosts = ["007", MARKUP, "=1+1", "@a", 'b,"é"\nc', "c;=1"]
    grid.execute(f"INSERT INTO {name} VALUES " + ", ".join(["(?, 0.5, -9007199254740993)"] * 6), hosts)
    open_console("query", type="history", sql=f"SELECT * FROM {name} ORDER BY host")
    expect(get_card(page, "Rows").locator("td:first-child")).to_have_text(hosts)
    wait_for_chart(page, 6)
    expect(page.locator(".legend bdi", has_text="img")).to_have_text(MARKUP)
    expect(page.locator("main img, main a")).to_have_count(0)

    with download_csv(page).open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["host", "v", "'=n", "RgmaTimestamp"]
    cells = ["'007", MARKUP, "'=1+1", "'@a", hosts[4], "c;'=1"]
    assert [row[:3] for row in rows] == [[cell, "0.5", "-9007199254740993"] for cell in cells]

    trace_index = page.locator(".legend bdi").all_text_contents().index(MARKUP)
    point = {"curveNumber": trace_index, "pointNumber": 0}
    page.evaluate("(point) => Plotly.Fx.hover(document.querySelector('.plot'), [point])", point)
    # Long names are truncated.
    expect(page.locator(".hoverlayer")).to_contain_text(MARKUP.removesuffix("</a>"))


def test_sql_error_location_is_highlighted(page, open_console, grid, create_table):
    name = create_table()
    grid.execute(f"INSERT INTO {name} VALUES ('wn1', 1)")
    open_console("query")
    for prefix, invalid_text, suffix in [
        ("SELECT 'vv', ", "vv", f" FROM {name}"),
        ("SELECT * FROM ", "nowhere", ""),
        ("SELECT host ", "FORM", f" {name}"),
        (f"SELECT host FROM {name}\n", "WERE", " v > 1"),
        ("SELECT ", "nothing", f"(v) FROM {name}"),
        (f"SELECT v\nFROM {name} WHERE '😀' = ", ",", " 3"),
        ("SELECT ", "'open", ""),
        ("", "DROP", f" TABLE {name}"),
        ("SELECT v + 1, ", "host + 1", f" FROM {name}"),
        ("SELECT *, v * 2, ", "t.host * 2", f" FROM {name} t"),
        ("SELECT avg(v), ", "AVG(host)", f" FROM {name}"),
        (f"SELECT * FROM {name} WHERE v > 4 AND host > 'a' AND ", "host > 4", ""),
        (f"SELECT * FROM {name} WHERE v > 4 AND ", "RgmaTimestamp > 5", ""),
        (f"SELECT * FROM {name} WHERE host LIKE 'a%' OR ", "v NOT LIKE 'a%'", ""),
        (f"SELECT * FROM {name} WHERE v = ", "'high'", ""),
        (f"SELECT * FROM {name} WHERE v = 1 AND ", "host IN (1, 2)", ""),
        ("SELECT ", "CASE WHEN v > 1 THEN host ELSE v END", f" FROM {name}"),
        ("SELECT coalesce(v, 0), ", "coalesce(host, v)", f" FROM {name}"),
        ("SELECT ", "host", f", avg(v) FROM {name}"),
        ("SELECT v, ", "host COLLATE nocase", f" FROM {name}"),
    ]:
        run_sql(page, prefix + invalid_text + suffix)
        expect(page.get_by_role("alert").locator("mark")).to_have_text(invalid_text)
        assert page.get_by_label("SQL").evaluate("(box) => box.value.slice(0, box.selectionStart)") == prefix

    run_sql(page, f"SELECT (v) + (v), (host) + (v) FROM {name}")
    expect(page.get_by_role("alert")).to_contain_text("+(VARCHAR, DOUBLE)")
    expect(page.locator("mark")).to_have_count(0)  # The location is ambiguous, so nothing is marked.


def test_chart_merges_equal_timestamps_and_breaks_line_at_gap(page, open_console, grid, create_table):
    name, start = create_table(), int(time.time()) - 3600
    seconds = [*range(20), 1000, 1001]
    with grid.producer() as producer:
        producer.declare_table(name)
        rows = [("wn", v, start + second) for second in seconds for v in (1, 3)]
        producer.insert(name, rows, columns=["host", "v", "RgmaTimestamp"])
    open_console("query", type="history", sql=f"SELECT * FROM {name}")
    wait_for_chart(page, 2)
    band, mean_values = get_chart_values(page)
    assert (set(band), mean_values) == ({1, 3, None}, [2] * 20 + [None, 2, 2])


def test_remote_consumer_is_listed_once_with_maximum_lag(page, open_console, tmp_path):
    with closing(Sites(tmp_path, "RAL", "CERN", kind=EmbeddedServlet)) as sites:
        sites.join_site("NIKHEF")
        sites.get_connection("RAL").execute("CREATE TABLE beat (n INTEGER)")
        # These servlets run no background job that would notify CERN of a later producer.
        for site in ("RAL", "NIKHEF"):
            sites.get_connection(site).execute("INSERT INTO beat VALUES (0)")
        with sites.get_connection("CERN").continuous("SELECT * FROM beat", name="remote") as consumer:
            for site in ("RAL", "NIKHEF"):
                sites.get_connection(site).execute("INSERT INTO beat VALUES (1)")
                assert consumer.pop(timeout=30)
        sites["NIKHEF"].clock.advance(180)
        open_console(servlet=sites["RAL"])
        expect(get_card(page, "Consumers").get_by_role("cell")).to_have_text(
            ["remote", "stalled", "3 min", "CERN", "beat"]
        )
        sites["RAL"].clock.advance(300)
        expect(get_card(page, "Consumers")).to_contain_text("5 min")
        sites["NIKHEF"].stop()
        expect(page.get_by_role("alert")).to_contain_text("Site NIKHEF is unreachable")


def test_standby_response_is_retried_without_alert(page, open_console, create_table):
    create_table()  # Without a table, the overview has no "Tables" card.
    standby_error = {"error": {"code": "standby", "message": "this servlet is a standby", "temporary": True}}

    def expect_standby_recovery(action, expected_element):
        page.route("**/v1/**", lambda route: route.fulfill(status=503, json=standby_error))
        action()
        expect(page.get_by_role("status").filter(has_text="this servlet is a standby")).to_be_visible()
        expect(page.get_by_role("alert").filter(has_text="standby")).to_have_count(0)
        page.unroute_all(behavior="wait")
        expect(expected_element).to_be_visible()
        expect(page.get_by_text("this servlet is a standby")).to_have_count(0)

    expect_standby_recovery(open_console, get_card(page, "Tables"))
    expect_standby_recovery(lambda: None, get_card(page, "Tables"))
    open_console("query")
    expect(page.get_by_label("SQL")).to_be_visible()
    expect_standby_recovery(lambda: run_sql(page, "SELECT 6 * 7"), page.get_by_role("cell", name="42"))


def test_plan_is_shown_and_shared_link_omits_token(page, open_console, shared_servlet, grid, create_table):
    name = create_table()
    grid.execute(f"INSERT INTO {name} VALUES ('wn1', 1)")
    sql = f"SELECT host FROM {name} WHERE host <> 'a&b #+%'"
    open_console("query", type="continuous", sql=sql)
    expect(page.locator("#state")).to_contain_text("live")
    page.get_by_role("button", name="Plan").click()
    expect(get_card(page, "Plan")).to_contain_text("chosen")
    page.get_by_role("button", name="Share").click()
    link = page.get_by_label("Link").input_value()
    assert shared_servlet.token not in link + page.url

    page.get_by_role("link", name="Overview").click()
    page.goto(link)
    expect(page.get_by_label("SQL")).to_have_value(sql)
    expect(page.get_by_label("Type")).to_have_value("continuous")


def test_live_chart_resumes_after_restart_without_loss_or_duplicates(page, open_console, start_process):
    servlet = start_process()
    grid = servlet.connect()
    grid.execute("CREATE TABLE beat (n INTEGER)")
    grid.execute("INSERT INTO beat VALUES (1)")
    open_console("query", servlet=servlet, type="continuous", since="1h", sql="SELECT * FROM beat")
    wait_for_chart(page, 1)

    page.context.set_offline(True)  # Guarantees that a tuple arrives while the page is disconnected.
    servlet.stop()
    expect(page.locator("#state")).to_contain_text("reconnecting")
    servlet.start()
    grid.execute("INSERT INTO beat VALUES (2)")
    page.context.set_offline(False)
    expect(page.locator("#state")).to_contain_text("live")
    grid.execute("INSERT INTO beat VALUES (3)")
    expect(page.locator(".plot .point")).to_have_count(3)
    assert get_chart_values(page) == [[1, 2, 3]]


def test_theme_defaults_to_system_and_selection_persists(page, shared_servlet):
    page.emulate_media(color_scheme="dark")
    page.goto(shared_servlet.url)
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.get_by_role("button", name="Theme: light")).to_be_visible()
    expect(page.locator("html")).to_have_css("color-scheme", "light")
