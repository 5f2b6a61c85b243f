"""The tokenizer inside a GGUF model against the checkpoint's tokenizer files."""

from __future__ import annotations

from dataclasses import replace

from validator.architectures.config import ModelConfig, Setting
from validator.architectures.llama_cpp.catalogue import CONFIRMED
from validator.formats.gguf import tokenizer as keys
from validator.formats.gguf.checks.tokenizer import unknown_keys
from validator.formats.gguf.file.metadata import Metadata
from validator.report import Finding, Severity, first_few
from validator.rules.auxiliary import TOKENIZER_CHANGED
from validator.steps.side_files.folder import SideFiles
from validator.steps.side_files.tokenizer import read_tokenizer
from validator.system.errors import ReadError
from validator.text.compare import compare
from validator.text.compare.sides import Sides, error_if

# What llama.cpp's converter writes for an architecture, whatever the checkpoint has. It suits the published models.
# Where it does not suit, no other conversion is to be had, so the difference is a warning.
_FIXED_VALUES: dict[str, dict[str, int]] = {
    "chatglm": {"add_bos_token": False},
    "gemma": {"eot_token_id": 107, "add_space_prefix": False},
    "gemma2": {"add_space_prefix": False},
    "gemma3": {"add_space_prefix": False},
    "gemma3n": {"add_space_prefix": False},
    "llada": {"add_bos_token": True},
    "modern-bert": {"add_bos_token": True, "add_eos_token": True, "add_sep_token": True},
    "mpt": {"add_bos_token": False, "eos_token_id": 1},
    "phi2": {"add_bos_token": False},
}


def compare_tokenizer(metadata: Metadata, files: SideFiles, config: ModelConfig) -> tuple[list[Finding], str | None]:
    """Give the findings, and the reason if the tokenizers could not be compared in full."""
    architecture = metadata.architecture or ""
    source = read_tokenizer(files)
    if files.problems:
        name, problem = next(iter(files.problems.items()))
        return [], f"the tokenizers were not compared, as the checkpoint's {name} cannot be read: {problem.message}"
    try:
        model = keys.read_tokenizer(metadata)
    except ReadError as error:
        return [], f"the tokenizers were not compared: {error.message}"
    has_vocabulary = len(source.tokens) > len(source.added)
    if not model.tokens:
        # A file may declare that it has no vocabulary, and other runtimes than llama.cpp keep theirs elsewhere.
        severity = error_if(architecture in CONFIRMED and keys.MODEL not in metadata)
        lost = TOKENIZER_CHANGED.at(
            keys.TOKENS, "the checkpoint has a tokenizer, but the model has none", severity=severity
        )
        return [lost] * has_vocabulary, None
    if not has_vocabulary:
        return [], "the checkpoint has no tokenizer to compare the model's with"

    is_from_pieces = "bert" in architecture or architecture.startswith("t5")
    findings, undone = compare(Sides(source, model, config.count(Setting.VOCABULARY_SIZE), is_from_pieces))
    if unknown := unknown_keys(metadata):
        undone = undone or f"it is not known what a runtime does with {first_few(unknown)}"
    fixed = {keys.PREFIX + key: value for key, value in _FIXED_VALUES.get(architecture, {}).items()}
    forced = {key for key, value in fixed.items() if value in (metadata.boolean(key), metadata.integer(key))}
    return [_at_most_warning(each) if each.subject in forced else each for each in findings], undone


def _at_most_warning(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.WARNING) if finding.severity is Severity.ERROR else finding
