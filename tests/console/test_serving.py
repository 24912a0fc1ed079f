import os
import re
import subprocess
from pathlib import Path

import rgma_servlet
from tests.harness.servlets import RGMA_COMMAND
from tests.http.calls import call_api


def test_static_files_need_no_token_and_have_strict_csp(shared_servlet):
    for target, content_type in [("/", "text/html"), ("/console/plotly.min.js", "text/javascript")]:
        response = call_api(shared_servlet, "GET", target, Authorization=None)
        assert (response.status, response.headers.get_content_type()) == (200, content_type)
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert "unsafe" not in response.headers["Content-Security-Policy"]
        assert call_api(shared_servlet, "GET", target, If_None_Match=response.headers["ETag"]).status == 304


def test_no_other_file_is_served(shared_servlet):
    for name in ("nothing.js", "..", "../settings.py", "..%2Fsettings.py"):
        assert call_api(shared_servlet, "GET", f"/console/{name}").status == 404


def test_no_script_parses_strings_as_html():
    scripts = list((Path(rgma_servlet.__file__).parent / "console").glob("*.js"))
    assert scripts
    assert [script.name for script in scripts if re.search(r"HTML|DOMParser|document\.write", script.read_text())] == []


def start_console_command(servlet, *flags, **settings):
    environment = os.environ | {"RGMA_DATA": str(servlet.data)} | settings
    return subprocess.Popen(
        [*RGMA_COMMAND, "console", *flags], env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def test_console_print_requires_valid_token(shared_servlet):
    link, errors = start_console_command(shared_servlet, "--print").communicate()
    assert re.fullmatch(rf"{shared_servlet.url}/#code=[\w-]{{32}}\n", link) and not errors
    rejected_process = start_console_command(shared_servlet, "--print", RGMA_TOKEN="wrong")
    assert (rejected_process.communicate()[0], rejected_process.returncode) == ("", 1)


def test_login_link_is_single_use_and_expires(start_embedded):
    servlet = start_embedded()

    def redeem_link(link):
        return call_api(servlet, "POST", "/console/sign-in", Authorization=f"Bearer {link.partition('=')[2]}")

    evicted_link, first_link, second_link, *_ = (servlet.connect().console_link() for _ in range(17))
    assert call_api(servlet, "GET", "/v1/caller", Authorization=f"Bearer {first_link.partition('=')[2]}").status == 401
    assert redeem_link(first_link).json == {"token": servlet.token}
    assert (redeem_link(first_link).status, redeem_link(evicted_link).status) == (401, 401)
    servlet.clock.advance(601)
    assert redeem_link(second_link).status == 401


def test_used_login_link_does_not_sign_in(grid, page):
    page.goto(link := grid.console_link())
    page.get_by_role("button", name="Sign out").click()
    page.goto(link)
    page.get_by_text("this link has been used").wait_for()


def test_console_command_signs_in_through_private_file(shared_servlet, page):
    with start_console_command(shared_servlet, BROWSER="echo") as process:
        file_url = process.stdout.readline().strip()
        directory = Path(file_url.removeprefix("file://")).parent
        assert shared_servlet.token not in file_url
        assert directory.stat().st_mode & 0o077 == 0
        page.goto(file_url, wait_until="commit")
        process.terminate()
    page.get_by_role("heading", name="Overview").wait_for()
    assert page.url == f"{shared_servlet.url}/#/"
    assert not directory.exists()
