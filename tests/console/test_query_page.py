import subprocess

import pytest
from playwright.sync_api import expect

from tests.console.actions import download_csv, get_card, run_sql, select_option, type_sql, wait_for_chart
from tests.harness.servlets import RGMA_COMMAND

pytestmark = pytest.mark.long


def test_typing_pasting_and_tab_work_in_the_sql_box(page, open_console):
    open_console("query")
    sql_box = page.get_by_label("SQL")
    expect(sql_box).to_be_focused()
    page.keyboard.type("SELECT\n6 * 7x")
    for key in ["Backspace", "Shift+Home", "Control+c", "End", "+", "Control+v"]:
        page.keyboard.press(key)
    expect(sql_box).to_have_value("SELECT\n6 * 7+6 * 7")

    run_button = page.get_by_role("button", name="Run")
    for control in [page.get_by_label("Type"), page.get_by_label("Since"), run_button]:
        page.keyboard.press("Tab")
        expect(control).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("cell")).to_have_text(["84"])
    for _ in range(3):
        page.keyboard.press("Shift+Tab")
    expect(sql_box).to_be_focused()
    page.keyboard.type("+1")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("cell")).to_have_text(["85"])
    expect(sql_box).to_have_value("SELECT\n6 * 7+6 * 7+1")


def test_the_csv_equals_the_spreadsheet_format_for_every_type(page, open_console, shared_servlet, grid, create_table):
    table = create_table("n BIGINT, d DATE, t TIME, v DOUBLE, ok BOOLEAN, note TEXT")
    grid.execute(
        f"""INSERT INTO {table} VALUES
        (1, '2026-03-01', '14:30:00', 1, true, '2026-03-01'), (2, '0001-01-01', '00:00:00.04', -1.5e-7, false, ''),
        (3, NULL, NULL, NULL, NULL, NULL), (4, '2026-12-31', '23:59:59', 1e16, true, 'a,"b"'),
        (5, '2026-12-31', '23:59:59', 0, true, '=1'), (-9007199254740993, NULL, NULL, 0.00001234, true, '-Infinity')"""
    )
    sql = f"""SELECT *, v / 0 AS infinite, -v AS negated, sum(n) OVER () AS total, [n, 1] AS numbers, [note] AS notes,
        d::TIMESTAMP - TIMESTAMP '2026-06-01' AS elapsed FROM {table} ORDER BY n"""
    command = [*RGMA_COMMAND, "query", "--history", sql, "--format", "spreadsheet"]
    expected = subprocess.check_output(
        command, env={"RGMA_URL": shared_servlet.url, "RGMA_TOKEN": shared_servlet.token}
    ).decode()
    open_console("query", type="history", sql=sql)
    assert download_csv(page).read_bytes().decode() == expected
    assert "\n1,2026-03-01,14:30:00,1.0,true,'2026-03-01," in expected
    assert ",-7948800.0\n" in expected

    run_sql(page, "SELECT 'note' AS note")
    expect(page.get_by_role("cell")).to_have_text(["note"])
    assert download_csv(page).read_text("utf-8-sig") == 'note\n"note"\n'


def test_reload_and_back_keep_the_sql_and_the_chart_choices(page, open_console, grid, create_table):
    table = create_table("host TEXT, site TEXT, v DOUBLE, w DOUBLE")
    grid.execute(f"INSERT INTO {table} VALUES ('wn1', 'RAL', 1, 2), ('wn2', 'RAL', 3, 4)")
    open_console("query")
    select_option(page, "Type", "history")
    run_sql(page, first_sql := f"SELECT * FROM {table}")
    select_option(page, "Value", "w")
    select_option(page, "Split by", "none")

    def expect_first_query():
        expect(page.get_by_label("SQL")).to_have_value(first_sql)
        expect(page.get_by_label("Type")).to_have_value("history")
        expect(page.locator(".legend bdi")).to_have_text(["w"])

    page.reload()
    expect_first_query()
    run_sql(page, "SELECT 42")
    expect(page.get_by_role("cell")).to_have_text(["42"])
    page.go_back()
    expect_first_query()
    page.go_forward()
    expect(page.get_by_role("cell")).to_have_text(["42"])

    type_sql(page, draft_sql := "SELECT unfinished")
    page.get_by_role("link", name="Overview").click()
    expect(get_card(page, "Tables")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("SQL")).to_have_value(draft_sql)
    page.keyboard.press("End")
    page.keyboard.type(" FROM")
    page.wait_for_url("**unfinished+FROM*")
    page.reload()
    expect(page.get_by_label("SQL")).to_have_value(f"{draft_sql} FROM")
    expect(page.locator("#state")).to_be_empty()  # A draft is not run.
    page.go_back()
    expect(page.get_by_role("cell")).to_have_text(["42"])


@pytest.mark.parametrize("method", ["same tab", "new tab", "link as token"])
def test_signing_in_with_a_link_leads_to_the_shared_query(page, shared_servlet, grid, method):
    page.goto(f"{shared_servlet.url}/#/query?sql=SELECT+6*7")
    expect(page.get_by_label("Token")).to_be_focused()
    if method == "link as token":
        page.keyboard.type(f"{grid.console_link()}\n")
    else:
        page = page.context.new_page() if method == "new tab" else page
        page.goto(grid.console_link())
    expect(page.get_by_label("SQL")).to_have_value("SELECT 6*7")
    expect(page.get_by_role("cell")).to_have_text(["42"])

    page.goto(grid.console_link())
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()


def test_a_link_to_a_page_can_carry_a_token_which_leaves_the_url(page, shared_servlet):
    page.goto(f"{shared_servlet.url}/#/query?sql=SELECT+6*7&token={shared_servlet.token}")
    expect(page.get_by_role("cell")).to_have_text(["42"])
    assert shared_servlet.token not in page.url


def test_a_result_grouped_by_date_is_charted(page, open_console, grid, create_table):
    table = create_table("day DATE, jobs INTEGER")
    grid.execute(f"INSERT INTO {table} VALUES ('2026-03-01', 1), ('2026-03-02', 2), ('2026-03-02', 3)")
    open_console("query", type="history", sql=f"SELECT day, sum(jobs) AS total FROM {table} GROUP BY day")
    wait_for_chart(page, 1)
    trace = page.evaluate("document.querySelector('.plot').data[0]")
    assert (trace["x"], trace["y"]) == (["2026-03-01", "2026-03-02"], [1, 5])
    expect(page.locator(".plot .xtick")).to_contain_text(["Mar 1", "Mar 2"])
    expect(page.locator(".plot .xtick")).to_have_count(2)
