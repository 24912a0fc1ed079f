from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness.programs import require_program

expect.set_options(timeout=60_000)

# Plotly's stylesheet for maps is blocked intentionally.
_REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation", (event) => {
    if (event.effectiveDirective !== "style-src-elem" || !event.sourceFile.endsWith("plotly.min.js")) {
        throw new Error(`${event.effectiveDirective} blocked ${event.blockedURI}`);
    }
})"""


# Not session-scoped, because Playwright's event loop would then be running during other tests.
@pytest.fixture(scope="module")
def browser():
    executable = require_program("chromium", "chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as chromium:
        yield chromium


@pytest.fixture
def context_options():
    """A test overrides this by parametrization, to emulate a device."""
    return {}


@pytest.fixture
def page(browser, context_options):
    """A browser page. Teardown checks that no script failed or violated the content security policy."""
    failures = []
    with browser.new_context(**context_options) as context:
        context.set_default_timeout(60_000)
        context.add_init_script(_REPORT_VIOLATIONS)
        new_page = context.new_page()
        new_page.on("pageerror", lambda error: failures.append(error))
        yield new_page
    assert failures == []


@pytest.fixture
def open_console(page, shared_servlet):
    """Return a function that signs in and opens a console page."""

    def open_page(path="", servlet=shared_servlet, token=None, **parameters):
        page.goto(f"{servlet.url}/#token={token or servlet.token}")
        page.wait_for_url(f"{servlet.url}/#/")
        if path:
            page.goto(f"{servlet.url}/#/{path}?{urlencode(parameters)}")

    return open_page
