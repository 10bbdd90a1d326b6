"""The manual points only at pages, headings and source files that exist, and what it quotes is the code."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest

from longstraw.objectives.grpo.objective import Grpo

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/longstraw"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    """Return the page without its fenced code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    """Return the anchor that GitHub gives each heading of the page."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    """Return the file and the anchor of each relative link. A link without an anchor has an empty one."""
    found = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            found.append(((page.parent / (path or page.name)).resolve(), anchor))
    return found


@each_page
def test_every_link_reaches_its_file_and_heading(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            assert anchor in anchors(target), target


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in PAGES[1:]} <= linked


@each_page
def test_every_source_path_in_a_page_exists(page):
    """A path is relative to the repository or to the package."""
    files = re.findall(r"`((?:\w+/)+\w+\.py)[`:]", prose(page))
    in_the_repository = re.findall(r"\b(?:src|tests|benchmarks|examples)/[\w./-]*\w", page.read_text())
    missing = [
        path for path in files + in_the_repository if not (ROOT / path).exists() and not (PACKAGE / path).exists()
    ]
    assert not missing


def test_every_page_that_the_code_names_exists():
    named = set()
    for pattern in ("src/**/*.py", "benchmarks/*.py", "examples/*.*"):
        for source in ROOT.glob(pattern):
            named.update(re.findall(r"\bdocs/[\w/-]+\.(?:md|png)", source.read_text()))
    assert named
    assert not [path for path in named if not (ROOT / path).exists()]


def test_how_it_works_quotes_the_grpo_step():
    source = textwrap.dedent(inspect.getsource(Grpo.step))
    assert f"```python\n{source}```" in (ROOT / "docs/internals/how-it-works.md").read_text()


def test_the_tutorial_shows_the_settings_that_it_runs():
    _comment, settings = (ROOT / "examples/tutorial.yaml").read_text().split("\n", maxsplit=1)
    assert f"```yaml\n{settings}```" in (ROOT / "docs/tutorial.md").read_text()
