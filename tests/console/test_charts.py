import time

import pytest
from playwright.sync_api import expect

from tests.console.actions import drag_over_chart, get_card, get_chart_values, select_option, wait_for_chart
from tests.harness.servlets import wait_until

pytestmark = pytest.mark.long

PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def publish_samples(grid, create_table):
    """Create a table with `(host, v, offset)` samples. Offset 0 is a full minute, about 10 minutes ago."""

    def create_sample_table(samples):
        table, start = create_table("host TEXT, v DOUBLE"), int(time.time()) // 60 * 60 - 600
        with grid.producer() as producer:
            producer.declare_table(table)
            rows = [(host, value, start + offset) for host, value, offset in samples]
            producer.insert(table, rows, columns=["host", "v", "RgmaTimestamp"])
        return table

    return create_sample_table


def test_an_outage_breaks_the_mean_and_drops_the_count_to_zero(page, open_console, publish_samples):
    offsets = [*range(0, 100, 10), *range(180, 280, 10)]
    open_console("table", name=publish_samples([("wn1", 5, offset) for offset in offsets]))
    wait_for_chart(page, 2)
    assert get_chart_values(page)[1] == [5] * 10 + [None] + [5] * 10

    select_option(page, "Value", "number of tuples")
    wait_for_chart(page, 1)
    (counts,) = get_chart_values(page)
    assert counts[:28] == [1] * 10 + [0] * 8 + [1] * 10
    assert len(counts) >= 59 and set(counts[28:]) == {0}  # The second outage lasts until now.

    select_option(page, "Range", "all")
    wait_until(lambda: get_chart_values(page) == [counts[:28]])
    drag_over_chart(page, 0.2, 0.5)  # This range ends within the outage.
    wait_until(lambda: len(get_chart_values(page)[0]) != 28)
    assert get_chart_values(page)[0][-1] == 0


def test_a_series_that_stops_drops_to_zero_while_others_continue(page, open_console, publish_samples):
    table = publish_samples([("wn1", 1, offset) for offset in range(8)] + [("wn2", 1, 0), ("wn2", 1, 1)])
    open_console("table", name=table)
    select_option(page, "Range", "all")
    select_option(page, "Value", "number of tuples")
    select_option(page, "Split by", "host")
    wait_until(lambda: get_chart_values(page) == [[1] * 8, [1, 1] + [0] * 6])


def test_null_values_are_neither_counted_nor_drawn(page, open_console, publish_samples):
    samples = [("wn1", offset if offset % 50 == 0 else None, offset) for offset in range(150)]
    table = publish_samples(samples + [(f"idle{number}", None, 0) for number in range(9) for _ in range(200)])
    open_console("table", name=table)
    expect(get_card(page, "Over time")).to_contain_text("Mean and range of 3 values in")
    select_option(page, "Split by", "host")
    expect(page.locator(".legend bdi")).to_have_text(["wn1"])
    expect(page.locator(".plot .point")).to_have_count(3)

    open_console("query", type="history", sql=f"SELECT * FROM {table}")
    expect(page.locator(".legend bdi")).to_have_text(["wn1"])
    expect(page.locator(".plot .point")).to_have_count(3)


@pytest.mark.parametrize("rare_host_count", [0, 9])
def test_null_and_the_text_null_are_separate_series(page, open_console, publish_samples, rare_host_count):
    samples = [(host, value, offset) for host, value in [(None, 1), ("", 2), ("null", 3)] for offset in (0, 1)]
    table = publish_samples(samples + [(f"wn{number}", 9, 0) for number in range(rare_host_count)])

    def expect_separate_series():
        wait_for_chart(page, min(3 + rare_host_count, 8))
        assert page.locator(".legend bdi").all_text_contents()[:3] == ["(NULL)", "(empty)", "null"]
        assert get_chart_values(page)[:3] == [[1, 1], [2, 2], [3, 3]]

    open_console("table", name=table)
    select_option(page, "Split by", "host")
    expect_separate_series()
    open_console("query", type="history", sql=f"SELECT * FROM {table}")
    expect(get_card(page, "Chart")).to_be_visible()
    expect_separate_series()


def test_reload_and_back_keep_the_choices_and_the_zoom(page, open_console, publish_samples):
    open_console("table", name=publish_samples([("wn1", 1, offset) for offset in range(500)]))
    choices = {"Value": "number of tuples", "Split by": "host", "Range": "all"}
    for label, option_text in choices.items():
        select_option(page, label, option_text)
    expect(page.locator("div.legend")).to_contain_text("wn1Count of 500 tuples")
    drag_over_chart(page, 0.4, 0.6)
    expect(page.locator("div.legend")).to_contain_text("in buckets of 1 s")
    caption = page.locator("div.legend").text_content()

    def expect_same_chart():
        expect(page.locator("div.legend")).to_have_text(caption)
        for label, option_text in choices.items():
            expect(page.get_by_label(label, exact=True).locator("option:checked")).to_have_text(option_text)

    page.reload()
    expect_same_chart()
    page.get_by_role("link", name="Overview").click()
    expect(get_card(page, "Tables")).to_be_visible()
    page.go_back()
    expect_same_chart()
    page.get_by_role("button", name="Zoom out").click()
    expect(page.locator("div.legend")).to_contain_text("Count of 500 tuples")


@pytest.mark.parametrize("context_options", [PHONE], ids=["phone"])
def test_a_swipe_over_a_chart_scrolls_the_page(page, open_console, publish_samples):
    open_console("table", name=publish_samples([("wn1", 1, offset) for offset in range(50)]))
    wait_for_chart(page, 2)
    area = page.locator(".plot .nsewdrag").bounding_box()
    x, y = area["x"] + area["width"] / 2, area["y"] + area["height"] / 2
    devtools = page.context.new_cdp_session(page)
    for step, event_type in enumerate(["touchStart", *["touchMove"] * 8]):
        devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y - 20 * step}]})
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    wait_until(lambda: page.evaluate("scrollY") > 50)
    expect(page.get_by_role("button", name="Zoom out")).to_be_hidden()


@pytest.mark.parametrize("context_options", [PHONE], ids=["phone"])
def test_a_long_legend_label_takes_one_line_and_keeps_its_end(page, open_console, publish_samples):
    hosts = [f"{'very-long-name.' * 20}wn{number}" for number in (1, 2)]
    open_console("query", type="history", sql=f"SELECT * FROM {publish_samples([(host, 1, 0) for host in hosts])}")
    labels = page.locator(".legend bdi")
    expect(labels).to_have_count(2)
    for label, host in zip(labels.all(), hosts, strict=True):
        assert label.bounding_box()["height"] < 30
        expect(label).to_have_attribute("title", host)
        label.scroll_into_view_if_needed()
        expect(label.locator("span").last).to_be_in_viewport(ratio=0.99)
        expect(label.locator("span").last).to_contain_text(host[-3:])
    assert page.evaluate("document.documentElement.scrollWidth") == 360
