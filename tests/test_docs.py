"""The docs' code runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import lmcredit

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_code_runs(run_page, page):
    run_page(page)


@pytest.mark.peers
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "# needs: peers" in text])
def test_code_that_needs_peers_runs(run_page, page):
    run_page(page, peers=True)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)]*)\)", prose):
            target = (ROOT / page).parent / name if name else ROOT / page
            assert target.exists(), f"{page}: {name}"
            assert not anchor or anchor in anchors(target), f"{page}: {name}#{anchor}"


def test_the_reference_lists_every_public_name():
    assert not [name for name in lmcredit.__all__ if f"`{name}" not in PAGES["docs/api.md"]]
