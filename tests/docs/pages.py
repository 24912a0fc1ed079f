"""Reads the Markdown pages of the manual. A page is a path relative to the repository root."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for pattern in ("*.md", "docs/**/*.md", "examples/*.md") for path in ROOT.glob(pattern)
)


def read_page(page):
    return (ROOT / page).read_text()


def read_section(page, heading):
    """Return the text between the second-level `heading` and the next one."""
    return read_page(page).split(f"\n## {heading}\n")[1].partition("\n## ")[0]


def extract_code_blocks(page):
    """Return (language, code) for each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def extract_examples(page, language):
    """Return all blocks in `language` as one script."""
    return "\n".join(code for block_language, code in extract_code_blocks(page) if block_language == language)


def parse_table_rows(text):
    """Return the cells of each table row in `text`, without the header rows."""
    text = re.sub(r"^\|.*\n\|[-:|]+$", "", text, flags=re.MULTILINE)
    return [[cell.strip() for cell in row.split(" | ")] for row in re.findall(r"^\|(.*)\|$", text, re.MULTILINE)]


def extract_code_spans(text):
    return re.findall(r"`([^`\n]+)`", text)
