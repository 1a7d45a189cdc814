"""The guide does what it shows, the links lead somewhere, and the generated pages are current."""

import re
import subprocess
import sys

import pytest

from tests import write_reference
from tests.harness import ROOT, follow_page

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md")), *ROOT.glob("examples/*/README.md")]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_the_source_names_only_pages_that_exist():
    files = [*ROOT.glob("app/**/*.py"), *ROOT.glob("samerun/*.py"), *ROOT.glob("conf/**/*.yaml")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and {page for page in named if not (ROOT / page).exists()} == set()


def test_the_contents_list_every_page():
    listed = set(re.findall(r"\]\((\S+)\)", (DOCS / "README.md").read_text()))
    assert listed == {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")} - {"README.md"}


@pytest.mark.parametrize("name", write_reference.PAGES)
def test_a_generated_page_is_current(name):
    assert (DOCS / "reference" / name).read_text() == write_reference.PAGES[name]()


def test_the_page_of_messages_quotes_the_source():
    source = "".join(file.read_text() for file in ROOT.glob("app/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # joins a message's lines
    quoted = re.findall(r"^### `(.*)`$", (DOCS / "reference/messages.md").read_text(), re.M)
    assert quoted and [words for words in quoted if words not in source] == []


@pytest.mark.slow
def test_the_site_builds_with_a_search_index(tmp_path):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", DOCS, tmp_path]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "guide/first-run" in (tmp_path / "searchindex.js").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "pages", ["first-run continuing", "devices", "sweeps", "speed", "differences"]
)
def test_the_guide_shows_what_its_commands_print(project, pages):
    for page in pages.split():
        follow_page(f"guide/{page}.md", project)
    if "first-run" in pages:
        assert "{20: " in project.run("look.py", program=[sys.executable])
