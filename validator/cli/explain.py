"""`quantvet explain`, which also writes docs/rules.md."""

from __future__ import annotations

import textwrap

import click

from validator.cli.streams import emit
from validator.plan.config.layers import unknown_rule
from validator.report import Rule
from validator.rules.catalogue import SECTIONS, all_rules, section_rules
from validator.system.errors import UsageError

_INTRODUCTION = """\
# Rules

<!-- Written by `quantvet explain --all` from validator/rules/. Edit the rules there. -->

An error fails the check, a warning does so only with `--strict`, and a note never does. `--ignore-rule ID` turns a
rule off, and [quantvet.toml](configuration.md#severities) changes its severity. `quantvet explain ID` prints its
section."""


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 116, break_long_words=False, break_on_hyphens=False)


def section(rule: Rule) -> str:
    paragraphs = (f"**{rule.severity.capitalize()}.** {rule.summary}", rule.why, f"**Fix:** {rule.fix}")
    return "\n\n".join([f"### {rule.id}", *map(_wrapped, paragraphs)])


def manual() -> str:
    parts = [_INTRODUCTION]
    for title, module in SECTIONS.items():
        parts += [f"## {title}", *map(section, section_rules(module))]
    return "\n\n".join(parts) + "\n"


@click.command()
@click.argument("rule", required=False)
@click.option("--all", "whole", is_flag=True, help="Print every rule's section, as in docs/rules.md.")
def explain(rule: str | None, whole: bool) -> int:
    """Say what a rule means and how to fix it.

    Without a RULE, list them all.
    """
    rules = all_rules()
    if rule is not None:
        if cause := unknown_rule(rule):
            raise UsageError(f"`{rule}` {cause}")
        emit(section(rules[rule]))
    elif whole:
        emit(manual())
    else:
        width = max(map(len, rules))
        emit("\n".join(f"{each.id:{width}}  {each.severity:7}  {each.summary}" for each in rules.values()))
    return 0
