"""The manual's links, and its measured tables against the data that they come from."""

import json
import re
from pathlib import Path

import pytest

from benchmarks.one_card import quality
from benchmarks.performance import speed
from benchmarks.performance.__main__ import PARTS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text("utf-8")


@pytest.mark.parametrize("part", PARTS)
def test_the_performance_page_shows_the_published_figures(part):
    figures = json.loads((ROOT / f"benchmarks/performance/published/{part}.json").read_text())
    assert PARTS[part][1](figures) in (ROOT / "docs/performance.md").read_text("utf-8")
    if part == "steps":
        assert not list(speed.below_floor(figures))


def test_the_one_card_page_shows_the_published_losses():
    losses = quality.read(ROOT / "benchmarks/one_card/published/quality.jsonl")
    assert set(quality.runs(losses)) <= set(losses)
    for table in quality.tables(losses):
        assert table in (ROOT / "docs/one-card.md").read_text("utf-8")
