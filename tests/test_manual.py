"""The manual's links lead somewhere, and the source paths that it names exist."""

import re
from pathlib import Path

import pytest

from support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TOP_FOLDERS = "benchmarks|byteps_like|csrc|docker|docs|examples|launcher|scripts|server|tests|\\.ci"
# Architecture names the files of TensorFlow's private folders without this prefix.
TENSORFLOW = ROOT / "byteps_like/tensorflow"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose_of(page: Path) -> str:
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors_of(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page: Path, link: str) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@each_page
def test_links_lead_somewhere(page):
    links = [link for link in re.findall(r"\]\(([^)]*)\)", prose_of(page)) if "://" not in link]
    assert [link for link in links if not leads_somewhere(page, link)] == []


@each_page
def test_source_paths_exist(page):
    spans = re.findall(r"`([^`]+)`", prose_of(page))
    missing = [
        span
        for span in spans
        for pattern, base in ((rf"({TOP_FOLDERS})/\S*", ROOT), (r"_\w+/\S*", TENSORFLOW))
        if re.fullmatch(pattern, span) and not any(base.glob(span))
    ]
    assert missing == []


def test_the_readme_leads_to_every_page():
    indexes = [ROOT / "README.md", ROOT / "docs/api/README.md"]
    linked = {
        index.parent / link
        for index in indexes
        for link in re.findall(r"\]\(([^)#]*)", prose_of(index))
    }
    assert [page for page in PAGES[1:] if page not in linked] == []
