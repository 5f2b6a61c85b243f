"""How the tokenizers of two folders differ: in what they do, and in the settings that only such files have."""

from __future__ import annotations

from collections.abc import Iterator

from validator.report import Finding, Severity
from validator.rules import auxiliary as rules
from validator.steps.side_files import folder
from validator.steps.side_files.differences import Difference, differences, setting_differences
from validator.steps.side_files.folder import JsonObject, SideFiles
from validator.steps.side_files.tokenizer import ROLES, read_tokenizer
from validator.system.documents import as_object
from validator.text.compare import compare
from validator.text.compare.sides import Sides
from validator.text.pipeline import stage_types, stages

_PIPELINE_KEYS = frozenset(
    {"version", "added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder", "model"}
    | {"truncation", "padding"}
)
# Keys of tokenizer_config.json that say how it was saved, or whose meaning is compared elsewhere.
_BOOKKEEPING = frozenset(
    {"tokenizer_class", "backend", "is_local", "local_files_only", "tokenizer_file", "special_tokens_map_file"}
    | {"added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"}
    | {"chat_template", "processor_class", *ROLES}
)
# The options whose effect `Tokenizer` does not hold, each with what transformers takes in its absence.
_UNFOLLOWED_OPTIONS = {"split_special_tokens": False, "tokenize_chinese_chars": True}
# Options that change the ids of a text. The others set limits, padding and how ids turn back into text.
_ENCODING_OPTIONS = frozenset(
    {"do_lower_case", "strip_accents", "add_prefix_space", "add_bos_token", "add_eos_token", *_UNFOLLOWED_OPTIONS}
)


def tokenizer_changes(source: SideFiles, copy: SideFiles) -> Iterator[Finding]:
    both_have_pipelines = source.has(folder.TOKENIZER) and copy.has(folder.TOKENIZER)
    before, after = (read_tokenizer(files, with_pieces=not both_have_pipelines) for files in (source, copy))
    findings, undone = compare(Sides(before, after))
    yield from findings
    if undone:
        yield rules.SIDE_FILE_NOT_COMPARED.at(after.storage.home, undone)
    if both_have_pipelines:
        yield from _other_changes(before.pipeline, after.pipeline)
        yield from _length_changes(before.pipeline, after.pipeline)
    yield from _option_changes(source.json(folder.TOKENIZER_CONFIG), copy.json(folder.TOKENIZER_CONFIG))


def _in_pipeline(message: str, severity: Severity = Severity.ERROR) -> Finding:
    return rules.TOKENIZER_CHANGED.at(folder.TOKENIZER, message, severity=severity)


def _other_changes(source: JsonObject, copy: JsonObject) -> Iterator[Finding]:
    theirs, ours = ({key: value for key, value in side.items() if key not in _PIPELINE_KEYS} for side in (source, copy))
    yield from (_in_pipeline(str(difference)) for difference in differences(theirs, ours))
    expected, found = (stage_types(stages(side.get("decoder"))) for side in (source, copy))
    if expected != found:  # it turns ids into text, so the model's input is the same
        yield _in_pipeline(f"the decoder is {found}, but {expected} in the source", Severity.WARNING)


def _length_changes(source: JsonObject, copy: JsonObject) -> Iterator[Finding]:
    """Calibration can leave its own length limit behind: https://github.com/vllm-project/llm-compressor/pull/2917."""
    before, after = (as_object(values.get("truncation")).get("max_length") for values in (source, copy))
    if type(after) is int and (type(before) is not int or after < before):
        was = f"after {before:,}" if type(before) is int else "not at all"
        yield _in_pipeline(f"truncation cuts every text after {after:,} tokens; the source's cuts {was}")
    elif before != after:
        yield _in_pipeline(str(Difference(("truncation", "max_length"), before, after)), Severity.WARNING)
    before, after = (as_object(values.get("padding")).get("strategy") for values in (source, copy))
    if before != after:
        yield _in_pipeline("padding is set otherwise than in the source", Severity.WARNING)


def _option_changes(source: JsonObject, copy: JsonObject) -> Iterator[Finding]:
    for found in setting_differences({**_UNFOLLOWED_OPTIONS, **source}, {**_UNFOLLOWED_OPTIONS, **copy}):
        # Each version of transformers writes out other defaults. What such an option does to the ids is compared above.
        if found.path[0] not in _BOOKKEEPING and not (found.is_added or found.is_lost):
            severity = Severity.ERROR if found.path[0] in _ENCODING_OPTIONS else Severity.WARNING
            yield rules.TOKENIZER_CHANGED.at(folder.TOKENIZER_CONFIG, str(found), severity=severity)
