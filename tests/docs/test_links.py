import re
import subprocess
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
from pages import PAGES, ROOT, tokens_of


def anchors_of(page):
    for token, text in pairwise(tokens_of(page)):
        if token.type == "heading_open":
            title = "".join(child.content for child in text.children)
            yield re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


def links_of(page):
    for token in tokens_of(page):
        for child in token.children or ():
            if link := child.attrGet("href") or child.attrGet("src"):
                yield link


def is_broken(page, link):
    url = urlsplit(link)
    if url.scheme:  # CI has no network.
        return False
    target = page.parent / unquote(url.path) if url.path else page
    return not target.exists() or bool(url.fragment and url.fragment not in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_lead_somewhere(page):
    assert [link for link in links_of(page) if is_broken(page, link)] == []


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {ROOT / urlsplit(link).path for link in links_of(PAGES[0])}


def test_pages_that_the_sources_name_exist():
    command = ["git", "grep", "-ohE", r"\bdocs/[a-z_-]+\.md"]
    named = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_a_missing_file_or_anchor_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `x` tier\n\n|a|\n|-|\n|[1](#the-x-tier) [2](a.md#y) ![3](b.svg)|\n")
    assert [link for link in links_of(page) if is_broken(page, link)] == ["a.md#y", "b.svg"]
