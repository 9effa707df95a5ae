"""The generated reference pages are current, and the manual's links resolve."""

import re
from pathlib import Path
from runpy import run_path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "data" / "README.md"]


def read_prose(page):
    """Return the page's text without its fenced code blocks."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("file_name", ["api.md", "settings.md"])
def test_reference_page_is_current(file_name):
    render_page = run_path(ROOT / "scripts" / "write_reference.py")["PAGE_RENDERERS"][file_name]
    committed_text = (ROOT / "docs" / file_name).read_text(encoding="utf-8")
    assert committed_text == render_page(), f"{file_name} is outdated: run 'make reference'"


def test_relative_links_resolve():
    broken_links = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []
