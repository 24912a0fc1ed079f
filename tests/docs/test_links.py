"""Checks the links between the pages of the manual."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, read_page


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_readme_links_to_every_page():
    readme = read_page("README.md")
    assert [page for page in PAGES if f"]({page})" not in readme] == ["README.md"]
