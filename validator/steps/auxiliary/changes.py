"""What the config and tokenizer files of two folders make a loader do differently."""

from __future__ import annotations

from collections.abc import Iterator

from validator.report import Finding
from validator.steps.auxiliary.inventory import Inventory, Origin
from validator.steps.side_files import folder
from validator.steps.side_files.config import config_changes
from validator.steps.side_files.differences import Change
from validator.steps.side_files.generation import generation_changes
from validator.steps.side_files.own_code import code_changes
from validator.steps.side_files.pooling import pooling_changes, pooling_file
from validator.steps.side_files.processors import processor_changes
from validator.steps.side_files.tokenizer_changes import tokenizer_changes


def changes_of_meaning(inventory: Inventory, differing: set[str], origin: Origin) -> Iterator[Finding]:
    """`differing` names the files whose bytes differ, or that one side lacks."""
    source = inventory.source
    copy = inventory.copy
    counted = set(inventory.expected)
    found: list[Change] = []
    # Where both sides are checkpoints, or one was exported from a checkpoint, config.json is the `metadata` step's.
    if origin is Origin.COPIED and folder.CONFIG in differing and copy.has(folder.CONFIG):
        found += config_changes(source.json(folder.CONFIG), copy.json(folder.CONFIG))
    if not differing.isdisjoint((folder.CONFIG, folder.GENERATION_CONFIG, folder.GENAI_CONFIG)):
        found += generation_changes(source, copy)
    if not differing.isdisjoint(folder.PROCESSOR_CONFIGS):
        found += processor_changes(source, copy)
    if not differing.isdisjoint((folder.MODULES, pooling_file(source))):
        found += pooling_changes(source, copy, is_needed=origin is not Origin.EXPORTED)
    findings = [change.finding for change in found]
    findings += code_changes(source, copy, is_checkpoint=origin is Origin.SAVED_ANEW)
    # Where the whole tokenizer is missing, that is said once, and not of each of its parts.
    has_tokenizer = any(map(copy.has, folder.TOKENIZER_FILES)) or not source.has_vocabulary
    if any(map(folder.is_of_tokenizer, differing)) and (has_tokenizer or origin is Origin.COPIED):
        findings += tokenizer_changes(source, copy)
    is_damaged = bool(source.problems or copy.problems)
    for change in findings:
        is_ignored = source.has(change.subject) and change.subject not in counted
        # A file that cannot be read looks empty, and would seem to have lost everything. Its bytes speak for it.
        if not is_ignored and (origin is Origin.COPIED or not is_damaged):
            yield change
