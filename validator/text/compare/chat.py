"""Chat templates, by what they render."""

from __future__ import annotations

import re
from collections.abc import Mapping

from validator.report import Severity
from validator.rules.auxiliary import CHAT_TEMPLATE_CHANGED, TOKENIZER_RESPELT
from validator.text.child import ChildUnavailable, TextError
from validator.text.compare.sides import Results, Sides, Undone, error_if
from validator.text.compare.vocabulary import MAX_SEARCHES
from validator.text.conversations import IN_PARTS
from validator.text.stored_templates import DEFAULT_TEMPLATE
from validator.text.templates import Rendering, render_samples
from validator.text.wording import MAX_CHARACTERS, quoted, shared_length

# Each takes two child processes. Published models have up to three templates.
MAX_RENDERED_TEMPLATES = 4


def changes(sides: Sides) -> Results:
    source, model = sides.source, sides.model
    rendered = 0
    for name, expected in source.templates.items():
        what = "the chat_template" if name == DEFAULT_TEMPLATE else f"the chat_template {quoted(name)}"
        stored_as = re.sub(r"[^A-Za-z0-9]", "_", name) if sides.is_conversion else name
        found = model.templates.get(stored_as)
        place = model.storage.templates.get(stored_as, source.storage.templates[name])
        if sides.is_conversion and stored_as not in model.storage.templates:
            place = f"{model.storage.templates[DEFAULT_TEMPLATE]}.{stored_as}"
        if found is None:
            yield CHAT_TEMPLATE_CHANGED.at(place, f"{what} of the source is missing")
        elif found != expected and rendered == MAX_RENDERED_TEMPLATES:
            yield CHAT_TEMPLATE_CHANGED.at(place, f"{what} differs, and is one of too many to render")
        elif found != expected:
            rendered += 1
            try:
                severity, message = _difference(sides, expected, found)
            except ChildUnavailable as error:
                yield Undone(f"{what} differs from the source's, and was not rendered: {error}")
                continue
            rule = TOKENIZER_RESPELT if severity is Severity.NOTE else CHAT_TEMPLATE_CHANGED
            yield rule.at(place, f"{what} {message}", severity=severity)
    if source.storage.is_gguf:  # converters and trainers supply one where a checkpoint has none
        for name in sorted(model.templates.keys() - source.templates.keys()):
            message = "the source has no such template"
            yield CHAT_TEMPLATE_CHANGED.at(model.storage.templates[name], message, severity=Severity.WARNING)


def _difference(sides: Sides, expected: str, found: str) -> tuple[Severity, str]:
    outcomes = []
    for template, failure in (
        (found, "cannot be rendered"),
        (expected, "differs from the source's, which cannot be rendered"),
    ):
        try:
            outcomes.append(_prompts(sides, template))
        except ChildUnavailable:
            raise
        except TextError as error:
            return Severity.ERROR if template is found else Severity.WARNING, f"{failure}: {error}"
    after, before = outcomes
    compared = [name for name, rendering in before.items() if rendering.text is not None]
    if not compared:
        return Severity.ERROR, f"has {_excerpts(found, expected)}, which renders no sample conversation"
    if name := next((name for name in compared if after[name].text != before[name].text), None):
        now = after[name].text
        # llama.cpp turns the parts of a message into one text before a template sees them.
        severity = error_if(name != IN_PARTS or not sides.model.storage.is_gguf)
        if now is None:
            return severity, f"fails on {name}, which the source's renders: {quoted(after[name].error)}"
        return severity, f"renders {name} with {_excerpts(now, before[name].text or '')}"
    if lost := _lost_text(expected, found, before):
        return Severity.WARNING, f"lacks the source's {quoted(lost)}, which no sample conversation reaches"
    return Severity.NOTE, f"is written otherwise, and renders {len(compared)} conversations as the source's does"


def _prompts(sides: Sides, template: str) -> dict[str, Rendering]:
    """Render with the source's special tokens. llama.cpp drops a leading BOS that it is going to add itself."""
    from validator.text.syntax import parse  # Jinja takes 40 ms to import

    parse(template)
    renderings = render_samples(template, sides.source)
    model = sides.model
    if not (model.storage.is_gguf and model.framings and model.framings[0].before):
        return renderings
    start = model.text(model.framings[0].before[0])
    return {name: each._replace(text=each.text and each.text.removeprefix(start)) for name, each in renderings.items()}


def _excerpts(found: str, expected: str) -> str:
    start = max(0, shared_length(found, expected) - MAX_CHARACTERS // 3)
    return f"{quoted(found[start:])} where the source's has {quoted(expected[start:])}"


def _lost_text(expected: str, found: str, renderings: Mapping[str, Rendering]) -> str | None:
    """Find words of the source's template that the model's has not, in a branch that was not rendered."""
    from validator.text.syntax import literals, parse

    seen = "\n".join([found, *literals(parse(found)), *(each.text or "" for each in renderings.values())])
    return next((text for text in sorted(literals(parse(expected)))[:MAX_SEARCHES] if text not in seen), None)
