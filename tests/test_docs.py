import re
from pathlib import Path

import pytest

from docs import reference

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


def read_prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def list_links(page):
    """Each link within the repository, as a file and a fragment."""
    for target in re.findall(
        r"\]\((?!\w+:)([\w./#-]+)\)", re.sub(r"`[^`\n]*`", "", read_prose(page))
    ):
        file, _, fragment = target.partition("#")
        yield ((page.parent / file).resolve() if file else page), fragment


def list_anchors(page):
    return set(map(reference.get_anchor, re.findall(r"(?m)^#+ (.*)", read_prose(page))))


def test_the_api_reference_is_current():
    current = reference.PAGE.read_text(encoding="utf-8") == reference.render_page()
    assert current, "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    broken = [
        f"{file.name}#{fragment}"
        for file, fragment in set(list_links(page))
        if not file.exists() or (fragment and fragment not in list_anchors(file))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in list_links(PAGES[0])}
