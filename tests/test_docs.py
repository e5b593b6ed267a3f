"""The manual's links, and its measured tables against the data that they come from."""

import json
import re
from pathlib import Path

import pytest

from benchmarks.one_card import overlap, quality, speed
from benchmarks.performance.__main__ import PARTS
from benchmarks.quality import muon
from benchmarks.quality.__main__ import tables
from benchmarks.quality.results import Results
from benchmarks.quality.sweep import TASKS
from benchmarks.quality.tables import sweep_table
from minimoment import __version__

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text("utf-8")


def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert versions[0] == __version__
    assert len(set(versions)) == len(versions)


@pytest.mark.parametrize("part", PARTS)
def test_the_performance_pages_show_the_published_figures(part):
    page = (ROOT / "docs" / PARTS[part].page).read_text("utf-8")
    assert PARTS[part].as_table(published(part)) in page


def published(part):
    return json.loads((ROOT / f"benchmarks/performance/published/{part}.json").read_text())


def test_the_quality_page_shows_the_published_results():
    results = Results(ROOT / "benchmarks/quality/published/results.jsonl")
    page = (ROOT / "docs/quality.md").read_text("utf-8")
    assert all(map(results.finished, TASKS))
    for table in tables(results, TASKS):
        assert table in page


def test_the_quality_page_shows_the_published_losses_on_one_card():
    losses = quality.read(ROOT / "benchmarks/one_card/published/quality.jsonl")
    assert set(quality.runs(losses)) <= set(losses)
    for table in quality.tables(losses):
        assert table in (ROOT / "docs/quality.md").read_text("utf-8")


def test_the_manual_shows_the_published_times_of_layerwise():
    page = (ROOT / "docs/layerwise.md").read_text("utf-8")
    assert speed.speed_table(json.loads(speed.PUBLISHED.read_text("utf-8"))) in page
    page = (ROOT / "docs/testing.md").read_text("utf-8")
    assert overlap.overlap_table(json.loads(overlap.PUBLISHED.read_text("utf-8"))) in page


def test_the_muon_page_shows_the_published_losses():
    results = Results(ROOT / "benchmarks/quality/published/muon.jsonl")
    assert results.finished(muon.TASK)
    assert sweep_table(results, muon.TASK) in (ROOT / "docs/muon.md").read_text("utf-8")
