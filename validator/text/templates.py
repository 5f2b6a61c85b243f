"""Renders chat templates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from validator.text import child
from validator.text.child import TextError
from validator.text.conversations import ANSWER, ARGUMENT, CONVERSATIONS, NEXT_QUESTION, TOOL_RESULT
from validator.text.stored_templates import DEFAULT_TEMPLATE
from validator.text.tokenizer import Tokenizer

# What stands between two turns is a few tokens and at most a role's preamble.
MAX_ENDING_CHARACTERS = 200


class Rendering(NamedTuple):
    text: str | None
    error: str = ""
    is_refused: bool = False
    """The template raised the error on purpose."""


def render(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True
) -> str | None:
    """Format a conversation with the default template, or raise TextError. Give None if there is no such template."""
    template = tokenizer.templates.get(DEFAULT_TEMPLATE)
    if template is None:
        return None
    context = {"messages": list(messages), "add_generation_prompt": add_generation_prompt, **_variables(tokenizer)}
    rendering = Rendering(**child.ask("render", template=template, contexts=[context])[0])
    if rendering.text is None:
        raise TextError(rendering.error)
    return rendering.text


def render_samples(template: str, tokenizer: Tokenizer) -> dict[str, Rendering]:
    """Render each sample conversation, with the tokenizer's special tokens. Raises TextError."""
    outcome = _render_samples(template, tuple(_variables(tokenizer).items()))
    if isinstance(outcome, TextError):
        raise outcome
    return outcome


@lru_cache(maxsize=16)
def _render_samples(template: str, variables: tuple[tuple[str, str], ...]) -> dict[str, Rendering] | TextError:
    """Cached with its failures, since several checks ask, and all the variants of a model share a template."""
    contexts = [{**conversation, **dict(variables)} for conversation in CONVERSATIONS.values()]
    try:
        renderings = child.ask("render", template=template, contexts=contexts)
    except TextError as error:
        return error.with_traceback(None)
    return {name: Rendering(**rendering) for name, rendering in zip(CONVERSATIONS, renderings, strict=True)}


def _variables(tokenizer: Tokenizer) -> dict[str, str]:
    return {role: tokenizer.text(token) for role, token in sorted(tokenizer.roles.items())}


def turn_endings(tokenizer: Tokenizer) -> list[list[int]]:
    """List the added tokens that follow the assistant's answer or tool call, for each way in which its turn ends.

    Raises TextError.
    """
    template = tokenizer.templates.get(DEFAULT_TEMPLATE)
    if template is None:
        return []
    samples = render_samples(template, tokenizer)
    endings = []
    for name, last_words, next_words in (
        ("a finished conversation", ANSWER, NEXT_QUESTION),
        ("a long conversation", ANSWER, NEXT_QUESTION),
        ("a tool call", ARGUMENT, TOOL_RESULT),
    ):
        text = (samples[name].text or "").partition(next_words)[0]
        if last_words in text:
            ending = text.rpartition(last_words)[2][:MAX_ENDING_CHARACTERS]
            places = {index: ending.find(tokenizer.text(index)) for index in tokenizer.added if tokenizer.text(index)}
            endings.append(sorted((index for index, place in places.items() if place >= 0), key=places.__getitem__))
    return endings
