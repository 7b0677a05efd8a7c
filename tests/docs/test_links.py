import re

import pytest
from markdown_it import MarkdownIt

from manual import DOCS

PAGES = sorted([*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")])


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = parse_page(page)
    return [
        re.sub(r"[^\w -]", "", tokens[index + 1].content.lower()).replace(" ", "-")
        for index, token in enumerate(tokens)
        if token.type == "heading_open"
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    inline_tokens = [child for token in parse_page(page) for child in token.children or ()]
    urls = [token.attrGet("href") or token.attrGet("src") for token in inline_tokens]
    broken_urls = []
    for url in urls:
        if url and "://" not in url:
            path, _, anchor = url.partition("#")
            target = page.parent / (path or page.name)
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_urls.append(url)
    assert broken_urls == []
