import re
import runpy
from pathlib import Path

from crosstrain import rules

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_rule_reference_is_current():
    page = runpy.run_path(str(ROOT / "tools/rule_reference.py"))["page"]()
    assert (ROOT / "docs/rules.md").read_text() == page, "run `make docs`"


def test_every_link_leads_to_a_file_or_a_rule():
    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text())
    ]
    assert [(page.name, path) for page, path, _ in links if not (page.parent / path).exists()] == []
    assert {anchor for _, path, anchor in links if path.endswith("rules.md") and anchor} - set(rules.ids()) == set()


def test_every_page_that_the_source_names_exists():
    named = {name for path in ROOT.glob("src/**/*.py") for name in re.findall(r"docs/\w+\.md", path.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []
