"""When a model stops generating, and how it samples."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from validator.architectures.config import ModelConfig, token_ids
from validator.loaders.transformers import effective_config, generation_defaults
from validator.report import Severity
from validator.rules import auxiliary as rules
from validator.steps.side_files.config_settings import own_tokens
from validator.steps.side_files.differences import Change, setting_differences
from validator.steps.side_files.folder import CONFIG, GENAI_CONFIG, GENERATION_CONFIG, JsonObject, SideFiles
from validator.system.documents import as_object

_STOP_KEY = "eos_token_id"
_WITHOUT_EFFECT = (
    "use_cache",
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "trust_remote_code",
)


@dataclass(frozen=True)
class StopTokens:
    file: str
    ids: list[int]


def stop_tokens(files: SideFiles) -> StopTokens | None:
    """Find the stop tokens in the file that a loader would take them from; None if there is no such file."""
    candidates = {
        GENAI_CONFIG: as_object(files.json(GENAI_CONFIG).get("model")),
        GENERATION_CONFIG: files.json(GENERATION_CONFIG),
        CONFIG: ModelConfig(files.json(CONFIG)).values | own_tokens(files.json(CONFIG)),
    }
    present = [StopTokens(name, token_ids(values.get(_STOP_KEY))) for name, values in candidates.items() if values]
    declared = [found for found in present if found.ids]
    return next(iter(declared + present), None)


def generation_changes(source: SideFiles, copy: SideFiles) -> Iterator[Change]:
    yield from _stop_token_changes(stop_tokens(source), _or_by_default(stop_tokens(copy), copy))
    if not copy.has(GENERATION_CONFIG):
        return
    for found in setting_differences(_effective(source), _effective(copy)):
        if found.path[0] not in (_STOP_KEY, *_WITHOUT_EFFECT):
            # These are defaults that a request can override, and no fault in the model.
            is_token = found.is_added and found.keys[-1].endswith("_token_id")
            yield Change(
                rules.CONFIG_CHANGED, GENERATION_CONFIG, str(found), Severity.NOTE if is_token else Severity.WARNING
            )


def _effective(files: SideFiles) -> JsonObject:
    """Without a file of their own, the settings for generation are those that config.json has."""
    defaults = generation_defaults()
    stated = files.json(GENERATION_CONFIG)
    if not files.has(GENERATION_CONFIG):
        stated = {key: value for key, value in ModelConfig(files.json(CONFIG)).values.items() if key in defaults}
    return {**defaults, **{key: value for key, value in stated.items() if value is not None}}


def _or_by_default(found: StopTokens | None, files: SideFiles) -> StopTokens | None:
    """A config.json that names no stop token has that of its class."""
    if found is None or found.ids or found.file != CONFIG:
        return found
    return StopTokens(CONFIG, token_ids(ModelConfig(effective_config(files.json(CONFIG))).values.get(_STOP_KEY)))


def _stop_token_changes(source: StopTokens | None, copy: StopTokens | None) -> Iterator[Change]:
    if source is None or copy is None or not source.ids or set(source.ids) == set(copy.ids):
        return
    message = f"{_STOP_KEY} is {copy.ids[:8]}, but {source.ids[:8]} in the source's {source.file}"
    none_is_lost = set(source.ids) <= set(copy.ids)
    yield Change(rules.STOP_TOKENS_CHANGED, copy.file, message, Severity.WARNING if none_is_lost else Severity.ERROR)
