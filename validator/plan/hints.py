"""Suggesting a source from what a model says of itself. Nothing is fetched on its word."""

from __future__ import annotations

import re
from pathlib import Path

from validator.plan.address import SCHEME, address_of_page, is_repository_id
from validator.plan.config.text import parse_yaml, read_text
from validator.plan.discovery import Discovery
from validator.plan.inspection import Inspector
from validator.plan.names import MODEL_CARD, holds_pickled_checkpoint
from validator.plan.selection import PICKLE_ADVICE
from validator.steps.auxiliary.listing import home_of
from validator.system.errors import UsageError

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


def source_hint(model: Path, discovery: Discovery, inspector: Inspector) -> str | None:
    """Say how to get a source for a local or fetched model, if anything near it tells."""
    home = home_of(model)
    if address := _address(_base_model_of_card(home / MODEL_CARD, discovery.workspace)):
        return f"Its model card names a base model. If it was quantized from that one, pass `--source {address}`."
    if address := _address(inspector.base_model(model)):
        return f"Its metadata names a base model. If it was quantized from that one, pass `--source {address}`."
    if holds_pickled_checkpoint(discovery.names_in(home)):
        return f"The checkpoint beside it has only {PICKLE_ADVICE}."
    return None


def _address(named: object) -> str | None:
    """Turn a repository's id or URL into an address. The text comes from the model, so nothing else gets through."""
    if not isinstance(named, str):
        return None
    if is_repository_id(named):
        return SCHEME + named
    return address_of_page(named)


def _base_model_of_card(card: Path, workspace: Path) -> str | None:
    try:
        front_matter = _FRONT_MATTER.match(read_text(card, workspace)) if card.is_file() else None
        if front_matter is None:
            return None
        named = parse_yaml(front_matter[1], card.name, frozenset({"base_model"})).strings("base_model")
    except (UsageError, OSError):
        return None
    return named[0] if len(named) == 1 else None  # a merge names several, and is none of them
