"""The project's Markdown pages, and their code blocks."""

import re

from tests.support.cli import ROOT

FOR_USERS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL = sorted({*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")})
CODE_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, *languages):
    return [code for language, code in CODE_BLOCK.findall(page.read_text("utf-8")) if language in languages]
