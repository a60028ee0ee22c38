"""The manual's links resolve, and it omits no plot and no measurement."""

import re
from pathlib import Path

import pytest

import cshmm_jax as cshmm
import storm_jax as storm

ROOT = Path(__file__).parents[1]


def test_links_resolve_to_files_and_headings():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/[!_]*/*.md")]:
        links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page.name, anchor)


@pytest.mark.parametrize(("alias", "package"), [("storm", storm), ("cshmm", cshmm)])
def test_gallery_has_every_plot(alias, package):
    gallery = (ROOT / "docs/gallery.md").read_text(encoding="utf-8")
    assert set(re.findall(rf"{alias}\.pl\.(\w+)\(", gallery)) == set(package.pl.__all__)


def test_measurements_page_lists_every_part():
    page = (ROOT / "docs/measurements.md").read_text(encoding="utf-8")
    parts = {path.name for path in ROOT.glob("docs/measurements/*.md")}
    assert set(re.findall(r"(?m)^- .*\(measurements/(.*)\)$", page)) == parts
