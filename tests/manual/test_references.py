"""Every link leads somewhere, and every option is told."""

import re
from functools import cache

import pytest

from tests.manual.pages import ALL, CODE_BLOCK, FOR_USERS, name_of
from tests.support.cli import ROOT
from validator.plan.options import Options, declared_in


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


@cache
def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each as a file and an anchor, less those to other sites."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    found = re.findall(r'(?:\]\(|src=")(?!https?:)([^)"#\s]*)(?:#([^)]+))?[)"]', text)
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in found]


@pytest.mark.parametrize("page", ALL, ids=name_of)
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{name_of(target)}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_readme_or_the_architecture_leads_to_every_page():
    indexes = (ROOT / "README.md", ROOT / "docs/internals/architecture.md")
    linked = {target for index in indexes for target, _ in links(index)}
    assert [name_of(page) for page in ROOT.glob("docs/**/*.md") if page not in linked] == []


def test_the_pages_that_the_source_names_exist():
    texts = (path.read_text("utf-8") for path in ROOT.glob("validator/**/*.py"))
    named = {name for text in texts for name in re.findall(r"(?<![\w/])docs/[a-z/-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize(("page", "spelling"), [("usage.md", "flag"), ("configuration.md", "key")])
def test_every_option_is_on_its_page(page, spelling):
    text = (ROOT / "docs" / page).read_text("utf-8")
    names = {name.removeprefix("run.") for each in declared_in(Options) if (name := getattr(each.option, spelling))}
    assert names and [name for name in names if not re.search(f"`{name}[` ]", text)] == []


def test_no_example_escapes_the_tests_by_being_indented():
    assert [name_of(page) for page in FOR_USERS if re.search(r"(?m)^    (\$ )?quantvet ", prose(page))] == []
