"""Drives the console with real key and mouse events, and reads its charts."""

from playwright.sync_api import expect


def get_card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def get_metric(page, label):
    return page.locator(".metrics > *").filter(has=page.get_by_text(label, exact=True))


def get_chart_values(page, axis="y"):
    return page.evaluate("(axis) => document.querySelector('.plot')?.data?.map((trace) => trace[axis])", axis)


def wait_for_chart(page, trace_count):
    # wait_for_function uses eval, which the content security policy forbids.
    expect(page.locator(".plot .scatterlayer .trace")).to_have_count(trace_count)


def type_sql(page, sql):
    page.get_by_label("SQL").click()
    page.keyboard.press("Control+a")
    page.keyboard.type(sql)


def run_sql(page, sql):
    type_sql(page, sql)
    page.keyboard.press("Control+Enter")


def select_option(page, label, option_text):
    """Open the list with the mouse, and choose with the arrow keys."""
    control = page.get_by_label(label, exact=True)
    expect(control.get_by_role("option", name=option_text, exact=True)).to_be_attached()
    index = control.get_by_role("option").all_text_contents().index(option_text)
    control.click()
    for key in ["Home", *["ArrowDown"] * index, "Enter"]:
        page.keyboard.press(key)
    expect(control.locator("option:checked")).to_have_text(option_text)


def drag_over_chart(page, start_fraction, end_fraction):
    area = page.locator(".plot .nsewdrag").bounding_box()
    page.mouse.move(area["x"] + area["width"] * start_fraction, area["y"] + 50)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] * end_fraction, area["y"] + 50, steps=3)
    page.mouse.up()


def download_csv(page):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    return download.value.path()
